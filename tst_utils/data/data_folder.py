"""What labels the images in a folder: its subfolders, or a table that lies in it."""

from dataclasses import replace
from pathlib import Path

from tst_utils.config.input_settings import DataSettings
from tst_utils.data.class_folders import FolderReader
from tst_utils.data.file_contents import format_suffix
from tst_utils.data.image_files import entries
from tst_utils.data.image_tables import table_listing
from tst_utils.data.listing import Listing, NoLabels
from tst_utils.data.parquet import holds_images, parquet_listing
from tst_utils.data.table_files import TABLE_SUFFIXES
from tst_utils.data.vocabulary import IMAGES_FOLDERS, split_named, words_of
from tst_utils.errors import TstError, some

METADATA = ("metadata", "_classes", "labels")
NO_TABLES = {"readme", "license", "licence", "citation", "classes", "submission", "info"}
TABLES_WITHIN_LEVELS = 3


def _is_metadata(path: Path) -> bool:
    return path.name.partition(".")[0].lower() in METADATA and format_suffix(path) in TABLE_SUFFIXES


def has_metadata(folder: Path) -> bool:
    """In itself, or in its splits."""
    splits = [path for path in entries(folder) if split_named(path.name) and path.is_dir()]
    return any(_is_metadata(path) for place in (folder, *splits) for path in entries(place))


def _tables(reader: FolderReader) -> list[Path]:
    """Those near the top, where a data set keeps its own."""
    near = [path for path in reader.others if len(path.relative_to(reader.whole.path).parts) <= TABLES_WITHIN_LEVELS]
    tables = [path for path in near if format_suffix(path) in TABLE_SUFFIXES]
    return [path for path in tables if _is_metadata(path) or NO_TABLES.isdisjoint(words_of(path.name))]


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


def _folders_or_metadata(folders: Listing, tables: list[Path], settings: DataSettings) -> Listing:
    metadata = list(filter(_is_metadata, tables))
    try:
        listed = _of_tables(metadata, settings) if metadata else None
    except NoLabels:  # Such as captions, or a list of the classes' names.
        listed = None
    except TstError as error:
        raise TstError(f"{error}\n--as-is takes the labels from the folders, and not from this table.") from error
    if listed and not _adds_nothing(listed, folders):
        listed.warnings.append("The folders' names are not taken for classes. --as-is takes them, and not the table.")
        return listed
    splitting = [path for path in tables if split_named(path.stem) or "split" in path.stem.lower()]
    if splitting and len(folders.sources) == 1:
        folders.warnings.append(f"{some(splitting)} may hold splits, and is not read. For that, give it as the data.")
    return folders


def _class_folders(reader: FolderReader, has_tables: bool) -> Listing | None:
    """None where a table must label the images."""
    try:
        folders = reader.listing()
    except NoLabels:
        if has_tables:
            return None
        raise
    is_one_heap = folders is not None and len(folders.classes) == 1 and folders.classes[0].lower() in IMAGES_FOLDERS
    return None if is_one_heap and has_tables else folders


def folder_listing(folder: Path, settings: DataSettings) -> Listing:
    reader = FolderReader(folder, settings)
    parquets = [] if reader.whole.folders else [path for path in reader.others if path.suffix == ".parquet"]
    if parquets and (settings.as_is or holds_images(parquets[0], settings)):
        return parquet_listing(parquets, settings)
    tables = [] if settings.as_is else _tables(reader)
    names_columns = settings.label_column or settings.path_column or settings.split_column not in (None, "none")
    if names_columns and not tables:
        raise TstError(f"{folder} has no table, so a flag cannot name a column of it.")
    if not names_columns and (folders := _class_folders(reader, bool(tables))):
        return _folders_or_metadata(folders, tables, settings)
    if tables and (reader.whole.files or settings.images):
        return _of_tables(list(filter(_is_metadata, tables)) or tables, settings)
    raise TstError(f"{folder} has no class folders with images. Lay it out as FOLDER/CLASS/IMAGE, or give a table.")
