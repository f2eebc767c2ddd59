"""Predictions that name each row's top classes: all of them by rank, a few, or only a guess and its confidence."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.data.class_columns import are_numbers, numbered_classes
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.labels import labels_in
from tst_utils.data.probabilities import ABOUT_ONE, ENOUGH_ROWS, LEAST_SUM_TOLERANCE
from tst_utils.data.vocabulary import (
    CONFIDENCE_WORDS,
    LOGIT_WORDS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    RANK_WORDS,
    SCORE_WORDS,
    has_word,
)
from tst_utils.errors import TstError

CLASS_WORDS = RANK_WORDS | {"class", "classes", "label", "labels", "name", "names", "pred", "preds", "id", "ids"}
NO_CONFIDENCE_WORDS = frozenset({"true", "gt", "correct", "uncertainty", "entropy"})
QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)["]""")
FIRST_RANK = "the first rank"


# Classes by rank, as timm's --topk and a transformers pipeline write them.


@dataclass(frozen=True)
class UndoneRanks:
    """What takes the place of a file's ranked columns."""

    ranked_scores: list[Column]
    ranked_classes: list[Column]
    scores: Column
    """A score for each class, in the order of the classes. With too few ranks for that, the confidence of the guess."""
    guesses: Sequence[Column] = ()
    """With too few ranks: the top class, as a number, a name or both."""
    class_list: Column | None = None


def undo_ranks(table: Table, chosen: Collection[Column]) -> UndoneRanks | None:
    """The predictions in a table's ranked columns, if it has any. They must be among any that a flag has `chosen`."""
    lists = _possible_lists(table.columns)
    for scores in filter(_are_falling_scores, lists):
        if chosen and set(scores).isdisjoint(chosen):
            continue
        shape = len(scores[0]), sum(column.width for column in scores)
        class_columns, classes = [], []
        for other in lists:
            if other is not scores and (found := _ranked_classes(other, shape)) is not None:
                class_columns += other
                classes.append(found)
        if classes:
            return _undone(scores, class_columns, classes, table.name)
    return _only_the_first_rank(table.columns)


