"""A file of predictions, with its labels matched to its classes and a description of that reading."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import PredictionKind
from tst_utils.console import Description, warn
from tst_utils.data.class_columns import (
    Matched,
    are_numbers,
    class_in_header,
    class_key,
    column_order,
    contradicts_order,
    guesses_contradict_order,
    match_labels,
    named_families,
    numbered_classes,
    positions_in,
)
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.groups import NO_GROUPS, group_columns, grouping_of, merged, plain_id
from tst_utils.data.labels import (
    IGNORED,
    could_be_other_labels,
    from_one_hot,
    labels_in,
    missing_labels,
    refuse_unlabelled,
    truth_columns,
)
from tst_utils.data.predictions import (
    ABOUT_ONE,
    SURELY_PROBABILITIES,
    GivenPredictions,
    Guesses,
    PredictionForm,
    Reading,
    are_surely_probabilities,
    confidence_of,
    grouping_by_id,
    groups_note,
    groups_of,
    guessed_keys,
    ignored_rows_note,
    is_confidence,
    of_two_classes,
    sums_to,
)
from tst_utils.data.score_columns import RANK_WORDS, Ranks, find_ranks, find_scores
from tst_utils.data.tables import ARRAY_SUFFIXES, read_table
from tst_utils.data.vocabulary import (
    CLASS_LISTS,
    CONFIDENCE_WORDS,
    FILLER_WORDS,
    GUESS_COLUMNS,
    ID_COLUMNS,
    LOGIT_WORDS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    TRUTH_COLUMNS,
    column_key,
    words_of,
)
from tst_utils.errors import TstError, some

# The parts of a file of predictions: the true classes, the scores, and what names their classes and rows.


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
    return min((row for column in columns if (row := column.first_row_with(mark)) is not None), default=None)


def _stacked(columns: Sequence[Column], source: str) -> np.ndarray:
    parts = [column.checked_numbers() for column in columns]
    if len({len(part) for part in parts}) > 1:
        raise TstError(f"The arrays {names_of(columns)} of {source} differ in length.")
    if (comma := _first_row_with(",", columns)) is not None and (point := _first_row_with(".", columns)) is not None:
        raise columns[0].error(max(comma, point), "decimal commas and decimal points are mixed. Use one kind")
    if parts[0].ndim > 2 and np.squeeze(parts[0][0]).ndim > 1:
        raise TstError(f"Expected predictions of (images, classes) in {source}, not {parts[0].shape}.")
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)


# Signs in the values that a file of predictions means something else than its headers suggest.


LEAST_COUNT = 50
RISING = 0.3  # A correlation with the label.


def check_kind(source: str, scores: Scores) -> None:
    """Percentages, counts and a log-probability would all pass for logits."""
    values, first = scores.values, scores.columns[0]
    if scores.kind == "logits" or len(values) < SURELY_PROBABILITIES or not np.isfinite(values).all():
        return
    if values.shape[1] > 1:
        totals = values.sum(1)
        are_counts = totals.min() > max(LEAST_COUNT, 0.95 * totals.max()) and not np.any(values % 1)
        if (are_counts or LEAST_COUNT < values.max() <= 100) and values.min() >= 0 and not sums_to(values, 100).all():
            raise TstError(
                f"The predictions in {source} look like counts or percentages, but do not sum to 100. "
                "Give probabilities that sum to 1, or pass --kind logits."
            )
    elif values.min() >= 0 and values.max() > ABOUT_ONE:
        raise first.error(
            int(values.argmax()),
            f"{first.name} is no probability, and is never negative, as a logit would be. "
            "Divide percentages by 100, or pass --kind logits",
        )
    elif values.max() <= 0 and {"log", "logprob", "logprobs", "logp"} & set(words_of(first.name)):
        raise TstError(f"{first.name} in {source} is a log-probability. Give its exponential, or pass --kind logits.")


def check_not_ranked(source: str, scores: Scores, by_values: bool) -> None:
    """Without `by_values`, only their names tell, since new images may well be all of the first class."""
    values = scores.values
    is_named_so = bool(RANK_WORDS.intersection(words_of(scores.columns[0].name))) and values.shape[1] > 1
    could_show = by_values and values.shape[1] > 2 and len(values) >= SURELY_PROBABILITIES
    if (is_named_so or could_show) and np.all(values[:, :-1] >= values[:, 1:]) and np.any(values != values[0]):
        raise TstError(
            f"In {source}, {names_of(scores.columns)} falls along every row, as a list of the top classes does. "
            "Save each rank's class beside it, as index_0, index_1 and so on, or give each class's own column."
        )


def check_plainly_named(file: PredictionTable, scores: Scores, classes: Sequence[str], chosen: Sequence[str]) -> None:
    """For a new file without the columns that were chosen at calibration. Others may be another model's."""
    words = {word for column in scores.columns for word in words_of(column.name) if not word.isdecimal()}
    plain = FILLER_WORDS.union(*map(words_of, classes))
    if not words <= plain and file.table.has_header and len(file.table.columns) > 1:
        raise TstError(
            f"The calibrator was fitted on {some(chosen)}, which {file.table.name} lacks. "
            f"If {names_of(scores.columns)} holds the same model's predictions, say so with --score-columns."
        )


