"""Which class each column of predictions is for, by its header or its place.

Labels and headers are compared as keys, from `class_key`: `Hot Dog` is `hot_dog`, and `07` is `7`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.console import warn
from tst_utils.data.labels import IGNORED
from tst_utils.data.probabilities import likeliest_classes
from tst_utils.data.vocabulary import COUNTER_WORDS, FILLER_WORDS, column_key, words_of
from tst_utils.errors import TstError, some

NEGATIONS = ("not", "non", "no")
BOOLEANS = {"false": "0", "true": "1"}
USUAL_PAIRS = (("0", "1"), ("-1", "1"), ("false", "true"))
STANDARD_ERRORS = 4  # By which another order of the columns must win.
MOST_CLASSES = 2000  # With more, no other order is searched for.


def class_key(label: str) -> str:
    return str(int(label)) if are_numbers([label]) else column_key(label)


def class_keys(labels: Iterable[str]) -> set[str]:
    return {class_key(label) for label in set(labels)}


def are_numbers(keys: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,18}", key) for key in keys)


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


# The classes in headers.


@dataclass(frozen=True)
class HeaderPattern:
    """Headers that differ in the class alone, such as P(cat) and P(dog)."""

    prefix: str
    suffix: str
    classes: dict[int, str]
    """The key of each such header's class, by the header's position."""

    @property
    def words(self) -> set[str]:
        return set(words_of(f"{self.prefix} {self.suffix}"))


def numbered_patterns(headers: Sequence[str]) -> list[HeaderPattern]:
    """The patterns whose headers differ in a number, unless that counts something else, as in `p_fold0`."""
    found: dict[tuple[str, str], dict[int, str]] = {}
    for position, header in enumerate(header.lower() for header in headers):
        for number in re.finditer(r"((?:(?<![^\W_])-)?[0-9]{1,18})(?:\.0+(?!\d))?", header):
            found.setdefault((header[: number.start()], header[number.end() :]), {})[position] = str(int(number[1]))
    return [
        HeaderPattern(prefix, suffix, classes)
        for (prefix, suffix), classes in found.items()
        if len(classes) > 1 and not COUNTER_WORDS.intersection(words_of(prefix)[-1:])
    ]


def named_patterns(headers: Sequence[str], keys: Collection[str]) -> list[HeaderPattern]:
    """The patterns that have a header for each of the `keys`."""
    header_keys, longest = [class_key(header) for header in headers], max(sorted(keys), key=len)
    around_longest = {
        (header[: at.start()], header[at.end() :])
        for header in header_keys
        for at in re.finditer(re.escape(longest), header)
    }
    patterns = []
    for prefix, suffix in sorted(around_longest):
        matches = map(re.compile(f"{re.escape(prefix)}(.+){re.escape(suffix)}").fullmatch, header_keys)
        classes = {position: match[1] for position, match in enumerate(matches) if match}
        if set(keys) <= set(classes.values()):
            patterns.append(HeaderPattern(prefix, suffix, classes))
    return patterns


def _keys_in_headers(headers: Sequence[str], keys: Collection[str]) -> list[str]:
    """Each column's class, if all headers follow one pattern that has all the `keys`. Else nothing."""
    for pattern in numbered_patterns(headers) if are_numbers(keys) else named_patterns(headers, keys):
        if len(pattern.classes) == len(headers) and set(keys) <= set(pattern.classes.values()):
            return list(pattern.classes.values())
    return []


def have_class_numbers(headers: Sequence[str]) -> bool:
    """Whether the headers are 0, 1, 2... in any order, bare or as in `p(0)`."""
    return bool(_keys_in_headers(headers, numbered_classes(len(headers))))


def class_in_header(header: str, keys: Collection[str]) -> str | None:
    """The class that a single column is named after, as `p_cat` and `logit0` are, and `p_fold0` is not."""
    words = words_of(header.replace("-1", "_minus1")) if "-1" in keys else words_of(header)
    for key in sorted(keys, key=lambda key: (-len(key), key)):
        own = words_of(key.replace("-", "minus"))
        start = next((at for at in range(len(words)) if own and words[at : at + len(own)] == own), None)
        if start is None:
            continue
        before, after = words[:start], words[start + len(own) :]
        others = {*before, *after}
        if not are_numbers([key]):
            return None if others.intersection(NEGATIONS) else key
        if others <= FILLER_WORDS and (others or key != "0"):  # pandas names any single column 0.
            return key
        counts_something_else = any(word.isdecimal() or word in COUNTER_WORDS for word in before[-1:])
        if key == "0" and not after and not counts_something_else:
            raise TstError(
                f"The single column is named {header}, where 0 may or may not mean its class. "
                "Say which class it is for with --positive-class, or name it p_0 or p_1."
            )
    return None


