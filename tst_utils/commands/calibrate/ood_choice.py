"""Choose the served OOD score on a part of the user's OOD images. The report has the rest."""

from collections.abc import Mapping, Sequence

import numpy as np

from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.images import ImageSet
from tst_utils.metrics.scores import auroc
from tst_utils.serving.assembly import OodReference
from tst_utils.storage.files import derive_seed

CHOOSING_SHARE, FEWEST_TO_DIVIDE = 1 / 3, 30


def divide_ood(sets: Mapping[str, ImageSet], seed: int) -> tuple[dict[str, ImageSet], dict[str, ImageSet]]:
    """The parts that choose, and the parts to report on. Copies of an image stay together."""
    choosing, reported = {}, dict(sets)
    for name, images in sets.items():
        distinct = np.unique(images.fingerprints)
        if len(distinct) >= FEWEST_TO_DIVIDE:
            generator = np.random.default_rng(derive_seed("split", seed, "ood"))
            chooses = np.isin(
                images.fingerprints, generator.permutation(distinct)[: int(CHOOSING_SHARE * len(distinct))]
            )
            choosing[f"{name}, to choose"] = images.subset(np.flatnonzero(chooses))
            reported[name] = images.subset(np.flatnonzero(~chooses))
    return choosing, reported


def best_reference(references: Sequence[OodReference], outside: Sequence[FeatureSet]) -> OodReference:
    """By the mean AUROC over the sets. Without any, the first."""

    def summed_auroc(reference: OodReference) -> float:
        return sum(auroc(reference.familiar, in_chunks(reference.score, images.values)) for images in outside)

    return max(references, key=summed_auroc)
