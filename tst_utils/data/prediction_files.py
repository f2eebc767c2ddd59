"""The one reader of predictions in a file: labelled ones to score or calibrate, and new ones for a calibrator.

`PredictionFile` gives each column its role. `read_predictions` and `read_new` match the scores to their classes, and
refuse a reading that the values contradict. The module `predictions` takes the result on to logits.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import PredictionKind
from tst_utils.console import warn
from tst_utils.data import vocabulary
from tst_utils.data.class_columns import (
    MatchedLabels,
    are_numbers,
    class_in_header,
    class_key,
    class_keys,
    column_order,
    guesses_contradict_order,
    match_labels,
    named_patterns,
    numbered_classes,
    positions_in,
    scores_contradict_order,
)
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.groups import NO_GROUPS, group_columns, grouping_of, merged, plain_id
from tst_utils.data.labels import (
    IGNORED,
    could_be_other_labels,
    from_one_hot,
    label_columns,
    labels_in,
    missing_labels,
    refuse_unlabelled,
)
from tst_utils.data.predictions import (
    GivenPredictions,
    LabelledGuesses,
    PredictionForm,
    RememberedFlags,
    labelled_guesses,
)
from tst_utils.data.probabilities import ABOUT_ONE, ENOUGH_ROWS, are_surely_probabilities, likeliest_classes, sums_to
from tst_utils.data.repeated_rows import grouping_by_id
from tst_utils.data.score_columns import find_scores
from tst_utils.data.tables import ARRAY_SUFFIXES, read_table
from tst_utils.data.top_classes import confidence_in, is_confidence, probabilities_of_two, undo_ranks
from tst_utils.data.vocabulary import GUESS_COLUMNS, PATH_COLUMNS, column_key, has_word, words_of
from tst_utils.errors import TstError, some

ONE_HOT_HEADER = re.compile(r"(?:label|true|y_true|target|truth|gt|actual|y|is)[_.]?((?<=[_.]).+|\d+)")
LEAST_COUNT = 50  # Logits are hardly so large.
RISING = 0.3  # A correlation with the label.


class PredictionFile:
    """A file whose labels and scores have been found. Its labels give the classes, unless a calibrator's are given."""

    def __init__(
        self,
        path: Path,
        settings: PredictionSettings,
        classes: Sequence[str] = (),
        remembered: RememberedFlags | None = None,
        with_labels: bool = True,
    ) -> None:
        if path.is_dir():
            raise TstError(f"{path} is a folder. Give the file of predictions, and a file of labels with --labels.")
        table = read_table(path, settings)
        self.name, self.is_new = table.name, remembered is not None
        self.settings = settings = _with_remembered(settings, remembered, table) if remembered else settings

        # Ranked columns give way to a score for each class. An array such as `classes` names the columns of another.
        flagged_labels = table.matching(settings.label_column or "")
        self.ranks = undo_ranks(table.without(flagged_labels), _chosen_scores(table, settings))
        table = table.without([*self.ranks.ranked_scores, *self.ranks.ranked_classes]) if self.ranks else table
        listed = table.find(vocabulary.CLASS_LISTS) if path.suffix.lower() in ARRAY_SUFFIXES else None
        self.class_list = self.ranks.class_list if self.ranks and self.ranks.class_list else listed
        self.table = table = table.without([listed])

        # The labels. What stands beside them in a second file may hold groups or ids.
        if settings.labels:
            self.label_columns, beside_labels = _read_labels_file(settings.labels, settings, table)
        else:
            self.label_columns, beside_labels = _find_labels(table, settings) if with_labels else flagged_labels, []
        self.has_labels = not self.is_new or (with_labels and bool(self.label_columns))
        self.written = labels_in(self.label_column) if self.has_labels else []
        self.missing = missing_labels(self.written, class_keys(classes or table.header) - {""})
        if any(header.endswith(("_-1", "(-1)")) for header in table.header):
            self.missing.discard("-1")
        self.labels = ["" if label in self.missing else label for label in self.written]
        self.keys = class_keys(classes or set(self.labels) - {""})
        if not self.keys:
            pickled = f"{self.name} has no predictions. It needs plain numeric arrays, none of them pickled."
            raise TstError(
                f"{self.name} has no row with a label in {self.label_column.name}." if self.labels else pickled
            )

        # The scores.
        self.guesses = self.ranks.guesses if self.ranks else _find_guesses(table, settings)
        self.guess = next(iter(self.guesses), None)
        self.scores = [self.ranks.scores] if self.ranks else self._find_scores(beside_labels)
        self.others = [*table.without([*self.label_columns, *self.scores]).columns, *beside_labels]
        self.values = _stacked(self.scores, self.name)
        self.width = self.values.shape[1]
        self.is_array = len(self.scores) < self.width  # Or a column with a list in each cell.
        self.kind = settings.kind
        is_misnamed = remembered is not None and remembered.kind_of == self.scores[0].name
        if self.kind == "auto" and len(self.scores) == 1 and not is_misnamed:  # Several show it by their sums.
            self.kind = _kind_by_name(self.scores[0], self.values, self.name)
        self.flagged_headers = self._flagged_headers()
        self.headers = self.flagged_headers or self.own_headers
        if self.has_labels and len(self.labels) != len(self.values):
            raise TstError(
                f"Expected predictions of (images, classes) and labels of (images,), not {self.values.shape} and "
                f"({len(self.labels)},), in {names_of(self.scores)} and {self.label_column.name}."
            )

    @property
    def label_column(self) -> Column:
        if not self.label_columns:
            raise TstError(
                f"{self.name} has no column or array named label, only: {some(self.table.header, 12) or 'nothing'}. "
                "Name the true classes with --label-column, or give a file of them with --labels."
            )
        return self.label_columns[0]

    @property
    def images(self) -> Column | None:
        return self.table.find((*PATH_COLUMNS, "paths"))

    def _find_scores(self, beside_labels: list[Column]) -> list[Column]:
        table, keys = self.table.without(self.label_columns), self.keys
        columns = [*table.columns, *beside_labels]
        groups = [*_group_columns(columns, None, keys), *_group_columns(columns, self.settings.group_column, keys)]
        named_as_labels = [c for c in table.all_named(vocabulary.TRUTH_COLUMNS) if c.key not in keys]
        free = table.without([*groups, *(c for c in named_as_labels if c.is_matrix or not c.has_fractions)])
        return _chosen_scores(table, self.settings) or find_scores(free, keys, self.guess)

    @property
    def own_headers(self) -> tuple[str, ...] | None:
        """What the file calls each score. None for an array whose classes nothing names."""
        if not self.is_array:
            return tuple(column.name for column in self.scores)
        return tuple(self.class_list.texts) if self.class_list and len(self.class_list) == self.width else None

    def _flagged_headers(self) -> tuple[str, ...] | None:
        """What --positive-class or --class-names calls each score."""
        names, positive = self.settings.class_names, self.settings.positive_class
        if positive is not None:
            if self.width > 1:
                raise TstError(f"--positive-class is for a single column of predictions, and there are {self.width}.")
            unseen = set() if self.is_new else {"0", "1"} if self.keys <= {"0", "1"} else {"1"}  # 1 is true, too.
            if class_key(positive) not in {*self.keys, *unseen}:
                raise TstError(f"--positive-class is '{positive}', and the classes are {some(sorted(self.keys), 6)}.")
            return (f"p_{positive}",)
        if not names or (self.ranks and self.ranks.guesses):
            return None
        if len(names) != self.width or self.width == 1:
            remedy = " For a single column, pass --positive-class." if self.width == 1 else ""
            raise TstError(f"--class-names has {len(names)} names for {self.width} columns.{remedy}")
        return tuple(names)

    def holds_guesses(self) -> bool:
        """Whether the scores are only the confidence of each row's guess."""
        score, guess = self.scores[0], self.guess
        if self.ranks:
            return guess is not None
        if self.width > 1 or self.flagged_headers or class_in_header(score.name, self.keys):
            return False
        is_named_so = has_word(score.name, vocabulary.CONFIDENCE_WORDS)
        if self.is_new and (guess is None or not (is_named_so or len(set(labels_in(guess))) > 1)):
            return False  # New rows may well be all of one class.
        return is_confidence(score, guess, len(self.keys), self.name)

    def guesses_as_classes(self) -> Column:
        """The guesses, spelt as the classes are, where the file has numbers and names, or a list of names."""
        listed = self.settings.class_names or (self.class_list.texts if self.class_list else ())
        for guess in self.guesses:
            positions = guess.numbers if self.settings.class_names or not _keys_in(guess) & self.keys else None
            if positions is not None and np.isin(positions, range(len(listed))).all():
                guess = replace(guess, cells=np.array(listed)[positions.astype(int)])
            if _keys_in(guess) & self.keys:
                return guess
        return self.guesses[0]

    def matched_labels(self, headers: tuple[str, ...] | None) -> MatchedLabels:
        """The class of each score, by these headers, and the score of each label."""
        column, numbers, seen = self.label_column, numbered_classes(self.width), set(self.labels) - {""}
        # A list of names stands beside labels that are positions in it, as `tst features` writes them.
        listed = self.class_list
        lists_names = listed is not None and (listed.numbers is None or set(listed.texts) == set(numbers))
        if lists_names and self.is_array and headers and column.numbers is not None and seen <= set(numbers):
            return replace(match_labels(numbers, self.labels, self.name, column.place), classes=headers)
        if headers is None and not are_numbers(seen) and not self.keys <= {"true", "false"}:
            raise TstError(
                f"The labels in {self.name} are names ({some(sorted(seen))}), and nothing says which column of "
                f"{self.scores[0].name} is which. Give their order with --class-names, or in an array named classes."
            )
        return match_labels(headers or numbers, self.labels, self.name, column.place)

    def groupings(self, classes: np.ndarray) -> dict[Column, np.ndarray]:
        """The grouping that each column of groups or ids gives. `classes` are each row's true or likeliest one."""
        found = {}
        for column in _group_columns(self.others, self.settings.group_column):
            if column.width != 1 or len(column) != len(classes):
                raise TstError(
                    f"{column.name} must give one group for each of the {len(classes):,} rows of {self.name}. "
                    "Mend it, or pass --group-column none."
                )
            if any(ids := labels_in(column) if column.is_matrix else column.texts):
                found[column] = grouping_of(map(plain_id, ids))
        plain = [column for column in self.others if len(column) == len(classes) and column.width == 1]
        for column in (column for column in plain if column.key.removesuffix("s") in vocabulary.IMAGE_IDS):
            # An id may hold only within its folder, and a file's name is only the end of its path.
            wider = [
                c for c in plain if c.key in vocabulary.FOLDER_COLUMNS or ("path" in c.key and "name" in column.key)
            ]
            ids = [cells[0] and "/".join(cells) for cells in zip(*(c.texts for c in (column, *wider)), strict=True)]
            if (images := grouping_by_id(ids, classes)) is not None:
                found[column] = images
        return found

    def remembered_flags(self) -> RememberedFlags:
        """What the flags have settled, for a calibrator to store."""
        settings, own = self.settings, self.own_headers if self.table.has_header else None
        headers = own or tuple(f"column {position + (self.width == 1)}" for position in range(self.width))
        overruled = headers if settings.class_names or settings.positive_class is not None else ()
        misnamed = self.scores[0].name if settings.kind != "auto" else None
        return RememberedFlags(
            settings.score_columns, settings.label_column, settings.group_column, overruled, misnamed
        )

    def description(self, groupings: dict[Column, np.ndarray]) -> str:
        """The sentences that tell the user which role each column was given."""
        start = (
            f"true classes are in {self.label_column.name}, and the predictions"
            if self.has_labels
            else "predictions are"
        )
        text = f"{self.name}: the {start} in {names_of(self.scores)}."
        if self.ranks:
            text += f" Their ranks are undone by {names_of(self.ranks.ranked_classes)}."
        if repeating := [column for column, groups in groupings.items() if len(np.unique(groups)) < len(groups)]:
            text += f" Rows with the same {names_of(repeating)} belong together."
        if unused := self.table.without([*self.label_columns, *self.scores, *groupings, self.images]).columns:
            text += f" Not taken for a class: {names_of(unused)}."
        return text