def _both_rise(values: np.ndarray, labels: np.ndarray) -> bool:
    """As two models' scores for class 1 do."""
    rows = np.c_[labels, values][(labels >= 0) & np.isfinite(values).all(1)].clip(-1e30, 1e30)
    if values.shape[1] != 2 or len(rows) < 2 * SURELY_PROBABILITIES or not rows.std(0).all():
        return False
    return bool(np.corrcoef(rows.T)[0, 1:].min() > RISING)


def checked_order(source: str, scores: Scores, matched: Matched) -> str:
    """For columns whose headers do not prove their classes. Gives a sentence on the order that was assumed."""
    is_single, names = len(scores.columns) == 1, names_of(scores.columns)
    if _both_rise(scores.values, matched.labels):
        raise TstError(f"In {source}, both of {names} rise with the label. Choose one or both with --score-columns.")
    if contradicts_order(scores.values, matched.labels):
        if is_single:
            raise TstError(
                f"In {source}, {names} falls where the label is {matched.classes[1]}, so it may be "
                f"for {matched.classes[0]}. Say which class it is for with --positive-class."
            )
        raise TstError(
            f"The labels in {source} are numbers, and fit the columns {names} far better in "
            "another order. List them with --score-columns, from the column of label 0 on, or give --class-names."
        )
    return "" if is_single or are_numbers(matched.classes) else " The labels number these columns in their order."


def tell_of_order(source: str, is_stated: bool) -> None:
    """A model is hardly ever just so wrong, so the order stands only where a flag has stated it."""
    message = f"The labels in {source} fit the predictions far better if the classes are numbered otherwise."
    if not is_stated:
        raise TstError(
            f"{message} Check that both count from 0 and in the same order. "
            "Give each column's label with --class-names, or a single column's with --positive-class."
        )
    warn(message)


def top_classes(values: np.ndarray) -> np.ndarray:
    return values.argmax(1) if values.shape[1] > 1 else values[:, 0] > (0 if values.min() < 0 else 0.5)


def check_not_the_guess(file: PredictionTable, truth: Column, scores: Collection[Column]) -> None:
    """For labels that are the top class in every row. People call the model's own answer `label` too."""
    if file.settings.label_column or len(truth) < SURELY_PROBABILITIES:
        return
    others = [column for column in file.table.columns if column not in scores and column.key not in GUESS_COLUMNS]
    if rivals := [column for column in others if could_be_other_labels(column, truth)]:
        raise TstError(
            f"{truth.name} in {file.table.name} is the top class in every row, so the true classes may be in "
            f"{names_of(rivals)}. Choose with --label-column."
        )
    warn(f"{truth.name} is the top class in every row. If it is the model's own guess, the figures mean nothing.")


# Predictions from a file, with their labels matched to their classes, and a description of that reading.


