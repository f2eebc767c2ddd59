"""What a calibration does whatever its input: repeat no finished work, test the choice, and write the folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.stage_settings import DEFAULT_BINS
from tst_utils.decisions.statements import promise_sentences
from tst_utils.errors import TstError
from tst_utils.evaluation.predictors import single_predictor
from tst_utils.evaluation.results import Evaluation, write_results
from tst_utils.evaluation.rows import EvaluationFeatures, score_all
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.chosen import Choice
from tst_utils.jobs.calibrate.earlier import earlier_origin, reason_to_redo
from tst_utils.report.page import check_replaceable, evaluation_section, write_page
from tst_utils.storage.files import remove, remove_partial_files, writing
from tst_utils.storage.ownership import CALIBRATING_MARKER, MODEL_RECORD
from tst_utils.system.console import Notes, say, warn
from tst_utils.system.processes import Processes


@dataclass(frozen=True)
class Calibrated:
    evaluation: Evaluation
    sentences: list[str]
    choice: str
    """The table behind the choice, as text."""


class Calibration(ABC):
    """A subclass loads and checks all its input when it is made, before any long work."""

    title: str
    classes: tuple[str, ...]
    inputs_digest: str
    ood_digests: Mapping[str, str] = {}
    left_out = 0
    """Images that were not eligible."""
    dropped_classes = 0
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
    def save(self, choice: Choice, origin: dict[str, Any]) -> None: ...

    @abstractmethod
    def open_saved(self) -> object:
        """Raise TstError if the saved model is not whole."""

    def environment(self) -> dict[str, Any]:
        return {}

    def further_sentences(self, choice: Choice, evaluation: Evaluation) -> list[str]:
        """On what only a model with images has."""
        return []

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
        )
        sentences = summary.choice_sentences(evaluation, choice.name, self.config.shift_aware, self.dropped_classes)
        sentences += self.further_sentences(choice, evaluation)
        sentences += promise_sentences(choice.decider.thresholds, choice.held_out, self.classes)
        served = next(predictor for predictor in predictors if predictor.model == choice.name)
        sentences.append(summary.verdict_sentence(choice.decider, features.read_by(served).test))
        result = Calibrated(evaluation, sentences, summary.choice_table(choice).text())
        self.processes.on_main(lambda: self._write(choice, result))
        return result

    def _write(self, choice: Choice, result: Calibrated) -> None:
        out = self.config.out
        (out / CALIBRATING_MARKER).touch()  # Tells a later attempt that the files here are ours.
        remove(out / MODEL_RECORD)  # An earlier one must not vouch for files that are half replaced.
        remove_partial_files(out)
        section = evaluation_section(result.evaluation)
        section.tables.insert(0, summary.choice_table(choice))
        write_results(out, result.evaluation)
        write_page(out, f"Calibration of {self.title}", {"": result.sentences}, [section])
        origin = {
            "settings": self.config.to_dict(),
            "code": self.config.code_digests(),
            "inputs": self.inputs_digest,
            "ood": dict(self.ood_digests),
            "left_out": self.left_out,
            "summary": result.sentences,
            "choice": result.choice,
        }
        self.save(choice, origin)
        (out / CALIBRATING_MARKER).unlink()


def calibrate_once(config: CalibrateConfig, processes: Processes, prepare: Callable[[], Calibration]) -> Calibrated:
    with writing(config.out, processes):
        earlier = processes.on_main(lambda: earlier_origin(config))
        job = prepare()
        if not earlier:
            return job.run()
        if earlier.get("inputs") != job.inputs_digest:
            raise TstError(
                f"{config.out} was calibrated from another model, on other images or for other classes. "
                "Choose another --out."
            )
        if reason := processes.on_main(lambda: reason_to_redo(config.out, earlier, job.ood_digests, job.open_saved)):
            check_replaceable(config.out)
            say(f"{config.out} is calibrated again. {reason}")
            return job.run()
        if job.left_out > earlier.get("left_out", 0):
            warn(f"{config.out} was made with the images that are now left out. Calibrate with another --out.")
        else:
            say(f"{config.out} is already calibrated from the same input.")
        return Calibrated(Evaluation.load(config.out / "evaluation.json"), earlier["summary"], earlier["choice"])
