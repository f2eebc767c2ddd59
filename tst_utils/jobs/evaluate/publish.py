"""Evaluate a run, and write the results into it."""

from pathlib import Path

from tst_utils.config.stage_settings import EvalConfig
from tst_utils.evaluation.results import Evaluation, Result
from tst_utils.jobs.evaluate.run_evaluation import evaluate_run
from tst_utils.report.page import Section, check_replaceable, evaluation_section, write_page
from tst_utils.report.verdict import verdict
from tst_utils.storage.files import remove, remove_partial_files, write_csv
from tst_utils.training.run import Run
from tst_utils.training.runtime import runtime
from tst_utils.training.tracking import event_log


def evaluate_and_publish(config: EvalConfig) -> Evaluation:
    with runtime().writing(config.run):
        run = Run.open(config.run)
        check_replaceable(run.folder)
        evaluation = evaluate_run(run, config)

        def publish() -> None:
            remove_partial_files(run.folder)
            section = evaluation_section(evaluation, run)
            write_results(run.folder, evaluation)
            write_page(run.folder, f"Calibration of {evaluation.title}", {"": verdict(evaluation)}, [section])
            log_evaluation(run.events / "evaluation", evaluation, section)

        runtime().on_main(publish)
    return evaluation


def write_results(folder: Path, evaluation: Evaluation) -> None:
    write_csv(folder / "results.csv", [Result._fields, *evaluation.results()])
    evaluation.save(folder / "evaluation.json")


def log_evaluation(folder: Path, evaluation: Evaluation, section: Section) -> None:
    """Replace the folder's events with this evaluation's figures, metrics and hyperparameters."""
    remove(folder)
    with event_log(folder) as log:
        for sheet in section.sheets:
            log.image(f"diagrams/{sheet.name}{'-synthetic' * ('synthetic' in sheet.title)}", sheet.pixels)
    names = {"shift": "shift-synthetic"} if evaluation.shift == "synthetic" else {}
    for row in evaluation.rows:
        metrics = {
            f"results/{names.get(data, data)}/{metric}": row.mean(data, metric)
            for data, figures in row.figures.items()
            for metric in figures
            if "/" not in data and metric != "synthetic"
        }
        with event_log(folder / row.label) as log:
            log.hyperparameters(row.settings | {"row": row.model, "mc_samples": row.mc_samples or 0}, metrics)
