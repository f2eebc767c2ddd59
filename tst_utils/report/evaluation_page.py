"""Moved to pages.py."""

from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.report import pages
from tst_utils.report.html import Page, Section
from tst_utils.report.pages import evaluation_section as evaluation_section


def evaluation_page(evaluation: Evaluation, answers: dict[str, list[str]], section: Section, after: Row) -> Page:
    page = pages.evaluation_page(evaluation, answers, [], after)
    page.sections = [section]
    return page
