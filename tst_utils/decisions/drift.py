"""How new images differ from the held-out ones: drift tests, class shares and an estimate of the accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import kolmogorov, ndtri, rel_entr

from tst_utils.decisions.thresholds import NEGATIVE_ENTROPY, OOD_SCORE, PROBABILITY_FLOOR, HeldOut, output_signals
from tst_utils.metrics.intervals import HIGH, Interval
from tst_utils.metrics.outcomes import softmax
from tst_utils.storage.files import derive_seed

# Whether new images are drawn like the held-out ones: a two-sample test for each signal (Rabanser et al., 2019).


FALSE_ALARMS = 0.01  # Of all signals, and again of all classes. Every check meets the same held-out images.
SMALLEST_DRIFT = 0.05  # A large sample makes trifles significant.
SMALLEST_CLASS_DRIFT = 1 / 3  # Of the larger of a class's two shares.
PERMUTATIONS, TIE = 2000, 1e-9
DECIMALS = 4  # Equal values must stay equal, whatever runtime computed them.
PREDICTED_CLASSES = "predicted classes"
MOST_STEPS, SETTLED = 200, 1e-5
PRIOR_IMAGES = 0.5  # Of each class, so that one that happens to be absent stays possible.
PROVING = 2 / 3  # Of each class's held-out images. The others correct the class biases.
FEWEST_KEPT = 20


@dataclass(frozen=True)
class Change:
    """How one signal differs between the held-out images and the new ones."""

    size: float
    """0 where the two sets agree, and 1 where they do not overlap."""
    p_value: float
    direction: str
    """Of the new values: higher, lower, or for classes, changed."""

    def is_drift(self, tests: int) -> bool:
        return self.p_value <= FALSE_ALARMS / tests and self.size >= SMALLEST_DRIFT


def change_in_values(old: np.ndarray, new: np.ndarray, weights: np.ndarray | None = None) -> Change:
    """The Kolmogorov-Smirnov test, with `weights` of the old values. scipy.stats fails where torch is blocked."""
    weights = np.ones(len(old)) if weights is None else weights[np.argsort(old)]
    old, new = np.sort(old.round(DECIMALS)), np.sort(new.round(DECIMALS))
    points, below = np.concatenate([old, new]), np.append(0, weights.cumsum()) / weights.sum()
    gaps = below[np.searchsorted(old, points, "right")] - np.searchsorted(new, points, "right") / len(new)
    widest = float(gaps[np.abs(gaps).argmax()])
    p_value = kolmogorov(abs(widest) / np.sqrt(np.sum(weights**2) / weights.sum() ** 2 + 1 / len(new)))
    return Change(abs(widest), float(p_value), "higher" if widest > 0 else "lower")


def change_in_classes(old: np.ndarray, new: np.ndarray) -> tuple[Change, dict[int, Change]]:
    """The change of all counts by class, and the classes that drifted against their own share, the surest first.

    Both are judged by permutation, since many classes have few images: all by chi-square, and each class by its
    likelihood ratio against the largest of any class (Westfall and Young, 1993).
    """
    present = np.flatnonzero(old + new)
    both, images = (old + new)[present], int(new.sum())
    generator = np.random.default_rng(derive_seed("permutations"))
    counts = np.vstack([new[present], generator.multivariate_hypergeometric(both, images, PERMUTATIONS)])
    before, after, pooled = (both - counts) / old.sum(), counts / images, both / both.sum()
    chi_square = ((after - before) ** 2 / both).sum(1)
    total_variation = np.abs(after - before).sum(1) / 2
    beyond_chance = max(0.0, float(total_variation[0] - total_variation[1:].mean()))
    ratios = old.sum() * _divergence(before, pooled) + images * _divergence(after, pooled)
    p_values = np.mean(ratios.max(1, keepdims=True) >= ratios[0] - TIE, 0)
    sizes = (after[0] - before[0]) / np.maximum(after[0], before[0])
    classes = {
        int(present[at]): Change(float(abs(sizes[at])), float(p_values[at]), "higher" if sizes[at] > 0 else "lower")
        for at in np.argsort(-ratios[0], kind="stable")
        if p_values[at] <= FALSE_ALARMS and abs(sizes[at]) >= SMALLEST_CLASS_DRIFT
    }
    return Change(beyond_chance, float(np.mean(chi_square >= chi_square[0] * (1 - TIE))), "changed"), classes


def _divergence(share: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return rel_entr(share, expected) + rel_entr(1 - share, 1 - expected)


def changes_in_signals(
    old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], weights: np.ndarray | None = None
) -> dict[str, Change]:
    return {name: change_in_values(old[name], values, weights) for name, values in new.items() if name in old}


def drifted(changes: Mapping[str, Change]) -> list[str]:
    """The signals that drifted, after Bonferroni's correction, with the largest change first."""
    names = [name for name, change in changes.items() if change.is_drift(len(changes))]
    return sorted(names, key=lambda name: -changes[name].size)


