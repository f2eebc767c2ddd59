"""Which column of a table has the true classes, and each row's label. Images and predictions share these rules."""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tst_utils.config.inputs import LabelSettings
from tst_utils.data.columns import NUMBER, Column, Table, names_of
from tst_utils.data.vocabulary import NO_LABEL, TRUTH_COLUMNS
from tst_utils.errors import TstError

IGNORED = -100
"""PyTorch's label for a row that does not count."""
VAGUE_NAMES = ("category", "y")  # As often another grouping, or a coordinate.
WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0*)?")
SEVERAL = "Several labels an image are not supported"


def label_columns(table: Table, settings: LabelSettings) -> list[Column]:
    """The column with the true classes, then any that say the same in other words. Empty if no name suggests one."""
    if settings.label_column:
        return [table.one_chosen(settings.label_column, "--label-column")]
    if {"label", "abstain", "shortlist", "decision"} <= set(table.header):
        raise TstError(
            f"{table.name} is from `tst predict`, so its labels are the model's own. "
            "If you have made them the true ones, pass --label-column label."
        )
    if table.find(TRUTH_COLUMNS) is None:
        return []
    first, *others = table.all_named(TRUTH_COLUMNS)
    others = [other for other in others if not other.has_fractions]
    rivals = [other for other in others if _disagree(first, other)]
    rivals = [o for o in rivals if o.key not in VAGUE_NAMES or _share_classes(labels_in(first), labels_in(o))]
    if rivals:
        raise TstError(
            f"The columns {names_of([first, *rivals])} of {table.name} differ, and each could hold the true classes. "
            "Choose one with --label-column."
        )
    return [first, *(other for other in others if _one_to_one(labels_in(first), labels_in(other)))]


def _one_to_one(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(zip(one, other, strict=True))) == len(set(one)) == len(set(other))


def _share_classes(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two lists of labels have at least half of their classes in common."""
    ours, theirs = ({label.casefold() for label in set(labels)} for labels in (one, other))
    return 2 * len(ours & theirs) >= len(ours | theirs)


def _disagree(first: Column, other: Column) -> bool:
    """Whether two columns have the same classes, but give them to other rows. A coarser grouping does not."""
    if len(first) != len(other):
        return True
    ours, theirs = labels_in(first), labels_in(other)
    if _share_classes(ours, theirs):
        return [label.casefold() for label in ours] != [label.casefold() for label in theirs]
    has_numbers = first.numbers is not None or other.numbers is not None  # They could stand for the other's labels.
    return has_numbers and len(set(ours)) == len(set(theirs)) and not _one_to_one(ours, theirs)


def could_be_other_labels(column: Column, labels: Column) -> bool:
    """Whether a column, whatever its name, could be the true classes in place of `labels`."""
    if len(column) != len(labels) or column.has_fractions:
        return False
    try:
        return _disagree(labels, column)
    except TstError:  # Lists that are no labels.
        return False


def hot_positions(marks: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """The position of the 1 in each one-hot row, or NaN where a row has none."""
    if len(soft := np.flatnonzero(~np.isin(marks, (0, 1)).all(1))):
        raise TstError(f"{place(soft[0])}: the label is not one-hot. Give each row one class, not a share of several.")
    if len(several := np.flatnonzero(marks.sum(1) > 1)):
        raise TstError(f"{place(several[0])} has {marks[several[0]].sum():g} labels. {SEVERAL}.")
    return np.where(marks.any(1), marks.argmax(1), np.nan)


def from_one_hot(marks: Sequence[Column], classes: Sequence[str]) -> Column:
    """One column of labels, from a column of 0 and 1 for each class."""
    if any(column.is_matrix or len(column) != len(marks[0]) for column in marks):
        raise TstError(f"The columns {names_of(marks)} are not one-hot labels. Name one with --label-column.")
    positions = hot_positions(np.column_stack([column.checked_numbers() for column in marks]), marks[0].place)
    labels = np.array([*classes, ""])[np.nan_to_num(positions, nan=-1).astype(int)]
    return Column(names_of(marks, 3), labels, marks[0].place)


def labels_in(column: Column) -> list[str]:
    """Each row's label as text. Whole numbers lose the `.0` that a spreadsheet or pandas gave them."""
    if column.is_matrix and len(column):
        return _labels_in_lists(column)
    spelling = {cell: " ".join(cell.split()) for cell in set(column.texts)}  # No-break spaces, too.
    if listed := [cell for cell in spelling if re.fullmatch(r"""\[(['"].*)?\]""", cell)]:  # Such as ['cat'].
        if several := [cell for cell in listed if re.search(r"""['"],? ['"]""", cell)]:
            raise column.error(min(map(column.texts.index, several)), f"the label is a list. {SEVERAL}")
        spelling |= {cell: cell[2:-2] for cell in listed}
    numbers = {cell: WHOLE_NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) for cell in spelling}
    if all(number or cell.lower() in NO_LABEL for cell, number in numbers.items()):
        spelling |= {cell: number[1] for cell, number in numbers.items() if number}
    elif all(map(NUMBER.fullmatch, spelling)) and column.is_whole:  # As numpy.savetxt writes them: 1.000e+00.
        return Column(column.name, column.numbers, column.place).texts
    return [spelling[cell] for cell in column.texts]


def _labels_in_lists(column: Column) -> list[str]:
    """Each row's label, where a cell is a one-hot list or a list of one number."""
    assert column.numbers is not None
    numbers = column.numbers.reshape(len(column), -1)
    uneven = np.flatnonzero(np.isnan(numbers).all(1))
    if len(uneven) and numbers.shape[1] == 1:
        uneven = np.array([row for row in uneven if column.texts[row] not in ("", "[]")])
    if len(uneven):
        raise column.error(uneven[0], f"the labels are lists of different lengths. {SEVERAL}")
    positions = numbers[:, 0] if numbers.shape[1] == 1 else hot_positions(numbers, column.place)
    return Column(column.name, positions, column.place).texts


def missing_labels(labels: Sequence[str], classes: Collection[str] = ()) -> set[str]:
    """The labels that say that a row has none, unless they are among `classes`. Beside 1 alone, -1 is a class."""
    distinct = set(labels)
    marks = {label for label in distinct if label.lower() in (*NO_LABEL, str(IGNORED))}
    if "-1" in distinct and distinct - marks != {"-1", "1"}:
        marks.add("-1")
    return {mark for mark in marks if mark.lower() not in classes}


def refuse_unlabelled(column: Column, labels: Sequence[str], marks: Collection[str], otherwise: str = "") -> None:
    if rows := [row for row, label in enumerate(labels) if label in marks]:
        problem = f"'{labels[rows[0]]}' is no label" if labels[rows[0]] else f"the {column.name} column is empty"
        remedy = f"Label them, or pass --skip-unlabelled{otherwise}"
        raise column.error(rows[0], f"{problem} ({len(rows):,} such rows in all). {remedy}")
