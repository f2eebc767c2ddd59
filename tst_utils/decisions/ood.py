"""Out-of-distribution (OOD) scores that read features, and how they are fitted on a reference of known images."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from tst_utils.data.feature_set import REFERENCE_IMAGES, FeatureSet, chunk_rows, in_chunks
from tst_utils.data.groups import one_of_each, rows_with, stratified_order, stratified_sample
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, Thresholds, just_below
from tst_utils.metrics.outcomes import Array, largest, namespace
from tst_utils.metrics.scores import acceptance_threshold

NEIGHBOURS = 10
BLOCK_IMAGES = 4096
LEAST_SHRINKAGE = 0.01
MOST_FEATURES = 4096  # Their covariance is a square.
LEFT_OUT_FOLDS = 10
COMMON_SHARE = 0.75  # Of the usual class size.
WEIGHTS_LENGTH = 2.0  # In a direction, beside each image's features of length 1.


def unit_length(features: Array) -> Array:
    lengths = namespace(features).sqrt((features * features).sum(axis=1, keepdims=True))
    return features / lengths.clip(1e-12, None)


def nearest_similarities(features: Array, bank: Array, count: int = NEIGHBOURS) -> Array:
    """Cosine similarities to the nearest rows of `bank`, which have length 1."""
    return largest(unit_length(features) @ bank.T, max(1, min(count, len(bank) - 1)))


def usual_class_size(counts: np.ndarray) -> float:
    """That of the median image's class."""
    return float(np.median(np.repeat(counts, counts)))


