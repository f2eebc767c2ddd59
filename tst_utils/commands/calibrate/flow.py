"""What a calibration does whatever its input: repeat no finished work, test the choice, and write the folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.commands.calibrate import summary
from tst_utils.commands.calibrate.account import Circumstances, Summary
from tst_utils.commands.calibrate.calibration_page import calibration_page
from tst_utils.commands.calibrate.chosen import Choice
from tst_utils.commands.calibrate.earlier import earlier_origin, reason_to_redo
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.stages import DEFAULT_BINS
from tst_utils.console import Notes, descriptions_in, say, warn
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.results import Evaluation, write_results
from tst_utils.evaluation.rows import EvaluationFeatures, score_all, single_predictor
from tst_utils.parallel import Processes
from tst_utils.report.html import check_replaceable, write_page
from tst_utils.serving.model_record import read_model_record
from tst_utils.storage.files import remove, remove_partial_files, writing
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import CALIBRATING_MARKER, MODEL_RECORD


@dataclass(frozen=True)
class Calibrated:
    evaluation: Evaluation
    sentences: list[str]
    choice: str
    """The table behind the choice, as text."""
    is_unproved: bool
    """Whether an error rate was asked for, and has no proof."""


class Calibration(ABC):
    """A subclass loads and checks all its input when it is made, before any long work."""

    title: str
    classes: tuple[str, ...]
    inputs_digest: str
    ood_digests: Mapping[str, str] = {}
    left_out = 0
    """Images that were not eligible, or that another of their group stands for."""
    shift_kind: str | None = None

    def __init__(self, config: CalibrateConfig, processes: Processes) -> None:
        self.config, self.processes, self.notes = config, processes, Notes()

    @abstractmethod
    def choose(self) -> Choice:
        """Fit, choose and set the thresholds, without the test split."""

    @abstractmethod
    def test_data(self) -> tuple[EvaluationFeatures, dict[str, int]]:
        """With the size of every set."""

    @abstractmethod
    def test_image(self, row: int) -> tuple[str, np.ndarray | None]:
        """Its name, and its pixels if there are any."""

    @abstractmethod
    def save(self, choice: Choice, origin: dict[str, Any]) -> None: ...

    @abstractmethod
    def open_saved(self) -> object:
        """Raise TstError if the saved model is not whole."""

    def environment(self) -> dict[str, Any]:
        return {}

    def circumstances(self, choice: Choice) -> Circumstances:
        return Circumstances()

    def run(self) -> Calibrated:
        choice = self.choose()
        features, sizes = self.test_data()
        predictors = [
            single_predictor(name, 0, candidate, settings=candidate.findings(), reads_layers=bool(candidate.channels))
            for name, candidate in choice.candidates.items()
        ]
        evaluation = Evaluation(
            self.title,
            score_all(predictors, features.read_by, processes=self.processes),
            sizes,
            DEFAULT_BINS,
            self.shift_kind,
            list(dict.fromkeys(self.notes.lines)),
            {"calibrate": self.config.to_dict(), **self.environment(), "classes": list(self.classes)},
            descriptions=descriptions_in(self.notes.lines),
        )
        served = features.read_by(next(predictor for predictor in predictors if predictor.model == choice.name))
        decision_metrics = DecisionMetrics.of(choice.decider, served, self.classes, self.test_image)
        account = Summary(evaluation, choice, decision_metrics, self.classes, self.circumstances(choice))
        result = Calibrated(
            evaluation, account.sentences, summary.choice_text(choice), choice.decider.thresholds.answers_nothing
        )
        self.processes.on_main(lambda: self._write(account, result))
        return result

    def _write(self, account: Summary, result: Calibrated) -> None:
        out, page = self.config.out, calibration_page(account)
        (out / CALIBRATING_MARKER).touch()  # Tells a later attempt that the files here are ours.
        remove(out / MODEL_RECORD)  # An earlier one must not vouch for files that are half replaced.
        remove_partial_files(out)
        write_results(out, result.evaluation)
        write_page(out, page)
        origin = {
            "settings": self.config.to_dict(),
            "code": self.config.code_digests(),
            "inputs": self.inputs_digest,
            "ood": dict(self.ood_digests),
            "left_out": self.left_out,
            "summary": result.sentences,
            "choice": result.choice,
        }
        self.save(account.choice, origin)
        (out / CALIBRATING_MARKER).unlink()


def calibrate_once(config: CalibrateConfig, processes: Processes, prepare: Callable[[], Calibration]) -> Calibrated:
    with writing(config.out, processes):
        earlier = processes.on_main(lambda: earlier_origin(config))
        job = prepare()
        if not earlier:
            return job.run()
        is_old = MODEL_FORMAT.is_outdated(config.out / MODEL_RECORD)
        if earlier.get("inputs") != job.inputs_digest:
            raise TstError(
                f"{config.out} was calibrated from another model, on other images or for other classes"
                f"{', or its release divided the images otherwise' if is_old else ''}. Choose another --out."
            )
        if reason := processes.on_main(lambda: reason_to_redo(config.out, earlier, job.ood_digests, job.open_saved)):
            check_replaceable(config.out)
            say(f"{config.out} is calibrated again. {reason}")
            return job.run()
        if job.left_out > earlier.get("left_out", 0):
            raise TstError(
                f"{config.out} was calibrated on images that are not independent, or that the model was trained on, "
                "so its promise does not hold. Calibrate with another --out."
            )
        if is_old:
            if config.class_names or config.positive_class or config.score_columns:
                raise TstError(
                    f"{config.out} is from a release that forgot how its file was read, so it misreads new files. "
                    "Calibrate with another --out."
                )
            warn(
                f"{config.out} is from an earlier release, and stays as it is. Another --out gets today's corrections."
            )
        return _repeated(config.out, earlier, job.notes)


def _repeated(out: Path, origin: dict[str, Any], notes: Notes) -> Calibrated:
    """What the first call said and returned."""
    say(f"{out} is already calibrated from the same input.")
    evaluation = Evaluation.load(out / "evaluation.json")
    for line in evaluation.notes:
        if line not in (*notes.lines, *evaluation.descriptions):
            warn(line)
    thresholds = Thresholds.from_dict(read_model_record(out)["thresholds"])
    unproved = bool(thresholds.promise.error_rate) and not thresholds.guaranteed
    if unproved and not thresholds.answers_nothing:
        warn("It still answers by a threshold that an earlier release estimated. For a proof, use another --out.")
    return Calibrated(evaluation, origin["summary"], origin["choice"], unproved)
