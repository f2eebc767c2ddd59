"""A stored model with other thresholds or for other class shares, made from what it stores."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from tst_utils.config.promise import PromiseSettings
from tst_utils.decisions.class_shares import bias_for_shares
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.errors import TstError
from tst_utils.serving.shipped import Shipped, held_out_for
from tst_utils.system.console import Note

FEWEST_RESAMPLED = 20
S = TypeVar("S", bound=Shipped)


def with_promise(model: S, settings: PromiseSettings, note: Note) -> S:
    if not settings.changes_promise:
        return model
    held_out = held_out_for("a change of thresholds", model)
    promise = settings.promise(model.thresholds.promise)
    setter = ThresholdSetter(promise, held_out, model.classes, note)
    return model.revised(setter.applied_to(model.thresholds), held_out)


def reweighted(model: S, shares: np.ndarray, note: Note) -> S:
    """The thresholds are set anew, on held-out images that are thinned to the new shares."""
    earlier = held_out_for("--reweight", model)
    bias = bias_for_shares(shares, earlier)
    held_out = earlier.resampled(shares).with_bias(bias)
    if len(held_out) < FEWEST_RESAMPLED:
        raise TstError(
            f"Only {len(held_out)} of the {len(earlier):,} held-out images fit the new class shares, which is too few "
            "to set thresholds. Calibrate on new labelled images instead."
        )
    biased = replace(model.thresholds, class_bias=(bias + model.thresholds.class_bias).tolist())
    return model.revised(ThresholdSetter(biased.promise, held_out, model.classes, note).applied_to(biased), held_out)
