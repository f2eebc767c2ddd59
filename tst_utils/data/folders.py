"""Which level of a folder's subfolders names the classes, and which the splits."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import is_utf8, printable
from tst_utils.data.listing import Listing, NoLabels, Pairs, case_twins, file_source, one_spelling
from tst_utils.data.pixels import entries, has_image_suffix, is_image, walk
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

# Segmentation masks among a classifier's images.


# `scan 1_mask.png` and `scan 1_mask_2.png` go with `scan 1.png`.
MARKED_FILE = re.compile(rf"[-_. ](?:{'|'.join(sorted(MASK_WORDS))})[-_\d]*\.\w+$", re.IGNORECASE)


def _is_marked(name: str) -> bool:
    words = set(words_of(name))
    return bool(words & MASK_WORDS and not words & {"with", "without", "no"}) or name.lower() == "labels"


def _stem(file: str) -> str:
    return file.rpartition(".")[0] or file


def _folders_of_masks(root: Path, folders: set[str]) -> set[str]:
    """A class may be called `mask`, so a name counts only beside pictures, or within each of several classes."""
    parts = {folder: Path(folder).relative_to(root).parts for folder in folders}
    levels = [(folder, own[:at], name) for folder, own in parts.items() for at, name in enumerate(own)]
    has_pictures = {parent for _, parent, name in levels if name.lower() in IMAGES_FOLDERS}
    has_pictures |= {own for own in parts.values() if own and not split_named(own[-1])}
    marked = [(folder, parent) for folder, parent, name in levels if _is_marked(name)]
    classes = {parent for _, parent in marked if parent and not any(map(split_named, parent[-2:]))}
    return {folder for folder, parent in marked if parent in has_pictures or (parent in classes and len(classes) > 1)}


def find_masks(root: Path, files: list[str]) -> set[str]:
    folders = _folders_of_masks(root, {file.rpartition("/")[0] for file in files})
    masks = {file for file in files if file.rpartition("/")[0] in folders}
    named = {file: file[: mark.start()] for file in files if (mark := MARKED_FILE.search(file))}
    stems = set(map(_stem, files)) if named else set()
    return masks | {file for file, twin in named.items() if twin in stems}


def without_masks(root: Path, files: list[str], skip: bool, warnings: list[str]) -> list[str]:
    if not (masks := find_masks(root, files)):
        return files
    if not skip:
        raise TstError(
            f"{len(masks):,} of the images look like segmentation masks: {some(sorted(masks), 2)}. "
            "Pass --skip-masks to leave them out, or --as-is if they are images to classify."
        )
    warnings.append(f"Leaving out {len(masks):,} masks, such as {min(masks)}.")
    return [file for file in files if file not in masks]


AS_IS = "pass --as-is to take the folders for classes as they are"
MOST_WRAPPERS = 5
UNLABELLED_FOLDERS = ("unlabelled", "unlabeled", "unsorted")
TO_PREDICT = frozenset({"pred", "predict", "prediction", "predictions", *UNLABELLED_FOLDERS})


@dataclass(eq=False)
class Tree:
    """A folder's images, and those of its subfolders that hold any."""

    path: Path
    images: list[str]
    folders: list["Tree"]
    files: list[str]
    """All images below it, in the order of a walk. That order decides the splits, so it must never change."""

    @property
    def name(self) -> str:
        # macOS stores accents apart from their letters; a model's class names have them joined.
        return unicodedata.normalize("NFC", self.path.name)

    @property
    def inner_names(self) -> set[str]:
        return {folder.name.casefold() for folder in self.folders}


def _tree(root: Path, files: list[str]) -> Tree:
    top = Tree(root, [], [], [])
    for file in files:
        tree = top
        for part in file[len(str(root).rstrip("/")) + 1 :].split("/")[:-1]:
            tree.files.append(file)
            if not tree.folders or tree.folders[-1].path.name != part:
                tree.folders.append(Tree(tree.path / part, [], [], []))
            tree = tree.folders[-1]
        tree.files.append(file)
        tree.images.append(file)
    return top


def _paths(trees: list[Tree]) -> str:
    return some([tree.path for tree in trees])


