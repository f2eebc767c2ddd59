"""Calibrated image classifiers by two-stage training. The names in `__all__` are the whole public Python API."""

import functools
from typing import TYPE_CHECKING

from tst_utils.errors import TstError
from tst_utils.libraries import import_on_use
from tst_utils.version import VERSION as __version__

if TYPE_CHECKING:
    from tst_utils.api import calibrate, check, fit, load, load_calibrator, score
    from tst_utils.calibrators.base import Calibrator
    from tst_utils.commands.score import Score
    from tst_utils.data.preprocessing import Preprocessing
    from tst_utils.hf_metric import CalibrationMetric
    from tst_utils.serving.model import Answers, CalibratedModel, FittedCalibrator
    from tst_utils.serving.postprocess import Prediction

__all__ = [
    "Answers",
    "CalibratedModel",
    "CalibrationMetric",
    "Calibrator",
    "FittedCalibrator",
    "Prediction",
    "Preprocessing",
    "Score",
    "TstError",
    "__version__",
    "calibrate",
    "check",
    "fit",
    "load",
    "load_calibrator",
    "score",
]

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "Answers": "serving.model",
    "CalibratedModel": "serving.model",
    "CalibrationMetric": "hf_metric",
    "Calibrator": "calibrators.base",
    "FittedCalibrator": "serving.model",
    "Prediction": "serving.postprocess",
    "Preprocessing": "data.preprocessing",
    "Score": "commands.score",
    "calibrate": "api",
    "check": "api",
    "fit": "api",
    "load": "api",
    "load_calibrator": "api",
    "score": "api",
}
__getattr__ = functools.partial(import_on_use, __name__, _HOMES)
