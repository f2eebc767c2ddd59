"""Data in a zip or tar archive, which is unpacked once into the cache."""

import tarfile
import zipfile
from pathlib import Path

from tst_utils.config import limits
from tst_utils.errors import TstError, reading
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import atomic_path, require_disk, waiting_lock
from tst_utils.system.console import say

ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_GROWTH = 200  # Images barely compress, and even bitmaps of line drawings shrink less than this.
ANY_GROWTH_BELOW = 1 << 30


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_ENDINGS) and path.is_file()


def _check_size(archive: Path, sizes: list[int], folder: Path) -> None:
    limits.ARCHIVE_FILES.check(str(archive), len(sizes))
    if sum(sizes) > max(ANY_GROWTH_BELOW, MOST_GROWTH * archive.stat().st_size):
        raise TstError(f"{archive} would grow over the limit of {MOST_GROWTH} times. Unpack it yourself.")
    require_disk(folder, sum(sizes), f"Unpacking {archive}")


def _unpack(archive: Path, folder: Path) -> None:
    """Both libraries keep every file inside `folder`."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:  # macOS does not mark its names as UTF-8.
            _check_size(archive, [member.file_size for member in zipped.infolist()], folder)
            for member in zipped.infolist():
                member.filename = member.filename.replace("\\", "/")  # As PowerShell writes them.
                zipped.extract(member, folder)
    else:
        with tarfile.open(archive) as tarred:
            _check_size(archive, [member.size for member in tarred.getmembers()], folder)
            tarred.extractall(folder, filter="data")


def unpacked_folder(archive: Path, cache: Path) -> Path:
    folder = cache.absolute() / "archives" / f"{files_digest([archive], cache)}.unpacked"
    with waiting_lock(folder):
        if not folder.exists():
            say(f"Unpacking {archive} into the cache.")
            with atomic_path(folder) as scratch, reading(archive, "Unpack it yourself, and give the folder."):
                scratch.mkdir()
                _unpack(archive, scratch)
    mark_used(folder)
    return folder
