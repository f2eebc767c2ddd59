"""A user's labelled images, wherever they are: a folder, an archive, a table, arrays or a Hub id."""

import re
import tarfile
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tst_utils import limits
from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import printable
from tst_utils.console import Description, say, warn
from tst_utils.data.classes import respelt
from tst_utils.data.folders import FolderReader, are_batches
from tst_utils.data.hub import hub_listing
from tst_utils.data.image_tables import add_groups, array_listing, holds_images, parquet_listing, table_listing
from tst_utils.data.images import Source
from tst_utils.data.listing import UNREAD_SPLITS, Listing, NoLabels, file_source
from tst_utils.data.pixels import entries, image_files
from tst_utils.data.tables import ARRAY_SUFFIXES, TABLE_SUFFIXES, format_suffix, read_table
from tst_utils.data.vocabulary import IMAGES_FOLDERS, SPLITS, split_named, words_of
from tst_utils.errors import NotAvailable, TstError, reading, some
from tst_utils.parallel import ALONE, Processes
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import atomic_path, require_disk, waiting_lock

# Data in a zip or tar archive, which is unpacked once into the cache.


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


# What labels the images in a folder: its subfolders, or a table that lies in it.


METADATA = ("metadata", "_classes", "labels")
NO_TABLES = {"readme", "license", "licence", "citation", "classes", "submission", "info"}
TABLES_WITHIN_LEVELS = 3


def _is_metadata(path: Path) -> bool:
    return path.name.partition(".")[0].lower() in METADATA and format_suffix(path) in TABLE_SUFFIXES


def has_metadata(folder: Path) -> bool:
    """A table of labels in itself or in its splits, or a `train.csv` beside those."""
    splits = [path for path in entries(folder) if split_named(path.name) and path.is_dir()]
    tables = [path for place in (folder, *splits) for path in entries(place) if format_suffix(path) in TABLE_SUFFIXES]
    if not any(_is_metadata(path) or (splits and split_named(path.stem) == "train") for path in tables):
        return False
    try:
        folder_listing(folder, DataSettings())
    except TstError as error:  # Any other fault is reported when the data is read with its flags.
        return not isinstance(error, NoLabels)
    return True


def _tables(reader: FolderReader, passed_over: set[str] = NO_TABLES) -> list[Path]:
    """Those near the top, where a data set keeps its own."""
    near = [path for path in reader.others if len(path.relative_to(reader.whole.path).parts) <= TABLES_WITHIN_LEVELS]
    tables = [path for path in near if format_suffix(path) in TABLE_SUFFIXES]
    return [path for path in tables if _is_metadata(path) or passed_over.isdisjoint(words_of(path.name))]


def _split_of_table(path: Path) -> str | None:
    return split_named(path.stem) or split_named(path.parent.name)


def _of_split_table(path: Path, split: str, settings: DataSettings) -> Listing | None:
    try:
        return table_listing(path, replace(settings, split_column="none"))
    except NoLabels:
        if split == "train":
            raise
        return None


def _of_tables(tables: list[Path], settings: DataSettings) -> Listing:
    """One table, or one for each split, as `train.csv` or as `train/metadata.csv`."""
    of_splits = list(filter(_split_of_table, tables)) if "train" in map(_split_of_table, tables) else []
    tables = list(filter(_is_metadata, tables)) or of_splits or tables
    if len(tables) == 1:
        only = table_listing(tables[0], settings)
        return replace(only, evidence=f"listed in {tables[0].name} and {only.evidence}")
    by_split = {_split_of_table(path): path for path in tables}
    if None in by_split or len(by_split) < len(tables):
        raise TstError(f"Each of {some(tables, 6)} could list the images. Give one of them as the data.")
    whole = Listing({}, f"listed in {some([f'{path.parent.name}/{path.name}' for path in tables])}")
    for split in filter(by_split.__contains__, SPLITS):
        listing = _of_split_table(by_split[split], split, settings)
        # In place of the labels, a test table may have some other column.
        if listing and (not listing.unnamed_labels or set(listing.classes) & set(whole.classes or listing.classes)):
            whole.add(split, listing)
        else:
            whole.warnings.append(f"Leaving out {by_split[split]}: it has no labels.")
    return whole


def _groups(listing: Listing) -> set[frozenset[str]]:
    """Which files share a class, whatever its name."""
    groups: dict[str, set[str]] = {}
    for source in listing.sources.values():
        for row, label in enumerate(source.labels):
            groups.setdefault(source.classes[label], set()).add(source.describe(row))
    return set(map(frozenset, groups.values()))


