"""What labels the images in a folder: its subfolders, a table that lies in it, or parquet files."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import printable
from tst_utils.data.folders import FolderScan, are_batches, read_class_folders
from tst_utils.data.hub import holds_images, read_parquet
from tst_utils.data.image_tables import add_group_ids, read_image_list
from tst_utils.data.labelled_data import LabelledData, NoLabels
from tst_utils.data.pixels import entries, is_image
from tst_utils.data.tables import TABLE_SUFFIXES, format_suffix, read_table
from tst_utils.data.vocabulary import IMAGES_FOLDERS, SPLITS, split_named, words_of
from tst_utils.errors import TstError, some

METADATA_NAMES = ("metadata", "_classes", "labels")
NOT_TABLES = frozenset({"readme", "license", "licence", "citation", "classes", "submission"})
TABLES_WITHIN_LEVELS = 3
NO_CLASS_FOLDERS = "has no class folders with images. Lay it out as FOLDER/CLASS/IMAGE, or give a table."


def read_folder(folder: Path, settings: DataSettings) -> LabelledData:
    scan = FolderScan(folder, is_image)
    subfolders, parquet_files = scan.top.subfolders, scan.parquet_files
    # A clone of a Hub repository may have one folder of figures.
    has_classes = len(subfolders) > 1 or any(inside.subfolders for inside in subfolders)
    if not has_classes and parquet_files and holds_images(parquet_files[0], settings):
        return read_parquet(parquet_files, settings)

    tables, info_tables = _tables_in(scan)
    if names_a_column(settings):
        if not tables:
            raise TstError(f"{folder} has no table, so a flag cannot name a column of it.")
    elif data := _class_folders(scan, bool(tables), settings):
        for path in info_tables:
            add_group_ids(data, path, settings)
        if tables := _add_listed_splits(data, tables, settings):
            data = _folders_or_tables(data, tables, settings)
        scan.warn_of_unlabelled_splits(data)
        return data
    if tables and (scan.top.all_images or settings.images):
        return _read_tables(tables, settings)
    raise TstError(f"{folder} {NO_CLASS_FOLDERS}")


def has_metadata(folder: Path) -> bool:
    """Whether a folder has a table of labels in itself or in its splits, or a `train.csv` beside those."""
    splits = [path for path in entries(folder) if split_named(path.name) and path.is_dir()]
    tables = [path for place in (folder, *splits) for path in entries(place) if format_suffix(path) in TABLE_SUFFIXES]
    if not any(_is_metadata(path) or (splits and split_named(path.stem) == "train") for path in tables):
        return False
    try:
        read_folder(folder, DataSettings())
    except TstError as error:  # Any other fault is reported when the data is read with its flags.
        return not isinstance(error, NoLabels)
    return True


def names_a_column(settings: DataSettings) -> bool:
    return bool(settings.label_column or settings.path_column or settings.split_column not in (None, "none"))


def _is_metadata(table: Path) -> bool:
    return table.name.partition(".")[0].lower() in METADATA_NAMES


def _split_of_table(table: Path) -> str | None:
    return split_named(table.stem) or split_named(table.parent.name)


def _tables_in(scan: FolderScan) -> tuple[list[Path], list[Path]]:
    """The tables near the top that may give labels, and those like `patient_info.csv` that may only give groups."""
    tables: list[Path] = []
    info_tables: list[Path] = []
    for path in scan.other_files:
        if format_suffix(path) in TABLE_SUFFIXES and len(path.relative_to(scan.top.path).parts) <= TABLES_WITHIN_LEVELS:
            words = set() if _is_metadata(path) else set(words_of(path.name))
            if not words & NOT_TABLES:
                (info_tables if "info" in words else tables).append(path)
    return tables, info_tables


def _class_folders(scan: FolderScan, has_tables: bool, settings: DataSettings) -> LabelledData | None:
    """The images as their folders label them, or None where a table must."""
    try:
        return read_class_folders(scan, settings)
    except NoLabels:
        if has_tables:
            return None
        raise


def _read_tables(tables: list[Path], settings: DataSettings) -> LabelledData:
    """The images that one table lists, or one for each split, as `train.csv` or as `train/metadata.csv`."""
    of_splits = list(filter(_split_of_table, tables)) if "train" in map(_split_of_table, tables) else []
    tables = list(filter(_is_metadata, tables)) or of_splits or tables
    if len(tables) == 1:
        data = read_image_list(tables[0], settings)
        return replace(data, evidence=f"listed in {tables[0].name} and {data.evidence}")
    by_split = {_split_of_table(path): path for path in tables}
    if None in by_split or len(by_split) < len(tables):
        raise TstError(f"Each of {some(tables, 6)} could list the images. Give one of them as the data.")

    data = LabelledData({}, f"listed in {some([f'{path.parent.name}/{path.name}' for path in tables])}")
    for split in (split for split in SPLITS if split in by_split):
        try:
            part = read_image_list(by_split[split], replace(settings, split_column="none"))
        except NoLabels:
            if split == "train":
                raise
            part = None
        # In place of the labels, a test table may have some other column.
        if part and not (part.labels_guessed and data.classes and set(part.classes).isdisjoint(data.classes)):
            data.add(split, part)
        else:
            data.warnings.append(f"Leaving out {by_split[split]}: it has no labels.")
    return data


def _add_listed_splits(folders: LabelledData, tables: list[Path], settings: DataSettings) -> list[Path]:
    """Add the splits that have a table in place of class folders, as Tiny ImageNet's `val` has. Return the others."""
    others = []
    for path in tables:
        split = _split_of_table(path)
        is_new = split not in (None, *folders.sources) and not settings.split_column
        if is_new and (listed := _further_images(path, folders, settings)):
            folders.add(str(split), listed)
            folders.evidence += f". {path.name} lists {split}"
        else:
            others.append(path)
    return others


