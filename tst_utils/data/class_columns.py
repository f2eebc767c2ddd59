"""Which class each column of predictions is for, in a table or a DataFrame."""

import os
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tst_utils.data.delimited_text import column_key
from tst_utils.errors import TstError, some
from tst_utils.system.console import warn


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


def _class_keys(headers: Sequence[str], known: Collection[str]) -> list[str]:
    """The headers, without a prefix that they share, such as `prob_`, if that makes more of them `known`."""
    keys = [_label_key(header) for header in headers]
    prefix = os.path.commonprefix(keys)  # noqa: RUF071 (these are not paths)
    stems = (prefix[: prefix.rfind("_") + 1], prefix.rstrip("0123456789"))
    options = [keys, *([key.removeprefix(stem) for key in keys] for stem in stems)]
    return max(options, key=lambda names: len(set(known) & set(names)))


def _label_key(label: str) -> str:
    return label if label.lstrip("-").isdecimal() else column_key(label)


def _are_numbers(keys: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?\d+", key) for key in keys)


def _is_column_of(header: str, key: str) -> bool:
    """Whether a single column's header names this class, as `p_cat` and `logit0` do, and `score_v1.0` does not."""
    if key.isdecimal():
        return bool(re.search(rf"(?<![\d.]){key}$", header))
    return _class_keys([header], [key]) == [key]


def _of_one_column(header: str, written: Sequence[str], source: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The column's class comes second."""
    keys = [_label_key(label) for label in written]
    if _are_numbers(keys):
        labels = np.array(keys, dtype=np.float64)
        if set(keys) <= {"0", "1"} and _is_column_of(header, "0"):
            return 1 - labels, ("1", "0")
        return labels, ("0", "1")
    spelling = dict(zip(keys, written, strict=True))
    named = next((key for key in spelling if _is_column_of(header, key)), None)
    if len(spelling) > 2 or not (named or spelling.keys() <= {"true", "false"}):
        raise TstError(f"{source} has one column of predictions: name it after its class, or use the labels 0 and 1.")
    second = named or "true"
    first = next((label for key, label in spelling.items() if key != second), f"not {second}")
    return np.array([key == second for key in keys], dtype=np.float64), (first, spelling.get(second, second))


def labels_and_classes(
    headers: Sequence[str], written: Sequence[str], source: str, row: Callable[[int], str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each `written` label as the position of its column, and each column's class."""
    if len(headers) == 1:
        return _of_one_column(headers[0], written, source)
    keys = [_label_key(label) for label in written]
    names = _class_keys(headers, set(keys))
    if _are_numbers(keys) and not _are_numbers(names):
        return np.array(keys, dtype=np.float64), tuple(headers)
    if len(set(names)) < len(names):
        raise TstError(f"{source} has two columns for one class, among {some(headers, 8)}.")
    index = {name: position for position, name in enumerate(names)}
    for position, key in enumerate(keys):
        if key not in index:
            raise TstError(f"{row(position)}: the label '{written[position]}' has no column among {some(headers, 8)}.")
    spelling = dict(zip(keys, written, strict=True))
    classes = tuple(spelling.get(name, name) for name in names)
    return np.array([index[key] for key in keys], dtype=np.float64), classes


def column_order(headers: Sequence[str], classes: Sequence[str]) -> list[int]:
    """For each of a calibrator's classes, its column among new predictions. A single column counts as the second."""
    keys = [_label_key(name) for name in classes]
    if len(headers) == 1:
        if headers[0] == "0" and keys[0] == "0":
            raise TstError(
                "The single column is named 0, which is both a class and what pandas calls a column without a name. "
                "Name it p_0 or p_1, after its class."
            )
        return [1, 0] if _is_column_of(headers[0], keys[0]) else [0, 1]
    if sorted(headers) == sorted(classes):
        return [headers.index(name) for name in classes]
    numbers = numbered_classes(len(classes))
    for wanted in (keys, numbers):
        names = _class_keys(headers, wanted)
        if sorted(names) == sorted(set(wanted)):
            return [names.index(name) for name in wanted]
    if tuple(classes) == numbers:  # It was fitted without names, so only the order can say.
        warn(f"The calibrator has no class names, so the columns are taken in their order: {some(headers, 8)}.")
        return list(range(len(classes)))
    raise TstError(f"The columns ({some(headers, 8)}) are not the calibrator's classes ({some(classes, 8)}).")


def positions_in(
    classes: Sequence[str], written: Sequence[str], headers: Sequence[str] | None, row: Callable[[int], str]
) -> np.ndarray:
    """The labels of new data, among a stored model's classes: by name, or else as numbers from 0."""
    index = {_label_key(name): position for position, name in enumerate(classes)}
    exact = {name: position for position, name in enumerate(classes)}
    found = {label: exact.get(label, index.get(_label_key(label))) for label in dict.fromkeys(written)}
    if all(position is None for position in found.values()) and _are_numbers(list(found)):
        if headers and column_order(headers, classes) != list(range(len(classes))):
            raise TstError(
                f"The labels are numbers, and the columns are not in the calibrator's order ({some(classes, 8)}), "
                "so they could mean either order. Give the labels as names."
            )
        found = {label: int(label) if 0 <= int(label) < len(classes) else None for label in found}
    for label, position in found.items():
        if position is None:
            raise TstError(
                f"{row(written.index(label))}: the label '{label}' is none of {some(classes, 8)}, nor a number from 0 "
                f"to {len(classes) - 1}. Mend it, or pass --unlabelled."
            )
    return np.array([found[label] for label in written], np.int64)