# Labelled predictions, to score or to calibrate.


def read_predictions(path: Path, settings: PredictionSettings) -> GivenPredictions | LabelledGuesses:
    """A file's predictions, with its labels matched to their classes. `labelled_logits` takes them on to logits."""
    file = PredictionFile(path, settings)
    if not settings.skip_unlabelled:
        has_first_and_last = {"0", str(max(1, file.width - 1))} <= set(file.labels)  # Then -1 is not the first class.
        left_out = {str(IGNORED), "-1"} if has_first_and_last else {str(IGNORED)}
        refuse_unlabelled(file.label_column, file.written, file.missing - left_out)
    groupings = file.groupings(np.array(file.labels))
    groups = merged(*groupings.values()) if groupings else None
    if file.holds_guesses():
        return _read_guesses(file, groups)

    _check_kind(file)
    matched = file.matched_labels(file.headers)
    if np.array_equal(likeliest_classes(file.values), matched.labels):
        _check_labels_are_no_guesses(file)
    _check_not_ranked(
        file, by_values=file.is_array or file.label_column.numbers is not None or bool(file.flagged_headers)
    )
    description = file.description(groupings) + _checked_order(file, matched)
    place, flags = file.label_column.place, file.remembered_flags()
    return GivenPredictions(
        file.values, matched.labels, file.kind, matched.classes, place, None, description, groups, flags
    )


