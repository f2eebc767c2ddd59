"""Signs in the values that a file of predictions means something else than its headers suggest."""

from collections.abc import Collection

import numpy as np

from tst_utils.data.class_columns import Matched, are_numbers
from tst_utils.data.class_order import contradicts_order
from tst_utils.data.columns import Column, names_of
from tst_utils.data.prediction_arrays import SURELY_PROBABILITIES, sums_to
from tst_utils.data.prediction_table import PredictionTable, Scores
from tst_utils.data.truth import could_be_other_labels
from tst_utils.data.vocabulary import GUESS_COLUMNS, words_of
from tst_utils.errors import TstError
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
    elif values.min() >= 0 and values.max() > 1:
        raise first.error(
            int(values.argmax()),
            f"{first.name} is no probability, and is never negative, as a logit would be. "
            "Divide percentages by 100, or pass --kind logits",
        )
    elif values.max() <= 0 and {"log", "logprob", "logprobs", "logp"} & set(words_of(first.name)):
        raise TstError(f"{first.name} in {source} is a log-probability. Give its exponential, or pass --kind logits.")


def check_not_ranked(source: str, scores: Scores) -> None:
    values = scores.values
    if values.shape[1] > 2 and len(values) >= SURELY_PROBABILITIES and np.all(values[:, :-1] >= values[:, 1:]):
        raise TstError(
            f"In {source}, {names_of(scores.columns)} falls along every row, as a list of the top classes does. "
            "Give each class's own column, or a guess with its confidence. "
            "If these are the classes, name them with --score-columns."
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


def tell_of_order(source: str, is_shifted: bool) -> None:
    """A file that is plain about its order may hold a model that is just so wrong, unless a class lacks labels too."""
    message = (
        f"The labels in {source} fit the predictions far better if the classes are numbered otherwise. "
        "Check that both count from 0 and in the same order, or give each column's label with --class-names."
    )
    if is_shifted:
        raise TstError(message)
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
