"""The commands that train, evaluate and run studies. Imports wait until a command runs."""

from pathlib import Path

from tst_utils.cli.startup import start_runtime
from tst_utils.config.commands import DemoConfig, StudyConfig
from tst_utils.config.names import locate_dataset
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import show


def _check_run(folder: Path) -> None:
    from tst_utils.training.run import Run

    Run.open(folder)


def stage1(config: BaseConfig) -> None:
    locate_dataset(config.dataset)  # Here, as below, a wrong name need not wait for torch to load.
    config.with_located_code()
    runtime = start_runtime()
    from tst_utils.scripts.train_base import main

    main(config, runtime)


def stage2(config: HeadConfig) -> None:
    config.with_located_code()
    _check_run(config.base)
    runtime = start_runtime()
    from tst_utils.scripts.train_head import main

    main(config, runtime)


def evaluate(config: EvalConfig) -> None:
    config.with_located_code()
    _check_run(config.run)
    runtime = start_runtime()
    from tst_utils.scripts.evaluate import main

    main(config, runtime)


def demo(config: DemoConfig) -> None:
    from tst_utils.report.html import check_replaceable

    check_replaceable(config.out)  # Not only after training.
    runtime = start_runtime()
    from tst_utils.cli.tour import ship
    from tst_utils.commands.demo import run_demo

    run_demo(config, runtime)
    ship(config, runtime)


def study(config: StudyConfig) -> None:
    from tst_utils.commands.study_plan import make_plan

    plan = make_plan(config)
    if config.dry_run:
        from tst_utils.commands.study_dry_run import work_table

        show(work_table(plan).text())
        return
    runtime = start_runtime()
    from tst_utils.commands.study import run_study

    show(*run_study(plan, runtime), f"Report: {config.out / 'report.html'}")