def _read_guesses(file: PredictionFile, groups: np.ndarray | None) -> GivenPredictions | LabelledGuesses:
    """The guesses and their confidence. For two classes, those are whole predictions."""
    score, guess, written = file.scores[0], file.guesses_as_classes(), file.labels
    confidence, guessed = confidence_in(score), labels_in(guess)
    guesses, labels = (np.array([class_key(label) for label in own]) for own in (guessed, written))
    if "" in guessed:
        raise guess.error(guessed.index(""), f"the {guess.name} column is empty")
    if set(guesses).isdisjoint(labels):
        raise TstError(
            f"The guesses in {guess.name} ({some(sorted(set(guesses)))}) are none of the labels "
            f"({some(sorted(set(written)))}). Write both as names, or both as numbers."
        )
    if np.array_equal(guesses, labels):
        _check_labels_are_no_guesses(file)
    if guesses_contradict_order(guesses[labels != ""], labels[labels != ""]):
        _report_better_order(file, is_stated=bool(file.settings.class_names))
    description = (
        f"{file.name}: the true classes are in {file.label_column.name}, the guesses in {guess.name}, "
        f"and their confidence in {score.name}."
    )
    spelling = dict(zip(guesses, guessed, strict=True)) | dict(zip(labels, written, strict=True))
    keys = sorted(spelling.keys() - {""})
    if len(keys) != 2 or confidence.min() < 0.5:
        return labelled_guesses(confidence, guesses, labels, groups, description)
    positions = np.where(labels == "", IGNORED, labels == keys[1]).astype(np.float64)
    values, classes = probabilities_of_two(confidence, guesses == keys[1]), tuple(spelling[key] for key in keys)
    flags = RememberedFlags(file.settings.score_columns, file.settings.label_column, file.settings.group_column)
    return GivenPredictions(values, positions, "probs", classes, score.place, None, description, groups, flags)


