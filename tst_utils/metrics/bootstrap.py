"""How much of a figure is the test set's own noise.

Every model is resampled with the same draws of test images, so differences between models are paired. A head's
figure is the mean over its seeds within each resample.
"""

from dataclasses import dataclass

import numpy as np

from tst_utils.metrics.predictions import Outcomes, bin_of, sum_by_bin
from tst_utils.storage import derive_seed

LOW, HIGH = 0.025, 0.975
BLOCK_VALUES = 4_000_000


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Resampled:
    """Row 0 is the test set itself, and each further row a resample."""

    figures: dict[str, np.ndarray]
    gaps: np.ndarray
    """(rows, seeds, bins): each bin's signed share of the ECE."""

    def intervals(self) -> dict[str, Interval]:
        return {name: _percentile(values) for name, values in self.figures.items()} | {"ece": _ece_interval(self.gaps)}

    def minus(self, other: "Resampled") -> dict[str, Interval]:
        return {name: _percentile(values - other.figures[name]) for name, values in self.figures.items()}


def resample(outcomes: Outcomes, bins: int, resamples: int) -> Resampled:
    """`outcomes` are (seeds, images)."""
    from scipy import sparse

    seeds, images = outcomes.confidence.shape
    slots = bin_of(outcomes.confidence, bins) + bins * np.arange(seeds)[:, None]
    gap = 100 * (outcomes.confidence - outcomes.correct)
    by_bin = sparse.csr_array((gap.ravel(), (slots.ravel(), np.tile(np.arange(images), seeds))), (seeds * bins, images))
    plain = np.stack([100 * outcomes.correct.mean(0), outcomes.nll.mean(0), outcomes.brier.mean(0)])
    contributions = sparse.vstack([sparse.csr_array(plain), by_bin]).tocsr()

    generator = np.random.default_rng(derive_seed("bootstrap"))
    rows = [contributions @ np.ones((images, 1))]
    block = max(1, BLOCK_VALUES // images)
    for start in range(0, resamples, block):
        draws = generator.integers(0, images, (min(block, resamples - start), images))
        rows.append(contributions @ sum_by_bin(draws, None, images).T)
    means = np.concatenate(rows, axis=1).T / images
    gaps = means[:, 3:].reshape(-1, seeds, bins)
    return Resampled({"accuracy": means[:, 0], "ece": _ece(gaps), "nll": means[:, 1], "brier": means[:, 2]}, gaps)


def _ece(gaps: np.ndarray) -> np.ndarray:
    return np.abs(gaps).sum(-1).mean(-1)


def _percentile(values: np.ndarray) -> Interval:
    return Interval(float(values[0]), *np.quantile(values[1:], [LOW, HIGH]).tolist())


def _ece_interval(gaps: np.ndarray) -> Interval:
    """The true ECEs under which the measured one would be no surprise.

    Noise can only add to an ECE, so percentiles of resampled ECEs lie too high and never reach 0. Instead, suppose
    a true ECE, spread it over the bins as the measured gaps are, and add the resamples' noise. The interval holds
    each supposed value for which the measurement lies within the central 95% of the results.
    """
    from scipy.optimize import brentq

    measured, noise = float(_ece(gaps[0])), gaps[1:] - gaps[0]
    if measured == 0:
        return Interval(0.0, 0.0, float(np.quantile(_ece(noise), HIGH)))

    def bound(quantile: float, target: float) -> float:
        def excess(supposed: float) -> float:
            return float(np.quantile(_ece(gaps[0] * (supposed / measured) + noise), quantile)) - target

        return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, target + _ece(noise).max() + 1e-6, xtol=1e-4))

    # A measurement below what noise alone usually gives is luck, and must not shrink the interval to nothing.
    usual = float(np.median(_ece(noise)))
    return Interval(measured, bound(HIGH, measured), bound(LOW, max(measured, usual)))


def noise_floor(confidence: np.ndarray, bins: int, trials: int = 200) -> Interval:
    """The ECE that a perfectly calibrated model with these confidences, of (seeds, images), would show."""
    generator = np.random.default_rng(derive_seed("noise floor"))
    index = bin_of(confidence, bins)
    eces = []
    for trial in range(trials):
        own = trial % len(confidence)
        correct = generator.random(confidence.shape[1]) < confidence[own]
        eces.append(100 * np.abs(np.bincount(index[own], confidence[own] - correct)).sum() / confidence.shape[1])
    return Interval(float(np.mean(eces)), *np.quantile(eces, [LOW, HIGH]).tolist())
