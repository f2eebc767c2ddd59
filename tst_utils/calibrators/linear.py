"""Calibrators as a new last layer, which is all that a plain checkpoint can hold."""

import numpy as np

from tst_utils.calibrators.base import BestLinear, CalibratedClassifier, LastLayer, features_in, outcomes_of
from tst_utils.calibrators.scaling import Temperature, Unchanged, VectorScaling
from tst_utils.calibrators.selection import CVResult
from tst_utils.data.feature_set import FeatureSet


def as_last_layer(fitted: CalibratedClassifier) -> LastLayer | None:
    """The layer that gives the calibrated logits from the features. None if the calibrator is not linear."""
    match fitted.calibrator:
        case Unchanged():
            scale, bias = np.ones(1), np.zeros(1)
        case Temperature(temperature):
            scale, bias = 1 / temperature.reshape(1), np.zeros(1)
        case VectorScaling(scale, bias):
            pass
        case _:
            return None
    if not isinstance(layer := fitted.base_logits, LastLayer) or fitted.code:  # A user's subclass may do anything.
        return None
    return LastLayer((scale[:, None] * layer.weight).astype(np.float32), (scale * layer.bias + bias).astype(np.float32))


def best_linear(cv: CVResult, served: CalibratedClassifier, test: FeatureSet) -> BestLinear | None:
    """It is chosen by the cross-validation, and only measured on `test`. None if it is not needed, or there is none."""
    if as_last_layer(served):
        return None
    layers = {name: layer for name, fitted in cv.fitted.items() if (layer := as_last_layer(fitted))}
    if not layers:
        return None
    layer = layers[name := min(layers, key=lambda name: cv.scores[name].nll)]
    linear = outcomes_of(lambda values: layer(features_in(values, served.channels)), test)
    return BestLinear(name, layer, float(linear.nll.mean()), float(outcomes_of(served, test).nll.mean()), len(test))
