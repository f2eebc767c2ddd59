"""Put a served network together with its two thresholds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.decisions.neighbours import Neighbours
from tst_utils.evaluation.predictors import logits_of
from tst_utils.metrics.ood import acceptance_threshold
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.serving.decider import NEVER, ServedNetwork, Thresholds, abstention_threshold
from tst_utils.training.feature_store import FeatureSet

OOD_ACCEPTANCE = 0.95


def assemble(
    backbone: Backbone,
    calibrator: nn.Module,
    reference: Tensor,
    unseen: FeatureSet | None,
    outcomes: Outcomes,
    error_rate: float,
    note: Callable[[str], None],
) -> ServedNetwork:
    """`unseen` are in-distribution images outside `reference`. Without them, each reference image leaves itself out."""
    neighbours = Neighbours(reference)
    with torch.no_grad():
        similarities = neighbours(reference, skip=1) if unseen is None else logits_of(neighbours, unseen)
    ood_below = acceptance_threshold(similarities[:, -1].cpu().numpy(), OOD_ACCEPTANCE)
    abstain_below = abstention_threshold(outcomes.confidence.astype(np.float32), outcomes.correct, error_rate)
    if abstain_below == NEVER:
        note(
            f"No confidence is high enough for an error rate of {error_rate:.1%}, so the model always abstains. "
            "Raise --error-rate, or give more images."
        )
    return ServedNetwork(
        backbone, calibrator, neighbours, Thresholds(error_rate, abstain_below, OOD_ACCEPTANCE, ood_below)
    )
