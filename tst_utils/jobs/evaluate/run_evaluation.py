"""Evaluate a run."""

from tst_utils.calibrators.fitting import calibrator_class
from tst_utils.config.shift_choices import shift_kind
from tst_utils.config.stage_settings import EvalConfig
from tst_utils.decisions.neighbours import unit_length
from tst_utils.errors import TstError
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.head_seeds import HeadSeeds
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.rows import EvaluationFeatures, score_all
from tst_utils.jobs.evaluate.run_predictors import run_predictors, usable_heads
from tst_utils.jobs.evaluate.saved_logits import save_predictions
from tst_utils.registry import CALIBRATORS
from tst_utils.storage.ownership import REPORT_MARKER, check_made_by_report
from tst_utils.system.console import Note, Notes, warn
from tst_utils.system.user_code import Trust
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.workspace import Workspace


def _check_requests(run: Run, config: EvalConfig, heads: list[HeadSeeds]) -> None:
    for name in config.calibrators:
        calibrator_class(name)
        if CALIBRATORS.label(name) in (head.head.name for head in heads):
            raise TstError(f"The calibrator {name} has the name of a head of {run.folder}. Rename one of them.")
    if config.save_predictions:
        check_made_by_report(run.predictions)
    elif (run.predictions / REPORT_MARKER).exists():
        warn(f"{run.predictions} is from an earlier evaluation. Pass --save-predictions to replace it.")


def _extra_data(workspace: Workspace, config: EvalConfig, note: Note) -> ExtraData:
    extra, run, access = ExtraData(), workspace.run, workspace.access
    dataset = run.config.dataset
    extra.add_ood(dataset, config.ood, workspace.geometry, access, note)
    if shift_kind(config.shift, dataset) == "given":
        extra.add_given_shift(config.shift, run.classes, workspace.geometry, access, note)
    else:
        extra.add_shift(dataset, workspace.splits, config.shift, config.corruptions, access, note)
    return extra


def _features(workspace: Workspace, extra: ExtraData, reestimated_bn: bool) -> EvaluationFeatures:
    stored = workspace.store(reestimated_bn).of_all(workspace.splits.sets | extra.ood | extra.shift)
    # As in the paper, the train NLL is over the official training set, its validation part included.
    train = [stored["train"], stored["val"]] if workspace.splits.val_from_train else [stored["train"]]
    tallied = {"train": train} | {data: [stored[data]] for data in ("val", *extra.shift)}
    ood = {data: stored[data] for data in extra.ood}
    return EvaluationFeatures(stored["test"], tallied, ood, unit_length(stored["train"].reference()))


def evaluate_run(run: Run, config: EvalConfig, runtime: Runtime, trust: Trust) -> Evaluation:
    """The caller holds the run's lock, and decides where the result goes."""
    config, notes = config.with_located_code(), Notes()
    heads = usable_heads(run, config, trust, notes.warn)
    _check_requests(run, config, heads)
    workspace = Workspace(run, config, runtime, trust, for_testing=True)
    notes.lines += workspace.notes.lines
    extra = _extra_data(workspace, config, notes.warn)
    predictors = list(run_predictors(workspace, heads, config, notes.warn))
    kinds = sorted({predictor.reestimated_bn for predictor in predictors})
    features = {reestimated_bn: _features(workspace, extra, reestimated_bn) for reestimated_bn in kinds}
    rows = score_all(predictors, features, config.bins, config.resamples, runtime)
    if config.save_predictions:
        runtime.on_main(lambda: save_predictions(run.predictions, predictors, features, run.classes))
    rows[0].settings = run.config.to_dict() | {"selected_epochs": [run.result.selected_epoch]}
    if run.config.limit:
        notes.add(f"Every data set is cut to at most {run.config.limit:,} images by --limit.")
    if run.config.init_weights:
        notes.add("The base model starts from given weights, which may have been trained on these validation images.")
    settings = {
        "training": run.environments,
        "evaluation": {"precision": workspace.precision, **runtime.describe(), "resamples": config.resamples},
        "classes": list(run.classes),
    }
    sizes = {data: len(images) for data, images in (workspace.splits.sets | extra.ood | extra.shift).items()}
    return Evaluation(run.folder.absolute().name, rows, sizes, config.bins, extra.shift_kind, notes.lines, settings)
