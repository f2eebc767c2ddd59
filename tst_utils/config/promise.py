"""What a user asks of a model's decisions."""

from dataclasses import dataclass
from typing import Literal

from tst_utils.config.settings import Settings, flag
from tst_utils.errors import TstError

DEFAULT_ERROR_RATE = 0.05
DEFAULT_CONFIDENCE = 0.95

ErrorRate = float | Literal["none"]


@dataclass(frozen=True)
class Promise:
    error_rate: float | None = None
    """None where the model never abstains."""
    confidence: float = DEFAULT_CONFIDENCE
    coverage: float | None = None
    """None where a shortlist is the top class alone."""
    per_class: bool = False

    @property
    def is_empty(self) -> bool:
        return self.error_rate is None and self.coverage is None


NO_PROMISE = Promise()


@dataclass(frozen=True, kw_only=True)
class PromiseSettings(Settings):
    error_rate: ErrorRate | None = None
    """At most this share of the answers may be wrong. none asks for no promise. Default: the folder's own, or 0.05."""
    confidence: float | None = None
    """How surely the error rate holds. Default: 0.95."""
    coverage: float | None = None
    """Give each image a shortlist of classes that holds the true one at this rate, such as 0.95."""
    per_class: bool | None = None
    """Promise the error rate and the coverage for every class."""

    def validate(self) -> None:
        for name in ("confidence", "coverage", *(() if self.error_rate == "none" else ("error_rate",))):
            if 1 < (value := getattr(self, name) or 0) < 100:
                raise TstError(f"{flag(name)} must be below 1. For {value:g}%, write {value / 100:g}.")
            self.between(0.5 if name == "confidence" else 0, 1, name, low_allowed=name == "confidence")

    @property
    def changes_promise(self) -> bool:
        return any(value is not None for value in (self.error_rate, self.confidence, self.coverage, self.per_class))

    def promise(self, earlier: Promise = NO_PROMISE) -> Promise:
        """What is not given stays as in `earlier`."""
        error_rate = None if self.error_rate == "none" else self.error_rate or earlier.error_rate
        coverage = self.coverage or earlier.coverage
        per_class = earlier.per_class and bool(error_rate or coverage) if self.per_class is None else self.per_class
        promise = Promise(error_rate, self.confidence or earlier.confidence, coverage, per_class)
        if self.confidence and promise.error_rate is None:
            raise TstError("--confidence says how surely the error rate holds, so it needs --error-rate.")
        if promise.per_class and promise.is_empty:
            raise TstError("--per-class needs something to promise: --error-rate or --coverage.")
        return promise
