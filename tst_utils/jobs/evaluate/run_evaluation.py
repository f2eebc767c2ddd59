"""Evaluate a run."""

from tst_utils.config.stage_settings import EvalConfig
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.rows import EvaluationFeatures, score_all
from tst_utils.jobs.evaluate.run_predictors import run_predictors, usable_heads
from tst_utils.system.console import Notes
from tst_utils.training.run import Run
from tst_utils.training.runtime import runtime
from tst_utils.training.workspace import Workspace


def evaluate_run(run: Run, config: EvalConfig) -> Evaluation:
    """The caller holds the run's lock, and decides where the result goes."""
    notes = Notes()
    heads = usable_heads(run, config, notes.warn)
    workspace = Workspace(run, config, for_testing=True)
    notes.lines += workspace.notes.lines
    sets, dataset = workspace.splits.sets, run.config.dataset
    extra = ExtraData()
    extra.add_ood(dataset, config.ood, workspace.geometry, workspace.access, notes.warn)
    extra.add_shift(dataset, sets["test"], config.shift, config.corruptions, workspace.access, notes.warn)
    images = sets | extra.ood | extra.shift
    # As in the paper, the train NLL is over the official training set, its validation part included.
    train_parts = ["train", "val"] if workspace.splits.val_from_train else ["train"]

    def features(reestimated_bn: bool) -> EvaluationFeatures:
        stored = workspace.store(reestimated_bn).of_all(images)
        tallied = {"train": [stored[part] for part in train_parts]} | {d: [stored[d]] for d in ("val", *extra.shift)}
        return EvaluationFeatures(stored["test"], tallied, {data: stored[data] for data in extra.ood}, stored["train"])

    predictors = list(run_predictors(workspace, heads, config, notes.warn))
    rows = score_all(predictors, features, config.bins, config.resamples)
    rows[0].settings = run.config.to_dict() | {"selected_epochs": [run.result.selected_epoch]}
    if run.config.limit:
        notes.add(f"Every data set is cut to at most {run.config.limit:,} images by --limit.")
    if run.config.init_weights:
        notes.add("The base model starts from given weights, which may have been trained on these validation images.")
    settings = {
        "training": run.environments,
        "evaluation": {"precision": workspace.precision, **runtime().describe(), "resamples": config.resamples},
        "classes": list(run.classes),
    }
    sizes = {data: len(own) for data, own in images.items()}
    return Evaluation(run.folder.absolute().name, rows, sizes, config.bins, extra.shift_kind, notes.lines, settings)
