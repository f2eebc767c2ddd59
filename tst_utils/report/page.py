"""report.html, with its tables and figures beside it as files."""

import base64
import importlib
import re
from pathlib import Path

from tst_utils.report.content import Page
from tst_utils.storage.files import open_output
from tst_utils.storage.ownership import REPORT, check_made_by_report, report_folder
from tst_utils.version import VERSION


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
