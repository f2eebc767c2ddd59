"""`tst compare`: evaluate runs, take those that differ only in their seed as one base, and write one table."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tst_utils.commands.startup import start_runtime
from tst_utils.config.names import check_ood, printable, setting_label
from tst_utils.config.stages import BaseConfig, CompareConfig
from tst_utils.console import ignore, say, show, warn
from tst_utils.errors import TstError
from tst_utils.evaluation.comparison import Comparison, Reference, SeededBase, model_names, results_of, warnings_of
from tst_utils.evaluation.deep_ensemble import evaluate_ensemble
from tst_utils.evaluation.run_models import usable_heads
from tst_utils.registry import BACKBONES, LOSSES
from tst_utils.report.comparison import comparison_section, comparison_sentences
from tst_utils.report.figures import reliability_figure, row_reliability
from tst_utils.report.html import Page, write_page
from tst_utils.report.pages import METRICS_KEY
from tst_utils.report.tables import Cell, Table
from tst_utils.scripts.evaluate import check_requests, evaluate_run
from tst_utils.storage.files import digest, write_csv, writing
from tst_utils.storage.ownership import COMPARISON, check_owner
from tst_utils.storage.provenance import Provenance
from tst_utils.training.run import INCIDENTAL, Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.stored_head import StoredHead

Bases = dict[str, list[Run]]
"""By a base's name, its runs in the order of their seeds."""


def main(config: CompareConfig) -> None:
    check_owner(config.out, COMPARISON)
    runs = open_runs(config.runs)
    bases, runtime = grouped(runs), start_runtime()
    heads = [name for of_base in bases.values() for name in _checked_heads(of_base, config)]
    reference = Reference.parse(config.reference, list(bases), model_names(config.calibrators, heads))
    with writing(config.out, runtime):
        comparison = Comparison([_evaluated(name, own, config, runtime) for name, own in bases.items()], reference)
        paragraphs = runtime.on_main(lambda: _write(config.out, comparison, bases))
    show(*paragraphs, f"Tables: {config.out / 'tables'}\nReport: {config.out / 'report.html'}")


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """Finished runs of different models on the same test images."""
    runs = list(map(Run.open, folders))
    by_weights: dict[str, Run] = {}
    for run in runs:
        if (twin := by_weights.setdefault(run.weights_digest, run)) is not run:
            raise TstError(f"{twin.folder} and {run.folder} hold the same weights. Name only one of them.")
        if not run.has_test_images_of(runs[0]):
            raise TstError(
                f"{runs[0].folder} and {run.folder} have different test images, so their figures cannot be compared. "
                "Compare runs with the same --dataset, --limit and --split-seed."
            )
    return runs


# From runs to bases.


def grouped(runs: Sequence[Run]) -> Bases:
    """The runs of each base. Where the settings do not tell runs apart, as with a copied script, their folders do."""
    groups = []
    for alike in _split(runs, _identity):
        groups += [alike] if _has_distinct_seeds(alike) else _split(alike, _folder_without_seed)
    for group in groups:
        if not _has_distinct_seeds(group):
            raise TstError(
                f"{', '.join(str(run.folder) for run in group)} have the same settings and names, and a seed twice. "
                "If they are different methods, give their folders different names."
            )
    names = _names([group[0] for group in groups])
    return {name: sorted(group, key=lambda run: run.config.seed) for name, group in zip(names, groups, strict=True)}


