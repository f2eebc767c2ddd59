"""A model's promise in plain sentences."""

import math
from collections.abc import Sequence

import numpy as np

from tst_utils.decisions.held_out import HeldOut
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, Thresholds
from tst_utils.errors import some

CONDITION = "on new images that are drawn like the calibration images"


def percent(rate: float) -> str:
    return f"{100 * rate:.10g}%"


def threshold_text(probability: float) -> str:
    """With the digits that keep it apart from 0% and 100%."""
    if probability >= NEVER:
        return "never"
    distance = min(probability, 1 - probability)
    digits = 1 if distance <= 0 else max(1, -math.floor(math.log10(100 * distance)) + 1)
    return f"{probability:.{min(digits, 6)}%}"


def promise_sentences(thresholds: Thresholds, held_out: HeldOut | None, classes: Sequence[str]) -> list[str]:
    promise, sentences = thresholds.promise, []
    never = [
        classes[label] for label in np.flatnonzero(thresholds.cutoffs(len(classes)).abstain_below >= NEVER).tolist()
    ]
    condition = f"{CONDITION}, with the new class shares" if np.any(thresholds.class_bias) else CONDITION
    if promise.error_rate and thresholds.answers_nothing:
        sentences.append(
            f"The model answers nothing, since an error rate of {percent(promise.error_rate)} is not proved."
        )
    elif promise.error_rate:
        answers = "the answers of each class" if promise.per_class else "the answers"
        claim = f"{condition}, at most {percent(promise.error_rate)} of {answers} are wrong"
        if thresholds.guaranteed:
            sentences.append(f"Promised with {percent(promise.confidence)} confidence: {claim}.")
        else:  # As an earlier release stored it.
            sentences.append(f"Estimated, not promised: {claim}.")
        if never:
            names = some([f"'{name}'" for name in never], 10)
            sentences.append(f"Images that it takes for {names} always go to review.")
    if promise.coverage and np.max(thresholds.shortlist_from) == ALL_CLASSES:
        sentences.append(
            f"Every shortlist holds all classes, since a coverage of {percent(promise.coverage)} is not proved."
        )
    elif promise.coverage:
        images = "each class's images" if promise.per_class else "them"
        status = "Promised on average" if held_out and held_out.role == "set-aside" else "Estimated, not promised"
        sentences.append(
            f"{status}: {condition}, the shortlist holds the true class for at least {percent(promise.coverage)} of "
            f"{images}."
        )
    return sentences


def unseen_sentences(held_out: HeldOut, classes: Sequence[str]) -> list[str]:
    if not (names := [f"'{classes[label]}'" for label in np.setdiff1d(range(len(classes)), held_out.labels).tolist()]):
        return []
    which = "that class" if len(names) == 1 else "those classes"
    return [f"No held-out image is of the class {some(names, 10)}, so no promise covers {which}."]
