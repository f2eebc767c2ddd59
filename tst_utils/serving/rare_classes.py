"""An OOD score under which a class is familiar however few reference images it has.

A distance to the reference is large for any image of such a class. So each gets a linear score of its own, which
estimates the distance's score as if the class were common. It reads how far the features reach along the class's
direction, which comes from its images and its weights in the classifier, and along the centre of the other classes.
The coefficients are fitted on the common classes, by giving each of them as few images.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.data.groups import one_of_each
from tst_utils.decisions.ood import NEIGHBOURS, Distance, WithRareClasses, unit_length, usual_class_size
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE

COMMON_SHARE = 0.75  # Of the usual class size.
WEIGHTS_LENGTH = 2.0  # In a direction, beside each image's features of length 1.


@dataclass(frozen=True)
class ReferenceClasses:
    """A group counts as one example of each class that it has."""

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
        """These `rows` of the reference get these `scores` from the `distance` when their groups are left out."""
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
            fits[count] = _fit(reach(directions)[common[labels]], scores[common[labels]])
            directions += self._features(examples[starts + (places - starts + count + 1) % counts[labels]]) - centre

        directions, fit = self.priors + sums - counts[:, None].astype(np.float32) * centres, fits[counts.clip(0, most)]
        weight = (fit[:, :1] * unit_length(directions) + fit[:, 1:2] * centres)[rare]
        bias = fit[rare, 2] - (weight * centres[rare]).sum(1)

        without_own = directions[labels] - (self._features(examples[places]) - centre)
        own = (reach(without_own) * fits[(counts[labels] - 1).clip(0, most)]).sum(1, keepdims=True)
        by_class = np.where(labels[:, None] == rare, own, features @ weight.T + bias)
        return WithRareClasses(distance, weight, bias, np.maximum(scores, by_class.max(1)))


def _fit(reach: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """By least squares, with the constant then moved so that as many pass the OOD threshold as by `scores`."""
    coefficients = np.linalg.lstsq(reach, scores)[0]
    wanted, found = np.quantile([scores, reach @ coefficients], 1 - OOD_ACCEPTANCE, axis=1)
    coefficients[-1] += wanted - found
    return coefficients