def read_predictions(path: Path, settings: PredictionSettings) -> GivenPredictions | Guesses:
    """With their labels."""
    file = PredictionTable.read(path, settings).unranked()
    truth, taken = file.truth()
    if truth is None:
        raise TstError(
            f"{path} has no column or array named label, only: {some(file.table.header, 12) or 'nothing'}. "
            "Name the true classes with --label-column, or give a file of them with --labels."
        )
    written, marks = _labels(file, truth)
    scores = file.scores(taken, set(written) - marks)
    _check_lengths(scores, truth)
    written = _without_marks(file, truth, written, marks, scores.values.shape[1])
    groups, grouped_by = file.groups([*taken, *scores.columns], np.array(written))
    if file.ranks and not file.ranks.is_whole:
        return _from_guesses(file, truth, scores.columns[0], written, groups)
    if len(scores.columns) == scores.values.shape[1] == 1 and settings.positive_class is None:
        [score], keys = scores.columns, {class_key(label) for label in set(written) if label}
        if class_in_header(score.name, keys) is None and is_confidence(score, file.guess, len(keys), str(path)):
            return _from_guesses(file, truth, score, written, groups)
    check_kind(str(path), scores)
    matched, description = _match(file, scores, written, truth), _description(file, truth, taken, scores, grouped_by)
    if np.array_equal(top_classes(scores.values), matched.labels):
        check_not_the_guess(file, truth, scores.columns)
    is_array = len(scores.columns) < scores.values.shape[1]
    check_not_ranked(str(path), scores, by_values=is_array or truth.numbers is not None or bool(settings.class_names))
    if matched.rests_on_order and not is_array and not (settings.score_columns and len(scores.columns) > 1):
        description += checked_order(str(path), scores, matched)
    elif contradicts_order(scores.values, matched.labels):
        is_listed = len(settings.score_columns) > 1 and matched.rests_on_order
        tell_of_order(str(path), is_listed or bool(settings.class_names) or settings.positive_class is not None)
    reading = file.reading(scores, settings)
    return GivenPredictions(
        scores.values, matched.labels, scores.kind, matched.classes, truth.place, None, description, groups, reading
    )


def _labels(file: PredictionTable, truth: Column) -> tuple[list[str], set[str]]:
    """As they are written, and those that mean no label."""
    if not len(truth):
        raise TstError(f"{file.table.name} has no predictions. It needs plain numeric arrays, none of them pickled.")
    written = labels_in(truth)
    marks = missing_labels(written, {class_key(name) for name in file.table.header} - {""})
    if any(header.endswith(("_-1", "(-1)")) for header in file.table.header):
        marks.discard("-1")
    if set(written) <= marks:
        raise TstError(f"{file.table.name} has no row with a label in {truth.name}.")
    return written, marks


def _without_marks(
    file: PredictionTable, truth: Column, written: list[str], marks: Collection[str], columns: int
) -> list[str]:
    """Rows without a label get an empty one. Beside the last class's number, -1 cannot be the first class."""
    sure = {str(IGNORED), "-1"} if {"0", str(max(1, columns - 1))} <= set(written) else {str(IGNORED)}
    if not file.settings.skip_unlabelled:
        refuse_unlabelled(truth, written, set(marks) - sure)
    return ["" if label in marks else label for label in written]


def _check_lengths(scores: Scores, truth: Column) -> None:
    if len(scores.values) != len(truth):
        raise TstError(
            f"Expected predictions of (images, classes) and labels of (images,), not {scores.values.shape} and "
            f"({len(truth)},), in {names_of(scores.columns)} and {truth.name}."
        )


def _description(
    file: PredictionTable,
    truth: Column | None,
    taken: Collection[Column],
    scores: Scores,
    grouped_by: dict[Column, np.ndarray],
) -> str:
    used = {*taken, *grouped_by, *scores.columns, file.images}
    parts = f"the true classes are in {truth.name}, and " if truth is not None else ""
    text = f"{file.table.name}: {parts}the predictions {'are ' if truth is None else ''}in {names_of(scores.columns)}."
    if file.ranks:
        text += f" Their ranks are undone by {names_of([c for c in file.ranks.taken if c not in file.ranks.scores])}."
    if repeating := [column for column, groups in grouped_by.items() if len(np.unique(groups)) < len(groups)]:
        text += f" Rows with the same {names_of(repeating)} belong together."
    unused = [column for column in file.table.columns if column not in used]
    return text + (f" Not taken for a class: {names_of(unused)}." if unused else "")


