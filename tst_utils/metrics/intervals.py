"""How much of a figure, or of a difference between two, is the test set's own noise.

Every model is resampled with the same draws of test images, so differences between models are paired. A head's
figure is the mean over its seeds within each resample. Where images come in groups, whole groups are drawn.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import betaincinv, betaln, ndtri, stdtrit

from tst_utils.metrics.outcomes import Outcomes, bin_of, sum_by_bin
from tst_utils.metrics.scores import Tally, ece_of_gaps, expected_error
from tst_utils.storage.files import derive_seed

LOW, HIGH = 0.025, 0.975
BLOCK_VALUES = 4_000_000  # The draws that are in memory at a time.
TALLY_RESAMPLES = 1000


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
    """A model's figures under the bootstrap. Row 0 is the test set itself, and each further row a resample."""

    figures: dict[str, np.ndarray]
    gaps: np.ndarray
    """Each bin's signed share of the ECE, of (rows, seeds, bins)."""

    @cached_property
    def noise(self) -> np.ndarray:
        return self.gaps[1:] - self.gaps[0]

    def simulated_eces(self, true_ece: float) -> np.ndarray:
        """What would be measured if the truth were `true_ece`, spread over the bins as the measured gaps are."""
        pattern = self.gaps[0] if self.gaps[0].any() else np.ones_like(self.gaps[0])
        return _ece(pattern * (true_ece / _ece(pattern)) + self.noise)

    def bias_at(self, true_ece: float) -> float:
        return float(self.simulated_eces(true_ece).mean()) - true_ece

    def true_ece_at(self, quantile: float) -> float:
        """The true ECE under which the measured one would be this quantile, or 0 if noise alone reaches it."""
        measured = self.figures["ece"][0]

        def excess(true_ece: float) -> float:
            return float(np.quantile(self.simulated_eces(true_ece), quantile)) - measured

        return 0.0 if excess(0) >= 0 else brentq(excess, 0, measured + _ece(self.noise).max() + 1e-6, xtol=1e-4)

    @cached_property
    def ece_interval(self) -> Interval:
        """The measured ECE, with an interval for the true one.

        Noise adds to an ECE, so percentiles of resampled ECEs lie too high and never reach 0. The low end is instead
        the least true ECE that could have given the measurement. The high end takes the gaps' signs as known, which is
        exact for a large ECE and errs upward for a small one.
        """
        measured = float(self.figures["ece"][0])
        signed_noise = (np.sign(self.gaps[0]) * self.noise).sum(-1).mean(-1)
        return Interval(measured, self.true_ece_at(HIGH), min(100.0, measured - float(np.quantile(signed_noise, LOW))))

    def intervals(self) -> dict[str, Interval]:
        return {name: _percentile(values) for name, values in self.figures.items()} | {"ece": self.ece_interval}

    def minus(self, other: "Resampled") -> dict[str, Interval]:
        """The paired differences from another model on the same images."""
        percentiles = {name: _percentile(values - other.figures[name]) for name, values in self.figures.items()}
        return percentiles | {"ece": _ece_difference(self, other)}


