"""A study's report: its findings, the bases side by side, the paper's tables beside ours, and then each base."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

from tst_utils.commands.study_file import Values, published
from tst_utils.commands.study_plan import Plan, PlannedBase
from tst_utils.dashboard import log_evaluation
from tst_utils.evaluation.comparison import Comparison, Reference, SeededBase, results_of, warnings_of
from tst_utils.evaluation.results import Evaluation, Row, TrainingCurves
from tst_utils.metrics.scores import metric_named
from tst_utils.registry import TEMPERATURE
from tst_utils.report.comparison import comparison_section, comparison_sentences
from tst_utils.report.drawing import Figure
from tst_utils.report.figures import RELIABILITY_KEY, before_and_after, reliability_figure, row_reliability
from tst_utils.report.html import Page, Section, Topic, write_page
from tst_utils.report.pages import WITH_MCE, evaluation_section, run_topics
from tst_utils.report.tables import Cell, Number, Table, figure_cell, shift_name, thin_bin_note
from tst_utils.report.verdict import clean_sentences, featured, finding, verdict
from tst_utils.scripts.evaluate import training_curves
from tst_utils.storage.files import write_atomically, write_csv
from tst_utils.training.run import Run

TRUNCATED = "temperature-truncated"

Evaluations = dict[str, Evaluation]
"""Each run's evaluation, by its name."""


def write_study_report(plan: Plan) -> list[str]:
    """Write the report from the stored evaluations, and return the paragraphs to print."""
    study, folder, groups = plan.study, plan.out / "reports" / plan.study.name, plan.groups
    evaluations = {base.name: Evaluation.load(plan.evaluation_file(base)) for base in plan.bases}
    bases = [_seeded_base(plan, name, seeds, evaluations) for name, seeds in groups.items()]
    keys = [[seed.key for seed in seeds] for seeds in groups.values()]
    distinct = [base for position, base in enumerate(bases) if keys.index(keys[position]) == position]

    # By heading, the page's first sentences, and the fuller ones that are printed.
    answers: dict[str, list[str]] = {}
    comparisons = _comparisons(plan, distinct)
    for tag, comparison in comparisons.items():
        answers[f"{tag}: the comparison" if tag else "The comparison"] = comparison_sentences(comparison)
    covered = [base.name for comparison in comparisons.values() for base in comparison.bases]
    if len(distinct) > 1 and (alone := [base.name for base in distinct if base.name not in covered]):
        answers["Not compared"] = [f"No other base has the same test, shifted and OOD images as {' or '.join(alone)}."]
    compared, printed = [comparison_section(own, tag) for tag, own in comparisons.items()], dict(answers)

    sections = {}
    for base in distinct:
        planned = groups[base.name][0]
        choices = _alternatives(planned, base.summary, study.choose) if study.choose else []
        chosen = [f"Validation NLL chooses {'; '.join(group[0].label for group in choices)}."] if choices else []
        section = sections[base.name] = _base_section(plan, planned, base, choices)
        answers[section.title] = chosen if base.ensemble else [*chosen, finding(base.first)]
        printed[section.title] = chosen if base.ensemble else [*chosen, *verdict(base.first)]

    tables = [table for number in study.tables if (table := _published_table(plan, evaluations, number))]
    figures = [figure for number in study.figures if (figure := _published_figure(plan, evaluations, number))]
    paper = [Section(topics=[Topic("Beside the paper", tables=tables, figures=figures)])] if tables or figures else []
    answers["Against the paper"] = list(map(_agreement_sentence, tables))
    page = Page(
        study.title,
        _overrides_warning(plan) + warnings_of(bases),
        answers,
        [*compared, *paper, *sections.values()],
        WITH_MCE,
    )
    if len(plan.bases) == 1:
        first = bases[0].first
        page.charts = before_and_after(first.rows[0], featured(first))
        page.caption = f"On the {first.images['test']:,} test images of {bases[0].name}. {RELIABILITY_KEY}"

    write_page(folder, page)
    write_csv(folder / "results.csv", results_of(bases))
    write_atomically(plan.out / "report.html", (folder / "report.html").read_bytes())
    for planned in plan.bases:
        if (run := Run.find(planned.config.folder)) and run.trained:
            pictures = sections[planned.name].pngs_in(folder) if planned.name in sections else []
            log_evaluation(run, f"study-{study.name}", evaluations[planned.name], pictures)

    leading = [*compared, *paper] or list(sections.values())
    shown = [table.text() for section in leading for table in section.topics[0].tables]
    paragraphs = ["\n".join([heading, *sentences]) for heading, sentences in printed.items() if sentences]
    return [*_overrides_warning(plan), *paragraphs, *shown, f"Tables and figures: {folder}"]