class FolderReader:
    def __init__(self, folder: Path, settings: DataSettings) -> None:
        self.settings = settings
        self.warnings: list[str] = []
        self.others: list[Path] = []
        """The files that are no images."""
        self.unlabelled: list[Tree] = []
        """The splits that have no class folders."""
        images = []
        for path in walk(folder := folder.absolute()):
            if has_image_suffix(path) if settings.as_is else is_image(path):
                images.append(str(path))
            else:
                self.others.append(path)
        self.whole = _tree(folder, images)

    def listing(self) -> Listing | None:
        """None where no image lies in a subfolder."""
        root = self.whole
        if not self.settings.as_is:
            root = _tree(root.path, without_masks(root.path, root.files, self.settings.skip_masks, self.warnings))
            while self._is_wrapper(root) and not self.settings.class_level:
                root = root.folders[0]
        if not root.folders:
            return None
        outer = self._outer_splits(root)
        classes = {
            split: self._classes(tree, list(outer.values())) for split, tree in (outer or {"train": root}).items()
        }
        for split in [split for split in outer if not self.settings.as_is and _is_one_heap(classes[split], classes)]:
            self.warnings.append(f"Leaving out {_paths(classes.pop(split))}: no other split has such a class.")
        inner = {} if outer or self.settings.as_is else self._inner_splits(classes["train"])
        splits = inner or {split: self._pairs(folders) for split, folders in classes.items()}
        if self.settings.split_column == "none":
            splits = {"train": [pair for pairs in splits.values() for pair in pairs]}
        if not self.settings.as_is:
            splits = self._with_checked_names(splits)
        evidence = "labelled by " + (f"the folders in {root.path}" if root.path != self.whole.path else "their folders")
        if len(splits) > 1:
            names = "the folders inside each class" if inner else some([outer[s].name for s in SPLITS if s in splits])
            evidence += f". The splits are {names}"
        names_of = {split: str(tree.path) for split, tree in outer.items()}
        sources = {split: file_source(names_of.get(split, str(root.path)), pairs) for split, pairs in splits.items()}
        return Listing(dict(sources), evidence, self.warnings)

    @staticmethod
    def _is_wrapper(tree: Tree) -> bool:
        """It holds one folder of folders, and perhaps a picture that shows the data off."""
        if len(tree.folders) != 1 or not tree.folders[0].folders:
            return False
        inside = tree.folders[0]
        return inside.name.lower() not in SPLIT_NAMES or any(
            split_named(other.name) for other in inside.folders if other.folders
        )

    def _outer_splits(self, root: Tree) -> dict[str, Tree]:
        """A folder `train` that holds images itself is a class, as beside `bus` and `car`."""
        named = [tree for tree in root.folders if tree.name.lower() in SPLIT_NAMES]
        loosely = [] if self.settings.as_is else [tree for tree in root.folders if split_named(tree.name)]
        nested = [tree for tree in loosely if tree.folders]
        # test_tube and bullet_train are classes too, unless they hold the same folders.
        shared = Counter(name for tree in nested for name in self._unwrapped(tree, nested).inner_names)
        if len({split_named(tree.name) for tree in loosely}) > 1 and (
            max(shared.values(), default=0) > 1 or len(loosely) == len(root.folders)
        ):
            named = loosely
        found = [tree for tree in named if self._unwrapped(tree, named).folders]
        if not found:
            if len(named) == len(root.folders):
                raise NoLabels(f"The images in {_paths(named)} have no labels. Put them in one folder for each class.")
            return {}
        splits = {str(split_named(tree.name)): tree for tree in found}
        if len(splits) < len(found):
            raise TstError(
                f"Two of {some([tree.path for tree in found], 6)} name the same split. Merge or rename them."
            )
        strays = [tree for tree in root.folders if tree not in found]
        if foreign := [tree for tree in strays if tree not in named and TO_PREDICT.isdisjoint(words_of(tree.name))]:
            raise TstError(
                f"{root.path} mixes splits with other folders of images: {_paths(foreign)}. Move one kind out."
            )
        self.unlabelled = strays
        return splits

    def _unwrapped(self, split: Tree, splits: list[Tree]) -> Tree:
        """Past `train/images` and `train/train`. A split may have a single class, if another split has it too."""
        others = {name for other in splits if len(other.folders) > 1 for name in other.inner_names}
        while not self.settings.as_is and not self.settings.class_level and len(split.folders) == 1:
            inside = split.folders[0]
            is_level = inside.name.lower() in IMAGES_FOLDERS or inside.name == split.name
            if inside.name.casefold() in others or not (is_level or len(inside.folders) > 1):
                break
            split = inside
        return split

    def _classes(self, tree: Tree, splits: list[Tree]) -> list[Tree]:
        level = [self._unwrapped(tree, splits) if splits else tree]
        for _ in range(self.settings.class_level or 1):
            if loose := [image for parent in level for image in parent.images]:
                self.warnings.append(f"Leaving out {some(loose)}: not in a class's folder.")
            parents, level = level, [folder for parent in level for folder in parent.folders]
        if not level:
            raise TstError(f"{tree.path} has no folders of images at --class-level {self.settings.class_level}.")
        held = {folder.path for folder in level}
        if empty := [path for parent in parents for path in entries(parent.path) if path.is_dir() and path not in held]:
            self.warnings.append(f"Leaving out {some(empty)}: no images there.")
        if others := [path for path in self.others if held.intersection(path.parents)]:
            self.warnings.append(f"Leaving out {some(others)}: not images.")
        for folder in level:
            if not is_utf8(folder.name):
                raise TstError(f"The name of the class folder {printable(str(folder.path))} is not UTF-8. Rename it.")
        if not (self.settings.as_is or self.settings.class_level):
            self._check_level(level)
        return level

    def _check_level(self, classes: list[Tree]) -> None:
        """Where all classes hold the same folders, those may be the classes."""
        names = {folder.name.casefold() for folder in classes}
        if copies := [folder for folder in classes if len(folder.inner_names & names - {folder.name.casefold()}) > 1]:
            raise TstError(f"{_paths(copies)} holds the other classes again. Move it out, or {AS_IS}.")
        inner = set.intersection(*(folder.inner_names for folder in classes))
        if len(classes) < 2 or len(inner) < 2 or all(map(split_named, inner)) or are_batches(inner):
            return
        outer = [folder.name for folder in classes]
        choice = (
            f"--class-level 1 takes {some(outer)} for the classes, and --class-level 2 takes {some(sorted(inner))}."
        )
        if are_batches(set(outer)) or any(map(split_named, outer)) or len(inner) > 2 * len(outer):
            raise TstError(
                f"The folders in {classes[0].path.parent} all hold the same folders, so either level may name the "
                f"classes. {choice} If the outer ones are splits, name them train, val and test."
            )
        self.warnings.append(f"Each class holds the same folders, which are not taken for classes. {choice}")

    def _inner_splits(self, classes: list[Tree]) -> dict[str, Pairs]:
        """As in `cat/train` and `cat/test`."""
        parts = [(split_named(part.name), part, folder.name) for folder in classes for part in folder.folders]
        if len({split for split, _, _ in parts if split}) < 2 or self.settings.split_column == "none":
            return {}
        outside = [image for folder in classes for image in folder.images]
        if outside := outside + [str(part.path) for split, part, _ in parts if not split]:
            raise TstError(
                f"The classes hold folders that are named like splits, but not all images are in one: {some(outside)}. "
                "Move those, or pass --split-column none to have new splits made."
            )
        splits: dict[str, Pairs] = {}
        for split, part, label in parts:
            splits.setdefault(str(split), []).extend((file, label) for file in part.files)
        return splits

    @staticmethod
    def _pairs(classes: list[Tree]) -> Pairs:
        return [(file, name) for folder in classes for name in [folder.name] for file in folder.files]

    def _with_checked_names(self, splits: dict[str, Pairs]) -> dict[str, Pairs]:
        for pairs in splits.values():
            if twins := case_twins(dict.fromkeys(label for _, label in pairs)):
                raise TstError(f"The folders {' and '.join(twins)} differ only in case. Merge them, or {AS_IS}.")
        if unlabelled := [
            path for pairs in splits.values() for path, label in pairs if label.lower() in UNLABELLED_FOLDERS
        ]:
            if not self.settings.skip_unlabelled:
                raise TstError(f"Images such as {unlabelled[0]} have no label. Pass --skip-unlabelled, or {AS_IS}.")
            self.warnings.append(f"Leaving out {len(unlabelled):,} images without a label, such as {unlabelled[0]}.")
            splits = {
                split: [pair for pair in pairs if pair[1].lower() not in UNLABELLED_FOLDERS]
                for split, pairs in splits.items()
            }
        splits, renamed = one_spelling(splits)
        if renamed:
            self.warnings.append(f"The splits differ in how they write {some(renamed)}. Each is taken for one class.")
        return splits


