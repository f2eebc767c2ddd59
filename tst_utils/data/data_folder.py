"""What labels the images in a folder: its subfolders, or a table that lies in it."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tst_utils.config.input_settings import DataSettings
from tst_utils.data.class_folders import FolderReader, are_batches
from tst_utils.data.file_contents import format_suffix
from tst_utils.data.image_files import entries
from tst_utils.data.image_tables import add_groups, table_listing
from tst_utils.data.listing import UNREAD_SPLITS, Listing, NoLabels
from tst_utils.data.parquet import holds_images, parquet_listing
from tst_utils.data.table_files import TABLE_SUFFIXES, read_table
from tst_utils.data.vocabulary import IMAGES_FOLDERS, SPLITS, split_named, words_of
from tst_utils.errors import TstError, some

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
