"""The one reader of predictions in a file: labelled ones to score or calibrate, and new ones for a calibrator.

| Step                                      | Module                                             |
|-------------------------------------------|----------------------------------------------------|
| The file, as columns                      | `tables`                                           |
| Which columns are labels, scores and ids  | `prediction_table`, `score_columns`, `top_classes` |
| Which class each score is for             | `class_columns`                                    |
| Signs in the values that this is misread  | this one                                           |
| The logits, and the rows that count once  | `predictions`, `probabilities`, `repeated_rows`    |
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import PredictionSettings
from tst_utils.console import warn
from tst_utils.data.class_columns import (
    MatchedLabels,
    are_numbers,
    class_in_header,
    class_key,
    class_keys,
    column_order,
    guesses_contradict_order,
    match_labels,
    numbered_classes,
    positions_in,
    scores_contradict_order,
)
from tst_utils.data.columns import Column, names_of
from tst_utils.data.groups import merged
from tst_utils.data.labels import IGNORED, could_be_other_labels, labels_in, missing_labels, refuse_unlabelled
from tst_utils.data.prediction_table import PredictionTable, ScoreColumns
from tst_utils.data.predictions import GivenPredictions, LabelledGuesses, PredictionForm, labelled_guesses
from tst_utils.data.probabilities import ABOUT_ONE, ENOUGH_ROWS, sums_to
from tst_utils.data.top_classes import confidence_in, is_confidence, probabilities_of_two
from tst_utils.data.vocabulary import CONFIDENCE_WORDS, FILLER_WORDS, GUESS_COLUMNS, RANK_WORDS, has_word, words_of
from tst_utils.errors import TstError, some

LEAST_COUNT = 50  # Logits are hardly so large.
RISING = 0.3  # A correlation with the label.


def read_predictions(path: Path, settings: PredictionSettings) -> GivenPredictions | LabelledGuesses:
    """A file's predictions, with its labels matched to their classes. `labelled_logits` takes them on to logits."""
    file = PredictionTable.read(path, settings)
    if (label_column := file.labels.column) is None:
        raise TstError(
            f"{path} has no column or array named label, only: {some(file.table.header, 12) or 'nothing'}. "
            "Name the true classes with --label-column, or give a file of them with --labels."
        )
    labels, missing = _written_labels(file, label_column)
    scores = file.scores(set(labels) - missing)
    _check_lengths(scores, label_column)
    labels = _with_missing_blank(file, label_column, labels, missing, scores.values.shape[1])
    groupings = file.groupings(scores, np.array(labels))
    groups = merged(*groupings.values()) if groupings else None
    if _holds_guesses(file, scores, labels):
        return _read_guesses(file, scores.columns[0], label_column, labels, groups)

    _check_kind(file.name, scores)
    matched = _match_labels(file, scores, label_column, labels)
    description = file.description(scores, groupings)
    if np.array_equal(_top_classes(scores.values), matched.labels):
        _check_labels_are_no_guesses(file, label_column, scores.columns)
    order_counts = scores.is_array or label_column.numbers is not None or bool(settings.class_names)
    _check_not_ranked(file.name, scores, by_values=order_counts)
    description += _checked_order(file, scores, matched)
    return GivenPredictions(
        scores.values,
        matched.labels,
        scores.kind,
        matched.classes,
        label_column.place,
        description=description,
        groups=groups,
        reading=file.remembered_flags(scores),
    )


def _written_labels(file: PredictionTable, column: Column) -> tuple[list[str], set[str]]:
    """Each row's label as text, and those labels that say that a row has none, such as NA."""
    if not len(column):
        raise TstError(f"{file.name} has no predictions. It needs plain numeric arrays, none of them pickled.")
    labels = labels_in(column)
    missing = missing_labels(labels, class_keys(file.table.header) - {""})
    if any(header.endswith(("_-1", "(-1)")) for header in file.table.header):
        missing.discard("-1")
    if set(labels) <= missing:
        raise TstError(f"{file.name} has no row with a label in {column.name}.")
    return labels, missing


def _with_missing_blank(
    file: PredictionTable, column: Column, labels: list[str], missing: set[str], score_count: int
) -> list[str]:
    """The labels, with an empty one for each row that has none. Only -100 and a sure -1 need no --skip-unlabelled."""
    has_first_and_last = {"0", str(max(1, score_count - 1))} <= set(labels)  # Then -1 cannot be the first class.
    if not file.settings.skip_unlabelled:
        refuse_unlabelled(column, labels, missing - ({str(IGNORED), "-1"} if has_first_and_last else {str(IGNORED)}))
    return ["" if label in missing else label for label in labels]