# New predictions, for a calibrator.


def read_new(
    path: Path,
    classes: Sequence[str],
    form: PredictionForm,
    settings: PredictionSettings,
    with_labels: bool,
    with_groups: bool,
) -> GivenPredictions:
    """A file's predictions, read as the calibrated file was. Any labels become positions in `classes`."""
    file = PredictionFile(path, settings, classes, form.reading, with_labels)
    if form.reading.score_columns and not file.settings.score_columns:
        _check_plainly_named(file, classes, form.reading.score_columns)
    _check_not_ranked(file, by_values=False)

    values, kind, note = file.values, file.kind, ""
    headers = file.headers if file.table.has_header or settings.class_names else None
    if headers and len(set(headers)) < len(headers):
        raise TstError(f"The first row of {path} must name each column once, and is {some(file.table.header, 6)}.")
    is_stated = file.flagged_headers or (file.is_array and headers != tuple(form.reading.headers))
    if (names := headers if is_stated else form.class_names(headers, classes)) != headers:
        note = f" As at calibration, they stand for {some(names or classes[1:], 6)}."
    elif file.holds_guesses():
        values, kind, names = _probabilities_of_new_guesses(file, classes, form), "probs", tuple(classes)
        note = f" {file.scores[0].name} is the confidence of the guesses in {file.guesses_as_classes().name}."
    elif names is None and len(file.scores) > 1:
        note = " No header names them, so they count as the calibrator's classes in their order."

    images = file.images.texts if file.images and len(file.images) == len(values) else None
    if file.table.blank_lines and images is None:  # With one column, that is how a missing value is saved.
        warn(f"{path} has no prediction in line {some(file.table.blank_lines)}, so there are fewer answers than lines.")
    labels = _new_labels(file, names, classes) if file.has_labels else None
    groupings = file.groupings(likeliest_classes(values) if labels is None else labels) if with_groups else {}
    groups = merged(*groupings.values()) if groupings else None
    description = file.description(groupings) + note
    return GivenPredictions(values, labels, kind, names, file.scores[0].place, images, description, groups)


