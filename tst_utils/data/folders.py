"""Users' images: class folders, tables of paths and labels, parquet files and Hub ids."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tst_utils.config.names import is_utf8, printable
from tst_utils.data.decoding import FileSource
from tst_utils.data.delimited_text import read_table
from tst_utils.data.hub import hub_sources
from tst_utils.data.images import Source, number_classes
from tst_utils.data.parquet import parquet_sources
from tst_utils.data.vocabulary import PATH_COLUMNS, SPLIT_NAMES, SPLITS
from tst_utils.errors import NotAvailable, TstError, some
from tst_utils.system.console import warn
from tst_utils.system.processes import ALONE, Processes

IMAGE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".ppm",
        ".pgm",
        ".avif",
        ".jp2",
    }
    | {".heic", ".heif"}  # Pillow cannot read these: listing them gets them reported, not passed over.
)
SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


def _entries(folder: Path) -> Iterator[Path]:
    """Only the names are held, since a million paths would take a gigabyte."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name.lower() not in SYSTEM_FILES]  # noqa: PTH208
    names.sort(key=lambda name: unicodedata.normalize("NFC", name))
    return (folder / name for name in names)


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    ancestors = ancestors or frozenset(parent.resolve() for parent in Path(os.path.abspath(folder)).parents)  # noqa: PTH100
    if (real := folder.resolve()) in ancestors:  # A link back to a parent.
        return
    for path in _entries(folder):
        yield from _walk(path, ancestors | {real}) if path.is_dir() else [path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def each_image(folder: Path) -> Iterator[Path]:
    return filter(is_image, _walk(folder))


def image_files(folder: Path) -> list[Path]:
    return list(each_image(folder))


def loose_images(folder: Path) -> Iterator[Path]:
    return filter(is_image, _entries(folder))


def possible_classes(folder: Path) -> list[str]:
    """The names of its folders, and of those in folders that are named like splits."""
    outer = [path for path in _entries(folder) if path.is_dir()]
    inner = [path for split in outer if split.name.lower() in SPLIT_NAMES for path in _entries(split) if path.is_dir()]
    return list(dict.fromkeys(unicodedata.normalize("NFC", path.name) for path in inner or outer))


def _file_source(name: str, pairs: list[tuple[str, str]]) -> Source:
    return FileSource(name, [path for path, _ in pairs], *number_classes([label for _, label in pairs]))


def _class_folders(folder: Path) -> list[tuple[str, str]]:
    pairs, loose, others, empty = [], [], [], []
    for entry in _entries(folder):
        if not entry.is_dir():
            if is_image(entry):
                loose.append(entry)
            continue
        # macOS stores accents apart from their letters; a model's class names have them joined.
        name, images = unicodedata.normalize("NFC", entry.name), []
        for path in _walk(entry):
            if is_image(path):
                images.append((str(path), name))
            else:
                others.append(path)
        if not images:
            empty.append(entry)
        elif not is_utf8(entry.name):
            raise TstError(f"The name of the class folder {printable(str(entry))} is not UTF-8. Rename it.")
        pairs += images
    for paths, reason in ((empty, "no images there"), (others, "not images"), (loose, "not in a class's folder")):
        if paths and pairs:
            warn(f"Leaving out {some(paths)}: {reason}.")
    return pairs


def _folder_sources(folder: Path) -> dict[str, Source]:
    subfolders = [path for path in _entries(folder) if path.is_dir()]
    named = [path for path in subfolders if path.name.lower() in SPLIT_NAMES]
    # A folder `train` that holds images itself is a class, as beside `bus` and `car`.
    found = {path: pairs for path in named if (pairs := _class_folders(path))}
    if not found:
        if pairs := _class_folders(folder):
            if len(named) == len(subfolders):
                raise TstError(f"The images in {some(named)} have no labels. Put them in one folder for each class.")
            return {"train": _file_source(str(folder), pairs)}
        if files := [path for path in _walk(folder) if path.suffix == ".parquet"]:
            return parquet_sources(files)
        raise TstError(f"{folder} has no class folders with images. Lay it out as FOLDER/CLASS/IMAGE, or give a table.")
    if len({SPLIT_NAMES[path.name.lower()] for path in found}) < len(found):
        raise TstError(f"Two of {some(list(found), 6)} name the same split. Merge or rename them.")
    if strays := [path for path in subfolders if path not in found and image_files(path)]:
        if any(path not in named for path in strays):
            raise TstError(f"{folder} mixes splits with other folders of images: {some(strays)}. Move one kind out.")
        warn(f"Leaving out {some(strays)}: its images are not in class folders.")
    return {SPLIT_NAMES[path.name.lower()]: _file_source(str(path), pairs) for path, pairs in found.items()}


def _locate(table: Path, written: str) -> Path:
    spellings = (unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))
    candidates = [table.parent / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111
    return next((path for path in candidates if os.path.exists(path)), candidates[0])  # noqa: PTH110


def _table_sources(path: Path) -> dict[str, Source]:
    table = read_table(path)
    files = [_locate(path, cell) for cell in table.cells(table.require(PATH_COLUMNS))]
    if not any(os.path.exists(file) for file in files):  # noqa: PTH110
        raise table.error(0, f"{files[0]} does not exist, nor does any other. Paths count from the table's folder")
    labels = table.labels()
    spellings: dict[str, str] = {}
    for position, label in enumerate(labels):
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise table.error(position, f"'{label}' and '{first}' differ only in case. Spell each class one way")
    split_column = table.find(("split",))
    names = ["train"] * len(files) if split_column is None else table.cells(split_column)
    splits: dict[str, list[tuple[str, str]]] = {}
    for position, name in enumerate(names):
        if name.lower() not in SPLIT_NAMES:
            raise table.error(position, f"the split is '{name}', not train, val or test")
        splits.setdefault(SPLIT_NAMES[name.lower()], []).append((str(files[position]), labels[position]))
    return {split: _file_source(f"{path} ({split})", pairs) for split, pairs in splits.items()}


def user_sources(location: str, cache: Path, processes: Processes = ALONE) -> dict[str, Source]:
    """The splits that the user's data has, by the names train, val and test."""
    path = Path(location)
    if path.is_dir():
        return _folder_sources(path)
    if path.is_file():
        return parquet_sources([path]) if path.suffix.lower() == ".parquet" else _table_sources(path)
    if path.is_absolute():
        raise NotAvailable(f"{path} does not exist. If the data has moved, give its new place with --data-dir.")
    if not (sources := hub_sources(location, SPLITS, cache, processes)):
        raise TstError(f"{location} has no split with images and labels.")
    return sources


def is_flat_folder(location: str) -> bool:
    """Whether it holds images, and no class folders."""
    path = Path(location)
    files = image_files(path) if path.is_dir() else []
    return bool(files) and all(file.parent == path for file in files)


def unlabelled_source(location: str, cache: Path, processes: Processes = ALONE) -> Source:
    """Images for OOD detection: every image in a folder, or the last split of any other data."""
    path = Path(location)
    if path.is_dir() and (files := image_files(path)):
        return _file_source(location, [(str(file), "unknown") for file in files])
    on_disk = user_sources(location, cache, processes) if path.is_absolute() or path.exists() else None
    for split in reversed(SPLITS):
        if split in (sources := on_disk or hub_sources(location, [split], cache, processes)):
            return sources[split]
    raise TstError(f"{location} has no split with images and labels.")
