"""The table of `tst` commands. A command's module, and torch with it, is imported only once its flags are checked."""

import pkgutil
from pathlib import Path

from tst_utils.commands.startup import start_runtime
from tst_utils.config import commands, stages
from tst_utils.config.names import locate_dataset
from tst_utils.config.options import Settings
from tst_utils.console import show, size_on_disk

COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "demo": (commands.DemoConfig, "tst_utils.cli.demo:main"),
    "train-base": (stages.BaseConfig, "tst_utils.cli.commands:train_base"),
    "train-head": (stages.HeadConfig, "tst_utils.cli.commands:train_head"),
    "evaluate": (stages.EvalConfig, "tst_utils.cli.commands:evaluate"),
    "compare": (stages.CompareConfig, "tst_utils.commands.compare:main"),
    "study": (commands.StudyConfig, "tst_utils.cli.commands:study"),
    "calibrate": (commands.CalibrateConfig, "tst_utils.commands.calibrate:main"),
    "predict": (commands.PredictConfig, "tst_utils.commands.predict:main"),
    "serve": (commands.ServeConfig, "tst_utils.commands.serve:main"),
    "check": (commands.CheckConfig, "tst_utils.commands.check:main"),
    "export": (commands.ExportConfig, "tst_utils.commands.export:main"),
    "push": (commands.PushConfig, "tst_utils.commands.push:main"),
    "features": (commands.FeaturesConfig, "tst_utils.commands.features:main"),
    "score": (commands.ScoreConfig, "tst_utils.commands.score:main"),
    "cache": (commands.CacheConfig, "tst_utils.cli.commands:cache"),
}


def _run_script(name: str, config: Settings, run: Path | None = None) -> None:
    """Run one of the three scripts. A wrong name of code or of a run need not wait for torch to load."""
    config.with_located_code()
    if run:
        from tst_utils.training.run import Run

        Run.open(run)
    runtime = start_runtime()
    pkgutil.resolve_name(f"tst_utils.scripts.{name}:main")(config, runtime)


def train_base(config: stages.BaseConfig) -> None:
    locate_dataset(config.dataset)
    _run_script("train_base", config)


def train_head(config: stages.HeadConfig) -> None:
    _run_script("train_head", config, config.base)


def evaluate(config: stages.EvalConfig) -> None:
    _run_script("evaluate", config, config.run)


def study(config: commands.StudyConfig) -> None:
    from tst_utils.commands.study_plan import make_plan

    plan = make_plan(config)
    if config.dry_run:
        from tst_utils.commands.study import work_table

        show(work_table(plan).text())
        return
    runtime = start_runtime()
    from tst_utils.commands.study import run_study

    show(*run_study(plan, runtime), f"Report: {config.out / 'report.html'}")


def cache(config: commands.CacheConfig) -> None:
    from tst_utils.storage.cache import KINDS, cache_root, entries, prune

    root = cache_root(config.cache_dir)
    most = None if config.max_gb is None else config.max_gb * 1e9
    removed = prune(root, most, None if config.unused_days is None else config.unused_days * 86400)
    present = entries(root)
    groups = {kind: [entry for entry in present if entry.path.parent.name == kind] for kind in KINDS}
    groups["total"] = present
    if removed:
        groups["removed"] = removed
    lines = []
    for name, group in groups.items():
        size = size_on_disk(sum(entry.size for entry in group))
        lines.append(f"{name:<10}{size:>10}  in {len(group)} entries")
    show("\n".join([str(root), *lines]))
