"""The role of each column in a file of predictions: the labels, the scores, the guesses, the ids and the groups."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import PredictionKind
from tst_utils.console import warn
from tst_utils.data.class_columns import class_keys, named_patterns
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.groups import NO_GROUPS, group_columns, grouping_of, plain_id
from tst_utils.data.labels import from_one_hot, label_columns, labels_in
from tst_utils.data.predictions import RememberedFlags
from tst_utils.data.probabilities import ENOUGH_ROWS, are_surely_probabilities
from tst_utils.data.repeated_rows import grouping_by_id
from tst_utils.data.score_columns import find_scores
from tst_utils.data.tables import ARRAY_SUFFIXES, read_table
from tst_utils.data.top_classes import UndoneRanks, undo_ranks
from tst_utils.data.vocabulary import (
    CLASS_LISTS,
    FOLDER_COLUMNS,
    GUESS_COLUMNS,
    ID_COLUMNS,
    IMAGE_IDS,
    LOGIT_WORDS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    TRUTH_COLUMNS,
    column_key,
    has_word,
    words_of,
)
from tst_utils.errors import TstError

ONE_HOT_HEADER = re.compile(r"(?:label|true|y_true|target|truth|gt|actual|y|is)[_.]?((?<=[_.]).+|\d+)")


class LabelColumns(NamedTuple):
    column: Column | None
    """The true classes, in the order of the predictions."""
    taken: Sequence[Column] = ()
    """All columns that say them, such as one-hot ones, or their names beside their numbers."""
    extra: Sequence[Column] = ()
    """The other columns of a --labels file, which may hold groups or ids."""


@dataclass(frozen=True)
class ScoreColumns:
    columns: list[Column]
    values: np.ndarray
    """(rows, scores). An array, or a column with a list in each cell, gives several scores."""
    headers: list[str] | None
    """What the file or a flag calls each score. None for an array whose classes nothing names."""
    kind: PredictionKind

    @property
    def is_array(self) -> bool:
        return len(self.columns) < self.values.shape[1]


@dataclass(frozen=True)
class PredictionTable:
    """A file of predictions whose ranks are undone and whose labels are found. Its methods find the other roles."""

    table: Table
    settings: PredictionSettings
    class_list: Column | None
    """An array that names the columns of another."""
    ranks: UndoneRanks | None
    labels: LabelColumns

    @classmethod
    def read(
        cls,
        path: Path,
        settings: PredictionSettings,
        calibrated: RememberedFlags | None = None,
        with_labels: bool = True,
    ) -> Self:
        if path.is_dir():
            raise TstError(f"{path} is a folder. Give the file of predictions, and a file of labels with --labels.")
        table = read_table(path, settings)
        class_list = table.find(CLASS_LISTS) if path.suffix.lower() in ARRAY_SUFFIXES else None
        table = replace(table, columns=[column for column in table.columns if column is not class_list])
        if calibrated:
            settings = _as_calibrated(settings, calibrated, table)

        flagged_labels = table.matching(settings.label_column or "")
        rankable = [column for column in (*table.columns, class_list) if column is not None]
        rankable = [column for column in rankable if column not in flagged_labels]
        if ranks := undo_ranks(rankable, _chosen_scores(table, settings), table.name):
            ranked = {*ranks.ranked_scores, *ranks.ranked_classes}
            class_list = ranks.class_list or (None if class_list in ranked else class_list)
            others = [column for column in table.columns if column not in ranked]
            table = replace(table, columns=[*(ranks.guesses or ()), ranks.scores, *others])

        labels = _read_labels_file(settings.labels, settings, table) if settings.labels else LabelColumns(None)
        if not with_labels:
            labels = LabelColumns(None, flagged_labels, labels.extra)
        elif not settings.labels:
            labels = _find_labels(table, settings)
        return cls(table, settings, class_list, ranks, labels)

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def images(self) -> Column | None:
        return self.table.find((*PATH_COLUMNS, "paths"))

    @property
    def has_too_few_ranks(self) -> bool:
        return self.ranks is not None and self.ranks.guesses is not None

    @property
    def guesses(self) -> Sequence[Column]:
        """The columns with the model's answer. A pipeline's `label` is one, if the true classes are elsewhere."""
        if self.ranks:
            return self.ranks.guesses or ()
        label_key = column_key(self.settings.label_column or "label")
        named = (c for c in self.table.all_named((*GUESS_COLUMNS, "label")) if c.key != label_key and not c.is_matrix)
        return [column for column in named if column.numbers is None or column.is_whole]

    @property
    def guess(self) -> Column | None:
        return next(iter(self.guesses), None)

    def guess_spelt_as(self, classes: Collection[str]) -> Column:
        """The guesses in the spelling of these classes, where the file has numbers and names, or a list of names."""
        listed = self.settings.class_names or (self.class_list.texts if self.class_list else ())
        keys = class_keys(classes)
        for guess in self.guesses:
            positions = guess.numbers if self.settings.class_names or not _keys_in(guess) & keys else None
            if positions is not None and np.isin(positions, range(len(listed))).all():
                guess = replace(guess, cells=np.array(listed)[positions.astype(int)])
            if _keys_in(guess) & keys:
                return guess
        return self.guesses[0]

    def scores(self, classes: Collection[str], misnamed: str | None = None) -> ScoreColumns:
        """The predictions for these classes. The name of a column that is `misnamed` says nothing of their kind."""
        others = replace(self.table, columns=[c for c in self.table.columns if c not in self.labels.taken])
        keys = class_keys(classes)
        beside = [*others.columns, *self.labels.extra]
        of_groups = {*_group_columns(beside, None, keys), *_group_columns(beside, self.settings.group_column, keys)}
        free = [c for c in others.columns if c not in of_groups and (c.key in keys or not _is_named_as_labels(c))]
        columns = [self.ranks.scores] if self.ranks else _chosen_scores(others, self.settings)
        columns = columns or find_scores(self.name, free, keys, self.guess)
        values, kind = _stacked(columns, self.name), self.settings.kind
        if kind == "auto" and len(columns) == 1 and columns[0].name != misnamed:  # Several show it by their sums.
            kind = _kind_by_name(columns[0], values, self.name)
        count = values.shape[1]
        return ScoreColumns(columns, values, self._flagged_headers(count) or self._own_headers(columns, count), kind)

    def _flagged_headers(self, count: int) -> list[str] | None:
        names, positive = self.settings.class_names, self.settings.positive_class
        if positive is not None:
            if count > 1:
                raise TstError(f"--positive-class is for a single column of predictions, and there are {count}.")
            return [f"p_{positive}"]
        if not names or self.has_too_few_ranks:
            return None
        if len(names) != count or count == 1:
            remedy = " For a single column, pass --positive-class." if count == 1 else ""
            raise TstError(f"--class-names has {len(names)} names for {count} columns.{remedy}")
        return list(names)

    def _own_headers(self, columns: list[Column], count: int) -> list[str] | None:
        if len(columns) == count:
            return [column.name for column in columns]
        return self.class_list.texts if self.class_list is not None and len(self.class_list) == count else None

    def groupings(self, scores: ScoreColumns, classes: np.ndarray) -> dict[Column, np.ndarray]:
        """The grouping that each column of groups or ids gives. `classes` are each row's true or likeliest one."""
        found = {}
        taken = {*self.labels.taken, *scores.columns}
        others = [column for column in (*self.table.columns, *self.labels.extra) if column not in taken]
        for column in _group_columns(others, self.settings.group_column):
            if column.width != 1 or len(column) != len(classes):
                raise TstError(
                    f"{column.name} must give one group for each of the {len(classes):,} rows of {self.name}. "
                    "Mend it, or pass --group-column none."
                )
            if any(ids := labels_in(column) if column.is_matrix else column.texts):
                found[column] = grouping_of(map(plain_id, ids))
        plain = [column for column in others if len(column) == len(classes) and column.width == 1]
        for column in (column for column in plain if column.key.removesuffix("s") in IMAGE_IDS):
            # An id may hold only within its folder, and a file's name is only the end of its path.
            wider = [c for c in plain if c.key in FOLDER_COLUMNS or ("path" in c.key and "name" in column.key)]
            ids = [cells[0] and "/".join(cells) for cells in zip(*(c.texts for c in (column, *wider)), strict=True)]
            if (images := grouping_by_id(ids, classes)) is not None:
                found[column] = images
        return found

    def remembered_flags(self, scores: ScoreColumns) -> RememberedFlags:
        """What the flags have settled, for a calibrator to store."""
        settings, count, overruled = self.settings, scores.values.shape[1], []
        if settings.class_names or settings.positive_class is not None:
            own = self._own_headers(scores.columns, count) if self.table.has_header else None
            overruled = own or [f"column {position + (count == 1)}" for position in range(count)]
        misnamed = scores.columns[0].name if settings.kind != "auto" else None
        return RememberedFlags(
            settings.score_columns, settings.label_column, settings.group_column, tuple(overruled), misnamed
        )

    def description(self, scores: ScoreColumns, groupings: dict[Column, np.ndarray]) -> str:
        """The sentences that tell the user which role each column was given."""
        if self.labels.column is None:
            text = f"{self.name}: the predictions are in {names_of(scores.columns)}."
        else:
            text = f"{self.name}: the true classes are in {self.labels.column.name}, "
            text += f"and the predictions in {names_of(scores.columns)}."
        if self.ranks:
            text += f" Their ranks are undone by {names_of(self.ranks.ranked_classes)}."
        if repeating := [column for column, groups in groupings.items() if len(np.unique(groups)) < len(groups)]:
            text += f" Rows with the same {names_of(repeating)} belong together."
        used = {*self.labels.taken, *groupings, *scores.columns, self.images}
        if unused := [column for column in self.table.columns if column not in used]:
            text += f" Not taken for a class: {names_of(unused)}."
        return text