def _match_labels(file: PredictionTable, scores: ScoreColumns, column: Column, labels: list[str]) -> MatchedLabels:
    numbers, seen = numbered_classes(scores.values.shape[1]), set(labels) - {""}
    positive, listed = file.settings.positive_class, file.class_list
    if positive is not None and class_in_header(f"p_{positive}", {*class_keys(seen), "0", "1"}) is None:
        raise TstError(f"--positive-class is '{positive}', and the labels are {some(sorted(seen), 6)}.")
    # A list of names stands beside labels that are positions in it, as `tst features` writes them.
    lists_names = listed is not None and (listed.numbers is None or set(listed.texts) == set(numbers))
    if lists_names and scores.is_array and scores.headers and column.numbers is not None and seen <= set(numbers):
        positions = match_labels(numbers, labels, file.name, column.place).labels
        return MatchedLabels(positions, tuple(scores.headers), rests_on_order=False)
    if scores.headers is None and not are_numbers(seen) and not {label.lower() for label in seen} <= {"true", "false"}:
        raise TstError(
            f"The labels in {file.name} are names ({some(sorted(seen))}), and nothing says which column of "
            f"{scores.columns[0].name} is which. Give their order with --class-names, or in an array named classes."
        )
    return match_labels(scores.headers or numbers, labels, file.name, column.place)


def _holds_guesses(file: PredictionTable, scores: ScoreColumns, labels: list[str]) -> bool:
    """Whether the scores are only the confidence of each row's guess."""
    if file.has_too_few_ranks:
        return True
    if scores.values.shape[1] > 1 or file.settings.positive_class is not None:
        return False
    score, keys = scores.columns[0], class_keys(set(labels) - {""})
    return class_in_header(score.name, keys) is None and is_confidence(score, file.guess, len(keys), file.name)


def _read_guesses(
    file: PredictionTable, score: Column, label_column: Column, written: list[str], groups: np.ndarray | None
) -> GivenPredictions | LabelledGuesses:
    """The guesses and their confidence. For two classes, those are whole predictions."""
    guess = file.guess_spelt_as(set(written) - {""})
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
        _check_labels_are_no_guesses(file, label_column, [score])
    if guesses_contradict_order(guesses[labels != ""], labels[labels != ""]):
        _report_better_order(file.name, is_stated=bool(file.settings.class_names))
    description = (
        f"{file.name}: the true classes are in {label_column.name}, the guesses in {guess.name}, "
        f"and their confidence in {score.name}."
    )
    spelling = dict(zip(guesses, guessed, strict=True)) | dict(zip(labels, written, strict=True))
    keys = sorted(spelling.keys() - {""})
    if len(keys) != 2 or confidence.min() < 0.5:
        return labelled_guesses(confidence, guesses, labels, groups, description)
    positions = np.where(labels == "", IGNORED, labels == keys[1]).astype(np.float64)
    values, classes = probabilities_of_two(confidence, guesses == keys[1]), tuple(spelling[key] for key in keys)
    return GivenPredictions(values, positions, "probs", classes, score.place, description=description, groups=groups)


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
    file = PredictionTable.read(path, settings, form.reading, with_labels)
    scores = file.scores(classes, misnamed=form.reading.kind_of)
    if form.reading.score_columns and not file.settings.score_columns:
        _check_plainly_named(file, scores, classes, form.reading.score_columns)
    _check_not_ranked(file.name, scores, by_values=False)

    headers, names = _new_headers_and_names(file, scores, classes, form)
    if is_renamed := names != headers:
        scores = replace(scores, headers=list(names) if names else None)
    elif scores.values.shape[1] == 1 and _holds_new_guesses(file, scores.columns[0], classes):
        scores, names = _scores_of_new_guesses(file, scores.columns[0], classes, form), tuple(classes)
    images = file.images.texts if file.images and len(file.images) == len(scores.values) else None
    if file.table.blank_lines and images is None:  # With one column, that is how a missing value is saved.
        warn(f"{path} has no prediction in line {some(file.table.blank_lines)}, so there are fewer answers than lines.")
    labels = None if file.labels.column is None else _new_labels(file, scores, file.labels.column, classes)
    groupings = file.groupings(scores, _top_classes(scores.values) if labels is None else labels) if with_groups else {}
    groups = merged(*groupings.values()) if groupings else None

    description = file.description(scores, groupings)
    if is_renamed:
        description += f" As at calibration, they stand for {some(names or classes[1:], 6)}."
    elif names is None and len(scores.columns) > 1:
        description += " No header names them, so they count as the calibrator's classes in their order."
    place = scores.columns[0].place
    return GivenPredictions(scores.values, labels, scores.kind, names, place, images, description, groups)


