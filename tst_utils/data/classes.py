"""Class names: their order and spelling, a model's file of them, and how the data's are matched to a model's."""

import difflib
import functools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.console import Description, Note
from tst_utils.errors import TstError, reading, some

IMAGENET_CLASSES = 1000
BACKGROUND = "background"
NEARLY_ALL = 3 / 4
NEARLY_ALIKE = 0.75  # By difflib's ratio: rose and roses, or grey and gray.
MOST_NAMED = 10
FORMS = 'Give UTF-8 text with a name a line, or JSON such as ["cat", "dog"], {"0": "cat", ...} or {"cat": 0, ...}.'

Numbering = Callable[[list[str]], tuple[np.ndarray, tuple[str, ...]]]
"""A function such as `number_classes`."""


def number_classes(names: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each image's label as a number, and the classes that those number, from each image's class name."""
    classes = sorted_classes(set(names))
    index = {name: label for label, name in enumerate(classes)}
    return np.array([index[name] for name in names], dtype=np.int64), classes


def sorted_classes(names: set[str]) -> tuple[str, ...]:
    numeric = all(name.isdecimal() for name in names)
    return tuple(sorted(names, key=lambda name: (int(name) if numeric else 0, name)))


def case_twins(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that differ only in case. Letters such as a and A may be classes of their own."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if len(label) > 1 and (first := spellings.setdefault(label.casefold(), label)) != label:
            return first, label
    return None


def with_crab_respelt(classes: Sequence[str]) -> tuple[str, ...]:
    """The classes with `crab` for `cra`, which the Hub's CIFAR-100 has, and the models that were trained on it."""
    return tuple("crab" if name == "cra" and "crab" not in classes else name for name in classes)


def read_classes(path: Path) -> tuple[str, ...]:
    """The names of a model's outputs that a file gives, in their order."""
    with reading(path, FORMS):
        text = path.read_text("utf-8-sig").strip()
        is_json = path.suffix.lower() == ".json" or text.startswith(("[", "{"))
        entries = _in_order(json.loads(text)) if is_json else _without_numbers(text.splitlines())
        names = tuple(map(_name, entries))
    if "" in names:
        raise TstError(f"Class {names.index('')} of {path}, counted from 0, has no name. Remove the blank or name it.")
    if len(names) < 2:
        raise TstError(f"{path} must name two classes or more. For one logit, name the negative class first. {FORMS}")
    return names


def _without_numbers(lines: list[str]) -> list[str]:
    """The names in lines such as `0 cat` and `1: dog`, if those count from 0. Or else the lines."""
    numbered = [re.fullmatch(rf"{number}[\s:,]+(\S.*)", line) for number, line in enumerate(lines)]
    return [line[1] for line in numbered if line] if all(numbered) else lines


def _in_order(parsed: Any) -> list[Any]:
    if isinstance(parsed, list):
        return parsed
    if not isinstance(parsed, dict):
        raise ValueError("it holds neither a list nor a mapping")
    parsed = parsed.get("id2label", parsed)  # The config.json of transformers.
    if all(type(value) is int for value in parsed.values()):
        by_number = {str(number): name for name, number in parsed.items()}
    else:
        by_number = parsed
    numbers = [str(number) for number in range(len(parsed))]
    if by_number.keys() != set(numbers):
        raise ValueError(f"its classes are not numbered from 0 to {len(parsed) - 1}")
    return [by_number[number] for number in numbers]


def _name(entry: Any) -> str:
    """An entry as one name, with commas between its synonyms. An ImageNet id in front counts as one."""
    synonyms = entry if isinstance(entry, list) else [entry]
    if not all(type(name) in (str, int) for name in synonyms):
        raise ValueError(f"{entry!r} is not a name")
    name = unicodedata.normalize("NFC", ", ".join(map(str, synonyms)).strip())
    return re.sub(r"^(n\d{8})\s+", r"\1, ", name)


# Matching the data's classes to a model's outputs.


def match_classes(classes: Sequence[str], outputs: Sequence[str] | None, note: Note) -> list[int] | None:
    """The model's output for each of the data's classes, or None if its classifier is for other classes."""
    if outputs is None:
        note(Description("The data's classes get a new classifier, which is trained on the model's features."))
        return None
    matched, unmatched = outputs_by_name(classes, outputs, note)
    if unmatched:
        spare = [name.partition(",")[0] for output, name in enumerate(outputs) if output not in matched]
        _check_not_misspelt(unmatched, len(classes), spare)
        line = (
            f"The data has other classes than the model ({some(unmatched)}, against {some(spare) or 'no more'}), "
            "so a new classifier is trained on its features."
        )
        may_be_the_same = len(spare) == len(unmatched)
        note(f"{line} If they are the same, spell them alike in --classes." if may_be_the_same else Description(line))
        return None
    return matched


def match_further(classes: Sequence[str], matched: dict[str, int], outputs: Sequence[str]) -> dict[str, int]:
    """`matched`, and those other `classes` that name an output in the same way."""
    others = [name for name in classes if name not in matched]
    further = dict(zip(others, _outputs_named(others, outputs), strict=True))
    for first in {0, _first_numbered_output(classes, outputs)}:
        if all(name == str(output - first) for name, output in matched.items()):
            further |= {name: first + int(name) for name in others if name.isdecimal()}
    return matched | {name: output for name, output in further.items() if output is not None}


def outputs_by_name(classes: Sequence[str], outputs: Sequence[str], note: Note) -> tuple[list[int], list[str]]:
    """The outputs of the data's classes, and those classes that have none to themselves."""
    matched = outputs_of_classes(classes, outputs, note)
    pairs = zip(classes, matched, strict=True)
    unmatched = [name for name, index in pairs if index is None or matched.count(index) > 1]
    return [index for index in matched if index is not None], unmatched


def outputs_of_classes(classes: Sequence[str], outputs: Sequence[str], note: Note) -> list[int | None]:
    """The model's output for each of the data's classes, where it has one."""
    matched = _outputs_named(classes, outputs)
    if _are_numbers(outputs) and any(map(_is_imagenet_id, classes)) and None not in matched:
        note(f"The model's {len(outputs):,} outputs have no names. The last 1,000 are taken for ImageNet's classes.")
    are_positions = all(name.isdecimal() and int(name) < len(outputs) for name in classes)
    # Ten numbered folders are no reason to believe that they are the first ten classes of ImageNet.
    if are_positions and 2 * _implied_count(classes) > len(outputs) and all(index is None for index in matched):
        first = _first_numbered_output(classes, outputs)
        note(f"The data's classes are numbers, taken as the model's outputs from {first}: 0 is '{outputs[first]}'.")
        return [first + int(name) for name in classes]
    return matched


def _check_not_misspelt(unmatched: list[str], classes: int, spare: list[str]) -> None:
    """Refuse a few other names, which are more likely a slip than a wish to lose the model's classifier."""
    spelt = {_key(name): name for name in spare}
    alike = (difflib.get_close_matches(_key(name), spelt.keys() - {_key(name)}, 1, NEARLY_ALIKE) for name in unmatched)
    if classes - len(unmatched) < NEARLY_ALL * classes and not all(alike):
        return
    pairs = [f"'{name}'" for name in unmatched]
    for position, name in enumerate(unmatched[:MOST_NAMED] if spare else ()):
        [nearest] = difflib.get_close_matches(_key(name), spelt, 1, 0)
        pairs[position] += f" (nearest: '{spelt[nearest]}')"
    raise TstError(
        f"No one output of the model matches {len(unmatched):,} of the data's {classes:,} classes: "
        f"{some(pairs, MOST_NAMED)}. Spell them alike, in the data or with --classes FILE, or leave their images out. "
        "To train a new classifier for the data's classes instead, pass --new-classifier."
    )


def _outputs_named(classes: Sequence[str], outputs: Sequence[str]) -> list[int | None]:
    found = {name: _output_named(name, outputs) for name in classes}
    folders = [name for name, output in found.items() if output is None and _is_imagenet_id(name)]
    if folders and outputs and not any(map(_is_imagenet_id, outputs)):
        of_ids = _outputs_of_ids(folders, outputs)
        found |= {folder: of_ids.get(folder) for folder in folders}
    return [found[name] for name in classes]


def _output_named(name: str, outputs: Sequence[str]) -> int | None:
    """The output of that name, unless there are several."""
    spellings = _spellings(tuple(outputs))
    for spelling in (("exact", name), ("loose", _key(name)), ("synonym", _key(name))):
        if found := spellings.get(spelling):
            return min(found) if len(found) == 1 else None
    return None


@functools.lru_cache(maxsize=4)
def _spellings(outputs: tuple[str, ...]) -> dict[tuple[str, str], set[int]]:
    """The outputs by each rule and spelling. ImageNet's names list synonyms, as in `tabby, tabby cat`."""
    found = defaultdict(set)
    for index, output in (*enumerate(outputs), *enumerate(with_crab_respelt(outputs))):
        found["exact", output].add(index)
        found["loose", _key(output)].add(index)
        for synonym in output.split(","):
            found["synonym", _key(synonym)].add(index)
    return found


def _key(name: str) -> str:
    """A name without its case and separators. A folder cannot be named `T-shirt/top`, so it has another one."""
    return re.sub(r"[\s/_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _are_numbers(outputs: Sequence[str]) -> bool:
    return all(name == str(output) for output, name in enumerate(outputs))


def _first_numbered_output(classes: Sequence[str], outputs: Sequence[str]) -> int:
    """The output that the class 0 means. ImageNet's numbers skip a background class, unless they reach 1000."""
    has_background = len(outputs) == IMAGENET_CLASSES + 1 and _key(outputs[0]) == BACKGROUND
    return int(has_background and "0" in classes and str(IMAGENET_CLASSES) not in classes)


def _implied_count(numbers: Sequence[str]) -> int:
    """How many classes the numbers stand for. Many with gaps between them are a sample of more."""
    span = max(map(int, numbers), default=0) - min(map(int, numbers), default=0) + 1
    return max(span, len(numbers)) if len(numbers) >= 10 else len(numbers)


# ImageNet's folder ids, such as n01440764. The list is timm's.


def _is_imagenet_id(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", name))


@functools.cache
def imagenet_names() -> dict[str, str]:
    """The synonyms of each folder id, in the order of a model's outputs."""
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        raise TstError("Matching ImageNet's folder ids to classes needs timm's list. Run `pip install timm`.") from None
    info = ImageNetInfo()
    return {folder: info.label_name_to_description(folder) for folder in info.label_names()}


def _outputs_of_ids(folders: Sequence[str], outputs: Sequence[str]) -> dict[str, int | None]:
    """The output of each folder id: by position if it is known, since ImageNet has two cranes, or else by name."""
    names = imagenet_names()
    if (first := _first_imagenet_output(outputs)) is not None:
        return {folder: first + position for position, folder in enumerate(names)}
    found = {folder: _output_named(names[folder], outputs) for folder in folders if folder in names}
    return {
        folder: _output_named(_first_synonym(names[folder]), outputs) if output is None else output
        for folder, output in found.items()
    }


def _first_imagenet_output(outputs: Sequence[str]) -> int | None:
    """Where ImageNet's classes start, if the outputs are those: 0, or 1 after a background class."""
    first = len(outputs) - IMAGENET_CLASSES
    if first not in (0, 1):
        return None
    pairs = zip(outputs[first:], imagenet_names().items(), strict=True)
    agreeing = sum(  # Libraries respell a few.
        _first_synonym(output) in (folder, *map(_key, names.split(","))) for output, (folder, names) in pairs
    )
    return first if agreeing >= 0.9 * IMAGENET_CLASSES or _are_numbers(outputs) else None


def _first_synonym(name: str) -> str:
    return _key(name.partition(",")[0])
