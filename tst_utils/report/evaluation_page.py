"""The page of one evaluation: what all kinds share, and a run's."""

from collections.abc import Sequence

import yaml

from tst_utils.evaluation.results import Evaluation, Row, TrainingCurves
from tst_utils.registry import TEMPERATURE
from tst_utils.report.diagrams import RELIABILITY_KEY, before_and_after
from tst_utils.report.html import Page, Section, Topic, can_draw
from tst_utils.report.tables import detail_tables, evidence_tables, headline_tables
from tst_utils.report.verdict import clean_sentences, featured, finding, ranked, served_ood_sentences, shift_sentence

METRICS_KEY = (
    "ECE, the expected calibration error, is the mean gap between confidence and accuracy, and MCE the largest bin's. "
    "NLL and Brier score the whole probabilities. An OOD image is out of distribution: of none of the classes. AUROC "
    "runs from 0.5 by chance to 1, and FPR95 is the share of OOD images that pass where 95% of test images do. For "
    'ECE, MCE, NLL, Brier and FPR95, lower is better. "Beyond noise" means that a paired 95% interval excludes 0.'
)


def evaluation_section(evaluation: Evaluation, topics: list[Topic], curves: Sequence[TrainingCurves] = ()) -> Section:
    """It folds away every table that the topics do not show."""
    shown = {table.name for topic in topics for table in topic.tables}
    tables = [*headline_tables(evaluation), *evidence_tables(evaluation), *detail_tables(evaluation)]
    section = Section(topics=topics, descriptions=evaluation.descriptions)
    section.tables = [table for table in tables if table.name not in shown]
    if can_draw():
        from tst_utils.report.figures import evaluation_sheets

        section.sheets = evaluation_sheets(evaluation, curves)
    models = {row.model: row.settings for row in evaluation.rows if row.settings}
    if settings := ({"models": models} if models else {}) | evaluation.settings:
        section.settings = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    return section


def evaluation_page(evaluation: Evaluation, answers: dict[str, list[str]], section: Section, after: Row) -> Page:
    """Its charts compare the first row with `after`."""
    page = Page(f"Calibration of {evaluation.title}", evaluation.warnings, answers, [section], METRICS_KEY)
    page.charts = before_and_after(evaluation.rows[0], after)
    page.caption = f"On {evaluation.images['test']:,} test images. {RELIABILITY_KEY}"
    return page


def run_topics(evaluation: Evaluation) -> list[Topic]:
    best = ranked(evaluation, "ece")[0]
    test, *shift_and_ood = headline_tables(evaluation)
    topics = [Topic("The models side by side", tables=[test.marking(best.label, "lowest ECE")])]
    if shift_and_ood:
        topic = Topic("Shift and OOD", served_ood_sentences(evaluation), tables=shift_and_ood)
        if evaluation.shift:
            topic.sentences.append(shift_sentence(evaluation))
            topic.charts = before_and_after(evaluation.rows[0], featured(evaluation), "shift")
            topic.caption = "The same models as above, on the shifted images."
        topics.append(topic)
    return topics


def run_page(evaluation: Evaluation, curves: Sequence[TrainingCurves]) -> Page:
    answers = {"The finding": [finding(evaluation)], "The evidence": clean_sentences(evaluation)}
    section = evaluation_section(evaluation, run_topics(evaluation), curves)
    page = evaluation_page(evaluation, answers, section, featured(evaluation))
    if scaled := evaluation.row(TEMPERATURE):
        page.facts["Fitted temperature"] = f"{scaled.settings['temperature']:.4f}"
    return page