def _split(runs: Sequence[Run], key: Callable[[Run], str]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _has_distinct_seeds(runs: Sequence[Run]) -> bool:
    return len({run.config.seed for run in runs}) == len(runs)


def _settings(config: BaseConfig) -> dict[str, Any]:
    """The settings that tell bases apart, without the places of files."""
    ignored = (*INCIDENTAL, "seed", "dataset", "images", "init_weights")
    values = {name: value for name, value in config.to_dict().items() if name not in ignored}
    return values | {"model": BACKBONES.label(config.model), "loss": LOSSES.label(config.loss)}


def _identity(run: Run) -> str:
    return digest(_settings(run.config), run.code, run.init_weights_digest, run.split["train"])


def _folder_without_seed(run: Run) -> str:
    """The folder's name without the seed at its end, as in idea-seed2, or its parent's name if that leaves nothing."""
    folder = run.folder.absolute()
    return printable(
        re.sub(rf"[-_.]?(seed|(?<![a-z])s)?[-_=]?{run.config.seed}$", "", folder.name) or folder.parent.name
    )


def _names(runs: Sequence[Run]) -> list[str]:
    """For each base, its loss and the other settings by which it stands out. Failing that, its folder's name."""
    settings = [_settings(run.config) for run in runs]
    varying = [
        name for name in settings[0] if name != "loss" and any(own[name] != settings[0][name] for own in settings)
    ]
    names = []
    for run, own in zip(runs, settings, strict=True):
        config = run.config
        usual = _settings(BaseConfig(dataset=config.dataset, model=config.model, recipe=config.recipe).resolved())
        shown = [name for name in varying if name in ("model", "recipe") or own[name] != usual[name]]
        names.append("-".join([own["loss"], *(setting_label(name, own[name]) for name in shown)]))
    names = [
        _folder_without_seed(run) if names.count(name) > 1 else name for run, name in zip(runs, names, strict=True)
    ]
    return [f"{name}-{names[: at + 1].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)]


def _checked_heads(runs: Sequence[Run], config: CompareConfig) -> list[str]:
    """The names of a base's heads. Whatever would fail after the long work, or pool unlike heads, is refused now."""
    known: dict[str, StoredHead] = {}
    for run in runs:
        evaluation = config.for_run(run.folder)
        check_ood(run.config.dataset, config.ood)
        run.model_code(config.trust)
        heads = usable_heads(run, evaluation, config.trust, ignore)
        check_requests(run, evaluation, heads)
        for head in (usable.stored for usable in heads):
            first = known.setdefault(head.name, head)
            origin = Provenance(first.config, first.code)
            if changes := Provenance(head.config, head.code).changes_since(origin, (*INCIDENTAL, "base", "seeds")):
                raise TstError(
                    f"{head.folder} differs from {first.folder}: {'; '.join(changes.settings or changes.code)}. "
                    "To average a head over the seeds, train it alike on each. Or leave it out with --heads."
                )
    return list(known)


# Evaluating and writing.


def _evaluated(name: str, runs: Sequence[Run], config: CompareConfig, runtime: Runtime) -> SeededBase:
    of_seeds = {}
    for run in runs:
        say(f"{name}, seed {run.config.seed}: {run.folder}")
        with writing(run.folder, runtime) if config.save_predictions else nullcontext():
            of_seeds[run.config.seed] = evaluate_run(run, config.for_run(run.folder), runtime, config.trust)
    if len(runs) == 1:
        return SeededBase(name, of_seeds)
    return SeededBase(name, of_seeds, evaluate_ensemble(runs, config.for_run(runs[0].folder), runtime, config.trust))


def _write(out: Path, comparison: Comparison, bases: Mapping[str, Sequence[Run]]) -> list[str]:
    """Write the report, and return the paragraphs to print."""
    section, sentences = comparison_section(comparison), comparison_sentences(comparison)
    rows: list[list[Cell]] = [
        [name, str(run.config.seed), printable(run.folder.absolute().name)] for name in bases for run in bases[name]
    ]
    section.tables.append(Table("runs", "The runs of each base", ["Base", "Seed", "Run"], rows))
    charts = [row_reliability(f"{own.base}/{own.row.label}", own.row) for own in comparison.rows]
    section.figures.append(reliability_figure("reliability", "Reliability on the test set", charts))
    page = Page(
        f"Comparison of {', '.join(bases)}",
        warnings_of(comparison.bases),
        {"The finding": sentences},
        [section],
        METRICS_KEY,
    )
    write_csv(out / "results.csv", results_of(comparison.bases))
    write_page(out, page)
    for base in comparison.bases:
        for line in base.missing_heads():
            warn(f"{base.name}: {line}")
    return ["\n".join(sentences), *(table.text() for table in section.topics[0].tables)]
