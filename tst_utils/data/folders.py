"""Images in class folders: which level of subfolders names the classes, and which the splits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import is_utf8, printable
from tst_utils.data.classes import case_twins
from tst_utils.data.labelled_data import LabelledData, LabelledFiles, NoLabels, file_source
from tst_utils.data.pixels import entries, walk
from tst_utils.data.vocabulary import (
    COUNTER_WORDS,
    IMAGES_FOLDERS,
    MASK_WORDS,
    SPLIT_NAMES,
    SPLITS,
    split_named,
    words_of,
)
from tst_utils.errors import TstError, some

AS_IS = "pass --as-is to take the folders for classes as they are"
MOST_WRAPPERS = 5
UNLABELLED_FOLDERS = ("unlabelled", "unlabeled", "unsorted")
TO_PREDICT = frozenset({"pred", "predict", "prediction", "predictions", *UNLABELLED_FOLDERS})
# `scan 1_mask.png` and `scan 1_mask_2.png` go with `scan 1.png`.
MASK_ENDING = re.compile(rf"[-_. ](?:{'|'.join(sorted(MASK_WORDS))})[-_\d]*\.\w+$", re.IGNORECASE)


@dataclass(eq=False)
class Folder:
    """A folder with images in it or below it."""

    path: Path
    subfolders: list["Folder"] = field(default_factory=list)
    own_images: list[str] = field(default_factory=list)
    all_images: list[str] = field(default_factory=list)
    """Its own and its subfolders', in the order of a walk. That order decides the splits, so it must never change."""

    @classmethod
    def of(cls, path: Path, images: Iterable[str]) -> "Folder":
        """The tree of folders that holds `images`, which come in the order of a walk."""
        top, start = cls(path), len(str(path).rstrip("/")) + 1
        for image in images:
            folder = top
            for name in image[start:].split("/")[:-1]:
                folder.all_images.append(image)
                if not folder.subfolders or folder.subfolders[-1].path.name != name:
                    folder.subfolders.append(cls(folder.path / name))
                folder = folder.subfolders[-1]
            folder.all_images.append(image)
            folder.own_images.append(image)
        return top

    @property
    def name(self) -> str:
        # macOS stores accents apart from their letters; a model's class names have them joined.
        return unicodedata.normalize("NFC", self.path.name)

    @property
    def subfolder_names(self) -> set[str]:
        return {folder.name.casefold() for folder in self.subfolders}


def _paths(folders: Iterable[Folder], most: int = 3) -> str:
    return some([folder.path for folder in folders], most)