def _possible_lists(columns: Sequence[Column]) -> list[list[Column]]:
    """All that could hold a list for each row: columns whose names differ in a number, or a column alone."""
    by_pattern: dict[str, dict[int, Column]] = {}
    for column in columns:
        if column.width == 1 and (found := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", column.name)):
            by_pattern.setdefault(f"{found[1]}*{found[3]}", {})[int(found[2])] = column
    numbered = [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in by_pattern.values() if len(by_rank) > 1]
    alone = [[column] for column in columns if column.width > 1 or (column.numbers is None and len(column))]
    return numbered + alone


def _are_falling_scores(columns: Sequence[Column]) -> bool:
    numbers = [column.numbers for column in columns if column.numbers is not None and len(column) == len(columns[0])]
    if len(numbers) < len(columns) or numbers[0].ndim > 2 or len(columns[0]) == 0:
        return False
    for rows in (ENOUGH_ROWS, None):  # The first rows usually settle it.
        values = np.column_stack([part[:rows] for part in numbers])
        if np.any(values[:, :-1] < values[:, 1:]):
            return False
    return has_word(columns[0].name, SCORE_WORDS | CONFIDENCE_WORDS) or any(column.has_fractions for column in columns)


def _ranked_classes(columns: Sequence[Column], shape: tuple[int, int]) -> np.ndarray | None:
    """The class of each (row, rank), as a number or a name, if that is what the columns hold."""
    name = columns[0].name
    if not has_word(name, CLASS_WORDS) or has_word(name, {"true", "target", "gt"}):
        return None
    if any(len(column) != shape[0] or column.has_fractions for column in columns):
        return None
    if all(column.is_whole for column in columns):
        classes = np.column_stack([np.asarray(column.numbers) for column in columns]).astype(np.int64)
        is_telling = len(classes) >= ENOUGH_ROWS and np.any(classes != classes[0])
        if classes.max() <= 1 and not (has_word(name, RANK_WORDS) or is_telling):  # They may be one-hot labels.
            return None
    elif len(columns) > 1:
        classes = np.column_stack([column.texts for column in columns])
    else:
        rows = [list(map("".join, QUOTED.findall(c))) if isinstance(c, str) else c for c in columns[0].values()]
        if not all(isinstance(row, list) and len(row) == shape[1] for row in rows):
            return None
        classes = np.array(rows, str)
    return classes if classes.shape == shape and _has_a_class_twice(classes).mean() <= 0.5 else None


def _has_a_class_twice(classes: np.ndarray) -> np.ndarray:
    ordered = np.sort(classes)
    return (ordered[:, 1:] == ordered[:, :-1]).any(1)


def _undone(scores: list[Column], class_columns: list[Column], classes: list[np.ndarray], source: str) -> UndoneRanks:
    """The ranked scores in the order of the classes, which may be given both as numbers and as names."""
    values, place = np.column_stack([column.checked_numbers() for column in scores]), scores[0].place
    classes = sorted(classes, key=lambda spelt: spelt.dtype.kind != "i")  # Numbers set the order, and names the names.
    if classes[0].dtype.kind == "i" and len(twice := np.flatnonzero(_has_a_class_twice(classes[0]))):
        raise scores[0].error(twice[0], "a class has two ranks")
    order = classes[0].argsort(1)
    ordered = np.take_along_axis(classes[0], order, 1)
    if np.all(ordered == ordered[0]) and not _have_a_gap(ordered[0]):
        name = re.sub(r"\d+", "*", scores[0].name) if len(scores) > 1 else scores[0].name
        names = classes[-1][0, order[0]].astype(str)
        class_list = None if tuple(names) == numbered_classes(len(names)) else Column("classes", names, place)
        by_class = Column(name, np.take_along_axis(values, order, 1), place)
        return UndoneRanks(scores, class_columns, by_class, class_list=class_list)

    name, ranks, sums = scores[0].name, values.shape[1], values.sum(1)
    total = 100 if has_word(name, PROBABILITY_WORDS | CONFIDENCE_WORDS) and np.median(sums) > 2 else 1
    if has_word(name, LOGIT_WORDS) or values.min() < 0 or sums.max() > total * (1 + ranks * LEAST_SUM_TOLERANCE):
        raise TstError(
            f"{source} has only the top {ranks} classes, and {names_of(scores)} are no probabilities, so "
            "they give no confidence. Save probabilities, or every class."
        )
    guesses = [Column(FIRST_RANK, spelt[:, 0], place) for spelt in classes]
    return UndoneRanks(scores, class_columns, Column(name, values[:, 0] / total, place), guesses)


def _have_a_gap(classes: np.ndarray) -> bool:
    """Whether the classes are numbers that do not count on from 0 or 1, so that some are missing."""
    if not are_numbers(classes.astype(str)):
        return False
    return sorted(map(int, classes)) not in (list(range(len(classes))), list(range(1, len(classes) + 1)))


def _only_the_first_rank(columns: Sequence[Column]) -> UndoneRanks | None:
    """The guesses in timm's `filename, index, prob`, unless that index numbers the rows."""
    keys = [column.key for column in columns]
    if keys[1:] not in (["index", "prob"], ["index", "label", "prob"]) or keys[0] not in PATH_COLUMNS:
        return None
    index, score = columns[1], columns[-1]
    if index.numbers is None or not index.is_whole or score.width > 1 or np.all(np.diff(index.numbers.ravel()) == 1):
        return None
    if (distinct := len(set(index.texts))) == len(index) >= ENOUGH_ROWS:  # The numbers of shuffled rows.
        return None
    # A label that follows from the index is its name. Any other is the true class.
    guesses = [column for column in columns[1:-1] if len(set(zip(index.texts, column.texts, strict=True))) == distinct]
    return UndoneRanks([score], guesses, score, [replace(column, name=FIRST_RANK) for column in guesses])


# A guess and its confidence.


def is_confidence(score: Column, guess: Column | None, classes: int, source: str) -> bool:
    """Whether a single column is the probability of each row's guess, and not that of one class."""
    values = score.checked_numbers().ravel()
    share = values / 100 if values.max() > ABOUT_ONE else values
    is_in_range = share.max() <= ABOUT_ONE and share.min() >= (0.5 if classes <= 2 else 0)
    is_named_so = has_word(score.name, CONFIDENCE_WORDS | {"max", "top"})
    if has_word(score.name, NO_CONFIDENCE_WORDS):
        raise TstError(
            f"{score.name} in {source} is, by its name, neither a guess's confidence nor one class's probability. "
            "If it is one class's, say whose with --positive-class."
        )
    if guess is None:
        if is_in_range and (is_named_so or (classes == 2 and len(values) >= ENOUGH_ROWS)):
            raise TstError(
                f"{score.name} in {source} looks like the confidence of a guess. Name the guess's column predicted, "
                "or if this is one class's probability, say whose with --positive-class."
            )
        return False
    guessed_classes, is_second = np.unique(labels_in(guess), return_inverse=True)
    if is_in_range or classes > 2 or len(guessed_classes) > 2:
        return True
    if _a_threshold_gives(is_second, values):  # So it is one class's score.
        return False
    return is_named_so or _a_threshold_gives(is_second, np.where(is_second, share, 1 - share))


def _a_threshold_gives(is_second: np.ndarray, values: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(is_second[np.lexsort((is_second, values))])) <= 2)


def confidence_in(score: Column) -> np.ndarray:
    """The probability of each row's guess, from probabilities or percentages."""
    values = score.checked_numbers().ravel().astype(np.float64)
    values = values / 100 if np.median(values) > ABOUT_ONE else values
    if len(bad := np.flatnonzero(~((values > 0) & (values <= ABOUT_ONE)))):
        raise score.error(bad[0], f"{score.texts[bad[0]]} in {score.name} is not the probability of a guess")
    return values.clip(max=1)


def probabilities_of_two(confidence: np.ndarray, guessed_second: np.ndarray) -> np.ndarray:
    """The probabilities of both classes, from those of the guesses. At 0.5, the guess still wins."""
    own = confidence.clip(0.5 + 1e-6)
    return np.where(guessed_second[:, None], np.stack([1 - own, own], 1), np.stack([own, 1 - own], 1))
