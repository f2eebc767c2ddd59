"""Predictions that give only the likeliest class and its probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tst_utils.data.class_columns import class_key
from tst_utils.data.columns import Column
from tst_utils.data.prediction_arrays import ABOUT_ONE, SURELY_PROBABILITIES
from tst_utils.data.truth import labels_in
from tst_utils.data.vocabulary import CONFIDENCE_WORDS, words_of
from tst_utils.errors import TstError, some

NO_CONFIDENCE_WORDS = frozenset({"true", "gt", "correct", "uncertainty", "entropy"})


@dataclass(frozen=True)
class Guesses:
    """Of the rows that have a label. They give accuracy and the ECE, but no NLL."""

    confidence: np.ndarray
    correct: np.ndarray
    notes: list[str]
    groups: np.ndarray | None


def is_confidence(score: Column, guess: Column | None, classes: int, source: str) -> bool:
    """Whether a single column is the probability of each row's guess, and not that of one class."""
    values = score.checked_numbers().ravel()
    share = values / 100 if values.max() > ABOUT_ONE else values
    could_be = share.max() <= ABOUT_ONE and share.min() >= (0.5 if classes <= 2 else 0)
    words = set(words_of(score.name))
    is_named_so = bool(words & {*CONFIDENCE_WORDS, "max", "top"})
    if words & NO_CONFIDENCE_WORDS:
        raise TstError(
            f"{score.name} in {source} is, by its name, neither a guess's confidence nor one class's probability. "
            "If it is one class's, say whose with --positive-class."
        )
    if guess is None:
        if could_be and (is_named_so or (classes == 2 and len(values) >= SURELY_PROBABILITIES)):
            raise TstError(
                f"{score.name} in {source} looks like the confidence of a guess. Name the guess's column predicted, "
                "or if this is one class's probability, say whose with --positive-class."
            )
        return False
    guesses = np.array(labels_in(guess))
    if classes > 2 or len(set(guesses)) > 2:
        return True
    if could_be:
        return True
    # Else it must be one class's score, and then a threshold on it gives the guess.
    is_second = np.unique(guesses, return_inverse=True)[1]
    if _has_a_threshold(values, is_second):
        return False
    return is_named_so or _has_a_threshold(np.where(is_second, share, 1 - share), is_second)


def _has_a_threshold(values: np.ndarray, is_second: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(is_second[np.lexsort((is_second, values))])) <= 2)


def confidence_of(score: Column) -> np.ndarray:
    values = score.checked_numbers().ravel().astype(np.float64)
    values = values / 100 if np.median(values) > ABOUT_ONE else values
    if len(bad := np.flatnonzero(~((values > 0) & (values <= ABOUT_ONE)))):
        raise score.error(bad[0], f"{score.texts[bad[0]]} in {score.name} is not the probability of a guess")
    return values.clip(max=1)


def guessed_keys(guess: Column, labels: Sequence[str]) -> list[str]:
    guesses = [class_key(label) for label in labels_in(guess)]
    if "" in guesses:
        raise guess.error(guesses.index(""), f"the {guess.name} column is empty")
    if not set(guesses) & {class_key(label) for label in set(labels)}:
        raise TstError(
            f"The guesses in {guess.name} ({some(sorted(set(guesses)))}) are none of the labels "
            f"({some(sorted(set(labels)))}). Write both as names, or both as numbers."
        )
    return guesses


def of_two_classes(confidence: np.ndarray, is_second: np.ndarray) -> np.ndarray:
    """Both classes' probabilities. At 0.5, the guess still wins."""
    own = confidence.clip(0.5 + 1e-6)
    return np.where(is_second[:, None], np.stack([1 - own, own], 1), np.stack([own, 1 - own], 1))
