"""`tst calibrate`: from a model with its images, or from its predictions, to a calibrated model and its report."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tst_utils.calibrators.base import check_offered, given_logits, inputs_offered
from tst_utils.calibrators.linear import best_linear
from tst_utils.commands.calibrate_fit import (
    CalibrationFeatures,
    Choice,
    check_enough_to_calibrate,
    features_of_logits,
    fit_and_choose,
    set_thresholds,
)
from tst_utils.commands.calibrate_report import NOT_SHOWN, ImageFacts, Summary, calibration_page, choice_table
from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import CalibrateConfig, FitConfig
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import check_trained_model, locate_dataset, printable
from tst_utils.config.stages import DEFAULT_BINS
from tst_utils.console import Notes, descriptions_in, is_main_process, say, show, warn
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import stratified_sample
from tst_utils.data.prediction_files import read_predictions
from tst_utils.data.predictions import (
    GivenPredictions,
    LabelledGuesses,
    LabelledLogits,
    calibrator_input,
    labelled_logits,
)
from tst_utils.decisions.thresholds import HeldOut, Thresholds, unseen_sentences
from tst_utils.errors import AnswersNothing, TstError, checking
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.learning_curve import Guesses, Point, fits_on_fewer, learning_curve
from tst_utils.evaluation.results import Evaluation, write_results
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_models
from tst_utils.parallel import ALONE, Processes
from tst_utils.registry import LINEAR_PROBE, SCALINGS, SHIFT_TEMPERATURE
from tst_utils.report.html import check_replaceable, has_matplotlib, write_page
from tst_utils.report.tables import headline_tables
from tst_utils.serving.folder import read_record
from tst_utils.serving.model import FittedCalibrator
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.record_checks import check_origin
from tst_utils.storage.files import MODEL_RECORD, digest, remove, remove_partial_files, writing
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import CALIBRATING_MARKER
from tst_utils.storage.provenance import Provenance, other_settings

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

# Digests of the content stand for the model and the data.
FREE_SETTINGS = (
    *("out", "model", "weights", "classes", "data", "train_data", "predictions"),
    *("data_dir", "cache_dir", "skip_damaged"),
)
REPORT_FILES = ("report.html", "results.csv", "evaluation.json", "tables/choice.csv")
FIGURE = "figures/reliability.png"


@dataclass(frozen=True)
class Calibration:
    """What the command prints."""

    evaluation: Evaluation
    sentences: list[str]
    choice: str
    """The table behind the choice, as text. Empty where there was none to make."""
    is_unproved: bool
    """Whether an error rate was asked for, and has no proof."""


class CalibrationInput(Protocol):
    """What is calibrated, checked and divided: a `PredictionInput`, or an `ImageInput` for a model with images."""

    title: str
    classes: tuple[str, ...]
    sizes: dict[str, int]
    """The number of images in each set."""
    shift_kind: str | None
    environment: Mapping[str, Any]
    digest: str
    ood_digests: Mapping[str, str]
    left_out: int
    """The images that would leak, or that count only through their group."""

    def extract(self) -> tuple[CalibrationFeatures, EvaluationSets]:
        """Do the long work, and return what is fitted on and what is tested on."""

    def test_image(self, row: int) -> tuple[str, np.ndarray | None]:
        """A test image's name, and its pixels if there are any."""

    def facts(self, test: EvaluationSets) -> ImageFacts: ...

    def save(self, choice: Choice, postprocessor: Postprocessor, held_out: HeldOut, origin: Record) -> None: ...

    def open_saved(self) -> None:
        """Raise TstError if the saved model is not whole."""


def main(config: CalibrateConfig) -> None:
    if config.predictions is None:
        gc.set_threshold(500_000)  # Imports and the export make many objects, and collecting often costs seconds.
        result = calibrate_model(config)
    elif is_main_process():  # Under a launcher, one process does it.
        result = calibrate(config, PredictionInput, ALONE)
    else:
        return
    tables = (table.text() for table in headline_tables(result.evaluation.without(NOT_SHOWN)))
    places = f"Model: {config.out}\nReport: {config.out / 'report.html'}"
    show("\n".join(result.sentences), result.choice, *tables, places)
    if result.is_unproved:
        raise AnswersNothing