def _probabilities_of_new_guesses(file: PredictionFile, classes: Sequence[str], form: PredictionForm) -> np.ndarray:
    score, guess = file.scores[0], file.guesses_as_classes()
    if form.columns != 2 or (confidence := confidence_in(score)).min() < 0.5:
        raise TstError(
            f"{file.name} has only each row's top classes, or the confidence of a guess. The calibrator takes "
            f"each class's probability. If {score.name} is one class's, say whose with --positive-class."
        )
    return probabilities_of_two(confidence, positions_in(classes, labels_in(guess), None, guess.place) == 1)


def _new_labels(file: PredictionFile, names: tuple[str, ...] | None, classes: Sequence[str]) -> np.ndarray:
    """Each row's position in `classes`. One without a label is IGNORED, since it still counts for drift."""
    if file.is_array and names and file.label_column.numbers is not None and any(file.labels):
        in_own_list = file.matched_labels(names).labels.astype(int)
        class_of_column = np.argsort(column_order(names, classes))
        return np.where(in_own_list < 0, IGNORED, class_of_column[in_own_list.clip(0)])
    headers = names if file.table.has_header and not file.is_array else None
    return positions_in(classes, file.labels, headers, file.label_column.place)


# Signs that a file means something else than it was read as.


def _check_plainly_named(file: PredictionFile, classes: Sequence[str], calibrated: Sequence[str]) -> None:
    """Refuse scores in place of the `calibrated` columns, if their names suggest that they are another model's."""
    words = {word for column in file.scores for word in words_of(column.name) if not word.isdecimal()}
    plain = vocabulary.FILLER_WORDS.union(*map(words_of, classes))
    if not words <= plain and file.table.has_header and len(file.table.columns) > 1:
        raise TstError(
            f"The calibrator was fitted on {some(calibrated)}, which {file.name} lacks. "
            f"If {names_of(file.scores)} holds the same model's predictions, say so with --score-columns."
        )


def _check_kind(file: PredictionFile) -> None:
    """Refuse percentages, counts and a log-probability, which would all pass for logits."""
    values, first = file.values, file.scores[0]
    if file.kind == "logits" or len(values) < ENOUGH_ROWS or not np.isfinite(values).all():
        return
    if file.width > 1:
        totals = values.sum(1)
        are_counts = totals.min() > max(LEAST_COUNT, 0.95 * totals.max()) and not np.any(values % 1)
        if (are_counts or LEAST_COUNT < values.max() <= 100) and values.min() >= 0 and not sums_to(values, 100).all():
            raise TstError(
                f"The predictions in {file.name} look like counts or percentages, but do not sum to 100. "
                "Give probabilities that sum to 1, or pass --kind logits."
            )
    elif values.min() >= 0 and values.max() > ABOUT_ONE:
        raise first.error(
            int(values.argmax()),
            f"{first.name} is no probability, and is never negative, as a logit would be. "
            "Divide percentages by 100, or pass --kind logits",
        )
    elif values.max() <= 0 and has_word(first.name, {"log", "logprob", "logprobs", "logp"}):
        raise TstError(
            f"{first.name} in {file.name} is a log-probability. Give its exponential, or pass --kind logits."
        )


