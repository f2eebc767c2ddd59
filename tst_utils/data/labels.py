"""Which column of a table has the true classes, and each row's label and split."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tst_utils.config.inputs import DataSettings, LabelSettings
from tst_utils.data.columns import NUMBER, Column, Table, names_of
from tst_utils.data.listing import NoLabels
from tst_utils.data.vocabulary import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    NO_LABEL,
    NOT_A_CLASS,
    SPLIT_COLUMNS,
    SPLIT_NAMES,
    TRUTH_COLUMNS,
    split_named,
)
from tst_utils.errors import TstError, some

IGNORED = -100
"""PyTorch's label for a row that does not count."""
VAGUE_NAMES = ("category", "y")  # As often another grouping, or a coordinate.
SEVERAL = "Several labels an image are not supported"


def truth_columns(table: Table, settings: LabelSettings, first_is_enough: bool = False) -> list[Column]:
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
    if first_is_enough and first.key in LABEL_COLUMNS:
        return [first]
    others = [other for other in others if not other.has_fractions]
    rivals = [other for other in others if _disagree(first, other)]
    if rivals := [o for o in rivals if o.key not in VAGUE_NAMES or _share_classes(labels_in(first), labels_in(o))]:
        raise TstError(
            f"The columns {names_of([first, *rivals])} of {table.name} differ, and each could hold the true classes. "
            "Choose one with --label-column."
        )
    return [first, *(other for other in others if _one_to_one(labels_in(first), labels_in(other)))]


def _one_to_one(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(zip(one, other, strict=True))) == len(set(one)) == len(set(other))


def _share_classes(one: Sequence[str], other: Sequence[str]) -> bool:
    ours, theirs = ({label.casefold() for label in set(labels)} for labels in (one, other))
    return 2 * len(ours & theirs) >= len(ours | theirs)


def _disagree(first: Column, other: Column) -> bool:
    """Whether they speak of the same classes, but not of the same rows. A coarser grouping is no rival."""
    if len(first) != len(other):
        return True
    ours, theirs = labels_in(first), labels_in(other)
    if _share_classes(ours, theirs):
        return [label.casefold() for label in ours] != [label.casefold() for label in theirs]
    has_numbers = first.numbers is not None or other.numbers is not None  # They could stand for the other's labels.
    return has_numbers and len(set(ours)) == len(set(theirs)) and not _one_to_one(ours, theirs)


def could_be_other_labels(column: Column, truth: Column) -> bool:
    """Of a column whose name does not say so."""
    if len(column) != len(truth) or column.has_fractions:
        return False
    try:
        return _disagree(truth, column)
    except TstError:  # Lists that are no labels.
        return False