@dataclass(frozen=True)
class Neighbours:
    """The cosine similarity to the reference image of this `rank` (Sun et al., 2022)."""

    name: ClassVar[str] = "knn"

    bank: Array
    """Reference features of length 1."""
    rank: int = NEIGHBOURS

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        """Small classes get a lower rank, or a familiar image's neighbour would be of another class."""
        return cls(unit_length(features), int(np.clip(usual_class_size(np.bincount(labels)) // 8, 1, NEIGHBOURS)))

    @property
    def width(self) -> int:
        return self.bank.shape[1]

    def __call__(self, features: Array) -> Array:
        return nearest_similarities(features, self.bank, self.rank)[:, -1]

    def left_out(self, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The scores of these rows of the bank among those of other groups. If those are too few, by the farthest."""
        nearest = largest(np.where(groups[rows, None] == groups, -1, self.bank[rows] @ self.bank.T), self.rank)
        return nearest[np.arange(len(rows)), (nearest > -1).sum(1) - 1]


def shrunk_covariance(centred: Iterable[np.ndarray]) -> np.ndarray:
    """Of blocks of rows, pulled towards a multiple of the identity as far as Ledoit and Wolf (2004) advise."""
    products, fourth_powers, count = np.zeros(()), 0.0, 0
    for block in centred:
        rows = block.astype(np.float64)
        products = products + rows.T @ rows
        fourth_powers += ((rows**2).sum(1) ** 2).sum()
        count += len(rows)
    sample = products / count
    target = max(sample.diagonal().mean(), 1e-12) * np.eye(len(sample))
    noise = (fourth_powers / count - (sample**2).sum()) / count
    shrinkage = np.clip(noise / max(((sample - target) ** 2).sum(), 1e-30), LEAST_SHRINKAGE, 1)
    return (1 - shrinkage) * sample + shrinkage * target


def whitening_of(covariance: np.ndarray) -> np.ndarray:
    """W, so that x W has unit covariance. Its entry i is the part of x's entry i that earlier ones leave open."""
    return np.linalg.inv(np.linalg.cholesky(covariance).T)  # SciPy's threads would compete with NumPy's.


@dataclass(frozen=True)
class Mahalanobis:
    """1 / (1 + d^2 / D), where d is the distance of the D features, at length 1, to the nearest class's mean.

    The classes share one covariance.
    """

    name: ClassVar[str] = "mahalanobis"

    centre: Array
    whitening: Array
    class_means: Array
    """Centred and whitened."""

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, kept: np.ndarray | None = None) -> Self:
        """Of all rows, or of those that are `kept`."""
        kept = np.arange(len(labels)) if kept is None else kept
        classes, counts = np.unique(labels[kept], return_counts=True)
        positions, blocks = (
            np.searchsorted(classes, labels),
            np.split(kept, range(BLOCK_IMAGES, len(kept), BLOCK_IMAGES)),
        )
        means = np.zeros((len(classes), features.shape[1]))
        for rows in blocks:
            np.add.at(means, positions[rows], unit_length(features[rows]).astype(np.float64))
        means /= counts[:, None]
        covariance = shrunk_covariance(unit_length(features[rows]) - means[positions[rows]] for rows in blocks)
        centre, whitening = means.mean(0), whitening_of(covariance)
        return cls(
            *(np.ascontiguousarray(part, np.float32) for part in (centre, whitening, (means - centre) @ whitening))
        )

    @property
    def width(self) -> int:
        return len(self.centre)

    def __call__(self, features: Array) -> Array:
        whitened, means = (unit_length(features) - self.centre) @ self.whitening, self.class_means
        nearest = means[((means * means).sum(axis=1) - 2 * whitened @ means.T).argmin(1)]
        return 1 / (1 + ((whitened - nearest) ** 2).mean(axis=1))


Distance = Neighbours | Mahalanobis


@dataclass(frozen=True)
class WithRareClasses:
    """The largest of the distance's score and the rare classes' linear scores."""

    distance: Distance
    rare_weight: Array
    rare_bias: Array
    left_out: Array = None
    """Scores of reference images, each as if its group were new. They are not stored."""

    @property
    def name(self) -> str:
        return self.distance.name

    @property
    def width(self) -> int:
        return self.distance.width

    def __call__(self, features: Array) -> Array:
        xp, by_class = namespace(features), unit_length(features) @ self.rare_weight.T + self.rare_bias
        return xp.maximum(self.distance(features), xp.amax(by_class, axis=1))


OodScore = Distance | WithRareClasses
"""From features to a number an image. Higher is more familiar."""

TITLES = {Neighbours.name: "nearest neighbours", Mahalanobis.name: "Mahalanobis distance"}


def arrays_of(score: OodScore) -> dict[str, np.ndarray]:
    if isinstance(score, WithRareClasses):
        return arrays_of(score.distance) | {"rare_weight": score.rare_weight, "rare_bias": score.rare_bias}
    return {name: np.atleast_1d(values) for name, values in vars(score).items()}


def score_from_arrays(
    stored: Mapping[str, np.ndarray], convert: Callable[[np.ndarray], Array] = np.asarray
) -> OodScore:
    arrays = {name: convert(values) for name, values in stored.items()}
    distance = (
        Mahalanobis(arrays["centre"], arrays["whitening"], arrays["class_means"])
        if "whitening" in arrays
        else Neighbours(arrays["bank"], int(stored["rank"].item()) if "rank" in stored else NEIGHBOURS)
    )
    return (
        WithRareClasses(distance, arrays["rare_weight"], arrays["rare_bias"]) if "rare_weight" in arrays else distance
    )


def fit_ood_scores(reference: FeatureSet, with_mahalanobis: bool, weights: np.ndarray | None = None) -> list[OodScore]:
    """The nearest-neighbour score, and Mahalanobis where it is wanted and possible.

    The `weights` of the model's own classifier know the classes that the reference lacks.
    """
    rows = reference.reference_rows()
    distances: list[Distance] = [Neighbours.of(reference.values[rows], reference.labels[rows])]
    has_folds = len(np.unique(reference.grouping)) > 1
    if with_mahalanobis and has_folds and reference.values.shape[1] <= MOST_FEATURES:
        distances.append(Mahalanobis.of(reference.values, reference.labels))
    classes = _RareClassFit.of(reference, weights)
    return [classes.added_to(each, *_left_out(each, reference)) if len(classes.rare) else each for each in distances]


@dataclass(frozen=True)
class OodDetector:
    """An OOD score, with the values that in-distribution images get from it."""

    score: OodScore
    usual_scores: np.ndarray
    """Each is of an image outside the score's reference, or as if it were."""

    @classmethod
    def of(cls, score: OodScore, images: FeatureSet, are_its_reference: bool = False) -> Self:
        if not are_its_reference:
            return cls(score, in_chunks(score, images.values))
        return cls(score, score.left_out if isinstance(score, WithRareClasses) else _left_out(score, images)[1])

    @property
    def thresholds(self) -> Thresholds:
        """Thresholds that reject OOD images, and promise nothing yet."""
        ood_below = just_below(acceptance_threshold(self.usual_scores, OOD_ACCEPTANCE), self.usual_scores)
        return Thresholds(ood_acceptance=OOD_ACCEPTANCE, ood_below=ood_below)


def _left_out(score: Distance, reference: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the reference, which are all of a small one, and the score of each as if its group were new."""
    groups = reference.grouping
    if isinstance(score, Neighbours):
        rows = reference.reference_rows()
        return rows, in_chunks(partial(score.left_out, groups[rows]), np.arange(len(rows)))
    scores, firsts = np.full(len(reference), np.nan, np.float32), one_of_each(groups)
    order = firsts[stratified_order(reference.labels[firsts], "ood folds")]
    for fold in np.array_split(order, min(LEFT_OUT_FOLDS, len(order))):
        rows = rows_with(groups, fold)
        others = Mahalanobis.of(reference.values, reference.labels, np.setdiff1d(np.arange(len(reference)), rows))
        rows = rows[stratified_sample(reference.labels[rows], REFERENCE_IMAGES, 0)]
        scores[rows] = in_chunks(others, reference.values[rows])
        if np.isfinite(scores).sum() >= REFERENCE_IMAGES:
            break
    rows = np.flatnonzero(np.isfinite(scores))
    return rows, scores[rows]


@dataclass(frozen=True)
class _RareClassFit:
    """Fits `WithRareClasses`, under which a class is familiar however few reference images it has.

    A distance to the reference is large for any image of such a class. So each gets a linear score of its own, which
    estimates the distance's score as if the class were common. It reads how far the features reach along the class's
    direction, which comes from its images and its weights in the classifier, and along the centre of the other classes.
    The coefficients are fitted on the common classes, by giving each of them as few images. A group counts as one
    example of each class that it has.
    """

    reference: FeatureSet
    examples: np.ndarray
    """Rows of the reference, by class."""
    places: np.ndarray
    """For each row, the position in `examples` of its group's example."""
    priors: np.ndarray
    """By class, its direction by the classifier alone, or zeros."""
    common: np.ndarray
    """A mask of the classes."""
    rare: np.ndarray
    """The other classes, but those of which nothing is known."""

    @classmethod
    def of(cls, reference: FeatureSet, weights: np.ndarray | None) -> Self:
        labels, (_, groups) = reference.labels.astype(np.int64), np.unique(reference.grouping, return_inverse=True)
        _, places = np.unique(labels * len(labels) + groups, return_inverse=True)
        drawn = one_of_each(places)
        examples = drawn[places[drawn].argsort()]
        if weights is None:
            priors = np.zeros((labels.max() + 1, reference.values.shape[1]), np.float32)
        else:
            priors = WEIGHTS_LENGTH * unit_length(weights - weights.mean(0))
        in_bank = np.bincount(labels[examples[np.unique(places[reference.reference_rows()])]], minlength=len(priors))
        common = in_bank >= COMMON_SHARE * usual_class_size(in_bank)
        known = priors.any(1) | np.isin(np.arange(len(priors)), labels)
        return cls(reference, examples, places, priors, common, np.flatnonzero(known & ~common))

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return unit_length(self.reference.values[rows])

    def added_to(self, distance: Distance, rows: np.ndarray, scores: np.ndarray) -> WithRareClasses:
        """The distance with a term for each rare class. It gives these `rows` of the reference left-out `scores`."""
        examples, common, rare, all_labels = self.examples, self.common, self.rare, self.reference.labels
        counts, sums = np.bincount(all_labels[examples], minlength=len(common)), np.zeros_like(self.priors)
        for chunk in chunk_rows(len(examples)):
            np.add.at(sums, all_labels[examples[chunk]], self._features(examples[chunk]))
        # No class is in its own centre. A rare one's lacks an average class instead, so that both are of one size.
        parts = (sums * (common / counts.clip(1) / common.sum())[:, None]).astype(np.float32)
        centres = parts.sum(0) - np.where(common[:, None], parts, parts[common].mean(0))

        labels, places, features = all_labels[rows], self.places[rows], self._features(rows)
        centre = centres[labels]

        def reach(directions: np.ndarray) -> np.ndarray:
            along = [((features - centre) * axis).sum(1) for axis in (unit_length(directions), centre)]
            return np.stack([*along, np.ones_like(scores)], 1)

        # A fit for each number of examples, in which every image gets that many from other groups of its class.
        most, starts = min(NEIGHBOURS, counts[common].min() - 1), (counts.cumsum() - counts)[labels]
        directions, fits = self.priors[labels], np.empty((most + 1, 3), np.float32)
        for count in range(most + 1):
            fits[count] = _fit_reach(reach(directions)[common[labels]], scores[common[labels]])
            directions += self._features(examples[starts + (places - starts + count + 1) % counts[labels]]) - centre

        directions, fit = self.priors + sums - counts[:, None].astype(np.float32) * centres, fits[counts.clip(0, most)]
        weight = (fit[:, :1] * unit_length(directions) + fit[:, 1:2] * centres)[rare]
        bias = fit[rare, 2] - (weight * centres[rare]).sum(1)

        without_own = directions[labels] - (self._features(examples[places]) - centre)
        own = (reach(without_own) * fits[(counts[labels] - 1).clip(0, most)]).sum(1, keepdims=True)
        by_class = np.where(labels[:, None] == rare, own, features @ weight.T + bias)
        return WithRareClasses(distance, weight, bias, np.maximum(scores, by_class.max(1)))


def _fit_reach(reach: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Least-squares coefficients, with the constant moved so that as many pass the threshold as by `scores`."""
    coefficients = np.linalg.lstsq(reach, scores)[0]
    wanted, found = np.quantile([scores, reach @ coefficients], 1 - OOD_ACCEPTANCE, axis=1)
    coefficients[-1] += wanted - found
    return coefficients