def _as_calibrated(settings: PredictionSettings, calibrated: RememberedFlags, table: Table) -> PredictionSettings:
    """The settings with the columns that flags chose at calibration, where the table has them and no flag is new."""
    if not settings.score_columns and all(map(table.matching, calibrated.score_columns)):
        settings = replace(settings, score_columns=tuple(calibrated.score_columns))
    if not (settings.label_column or settings.labels) and table.matching(calibrated.label_column or ""):
        settings = replace(settings, label_column=calibrated.label_column)
    if not settings.group_column and calibrated.group_column in (NO_GROUPS, *table.header):
        settings = replace(settings, group_column=calibrated.group_column)
    return settings


def _group_columns(columns: Sequence[Column], asked_for: str | None, keys: Collection[str] = ()) -> list[Column]:
    """The column that --group-column names, or else those with a usual name. But a class may be called person, too."""
    if asked_for is not None:
        names = group_columns([column.name for column in columns], asked_for)
        return [column for column in columns if column.name in names]
    usual = [c for c in columns if group_columns([c.name.removesuffix("s")], None) and c.width == 1]
    like_classes = [column for column in usual if column.key in keys or column.has_fractions or column.is_yes_or_no]
    return [column for column in usual if column not in like_classes or "id" in words_of(column.name)[1:]]