# Labelled predictions, whose labels and headers give the classes.


@dataclass(frozen=True)
class MatchedLabels:
    labels: np.ndarray
    """The position of each row's class, or IGNORED."""
    classes: tuple[str, ...]
    rests_on_order: bool
    """Whether the order of the columns had to say what their headers do not."""


def match_labels(
    headers: Sequence[str], written: Sequence[str], source: str, place: Callable[[int], str]
) -> MatchedLabels:
    """The class of each column, and the column of each label. An empty label is ignored."""
    key_of = {label: class_key(label) for label in dict.fromkeys(written) if label}
    if not key_of:
        raise TstError(f"{source} has no row with a label.")
    are_booleans = set(key_of.values()) <= BOOLEANS.keys()
    if are_booleans and len(headers) > 1 and not named_patterns(headers, key_of.values()):
        key_of = {label: BOOLEANS[key] for label, key in key_of.items()}
    spelling = {key: label for label, key in key_of.items()}

    if len(headers) == 1:
        keys = _keys_of_one_column(headers[0], spelling, source)
        classes, rests_on_order = tuple(spelling.get(k, k) for k in keys), class_in_header(headers[0], keys) is None
    elif keys := _keys_in_headers(headers, spelling):
        classes = tuple(spelling.get(key, key) for key in keys)
        rests_on_order = are_numbers(keys) and keys != sorted(keys, key=int)
    elif are_numbers(spelling):
        keys, classes, rests_on_order = _keys_by_position(headers, spelling), tuple(headers), True
    else:
        keys, classes, rests_on_order = _nearest_keys(headers, spelling), tuple(headers), False

    if len(set(keys)) < len(keys):
        raise TstError(f"{source} has two columns for one class, among {some(headers, 8)}.")
    position_of = {key: position for position, key in enumerate(keys)}
    if unknown := [label for label, key in key_of.items() if key not in position_of]:
        where, columns = place(written.index(unknown[0])), some(headers, 8)
        if are_numbers(spelling) and keys == list(numbered_classes(len(keys))):
            raise TstError(
                f"{where} has the label {unknown[0]}, and the columns {columns} stand for 0 to {keys[-1]}. "
                "If the labels count from 1, give each column's with --class-names 1 2 ..."
            )
        raise TstError(
            f"{where}: the label '{unknown[0]}' has no column among {columns}. "
            "If the headers do not name the classes, --class-names does, in their order."
        )
    positions = {label: position_of[key] for label, key in key_of.items()} | {"": IGNORED}
    return MatchedLabels(np.array([positions[label] for label in written], np.float64), classes, rests_on_order)


def _keys_of_one_column(header: str, spelling: dict[str, str], source: str) -> list[str]:
    """The two classes of a single column. Its own comes second."""
    if len(spelling) > 2:
        raise TstError(
            f"{source} has one column of predictions, and the labels {some(sorted(spelling.values()), 5)}. "
            "Give a column for each class, or a column named predicted beside its confidence."
        )
    usual = next((pair for pair in USUAL_PAIRS if spelling.keys() <= set(pair)), ())
    own = class_in_header(header, usual or spelling) or (usual and usual[1])
    if not own:
        raise TstError(
            f"{source} has one column of predictions. Say which of {some(sorted(spelling.values()))} it is for with "
            "--positive-class, or name it after its class."
        )
    return [next((key for key in usual or spelling if key != own), f"not {own}"), own]


def _keys_by_position(headers: Sequence[str], keys: Collection[str]) -> list[str]:
    """The number that each column stands for, where no header gives it. Numbered headers still set the order."""
    if len(headers) == 2 and set(keys) == {"-1", "1"}:
        return ["-1", "1"]
    for pattern in numbered_patterns(headers):
        numbers = [int(key) for key in pattern.classes.values()]
        if sorted(numbers) == list(range(1, len(headers) + 1)) and "0" in keys:
            return [str(number - 1) for number in numbers]
        if len(numbers) == len(headers) and pattern.words <= FILLER_WORDS:
            return list(pattern.classes.values())
    return list(numbered_classes(len(headers)))