def _new_headers_and_names(
    file: PredictionTable, scores: ScoreColumns, classes: Sequence[str], form: PredictionForm
) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """The scores' headers, and the names to read them by. Those differ if a flag overruled them at calibration."""
    if not scores.headers or not (file.table.has_header or file.settings.class_names):
        return None, None
    headers = tuple(scores.headers)
    if len(set(headers)) < len(headers):
        raise TstError(f"The first row of {file.name} must name each column once, and is {some(file.table.header, 6)}.")
    has_own_list = scores.is_array and headers != tuple(form.reading.headers)
    is_stated = has_own_list or file.settings.class_names or file.settings.positive_class is not None
    return headers, headers if is_stated else form.class_names(headers, classes)


def _holds_new_guesses(file: PredictionTable, score: Column, classes: Sequence[str]) -> bool:
    """Whether a single column is the confidence of each row's guess."""
    keys, positive = class_keys(classes), file.settings.positive_class
    if file.ranks:
        return True
    if positive is not None and class_key(positive) not in keys:
        raise TstError(f"--positive-class is '{positive}', and the calibrator's classes are {some(classes)}.")
    if positive is not None or file.guess is None or class_in_header(score.name, keys):
        return False
    is_telling = len(set(labels_in(file.guess))) > 1 or has_word(score.name, CONFIDENCE_WORDS)
    return is_telling and is_confidence(score, file.guess, len(classes), file.name)


def _scores_of_new_guesses(
    file: PredictionTable, score: Column, classes: Sequence[str], form: PredictionForm
) -> ScoreColumns:
    if form.columns != 2 or (confidence := confidence_in(score)).min() < 0.5:
        raise TstError(
            f"{file.name} has only each row's top classes, or the confidence of a guess. The calibrator takes "
            f"each class's probability. If {score.name} is one class's, say whose with --positive-class."
        )
    guess = file.guess_spelt_as(classes)
    guessed_second = positions_in(classes, labels_in(guess), None, guess.place) == 1
    return ScoreColumns([score, guess], probabilities_of_two(confidence, guessed_second), list(classes), "probs")


def _new_labels(file: PredictionTable, scores: ScoreColumns, column: Column, classes: Sequence[str]) -> np.ndarray:
    """Each row's position in `classes`. One without a label is IGNORED, since it still counts for drift."""
    _check_lengths(scores, column)
    labels = labels_in(column)
    missing = missing_labels(labels, class_keys(classes))
    labels = ["" if label in missing else label for label in labels]
    if scores.is_array and scores.headers and column.numbers is not None and any(labels):
        in_own_list = _match_labels(file, scores, column, labels).labels.astype(int)
        class_of_column = np.argsort(column_order(scores.headers, classes))
        return np.where(in_own_list < 0, IGNORED, class_of_column[in_own_list.clip(0)])
    headers = scores.headers if file.table.has_header and not scores.is_array else None
    return positions_in(classes, labels, headers, column.place)


def _check_plainly_named(
    file: PredictionTable, scores: ScoreColumns, classes: Sequence[str], calibrated: Sequence[str]
) -> None:
    """Refuse scores in place of the `calibrated` columns, if their names suggest that they are another model's."""
    words = {word for column in scores.columns for word in words_of(column.name) if not word.isdecimal()}
    plain = FILLER_WORDS.union(*map(words_of, classes))
    if not words <= plain and file.table.has_header and len(file.table.columns) > 1:
        raise TstError(
            f"The calibrator was fitted on {some(calibrated)}, which {file.name} lacks. "
            f"If {names_of(scores.columns)} holds the same model's predictions, say so with --score-columns."
        )


# Signs in the values that a file means something else than its headers suggest.


def _check_lengths(scores: ScoreColumns, labels: Column) -> None:
    if len(scores.values) != len(labels):
        raise TstError(
            f"Expected predictions of (images, classes) and labels of (images,), not {scores.values.shape} and "
            f"({len(labels)},), in {names_of(scores.columns)} and {labels.name}."
        )