class FolderScan:
    """The files below a folder, and what a reader has left out of them."""

    def __init__(self, folder: Path, is_image: Callable[[Path], bool]) -> None:
        images: list[str] = []
        self.other_files: list[Path] = []
        for path in walk(folder.absolute()):
            if is_image(path):
                images.append(str(path))
            else:
                self.other_files.append(path)
        self.top = Folder.of(folder.absolute(), images)
        self.warnings: list[str] = []
        self._unlabelled_splits: list[Folder] = []

    @property
    def parquet_files(self) -> list[Path]:
        return [path for path in self.other_files if path.suffix == ".parquet"]

    def split_folders(self, root: Folder, named: list[Folder], labelled: list[Folder]) -> dict[str, Folder]:
        """Each split's folder. Of the subfolders that are `named` like splits, the `labelled` ones hold classes.

        With none of those there are no splits: a folder `train` that holds images itself is a class, as beside `bus`.
        """
        if not labelled:
            if len(named) == len(root.subfolders):
                raise NoLabels(f"The images in {_paths(named)} have no labels. Put them in one folder for each class.")
            return {}
        splits = {str(split_named(folder.name)): folder for folder in labelled}
        if len(splits) < len(labelled):
            raise TstError(f"Two of {_paths(labelled, 6)} name the same split. Merge or rename them.")
        others = [folder for folder in root.subfolders if folder not in labelled]
        if foreign := [other for other in others if other not in named and TO_PREDICT.isdisjoint(words_of(other.name))]:
            raise TstError(
                f"{root.path} mixes splits with other folders of images: {_paths(foreign)}. Move one kind out."
            )
        self._unlabelled_splits = others
        return splits

    def class_folders(self, parent: Folder, level: int | None) -> list[Folder]:
        """The folders that lie so many levels below `parent`, or directly in it."""
        classes = [parent]
        for _ in range(level or 1):
            if loose := [image for folder in classes for image in folder.own_images]:
                self.warnings.append(f"Leaving out {some(loose)}: not in a class's folder.")
            parents, classes = classes, [inner for folder in classes for inner in folder.subfolders]
        if not classes:
            raise TstError(f"{parent.path} has no folders of images at --class-level {level}.")
        paths = {folder.path for folder in classes}
        if empty := [path for above in parents for path in entries(above.path) if path.is_dir() and path not in paths]:
            self.warnings.append(f"Leaving out {some(empty)}: no images there.")
        if others := [path for path in self.other_files if paths.intersection(path.parents)]:
            self.warnings.append(f"Leaving out {some(others)}: not images.")
        for folder in classes:
            if not is_utf8(folder.name):
                raise TstError(f"The name of the class folder {printable(str(folder.path))} is not UTF-8. Rename it.")
        return classes

    def labelled_data(self, root: Folder, splits: dict[str, Folder], files: dict[str, LabelledFiles]) -> LabelledData:
        evidence = "labelled by " + (f"the folders in {root.path}" if root.path != self.top.path else "their folders")
        if len(files) > 1:
            names = [splits[split].name for split in SPLITS if split in files and splits]
            evidence += f". The splits are {some(names) or 'the folders inside each class'}"
        sources = {split: file_source(str(splits.get(split, root).path), own) for split, own in files.items()}
        return LabelledData(sources, evidence, self.warnings)

    def warn_of_unlabelled_splits(self, data: LabelledData) -> None:
        """Name the splits without class folders, unless a table has labelled them."""
        used = data.files if self._unlabelled_splits else set()
        if left_out := [folder for folder in self._unlabelled_splits if used.isdisjoint(folder.all_images)]:
            data.warnings.insert(0, f"Leaving out {_paths(left_out)}: its images are not in class folders.")


def read_class_folders(scan: FolderScan, settings: DataSettings) -> LabelledData | None:
    """The images as their folders label them, or None where no image lies in a subfolder."""
    root = _without_masks(scan, settings.skip_masks)
    while not settings.class_level and _is_wrapper(root):
        root = root.subfolders[0]
    if not root.subfolders:
        return None

    named = _named_like_splits(root, settings)
    splits = scan.split_folders(root, named, [own for own in named if _unwrapped(own, named, settings).subfolders])
    classes = {}
    for split, folder in (splits or {"train": root}).items():
        parent = _unwrapped(folder, splits.values(), settings) if splits else root
        classes[split] = scan.class_folders(parent, settings.class_level)
        if not settings.class_level:
            _check_class_level(classes[split], scan.warnings)
    for split in [split for split in splits if _has_dummy_class(split, classes)]:
        scan.warnings.append(f"Leaving out {_paths(classes.pop(split))}: no other split has such a class.")

    inside = {} if splits or settings.split_column == "none" else _splits_inside(classes["train"])
    files = inside or files_by_split(classes, settings)
    for own in files.values():
        if twins := case_twins(label for _, label in own):
            raise TstError(f"The folders {' and '.join(twins)} differ only in case. Merge them, or {AS_IS}.")
    files = _without_unlabelled(files, settings.skip_unlabelled, scan.warnings)
    return scan.labelled_data(root, splits, _in_one_case(files, scan.warnings))


def files_by_split(classes: dict[str, list[Folder]], settings: DataSettings) -> dict[str, LabelledFiles]:
    """The images in each split's class folders, with their folder's name. --split-column none makes one split."""
    files: dict[str, LabelledFiles] = {}
    for split, folders in classes.items():
        own = files.setdefault("train" if settings.split_column == "none" else split, [])
        for folder in folders:
            label = folder.name
            own += [(image, label) for image in folder.all_images]
    return files


