"""Predictions that list each row's classes by rank, as timm's --topk writes them, put back in the classes' order."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.data.class_columns import are_numbers, numbered_classes
from tst_utils.data.columns import Column, names_of
from tst_utils.data.prediction_arrays import LEAST_SUM_TOLERANCE, SURELY_PROBABILITIES
from tst_utils.data.vocabulary import (
    CONFIDENCE_WORDS,
    LOGIT_WORDS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    SCORE_WORDS,
    words_of,
)
from tst_utils.errors import TstError

RANK_WORDS = frozenset({"top", "topk", "rank", "ranked", "index", "indices", "idx"})
CLASS_WORDS = RANK_WORDS | {"class", "classes", "label", "labels", "name", "names", "pred", "preds", "id", "ids"}
QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)["]""")


@dataclass(frozen=True)
class Ranks:
    scores: list[Column]
    taken: list[Column]
    """The scores, and the columns that give their classes."""
    columns: list[Column]
    """In their place: a score for each class, or with too few ranks for that, the guess and its confidence."""
    class_list: Column | None
    is_whole: bool


def _lists(columns: Sequence[Column]) -> list[list[Column]]:
    """All that could hold a list for each row: a column alone, or those whose names differ in a number."""
    families: dict[str, dict[int, Column]] = {}
    for column in columns:
        if column.width == 1 and (found := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", column.name)):
            families.setdefault(f"{found[1]}*{found[3]}", {})[int(found[2])] = column
    numbered = [[family[rank] for rank in sorted(family)] for family in families.values() if len(family) > 1]
    alone = [[column] for column in columns if column.width > 1 or (column.numbers is None and len(column))]
    return numbered + alone


def _are_falling_scores(columns: Sequence[Column]) -> bool:
    numbers = [column.numbers for column in columns if column.numbers is not None and len(column) == len(columns[0])]
    if len(numbers) < len(columns) or numbers[0].ndim > 2 or len(columns[0]) == 0:
        return False
    parts = (np.column_stack([part[:rows] for part in numbers]) for rows in (20, None))
    is_named = bool((SCORE_WORDS | CONFIDENCE_WORDS) & set(words_of(columns[0].name)))
    falls = not any(np.any(values[:, :-1] < values[:, 1:]) for values in parts)
    return falls and (is_named or any(column.has_fractions for column in columns))


def _classes_in(columns: Sequence[Column], shape: tuple[int, int]) -> np.ndarray | None:
    """Of (rows, ranks), if that is what they hold. One-hot labels of two classes only look so."""
    words = set(words_of(columns[0].name))
    if (
        not words & CLASS_WORDS
        or words & {"true", "target", "gt"}
        or any(len(column) != shape[0] for column in columns)
    ):
        return None
    if all(column.is_whole for column in columns):
        classes = np.column_stack([np.asarray(column.numbers) for column in columns]).astype(np.int64)
        is_telling = len(classes) >= SURELY_PROBABILITIES and np.any(classes != classes[0])
        if classes.max() <= 1 and not (words & RANK_WORDS or is_telling):
            return None
    elif any(column.has_fractions for column in columns):
        return None
    elif len(columns) > 1:
        classes = np.column_stack([column.texts for column in columns])
    else:
        rows = [
            ["".join(name) for name in QUOTED.findall(cell)] if isinstance(cell, str) else cell
            for cell in columns[0].values()
        ]
        if not all(isinstance(row, list) and len(row) == shape[1] for row in rows):
            return None
        classes = np.array(rows, str)
    if classes.shape != shape:
        return None
    ordered = np.sort(classes)
    return None if np.mean((ordered[:, 1:] == ordered[:, :-1]).any(1)) > 0.5 else classes


def _top_one(columns: Sequence[Column]) -> Ranks | None:
    """timm's `filename, index, prob`. Row numbers would come before the file's name, or count on."""
    keys = [column.key for column in columns]
    if keys[1:] not in (["index", "prob"], ["index", "label", "prob"]) or keys[0] not in PATH_COLUMNS:
        return None
    index, score = columns[1], columns[-1]
    if index.numbers is None or not index.is_whole or score.width > 1 or np.all(np.diff(index.numbers.ravel()) == 1):
        return None
    if (distinct := len(set(index.texts))) == len(index) >= SURELY_PROBABILITIES:  # The numbers of shuffled rows.
        return None
    # A label that follows from the index is its name. Any other is the true class.
    spelt = [column for column in columns[1:-1] if len(set(zip(index.texts, column.texts, strict=True))) == distinct]
    guesses = [replace(column, name="the first rank") for column in spelt]
    return Ranks([score], [*spelt, score], [*guesses, score], None, False)


def find_ranks(columns: Sequence[Column], chosen: Collection[Column], source: str) -> Ranks | None:
    """Among the `chosen` columns, if --score-columns has chosen any."""
    lists = _lists(columns)
    for scores in filter(_are_falling_scores, lists):
        shape = len(scores[0]), sum(column.width for column in scores)
        if chosen and not set(scores) & set(chosen):
            continue
        named = [(other, _classes_in(other, shape)) for other in lists if other is not scores]
        if found := [(other, classes) for other, classes in named if classes is not None]:
            taken = [*scores, *(column for other, _ in found for column in other)]
            return _undone(scores, taken, [classes for _, classes in found], source)
    return _top_one(columns)


def _undone(scores: list[Column], taken: list[Column], classes: list[np.ndarray], source: str) -> Ranks:
    """`classes` may be there both as numbers and as names."""
    values, place = np.column_stack([column.checked_numbers() for column in scores]), scores[0].place
    classes.sort(key=lambda spelt: spelt.dtype.kind != "i")
    order = classes[0].argsort(1)
    ordered = np.take_along_axis(classes[0], order, 1)
    if len(twice := np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1) & (classes[0].dtype.kind == "i"))):
        raise scores[0].error(twice[0], "a class has two ranks")
    names = np.take_along_axis(classes[-1], order, 1)[0].astype(str)
    if np.all(ordered == ordered[0]) and (not are_numbers(ordered[0].astype(str)) or _count_on(ordered[0])):
        name = re.sub(r"\d+", "*", scores[0].name) if len(scores) > 1 else scores[0].name
        class_list = None if tuple(names) == numbered_classes(len(names)) else Column("classes", names, place)
        return Ranks(scores, taken, [Column(name, np.take_along_axis(values, order, 1), place)], class_list, True)
    words, sums = set(words_of(scores[0].name)), values.sum(1)
    total = 100 if words & (PROBABILITY_WORDS | CONFIDENCE_WORDS) and np.median(sums) > 2 else 1
    if words & LOGIT_WORDS or values.min() < 0 or sums.max() > total * (1 + values.shape[1] * LEAST_SUM_TOLERANCE):
        raise TstError(
            f"{source} has only the top {values.shape[1]} classes, and {names_of(scores)} are no probabilities, so "
            "they give no confidence. Save probabilities, or every class."
        )
    guesses = [Column("the first rank", spelt[:, 0], place) for spelt in classes]
    return Ranks(scores, taken, [*guesses, Column(scores[0].name, values[:, 0] / total, place)], None, False)


def _count_on(numbers: np.ndarray) -> bool:
    return sorted(map(int, numbers)) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
