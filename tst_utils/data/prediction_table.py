"""The parts of a file of predictions: the true classes, the scores, and what names their classes and rows."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tst_utils.config.input_settings import PredictionSettings
from tst_utils.config.names import PredictionKind
from tst_utils.data.array_files import ARRAY_SUFFIXES
from tst_utils.data.class_columns import class_key, named_families
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.groups import group_columns, grouping_of, merged, plain_id
from tst_utils.data.prediction_arrays import SURELY_PROBABILITIES, Reading, are_surely_probabilities
from tst_utils.data.prediction_groups import grouping_by_id
from tst_utils.data.ranked_columns import Ranks, find_ranks
from tst_utils.data.score_columns import find_scores
from tst_utils.data.table_files import read_table
from tst_utils.data.truth import from_one_hot, labels_in, truth_columns
from tst_utils.data.vocabulary import (
    GUESS_COLUMNS,
    ID_COLUMNS,
    LOGIT_WORDS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    TRUTH_COLUMNS,
    column_key,
    words_of,
)
from tst_utils.errors import TstError
from tst_utils.system.console import warn

CLASS_LISTS = ("classes", "classes_", "class_names", "label_names", "target_names", "categories")
IMAGE_IDS = (*PATH_COLUMNS, *ID_COLUMNS, "img_path", "sample_id", "uid", "uuid", "url", "image_url")
FOLDER_COLUMNS = ("folder", "dir", "directory", "split", "subset", "dataset", "source", "batch", "shard")
ONE_HOT_HEADER = re.compile(r"(?:label|true|y_true|target|truth|gt|actual|y|is)[_.]?((?<=[_.]).+|\d+)")


@dataclass(frozen=True)
class Scores:
    columns: list[Column]
    values: np.ndarray
    """(rows, columns)"""
    headers: list[str] | None
    """None for an array or a list whose classes nothing names."""
    kind: PredictionKind


@dataclass(frozen=True)
class PredictionTable:
    table: Table
    settings: PredictionSettings
    class_list: Column | None
    """An array that names the columns of another."""
    ranks: Ranks | None = None

    @classmethod
    def read(cls, path: Path, settings: PredictionSettings) -> "PredictionTable":
        if path.is_dir():
            raise TstError(f"{path} is a folder. Give the file of predictions, and a file of labels with --labels.")
        table, class_list = read_table(path, settings), None
        if path.suffix.lower() in ARRAY_SUFFIXES:
            class_list = table.find(CLASS_LISTS)
            table = replace(table, columns=[column for column in table.columns if column is not class_list])
        return cls(table, settings, class_list)

    def unranked(self) -> "PredictionTable":
        table, settings = self.table, self.settings
        chosen = [column for name in settings.score_columns for column in table.chosen(name, "--score-columns")]
        truth = table.matching(settings.label_column or "")
        columns = [column for column in (*table.columns, self.class_list) if column is not None and column not in truth]
        if (ranks := find_ranks(columns, chosen, table.name)) is None:
            return self
        class_list = ranks.class_list or (None if self.class_list in ranks.taken else self.class_list)
        table = replace(table, columns=[*ranks.columns, *(c for c in table.columns if c not in ranks.taken)])
        return PredictionTable(table, replace(settings, score_columns=(ranks.columns[-1].name,)), class_list, ranks)

    @property
    def images(self) -> Column | None:
        return self.table.find((*PATH_COLUMNS, "paths"))

    @property
    def guess(self) -> Column | None:
        return next(iter(self.guesses), None)

    @property
    def guesses(self) -> list[Column]:
        """Where the truth is elsewhere, `label` is the model's answer, as a transformers pipeline names it."""
        truth = column_key(self.settings.label_column or "label")
        keys = GUESS_COLUMNS if truth == "label" else (*GUESS_COLUMNS, "label")
        named = (column for column in self.table.all_named(keys) if not column.is_matrix and column.key != truth)
        found = [column for column in named if column.numbers is None or column.is_whole]
        return self.ranks.columns[:-1] if self.ranks else found

    def guess_among(self, classes: Collection[str]) -> Column:
        """Of guesses by number and by name, those that are spelt as the classes are."""
        listed = self.settings.class_names or (self.class_list.texts if self.class_list else ())
        keys = {class_key(name) for name in classes}
        for guess in self.guesses:
            positions = guess.numbers if self.settings.class_names or not _keys(guess) & keys else None
            if positions is not None and np.isin(positions, range(len(listed))).all():
                guess = replace(guess, cells=np.array(listed)[positions.astype(int)])
            if _keys(guess) & keys:
                return guess
        return self.guesses[0]

    def truth(self) -> tuple[Column | None, list[Column]]:
        """The column of true classes, and all columns that it takes up."""
        if self.settings.labels:
            return self._labels_file[0], []
        columns = self.table.columns
        chosen = self.table.chosen(self.settings.label_column, "--label-column") if self.settings.label_column else []
        named = [] if len(chosen) > 1 else truth_columns(self.table, self.settings)
        if named:
            headers = [column.name for column in columns]
            in_words = (column for column in named if column.numbers is None and len(column))
            return next((c for c in in_words if named_families(headers, _keys(c))), named[0]), named
        marks = chosen or [column for column in columns if ONE_HOT_HEADER.fullmatch(column.key) and column.is_yes_or_no]
        if len(marks) > 1:
            return from_one_hot(marks, list(map(_class_marked_by, marks))), marks
        # As `numpy.savez(file, logits, labels)` and `numpy.savetxt` leave them.
        unnamed = not self.table.has_header or all(column.key.startswith("arr_") for column in columns)
        whole = [column for column in columns if column.is_whole and not column.is_matrix]
        whole = [column for column in whole if column.name != self.settings.group_column]
        return (whole[0], whole) if unnamed and len(whole) == 1 < len(columns) else (None, [])

    @cached_property
    def _labels_file(self) -> tuple[Column, list[Column]]:
        """The true classes in --labels, and its other columns, in the order of the predictions."""
        path = self.settings.labels
        assert path is not None
        other = read_table(path, self.settings, header_optional=True)
        truth = other.columns[0] if len(other.columns) == 1 else None
        taken = other.columns
        if truth is None:
            truth, taken = PredictionTable(other, replace(self.settings, labels=None), None).truth()
        if truth is None and len(marks := [column for column in other.columns if column.is_yes_or_no]) > 1:
            truth, taken = from_one_hot(marks, [column.name for column in marks]), marks
        if truth is None:
            raise TstError(f"{path} has the columns {names_of(other.columns)}. Choose one with --label-column.")
        rest = [column for column in other.columns if column not in taken]
        if (rows := _joined(truth, other, self.table)) is None:
            return truth, rest
        rest = [_in_order(column, column.texts, rows) for column in rest if len(column) == len(rows)]
        return _in_order(truth, labels_in(truth), rows), rest

    def _beside(self, taken: Collection[Column]) -> list[Column]:
        columns = [*self.table.columns, *(self._labels_file[1] if self.settings.labels else [])]
        return [column for column in columns if column not in taken]

    def _group_columns(
        self, taken: Collection[Column], asked_for: str | None, classes: Collection[str] = ()
    ) -> list[Column]:
        columns = self._beside(taken)
        if asked_for is not None:
            names = group_columns([column.name for column in columns], asked_for)
            return [column for column in columns if column.name in names]
        # A class may be called person, too.
        usual = [c for c in columns if group_columns([c.name.removesuffix("s")], None) and c.width == 1]
        keys = {class_key(name) for name in classes}
        return [c for c in usual if "id" in words_of(c.name)[1:] or not (c.key in keys or _could_be_scores(c))]

    def groups(
        self, taken: Collection[Column], classes: np.ndarray
    ) -> tuple[np.ndarray | None, dict[Column, np.ndarray]]:
        """What groups and ids say, in all and by column. `classes` are each row's true or likeliest one."""
        found = {}
        for column in self._group_columns(taken, self.settings.group_column):
            if column.width != 1 or len(column) != len(classes):
                raise TstError(
                    f"{column.name} must give one group for each of the {len(classes):,} rows of {self.table.name}. "
                    "Mend it, or pass --group-column none."
                )
            if any(ids := labels_in(column) if column.is_matrix else column.texts):
                found[column] = grouping_of(map(plain_id, ids))
        plain = [column for column in self._beside(taken) if len(column) == len(classes) and column.width == 1]
        for column in (column for column in plain if column.key.removesuffix("s") in IMAGE_IDS):
            # An id may hold only within its folder, and a file's name is only the end of its path.
            wider = [c for c in plain if c.key in FOLDER_COLUMNS or ("path" in c.key and "name" in column.key)]
            ids = [cells[0] and "/".join(cells) for cells in zip(*(c.texts for c in (column, *wider)), strict=True)]
            if (images := grouping_by_id(ids, classes)) is not None:
                found[column] = images
        return merged(*found.values()) if found else None, found

    def scores(self, taken: Collection[Column], classes: Collection[str], kind_of: str | None = None) -> Scores:
        """Among the columns that are not `taken`. The name `kind_of` says nothing of their kind."""
        others = replace(self.table, columns=[column for column in self.table.columns if column not in taken])
        named = [column for name in self.settings.score_columns for column in others.chosen(name, "--score-columns")]
        keys = {class_key(name) for name in classes}
        groups = [c for name in {None, self.settings.group_column} for c in self._group_columns(taken, name, classes)]
        free = [c for c in others.columns if c not in groups and (c.key in keys or not _is_another_truth(c))]
        columns = list(dict.fromkeys(named)) or find_scores(self.table.name, free, classes, self.guess)
        values = _stacked(columns, self.table.name)
        kind = self.settings.kind if columns[0].name == kind_of else self._kind(columns, values)
        return Scores(columns, values, self._headers(columns, values.shape[1]), kind)

    def reading(self, scores: Scores, settings: PredictionSettings) -> Reading:
        """What these flags have settled."""
        is_renamed = bool(settings.class_names) or settings.positive_class is not None
        count = scores.values.shape[1]
        headers = self._in_file(scores.columns, count) if self.table.has_header else None
        headers = headers or [f"column {position + (count == 1)}" for position in range(count)]
        return Reading(
            settings.score_columns,
            settings.label_column,
            settings.group_column,
            tuple(headers) if is_renamed else (),
            scores.columns[0].name if settings.kind != "auto" else None,
        )

    def _headers(self, columns: list[Column], count: int) -> list[str] | None:
        settings = self.settings
        if settings.positive_class is not None:
            if count > 1:
                raise TstError(f"--positive-class is for a single column of predictions, and there are {count}.")
            return [f"p_{settings.positive_class}"]
        if settings.class_names and not (self.ranks and not self.ranks.is_whole):
            if len(settings.class_names) != count or count == 1:
                remedy = " For a single column, pass --positive-class." if count == 1 else ""
                raise TstError(f"--class-names has {len(settings.class_names)} names for {count} columns.{remedy}")
            return list(settings.class_names)
        return self._in_file(columns, count)

    def _in_file(self, columns: list[Column], count: int) -> list[str] | None:
        if len(columns) == count:
            return [column.name for column in columns]
        return self.class_list.texts if self.class_list is not None and len(self.class_list) == count else None

    def _kind(self, columns: list[Column], values: np.ndarray) -> PredictionKind:
        """Of an array or a single column, by its name. Several columns show it by their sums."""
        words = set(words_of(columns[0].name))
        if self.settings.kind != "auto" or len(columns) > 1 or "log" in words:
            return self.settings.kind
        if words & LOGIT_WORDS:
            if len(values) >= SURELY_PROBABILITIES and are_surely_probabilities(values):
                raise TstError(
                    f"{columns[0].name} in {self.table.name} is named like logits, and looks like probabilities. "
                    "Say which it is with --kind: probs or logits."
                )
            return "logits"
        is_negative = values.size and np.nanmin(values) < 0
        return "probs" if words & PROBABILITY_WORDS and (columns[0].key == "probs" or not is_negative) else "auto"