def _without_masks(scan: FolderScan, skip: bool) -> Folder:
    """The scanned folder without the segmentation masks that lie among its images."""
    images = scan.top.all_images
    mask_folders = _mask_folders(scan.top.path, {image.rpartition("/")[0] for image in images})
    masks = {image for image in images if image.rpartition("/")[0] in mask_folders}
    if originals := {image: image[: ending.start()] for image in images if (ending := MASK_ENDING.search(image))}:
        stems = {image.rpartition(".")[0] or image for image in images}
        masks |= {mask for mask, original in originals.items() if original in stems}
    if not masks:
        return scan.top
    if not skip:
        raise TstError(
            f"{len(masks):,} of the images look like segmentation masks: {some(sorted(masks), 2)}. "
            "Pass --skip-masks to leave them out, or --as-is if they are images to classify."
        )
    scan.warnings.append(f"Leaving out {len(masks):,} masks, such as {min(masks)}.")
    return Folder.of(scan.top.path, (image for image in images if image not in masks))


def _mask_folders(root: Path, folders: set[str]) -> set[str]:
    """Those of `folders` that hold masks.

    A class may be called `mask`, so such a name counts only beside pictures, or within each of several classes.
    """
    parts = {folder: Path(folder).relative_to(root).parts for folder in folders}
    levels = [(folder, own[:depth], name) for folder, own in parts.items() for depth, name in enumerate(own)]
    has_pictures = {parent for _, parent, name in levels if name.lower() in IMAGES_FOLDERS}
    has_pictures |= {own for own in parts.values() if own and not split_named(own[-1])}
    named = [(folder, parent) for folder, parent, name in levels if _is_named_like_masks(name)]
    classes = {parent for _, parent in named if parent and not any(map(split_named, parent[-2:]))}
    return {folder for folder, parent in named if parent in has_pictures or (parent in classes and len(classes) > 1)}


def _is_named_like_masks(name: str) -> bool:
    words = set(words_of(name))
    return bool(words & MASK_WORDS and not words & {"with", "without", "no"}) or name.lower() == "labels"


def _is_wrapper(folder: Folder) -> bool:
    """Whether a folder holds only one folder of folders, and perhaps a picture that shows the data off."""
    if len(folder.subfolders) != 1 or not folder.subfolders[0].subfolders:
        return False
    [inside] = folder.subfolders
    holds_splits = any(split_named(other.name) for other in inside.subfolders if other.subfolders)
    return inside.name.lower() not in SPLIT_NAMES or holds_splits


def _named_like_splits(root: Folder, settings: DataSettings) -> list[Folder]:
    """The subfolders with a split's name. Names such as `training_set` count only if more speaks for them.

    So test_tube and bullet_train are classes, unless they hold the same folders or nothing lies beside them.
    """
    loosely = [folder for folder in root.subfolders if split_named(folder.name)]
    nested = [folder for folder in loosely if folder.subfolders]
    inner = Counter(name for folder in nested for name in _unwrapped(folder, nested, settings).subfolder_names)
    are_several = len({split_named(folder.name) for folder in loosely}) > 1
    if are_several and (max(inner.values(), default=0) > 1 or len(loosely) == len(root.subfolders)):
        return loosely
    return [folder for folder in root.subfolders if folder.name.lower() in SPLIT_NAMES]


def _unwrapped(split: Folder, splits: Collection[Folder], settings: DataSettings) -> Folder:
    """The folder with a split's classes, past such as `train/images` and `train/train`.

    A split may have a single class, if another split has that class too.
    """
    classes = {name for other in splits if len(other.subfolders) > 1 for name in other.subfolder_names}
    while not settings.class_level and len(split.subfolders) == 1:
        [inside] = split.subfolders
        is_wrapper = inside.name.lower() in IMAGES_FOLDERS or inside.name == split.name or len(inside.subfolders) > 1
        if inside.name.casefold() in classes or not is_wrapper:
            break
        split = inside
    return split


def _check_class_level(classes: list[Folder], warnings: list[str]) -> None:
    """Refuse or warn where all classes hold the same folders, since those may be the classes."""
    names = {folder.name.casefold() for folder in classes}
    if copies := [folder for folder in classes if len(folder.subfolder_names & names - {folder.name.casefold()}) > 1]:
        raise TstError(f"{_paths(copies)} holds the other classes again. Move it out, or {AS_IS}.")
    inner = set.intersection(*(folder.subfolder_names for folder in classes))
    if len(classes) < 2 or len(inner) < 2 or all(map(split_named, inner)) or are_batches(inner):
        return
    outer = [folder.name for folder in classes]
    choice = f"--class-level 1 takes {some(outer)} for the classes, and --class-level 2 takes {some(sorted(inner))}."
    if are_batches(outer) or any(map(split_named, outer)) or len(inner) > 2 * len(outer):
        raise TstError(
            f"The folders in {classes[0].path.parent} all hold the same folders, so either level may name the "
            f"classes. {choice} If the outer ones are splits, name them train, val and test."
        )
    warnings.append(f"Each class holds the same folders, which are not taken for classes. {choice}")


