"""A model's promise in plain sentences."""

from tst_utils.decisions.held_out import HeldOut
from tst_utils.decisions.thresholds import Thresholds

CONDITION = "on new images that are drawn like the calibration images"


def percent(rate: float) -> str:
    return f"{100 * rate:.10g}%"


def promise_sentences(thresholds: Thresholds, held_out: HeldOut | None) -> list[str]:
    promise, sentences = thresholds.promise, []
    if promise.error_rate:
        answers = "the answers of each class" if promise.per_class else "the answers"
        claim = f"{CONDITION}, at most {percent(promise.error_rate)} of {answers} are wrong"
        if thresholds.guaranteed:
            sentences.append(f"Promised with {percent(promise.confidence)} confidence: {claim}.")
        else:
            sentences.append(f"Estimated, not promised: {claim}.")
    if promise.coverage:
        images = "each class's images" if promise.per_class else "them"
        status = "Promised on average" if held_out and held_out.role == "set-aside" else "Estimated, not promised"
        sentences.append(
            f"{status}: {CONDITION}, the shortlist holds the true class for at least {percent(promise.coverage)} of "
            f"{images}."
        )
    return sentences
