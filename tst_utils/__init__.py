"""Calibrated image classifiers by two-stage training."""

from tst_utils.errors import TstError
from tst_utils.version import VERSION as __version__

__all__ = ["TstError", "__version__"]