def _adds_nothing(listed: Listing, folders: Listing) -> bool:
    """Whether a table only repeats what the folders say, for all their images or for some."""
    of_folders = _groups(folders)
    is_repeated = all(any(group <= folder for folder in of_folders) for group in _groups(listed))
    return is_repeated and len(_groups(listed)) <= len(of_folders) and len(listed.sources) <= len(folders.sources)


def _only_store_images(folders: Listing) -> bool:
    """As `images`, `part_1` and `part_2`, or `images_001` and `images_002` do."""
    numbered = {re.sub(r"\d+$", "", name).strip("_- ").lower() for name in folders.classes}
    return len(folders.classes) == 1 or are_batches(set(folders.classes)) or numbered <= {*IMAGES_FOLDERS}


def _split_with_these_classes(path: Path, folders: Listing, settings: DataSettings) -> Listing | None:
    """Other images than the folders', labelled by whichever column names the folders' classes."""
    with suppress(TstError):
        columns = [column for column in read_table(path, settings).columns if {*column.texts} <= {*folders.classes}]
        if len(columns := [column for column in columns if len(set(column.texts)) > 1]) == 1:
            listed = table_listing(path, replace(settings, label_column=columns[0].name, split_column="none"))
            return listed if listed.files.isdisjoint(folders.files) else None
    return None


def _add_listed_splits(folders: Listing, tables: list[Path], settings: DataSettings) -> list[Path]:
    """A split without class folders may have a table, as Tiny ImageNet's `val` has. Returns the other tables."""
    others = []
    for path in tables:
        split = _split_of_table(path)
        is_new = split not in (None, *folders.sources) and not settings.split_column
        if is_new and (listed := _split_with_these_classes(path, folders, settings)):
            folders.add(str(split), listed)
            folders.evidence += f". {path.name} lists {split}"
        else:
            others.append(path)
    return others


def _folders_or_table(folders: Listing, tables: list[Path], settings: DataSettings) -> Listing:
    """A table wins over folders that only store the images, and as `metadata.csv` if it names its labels."""
    only_store = _only_store_images(folders)
    try:
        listed = _of_tables(tables, settings)
    except TstError as error:  # It may be captions, or a list of the classes' names.
        if only_store and len(folders.classes) > 1:
            raise TstError(f"{error}\n--as-is takes the folders {some(folders.classes)} for the classes.") from error
        if only_store and folders.classes[0].lower() in IMAGES_FOLDERS:
            raise
        listed = None
    if listed and (only_store or not listed.unnamed_labels) and not _adds_nothing(listed, folders):
        lists_most = 2 * len(listed.files & folders.files) >= len(folders.files)
        if only_store or (lists_most and any(map(_is_metadata, tables))):
            listed.warnings.append("The folders' names are not taken for classes. --as-is takes them, and no table.")
            return listed
        folders.warnings.append(f"{some(tables)} gives other labels or splits. To use those, give it as the data.")
    splitting = [path for path in tables if split_named(path.stem) or "split" in path.stem.lower()]
    splitting = splitting or (tables if listed and len(listed.sources) > 1 else [])
    if splitting and len(folders.sources) == 1 and not settings.split_column:
        folders.warnings.append(f"{some(splitting)} {UNREAD_SPLITS}")
    for path in tables:
        add_groups(folders, path, settings)
    used = " for labels" if any(source.group_ids for source in folders.sources.values()) else ""
    return replace(folders, evidence=f"{folders.evidence}. Not used{used}: {some([path.name for path in tables])}")


def _class_folders(reader: FolderReader, has_tables: bool) -> Listing | None:
    """None where a table must label the images."""
    try:
        return reader.listing()
    except NoLabels:
        if has_tables:
            return None
        raise


