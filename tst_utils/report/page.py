"""report.html, with its tables and figures beside it as files."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import yaml

from tst_utils.errors import TstError
from tst_utils.evaluation.results import Evaluation
from tst_utils.report.figures import TrainingCurves, evaluation_sheets
from tst_utils.report.sheet import Sheet
from tst_utils.report.table import Table
from tst_utils.report.tabulation import detail_tables, evidence_tables, headline_tables
from tst_utils.storage.files import write_atomically
from tst_utils.storage.ownership import check_made_by_report, report_folder
from tst_utils.version import VERSION

METRICS_KEY = (
    "Accuracy, ECE (expected calibration error) and MCE (the largest bin's error) are in percent. For ECE, MCE, NLL, "
    'Brier and FPR95, lower is better. "Beyond noise" means that a paired 95% interval over test images excludes 0.'
)


class Picture(NamedTuple):
    png: bytes
    caption: str
    name: str


@dataclass
class Section:
    title: str = ""
    folder: str = ""
    """Where its files go, under tables/ and figures/."""
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)
    details: list[Table] = field(default_factory=list)
    settings: str = ""
    pictures: list[Picture] = field(default_factory=list)
    """The most unusual images."""


def check_replaceable(folder: Path) -> None:
    """Refuse a folder where a report would replace files that no report wrote."""
    check_made_by_report(folder / "tables")
    check_made_by_report(folder / "figures")
    check_own_page(folder / "report.html")


def check_own_page(page: Path) -> None:
    if page.exists() and page.stat().st_size and b"Made by tst" not in page.read_bytes():
        raise TstError(f"{page} is not a report of ours, and would be replaced. Move it, or use another folder.")


def evaluation_section(
    evaluation: Evaluation, curves: Sequence[TrainingCurves] = (), title: str = "", folder: str = ""
) -> Section:
    models = {row.model: row.settings for row in evaluation.rows if row.settings}
    settings = ({"models": models} if models else {}) | evaluation.settings
    return Section(
        title,
        folder,
        evaluation.notes,
        [*headline_tables(evaluation), *evidence_tables(evaluation)],
        evaluation_sheets(evaluation, curves),
        detail_tables(evaluation),
        yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None) if settings else "",
    )


def write_page(
    folder: Path,
    title: str,
    summary: dict[str, list[str]],
    sections: list[Section],
    banner: str = "",
    key: str = METRICS_KEY,
) -> None:
    """`summary` holds the opening sentences under their headings, and `key` explains the page's terms."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tst_utils.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.get_template("report.html")
    page = template.render(title=title, summary=summary, sections=sections, banner=banner, key=key, version=VERSION)
    check_replaceable(folder)
    with report_folder(folder / "tables") as tables, report_folder(folder / "figures") as figures:
        for section in sections:
            for table in section.tables + section.details:
                table.save(tables / section.folder)
            for sheet in section.sheets:
                sheet.save(figures / section.folder)
    write_atomically(folder / "report.html", page)
