"""The tables and sentences of a comparison, which `tst compare` and a study share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tst_utils.config.names import printable, setting_label
from tst_utils.evaluation.comparison import Column, ComparedRow, Comparison
from tst_utils.metrics.scores import METRICS
from tst_utils.report.html import Section, Topic
from tst_utils.report.tables import Cell, Number, Table, figure_cell, shift_and_ood_title
from tst_utils.report.verdict import figure_text

MARKS = {"better": " (+)", "worse": " (-)", "": ""}
PREFIXES = {"test": "", "shift": "Shift ", "ood": "OOD "}
IN_SENTENCES = {("test", "ece"): "test ECE", ("test", "nll"): "test NLL", ("shift", "ece"): "ECE under shift"}


def comparison_section(comparison: Comparison, tag: str = "") -> Section:
    """The figures in the open, and the differences folded below. `tag` tells several comparisons of a page apart."""
    evaluation, opening, ending = comparison.bases[0].first, f"{tag}: " * bool(tag), f"-{tag}" * bool(tag)
    parts = {"": f"Test set, {evaluation.images['test']:,} images", "-shift-and-ood": shift_and_ood_title(evaluation)}
    titles = {part: f"{_subject(comparison)}. {title}" for part, title in parts.items()}
    shown, folded = [], []
    for part, title in titles.items():
        if columns := [column for column in comparison.columns if (column[0] != "test") == bool(part)]:
            shown.append(_figures_table(comparison, columns, f"comparison{part}{ending}", opening + title))
            if comparison.tests:
                title = f"{opening}{title}: differences from {_reference_name(comparison)}"
                folded.append(_differences_table(comparison, columns, f"differences{part}{ending}", title))
    return Section(topics=[Topic(f"{opening}The bases side by side", tables=shown)], tables=folded)


def _subject(comparison: Comparison) -> str:
    """The networks and the data, for a caption that must stand alone."""
    settings = [base.first.rows[0].settings for base in comparison.bases]
    models = dict.fromkeys(setting_label("model", own["model"]) for own in settings)
    return printable(f"{', '.join(models)} on {Path(settings[0]['dataset']).name}")


def _heading(column: Column) -> str:
    return PREFIXES[column[0]] + METRICS[column[1]].title


def _figures_table(comparison: Comparison, columns: Sequence[Column], name: str, title: str) -> Table:
    best = {column: comparison.best(column) for column in columns}

    def cell(compared: ComparedRow, column: Column) -> Cell:
        number, test = figure_cell(compared.row, *column), comparison.tests.get((compared, column))
        assert isinstance(number, Number)
        if number.error is None and (interval := compared.interval(column)):
            number = replace(number, interval=(interval.low, interval.high))
        return replace(number, mark=MARKS[test.verdict] if test else "", is_best=compared in best[column])

    rows = [
        [own.base, own.row.label, Number(len(own.members.seeds), 0), *(cell(own, column) for column in columns)]
        for own in comparison.rows
    ]
    counts, notes = {len(own.row.seeds) for own in comparison.rows}, ["Accuracy and ECE are in percent."]
    if max(counts) > 1:
        notes.append("± is the standard error over the base's seeds.")
    if min(counts) == 1:
        notes.append("Brackets are the 95% interval over images of a row with one value.")
    test = "p < 0.05 in a paired test over seeds and images, with Holm's correction within each model and column"
    if any(found.verdict for (_, column), found in comparison.tests.items() if column in columns):
        notes.append(f"(+) is better and (-) worse than {_reference_name(comparison)}: {test}.")
    elif comparison.tests:
        notes.append(f"No row differs from {_reference_name(comparison)} by more than a trifle with {test}.")
    elif max(counts) > 1:
        notes.append(f"No row is tested, since none can be held against {_reference_name(comparison)}.")
    if any(best.values()):
        notes.append("A figure is marked as the best only if it beats every other beyond noise.")
    if any(len(own.members.seeds) == 1 for own in comparison.rows):
        notes.append("A row with one seed is not tested, since another seed may reverse a difference.")
    return Table(name, title, ["Base", "Model", "Seeds", *map(_heading, columns)], rows, notes, has_groups=True)


def _differences_table(comparison: Comparison, columns: Sequence[Column], name: str, title: str) -> Table:
    def cells(compared: ComparedRow, column: Column) -> list[Cell]:
        if not (test := comparison.tests.get((compared, column))):
            return ["", ""]
        metric, found = METRICS[column[1]], test.difference
        difference = Number(found.value, metric.digits, None, (found.low, found.high), True, unit=metric.unit)
        return [difference, Number(test.p_value, 3, is_p_value=True)]

    rows = [[own.base, own.row.label, *(cell for at in columns for cell in cells(own, at))] for own in comparison.rows]
    header = ["Base", "Model", *(_heading(column) + ending for column in columns for ending in ("", " p"))]
    note = "Brackets are 95% intervals over seeds and images, each for itself. The p-values have Holm's correction."
    return Table(name, title, header, [row for row in rows if any(row[2:])], [note], has_groups=True)


def _reference_name(comparison: Comparison) -> str:
    base, model = comparison.reference
    if base and model:
        return f"{base}/{model}"
    return f"the same model on {base}" if base else f"{model} on the same base"


def comparison_sentences(comparison: Comparison) -> list[str]:
    """For the ECE, the NLL and the ECE under shift: the leader, whether it leads beyond noise, and the tests' count."""
    sentences = []
    for column, words in IN_SENTENCES.items():
        if column not in comparison.columns:
            continue
        data, metric = column
        leader, rivals = comparison.leader(column), comparison.rivals(column)
        figure = figure_text(leader.row, metric, data)
        if metric == "ece":  # A model that only guesses has a low ECE too.
            figure += f", at an accuracy of {figure_text(leader.row, 'accuracy', data)}"
        sentence = f"The lowest {words} is that of {leader.base}/{leader.row.label}: {figure}."
        if comparison.best(column):
            sentence += " It is the best beyond noise."
        elif rivals and all(leader.minus(rival, column) for rival in rivals):
            sentence += f" It cannot be told from {len(rivals)} other {'rows' if len(rivals) > 1 else 'row'}."
        if verdicts := [test.verdict for (_, at), test in comparison.tests.items() if at == column]:
            better, worse = verdicts.count("better"), verdicts.count("worse")
            sentence += (
                f" Rows against {_reference_name(comparison)}: {better} better, {worse} worse, "
                f"{len(verdicts) - better - worse} undecided."
            )
        sentences.append(sentence)
    for data in comparison.unshared:
        sentences.append(f"{PREFIXES[data]}figures are left out, since the bases do not share those images.")
    if alone := [base.name for base in comparison.bases if len(base.of_seeds) == 1]:
        sentences.append(f"With one seed, nothing can be tested of {', '.join(alone)}. Train two more seeds of each.")
    return sentences
