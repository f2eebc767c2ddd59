"""What a page holds, and how it is written as report.html with its tables and figures beside it.

From the top down, a page has a verdict, warnings, answers with their charts, facts, and sections of topics.
"""

import base64
import io
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.config.names import printable
from tst_utils.evaluation.monitor import Example
from tst_utils.libraries import is_installed
from tst_utils.report.drawing import DOT_RADIUS, Chart, Figure
from tst_utils.report.tables import Table
from tst_utils.storage.files import open_output
from tst_utils.storage.ownership import REPORT, check_made_by_report, report_folder
from tst_utils.version import VERSION

THUMBNAIL = 192


@dataclass
class Topic:
    """A heading and what stands open under it, in the order of these fields."""

    title: str
    sentences: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    caption: str = ""
    """The charts stand beside the sentences, with this under them."""
    pictures: list[Example] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    most_rows: int | None = None
    """A longer table is cut here, and stands whole among the folded ones. At 0 it stands only there."""
    figures: list[Figure] = field(default_factory=list)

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
    """Topics, with the rest folded away below them. A study has a section for each base, and other pages have one."""

    title: str = ""
    folder: str = ""
    """Where its files go, under tables/ and figures/."""
    topics: list[Topic] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    """How the input was read."""
    settings: str = ""

    @property
    def folded_tables(self) -> list[Table]:
        return [*self.tables, *(table for topic in self.topics for table in topic.cut_tables)]

    @property
    def all_figures(self) -> list[Figure]:
        return [*self.figures, *(figure for topic in self.topics for figure in topic.figures)]

    def pngs_in(self, report: Path) -> list[Path]:
        """The PNG files that `write_page` has made of this section in a report's folder."""
        figures = self.all_figures if has_matplotlib() else []
        return [report / "figures" / self.folder / f"{figure.name}.png" for figure in figures]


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
    caption: str = ""
    """The charts stand beside the answers, with this under them."""
    facts: dict[str, str] = field(default_factory=dict)
    """The served model's settings, by name."""
    verdict: str = ""
    """What to do, in one line."""


def has_matplotlib() -> bool:
    """Whether figures can be saved as files. A light install has no matplotlib, and the page itself needs none."""
    return is_installed("matplotlib")


def check_replaceable(folder: Path) -> None:
    """Refuse a folder where an evaluation's report would replace files that no report wrote."""
    for name in REPORT:
        check_made_by_report(folder / name)


def short_paths(text: str, parts: int) -> str:
    """The text with each absolute path cut to its last `parts`: whole ones would fill a phone's screen."""
    folder = r"[^/\s]+/"
    return re.sub(rf"(?<![^\s:(])/(?:{folder})+(?=(?:{folder}){{{parts - 1}}}[^/\s])", "", text)


def _thumbnail(pixels: np.ndarray) -> str:
    """A small PNG file of the image, in base 64."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _html(page: Page) -> str:
    import jinja2  # Here, so that printing to the console does not wait for it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tst_utils.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(short_paths=short_paths, printable=printable, thumbnail=_thumbnail)
    environment.globals.update(has_matplotlib=has_matplotlib(), version=VERSION, dot_radius=DOT_RADIUS)
    return environment.get_template("report.html").render(page=page)


def write_page(folder: Path, page: Page) -> None:
    """Write the page, its tables and its figures into a folder that `check_owner` or `check_replaceable` has passed."""
    html = _html(page)
    with report_folder(folder / "tables") as tables, report_folder(folder / "figures") as figures:
        for section in page.sections:
            for table in itertools.chain(section.tables, *(topic.tables for topic in section.topics)):
                table.save(tables / section.folder)
            for figure in section.all_figures if has_matplotlib() else ():
                figure.save(figures / section.folder)
    with open_output(folder / "report.html") as stream:
        stream.write(html.encode(errors="backslashreplace"))