# The labels.


def _find_labels(table: Table, settings: PredictionSettings) -> LabelColumns:
    """The labels in a column with their name, in one-hot columns, or in the only unnamed column of whole numbers."""
    chosen = table.chosen(settings.label_column, "--label-column") if settings.label_column else []
    if len(chosen) < 2 and (named := label_columns(table, settings)):
        # Names that the headers have too say more than their numbers.
        in_words = (column for column in named if column.numbers is None and len(column))
        return LabelColumns(next((c for c in in_words if named_patterns(table.header, _keys_in(c))), named[0]), named)
    one_hot = chosen or [c for c in table.columns if ONE_HOT_HEADER.fullmatch(c.key) and c.is_yes_or_no]
    if len(one_hot) > 1:
        classes = [found[1] if (found := ONE_HOT_HEADER.fullmatch(column.key)) else column.name for column in one_hot]
        return LabelColumns(from_one_hot(one_hot, classes), one_hot)
    if not table.has_header or all(column.key.startswith("arr_") for column in table.columns):  # savetxt and savez.
        whole = [c for c in table.columns if c.is_whole and not c.is_matrix and c.name != settings.group_column]
        if len(whole) == 1 < len(table.columns):
            return LabelColumns(whole[0], whole)
    return LabelColumns(None)


