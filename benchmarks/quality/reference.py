"""probmetrics' structured matrix scaling (Berta et al., 2025), to compare with."""

import contextlib
import io
from collections.abc import Callable

import numpy as np
from probmetrics.calibrators import get_calibrator
from scipy.special import softmax

NAME = "probmetrics"


def fit_probmetrics(logits: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From logits to log-probabilities."""
    calibrator = get_calibrator("sms")
    with contextlib.redirect_stdout(io.StringIO()):
        calibrator.fit(softmax(logits.astype(np.float64), 1), labels)
    return lambda new: np.log(calibrator.predict_proba(softmax(new.astype(np.float64), 1)).clip(1e-30))