def _match(file: PredictionTable, scores: Scores, written: list[str], truth: Column) -> Matched:
    count, seen = scores.values.shape[1], set(written) - {""}
    positive = file.settings.positive_class
    if positive is not None and class_in_header(f"p_{positive}", {*map(class_key, seen), "0", "1"}) is None:
        raise TstError(f"--positive-class is '{positive}', and the labels are {some(sorted(seen), 6)}.")
    numbers = numbered_classes(count)
    # A list of names stands beside labels that are positions in it, as `tst features` writes them.
    listed = file.class_list is not None and (file.class_list.numbers is None or {*file.class_list.texts} == {*numbers})
    listed &= len(scores.columns) < count
    if listed and scores.headers and truth.numbers is not None and seen <= set(numbers):
        return Matched(match_labels(numbers, written, file.table.name, truth.place).labels, (*scores.headers,), False)
    if scores.headers is None and not are_numbers(seen) and not {label.lower() for label in seen} <= {"true", "false"}:
        raise TstError(
            f"The labels in {file.table.name} are names ({some(sorted(seen))}), and nothing says which column of "
            f"{scores.columns[0].name} is which. Give their order with --class-names, or in an array named classes."
        )
    return match_labels(scores.headers or numbers, written, file.table.name, truth.place)


def _from_guesses(
    file: PredictionTable, truth: Column, score: Column, written: list[str], groups: np.ndarray | None
) -> GivenPredictions | Guesses:
    guess = file.guess_among(set(written) - {""})
    confidence, guesses = confidence_of(score), np.array(guessed_keys(guess, written))
    labels = np.array([class_key(label) for label in written])
    if np.array_equal(guesses, labels):
        check_not_the_guess(file, truth, [score])
    if guesses_contradict_order(guesses[labels != ""], labels[labels != ""]):
        tell_of_order(file.table.name, bool(file.settings.class_names))
    description = (
        f"{file.table.name}: the true classes are in {truth.name}, the guesses in {guess.name}, "
        f"and their confidence in {score.name}."
    )
    spelling = dict(zip(guesses, labels_in(guess), strict=True)) | dict(zip(labels, written, strict=True))
    keys = sorted(spelling.keys() - {""})
    if len(keys) == 2 and confidence.min() >= 0.5:
        positions = np.where(labels == "", IGNORED, labels == keys[1]).astype(np.float64)
        values, classes = of_two_classes(confidence, guesses == keys[1]), tuple(spelling[key] for key in keys)
        return GivenPredictions(values, positions, "probs", classes, score.place, None, description, groups)
    kept = labels != ""
    description += " Without the other classes' probabilities, there is no NLL and no Brier score."
    notes: list[str] = [Description(description)]
    notes += [] if kept.all() else [ignored_rows_note(int(np.sum(~kept)))]
    groups = groups_of(
        GivenPredictions(confidence[kept], labels[kept], groups=None if groups is None else groups[kept])
    )
    notes += [] if groups is None else [groups_note(groups)]
    return Guesses(confidence[kept], (guesses == labels)[kept], notes, groups)


def _as_calibrated(file: PredictionTable, reading: Reading) -> PredictionTable:
    """With the columns that flags chose at calibration, where this file has them and no flag chooses anew."""
    settings = file.settings
    if not settings.score_columns and all(map(file.table.matching, reading.score_columns)):
        settings = replace(settings, score_columns=tuple(reading.score_columns))
    if not (settings.label_column or settings.labels) and file.table.matching(reading.label_column or ""):
        settings = replace(settings, label_column=reading.label_column)
    if not settings.group_column and (reading.group_column in (NO_GROUPS, *file.table.header)):
        settings = replace(settings, group_column=reading.group_column)
    return replace(file, settings=settings)


