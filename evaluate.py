"""Evaluate a run: open it, fit the calibrators, score every model, and write the report into its folder.

`accelerate launch evaluate.py --help` lists the settings.
"""

from tst_utils.cli import read_flags, run_script
from tst_utils.config.stages import EvalConfig
from tst_utils.libraries import import_evaluate

if __name__ == "__main__":
    settings = read_flags(EvalConfig)  # First, so that --help and a mistake need not wait for torch.
elif __name__ == "evaluate":
    import_evaluate()  # `import evaluate` found this script, but it means Hugging Face's library.


from tst_utils.calibrators.base import LastLayer, calibrator_class, weights_of
from tst_utils.console import Notes, descriptions_in, show, warn
from tst_utils.dashboard import log_evaluation
from tst_utils.data.images import ImageSet
from tst_utils.decisions.ood import fit_ood_scores
from tst_utils.errors import TstError
from tst_utils.evaluation.results import Evaluation, TrainingCurves, write_results
from tst_utils.evaluation.run_models import UsableHead, run_predictors, usable_heads
from tst_utils.evaluation.scoring import EvaluationSets, save_predictions, score_models
from tst_utils.evaluation.shift_and_ood import load_ood, load_shift
from tst_utils.plugins import Trust
from tst_utils.registry import BASE_MODEL, CALIBRATORS
from tst_utils.report.html import check_replaceable, write_page
from tst_utils.report.pages import run_page
from tst_utils.report.tables import headline_tables
from tst_utils.report.verdict import verdict
from tst_utils.storage.files import remove_partial_files, writing
from tst_utils.storage.ownership import REPORT_MARKER, check_made_by_report
from tst_utils.training.features import LoadedRun
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.stored_head import head_events
from tst_utils.training.tracking import read_curves


def main(config: EvalConfig, runtime: Runtime) -> None:
    with writing(config.run, runtime):
        run = Run.open(config.run)
        check_replaceable(run.folder)
        evaluation = evaluate_run(run, config, runtime, config.trust)
        runtime.on_main(lambda: write_report(run, evaluation))
    places = f"Report: {run.folder / 'report.html'}\nDiagram: {run.folder / 'figures' / 'reliability.png'}"
    show("\n".join(verdict(evaluation)), *(table.text() for table in headline_tables(evaluation)), places)
    if config.save_predictions:
        show(f"Predictions: {run.predictions}")


def evaluate_run(run: Run, config: EvalConfig, runtime: Runtime, trust: Trust) -> Evaluation:
    """Every model of the run, scored. The caller holds the run's lock, and writes the result."""
    # Open: the heads, the backbone, and the test, OOD and shifted images.
    config, notes = config.with_located_code(), Notes()
    heads = usable_heads(run, config, trust, notes.warn)
    check_requests(run, config, heads)
    loaded_run = LoadedRun(run, config, runtime, trust, for_testing=True)
    notes.lines += loaded_run.notes.lines
    dataset, splits, loader, geometry = run.config.dataset, loaded_run.splits, loaded_run.loader, loaded_run.geometry
    ood = load_ood(dataset, config.ood, loader, geometry, notes.warn)
    shift_name, shift = load_shift(dataset, config.shift, config.corruptions, splits, loader, geometry, notes.warn)

    # Fit: each calibrator on the validation set. The base model and the heads are taken as they are.
    predictors = run_predictors(loaded_run, heads, config, notes.warn)

    # Score: the backbone sees each image once, and once more if a head re-estimated its batch norm.
    with_hooks = any(predictor.reads_layers for predictor in predictors)
    features = {
        reestimated_bn: extract_features(loaded_run, ood, shift, reestimated_bn, with_hooks)
        for reestimated_bn in sorted({predictor.reestimated_bn for predictor in predictors})
    }
    models = [(predictor, features[predictor.reestimated_bn]) for predictor in predictors]
    rows = score_models(models, config.bins, config.resamples, runtime)
    if config.save_predictions:
        runtime.on_main(lambda: save_predictions(run.predictions, models, run.classes))

    # Record what a reader must know of these figures.
    rows[0].settings = run.config.to_dict() | {"selected_epochs": [run.result.selected_epoch]}
    if run.config.limit:
        notes.add(f"Every data set is cut to at most {run.config.limit:,} images by --limit.")
    if run.config.init_weights:
        notes.add("The base model starts from given weights, which may have been trained on these validation images.")
    if run.config.init == "torch":
        notes.add("The base model began from PyTorch's initial weights, and not from the paper's.")
    return Evaluation(
        title=run.folder.absolute().name,
        rows=rows,
        images={data: len(images) for data, images in (splits.sets | ood | shift).items()},
        bins=config.bins,
        shift=shift_name,
        notes=notes.lines,
        descriptions=descriptions_in(notes.lines),
        settings={
            "training": run.environments,
            "evaluation": {"precision": loaded_run.precision, **runtime.describe(), "resamples": config.resamples},
            "classes": list(run.classes),
        },
    )


def check_requests(run: Run, config: EvalConfig, heads: list[UsableHead]) -> None:
    """Refuse now what would fail after the long work."""
    for name in config.calibrators:
        calibrator_class(name)
        if CALIBRATORS.label(name) in (head.stored.name for head in heads):
            raise TstError(f"The calibrator {name} has the name of a head of {run.folder}. Rename one of them.")
    if config.save_predictions:
        check_made_by_report(run.predictions)
    elif (run.predictions / REPORT_MARKER).exists():
        warn(f"{run.predictions} is from an earlier evaluation. Pass --save-predictions to replace it.")


def extract_features(
    loaded_run: LoadedRun, ood: dict[str, ImageSet], shift: dict[str, ImageSet], reestimated_bn: bool, with_hooks: bool
) -> EvaluationSets:
    store = loaded_run.store(reestimated_bn, with_hooks)
    stored = store.of_all(loaded_run.splits.sets | ood | shift)
    # As in the paper, the train NLL is over the official training set, its validation part included.
    train = [stored["train"], stored["val"]] if loaded_run.splits.val_from_train else [stored["train"]]
    ood_scores = []
    if ood:
        classifier = LastLayer.of(store.backbone.classifier)
        ood_scores = fit_ood_scores(
            loaded_run.reference(reestimated_bn), with_mahalanobis=True, weights=weights_of(classifier)
        )
    return EvaluationSets(
        stored["test"],
        shift={data: stored[data] for data in shift},
        ood={data: stored[data] for data in ood},
        ood_scores=ood_scores,
        channels=store.backbone.channels,
        training={"train": train, "val": [stored["val"]]},
    )


def write_report(run: Run, evaluation: Evaluation) -> None:
    remove_partial_files(run.folder)
    page = run_page(evaluation, training_curves(run, evaluation))
    write_results(run.folder, evaluation)
    write_page(run.folder, page)
    log_evaluation(run, "evaluation", evaluation, page.sections[0].pngs_in(run.folder))


def training_curves(run: Run, evaluation: Evaluation) -> list[TrainingCurves]:
    """The curves of the base model and the heads, as far as their TensorBoard events are still there."""
    trained = {row.model: row for row in evaluation.rows if "selected_epochs" in row.settings}
    found = []
    for model, row in trained.items():
        folders = [head_events(run, model, seed) for seed in row.seeds]
        if model == BASE_MODEL:
            folders = [run.events / "base"]
        if any(of_seeds := [read_curves(folder) for folder in folders]):
            found.append(TrainingCurves(model, of_seeds, row.settings["selected_epochs"]))
    return found


if __name__ == "__main__":
    run_script(main, settings)
