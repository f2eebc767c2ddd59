"""Large downloads that resume and are checked, and archives unpacked without trusting their names."""

import hashlib
import shutil
import tarfile
from pathlib import Path, PurePosixPath

import requests
from requests.adapters import HTTPAdapter

from tst_utils.errors import NotAvailable, TstError, first_line, reading
from tst_utils.storage.files import atomic_path
from tst_utils.system.console import progress, say, size_on_disk
from tst_utils.system.retries import RETRY, TIMEOUT_SECONDS
from tst_utils.version import VERSION

ATTEMPTS = 3  # Of a transfer that breaks off. A request that is refused has `RETRY`.
BLOCK_BYTES = 1 << 16


def download(url: str, path: Path, size: int, md5: str) -> None:
    """Fetch `url` to `path`. What arrived before a failure is kept, and the next call asks for the rest."""
    part = path.with_name(path.name + ".part")
    part.parent.mkdir(parents=True, exist_ok=True)
    part.touch()
    say(f"Downloading {url} ({size_on_disk(size)}).")
    problem = "the connection closed early"
    for _ in range(ATTEMPTS):
        if part.stat().st_size >= size:
            break
        try:
            _fetch_rest(url, part, size)
        except requests.HTTPError as error:
            raise NotAvailable(f"Cannot download {url}: {first_line(error)}.") from error
        except requests.RequestException as error:
            problem = first_line(error)
    if (have := part.stat().st_size) < size:
        raise NotAvailable(f"The download of {url} stopped at {size_on_disk(have)} ({problem}). Run again to resume.")
    if file_md5(part) != md5:
        part.unlink()
        raise NotAvailable(f"The download of {url} has the wrong md5 checksum, and was removed. Run again.")
    part.replace(path)


def _session() -> requests.Session:
    session = requests.Session()
    session.headers.update({"User-Agent": f"tst-calibration/{VERSION}", "Accept-Encoding": "identity"})
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=RETRY))
    return session


def _fetch_rest(url: str, part: Path, size: int) -> None:
    have = part.stat().st_size
    headers = {"Range": f"bytes={have}-"} if have else {}
    with _session() as session, session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        resumed = response.status_code == 206  # Any other success sends the file from its start.
        with part.open("ab" if resumed else "wb") as file, progress("download", size, have * resumed) as bar:
            for block in response.iter_content(BLOCK_BYTES):
                bar.advance(file.write(block))
                if file.tell() > size:
                    return


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def unpack_folder(archive: Path, folder: Path) -> None:
    """Unpack an archive of one flat folder. Only regular files are written, and only into `folder`."""
    with atomic_path(folder) as scratch, reading(archive, "Download it again."), tarfile.open(archive) as tar:
        scratch.mkdir()
        for member in tar:
            name = PurePosixPath(member.name)
            if (
                name.is_absolute()
                or ".." in name.parts
                or "\\" in member.name
                or not (member.isfile() or member.isdir())
            ):
                raise TstError(f"{archive} holds '{member.name}', a link or a path outside it. It was not unpacked.")
            if name.parent.name == folder.name and (source := tar.extractfile(member)):
                with (scratch / name.name).open("wb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
