"""Downloads that retry, resume and are checked, and archives unpacked without trusting their names."""

import hashlib
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.exceptions import MaxRetryError, ProtocolError

from tst_utils.console import duration, progress, say, size_on_disk
from tst_utils.errors import NotAvailable, TstError, first_line, reading
from tst_utils.storage.files import atomic_path
from tst_utils.version import VERSION

# One policy for every download: try again after a passing failure, and wait as long as the server asks.


TIMEOUT_SECONDS = 60
LONGEST_WAIT_SECONDS = 900


class _Retry(urllib3.Retry):
    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        seconds = super().get_retry_after(response)
        if seconds and seconds > LONGEST_WAIT_SECONDS:
            raise NotAvailable(f"The server asks for a wait of over {duration(LONGEST_WAIT_SECONDS)}. Run again later.")
        if seconds:
            say(f"The server is busy, and asks for a wait of {duration(seconds)}.")
        return seconds


# A machine without a network fails to connect, and should soon learn that: so fewer tries there.
RETRY = _Retry(
    total=6,
    connect=2,
    read=2,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,  # The Hub lists files by POST too, and nothing here changes a server.
    backoff_factor=0.5,
    raise_on_status=False,
)


class _RetryingSend:
    """Puts urllib3's policy around the `send` of an httpx client, which has none of its own."""

    def __init__(self, send: Any) -> None:
        self._send = send
        # Hosts that outlasted every try. The Hub's library repeats some requests too, and the counts must not multiply.
        self._down: set[str] = set()

    def __call__(self, request: Any, **options: Any) -> Any:
        timeouts = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: seconds or TIMEOUT_SECONDS for kind, seconds in timeouts.items()}
        retry = RETRY.new(total=0) if request.url.host in self._down else RETRY
        while True:
            try:
                response = self._send(request, **options)
            except Exception as error:
                # By name, since the Hub's library uses httpx or httpx2, depending on its version.
                if not any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                    raise
                if (following := self._after(retry, request, error=ProtocolError(error))) is None:
                    raise
                retry = following
                retry.sleep()
                continue
            if not retry.is_retry(request.method, response.status_code):
                self._down.discard(request.url.host)
                return response
            answer = urllib3.HTTPResponse(status=response.status_code, headers=dict(response.headers))
            if (following := self._after(retry, request, response=answer)) is None:
                return response
            retry = following
            response.close()
            retry.sleep(answer)

    def _after(self, retry: _Retry, request: Any, **failure: Any) -> _Retry | None:
        """The tries that are left, or None."""
        try:
            return retry.increment(request.method, str(request.url), **failure)
        except MaxRetryError:
            self._down.add(request.url.host)
            return None


@contextmanager
def retrying_hub_requests() -> Iterator[None]:
    """The client that `huggingface_hub` shares keeps its proxies and certificates, and is as before afterwards."""
    from huggingface_hub import get_session

    client: Any = get_session()
    plain = client.send
    client.send = _RetryingSend(plain)
    try:
        yield
    finally:
        client.send = plain


# Large downloads that resume and are checked, and archives unpacked without trusting their names.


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
