"""The commands that train, evaluate and run studies. Imports wait until a command runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from tst_utils.cli.printing import show, start_torch
from tst_utils.config.job_settings import DemoConfig, StudyConfig
from tst_utils.config.names import locate_dataset
from tst_utils.config.stage_settings import BaseConfig, EvalConfig, HeadConfig
from tst_utils.errors import some

if TYPE_CHECKING:
    from tst_utils.evaluation.results import Evaluation


def _show_evaluation(evaluation: "Evaluation", folder: Path) -> None:
    from tst_utils.report.result_tables import headline_tables
    from tst_utils.report.verdict import verdict

    places = f"Report: {folder / 'report.html'}\nDiagram: {folder / 'figures' / 'reliability.png'}"
    show(*(table.text() for table in headline_tables(evaluation)), "\n".join(verdict(evaluation)), places)


def _check_run(folder: Path) -> None:
    from tst_utils.training.run import Run

    Run.open(folder)


def _validation(figures: dict[str, float]) -> str:
    return f"validation accuracy {figures['accuracy']:.2f}, ECE {figures['ece']:.2f} and NLL {figures['nll']:.4f}"


def train_base(config: BaseConfig) -> None:
    locate_dataset(config.dataset)  # Here, as below, a wrong name need not wait for torch to load.
    start_torch()
    from tst_utils.training.stage1 import train_base as stage1

    run = stage1.train_base(config)
    result = run.result
    show(f"{run.folder}: kept epoch {result.selected_epoch} of {result.epochs}, with {_validation(result.validation)}.")


def train_head(config: HeadConfig) -> None:
    _check_run(config.base)
    start_torch()
    from tst_utils.training.stage2 import train_head as stage2

    head = stage2.train_head(config)
    kept = [info["selection"] for info in head.seed_info().values()]
    means = {name: sum(own["validation"][name] for own in kept) / len(kept) for name in ("accuracy", "ece", "nll")}
    epochs = some([own["epoch"] for own in kept], 10)
    show(f"{head.folder}: the seeds kept epochs {epochs}, with mean {_validation(means)}.")


def evaluate(config: EvalConfig) -> None:
    _check_run(config.run)
    start_torch()
    from tst_utils.jobs.evaluate.publish import evaluate_and_publish

    _show_evaluation(evaluate_and_publish(config), config.run)


def demo(config: DemoConfig) -> None:
    start_torch()
    from tst_utils.jobs.demo import run_demo

    _show_evaluation(run_demo(config), config.out)


def study(config: StudyConfig) -> None:
    from tst_utils.jobs.study.plan import make_plan

    plan = make_plan(config)
    if config.dry_run:
        from tst_utils.jobs.study.dry_run import work_table

        show(work_table(plan).text())
        return
    start_torch()
    from tst_utils.jobs.study.execution import run_study

    show(*run_study(plan), f"Report: {config.out / 'report.html'}")