def _nearest_keys(headers: Sequence[str], keys: Collection[str]) -> list[str]:
    """Each column's class by the pattern that has most of the labels, so that a message can name one that it lacks."""
    options = (_keys_in_headers(headers, [key]) for key in sorted(keys)[:20])
    return max([[class_key(header) for header in headers], *options], key=lambda found: len(set(found) & set(keys)))


# New predictions and labels, for a calibrator whose classes are known.


def column_order(headers: Sequence[str], classes: Sequence[str]) -> list[int]:
    """For each of a calibrator's classes, its column among new predictions. A single column counts as the second."""
    keys, numbers = [class_key(name) for name in classes], numbered_classes(len(classes))
    if len(headers) == 1:
        return [1, 0] if class_in_header(headers[0], keys) == keys[0] else [0, 1]
    if sorted(headers) == sorted(classes):
        return _positions_of(classes, headers)
    for wanted in (keys, numbers):
        if sorted(found := _keys_in_headers(headers, wanted)) == sorted(set(wanted)):
            return _positions_of(wanted, found)
    if tuple(classes) == numbers:  # It was fitted without names, so only the order can say.
        warn(f"The calibrator has no class names, so the columns are taken in their order: {some(headers, 8)}.")
        return list(range(len(classes)))
    raise TstError(
        f"The columns ({some(headers, 8)}) are not the calibrator's classes ({some(classes, 8)}). "
        "--class-names gives each column's class."
    )


def _positions_of(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    position_of = {name: position for position, name in enumerate(names)}
    return [position_of[name] for name in wanted]


def positions_in(
    classes: Sequence[str], written: Sequence[str], headers: Sequence[str] | None, place: Callable[[int], str]
) -> np.ndarray:
    """Each label's position among a model's classes: by its name, or else as a number from 0. Empty is IGNORED."""
    by_name = {name: position for position, name in enumerate(classes)}
    by_key = {class_key(name): position for position, name in enumerate(classes)}
    found = {label: by_name.get(label, by_key.get(class_key(label))) for label in dict.fromkeys(written) if label}
    if found and all(position is None for position in found.values()) and are_numbers(found):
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
                f"{place(written.index(label))}: the label '{label}' is none of {some(classes, 8)}, "
                f"nor a number from 0 to {len(classes) - 1}. Mend it, or pass --unlabelled."
            )
    return np.array([found.get(label, IGNORED) for label in written], np.int64)


# Where only their order says which class each column is for, the labels can show that it is the wrong one.


def scores_contradict_order(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the labels fit logits or probabilities far better with the columns in another order."""
    usable = (labels >= 0) & np.isfinite(values).all(1)
    if values.shape[1] > MOST_CLASSES or not usable.any():
        return False
    values, labels = values if usable.all() else values[usable], labels[usable].astype(int)
    classes = max(2, values.shape[1])
    if not _another_order_wins(likeliest_classes(values), labels, classes):
        return False
    # A model that merely favours the wrong class does not count, so the columns are also compared without their means.
    return _another_order_wins(likeliest_classes(values - values.mean(0)), labels, classes)


def guesses_contradict_order(guesses: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the labels fit the guesses far better if the classes are numbered or named otherwise."""
    classes, positions = np.unique(np.concatenate([guesses, labels]), return_inverse=True)
    guessed, true = np.split(positions, 2)
    return len(classes) <= MOST_CLASSES and len(set(guesses)) > 1 and _another_order_wins(guessed, true, len(classes))


def _another_order_wins(guesses: np.ndarray, labels: np.ndarray, classes: int) -> bool:
    """Whether the best order on each half of the rows wins on the other half, by McNemar's test."""
    half = np.random.default_rng(0).random(len(labels)) < 0.5
    reordered = np.empty_like(guesses)
    for rows in (half, ~half):
        counts = np.bincount(guesses[rows] * classes + labels[rows], minlength=classes**2).reshape(classes, classes)
        _, order = scipy.optimize.linear_sum_assignment(counts + 0.5 * np.eye(classes), maximize=True)
        reordered[~rows] = order[guesses[~rows]]
    change = (reordered == labels).astype(int) - (guesses == labels)
    return bool(change.sum() > STANDARD_ERRORS * np.sqrt(np.abs(change).sum()))