def _is_one_heap(folders: list[Tree], splits: dict[str, list[Tree]]) -> bool:
    """As `test/unknown` is, which only makes unlabelled images load."""
    trained = {folder.name.casefold() for folder in splits.get("train", [])}
    return len(folders) == 1 and len(trained) > 1 and folders[0].name.casefold() not in trained


def are_batches(names: set[str]) -> bool:
    """Such as fold1 and fold2, set_a and set_b, or dates."""
    return all(
        COUNTER_WORDS.intersection(words_of(name)) or re.match(r"(19|20)\d\d(\D|\d{4}|$)", name) for name in names
    )


def possible_classes(folder: Path) -> list[str]:
    """The names of its folders, and of those within wrappers and splits. This looks at no file."""
    names: list[str] = []
    level = [folder]
    for _ in range(MOST_WRAPPERS):
        below = [[path for path in entries(parent) if path.is_dir()] for parent in level]
        names += [unicodedata.normalize("NFC", path.name) for paths in below for path in paths]
        level = [path for paths in below for path in paths if len(paths) == 1 or _is_no_class(path.name)]
    return sorted(dict.fromkeys(names), key=_is_no_class)


def _is_no_class(name: str) -> bool:
    return bool(split_named(name)) or name.lower() in IMAGES_FOLDERS