# The classes' shares among new images, and the biases that adjust a model to them.
#
# By expectation maximisation (Saerens et al., 2002) after a correction of class biases (Alexandari et al., 2020). It
# assumes that each class looks as it did, and only the shares changed.


def _smoothed(counts: np.ndarray) -> np.ndarray:
    return (counts + PRIOR_IMAGES) / (counts + PRIOR_IMAGES).sum()


def _shrunk(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Posterior means, under the mixture of normal priors around 0 that fits the estimates best (Stephens, 2017).

    So one large change among many classes survives, and so do many small ones, while noise alone does not.
    """
    priors = np.append(0, 4 * np.max(estimates**2) / 4.0 ** np.arange(6))
    totals = variances[:, None] + priors
    likelihoods = softmax(-(estimates[:, None] ** 2 / totals + np.log(totals)) / 2)
    mixture = np.ones(len(priors))
    for _ in range(MOST_STEPS):
        posteriors = likelihoods * mixture / (likelihoods @ mixture)[:, None]
        mixture = posteriors.mean(0)
    return estimates * (posteriors * priors / totals).sum(1)


def _shares_near(expected: np.ndarray, counts: np.ndarray, images: float) -> np.ndarray:
    """The shares of the `counts`, shrunk toward the `expected` ones by the noise of so many `images`."""
    gaps = np.sqrt(_smoothed(counts)) - np.sqrt(expected)  # A root's noise is the same for any share.
    shares = (np.sqrt(expected) + _shrunk(gaps, np.full(len(gaps), 1 / (4 * images)))) ** 2
    return shares / shares.sum()


def usual_shares(held_out: HeldOut) -> np.ndarray:
    """The calibration images' class shares, shrunk: a few images a class would make equal shares look unequal."""
    typical = np.median(_smoothed(held_out.counts))
    return _shares_near(np.full(held_out.classes, typical), held_out.counts, len(held_out))


def _mean_reweighted(probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean prediction, once each is multiplied by `weights` and normalised."""
    return weights * (probabilities.T @ (1 / (probabilities @ weights))) / len(probabilities)


def _correction(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The class biases that make the mean prediction equal the labels' shares, as far as they stand out from noise."""
    shares = _smoothed(np.bincount(labels, minlength=probabilities.shape[1]))
    weights = np.ones(len(shares))
    for _ in range(MOST_STEPS):
        mean = _mean_reweighted(probabilities, weights)
        if np.abs(mean - shares).max() < SETTLED:
            break
        weights *= shares / mean
    corrected = probabilities * weights / (probabilities @ weights)[:, None]
    evidence = np.minimum(*((values * (1 - values)).sum(0) for values in (probabilities, corrected))) + SETTLED
    return _shrunk(np.log(weights) - np.average(np.log(weights), weights=evidence), 1 / evidence)


def _likeliest_shares(likelihoods: np.ndarray, shares: np.ndarray) -> np.ndarray:
    for _ in range(MOST_STEPS):
        earlier, shares = shares, _mean_reweighted(likelihoods, shares)
        if np.abs(shares - earlier).max() < SETTLED:
            break
    return shares


def _by_confusion(held_out: HeldOut, probabilities: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, float]:
    """The shares that explain the new top classes (Lipton et al., 2018), and how much of a label a top class tells.

    They are noisier than those from the probabilities, but have no bias where the model is not quite calibrated.
    """
    tops = np.concatenate([(values / usual).argmax(1) for values in (held_out.outputs.probabilities, probabilities)])
    classes, rows = np.unique(tops, return_inverse=True)
    confusion = PRIOR_IMAGES * (classes[:, None] == np.arange(len(usual)))
    np.add.at(confusion, (rows[: len(held_out)], held_out.labels), 1)
    by_chance = np.sum(_smoothed(held_out.counts) ** 2)
    told = (np.sum(confusion**2 / confusion.sum(1, keepdims=True)) / confusion.sum() - by_chance) / (1 - by_chance)
    likelihoods = confusion[rows[len(held_out) :]] / (held_out.counts + PRIOR_IMAGES)
    return _likeliest_shares(likelihoods, usual), max(float(told), SETTLED)


def _places(labels: np.ndarray) -> np.ndarray:
    """A random number from 0 to 1 for each image. Those of a class are evenly spaced, so a cut keeps the shares."""
    generator, places = np.random.default_rng(derive_seed("resampled")), np.empty(len(labels))
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        places[labels == label] = (generator.permutation(count) + generator.random()) / count
    return places


@dataclass(frozen=True)
class ShareChange:
    """A change from the held-out images' class shares to new ones.

    The images that may prove a promise fit no class bias. Their confusion matrix does help to estimate the shares, so
    the proof is approximate: `benchmarks/shares.py` simulates it.
    """

    shares: np.ndarray
    """Shrunk toward the old ones."""
    growth: np.ndarray
    """Each class's new share over its share of the held-out images. A proof rests on it, so it is not shrunk."""
    bias: np.ndarray
    """To add to the logits."""
    worth: float
    """So many labelled images would tell the shares as well."""

    @classmethod
    def of(cls, held_out: HeldOut, probabilities: np.ndarray, counts: np.ndarray | None) -> Self:
        """Estimate it from the new images' `counts` by label, or without those from their `probabilities`."""
        usual, places, images = usual_shares(held_out), _places(held_out.labels), len(probabilities)
        fitting = places >= min(PROVING, places.max())
        seen = np.maximum(held_out.outputs.probabilities[fitting], PROBABILITY_FLOOR)
        correction = _correction(seen, held_out.labels[fitting])
        if counts is None:
            likelihoods = np.maximum(probabilities, PROBABILITY_FLOOR) * (np.exp(correction) / usual)
            counts = images * _likeliest_shares(likelihoods, usual)
            unbiased, told = _by_confusion(held_out, probabilities, usual)
            worth = told / (1 / images + (1 - told) / len(seen))
        else:
            unbiased, worth = counts / counts.sum(), counts.sum()
        shares = _shares_near(usual, counts, worth)
        growth = _smoothed(images * unbiased) / _smoothed(held_out.counts)
        return cls(shares, growth, correction + np.log(shares / usual), float(worth))

    def applied_to(self, held_out: HeldOut) -> HeldOut:
        """Held-out images that have the new shares, as the adjusted model sees them.

        They are no more than the shares are worth, so the shares' error takes the place of the noise that a random
        draw's shares would have, which a proof allows for. A grown class with few images, or none, leaves few of all.
        """
        part = min(PROVING / self.growth.max(), self.worth / len(held_out))
        places = _places(held_out.labels) / (part * self.growth[held_out.labels])
        rows = np.sort(np.argsort(places)[: max(np.sum(places < 1), FEWEST_KEPT)])
        signals = {name: values[rows] for name, values in held_out.signals.items()}
        role = held_out.role if places[rows].max() < 1 else "resampled"
        kept = replace(held_out, logits=held_out.logits[rows], labels=held_out.labels[rows], signals=signals, role=role)
        return kept.with_bias(self.bias)


# The accuracy on new images without labels.

FALL_DOUBT, SHARES_DOUBT = 0.4, 0.6  # Parts of the accuracy's fall, and of the change in the predicted classes.
MOST_DOUBT = 0.16


def estimated_accuracy(
    probabilities: np.ndarray, ood_scores: np.ndarray | None, held_out: HeldOut, moved: float
) -> Interval | None:
    """The accuracy on these very images in percent, with an interval. None where they changed too much for one.

    It is the mean of two estimates: the held-out accuracy less the fall in confidence (Guillory et al., 2021), which
    tends to be too high, and a thresholded one, which tends to be too low. A calibrator that `knows_shift` has lowered
    its confidence already, and needs only the first.

    No interval can hold under every drift. This one adds to the noise an empirical allowance, which grows with the
    fall, with the estimates' disagreement, and with the share of predictions that `moved` for no known reason.
    """
    confidence, usual = probabilities.max(1), float(held_out.correct.mean())
    surprise = held_out.correct - held_out.outputs.confidence
    first = float(confidence.mean() + surprise.mean())
    second = first if held_out.knows_shift else _share_over_threshold(probabilities, ood_scores, held_out)
    estimate = min((first + second) / 2, 1.0)
    doubt = max(FALL_DOUBT * abs(usual - estimate), abs(first - second) / 2) + SHARES_DOUBT * moved
    variance = surprise.var() + 1 / len(held_out)  # So that images without a mistake do not seem certain.
    of_new = max(variance, float(np.mean(confidence * (1 - confidence)))) / len(confidence)
    noise = ndtri(HIGH) * np.sqrt(of_new + variance / len(held_out))
    if doubt > max(MOST_DOUBT, noise):
        return None
    reach = np.hypot(noise, doubt)
    return Interval(*(100 * np.clip([estimate, estimate - reach, estimate + reach], 0, 1)).tolist())


def _share_over_threshold(probabilities: np.ndarray, ood_scores: np.ndarray | None, held_out: HeldOut) -> float:
    """The share of new images that pass a test whose pass rate was the held-out accuracy (Garg et al., 2022).

    The test is a threshold on the negative entropy. A network can be sure of an image that is unlike its data, so the
    least familiar images fail too, and make up half of the held-out failures.
    """
    old, new = held_out.signals[NEGATIVE_ENTROPY], output_signals(probabilities)[NEGATIVE_ENTROPY]
    if ood_scores is not None:
        least = np.quantile(held_out.signals[OOD_SCORE], (1 - held_out.correct.mean()) / 2, method="lower")
        old = np.where(held_out.signals[OOD_SCORE] < least, -np.inf, old)
        new = np.where(ood_scores < least, -np.inf, new)
    right = int(held_out.correct.sum())
    threshold = np.sort(old)[-max(1, right)]
    part_of_ties = (right - np.sum(old > threshold)) / np.sum(old == threshold)
    return float(np.mean(new > threshold) + part_of_ties * np.mean(new == threshold))
