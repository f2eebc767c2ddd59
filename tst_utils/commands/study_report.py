"""A study's report: its findings, the paper's tables beside ours, and then each base."""

from dataclasses import dataclass, replace

from tst_utils.commands.study_plan import Plan, PlannedBase
from tst_utils.commands.study_spec import Exhibit, PublishedRow, published
from tst_utils.evaluation.results import Evaluation, Result, Row
from tst_utils.metrics.scores import metric_named
from tst_utils.registry import TEMPERATURE
from tst_utils.report.diagrams import RELIABILITY_KEY, before_and_after
from tst_utils.report.evaluation_page import METRICS_KEY, evaluation_section, run_topics
from tst_utils.report.figures import reliability_sheet
from tst_utils.report.html import Page, Section, Topic, write_page
from tst_utils.report.sheet import Sheet
from tst_utils.report.tables import Cell, Number, Table, figure_cell, shift_name, thin_bin_note
from tst_utils.report.verdict import clean_sentences, featured, finding, verdict
from tst_utils.scripts.evaluate import log_evaluation, training_curves
from tst_utils.storage.files import write_atomically, write_csv
from tst_utils.training.run import Run

# A study's results beside the published ones, and its choice on validation.


TRUNCATED = "temperature-truncated"


@dataclass(frozen=True)
class Findings:
    plan: Plan
    evaluations: dict[str, Evaluation]
    """By the base's name."""

    def ours(self, theirs: PublishedRow) -> tuple[Evaluation, Row] | None:
        for base in self.plan.bases:
            evaluation = self.evaluations[base.name]
            row = evaluation.row(base.renamed.get(theirs.model, theirs.model), theirs.mc_samples)
            if base.signature == theirs.base and row:
                return evaluation, row
        return None


def _column_title(column: str, shift: str | None) -> str:
    data, metric = column.split("/")
    name = metric if metric == "accuracy" else metric.upper()
    prefix = {
        "test": "",
        "train": "train ",
        "ood": "OOD ",
        "shift": "synthetic shift " if shift == "synthetic" else "shift ",
    }
    title = prefix[data] + name
    return title[0].upper() + title[1:]


def _mark(exhibit: Exhibit, row: PublishedRow, column: str) -> str:
    def applies(target: str | None) -> bool:
        return target == column or (target is None and column != "label")

    misprinted = any(row.label in misprint.rows and applies(misprint.column) for misprint in exhibit.misprints)
    return "‡" if misprinted else ""


def _compared(row: Row, column: str, printed: str | None, mark: str) -> list[Cell]:
    data, metric = column.split("/")
    ours = figure_cell(row, data, metric)
    if printed is None:
        return [ours, "", ""]
    value, _, error = printed.partition(" ± ")
    places = max(len(part.partition(".")[2]) for part in (value, error))
    theirs = Number(float(value), places, float(error) if error else None, mark=mark, unit=metric_named(metric).unit)
    if not isinstance(ours, Number):
        return [ours, theirs, ""]
    return [ours, theirs, Number(ours.value - theirs.value, ours.digits, signed=True, unit=ours.unit)]


def published_table(findings: Findings, number: int) -> Table | None:
    exhibit, shift = published("tables")[number], None
    rows: list[list[Cell]] = []
    shown: set[str] = set()
    for printed in exhibit.rows:
        lines = [(printed.label + _mark(exhibit, printed, "label"), printed)]
        if printed.model == TRUNCATED:
            converged = replace(printed, model=TEMPERATURE, figures=(None,) * len(exhibit.columns))
            lines = [(f"{printed.label} (published fit)", printed), (f"{printed.label} (converged)", converged)]
        for label, line in lines:
            if found := findings.ours(line):
                evaluation, row = found
                shift = evaluation.shift
                shown.add(line.label)
                cells: list[Cell] = [label]
                for column, figure in zip(exhibit.columns, line.figures, strict=True):
                    cells += _compared(row, column, figure, _mark(exhibit, line, column))
                rows.append(cells)
    if not rows:
        return None
    header = ["Model"]
    for column in exhibit.columns:
        title = _column_title(column, shift)
        header += [title, f"{title.removeprefix('Synthetic ')}, paper", f"{title}, difference"]
    notes = [f"‡ {misprint.note}" for misprint in exhibit.misprints if shown & set(misprint.rows)]
    notes += thin_bin_note(rows) + ([exhibit.note] if exhibit.note else [])
    if "ood/auroc" in exhibit.columns:
        notes.append("OOD detection is by the largest probability.")
    if findings.plan.overrides:
        notes.append("Our figures come from a shrunk or changed study, not from the paper's setting.")
    return Table(f"table-{number}", f"Table {number}: {exhibit.title}", header, rows, notes)


def agreement_sentence(table: Table) -> str:
    """The largest differences in a `published_table`. Figures that are marked as misprints do not count."""
    gaps = []
    for title, column in (("accuracy", "Accuracy"), ("ECE", "ECE"), ("ECE under shift", "Shift ECE")):
        if column not in table.header:
            continue
        position = table.header.index(column)
        differences = [
            abs(difference.value)
            for paper, difference in (row[position + 1 : position + 3] for row in table.rows)
            if isinstance(difference, Number) and isinstance(paper, Number) and not paper.mark
        ]
        if differences:
            gaps.append(f"{max(differences):.2f} points in {title}")
    name = table.title.partition(":")[0]
    if not gaps:
        return f"{name} has no accuracy or ECE that ours can be held against."
    return f"Our figures differ from {name} by up to {' and '.join(gaps)}."


def published_figure(findings: Findings, number: int) -> Sheet | None:
    exhibit = published("figures")[number]
    found = [(printed.label, *ours) for printed in exhibit.rows if (ours := findings.ours(printed))]
    panels = [(f"{label}\ntest set", row, "test") for label, _, row in found]
    panels += [
        (f"{label}\n{shift_name(evaluation)}", row, "shift") for label, evaluation, row in found if evaluation.shift
    ]
    return reliability_sheet(f"figure-{number}", f"Figure {number}: {exhibit.title}", panels) if panels else None


def choices(base: PlannedBase, evaluation: Evaluation, setting: str) -> list[list[Row]]:
    """Groups of rows that differ in `setting` alone, each with the lowest validation NLL first."""
    groups: dict[str, list[Row]] = {}
    free = {setting, "name"}
    if setting == "epochs":
        free.add("views")
    for head in base.heads:
        others = [value for name, value in head.to_dict().items() if name not in free]
        for row in evaluation.rows:
            if row.model == head.label:
                groups.setdefault(repr([others, row.mc_samples]), []).append(row)
    return [sorted(rows, key=lambda row: row.mean("val", "nll")) for rows in groups.values()]


def chosen_setting_table(base: PlannedBase, groups: list[list[Row]], setting: str) -> Table:
    columns = {
        "Validation NLL": ("val", "nll"),
        "Accuracy": ("test", "accuracy"),
        "ECE": ("test", "ece"),
        "NLL": ("test", "nll"),
    }
    rows: list[list[Cell]] = [
        [row.label, "chosen" if row is group[0] else "", *(figure_cell(row, *key) for key in columns.values())]
        for group in groups
        for row in group
    ]
    title, tags = f"{base.name}: {setting} chosen by validation NLL", {group[0].label: "" for group in groups}
    return Table(f"choice-{base.name}", title, ["Model", "Choice", *columns], rows, tags=tags)


# A study's report: its findings, then the paper's tables, then each base.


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
