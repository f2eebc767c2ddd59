"""Each command's settings, and what it does with them. Imports wait until a command runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tst_utils.config.products import DemoConfig, StudyConfig
from tst_utils.config.settings import Settings
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig

if TYPE_CHECKING:
    from tst_utils.evaluation.record import Evaluation


def _start_torch() -> None:
    from tst_utils.runtime import tune_process

    tune_process()


def _show(*paragraphs: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print("\n\n".join(paragraph for paragraph in paragraphs if paragraph), flush=True)


def _show_evaluation(evaluation: "Evaluation", folder: Path) -> None:
    from tst_utils.report.tables import headline_tables
    from tst_utils.report.verdict import verdict

    places = f"Report: {folder / 'report.html'}\nDiagram: {folder / 'figures' / 'reliability.png'}"
    _show(*(table.text() for table in headline_tables(evaluation)), "\n".join(verdict(evaluation)), places)


def train_base(config: BaseConfig) -> None:
    _start_torch()
    from tst_utils import stage1

    run = stage1.train_base(config)
    figures = run.result.validation
    _show(
        f"{run.folder}: kept epoch {run.result.selected_epoch} of {run.result.epochs}, with validation accuracy "
        f"{figures['accuracy']:.2f}, ECE {figures['ece']:.2f} and NLL {figures['nll']:.4f}."
    )


def train_head(config: HeadConfig) -> None:
    _start_torch()
    from tst_utils import stage2
    from tst_utils.errors import some

    head = stage2.train_head(config)
    kept = [info["selection"] for info in head.seed_info().values()]
    means = {name: sum(own["validation"][name] for own in kept) / len(kept) for name in ("accuracy", "ece", "nll")}
    _show(
        f"{head.folder}: the seeds kept epochs {some([own['epoch'] for own in kept], 10)}, with mean validation "
        f"accuracy {means['accuracy']:.2f}, ECE {means['ece']:.2f} and NLL {means['nll']:.4f}."
    )


def evaluate(config: EvalConfig) -> None:
    _start_torch()
    from tst_utils.report.publish import evaluate_and_publish

    _show_evaluation(evaluate_and_publish(config), config.run)


def demo(config: DemoConfig) -> None:
    _start_torch()
    from tst_utils.demo import run_demo

    _show_evaluation(run_demo(config), config.out)


def study(config: StudyConfig) -> None:
    from tst_utils.study.plan import make_plan

    plan = make_plan(config)
    if config.dry_run:
        from tst_utils.study.dry_run import work_table

        _show(work_table(plan).text())
        return
    _start_torch()
    from tst_utils.study.running import run_study

    _show(*run_study(plan), f"Report: {config.out / 'report.html'}")


COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "demo": (DemoConfig, demo),
    "train-base": (BaseConfig, train_base),
    "train-head": (HeadConfig, train_head),
    "evaluate": (EvalConfig, evaluate),
    "study": (StudyConfig, study),
}