def _seeded_base(plan: Plan, name: str, seeds: Sequence[PlannedBase], evaluations: Evaluations) -> SeededBase:
    ensemble = Evaluation.load(plan.ensemble_file(seeds)) if len(seeds) > 1 else None
    return SeededBase(name, {base.config.seed: evaluations[base.name] for base in seeds}, ensemble)


def _comparisons(plan: Plan, bases: Sequence[SeededBase]) -> dict[str, Comparison]:
    """A comparison for each set of images that several runs were measured on. If there are more, by its first base."""
    alike: list[list[SeededBase]] = []
    for base in bases:
        if found := [others for others in alike if _has_same_images(plan, others[0], base)]:
            found[0].append(base)
        else:
            alike.append([base])
    comparisons = {}
    for own in alike:
        if len(own) > 1 or own[0].ensemble:
            names = [base.name for base in own]
            reference = plan.reference or Reference.parse(None, names, ())
            if reference.base not in (None, *names):
                reference = reference._replace(base=names[0])
            comparisons[names[0]] = Comparison(own, reference)
    return {name if len(comparisons) > 1 else "": comparison for name, comparison in comparisons.items()}


def _has_same_images(plan: Plan, one: SeededBase, other: SeededBase) -> bool:
    """Whether two bases have the same test, shifted and OOD images. If a run is gone, its settings must tell."""
    measured, runs = [], []
    for base in (one, other):
        planned, evaluation = plan.groups[base.name][0], base.first
        sets = {data: images for data, images in evaluation.images.items() if data not in ("train", "val")}
        config = planned.config
        measured.append((sets, evaluation.shift, evaluation.bins, config.dataset, config.limit, config.split_seed))
        runs.append(Run.find(config.folder))
    if runs[0] and runs[1]:
        return measured[0][:3] == measured[1][:3] and runs[0].has_test_images_of(runs[1])
    return measured[0] == measured[1]


def _overrides_warning(plan: Plan) -> list[str]:
    if changes := "; ".join(plan.overrides):
        consequence = ", so it does not reproduce the paper's" if plan.study.tables or plan.study.figures else ""
        return [f"This study is shrunk or changed{consequence}: {changes}."]
    return []


def _base_section(plan: Plan, planned: PlannedBase, base: SeededBase, choices: list[list[Row]]) -> Section:
    """A base's topics, led by the choice if the study makes one. Each table's title starts with the base's name."""
    evaluation, curves = base.summary, list[TrainingCurves]()
    topics: list[Topic] = []  # Of several seeds, the comparison has said what can be said.
    if len(base.of_seeds) == 1:
        run = Run.find(planned.config.folder)
        topics, curves = run_topics(evaluation), training_curves(run, evaluation) if run else []
        topics[0].sentences = clean_sentences(evaluation)
        if len(plan.bases) > 1:  # Else its charts lead the page.
            topics[0].charts = before_and_after(evaluation.rows[0], featured(evaluation))
    if choices:
        topics = topics or [Topic("The choice")]
        topics[0].tables.insert(0, _choice_table(planned, choices, str(plan.study.choose)))
    section = evaluation_section(evaluation, topics, curves)
    for tables in (section.tables, *(topic.tables for topic in topics)):
        tables[:] = [replace(table, title=f"{base.name}: {table.title}") for table in tables]
    return replace(section, title=f"{base.name}: {planned.config.model} on {planned.config.dataset}", folder=base.name)


def _alternatives(base: PlannedBase, evaluation: Evaluation, setting: str) -> list[list[Row]]:
    """Groups of rows that differ in `setting` alone, each with the lowest validation NLL first."""
    groups: dict[str, list[Row]] = {}
    free = {setting, "name", "views"} if setting == "epochs" else {setting, "name"}
    for head in base.heads:
        others = [value for name, value in head.to_dict().items() if name not in free]
        for row in evaluation.rows:
            if row.model == head.label:
                groups.setdefault(repr([others, row.mc_samples]), []).append(row)
    return [sorted(rows, key=lambda row: row.mean("val", "nll")) for rows in groups.values()]


