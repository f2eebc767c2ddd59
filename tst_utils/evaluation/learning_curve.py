"""What more labelled images would buy: a better linear probe, and a proof that can answer more."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tst_utils.calibrators.base import Classifier
from tst_utils.config.commands import Promise
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import one_of_each, random_order, rows_with
from tst_utils.decisions.guarantee import RiskCoverageCurve, risk_of
from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.storage.files import derive_seed

FEWER, MORE = (4, 2), (2, 4)  # The factors of the curve's other points.
DECAY = 0.7  # The error above its limit falls as the images to the minus this.
FEWEST_GROUPS = 5
MANY_IMAGES = 1000  # From here on, one fit of each size is steady enough.
SIMULATED_IMAGES, DRAWS = 100_000, (3, 100)


class Guesses(NamedTuple):
    """A classifier's top class for each test image."""

    predicted: np.ndarray
    confidence: np.ndarray
    correct: np.ndarray

    @classmethod
    def of(cls, classifier: Classifier, images: FeatureSet) -> "Guesses":
        outputs = (ModelOutputs(classifier(chunk.values)) for chunk in images.chunks())
        predicted, confidence = map(np.concatenate, zip(*((o.predicted, o.confidence) for o in outputs), strict=True))
        return cls(predicted, confidence, predicted == images.labels)


class Point(NamedTuple):
    factor: float
    """Times as many calibration images as there are."""
    accuracy: float
    answered: float | None
    """On average over such samples. None without an error rate."""


def fits_on_fewer(
    fit: Callable[[FeatureSet], Classifier], data: FeatureSet, test: FeatureSet
) -> dict[int, list[Guesses]]:
    """By a number of parts, the guesses of a fit on each such part of the `data`. Empty if the parts are too small."""
    single = one_of_each(data.grouping)
    if len(single) < FEWEST_GROUPS * max(FEWER):
        return {}
    order = single[random_order(len(single), "learning curve")]
    wanted = {parts: np.array_split(order, parts)[: 1 if len(data) >= MANY_IMAGES else parts] for parts in FEWER}
    return {
        parts: [Guesses.of(fit(data.subset(rows_with(data.grouping, rows))), test) for rows in samples]
        for parts, samples in wanted.items()
    }


def learning_curve(
    served: Guesses,
    fewer: dict[int, list[Guesses]],
    may_answer: np.ndarray,
    promise: Promise,
    proving: int,
    classes: int,
) -> list[Point]:
    """The curve from a quarter to four times the images, of which so many are now `proving` the promise.

    The accuracy is extrapolated from the fits on `fewer`, and without those it stays as it is.
    """

    def point(factor: float, fits: list[Guesses], mended: float = 0) -> Point:
        guesses = Guesses(*map(np.concatenate, zip(*fits, strict=True)))
        chance = 1 - (1 - mended) * ~guesses.correct
        pooled = guesses._replace(correct=chance), np.tile(may_answer, len(fits))
        answered = _mean_answered(*pooled, promise, round(factor * proving), classes) if promise.error_rate else None
        return Point(factor, float(chance.mean()), answered)

    points = [*(point(1 / parts, fewer.get(parts, [served])) for parts in FEWER), point(1, [served])]
    factors, accuracies, _ = zip(*points, strict=True)
    within_reach = -np.polyfit(np.power(factors, -DECAY), accuracies, 1)[0]
    mendable = np.clip(within_reach / max(1 - accuracies[-1], 1e-9), 0, 1)  # The share of today's errors.
    return points + [point(factor, [served], mendable * (1 - factor**-DECAY)) for factor in MORE]


def _mean_answered(guesses: Guesses, may_answer: np.ndarray, promise: Promise, images: int, classes: int) -> float:
    """The share that a proof on so many images answers, by simulation. `correct` is each guess's chance of that."""
    assert promise.error_rate is not None
    generator, risk = np.random.default_rng(derive_seed("learning curve")), risk_of(promise, classes)
    draws, answered = int(np.clip(SIMULATED_IMAGES // max(images, 1), *DRAWS)), 0
    for _ in range(draws):
        rows = generator.integers(len(may_answer), size=images)
        rows = rows[may_answer[rows]]
        parts = guesses.predicted[rows] * promise.per_class
        for own in (rows[parts == part] for part in np.unique(parts)):
            correct = generator.random(len(own)) < guesses.correct[own]
            curve = RiskCoverageCurve.of(guesses.confidence[own], correct)
            answered += curve.answered_at(curve.proved(promise.error_rate, risk))
    return answered / max(draws * images, 1)