def resample(outcomes: Outcomes, bins: int, resamples: int, groups: np.ndarray | None = None) -> Resampled:
    """The bootstrap of outcomes of (seeds, images). Its figures are sums over images, so one product gives a block."""
    seeds, images = outcomes.confidence.shape
    slots = bin_of(outcomes.confidence, bins) + bins * np.arange(seeds)[:, None]
    gap = 100 * (outcomes.confidence - outcomes.correct)
    by_bin = sparse.csr_array((gap.ravel(), (slots.ravel(), np.tile(np.arange(images), seeds))), (seeds * bins, images))
    plain = np.stack([100 * outcomes.correct.mean(0), outcomes.nll.mean(0), outcomes.brier.mean(0)])
    contributions = sparse.vstack([sparse.csr_array(plain), by_bin, sparse.csr_array(np.ones((1, images)))]).tocsr()
    group = _numbered(groups, images)
    count = drawn_from = int(group.max()) + 1
    if count == 1:  # A single group shows no spread, so it is as unsure as one of its images.
        drawn_from = images
    elif count < images:
        contributions = contributions @ sparse.csr_array((np.ones(images), (np.arange(images), group)))

    generator = np.random.default_rng(derive_seed("bootstrap"))
    rows = [contributions @ np.ones((drawn_from, 1))]
    block = max(1, BLOCK_VALUES // drawn_from)
    for start in range(0, resamples, block):
        draws = generator.integers(0, drawn_from, (min(block, resamples - start), count))
        rows.append(contributions @ sum_by_bin(draws, None, drawn_from).T)
    sums = np.concatenate(rows, axis=1).T
    means = sums[:, :-1] / sums[:, -1:]
    if 1 < count < images:  # A few groups understate their own spread, and Student's t makes up for that.
        means += (means - means[0]) * (stdtrit(count - 1, HIGH) / ndtri(HIGH) * np.sqrt(count / (count - 1)) - 1)
        means[:, :3] = means[:, :3].clip(0, [100, np.inf, 2])
    gaps = means[:, 3:].reshape(-1, seeds, bins)
    return Resampled({"accuracy": means[:, 0], "ece": _ece(gaps), "nll": means[:, 1], "brier": means[:, 2]}, gaps)


def _numbered(groups: np.ndarray | None, images: int) -> np.ndarray:
    """Each image's group, numbered from 0. Groups of one image each give the same draws as no groups."""
    group = np.arange(images) if groups is None else np.unique(groups, return_inverse=True)[1]
    return np.arange(images) if group.max() + 1 == images else group


def _ece(gaps: np.ndarray) -> np.ndarray:
    """The ECE of gaps of (..., seeds, bins), as the mean over seeds."""
    return ece_of_gaps(gaps).mean(-1)


def _percentile(values: np.ndarray) -> Interval:
    return Interval(float(values[0]), *np.quantile(values[1:], [LOW, HIGH]).tolist())


def _ece_difference(one: Resampled, other: Resampled) -> Interval:
    """The measured difference, with the spread that it has at the two likeliest true ECEs.

    The noise floor lifts the lower ECE more than the higher, so a true difference is often larger than it measures.
    Each end is therefore moved out by the most that this can hide, unless it alone keeps 0 out of the interval.
    """
    first, second = one.ece_interval, other.ece_interval
    measured = first.value - second.value
    spread = one.simulated_eces(one.true_ece_at(0.5)) - other.simulated_eces(other.true_ece_at(0.5))
    low, high = (measured + spread.mean() - np.quantile(spread, [HIGH, LOW])).tolist()
    below = max(0, one.bias_at(first.low) - other.bias_at(second.high))
    above = max(0, other.bias_at(second.low) - one.bias_at(first.high))
    return Interval(measured, low if low > 0 else low - below, high if high < 0 else high + above)


def noise_floor(confidence: np.ndarray, bins: int, groups: np.ndarray | None = None, trials: int = 200) -> Interval:
    """The ECE that a perfectly calibrated model with these confidences, of (seeds, images), would show.

    The images of a group share their luck.
    """
    group = _numbered(groups, confidence.shape[1])
    generator = np.random.default_rng(derive_seed("noise floor"))
    index = bin_of(confidence, bins)
    eces = []
    for trial in range(trials):
        seed = trial % len(confidence)
        correct = generator.random(group.max() + 1)[group] < confidence[seed]
        eces.append(100 * ece_of_gaps(np.bincount(index[seed], confidence[seed] - correct)) / confidence.shape[1])
    return Interval(float(np.mean(eces)), *np.quantile(eces, [LOW, HIGH]).tolist())


@dataclass(frozen=True)
class Gain:
    """How much lower one model's losses are than another's on the same images."""

    value: float
    """The fall in the mean loss."""
    noise: float
    """How large a gain chance alone could give, by a one-sided t-test at 95%."""

    @classmethod
    def of(cls, losses: np.ndarray, over: np.ndarray) -> Self:
        gains = over - losses
        standard_error = gains.std(ddof=1) / math.sqrt(len(gains))
        return cls(float(gains.mean()), float(stdtrit(len(gains) - 1, 0.95) * standard_error))

    @property
    def is_beyond_noise(self) -> bool:
        return self.value > self.noise


# Intervals for figures that are made of counts, and so need no image to be kept.


def share_interval(count: int, total: int) -> Interval | None:
    """A share in percent, with Clopper and Pearson's exact interval. None where the total is 0."""
    if not total:
        return None
    low = betaincinv(count, total - count + 1, LOW) if count else 0
    high = betaincinv(count + 1, total - count, HIGH) if count < total else 1
    return Interval(100 * int(count) / int(total), 100 * float(low), 100 * float(high))


def beta_binomial_cdf(count: int, total: int, alpha: int, beta: int) -> float:
    """The chance of at most `count` in `total`, at a rate that is drawn from Beta(alpha, beta)."""
    counts = np.arange(count + 1)
    log_ways = -np.log(total + 1) - betaln(counts + 1, total - counts + 1)
    log_chances = log_ways + betaln(counts + alpha, total - counts + beta) - betaln(alpha, beta)
    return float(np.exp(log_chances).sum())


def ece_interval(tally: Tally) -> Interval | None:
    """A tally's ECE with the bootstrap's interval, for which each bin's right answers are drawn from a binomial."""
    if not tally.count.any():
        return None
    chance = (tally.correct + 0.5) / (tally.count + 1)  # So that a bin without errors does not seem certain.
    generator = np.random.default_rng(derive_seed("bootstrap"))
    right = generator.binomial(tally.count.astype(np.int64), chance, (TALLY_RESAMPLES, len(chance)))
    noise = np.vstack([np.zeros_like(chance), right - tally.count * chance])
    gaps = 100 * (tally.confidence - tally.correct - noise) / tally.count.sum()
    return Resampled({"ece": expected_error(tally)[None]}, gaps[:, None]).ece_interval