def calibrate_model(
    config: CalibrateConfig, runtime: "Runtime | None" = None, images: Any = None, **from_python: Any
) -> Calibration:
    """`calibrate` for a model with images. A program may give the `images`, and what `LoadedModel.of` takes."""
    if runtime is None:
        locate_dataset(str(config.data))  # A wrong name need not wait for torch to load.
        check_trained_model(str(config.model))
        runtime = start_runtime()
    from tst_utils.commands.calibrate_images import ImageInput
    from tst_utils.commands.input_model import LoadedModel
    from tst_utils.training.runtime import explaining_out_of_memory

    def load_input(config: CalibrateConfig, notes: Notes) -> ImageInput:
        return ImageInput(config, LoadedModel.of(config, runtime, **from_python), runtime, notes, images)

    with explaining_out_of_memory("Pass --limit, or fewer or smaller --latent-dims."):
        return calibrate(config, load_input, runtime)


def calibrate(
    config: CalibrateConfig, load_input: Callable[[CalibrateConfig, Notes], CalibrationInput], processes: Processes
) -> Calibration:
    """Load, split, extract, fit and choose, set thresholds, test, and write the model with its report."""
    config, notes = config.with_located_code(), Notes()
    with writing(config.out, processes):
        earlier = processes.on_main(lambda: _earlier_origin(config))
        source = load_input(config, notes)
        if earlier and processes.on_main(lambda: _is_finished(config, earlier, source)):
            return _repeated(config.out, earlier, notes)

        features, test = source.extract()
        choice = fit_and_choose(features, notes, config.shift_aware)
        postprocessor, held_out = set_thresholds(features, choice, config.promise(), notes.warn)

        evaluation = _evaluate(config, source, choice, test, notes, processes)
        served = test if postprocessor.classifier.channels else test.without_statistics()
        postprocessor = replace(postprocessor, linear=best_linear(choice.cv, postprocessor.classifier, served.test))
        decisions = DecisionMetrics.of(postprocessor, served, source.classes, source.test_image)
        curve = _learning_curve(features, choice, postprocessor, held_out, served, decisions)
        summary = Summary(
            config, features, choice, postprocessor, held_out, evaluation, decisions, curve, source.facts(test)
        )
        table = choice_table(choice).text() if len(choice.cv.scores) > 1 else ""
        result = Calibration(evaluation, summary.sentences, table, summary.thresholds.answers_nothing)
        processes.on_main(lambda: _write(config, source, summary, result))
        return result


def fit_arrays(given: GivenPredictions, config: FitConfig) -> FittedCalibrator:
    """`tst_utils.fit`: the middle of `calibrate`, with no report and no folder."""
    predictions, notes = labelled_logits(given), Notes()
    logits = _as_features(predictions)
    check_enough_to_calibrate("The input", len(logits))
    names = SCALINGS if config.method == "auto" else [config.with_located_code().method]
    features = features_of_logits(logits, predictions.classes, names, config)
    choice = fit_and_choose(features, notes)
    postprocessor, held_out = set_thresholds(features, choice, config.promise(), notes.warn)
    for sentence in unseen_sentences(held_out, predictions.classes):
        warn(sentence)
    return _calibrator_of(predictions, choice, postprocessor, held_out)


