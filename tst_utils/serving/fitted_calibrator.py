"""A calibrator of another framework's predictions, as a program uses it. It needs no torch."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tst_utils.config.commands import ServingOptions
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import PredictionKind, printable
from tst_utils.config.options import Settings
from tst_utils.console import say, warn
from tst_utils.data.pixels import is_image
from tst_utils.data.prediction_files import read_new
from tst_utils.data.predictions import GivenPredictions, PredictionForm
from tst_utils.decisions.thresholds import HeldOut, Thresholds
from tst_utils.errors import TstError
from tst_utils.metrics.outcomes import likeliest
from tst_utils.plugins import Trust
from tst_utils.serving.decider_files import load_decider, save_decider
from tst_utils.serving.held_out_file import load_held_out
from tst_utils.serving.model_record import read_model_record, write_model_record
from tst_utils.serving.postprocess import DECISIONS, BatchOutput, Postprocessor
from tst_utils.serving.revision import with_promise
from tst_utils.storage.files import write_new_folder


@dataclass(frozen=True)
class Answers:
    probabilities: np.ndarray
    """(images, classes)"""
    label: np.ndarray
    """The likeliest class of each image, as its position in `FittedCalibrator.classes`."""
    abstain: np.ndarray
    """Whether the confidence is too low for the error rate. Never, if the fit was given none."""
    shortlist: np.ndarray = field(default_factory=lambda: np.empty((0, 0), bool))
    """A mask of (images, classes). Without a coverage, it holds the label alone."""
    decision: np.ndarray = field(default_factory=lambda: np.empty(0, str))
    """answer or review. Predictions cannot show that an image is OOD, so none is rejected."""


@dataclass(frozen=True)
class ServedLogits:
    """All that answers for given predictions, and that their folder holds."""

    decider: Postprocessor
    method: str
    classes: tuple[str, ...]
    form: PredictionForm
    choice: str
    held_out: HeldOut | None

    @classmethod
    def open(cls, folder: Path, trust: Trust) -> Self:
        record = read_model_record(folder)
        if "predictions" not in record:
            raise TstError(f"{folder} holds a model that takes images. Open it with tst_utils.load.")
        decider, form = load_decider(record, folder, trust), PredictionForm.from_dict(record["predictions"])
        choice, held_out = record.get("choice", ""), load_held_out(record, folder)
        return cls(decider, record["method"], tuple(record["classes"]), form, choice, held_out)

    @classmethod
    def open_with(cls, folder: Path, options: ServingOptions) -> Self:
        options.check_no_head(folder)
        if options.precision:
            raise TstError(f"--precision is that of a backbone, and {folder} takes predictions. Drop it.")
        return with_promise(cls.open(folder, options.trust), options, warn)

    def read(self, path: Path, settings: Settings, with_labels: bool = False) -> GivenPredictions:
        if path.is_dir() or is_image(path):
            raise TstError(f"The model was calibrated from predictions, so it takes a file of them, not {path}.")
        given = read_new(path, self.classes, self.form, PredictionSettings.of(settings), with_labels)
        say(printable(given.description))
        return given

    @property
    def thresholds(self) -> Thresholds:
        return self.decider.thresholds

    def revised(self, thresholds: Thresholds, held_out: HeldOut) -> Self:
        return replace(self, decider=replace(self.decider, thresholds=thresholds), held_out=held_out)

    def write(self, folder: Path, origin: dict[str, Any]) -> None:
        parts = {"predictions": asdict(self.form), **save_decider(self.decider, len(self.classes), folder)}
        write_model_record(folder, self, parts | {"choice": self.choice, "origin": origin})

    def save(self, folder: Path) -> None:
        write_new_folder(folder, lambda scratch: self.write(scratch, {}))

    def verdicts(self, given: GivenPredictions) -> BatchOutput:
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
        self.guaranteed = served.thresholds.guaranteed
        """Whether all that was asked for is promised. False with too few images, and where nothing was asked."""

    def predict_proba(self, predictions: Any, *, kind: PredictionKind = "auto") -> np.ndarray:
        """(images, classes), for predictions of the kind that it was fitted on, unless `kind` says otherwise."""
        return self.decide(predictions, kind=kind).probabilities

    def decide(self, predictions: Any, *, kind: PredictionKind = "auto") -> Answers:
        verdicts = self._served.verdicts(self._served.form.given(predictions, kind, self.classes))
        label, decision = likeliest(verdicts.probabilities), np.array(DECISIONS)[verdicts.decision]
        return Answers(verdicts.probabilities, label, verdicts.abstain, verdicts.shortlist, decision)

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very calibrator already."""
        self._served.save(Path(folder))