def _check_kind(source: str, scores: ScoreColumns) -> None:
    """Refuse percentages, counts and a log-probability, which would all pass for logits."""
    values, first = scores.values, scores.columns[0]
    if scores.kind == "logits" or len(values) < ENOUGH_ROWS or not np.isfinite(values).all():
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
    elif values.max() <= 0 and has_word(first.name, {"log", "logprob", "logprobs", "logp"}):
        raise TstError(f"{first.name} in {source} is a log-probability. Give its exponential, or pass --kind logits.")


def _check_not_ranked(source: str, scores: ScoreColumns, by_values: bool) -> None:
    """Refuse ranked scores without their classes. Values alone are no sign where all rows may be of the first class."""
    values = scores.values
    is_named_so = has_word(scores.columns[0].name, RANK_WORDS) and values.shape[1] > 1
    could_show = by_values and values.shape[1] > 2 and len(values) >= ENOUGH_ROWS
    if (is_named_so or could_show) and np.all(values[:, :-1] >= values[:, 1:]) and np.any(values != values[0]):
        raise TstError(
            f"In {source}, {names_of(scores.columns)} falls along every row, as a list of the top classes does. "
            "Save each rank's class beside it, as index_0, index_1 and so on, or give each class's own column."
        )


def _top_classes(values: np.ndarray) -> np.ndarray:
    return values.argmax(1) if values.shape[1] > 1 else values[:, 0] > (0 if values.min() < 0 else 0.5)


def _check_labels_are_no_guesses(file: PredictionTable, labels: Column, scores: Collection[Column]) -> None:
    """Warn of labels that are the top class in every row, or refuse them if another column could be the true ones."""
    if file.settings.label_column or len(labels) < ENOUGH_ROWS:
        return
    others = [column for column in file.table.columns if column not in scores and column.key not in GUESS_COLUMNS]
    if rivals := [column for column in others if could_be_other_labels(column, labels)]:
        raise TstError(
            f"{labels.name} in {file.name} is the top class in every row, so the true classes may be in "
            f"{names_of(rivals)}. Choose with --label-column."
        )
    warn(f"{labels.name} is the top class in every row. If it is the model's own guess, the figures mean nothing.")


def _checked_order(file: PredictionTable, scores: ScoreColumns, matched: MatchedLabels) -> str:
    """A sentence on the order of the columns, if it had to be assumed. One that the labels contradict is refused."""
    settings, is_single, names = file.settings, len(scores.columns) == 1, names_of(scores.columns)
    is_contradicted = scores_contradict_order(scores.values, matched.labels)
    if scores.is_array or not matched.rests_on_order or (settings.score_columns and not is_single):
        if is_contradicted:
            is_listed = len(settings.score_columns) > 1 and matched.rests_on_order
            is_stated = is_listed or bool(settings.class_names) or settings.positive_class is not None
            _report_better_order(file.name, is_stated)
        return ""
    if _both_rise_with_the_label(scores.values, matched.labels):
        raise TstError(f"In {file.name}, both of {names} rise with the label. Choose one or both with --score-columns.")
    if is_contradicted and is_single:
        raise TstError(
            f"In {file.name}, {names} falls where the label is {matched.classes[1]}, so it may be "
            f"for {matched.classes[0]}. Say which class it is for with --positive-class."
        )
    if is_contradicted:
        raise TstError(
            f"The labels in {file.name} are numbers, and fit the columns {names} far better in "
            "another order. List them with --score-columns, from the column of label 0 on, or give --class-names."
        )
    return "" if is_single or are_numbers(matched.classes) else " The labels number these columns in their order."


def _both_rise_with_the_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether there are two columns that do, as two models' scores for class 1 would."""
    if values.shape[1] != 2:
        return False
    rows = np.c_[labels, values][(labels >= 0) & np.isfinite(values).all(1)].clip(-1e30, 1e30)
    return bool(len(rows) >= 2 * ENOUGH_ROWS and rows.std(0).all() and np.corrcoef(rows.T)[0, 1:].min() > RISING)


def _report_better_order(source: str, is_stated: bool) -> None:
    """Refuse an order that the labels contradict, since a model is hardly so wrong. Only warn if a flag stated it."""
    message = f"The labels in {source} fit the predictions far better if the classes are numbered otherwise."
    if not is_stated:
        raise TstError(
            f"{message} Check that both count from 0 and in the same order. "
            "Give each column's label with --class-names, or a single column's with --positive-class."
        )
    warn(message)
