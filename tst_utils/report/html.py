"""What a page holds, and how it is written as report.html with its tables and figures beside it."""

import base64
import importlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tst_utils.report.chart import Chart
from tst_utils.report.tables import Table
from tst_utils.storage.files import open_output
from tst_utils.storage.ownership import REPORT, check_made_by_report, report_folder
from tst_utils.version import VERSION

if TYPE_CHECKING:
    from tst_utils.report.sheet import Sheet


# What a page holds, from the top down: warnings, answers, topics, and what is folded away.


class Picture(NamedTuple):
    png: bytes
    lines: list[str]
    name: str


@dataclass
class Topic:
    """It stands open on the page."""

    title: str
    sentences: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    caption: str = ""
    """Of the charts."""
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    most_rows: int | None = None
    """A longer table is cut here, and stands whole among the folded ones. At 0 it stands only there."""
    sheets: list["Sheet"] = field(default_factory=list)

    @property
    def shown_tables(self) -> list[Table]:
        if self.most_rows is None:
            return self.tables
        return [table.head(self.most_rows) for table in self.tables if self.most_rows]

    @property
    def cut_tables(self) -> list[Table]:
        return [table for table in self.tables if self.most_rows is not None and len(table.rows) > self.most_rows]


@dataclass
class Section:
    """The topics of one evaluation. All else here is folded below them."""

    title: str = ""
    folder: str = ""
    """Where its files go, under tables/ and figures/."""
    topics: list[Topic] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    sheets: list["Sheet"] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    """How the input was read."""
    settings: str = ""

    @property
    def folded_tables(self) -> list[Table]:
        return [*self.tables, *(table for topic in self.topics for table in topic.cut_tables)]

    @property
    def all_tables(self) -> list[Table]:
        return [*self.tables, *(table for topic in self.topics for table in topic.tables)]

    @property
    def all_sheets(self) -> list["Sheet"]:
        return [*self.sheets, *(sheet for topic in self.topics for sheet in topic.sheets)]


@dataclass
class Page:
    title: str
    warnings: list[str]
    answers: dict[str, list[str]]
    """The first screen's sentences, under their headings."""
    sections: list[Section]
    key: str
    """Explains the page's terms."""
    charts: list[Chart] = field(default_factory=list)
    """They stand beside the answers."""
    caption: str = ""
    """Of the charts."""
    facts: dict[str, str] = field(default_factory=dict)
    """The served model's settings, by name."""


# report.html, with its tables and figures beside it as files.


def can_draw() -> bool:
    """Whether there can be sheets. A light install has no matplotlib, and a page's own charts need none."""
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        return False
    return True


def check_replaceable(folder: Path) -> None:
    """Refuse a folder where an evaluation's report would replace files that no report wrote."""
    for name in REPORT:
        check_made_by_report(folder / name)


def check_own_page(page: Path) -> None:
    check_made_by_report(page)


def short_paths(text: str, parts: int) -> str:
    """Absolute paths keep their last `parts`: whole ones would fill a phone's screen."""
    folder = r"[^/\s]+/"
    return re.sub(rf"(?<![^\s:(])/(?:{folder})+(?=(?:{folder}){{{parts - 1}}}[^/\s])", "", text)


def _html(page: Page) -> str:
    import jinja2  # Here, so that printing to the console does not wait for it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tst_utils.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["short_paths"] = short_paths
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html").render(page=page, can_draw=can_draw(), version=VERSION)


def write_page(folder: Path, page: Page) -> None:
    """Write into a folder that `check_owner` or `check_replaceable` passed before the work began."""
    html = _html(page)
    with report_folder(folder / "tables") as tables, report_folder(folder / "figures") as figures:
        for section in page.sections:
            for table in section.all_tables:
                table.save(tables / section.folder)
            for sheet in section.all_sheets:
                sheet.save(figures / section.folder)
    with open_output(folder / "report.html") as stream:
        stream.write(html.encode(errors="backslashreplace"))