def _choice_table(base: PlannedBase, groups: list[list[Row]], setting: str) -> Table:
    columns = [("val", "nll"), ("test", "accuracy"), ("test", "ece"), ("test", "nll")]
    rows: list[list[Cell]] = [
        [row.label, "chosen" if row is group[0] else "", *(figure_cell(row, *key) for key in columns)]
        for group in groups
        for row in group
    ]
    header = ["Model", "Choice", "Validation NLL", "Accuracy", "ECE", "NLL"]
    title, tags = f"{setting} chosen by validation NLL", {group[0].label: "" for group in groups}
    return Table(f"choice-{base.group}", title, header, rows, tags=tags)


# Our figures beside the paper's.


class PublishedRow(NamedTuple):
    """A row of one of the paper's tables or figures, with the run that it came from."""

    label: str
    base: str
    """The `signature` of a planned base."""
    model: str
    mc_samples: int | None
    figures: Sequence[str | None] = ()
    """Each column as it is printed, such as `92.44 ± 0.02`."""


def _mark(misprints: list[Values], row: PublishedRow, column: str) -> str:
    """The sign for a misprint, if this cell has one. A misprint that names no column is of every figure in its rows."""
    named = [misprint.get("column") for misprint in misprints if row.label in misprint["rows"]]
    return "‡" if column in named or (None in named and column != "label") else ""


def _ours(plan: Plan, evaluations: Evaluations, theirs: PublishedRow) -> tuple[Evaluation, Row] | None:
    """Our row for one of the paper's, if the study has it."""
    for base in plan.bases:
        evaluation = evaluations[base.name]
        row = evaluation.row(base.renamed.get(theirs.model, theirs.model), theirs.mc_samples)
        if base.signature == theirs.base and row:
            return evaluation, row
    return None


def _published_table(plan: Plan, evaluations: Evaluations, number: int) -> Table | None:
    """The rows of the paper's table that the study has, with three cells for each of its columns."""
    table, shift = published()["tables"][number], None
    columns, misprints = table["columns"], table.get("misprints", [])
    rows: list[list[Cell]] = []
    shown: set[str] = set()
    for printed in starmap(PublishedRow, table["rows"]):
        lines = {printed.label + _mark(misprints, printed, "label"): printed}
        if printed.model == TRUNCATED:
            converged = printed._replace(model=TEMPERATURE, figures=[None] * len(columns))
            lines = {f"{printed.label} (published fit)": printed, f"{printed.label} (converged)": converged}
        for label, line in lines.items():
            if found := _ours(plan, evaluations, line):
                evaluation, row = found
                shift = evaluation.shift
                shown.add(line.label)
                rows.append([label])
                for column, figure in zip(columns, line.figures, strict=True):
                    rows[-1] += _compared(row, column, figure, _mark(misprints, line, column))
    if not rows:
        return None
    header = ["Model"]
    for title in (_column_title(column, shift) for column in columns):
        header += [title, f"{title.removeprefix('Synthetic ')}, paper", f"{title}, difference"]
    notes = [f"‡ {misprint['note']}" for misprint in misprints if shown & set(misprint["rows"])]
    notes += thin_bin_note(rows) + ([table["note"]] if "note" in table else [])
    if "ood/auroc" in columns:
        notes.append("OOD detection is by the largest probability.")
    if plan.overrides:
        notes.append("Our figures come from a shrunk or changed study, not from the paper's setting.")
    return Table(f"table-{number}", f"Table {number}: {table['title']}", header, rows, notes)


def _column_title(column: str, shift: str | None) -> str:
    data, metric = column.split("/")
    name = metric if metric == "accuracy" else metric.upper()
    prefix = {"test": "", "train": "train ", "ood": "OOD ", "shift": "shift "}[data]
    title = f"synthetic shift {name}" if (data, shift) == ("shift", "synthetic") else prefix + name
    return title[0].upper() + title[1:]


def _compared(row: Row, column: str, printed: str | None, mark: str) -> list[Cell]:
    """Our figure, the paper's, and the difference."""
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


def _agreement_sentence(table: Table) -> str:
    """The largest differences in a `_published_table`. Figures that are marked as misprints do not count."""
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


def _published_figure(plan: Plan, evaluations: Evaluations, number: int) -> Figure | None:
    figure = published()["figures"][number]
    printed_rows = starmap(PublishedRow, figure["rows"])
    found = [(printed.label, *ours) for printed in printed_rows if (ours := _ours(plan, evaluations, printed))]
    charts = [row_reliability(f"{label}, test set", row) for label, _, row in found]
    charts += [
        row_reliability(f"{label}, under {shift_name(evaluation)}", row, "shift")
        for label, evaluation, row in found
        if evaluation.shift
    ]
    return reliability_figure(f"figure-{number}", f"Figure {number}: {figure['title']}", charts) if charts else None
