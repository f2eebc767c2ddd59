"""A table, written as plain text, CSV, Markdown or LaTeX, and the tables of an evaluation.

Text in a cell stays text in each format.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tst_utils.console import escaped
from tst_utils.decisions.ood import TITLES
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.metrics.intervals import Interval
from tst_utils.metrics.scores import METRICS, OOD_METRICS, TALLY_METRICS, TEST_METRICS, Unit, metric_named
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.storage.files import write_atomically, write_csv

FEW_IMAGES = 30
REFERENCES = {BASE_MODEL: "the base model", TEMPERATURE: "temperature scaling"}
OOD_SCORES = {"": "largest probability", "_entropy": "entropy", "_energy": "energy"}
OOD_SCORES |= {f"_{name}": title for name, title in TITLES.items()}
NOT_SERVED = "The largest probability compares the models, as in the paper. No served model rejects images by it."

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "†": r"\dag{}", "‡": r"\ddag{}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}  # After a row's \\, [ and * would be its arguments.
LATEX_LINE_LETTERS = 80  # A wider table gets small intervals, and shrinks.
LATEX_INTERVAL = r"\{\[\}[-+\d., ]+\{\]\}"
LATEX_SHRUNK = r"""\providecommand{\resizebox}[3]{#3}% With \usepackage{graphicx}, the table shrinks to the line.
\resizebox{\linewidth}{!}{%
"""


@dataclass(frozen=True)
class Number:
    """A cell with a figure, and perhaps its standard error or its interval."""

    value: float
    digits: int
    error: float | None = None
    interval: tuple[float, float] | None = None
    signed: bool = False
    mark: str = ""
    """A sign that points to one of the table's notes."""
    unit: Unit = ""
    is_p_value: bool = False
    """Whether it is a p-value, which is never shown as 0."""
    is_best: bool = False

    def __str__(self) -> str:
        if self.is_p_value and self.value < 10**-self.digits:
            return f"< {10**-self.digits:.{self.digits}f}"
        form = f"{'+' if self.signed else ''}z.{self.digits}f"
        error = "" if self.error is None else f" ± {self.error:.{self.digits}f}"
        interval = f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]" if self.interval else ""
        return f"{self.value:{form}}{error}{interval}{self.mark}"

    def in_percent(self) -> "Number":
        if self.unit != "share":
            return self
        error = None if self.error is None else 100 * self.error
        interval = self.interval and (100 * self.interval[0], 100 * self.interval[1])
        digits = max(self.digits - 2, 0)
        return replace(self, value=100 * self.value, digits=digits, error=error, interval=interval, unit="percent")

    def parts(self) -> dict[str, float | str | None]:
        """The cells of a CSV file, by the ending of their column's name."""
        low, high = self.interval or (None, None)
        marks = {" mark": self.mark or None, " best": "best" if self.is_best else None}
        return {"": self.value, " se": self.error, " low": low, " high": high, **marks}


Cell = Number | str


@dataclass(frozen=True)
class Table:
    """A table of a report. Its `name` is that of its files."""

    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    """By a row's first cell, a word with which a page sets the row off."""
    has_groups: bool = False
    """Whether LaTeX draws a rule where the first cell changes."""

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[column], Number) for row in self.rows) for column in range(len(self.header))]

    def _texts(self, escape: Callable[[str], str], best: str) -> list[list[str]]:
        """The header and the rows in one format, where `best` sets off the best figure."""

        def text(cell: Cell) -> str:
            return (best if isinstance(cell, Number) and cell.is_best else "%s") % escape(str(cell))

        return [list(map(text, self.header)), *(list(map(text, row)) for row in self.rows)]

    def head(self, rows: int) -> "Table":
        if len(self.rows) <= rows:
            return self
        return replace(
            self, rows=self.rows[:rows], notes=[f"... and {len(self.rows) - rows:,} more rows.", *self.notes]
        )

    def marking(self, first_cell: str, tag: str) -> "Table":
        return replace(self, tags=self.tags | {first_cell: tag})

    def in_percent(self) -> "Table":
        """The table as a page shows it, with shares in percent. The files keep each figure's stored unit."""
        header = [
            f"{name} (%)" if any(isinstance(cell, Number) and cell.unit for cell in cells) else name
            for name, *cells in zip(self.header, *self.rows, strict=True)
        ]
        rows = [[cell.in_percent() if isinstance(cell, Number) else cell for cell in row] for row in self.rows]
        return replace(self, header=header, rows=rows)

    def text(self) -> str:
        texts = self._texts(escaped, "%s best")
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]
        return "\n".join([self.title, lines[0], "-" * max(map(len, lines)), *lines[1:], *self.notes])

    def markdown(self) -> str:
        head, *body = map(" | ".join, self._texts(markdown_text, "**%s**"))
        rule = " | ".join("--:" if numeric else ":--" for numeric in self.numeric)
        grid = "\n".join(f"| {line} |" for line in (head, rule, *body))
        return "\n\n".join([markdown_text(self.title), grid, *map(markdown_text, self.notes)]) + "\n"

    def latex(self) -> str:
        head, *body = (" & ".join(row) + r" \\" for row in self._texts(_latex_text, r"\textbf{%s}"))
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head]
        for at, line in enumerate(body):
            is_ruled = at == 0 or (self.has_groups and self.rows[at][0] != self.rows[at - 1][0])
            lines += [r"\midrule", line] if is_ruled else [line]
        grid = "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
        if sum(max(map(len, column)) + 2 for column in zip(*self._texts(str, "%s"), strict=True)) > LATEX_LINE_LETTERS:
            grid = LATEX_SHRUNK + re.sub(LATEX_INTERVAL, r"{\\scriptsize\g<0>}", grid) + "}"
        caption = _latex_text(" ".join([f"{self.title}.", *self.notes]))
        label = re.sub("[^A-Za-z0-9]", "-", self.name)
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        return "\n".join([*lines, rf"\label{{tab:{label}}}", grid, r"\end{table}", ""])

    def csv_rows(self) -> list[tuple[object, ...]]:
        """The rows with numbers in full, and with their standard errors and intervals in columns of their own."""
        columns = []
        for position, name in enumerate(self.header):
            cells = [row[position] for row in self.rows]
            parts = [cell.parts() if isinstance(cell, Number) else {"": cell} for cell in cells]
            for suffix in dict.fromkeys(suffix for part in parts for suffix in part if part[suffix] is not None):
                columns.append([name + suffix, *(part.get(suffix) for part in parts)])
        return list(zip(*columns, strict=True))

    def save(self, folder: Path) -> None:
        write_csv(folder / f"{self.name}.csv", self.csv_rows())
        write_atomically(folder / f"{self.name}.md", self.markdown())
        write_atomically(folder / f"{self.name}.tex", self.latex())


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.splitlines()))