def read_new(
    path: Path, classes: Sequence[str], form: PredictionForm, settings: PredictionSettings, with_labels: bool
) -> GivenPredictions:
    """For a calibrator of these classes. Any labels are positions in `classes`."""
    flagged = _as_calibrated(PredictionTable.read(path, settings), form.reading)
    file = flagged.unranked()
    truth, taken = file.truth() if with_labels else (None, file.table.matching(file.settings.label_column or ""))
    scores = file.scores(taken, classes, form.reading.kind_of)
    if form.reading.score_columns and not flagged.settings.score_columns:
        check_plainly_named(file, scores, classes, form.reading.score_columns)
    check_not_ranked(str(path), scores, by_values=False)
    headers = scores.headers if file.table.has_header or settings.class_names else None
    if headers and (len(set(headers)) < len(headers)):
        raise TstError(f"The first row of {path} must name each column once, and is {some(file.table.header, 6)}.")
    names = tuple(headers) if headers else None
    is_listed = len(scores.columns) < len(names or ()) and names != tuple(form.reading.headers)
    if not (settings.class_names or is_listed) and settings.positive_class is None:
        names = form.class_names(headers, classes)
    is_renamed = headers is not None and names != tuple(headers)
    scores = replace(scores, headers=list(names) if names else None) if is_renamed else scores
    if scores.values.shape[1] == 1 and not is_renamed and _is_new_guess(file, scores.columns[0], classes):
        scores, names = _of_new_guesses(file, scores.columns[0], classes, form), tuple(classes)
    images = file.images.texts if file.images and len(file.images) == len(scores.values) else None
    if file.table.blank_lines and images is None:  # With one column, that is how a missing value is saved.
        warn(f"{path} has no prediction in line {some(file.table.blank_lines)}, so there are fewer answers than lines.")
    labels = None if truth is None else _new_labels(file, truth, scores, classes)
    # An answer needs no group, so an array of another length must not stop it.
    misfits = [] if with_labels else [column for column in file.table.columns if len(column) != len(scores.values)]
    likeliest = top_classes(scores.values) if labels is None else labels
    groups, grouped_by = file.groups([*taken, *scores.columns, *misfits], likeliest)
    description = _description(file, truth, taken, scores, grouped_by)
    if is_renamed:
        description += f" As at calibration, they stand for {some(names or classes[1:], 6)}."
    elif names is None and len(scores.columns) > 1:
        description += " No header names them, so they count as the calibrator's classes in their order."
    place = scores.columns[0].place
    return GivenPredictions(scores.values, labels, scores.kind, names, place, images, description, groups)


def _is_new_guess(file: PredictionTable, score: Column, classes: Sequence[str]) -> bool:
    """Whether a single column is the confidence of each row's guess."""
    keys, positive = [class_key(name) for name in classes], file.settings.positive_class
    if file.ranks:
        return True
    if positive is not None and class_key(positive) not in keys:
        raise TstError(f"--positive-class is '{positive}', and the calibrator's classes are {some(classes)}.")
    if positive is not None or file.guess is None or class_in_header(score.name, keys):
        return False
    is_telling = len(set(labels_in(file.guess))) > 1 or not CONFIDENCE_WORDS.isdisjoint(words_of(score.name))
    return is_telling and is_confidence(score, file.guess, len(classes), file.table.name)


def _of_new_guesses(file: PredictionTable, score: Column, classes: Sequence[str], form: PredictionForm) -> Scores:
    if form.columns != 2 or (confidence := confidence_of(score)).min() < 0.5:
        raise TstError(
            f"{file.table.name} has only each row's top classes, or the confidence of a guess. The calibrator takes "
            f"each class's probability. If {score.name} is one class's, say whose with --positive-class."
        )
    guess = file.guess_among(classes)
    is_second = positions_in(classes, labels_in(guess), None, guess.place) == 1
    return Scores([score, guess], of_two_classes(confidence, is_second), list(classes), "probs")


def _new_labels(file: PredictionTable, truth: Column, scores: Scores, classes: Sequence[str]) -> np.ndarray:
    """A row without a label is still checked, for all that needs none."""
    _check_lengths(scores, truth)
    written = labels_in(truth)
    marks = missing_labels(written, {class_key(name) for name in classes})
    written = ["" if label in marks else label for label in written]
    is_array = len(scores.columns) < scores.values.shape[1]
    if is_array and scores.headers and truth.numbers is not None and any(written):  # Positions in the file's own list.
        columns = _match(file, scores, written, truth).labels.astype(int)
        return np.where(columns < 0, IGNORED, np.argsort(column_order(scores.headers, classes))[columns.clip(0)])
    return positions_in(
        classes, written, None if is_array or not file.table.has_header else scores.headers, truth.place
    )