def _read_labels_file(path: Path, settings: PredictionSettings, predictions: Table) -> LabelColumns:
    table = read_table(path, settings, header_optional=True)
    is_alone = len(table.columns) == 1
    labels, taken, _ = LabelColumns(table.columns[0], table.columns) if is_alone else _find_labels(table, settings)
    if labels is None:
        if len(taken := [column for column in table.columns if column.is_yes_or_no]) < 2:
            raise TstError(f"{path} has the columns {names_of(table.columns)}. Choose one with --label-column.")
        labels = from_one_hot(taken, [column.name for column in taken])
    extra = [column for column in table.columns if column not in taken]
    if (rows := _matching_rows(table, labels, predictions)) is None:
        return LabelColumns(labels, extra=extra)

    def reordered(column: Column, cells: list[str]) -> Column:
        return Column(column.name, np.array(cells)[rows], lambda row: column.place(rows[row]))

    extra = [reordered(column, column.texts) for column in extra if len(column) == len(rows)]
    return LabelColumns(reordered(labels, labels_in(labels)), extra=extra)


def _matching_rows(table: Table, labels: Column, predictions: Table) -> list[int] | None:
    """Each prediction's row in a table of labels, by ids that both have under any name. None if they agree."""
    label_ids = [column for column in _identifiers(table) if column is not labels and len(column) == len(labels)]
    for ours, theirs in itertools.product(_identifiers(predictions), label_ids):
        if ours.texts != theirs.texts and set(ours.texts) == set(theirs.texts):
            warn(f"The rows of {table.name} are in another order, and are matched by {theirs.name}.")
            row_of = {key: row for row, key in enumerate(theirs.texts)}
            return [row_of[key] for key in ours.texts]
    for key in (*PATH_COLUMNS, *ID_COLUMNS):
        one, other = predictions.find([key]), table.find([key])
        if one and other and one.texts != other.texts:
            raise TstError(f"{predictions.name} and {table.name} differ in their column {key}. Give the same rows.")
    return None


def _identifiers(table: Table) -> list[Column]:
    """The columns that tell each row from all others."""
    plain = (column for column in table.columns if not (column.is_matrix or column.has_fractions))
    return [column for column in plain if len(set(column.texts)) == len(column) > 1]


def _keys_in(column: Column) -> set[str]:
    return class_keys(set(labels_in(column)) - {""}) or {""}


def _is_named_as_labels(column: Column) -> bool:
    return column.key in TRUTH_COLUMNS and (column.is_matrix or not column.has_fractions)


# The scores.


def _chosen_scores(table: Table, settings: PredictionSettings) -> list[Column]:
    return list(dict.fromkeys(c for name in settings.score_columns for c in table.chosen(name, "--score-columns")))


def _stacked(columns: Sequence[Column], source: str) -> np.ndarray:
    """The numbers of these columns, side by side."""
    parts = [column.checked_numbers() for column in columns]
    if len({len(part) for part in parts}) > 1:
        raise TstError(f"The arrays {names_of(columns)} of {source} differ in length.")
    if (comma := _first_row_with(",", columns)) is not None and (point := _first_row_with(".", columns)) is not None:
        raise columns[0].error(max(comma, point), "decimal commas and decimal points are mixed. Use one kind")
    if parts[0].ndim > 2 and np.squeeze(parts[0][0]).ndim > 1:
        raise TstError(f"Expected predictions of (images, classes) in {source}, not {parts[0].shape}.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)


def _first_row_with(character: str, columns: Sequence[Column]) -> int | None:
    return min((row for column in columns if (row := column.first_row_with(character)) is not None), default=None)


def _kind_by_name(column: Column, values: np.ndarray, source: str) -> PredictionKind:
    if has_word(column.name, {"log"}):
        return "auto"
    if has_word(column.name, LOGIT_WORDS):
        if len(values) >= ENOUGH_ROWS and are_surely_probabilities(values):
            raise TstError(
                f"{column.name} in {source} is named like logits, and looks like probabilities. "
                "Say which it is with --kind: probs or logits."
            )
        return "logits"
    is_negative = values.size and np.nanmin(values) < 0
    is_probability = has_word(column.name, PROBABILITY_WORDS) and (column.key == "probs" or not is_negative)
    return "probs" if is_probability else "auto"