def _is_another_truth(column: Column) -> bool:
    return column.key in TRUTH_COLUMNS and (column.is_matrix or not column.has_fractions)


def _could_be_scores(column: Column) -> bool:
    return column.has_fractions or column.is_yes_or_no


def _in_order(column: Column, cells: list[str], rows: list[int]) -> Column:
    return Column(column.name, np.array(cells)[rows], lambda row: column.place(rows[row]))


def _identifiers(table: Table) -> list[Column]:
    """The columns that tell each row from all others."""
    plain = (column for column in table.columns if not (column.is_matrix or column.has_fractions))
    return [column for column in plain if len(set(column.texts)) == len(column) > 1]


def _joined(truth: Column, labels: Table, predictions: Table) -> list[int] | None:
    """Each prediction's row of labels, by a column that both files have under any name. None if it is its own."""
    keys = [column for column in _identifiers(labels) if column is not truth and len(column) == len(truth)]
    pairs = itertools.product(_identifiers(predictions), keys)
    shared = [(ours, theirs) for ours, theirs in pairs if set(ours.texts) == set(theirs.texts)]
    if reordered := [(ours, theirs) for ours, theirs in shared if ours.texts != theirs.texts]:
        ours, theirs = reordered[0]
        row_of = {key: row for row, key in enumerate(theirs.texts)}
        warn(f"The rows of {labels.name} are in another order, and are matched by {theirs.name}.")
        return [row_of[key] for key in ours.texts]
    for key in (*PATH_COLUMNS, *ID_COLUMNS):
        one, other = predictions.find([key]), labels.find([key])
        if one and other and one.texts != other.texts:
            raise TstError(f"{predictions.name} and {labels.name} differ in their column {key}. Give the same rows.")
    return None


def _keys(column: Column) -> set[str]:
    return {class_key(label) for label in set(labels_in(column)) if label} or {""}


def _class_marked_by(column: Column) -> str:
    return found[1] if (found := ONE_HOT_HEADER.fullmatch(column.key)) else column.name


def _first_row_with(mark: str, columns: Sequence[Column]) -> int | None:
    return min((row for column in columns if (row := column.first_with(mark)) is not None), default=None)


def _stacked(columns: Sequence[Column], source: str) -> np.ndarray:
    parts = [column.checked_numbers() for column in columns]
    if len({len(part) for part in parts}) > 1:
        raise TstError(f"The arrays {names_of(columns)} of {source} differ in length.")
    if (comma := _first_row_with(",", columns)) is not None and (point := _first_row_with(".", columns)) is not None:
        raise columns[0].error(max(comma, point), "decimal commas and decimal points are mixed. Use one kind")
    if parts[0].ndim > 2 and np.squeeze(parts[0][0]).ndim > 1:
        raise TstError(f"Expected predictions of (images, classes) in {source}, not {parts[0].shape}.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)
