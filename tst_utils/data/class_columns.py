"""Which class each column of predictions is for, by its header or its place."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.console import warn
from tst_utils.data.labels import IGNORED
from tst_utils.data.vocabulary import COUNTER_WORDS, FILLER_WORDS, column_key, words_of
from tst_utils.errors import TstError, some

NEGATIONS = ("not", "non", "no")
TRUTH_VALUES = {"false": "0", "true": "1"}


@dataclass(frozen=True)
class Family:
    """Columns whose headers differ in the class alone, such as P(cat) and P(dog)."""

    prefix: str
    suffix: str
    classes: dict[int, str]
    """By a column's position, the key of its class."""

    @property
    def words(self) -> set[str]:
        return set(words_of(f"{self.prefix} {self.suffix}"))


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


def class_key(label: str) -> str:
    return str(int(label)) if are_numbers([label]) else column_key(label)


def are_numbers(keys: Collection[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in keys)


def numbered_families(headers: Sequence[str]) -> list[Family]:
    found: dict[tuple[str, str], dict[int, str]] = {}
    for position, header in enumerate(header.lower() for header in headers):
        for number in re.finditer(r"((?:(?<![^\W_])-)?[0-9]{1,18})(?:\.0+(?!\d))?", header):
            found.setdefault((header[: number.start()], header[number.end() :]), {})[position] = str(int(number[1]))
    return [
        Family(prefix, suffix, classes)
        for (prefix, suffix), classes in found.items()
        if len(classes) > 1 and not COUNTER_WORDS.intersection(words_of(prefix)[-1:])
    ]


def named_families(headers: Sequence[str], keys: Collection[str]) -> list[Family]:
    """Those that have a column for each of the `keys`."""
    header_keys, first = [class_key(header) for header in headers], max(sorted(keys), key=len)
    frames = {
        (header[: at.start()], header[at.end() :])
        for header in header_keys
        for at in re.finditer(re.escape(first), header)
    }
    families = []
    for prefix, suffix in sorted(frames):
        frame = re.compile(f"{re.escape(prefix)}(.+){re.escape(suffix)}")
        classes = {
            position: found[1] for position, header in enumerate(header_keys) if (found := frame.fullmatch(header))
        }
        if set(keys) <= set(classes.values()):
            families.append(Family(prefix, suffix, classes))
    return families


def _classes_of_columns(headers: Sequence[str], keys: Collection[str]) -> list[str] | None:
    """Each column's class as a key, if the headers are one family that has all the `keys`."""
    for family in numbered_families(headers) if are_numbers(keys) else named_families(headers, keys):
        if len(family.classes) == len(headers) and set(keys) <= set(family.classes.values()):
            return list(family.classes.values())
    return None


def class_in_header(header: str, keys: Collection[str]) -> str | None:
    """The class that a single column is named after, as `p_cat` and `logit0` are, and `p_fold0` is not."""
    words = words_of(header.replace("-1", "_minus1")) if "-1" in keys else words_of(header)
    for key in sorted(keys, key=lambda key: (-len(key), key)):
        own = words_of(key.replace("-", "minus"))
        at = next((at for at in range(len(words)) if own and words[at : at + len(own)] == own), None)
        if at is None:
            continue
        before, others = words[:at], {*words[:at], *words[at + len(own) :]}
        if not are_numbers([key]):
            return None if others.intersection(NEGATIONS) else key
        if (others and others <= FILLER_WORDS) or (not others and key != "0"):
            return key
        is_last = not words[at + len(own) :] and not any(word.isdecimal() for word in before[-1:])
        if key == "0" and is_last and not COUNTER_WORDS.intersection(before[-1:]):
            raise TstError(
                f"The single column is named {header}, where 0 may or may not mean its class. "
                "Say which class it is for with --positive-class, or name it p_0 or p_1."
            )
    return None


def _of_one_column(header: str, spelling: dict[str, str], source: str) -> tuple[list[str], tuple[str, ...]]:
    """The keys and the names of the two classes. The column's own comes second."""
    usual = next((pair for pair in (("0", "1"), ("-1", "1"), ("false", "true")) if spelling.keys() <= set(pair)), ())
    if len(spelling) > 2:
        raise TstError(
            f"{source} has one column of predictions, and the labels {some(sorted(spelling.values()), 5)}. "
            "Give a column for each class, or a column named predicted beside its confidence."
        )
    second = class_in_header(header, usual or spelling) or (usual and usual[1])
    if not second:
        raise TstError(
            f"{source} has one column of predictions. Say which of {some(sorted(spelling.values()))} it is for with "
            "--positive-class, or name it after its class."
        )
    first = next((key for key in usual or spelling if key != second), f"not {second}")
    return [first, second], (spelling.get(first, first), spelling.get(second, second))


def _by_position(headers: Sequence[str], keys: Collection[str]) -> list[str]:
    """The number that each column stands for, where no header gives it. Numbered headers still set the order."""
    if len(headers) == 2 and set(keys) == {"-1", "1"}:
        return ["-1", "1"]
    for family in numbered_families(headers):
        numbers = [int(key) for key in family.classes.values()]
        if sorted(numbers) == list(range(1, len(headers) + 1)) and "0" in keys:
            return [str(number - 1) for number in numbers]
        if len(numbers) == len(headers) and family.words <= FILLER_WORDS:
            return list(family.classes.values())
    return list(numbered_classes(len(headers)))


@dataclass(frozen=True)
class Matched:
    labels: np.ndarray
    """Each as the position of its class."""
    classes: tuple[str, ...]
    rests_on_order: bool
    """Whether the headers alone do not prove it."""


def match_labels(headers: Sequence[str], written: Sequence[str], source: str, row: Callable[[int], str]) -> Matched:
    """An empty label is ignored."""
    key_of = {label: class_key(label) for label in dict.fromkeys(written) if label}
    if not key_of:
        raise TstError(f"{source} has no row with a label.")
    if (
        len(headers) > 1
        and set(key_of.values()) <= TRUTH_VALUES.keys()
        and not named_families(headers, key_of.values())
    ):
        key_of = {label: TRUTH_VALUES[key] for label, key in key_of.items()}
    spelling = {key: label for label, key in key_of.items()}
    if len(headers) == 1:
        keys, classes = _of_one_column(headers[0], spelling, source)
        rests_on_order = class_in_header(headers[0], keys) is None
    elif named := _classes_of_columns(headers, spelling):
        keys, classes = named, tuple(spelling.get(key, key) for key in named)
        rests_on_order = are_numbers(keys) and keys != sorted(keys, key=int)
    elif are_numbers(spelling):
        keys, classes, rests_on_order = _by_position(headers, spelling), tuple(headers), True
    else:
        keys, classes, rests_on_order = _nearest_keys(headers, spelling), tuple(headers), False
    if len(set(keys)) < len(keys):
        raise TstError(f"{source} has two columns for one class, among {some(headers, 8)}.")
    index = {key: position for position, key in enumerate(keys)}
    if unknown := [label for label, key in key_of.items() if key not in index]:
        place, columns = row(written.index(unknown[0])), some(headers, 8)
        if are_numbers(spelling) and keys == list(numbered_classes(len(keys))):
            raise TstError(
                f"{place} has the label {unknown[0]}, and the columns {columns} stand for 0 to {keys[-1]}. "
                "If the labels count from 1, give each column's with --class-names 1 2 ..."
            )
        raise TstError(
            f"{place}: the label '{unknown[0]}' has no column among {columns}. "
            "If the headers do not name the classes, --class-names does, in their order."
        )
    positions = {label: index[key] for label, key in key_of.items()} | {"": IGNORED}
    return Matched(np.array([positions[label] for label in written], np.float64), classes, rests_on_order)


def _nearest_keys(headers: Sequence[str], keys: Collection[str]) -> list[str]:
    """Of the family that has most of the labels, so that a message can name one that it lacks."""
    readings = (_classes_of_columns(headers, [key]) or [] for key in sorted(keys)[:20])
    return max([[class_key(header) for header in headers], *readings], key=lambda found: len(set(found) & set(keys)))


def numbers_of_columns(headers: Sequence[str]) -> list[str] | None:
    """If the headers are 0, 1, 2... in any order, bare or as in `p(0)`."""
    return _classes_of_columns(headers, numbered_classes(len(headers)))


def column_order(headers: Sequence[str], classes: Sequence[str]) -> list[int]:
    """For each of a calibrator's classes, its column among new predictions. A single column counts as the second."""
    keys, numbers = [class_key(name) for name in classes], numbered_classes(len(classes))
    if len(headers) == 1:
        return [1, 0] if class_in_header(headers[0], keys) == keys[0] else [0, 1]
    if sorted(headers) == sorted(classes):
        position = {header: position for position, header in enumerate(headers)}
        return [position[name] for name in classes]
    for wanted in (keys, numbers):
        if (names := _classes_of_columns(headers, wanted)) and sorted(names) == sorted(set(wanted)):
            position = {name: position for position, name in enumerate(names)}
            return [position[name] for name in wanted]
    if tuple(classes) == numbers:  # It was fitted without names, so only the order can say.
        warn(f"The calibrator has no class names, so the columns are taken in their order: {some(headers, 8)}.")
        return list(range(len(classes)))
    raise TstError(
        f"The columns ({some(headers, 8)}) are not the calibrator's classes ({some(classes, 8)}). "
        "--class-names gives each column's class."
    )


def positions_in(
    classes: Sequence[str], written: Sequence[str], headers: Sequence[str] | None, row: Callable[[int], str]
) -> np.ndarray:
    """The labels of new data, among a stored model's classes: by name, or else as numbers from 0. Empty is ignored."""
    index = {class_key(name): position for position, name in enumerate(classes)}
    exact = {name: position for position, name in enumerate(classes)}
    found = {label: exact.get(label, index.get(class_key(label))) for label in dict.fromkeys(written) if label}
    if found and all(position is None for position in found.values()) and are_numbers(list(found)):
        if headers and column_order(headers, classes) != list(range(len(classes))):
            raise TstError(
                f"The labels are numbers, and the columns are not in the calibrator's order ({some(classes, 8)}), "
                "so they could mean either order. Give the labels as names."
            )
        found = {label: int(label) if 0 <= int(label) < len(classes) else None for label in found}
    if len(classes) == 2 and found.keys() == {"-1", "1"} and found["-1"] is None and found["1"] is not None:
        found["-1"] = 1 - found["1"]
    for label, position in found.items():
        if position is None:
            raise TstError(
                f"{row(written.index(label))}: the label '{label}' is none of {some(classes, 8)}, nor a number from 0 "
                f"to {len(classes) - 1}. Mend it, or pass --unlabelled."
            )
    return np.array([found.get(label, IGNORED) for label in written], np.int64)


# Where only their order says which class each column is for, the labels can show that it is the wrong one.


STANDARD_ERRORS = 4
MOST_CLASSES = 2000


def _another_order_wins(guesses: np.ndarray, labels: np.ndarray, classes: int) -> bool:
    """The best order on each half of the rows is tried on the other half, and McNemar's test compares."""
    half = np.random.default_rng(0).random(len(labels)) < 0.5
    reordered = np.empty_like(guesses)
    for rows in (half, ~half):
        counts = np.bincount(guesses[rows] * classes + labels[rows], minlength=classes**2).reshape(classes, classes)
        _, order = scipy.optimize.linear_sum_assignment(counts + 0.5 * np.eye(classes), maximize=True)
        reordered[~rows] = order[guesses[~rows]]
    change = (reordered == labels).astype(int) - (guesses == labels)
    return bool(change.sum() > STANDARD_ERRORS * np.sqrt(np.abs(change).sum()))


def contradicts_order(values: np.ndarray, labels: np.ndarray) -> bool:
    """`values` are logits or probabilities of (rows, columns). A single column is the second of two classes."""
    usable = (labels >= 0) & np.isfinite(values).all(1)
    if values.shape[1] > MOST_CLASSES or not usable.any():
        return False
    values, labels = values if usable.all() else values[usable], labels[usable].astype(int)
    if values.shape[1] == 1:
        threshold = 0.5 if values.min() >= 0 and values.max() <= 1 else 0
        values = np.hstack([2 * threshold - values, values])
    # A model that merely favours the wrong class does not count, so the columns are also compared without their means.
    wins = functools.partial(_another_order_wins, labels=labels, classes=values.shape[1])
    return wins(values.argmax(1)) and wins((values - values.mean(0)).argmax(1))


def guesses_contradict_order(guesses: np.ndarray, labels: np.ndarray) -> bool:
    """Both name the classes in the same way."""
    classes, positions = np.unique(np.concatenate([guesses, labels]), return_inverse=True)
    guessed, true = np.split(positions, 2)
    return len(classes) <= MOST_CLASSES and len(set(guesses)) > 1 and _another_order_wins(guessed, true, len(classes))
