"""Signs in the values that a file of predictions means something else than its headers suggest."""

from collections.abc import Collection, Sequence

import numpy as np

from tst_utils.data.class_columns import Matched, are_numbers
from tst_utils.data.class_order import contradicts_order
from tst_utils.data.columns import Column, names_of
from tst_utils.data.prediction_arrays import ABOUT_ONE, SURELY_PROBABILITIES, sums_to
from tst_utils.data.prediction_table import PredictionTable, Scores
from tst_utils.data.ranked_columns import RANK_WORDS
from tst_utils.data.truth import could_be_other_labels
from tst_utils.data.vocabulary import FILLER_WORDS, GUESS_COLUMNS, words_of
from tst_utils.errors import TstError, some
from tst_utils.system.console import warn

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
