"""Run a study's unfinished steps, and write its report."""

import shutil
from dataclasses import replace

from tst_utils.config.names import OOD_SETS, locate_dataset
from tst_utils.data.shift import official_sets
from tst_utils.evaluation.results import Evaluation, Result
from tst_utils.jobs.evaluate.publish import log_evaluation
from tst_utils.jobs.evaluate.run_evaluation import evaluate_run
from tst_utils.jobs.study.comparison import Findings, choice_table, choices, published_figure, published_table
from tst_utils.jobs.study.finished import access_for, evaluation_inputs, is_finished
from tst_utils.jobs.study.plan import Plan, PlannedBase
from tst_utils.report.page import Section, check_own_page, check_replaceable, evaluation_section, write_page
from tst_utils.report.verdict import verdict
from tst_utils.storage.files import atomic_path, write_atomically, write_csv
from tst_utils.storage.ownership import STUDY, check_owner
from tst_utils.system.console import say
from tst_utils.training.run import Run
from tst_utils.training.run_images import TRAINED_ON
from tst_utils.training.runtime import runtime
from tst_utils.training.stage1.train_base import train_base
from tst_utils.training.stage2.train_head import train_head


def run_study(plan: Plan) -> list[str]:
    """Returns the paragraphs to print."""
    world = runtime()
    check_owner(plan.out, STUDY)
    check_replaceable(plan.out / "reports" / plan.study.name)
    check_own_page(plan.out / "report.html")
    distinct = {base.key: base for base in plan.bases}.values()  # Overrides can make two bases one.
    left = [base for base in distinct if not is_finished(plan, base)]
    for base in left:
        _check_data(base)
    for position, base in enumerate(left, 1):
        say(f"Base {position} of {len(left)}: {base.name}, in {base.config.folder}")
        _run_base(plan, base)
    return world.on_main(lambda: _write_report(plan))


def _check_data(base: PlannedBase) -> None:
    """Fetch or miss every data set now, not after days of training."""
    config, evaluation = base.config, base.evaluation
    access = access_for(base)
    access.sources(config.dataset)
    for name in sorted(set(evaluation.ood) - {"auto", "none"}):
        access.ood_source(locate_dataset(name, OOD_SETS))
    if evaluation.shift == "official":
        official_sets(config.dataset, evaluation.corruptions, access, may_download=True)


def _adopt(base: PlannedBase) -> None:
    """Copy the trained base, so that the study's heads never touch the user's run."""
    if base.adopted_run and not base.config.folder.exists():
        wanted = ("config.yaml", "split.npz", TRAINED_ON, "model.safetensors", "model", "tensorboard/base")
        with atomic_path(base.config.folder) as scratch:
            scratch.mkdir()
            for name in wanted:
                if (source := base.adopted_run / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, scratch / name)


def _run_base(plan: Plan, base: PlannedBase) -> None:
    world = runtime()
    if base.adopted_run:
        world.on_main(lambda: _adopt(base))
    else:
        train_base(base.config)
    for head in base.heads:
        train_head(replace(head, data_dir=base.evaluation.data_dir, cache_dir=base.evaluation.cache_dir))
    with world.writing(base.config.folder):
        evaluation = evaluate_run(Run.open(base.config.folder), base.evaluation)
        evaluation.inputs = evaluation_inputs(base)
        world.on_main(lambda: evaluation.save(plan.evaluation_file(base)))


def _write_report(plan: Plan) -> list[str]:
    study = plan.study
    findings = Findings(plan, {base.name: Evaluation.load(plan.evaluation_file(base)) for base in plan.bases})
    tables = [table for number in study.tables if (table := published_table(findings, number))]
    sheets = [sheet for number in study.figures if (sheet := published_figure(findings, number))]
    sections = [Section("Beside the paper", tables=tables, sheets=sheets)] if tables or sheets else []
    shown, summary = list(tables), {}
    for base in plan.bases:
        evaluation = findings.evaluations[base.name]
        run = Run.open(base.config.folder) if base.config.folder.exists() else None
        heading = f"{base.name}: {base.config.model} on {base.config.dataset}"
        section = evaluation_section(evaluation, run, heading, base.name)
        summary[heading] = verdict(evaluation)
        if study.choose and (groups := choices(base, evaluation, study.choose)):
            section.tables.insert(0, choice_table(base, groups, study.choose))
            summary[heading].insert(0, f"Validation NLL chooses {'; '.join(group[0].label for group in groups)}.")
        shown += [] if tables else section.tables[: 2 if study.choose else 1]
        sections.append(section)
        if run:
            log_evaluation(run.events / f"study-{study.name}", evaluation, section)

    changes = "; ".join(plan.overrides)
    banner = f"This study is shrunk or changed, so it does not reproduce the study as written: {changes}." * bool(
        changes
    )
    folder = plan.out / "reports" / study.name
    write_page(folder, study.title, summary, sections, banner)
    results = [(name, *result) for name, evaluation in findings.evaluations.items() for result in evaluation.results()]
    write_csv(folder / "results.csv", [("base", *Result._fields), *results])
    write_atomically(plan.out / "report.html", (folder / "report.html").read_bytes())
    sentences = ("\n".join([heading, *lines]) for heading, lines in summary.items())
    return [banner, *(table.text() for table in shown), *sentences, f"Tables and figures: {folder}"]
