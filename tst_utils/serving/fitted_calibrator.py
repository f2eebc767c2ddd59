"""A calibrator of another framework's predictions, as a program uses it. It needs no torch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tst_utils.config.names import PredictionKind
from tst_utils.data.prediction_arrays import GivenPredictions, PredictionForm, from_python
from tst_utils.errors import TstError
from tst_utils.metrics.outcomes import likeliest
from tst_utils.serving.decider import Decider, Verdicts
from tst_utils.serving.decider_files import load_decider, read_model_record, save_decider, write_model_record
from tst_utils.storage.files import write_new_folder
from tst_utils.system.user_code import Trust


@dataclass(frozen=True)
class Answers:
    probabilities: np.ndarray
    """(images, classes)"""
    label: np.ndarray
    """The likeliest class of each image, as its position in `FittedCalibrator.classes`."""
    abstain: np.ndarray
    """Whether the confidence is too low for the error rate. Never, if the fit was given none."""


@dataclass(frozen=True)
class ServedLogits:
    """All that answers for given predictions, and that their folder holds."""

    decider: Decider
    method: str
    classes: tuple[str, ...]
    form: PredictionForm
    choice: str

    @classmethod
    def open(cls, folder: Path, trust: Trust) -> Self:
        record = read_model_record(folder)
        if "predictions" not in record:
            raise TstError(f"{folder} holds a model that takes images. Open it with tst_utils.load.")
        decider, form = load_decider(record, folder, trust), PredictionForm(**record["predictions"])
        return cls(decider, record["method"], tuple(record["classes"]), form, record.get("choice", ""))

    def write(self, folder: Path, origin: dict[str, Any]) -> None:
        parts = {"predictions": asdict(self.form), **save_decider(self.decider, len(self.classes), folder)}
        parts |= {"choice": self.choice, "origin": origin}
        write_model_record(folder, self.method, self.decider, self.classes, parts)

    def verdicts(self, given: GivenPredictions) -> Verdicts:
        return self.decider(self.form.log_probabilities(given, self.classes))


class FittedCalibrator:
    """Get one from `tst_utils.fit` or `tst_utils.load_calibrator`."""

    def __init__(self, served: ServedLogits) -> None:
        self._served = served
        self.method = served.method
        """The calibrator's name. `base` means that nothing was changed."""
        self.classes = served.classes
        self.choice = served.choice
        """The table behind the choice, as text."""

    def predict_proba(self, predictions: Any, *, kind: PredictionKind = "auto") -> np.ndarray:
        """(images, classes), for predictions of the kind that it was fitted on, unless `kind` says otherwise."""
        return self.decide(predictions, kind=kind).probabilities

    def decide(self, predictions: Any, *, kind: PredictionKind = "auto") -> Answers:
        verdicts = self._served.verdicts(from_python(predictions, kind=kind))
        return Answers(verdicts.probabilities, likeliest(verdicts.probabilities), verdicts.abstain)

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very calibrator already."""
        write_new_folder(Path(folder), lambda scratch: self._served.write(scratch, {}))
