"""Users' labelled images, wherever they are: folders, archives, tables, parquet files and Hub ids."""

from dataclasses import replace
from pathlib import Path

from tst_utils.config.input_settings import DataSettings
from tst_utils.config.names import printable
from tst_utils.data.archives import is_archive, unpacked_folder
from tst_utils.data.class_folders import FolderReader
from tst_utils.data.file_contents import format_suffix
from tst_utils.data.hub import hub_listing
from tst_utils.data.image_files import entries, image_files
from tst_utils.data.image_tables import table_listing
from tst_utils.data.images import Source
from tst_utils.data.listing import Listing, file_source
from tst_utils.data.parquet import holds_images, parquet_listing
from tst_utils.data.row_labels import NoLabels
from tst_utils.data.table_files import TABLE_SUFFIXES
from tst_utils.data.vocabulary import SPLITS, split_named, words_of
from tst_utils.errors import NotAvailable, TstError, some
from tst_utils.system.console import say, warn
from tst_utils.system.processes import ALONE, Processes

NO_FLAGS = DataSettings()
METADATA = ("metadata", "_classes", "labels")
NO_TABLES = {"readme", "license", "licence", "citation", "classes", "submission", "info"}


def _tables(reader: FolderReader) -> list[Path]:
    """Those near the top, where a data set keeps its own."""
    near = [path for path in reader.others if len(path.relative_to(reader.whole.path).parts) <= 3]
    tables = [path for path in near if format_suffix(path) in TABLE_SUFFIXES]
    return [path for path in tables if path.stem in METADATA or NO_TABLES.isdisjoint(words_of(path.name))]


def _of_tables(tables: list[Path], settings: DataSettings) -> Listing:
    """One table, or one for each split, as `train.csv` or as `train/metadata.csv`."""
    if len(tables) == 1:
        listing = table_listing(tables[0], settings)
        return replace(listing, evidence=f"listed in {tables[0].name} and {listing.evidence}")
    splits = [split_named(path.stem) or split_named(path.parent.name) for path in tables]
    if None in splits or len(set(splits)) < len(splits):
        raise TstError(f"Each of {some(tables, 6)} could list the images. Give one of them as the data.")
    whole = Listing({}, f"listed in {some([f'{path.parent.name}/{path.name}' for path in tables])}")
    for split, path in zip(map(str, splits), tables, strict=True):
        try:
            whole.add(split, table_listing(path, replace(settings, split_column="none")))
        except NoLabels:
            if split == "train":
                raise
            whole.warnings.append(f"Leaving out {path}: it has no labels.")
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


def _of_folder(folder: Path, settings: DataSettings) -> Listing:
    reader = FolderReader(folder, settings)
    tables = [] if settings.as_is else _tables(reader)
    if parquets := [path for path in reader.others if path.suffix == ".parquet" and not reader.whole.folders]:
        if settings.as_is or holds_images(parquets[0], settings):
            return parquet_listing(parquets, settings)
    try:
        folders, problem = reader.listing(), None
    except TstError as error:
        folders, problem = None, error
    has_classes = folders is not None and (len(_class_names(folders)) > 1 or not tables)
    metadata = [path for path in tables if path.name.partition(".")[0] in METADATA]
    if folders is not None and has_classes and not (settings.label_column or settings.path_column):
        return _folders_or_metadata(folders, metadata, tables, settings)
    if tables and (reader.whole.files or settings.images):
        try:
            return _of_tables(metadata or tables, settings)
        except TstError as error:
            if folders is None or settings.label_column or metadata:
                raise TstError(f"{problem}\n{error}" if problem else str(error)) from error
    if settings.label_column or settings.path_column:
        raise TstError(f"{folder} has no table, so it has no column for --label-column or --path-column.")
    if folders is not None:
        return folders
    raise problem or TstError(
        f"{folder} has no class folders with images. Lay it out as FOLDER/CLASS/IMAGE, or give a table."
    )


def _folders_or_metadata(folders: Listing, metadata: list[Path], tables: list[Path], settings: DataSettings) -> Listing:
    try:
        listed = _of_tables(metadata, settings) if metadata else None
    except TstError as error:  # Such as captions, or a list of class names.
        folders.warnings.append(f"The labels are taken from the folders, since {some(metadata)} gives none: {error}")
        return folders
    if listed and not _adds_nothing(listed, folders):
        listed.warnings.append("The folders' names are not taken for classes. --as-is takes them, and not the table.")
        return listed
    splitting = [path for path in tables if split_named(path.stem) or {"split", "splits"} & set(words_of(path.stem))]
    if splitting and len(folders.sources) == 1:
        folders.warnings.append(f"{some(splitting)} may hold splits, and is not read. Give a table as the data for that.")
    return folders


def _class_names(listing: Listing) -> set[str]:
    return {name for source in listing.sources.values() for name in source.classes}


def _check_flags(path: Path, settings: DataSettings, listing: Listing) -> None:
    if settings.split_column not in (None, "none") and "gives the splits" not in listing.evidence:
        raise TstError(f"{path} has no table with a column {settings.split_column} for --split-column.")


def list_data(path: Path, settings: DataSettings, cache: Path) -> Listing:
    """Of a folder or a file."""
    if is_archive(path):
        path = unpacked_folder(path, cache)
    if path.is_dir():
        listing = _of_folder(path, settings)
    elif path.suffix.lower() == ".parquet" and holds_images(path, settings):
        listing = parquet_listing([path], settings)
    else:
        listing = table_listing(path, settings)
    _check_flags(path, settings, listing)
    return listing


def user_sources(
    location: str, cache: Path, processes: Processes = ALONE, settings: DataSettings = NO_FLAGS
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
    description, warnings = printable(listing.description(location)), list(map(printable, listing.warnings))
    say(description)
    for warning in warnings:
        warn(warning)
    for source in listing.sources.values():
        source.notes = (description, *warnings)
    return listing.sources


def is_flat_folder(location: str) -> bool:
    """Whether it holds images, and neither class folders nor a table of their labels."""
    path = Path(location)
    files = image_files(path) if path.is_dir() else []
    return bool(files) and all(file.parent == path for file in files) and not has_metadata(path)


def has_metadata(folder: Path) -> bool:
    return any(path.stem in METADATA and path.suffix in TABLE_SUFFIXES for path in entries(folder))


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