class PredictionInput:
    """A file of labelled predictions, checked and divided. It needs no torch."""

    shift_kind: str | None = None
    ood_digests: Mapping[str, str] = {}
    environment: Mapping[str, Any] = {}

    def __init__(self, config: CalibrateConfig, notes: Notes) -> None:
        assert config.predictions is not None
        for name in config.calibrators:
            check_offered(name, inputs_offered(given_logits))
        given = read_predictions(config.predictions, PredictionSettings.of(config))
        if isinstance(given, LabelledGuesses):
            raise TstError(
                f"{config.predictions} has only each guess's confidence, which `tst score` can measure. "
                "Calibration needs every class's logit or probability."
            )
        self.config, self.predictions = config, labelled_logits(given)
        for line in self.predictions.notes:
            say(line)
            notes.add(line)
        self.title, self.classes = printable(config.predictions.stem), self.predictions.classes

        whole, seed = _as_features(self.predictions), config.split_seed
        self.digest = digest(np.ascontiguousarray(whole.values).data, whole.labels.data, self.classes)
        self.left_out = len(whole) - len(np.unique(whole.grouping))
        self._rows = stratified_sample(whole.labels, config.limit, seed, whole.grouping)
        check_enough_to_calibrate(str(config.predictions), len(self._rows))
        names = [*SCALINGS, *config.calibrators]
        self._features = features_of_logits(whole.subset(self._rows), self.classes, names, config)
        self._held_out = self._features.split.held_out
        self.sizes = {"val": len(self._features.split.fit), "test": len(self._held_out)}

    def extract(self) -> tuple[CalibrationFeatures, EvaluationSets]:
        return self._features, EvaluationSets(self._features.stored.subset(self._held_out))

    def test_image(self, row: int) -> tuple[str, None]:
        return self.predictions.row(int(self._rows[self._held_out[row]])), None

    def facts(self, test: EvaluationSets) -> ImageFacts:
        return ImageFacts()

    def save(self, choice: Choice, postprocessor: Postprocessor, held_out: HeldOut, origin: Record) -> None:
        _calibrator_of(self.predictions, choice, postprocessor, held_out).write(self.config.out, origin)

    def open_saved(self) -> None:
        FittedCalibrator.open(self.config.out, self.config.trust)


def _as_features(predictions: LabelledLogits) -> FeatureSet:
    return FeatureSet(calibrator_input(predictions.logits), predictions.labels, predictions.groups)


def _calibrator_of(
    predictions: LabelledLogits, choice: Choice, postprocessor: Postprocessor, held_out: HeldOut
) -> FittedCalibrator:
    table = choice_table(choice).text()
    return FittedCalibrator(postprocessor, predictions.classes, choice.name, held_out, predictions.form, table)


def _evaluate(
    config: CalibrateConfig,
    source: CalibrationInput,
    choice: Choice,
    test: EvaluationSets,
    notes: Notes,
    processes: Processes,
) -> Evaluation:
    """The figures of every candidate on the test split. Nothing is chosen from them."""
    candidates = dict(choice.cv.fitted)
    if choice.shift_aware:
        candidates[SHIFT_TEMPERATURE] = choice.shift_aware
    models = [
        (Predictor.of(name, fitted, settings=fitted.findings(), reads_layers=bool(fitted.channels)), test)
        for name, fitted in candidates.items()
    ]
    return Evaluation(
        source.title,
        score_models(models, processes=processes),
        source.sizes,
        DEFAULT_BINS,
        source.shift_kind,
        list(dict.fromkeys(notes.lines)),
        {"calibrate": config.to_dict(), **source.environment, "classes": list(source.classes)},
        descriptions=descriptions_in(notes.lines),
    )


def _learning_curve(
    data: CalibrationFeatures,
    choice: Choice,
    postprocessor: Postprocessor,
    held_out: HeldOut,
    test: EvaluationSets,
    decisions: DecisionMetrics,
) -> list[Point]:
    fewer = {}
    if data.fit_probe and (choice.name == LINEAR_PROBE or not data.classifier):
        fewer = fits_on_fewer(data.fit_probe, data.features.subset(data.split.fit), test.without_statistics().test)
    proving = len(held_out) if held_out.role == "set-aside" else held_out.pool // 2
    served, promise = Guesses.of(postprocessor.classifier, test.test), postprocessor.thresholds.promise
    return learning_curve(served, fewer, decisions.may_answer, promise, proving, len(data.classes))


def _write(config: CalibrateConfig, source: CalibrationInput, summary: Summary, result: Calibration) -> None:
    out, page = config.out, calibration_page(summary)
    (out / CALIBRATING_MARKER).touch()  # Tells a later attempt that the files here are ours.
    remove(out / MODEL_RECORD)  # An earlier one must not vouch for files that are half replaced.
    remove_partial_files(out)
    write_results(out, summary.evaluation)
    write_page(out, page)
    origin = {
        "settings": config.to_dict(),
        "head_dims": list(config.head_dims),
        "code": config.code_digests(),
        "inputs": source.digest,
        "ood": dict(source.ood_digests),
        "left_out": source.left_out,
        "summary": result.sentences,
        "choice": result.choice,
    }
    source.save(summary.choice, summary.postprocessor, summary.held_out, origin)
    (out / CALIBRATING_MARKER).unlink()


