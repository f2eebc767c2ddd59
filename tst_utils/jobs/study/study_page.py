"""A study's report: its findings, then the paper's tables, then each base."""

from tst_utils.evaluation.results import Evaluation, Result
from tst_utils.jobs.study.comparison import (
    Findings,
    agreement_sentence,
    choices,
    chosen_setting_table,
    published_figure,
    published_table,
)
from tst_utils.jobs.study.plan import Plan, PlannedBase
from tst_utils.report.content import Page, Section, Topic
from tst_utils.report.diagrams import RELIABILITY_KEY, before_and_after
from tst_utils.report.evaluation_page import METRICS_KEY, evaluation_section, run_topics
from tst_utils.report.page import write_page
from tst_utils.report.table import Table
from tst_utils.report.verdict import clean_sentences, featured, finding, verdict
from tst_utils.scripts.evaluate import log_evaluation, training_curves
from tst_utils.storage.files import write_atomically, write_csv
from tst_utils.training.run import Run


def _heading(base: PlannedBase) -> str:
    return f"{base.name}: {base.config.model} on {base.config.dataset}"


def _choice(plan: Plan, base: PlannedBase, evaluation: Evaluation) -> tuple[list[str], list[Table]]:
    """Both are empty where the study chooses nothing."""
    setting = plan.study.choose
    if not setting or not (groups := choices(base, evaluation, setting)):
        return [], []
    sentence = f"Validation NLL chooses {'; '.join(group[0].label for group in groups)}."
    return [sentence], [chosen_setting_table(base, groups, setting)]


def _base_section(plan: Plan, base: PlannedBase, evaluation: Evaluation, choice_tables: list[Table]) -> Section:
    """It also logs the base's figures to its run."""
    run = Run.open(base.config.folder) if base.config.folder.exists() else None
    topics = run_topics(evaluation)
    topics[0].sentences = clean_sentences(evaluation)
    topics[0].tables[:0] = choice_tables
    if base is not plan.bases[0]:  # Its charts lead the page.
        topics[0].charts = before_and_after(evaluation.rows[0], featured(evaluation))
    section = evaluation_section(evaluation, topics, training_curves(run, evaluation) if run else ())
    section.title, section.folder = _heading(base), base.name
    if run:
        log_evaluation(run.events / f"study-{plan.study.name}", evaluation, section)
    return section


def _warnings(evaluations: dict[str, Evaluation]) -> list[str]:
    """Each once, with its bases unless it is of all."""
    bases_of: dict[str, list[str]] = {}
    for name, evaluation in evaluations.items():
        for warning in dict.fromkeys(evaluation.warnings):
            bases_of.setdefault(warning, []).append(name)
    return [
        warning if len(names) == len(evaluations) else f"{', '.join(names)}: {warning}"
        for warning, names in bases_of.items()
    ]


def _banner(plan: Plan) -> list[str]:
    if changes := "; ".join(plan.overrides):
        return [f"This study is shrunk or changed, so it does not reproduce the study as written: {changes}."]
    return []


def write_study_report(plan: Plan) -> list[str]:
    """Returns the paragraphs to print."""
    study, evaluations = plan.study, {base.name: Evaluation.load(plan.evaluation_file(base)) for base in plan.bases}
    findings = Findings(plan, evaluations)
    tables = [table for number in study.tables if (table := published_table(findings, number))]
    sheets = [sheet for number in study.figures if (sheet := published_figure(findings, number))]
    page = Page(study.title, _banner(plan) + _warnings(evaluations), {}, [], METRICS_KEY)
    if tables or sheets:
        page.sections.append(Section(topics=[Topic("Beside the paper", tables=tables, sheets=sheets)]))
    shown, paragraphs = list(tables), []
    for base in plan.bases:
        evaluation = evaluations[base.name]
        chosen, choice_tables = _choice(plan, base, evaluation)
        section = _base_section(plan, base, evaluation, choice_tables)
        page.sections.append(section)
        page.answers[section.title] = [*chosen, finding(evaluation)]
        paragraphs.append("\n".join([section.title, *chosen, *verdict(evaluation)]))
        if not tables:
            shown += section.topics[0].tables
    page.answers["Against the paper"] = [agreement_sentence(table) for table in tables]
    name, first = next(iter(evaluations.items()))
    page.charts = before_and_after(first.rows[0], featured(first))
    page.caption = f"On the {first.images['test']:,} test images of {name}. {RELIABILITY_KEY}"

    folder = plan.out / "reports" / study.name
    write_page(folder, page)
    results = [(name, *result) for name, evaluation in evaluations.items() for result in evaluation.results()]
    write_csv(folder / "results.csv", [("base", *Result._fields), *results])
    write_atomically(plan.out / "report.html", (folder / "report.html").read_bytes())
    return [*_banner(plan), *paragraphs, *(table.text() for table in shown), f"Tables and figures: {folder}"]
