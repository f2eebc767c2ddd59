"""Calibrated image classifiers by two-stage training. The names in `__all__` are the whole public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

from tst_utils.errors import TstError
from tst_utils.version import VERSION as __version__

if TYPE_CHECKING:
    from tst_utils.api import calibrate, load, score
    from tst_utils.data.preprocessing import Preprocessing
    from tst_utils.jobs.hf_metric import CalibrationMetric
    from tst_utils.jobs.score import Score
    from tst_utils.serving.calibrated_model import CalibratedModel, Prediction

__all__ = [
    "CalibratedModel",
    "CalibrationMetric",
    "Prediction",
    "Preprocessing",
    "Score",
    "TstError",
    "__version__",
    "calibrate",
    "load",
    "score",
]

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "CalibratedModel": "serving.calibrated_model",
    "CalibrationMetric": "jobs.hf_metric",
    "Prediction": "serving.calibrated_model",
    "Preprocessing": "data.preprocessing",
    "Score": "jobs.score",
    "calibrate": "api",
    "load": "api",
    "score": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