def _check_not_ranked(file: PredictionFile, by_values: bool) -> None:
    """Refuse ranked scores without their classes. Values alone are no sign where all rows may be of the first class."""
    values = file.values
    is_named_so = has_word(file.scores[0].name, vocabulary.RANK_WORDS) and file.width > 1
    could_show = by_values and file.width > 2 and len(values) >= ENOUGH_ROWS
    if (is_named_so or could_show) and np.all(values[:, :-1] >= values[:, 1:]) and np.any(values != values[0]):
        raise TstError(
            f"In {file.name}, {names_of(file.scores)} falls along every row, as a list of the top classes does. "
            "Save each rank's class beside it, as index_0, index_1 and so on, or give each class's own column."
        )


def _check_labels_are_no_guesses(file: PredictionFile) -> None:
    """Warn of labels that are the top class in every row, or refuse them if another column could be the true ones."""
    labels = file.label_column
    if file.settings.label_column or len(labels) < ENOUGH_ROWS:
        return
    others = [column for column in file.table.without(file.scores).columns if column.key not in GUESS_COLUMNS]
    if rivals := [column for column in others if could_be_other_labels(column, labels)]:
        raise TstError(
            f"{labels.name} in {file.name} is the top class in every row, so the true classes may be in "
            f"{names_of(rivals)}. Choose with --label-column."
        )
    warn(f"{labels.name} is the top class in every row. If it is the model's own guess, the figures mean nothing.")


def _checked_order(file: PredictionFile, matched: MatchedLabels) -> str:
    """A sentence on the order of the columns, if it had to be assumed. One that the labels contradict is refused."""
    chosen, is_single = file.settings.score_columns, file.width == 1
    is_assumed = matched.rests_on_order and not file.is_array and (is_single or not chosen)
    if is_assumed and _both_rise_with_the_label(file.values, matched.labels):
        names = names_of(file.scores)
        raise TstError(f"In {file.name}, both of {names} rise with the label. Choose one or both with --score-columns.")
    if scores_contradict_order(file.values, matched.labels):
        is_listed = len(chosen) > 1 and matched.rests_on_order
        _report_better_order(file, is_stated=not is_assumed and (is_listed or bool(file.flagged_headers)))
    is_worth_saying = is_assumed and not is_single and not are_numbers(matched.classes)
    return " The labels number these columns in their order." if is_worth_saying else ""


def _both_rise_with_the_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether there are two columns that do, as two models' scores for class 1 would."""
    if values.shape[1] != 2:
        return False
    rows = np.c_[labels, values][(labels >= 0) & np.isfinite(values).all(1)].clip(-1e30, 1e30)
    return bool(len(rows) >= 2 * ENOUGH_ROWS and rows.std(0).all() and np.corrcoef(rows.T)[0, 1:].min() > RISING)


def _report_better_order(file: PredictionFile, is_stated: bool) -> None:
    """Refuse an order that the labels contradict, since a model is hardly so wrong. Only warn if a flag stated it."""
    message = f"The labels in {file.name} fit the predictions far better if the classes are numbered otherwise."
    if is_stated:
        return warn(message)
    remedy = "Give each column's label with --class-names, or list the columns from label 0 on with --score-columns"
    remedy = remedy if file.width > 1 else "If the column is one class's, say whose with --positive-class"
    raise TstError(f"{message} Check that both count from 0 and in the same order. {remedy}.")


# The roles of the columns.