def _further_images(table: Path, folders: LabelledData, settings: DataSettings) -> LabelledData | None:
    """A table's images, if they are not the folders', labelled by the one column that names the folders' classes."""
    classes = set(folders.classes)
    with suppress(TstError):
        values = {column: set(column.texts) for column in read_table(table, settings).columns}
        names = [column.name for column, own in values.items() if len(own) > 1 and own <= classes]
        if len(names) == 1:
            listed = read_image_list(table, replace(settings, label_column=names[0], split_column="none"))
            return listed if listed.files.isdisjoint(folders.files) else None
    return None


def _folders_or_tables(folders: LabelledData, tables: list[Path], settings: DataSettings) -> LabelledData:
    """The folders' labels, unless they only store the images or a `metadata` table names other labels for most."""
    only_store = _only_store_images(folders.classes)
    try:
        listed = _read_tables(tables, settings)
    except TstError as error:  # It may be captions, or a list of the classes' names.
        if only_store and len(folders.classes) > 1:
            raise TstError(f"{error}\n--as-is takes the folders {some(folders.classes)} for the classes.") from error
        if only_store and folders.classes[0].lower() in IMAGES_FOLDERS:
            raise
        listed = None
    if listed and (only_store or not listed.labels_guessed) and not _only_repeats(listed, folders):
        lists_most = 2 * len(listed.files & folders.files) >= len(folders.files)
        if only_store or (lists_most and any(map(_is_metadata, tables))):
            listed.warnings.append("The folders' names are not taken for classes. --as-is takes them, and no table.")
            return listed
        folders.warnings.append(f"{some(tables)} gives other labels or splits. To use those, give it as the data.")

    with_splits = [path for path in tables if split_named(path.stem) or "split" in path.stem.lower()]
    with_splits = with_splits or (tables if listed and len(listed.sources) > 1 else [])
    if with_splits and len(folders.sources) == 1 and not settings.split_column:
        [source] = folders.sources.values()
        source.unread_splits = printable(
            f"{some(with_splits)} may hold splits, and is not read. For that, give it as the data. "
            "--split-column none passes over it."
        )
        folders.warnings.append(source.unread_splits)
    for path in tables:
        add_group_ids(folders, path, settings)
    purpose = " for labels" if any(source.group_ids for source in folders.sources.values()) else ""
    folders.evidence += f". Not used{purpose}: {some([path.name for path in tables])}"
    return folders


def _only_store_images(folders: tuple[str, ...]) -> bool:
    """Whether folders are no classes, as `images`, `part_1` and `part_2`, or `images_001` and `images_002` are not."""
    without_numbers = {re.sub(r"\d+$", "", name).strip("_- ").lower() for name in folders}
    return len(folders) == 1 or are_batches(folders) or without_numbers <= set(IMAGES_FOLDERS)


def _only_repeats(listed: LabelledData, folders: LabelledData) -> bool:
    """Whether a table says what the folders say, for all their images or for some, whatever it calls the classes."""
    of_table, of_folders = _files_of_each_class(listed), _files_of_each_class(folders)
    is_within = all(any(files <= folder for folder in of_folders) for files in of_table)
    return is_within and len(of_table) <= len(of_folders) and len(listed.sources) <= len(folders.sources)


def _files_of_each_class(data: LabelledData) -> set[frozenset[str]]:
    files: dict[str, set[str]] = {}
    for source in data.sources.values():
        for row, label in enumerate(source.labels):
            files.setdefault(source.classes[label], set()).add(source.describe(row))
    return set(map(frozenset, files.values()))