# A repeated command


def _earlier_origin(config: CalibrateConfig) -> Record | None:
    """What the calibration that is already in the folder was made from. Other settings than its own are an error."""
    out = config.out
    if not ((out / MODEL_RECORD).exists() and (origin := MODEL_FORMAT.read(out / MODEL_RECORD).get("origin"))):
        if not (out / CALIBRATING_MARKER).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise TstError(f"{out} already holds other files. Choose a new or empty folder for --out.")
        return None
    with checking(out / MODEL_RECORD):
        check_origin(origin)
        earlier = CalibrateConfig.from_dict(origin["settings"])
    has_these_heads = bool(config.head_dims) and list(config.head_dims) == origin.get("head_dims")
    free = (*FREE_SETTINGS, "latent_dims") if has_these_heads else FREE_SETTINGS
    changes = Provenance.of(config).changes_since(Provenance(earlier, origin["code"]), free)
    if not changes:
        return origin
    if config.model != earlier.model:
        raise TstError(f"{out} holds a calibration of {earlier.model or 'predictions'}. Use another --out.")
    quicker = f"For another promise, `tst export {out} --out NEW` takes those flags, and is quicker."
    advice = quicker if config.promise() != earlier.promise() else ""
    raise other_settings(out, changes.settings or changes.code, advice=advice)


def _is_finished(config: CalibrateConfig, origin: Record, source: CalibrationInput) -> bool:
    """Whether the earlier calibration stands. One of other input, or one that cannot be trusted, is an error."""
    out, is_old = config.out, MODEL_FORMAT.is_outdated(config.out / MODEL_RECORD)
    today = Provenance(inputs={"inputs": source.digest, "ood": source.ood_digests})
    changed = today.changes_since(Provenance(inputs=origin)).inputs
    if "inputs" in changed:
        raise TstError(
            f"{out} was calibrated from another model, on other images or for other classes"
            f"{', or its release divided the images otherwise' if is_old else ''}. Choose another --out."
        )
    if reason := "The OOD images are not known to be the ones in its report." if changed else _damage(out, source):
        check_replaceable(out)
        say(f"{out} is calibrated again. {reason}")
        return False
    if source.left_out > origin["left_out"]:
        raise TstError(
            f"{out} was calibrated on images that are not independent, or that the model was trained on, "
            "so its promise does not hold. Calibrate with another --out."
        )
    if is_old:
        if config.class_names or config.positive_class or config.score_columns:
            raise TstError(
                f"{out} is from a release that forgot how its file was read, so it misreads new files. "
                "Calibrate with another --out."
            )
        warn(f"{out} is from an earlier release, and stays as it is. Another --out gets today's corrections.")
    return True


def _damage(out: Path, source: CalibrationInput) -> str | None:
    """What is lost or damaged in the folder."""
    for name in (*REPORT_FILES, *([FIGURE] if has_matplotlib() else [])):
        if not ((out / name).exists() and (out / name).stat().st_size):
            return f"It lacks {name}."
    try:
        source.open_saved()
        Evaluation.load(out / "evaluation.json")
    except TstError as error:
        return f"It is not whole: {error}"
    return None


def _repeated(out: Path, origin: Record, notes: Notes) -> Calibration:
    """What the first call said and returned."""
    say(f"{out} is already calibrated from the same input.")
    evaluation = Evaluation.load(out / "evaluation.json")
    for line in evaluation.notes:
        if line not in (*notes.lines, *evaluation.descriptions):
            warn(line)
    thresholds = Thresholds.from_dict(read_record(out)["thresholds"])
    unproved = bool(thresholds.promise.error_rate) and not thresholds.guaranteed
    if unproved and not thresholds.answers_nothing:
        warn("It still answers by a threshold that an earlier release estimated. For a proof, use another --out.")
    return Calibration(evaluation, origin["summary"], origin["choice"], unproved)