def are_batches(names: Iterable[str]) -> bool:
    """Whether names only count portions of the data, as fold1 and fold2, set_a and set_b, or dates do."""
    return all(
        COUNTER_WORDS.intersection(words_of(name)) or re.match(r"(19|20)\d\d(\D|\d{4}|$)", name) for name in names
    )


def _has_dummy_class(split: str, classes: dict[str, list[Folder]]) -> bool:
    """Whether a split's only folder is one such as `test/unknown`, which is there to make unlabelled images load."""
    trained = {folder.name.casefold() for folder in classes.get("train", [])}
    return len(classes[split]) == 1 and len(trained) > 1 and classes[split][0].name.casefold() not in trained


def _splits_inside(classes: list[Folder]) -> dict[str, LabelledFiles]:
    """The files of splits that lie inside the classes, as `cat/train` and `cat/test` do. Empty if there are none."""
    parts = [(split_named(part.name), part, folder.name) for folder in classes for part in folder.subfolders]
    if len({split for split, _, _ in parts if split}) < 2:
        return {}
    outside = [image for folder in classes for image in folder.own_images]
    outside += [str(part.path) for split, part, _ in parts if not split]
    if outside:
        raise TstError(
            f"The classes hold folders that are named like splits, but not all images are in one: {some(outside)}. "
            "Move those, or pass --split-column none to have new splits made."
        )
    files: dict[str, LabelledFiles] = {}
    for split, part, label in parts:
        files.setdefault(str(split), []).extend((image, label) for image in part.all_images)
    return files


def _without_unlabelled(files: dict[str, LabelledFiles], skip: bool, warnings: list[str]) -> dict[str, LabelledFiles]:
    unlabelled = [path for own in files.values() for path, label in own if label.lower() in UNLABELLED_FOLDERS]
    if not unlabelled:
        return files
    if not skip:
        raise TstError(f"Images such as {unlabelled[0]} have no label. Pass --skip-unlabelled, or {AS_IS}.")
    warnings.append(f"Leaving out {len(unlabelled):,} images without a label, such as {unlabelled[0]}.")
    return {split: [file for file in own if file[1].lower() not in UNLABELLED_FOLDERS] for split, own in files.items()}


def _in_one_case(files: dict[str, LabelledFiles], warnings: list[str]) -> dict[str, LabelledFiles]:
    """The files with one name for a class that the splits write in different cases. The first split's way wins."""
    of_splits = [sorted({label for _, label in files[split]}) for split in SPLITS if split in files]
    # Letters such as a and A may be classes of their own, and then one split has both.
    distinct = {key for names in of_splits for key, count in Counter(map(str.casefold, names)).items() if count > 1}
    first: dict[str, str] = {}
    renamed = {}
    for name in (name for names in of_splits for name in names if name.casefold() not in distinct):
        if (spelling := first.setdefault(name.casefold(), name)) != name:
            renamed[name] = spelling
    if renamed:
        warnings.append(f"The splits differ in how they write {some(sorted(renamed))}. Each is taken for one class.")
    return {split: [(path, renamed.get(label, label)) for path, label in own] for split, own in files.items()}


def possible_classes(folder: Path) -> list[str]:
    """The names of a folder's subfolders, and of those within wrappers and splits. This looks at no file."""
    names: list[str] = []
    level = [folder]
    for _ in range(MOST_WRAPPERS):
        below = [[path for path in entries(parent) if path.is_dir()] for parent in level]
        names += [unicodedata.normalize("NFC", path.name) for paths in below for path in paths]
        level = [path for paths in below for path in paths if len(paths) == 1 or _is_no_class(path.name)]
    return sorted(dict.fromkeys(names), key=_is_no_class)


def _is_no_class(name: str) -> bool:
    return bool(split_named(name)) or name.lower() in IMAGES_FOLDERS
