"""Segmentation masks among a classifier's images."""

import re
from pathlib import Path

from tst_utils.data.vocabulary import IMAGES_FOLDERS, MASK_WORDS, split_named, words_of
from tst_utils.errors import TstError, some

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