def _with_remembered(settings: PredictionSettings, calibrated: RememberedFlags, table: Table) -> PredictionSettings:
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


def _find_labels(table: Table, settings: PredictionSettings) -> list[Column]:
    """The labels, then the other columns that say them: their names beside their numbers, or one-hot columns."""
    chosen = table.chosen(settings.label_column, "--label-column") if settings.label_column else []
    if len(chosen) < 2 and (named := label_columns(table, settings)):
        # Names that the headers have too say more than their numbers.
        in_words = [column for column in named if column.numbers is None and len(column)]
        return [column for column in in_words if named_patterns(table.header, _keys_in(column))] + named
    one_hot = chosen or [c for c in table.columns if ONE_HOT_HEADER.fullmatch(c.key) and c.is_yes_or_no]
    if len(one_hot) > 1:
        classes = [found[1] if (found := ONE_HOT_HEADER.fullmatch(column.key)) else column.name for column in one_hot]
        return [from_one_hot(one_hot, classes), *one_hot]
    if table.has_header and not all(column.key.startswith("arr_") for column in table.columns):
        return []
    # numpy.savetxt and savez name nothing, so the labels are the only column of whole numbers.
    whole = [c for c in table.columns if c.is_whole and not c.is_matrix and c.name != settings.group_column]
    return whole if len(whole) == 1 < len(table.columns) else []


def _read_labels_file(
    path: Path, settings: PredictionSettings, predictions: Table
) -> tuple[list[Column], list[Column]]:
    """The labels of a second file and its other columns, both in the order of the predictions."""
    table = read_table(path, settings, header_optional=True)
    if not (found := table.columns if len(table.columns) == 1 else _find_labels(table, settings)):
        if len(one_hot := [column for column in table.columns if column.is_yes_or_no]) < 2:
            raise TstError(f"{path} has the columns {names_of(table.columns)}. Choose one with --label-column.")
        found = [from_one_hot(one_hot, [column.name for column in one_hot]), *one_hot]
    labels, others = found[0], table.without(found).columns
    if (rows := _matching_rows(table, labels, predictions)) is None:
        return [labels], others

    def reordered(column: Column, cells: list[str]) -> Column:
        return Column(column.name, np.array(cells)[rows], lambda row: column.place(rows[row]))

    return [reordered(labels, labels_in(labels))], [reordered(c, c.texts) for c in others if len(c) == len(rows)]


def _matching_rows(table: Table, labels: Column, predictions: Table) -> list[int] | None:
    """Each prediction's row in a table of labels, by ids that both have under any name. None if they agree."""
    label_ids = [column for column in _identifiers(table) if column is not labels and len(column) == len(labels)]
    for ours, theirs in itertools.product(_identifiers(predictions), label_ids):
        if ours.texts != theirs.texts and set(ours.texts) == set(theirs.texts):
            warn(f"The rows of {table.name} are in another order, and are matched by {theirs.name}.")
            row_of = {key: row for row, key in enumerate(theirs.texts)}
            return [row_of[key] for key in ours.texts]
    for key in (*PATH_COLUMNS, *vocabulary.ID_COLUMNS):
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


def _find_guesses(table: Table, settings: PredictionSettings) -> list[Column]:
    """The columns with the model's answer. A pipeline's `label` is one, if the true classes are elsewhere."""
    label_key = column_key(settings.label_column or "label")
    named = (c for c in table.all_named((*GUESS_COLUMNS, "label")) if c.key != label_key and not c.is_matrix)
    return [column for column in named if column.numbers is None or column.is_whole]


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
    if has_word(column.name, vocabulary.LOGIT_WORDS):
        if len(values) >= ENOUGH_ROWS and are_surely_probabilities(values):
            raise TstError(
                f"{column.name} in {source} is named like logits, and looks like probabilities. "
                "Say which it is with --kind: probs or logits."
            )
        return "logits"
    is_negative = values.size and np.nanmin(values) < 0
    is_probability = has_word(column.name, vocabulary.PROBABILITY_WORDS) and (column.key == "probs" or not is_negative)
    return "probs" if is_probability else "auto"