def folder_listing(folder: Path, settings: DataSettings) -> Listing:
    reader = FolderReader(folder, settings)
    # A clone of a Hub repository may have one folder of figures.
    has_folders = len(reader.whole.folders) > (not settings.as_is) or any(tree.folders for tree in reader.whole.folders)
    parquets = [] if has_folders else [path for path in reader.others if path.suffix == ".parquet"]
    if parquets and (settings.as_is or holds_images(parquets[0], settings)):
        return parquet_listing(parquets, settings)
    tables = [] if settings.as_is else _tables(reader)
    names_columns = settings.label_column or settings.path_column or settings.split_column not in (None, "none")
    if names_columns and not tables:
        raise TstError(f"{folder} has no table, so a flag cannot name a column of it.")
    if not names_columns and (folders := _class_folders(reader, bool(tables))):
        for path in () if settings.as_is else _tables(reader, NO_TABLES - {"info"}):
            if path not in tables:  # A file such as patient_info.csv gives no labels, but may give groups.
                add_groups(folders, path, settings)
        tables = _add_listed_splits(folders, tables, settings)
        listing = _folders_or_table(folders, tables, settings) if tables else folders
        files = listing.files if reader.unlabelled else set()
        if left := [tree.path for tree in reader.unlabelled if files.isdisjoint(tree.files)]:
            listing.warnings.insert(0, f"Leaving out {some(left)}: its images are not in class folders.")
        return listing
    if tables and (reader.whole.files or settings.images):
        return _of_tables(tables, settings)
    raise TstError(f"{folder} has no class folders with images. Lay it out as FOLDER/CLASS/IMAGE, or give a table.")


# Users' labelled images, wherever they are: folders, archives, tables, parquet files, arrays and Hub ids.


NO_FLAGS = DataSettings()


def _of_archive(archive: Path, settings: DataSettings, cache: Path) -> Listing:
    """Messages name the archive, and not the cache."""
    folder = unpacked_folder(archive, cache)
    names = str(folder), str(archive)
    try:
        listing = folder_listing(folder, settings)
    except TstError as error:
        raise TstError(str(error).replace(*names)) from error
    for source in listing.sources.values():
        source.shown_as = names
    return Listing(
        listing.sources, listing.evidence.replace(*names), [line.replace(*names) for line in listing.warnings]
    )


def list_data(path: Path, settings: DataSettings, cache: Path) -> Listing:
    """Of a folder or a file."""
    if is_archive(path):
        return _of_archive(path, settings, cache)
    if path.is_dir():
        return folder_listing(path, settings)
    if path.suffix.lower() == ".parquet" and holds_images(path, settings):
        return parquet_listing([path], settings)
    return (array_listing if path.suffix.lower() in ARRAY_SUFFIXES else table_listing)(path, settings)


def user_sources(
    location: str, cache: Path, processes: Processes = ALONE, settings: DataSettings = NO_FLAGS, quiet: bool = False
) -> dict[str, Source]:
    """The splits that the user's data has, by the names train, val and test. It says how it has read them."""
    path = Path(location)
    if path.is_dir() or path.is_file():
        listing = list_data(path, settings, cache)
    elif path.is_absolute():
        raise NotAvailable(f"{path} does not exist. If the data has moved, give its new place with --data-dir.")
    else:
        listing = hub_listing(location, SPLITS, cache, processes, settings)
    if not listing.sources:
        raise TstError(f"{location} has no split with images and labels.")
    if all(source.classes[25:28] == ("couch", "cra", "crocodile") for source in listing.sources.values()):
        listing.warnings.append("The class 'cra' is read as 'crab', which the Hub's CIFAR-100 misspells.")
        for source in listing.sources.values():
            source.classes = respelt(source.classes)
    description, warnings = printable(listing.description(location)), list(map(printable, listing.warnings))
    if not quiet:
        say(description)
        for warning in warnings:
            warn(warning)
    for source in listing.sources.values():
        source.notes = (Description(description), *warnings)
    return listing.sources


def is_flat_folder(location: str) -> bool:
    """Whether it holds images, and neither class folders nor a table of their labels."""
    path = Path(location)
    files = image_files(path) if path.is_dir() else []
    return bool(files) and all(file.parent == path for file in files) and not has_metadata(path)


def unlabelled_source(location: str, cache: Path, processes: Processes = ALONE) -> Source:
    """Images for OOD detection: every image in a folder or an archive, or the last split of any other data."""
    path = Path(location)
    folder = unpacked_folder(path, cache) if is_archive(path) else path
    if folder.is_dir() and (files := image_files(folder)):
        return file_source(location, [(str(file), "unknown") for file in files])
    as_is = DataSettings(as_is=True)  # Its labels are not used, so none is a fault.
    on_disk = user_sources(location, cache, processes, as_is) if path.is_absolute() or path.exists() else None
    for split in reversed(SPLITS):
        if split in (sources := on_disk or hub_listing(location, [split], cache, processes, as_is).sources):
            return sources[split]
    raise TstError(f"{location} has no split with images and labels.")