# The tables of one evaluation.


def headline_tables(evaluation: Evaluation) -> list[Table]:
    """The tables that a command prints: the test set's, and that of shift and OOD if either was measured."""
    columns = {metric.title: ("test", metric.name) for metric in TALLY_METRICS} | {"Train NLL": ("train", "nll")}
    title = f"Test set, {evaluation.images['test']:,} images"
    if any(len(row.seeds) > 1 for row in evaluation.rows):
        title += "; ± is the standard error over seeds"
    tables = [_by_model("test", title, evaluation, columns)]
    if title := shift_and_ood_title(evaluation):
        columns = {f"Shift {METRICS[metric].title}": ("shift", metric) for metric in ("accuracy", "ece", "mce")}
        columns |= {f"OOD {metric.title}": ("ood", metric.name) for metric in OOD_METRICS}
        notes = [NOT_SERVED] if evaluation.ood_sets else []
        tables.append(_by_model("shift-and-ood", title, evaluation, columns, notes))
    return tables


def shift_and_ood_title(evaluation: Evaluation) -> str:
    parts = [f"Under {shift_name(evaluation)}"] if evaluation.shift else []
    if evaluation.ood_sets:
        parts.append(f"OOD detection of {' and '.join(evaluation.ood_sets)} by the largest probability")
    return "; ".join(parts)


