"""A user's labelled images, wherever they are: a folder, an archive, a table, parquet files, arrays or a Hub id."""

import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from tst_utils import limits
from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import printable
from tst_utils.console import Description, say, warn
from tst_utils.data.as_is import AS_IS_SETTINGS, read_hub_as_is, read_path_as_is
from tst_utils.data.classes import with_crab_respelt
from tst_utils.data.folder_tables import has_metadata, read_folder
from tst_utils.data.hub import holds_images, read_hub, read_parquet
from tst_utils.data.image_tables import read_image_arrays, read_image_list
from tst_utils.data.images import Source
from tst_utils.data.labelled_data import LabelledData, file_source, number_groups
from tst_utils.data.pixels import image_files
from tst_utils.data.tables import ARRAY_SUFFIXES
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import NotAvailable, TstError, reading
from tst_utils.parallel import Processes
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import atomic_path, require_disk, waiting_lock

ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_GROWTH = 200  # Images barely compress, and even bitmaps of line drawings shrink less than this.
ANY_GROWTH_BELOW = 1 << 30


def user_sources(
    location: str, cache: Path, processes: Processes, settings: DataSettings, quiet: bool = False, grouped: bool = True
) -> dict[str, Source]:
    """The splits that a user's data has, by the names train, val and test. It says how it has read them."""
    return described_sources(_read(location, cache, processes, settings), location, settings, quiet, grouped)


def described_sources(
    data: LabelledData, location: str, settings: DataSettings, quiet: bool = False, grouped: bool = True
) -> dict[str, Source]:
    """The splits that a reader found, with their groups and with notes on how they were read."""
    if not (sources := list(data.sources.values())):
        raise TstError(f"{location} has no split with images and labels.")
    notes = [Description(printable(data.description(location))), *map(printable, data.warnings)]
    if all(source.classes[25:28] == ("couch", "cra", "crocodile") for source in sources):
        notes.append("The class 'cra' is read as 'crab', which the Hub's CIFAR-100 misspells.")
        for source in sources:
            source.classes = with_crab_respelt(source.classes)
    if grouped:
        notes += map(Description, number_groups(sources, settings.group_column))
    for line in () if quiet else notes:
        (say if isinstance(line, Description) else warn)(line)
    for source in sources:
        source.notes = tuple(notes)
    return data.sources


def unlabelled_source(location: str, cache: Path, processes: Processes) -> Source:
    """Images for OOD detection: every image in a folder or an archive, or the last split of any other data."""
    path = Path(location)
    folder = unpacked_folder(path, cache) if is_archive(path) else path
    if folder.is_dir() and (files := image_files(folder)):
        return file_source(location, [(str(file), "unknown") for file in files])
    # The labels are not used, so none is a fault.
    if path.is_absolute() or path.exists():
        sources = user_sources(location, cache, processes, AS_IS_SETTINGS, grouped=False)
        return sources[last_split_name(sources)]
    for split in reversed(SPLITS):  # One at a time, so that only one is downloaded.
        if sources := read_hub_as_is(location, [split], cache, processes, AS_IS_SETTINGS).sources:
            return sources[split]
    raise TstError(f"{location} has no split with images and labels.")


def last_split_name(splits: Iterable[str]) -> str:
    """The test split, or the nearest to it that the data has."""
    return max(splits, key=SPLITS.index)


def is_flat_folder(location: str) -> bool:
    """Whether a location is a folder of images, with neither class folders nor a table of their labels."""
    path = Path(location)
    files = image_files(path) if path.is_dir() else []
    return bool(files) and all(file.parent == path for file in files) and not has_metadata(path)


def _read(location: str, cache: Path, processes: Processes, settings: DataSettings) -> LabelledData:
    path = Path(location)
    from_path, from_hub = (read_path_as_is, read_hub_as_is) if settings.as_is else (_read_path, read_hub)
    if is_archive(path):
        return _read_archive(path, from_path, settings, cache)
    if path.is_dir() or path.is_file():
        return from_path(path, settings)
    if path.is_absolute():
        raise NotAvailable(f"{path} does not exist. If the data has moved, give its new place with --data-dir.")
    return from_hub(location, SPLITS, cache, processes, settings)


def _read_path(path: Path, settings: DataSettings) -> LabelledData:
    if path.is_dir():
        return read_folder(path, settings)
    if path.suffix.lower() == ".parquet" and holds_images(path, settings):
        return read_parquet([path], settings)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_image_arrays(path, settings)
    return read_image_list(path, settings)


def _read_archive(
    archive: Path, read: Callable[[Path, DataSettings], LabelledData], settings: DataSettings, cache: Path
) -> LabelledData:
    """The data in an archive, which is read as a folder. Messages name the archive, and not the cache."""
    folder = unpacked_folder(archive, cache)
    names = str(folder), str(archive)
    try:
        data = read(folder, settings)
    except TstError as error:
        raise TstError(str(error).replace(*names)) from error
    for source in data.sources.values():
        source.shown_as, source.unread_splits = names, source.unread_splits and source.unread_splits.replace(*names)
    data.evidence = data.evidence.replace(*names)
    data.warnings = [warning.replace(*names) for warning in data.warnings]
    return data


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_ENDINGS) and path.is_file()


def unpacked_folder(archive: Path, cache: Path) -> Path:
    """The folder in the cache that holds an archive's files. It is unpacked on first use."""
    folder = cache.absolute() / "archives" / f"{files_digest([archive], cache)}.unpacked"
    with waiting_lock(folder):
        if not folder.exists():
            say(f"Unpacking {archive} into the cache.")
            with atomic_path(folder) as scratch, reading(archive, "Unpack it yourself, and give the folder."):
                scratch.mkdir()
                _unpack(archive, scratch)
    mark_used(folder)
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar archive. Both libraries keep every file inside `folder`."""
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


def _check_size(archive: Path, sizes: list[int], folder: Path) -> None:
    limits.ARCHIVE_FILES.check(str(archive), len(sizes))
    if sum(sizes) > max(ANY_GROWTH_BELOW, MOST_GROWTH * archive.stat().st_size):
        raise TstError(f"{archive} would grow over the limit of {MOST_GROWTH} times. Unpack it yourself.")
    require_disk(folder, sum(sizes), f"Unpacking {archive}")
