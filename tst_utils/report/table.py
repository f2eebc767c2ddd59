"""One table, written as plain text, CSV, Markdown or LaTeX. Text in a cell stays text in each."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tst_utils.metrics.bootstrap import Interval
from tst_utils.metrics.definitions import Unit
from tst_utils.storage.files import write_atomically, write_csv
from tst_utils.system.console import escaped


@dataclass(frozen=True)
class Number:
    value: float
    digits: int
    error: float | None = None
    interval: tuple[float, float] | None = None
    signed: bool = False
    mark: str = ""
    """Points to one of the table's notes."""
    unit: Unit = ""
    is_chance: bool = False
    """A p-value, which is never shown as 0."""

    def __str__(self) -> str:
        if self.is_chance and self.value < 10**-self.digits:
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
        low, high = self.interval or (None, None)
        return {"": self.value, " se": self.error, " low": low, " high": high, " mark": self.mark or None}


Cell = Number | str


def rate_cell(interval: Interval | None) -> Cell:
    """Of a rate in percent. Empty where no image stands behind it."""
    return Number(interval.value, 1, interval=(interval.low, interval.high), unit="percent") if interval else ""


LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "†": r"\dag{}", "‡": r"\ddag{}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}  # After a row's \\, [ and * would be its arguments.


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.splitlines()))


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    """By a row's first cell, a word with which a page sets the row off."""

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[column], Number) for row in self.rows) for column in range(len(self.header))]

    def _texts(self) -> list[list[str]]:
        return [self.header, *([str(cell) for cell in row] for row in self.rows)]

    def head(self, rows: int) -> "Table":
        if len(self.rows) <= rows:
            return self
        return replace(
            self, rows=self.rows[:rows], notes=[f"... and {len(self.rows) - rows:,} more rows.", *self.notes]
        )

    def marking(self, first_cell: str, tag: str) -> "Table":
        return replace(self, tags=self.tags | {first_cell: tag})

    def in_percent(self) -> "Table":
        """As a page shows it. The files keep each figure's stored unit."""
        header = [
            f"{name} (%)" if any(isinstance(cell, Number) and cell.unit for cell in cells) else name
            for name, *cells in zip(self.header, *self.rows, strict=True)
        ]
        rows = [[cell.in_percent() if isinstance(cell, Number) else cell for cell in row] for row in self.rows]
        return replace(self, header=header, rows=rows)

    def text(self) -> str:
        texts = [list(map(escaped, row)) for row in self._texts()]
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]
        return "\n".join([self.title, lines[0], "-" * max(map(len, lines)), *lines[1:], *self.notes])

    def markdown(self) -> str:
        head, *body = (" | ".join(map(markdown_text, row)) for row in self._texts())
        rule = " | ".join("--:" if numeric else ":--" for numeric in self.numeric)
        grid = "\n".join(f"| {line} |" for line in (head, rule, *body))
        return "\n\n".join([markdown_text(self.title), grid, *map(markdown_text, self.notes)]) + "\n"

    def latex(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in self._texts())
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        caption = latex_text(" ".join([f"{self.title}.", *self.notes]))
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])

    def csv_rows(self) -> list[tuple[object, ...]]:
        """Numbers in full, with their standard errors and intervals in columns of their own."""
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