def evidence_tables(evaluation: Evaluation) -> list[Table]:
    """The intervals, the paired differences, and the further measures on the test set."""
    metrics = [metric for metric in ("accuracy", "ece", "nll", "brier") if evaluation.rows[0].has("test", metric)]
    header = ["Model", *(METRICS[metric].title for metric in metrics)]
    intervals: list[list[Cell]] = [
        [row.label, *(_interval_cell(row.intervals[m], m) for m in metrics), _interval_cell(row.noise_floor, "ece")]
        for row in evaluation.rows
        if row.noise_floor
    ]
    floor = "The noise floor is the ECE that a perfectly calibrated model with the same confidences would show here."
    bias = "A measured ECE is biased upward, so its interval, which is for the true ECE, reaches further down."
    title = "95% intervals over test images"
    tables = [Table("intervals", title, [*header, "ECE noise floor"], intervals, [floor, bias])]
    for model, name in REFERENCES.items():
        rows: list[list[Cell]] = [
            [row.label, *(_interval_cell(row.versus[model][metric], metric, True) for metric in metrics)]
            for row in evaluation.rows
            if model in row.versus
        ]
        if any(row[0] != BASE_MODEL for row in rows):  # Else it would be the last table with other signs.
            note = "* The paired 95% interval excludes 0. It is not widened for the number of comparisons."
            tables.append(Table(f"versus-{model}", f"Difference from {name}", header, rows, [note]))
    others = {metric.title: ("test", metric.name) for metric in (METRICS["ece"], *TEST_METRICS)}
    return [*tables, _by_model("other-measures", "Other measures on the test set", evaluation, others)]


def detail_tables(evaluation: Evaluation) -> list[Table]:
    """The figures for each corruption, and for each OOD set and score."""
    tables = []
    if evaluation.rows[0].severity_ece:
        parts = [data for data in evaluation.images if data.startswith("shift/")]
        rows: list[list[Cell]] = [
            [data.removeprefix("shift/"), *(figure_cell(row, data, "ece") for row in evaluation.rows)] for data in parts
        ]
        header = ["Corruption/severity", *(row.label for row in evaluation.rows)]
        tables.append(Table("corruptions", f"ECE under each corruption of {shift_name(evaluation)}", header, rows))
    if sets := evaluation.ood_sets:
        names = {f"ood/{name}": name for name in sets} | ({"ood": "pooled"} if len(sets) > 1 else {})
        for metric in OOD_METRICS:
            columns = {
                f"{name}: {score}": (data, metric.name + end)
                for data, name in names.items()
                for end, score in OOD_SCORES.items()
            }
            note = "In-distribution is the positive class. The two distances read the features, which all models share."
            tables.append(
                _by_model(f"ood-{metric.name}", f"OOD {metric.title} by set and score", evaluation, columns, [note])
            )
    return tables


def _by_model(
    name: str, title: str, evaluation: Evaluation, columns: Mapping[str, tuple[str, str]], notes: Sequence[str] = ()
) -> Table:
    """A row for each model. `columns` gives each heading's data and metric. Those that no model has are left out."""
    shown = {head: key for head, key in columns.items() if any(row.has(*key) for row in evaluation.rows)}
    rows = [[row.label, *(figure_cell(row, *key) for key in shown.values())] for row in evaluation.rows]
    return Table(name, title, ["Model", *shown], rows, [*notes, *thin_bin_note(rows)])


def figure_cell(row: Row, data: str, metric: str) -> Cell:
    """A row's mean over its seeds, with its standard error. Empty if the row lacks that figure."""
    if not row.has(data, metric):
        return ""
    thin = (data, metric) == ("test", "mce") and row.images_behind_mce < FEW_IMAGES
    record, error = metric_named(metric), row.standard_error(data, metric)
    return Number(row.mean(data, metric), record.digits, error, mark="†" if thin else "", unit=record.unit)


def thin_bin_note(rows: Sequence[Sequence[Cell]]) -> list[str]:
    """The note that explains a † among these cells, if there is one."""
    if any(isinstance(cell, Number) and "†" in cell.mark for row in rows for cell in row):
        return [f"† The bin that sets this MCE holds fewer than {FEW_IMAGES} images, so it is mostly noise."]
    return []


def _interval_cell(interval: Interval, metric: str, difference: bool = False) -> Cell:
    mark = " *" if difference and interval.excludes_zero else ""
    record = metric_named(metric)
    return Number(interval.value, record.digits, None, (interval.low, interval.high), difference, mark, record.unit)


def rate_cell(interval: Interval | None) -> Cell:
    """The cell of a rate in percent, which is empty where no image stands behind it."""
    return Number(interval.value, 1, interval=(interval.low, interval.high), unit="percent") if interval else ""


def model_name(row: Row) -> str:
    """A row's name as a sentence has it."""
    return REFERENCES.get(row.model) or (f"{row.model} (m={row.mc_samples})" if row.mc_samples else row.model)


def shift_name(evaluation: Evaluation) -> str:
    return "synthetic shift" if evaluation.shift == "synthetic" else str(evaluation.shift)