def hot_positions(marks: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """Of one-hot rows. NaN where a row marks nothing."""
    if len(soft := np.flatnonzero(~np.isin(marks, (0, 1)).all(1))):
        raise TstError(f"{place(soft[0])}: the label is not one-hot. Give each row one class, not a share of several.")
    if len(several := np.flatnonzero(marks.sum(1) > 1)):
        raise TstError(f"{place(several[0])} has {marks[several[0]].sum():g} labels. {SEVERAL}.")
    return np.where(marks.any(1), marks.argmax(1), np.nan)


def from_one_hot(marks: Sequence[Column], classes: Sequence[str]) -> Column:
    if any(column.is_matrix or len(column) != len(marks[0]) for column in marks):
        raise TstError(f"The columns {names_of(marks)} are not one-hot labels. Name one with --label-column.")
    positions = hot_positions(np.column_stack([column.checked_numbers() for column in marks]), marks[0].place)
    labels = np.array([*classes, ""])[np.nan_to_num(positions, nan=-1).astype(int)]
    return Column(names_of(marks, 3), labels, marks[0].place)


def labels_in(column: Column) -> list[str]:
    """Each row's label as text. Whole numbers lose the `.0` that a spreadsheet or pandas gave them."""
    if column.is_matrix:
        return _labels_in_lists(column)
    spelling = {cell: " ".join(cell.split()) for cell in set(column.texts)}  # No-break spaces, too.
    if listed := [cell for cell in spelling if re.fullmatch(r"""\[(['"].*)?\]""", cell)]:
        if several := [cell for cell in listed if re.search(r"""['"],? ['"]""", cell)]:
            raise column.error(min(map(column.texts.index, several)), f"the label is a list. {SEVERAL}")
        spelling |= {cell: cell[2:-2] for cell in listed}
    numbers = {cell: re.fullmatch(r"\+?(-?\d+)(?:[.,]0*)?", cell.replace("\u2212", "-")) for cell in spelling}
    if all(number or cell.lower() in NO_LABEL for cell, number in numbers.items()):
        spelling |= {cell: number[1] for cell, number in numbers.items() if number}
    elif all(map(NUMBER.fullmatch, spelling)) and column.is_whole:  # As numpy.savetxt writes them: 1.000e+00.
        return Column(column.name, column.numbers, column.place).texts
    return [spelling[cell] for cell in column.texts]


def _labels_in_lists(column: Column) -> list[str]:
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
    """Those that say that a row has none, unless they are among `classes`. Beside 1 alone, -1 is the other class."""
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


# The label and the split of each row, in a table that lists images or holds them.


AS_IS = ", or --as-is if that is a class"
YES, NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")


@dataclass(frozen=True)
class RowLabels:
    column: Column
    labels: list[str]
    splits: dict[str, np.ndarray]
    """The rows of each. Rows without a label are in none."""
    evidence: str
    warnings: list[str]
    is_named: bool
    """Whether a flag or the column's name says that it holds the labels."""


def _may_mean_usable(column: Column) -> bool:
    """Most rows are not for validation."""
    return column.key in ("valid", "is_valid") and 2 * sum(cell.lower() in YES for cell in column.texts) > len(column)


def _split_names(column: Column) -> dict[str, str | None]:
    """What each of its values means: a split's name, or yes and no under a header such as `is_valid`."""
    values, marked = set(column.texts), split_named(column.name)
    if marked and all(value.lower() in (*YES, *NO) for value in values) and not _may_mean_usable(column):
        other = "test" if marked == "train" else "train"
        return {value: marked if value.lower() in YES else other for value in values}
    return {value: split_named(value) for value in values}


def _split_column(table: Table, others: Sequence[Column], settings: DataSettings) -> Column | None:
    if settings.split_column:
        return None if settings.split_column == "none" else table.one_chosen(settings.split_column, "--split-column")
    if (named := table.find(["split"])) or settings.as_is:
        return named
    meanings = {column: set(_split_names(column).values()) for column in others if not column.is_matrix}
    found = [column for column, splits in meanings.items() if len(splits - {None}) > 1]
    found = [column for column in found if None not in meanings[column] or column.key in SPLIT_COLUMNS]
    if len(found) > 1:
        raise TstError(f"Each of {names_of(found)} in {table.name} could give the splits. Choose with --split-column.")
    return found[0] if found else None


def _may_give_splits(column: Column) -> bool:
    if column.key in SPLIT_COLUMNS or split_named(column.name):
        return True
    return not column.is_matrix and len({value.lower() for value in set(column.texts)} & SPLIT_NAMES.keys()) > 1


def _splits_in(column: Column) -> np.ndarray:
    meaning = _split_names(column)
    if unknown := [value for value, split in meaning.items() if split is None]:
        row = min(map(column.texts.index, unknown))
        problem = f"the split is '{column.texts[row]}', not train, val or test"
        raise column.error(row, f"{problem}. Rename it, or pass --split-column none to have new splits made")
    return np.array([meaning[value] for value in column.texts])


def _truth(table: Table, others: Sequence[Column], settings: DataSettings) -> tuple[Column, list[Column]]:
    """With the columns that it takes up. Without a telling name: one-hot columns, or the only column that is left."""
    chosen = table.chosen(settings.label_column, "--label-column") if settings.label_column else []
    if len(chosen) < 2 and (named := truth_columns(table, settings, first_is_enough=settings.as_is)):
        return named[0], named[:1]
    marks = chosen or [column for column in others if column.is_yes_or_no]
    if not chosen and not np.all(sum(np.asarray(column.numbers) for column in marks) == 1):  # Else `train` is a class.
        split = _split_column(table, others, settings)
        others = [c for c in others if c is not split and c.key not in (*NOT_A_CLASS, *ID_COLUMNS)]
        marks = [column for column in others if column.is_yes_or_no]
    if len(marks) > 1:
        return from_one_hot(marks, [column.name for column in marks]), marks
    if len(others) == 1 and (not table.has_header or 2 * len(set(others[0].texts)) <= len(others[0])):
        return others[0], list(others)
    raise NoLabels(
        f"{table.name} has no column named label, only: {some(table.header, 12)}. Name one with --label-column."
    )


def _check_one_label_each(column: Column, labels: list[str]) -> None:
    """A label made of other labels, as `cat|dog` is, would pass for a class of its own."""
    distinct = set(labels)
    if column.has_fractions and not column.is_matrix and 2 * len(distinct) > len(labels):
        raise TstError(f"{column.name} holds measurements, and not classes. Name the classes with --label-column.")
    for label in sorted(distinct):
        listed = [part.strip() for part in re.split(r"[|;]|,(?! )", label)]
        joined = [part for part in re.split(r"\s*[,+&/]\s*" if re.search("[,+&/]", label) else " ", label) if part]
        is_list = len(listed) > 1 and not distinct.isdisjoint(listed)
        is_list |= bool(re.fullmatch(r"-?\d+( -?\d+)+", label)) or (column.key == "tags" and len(joined) > 1)
        if is_list or (len(set(joined)) > 1 and distinct.issuperset(joined)):
            raise column.error(labels.index(label), f"'{label}' is several labels. {SEVERAL}. Keep one{AS_IS}")


def _labels_as_they_are(column: Column, is_text: bool) -> list[str]:
    """Runs at format version 1 have their classes from this, so it must never change."""
    if isinstance(column.cells, np.ndarray):
        return column.texts
    if not is_text:
        return ["" if value is None or value == -1 else str(value) for value in column.values()]
    cells = [" ".join(cell.split()) for cell in column.texts]
    numbers = [re.fullmatch(r"(\d+)(?:[.,]0+)?", cell) for cell in cells]
    return [number[1] for number in numbers if number] if all(numbers) else cells


def _evidence(table: Table, labels: Column, split: Column | None) -> str:
    if table.has_header or labels not in table.columns:
        return f"labelled by {labels.name}" + (f". The column {split.name} gives the splits" if split else "")
    # Its columns have letters for names, which its author has never seen.
    evidence = f"labelled by column {table.columns.index(labels) + 1}"
    return evidence + (f". Column {table.columns.index(split) + 1} gives the splits" if split else "")


def row_labels(table: Table, images: Collection[Column], settings: DataSettings) -> RowLabels:
    """`images` are the columns that give the images."""
    others = [column for column in table.columns if column not in images]
    column, taken = _truth(table, others, settings)
    labels, warnings = _labels_as_they_are(column, table.is_text) if settings.as_is else labels_in(column), []
    missing = {""} if settings.as_is else missing_labels(labels)
    if not settings.skip_unlabelled:
        refuse_unlabelled(column, labels, missing, AS_IS if "" not in missing else "")
    if not settings.as_is:
        _check_one_label_each(column, labels)
    labelled = np.array([label not in missing for label in labels])
    if not labelled.any():
        raise NoLabels(f"{table.name} has no row with a label.")
    if not labelled.all():
        warnings.append(f"Leaving out {np.sum(~labelled):,} rows of {table.name} that have no label.")

    others = [other for other in others if other not in taken]
    split = _split_column(table, others, settings)
    names = np.full(len(labels), "train") if split is None else _splits_in(split)
    splits = {str(name): np.flatnonzero(labelled & (names == name)) for name in dict.fromkeys(names[labelled])}
    unused = list(filter(_may_give_splits, others)) if split is None else []
    if unused and not settings.split_column:
        warnings.append(
            f"The column {names_of(unused)} of {table.name} is not taken for the splits. "
            "For that, it must say train, val or test in every row."
        )
    is_named = bool(settings.label_column) or column.key in TRUTH_COLUMNS
    return RowLabels(column, labels, splits, _evidence(table, column, split), warnings, is_named)
