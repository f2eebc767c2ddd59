"""A calibration's report: the answers, then the evidence in the order that a user needs it."""

import numpy as np

from tst_utils.commands.calibrate.account import Summary
from tst_utils.commands.calibrate.summary import choice_tables
from tst_utils.decisions.ood import TITLES
from tst_utils.decisions.thresholds import NEVER, ByClass, threshold_text
from tst_utils.metrics.scores import OOD_METRICS
from tst_utils.report.diagrams import before_and_after, error_chart
from tst_utils.report.evaluation_page import evaluation_page, evaluation_section
from tst_utils.report.html import Page, Topic
from tst_utils.report.image_topics import classes_topic, mistakes_topic
from tst_utils.report.tables import Cell, Number, Table, figure_cell


def _range(thresholds: ByClass) -> str:
    """Of probabilities."""
    values = np.atleast_1d(thresholds)
    reachable = values[values < NEVER] if values.min() < NEVER else values
    low, high = threshold_text(reachable.min()), threshold_text(reachable.max())
    text = low if low == high else f"{low} to {high}, by class"
    return text if len(reachable) == len(values) else f"{text}; some classes never"


def _facts(account: Summary) -> dict[str, str]:
    decider, facts = account.choice.decider, {"Served calibrator": account.choice.name}
    thresholds, temperature = decider.thresholds, account.row.settings.get("temperature")
    if isinstance(temperature, float):
        facts["Temperature"] = f"{temperature:.4f}"
    facts["Answers from a confidence of"] = _range(thresholds.abstain_below)
    if thresholds.promise.coverage:
        facts["Lists a class from a probability of"] = _range(np.exp(thresholds.shortlist_from).tolist())
    if decider.ood and thresholds.ood_below is not None:
        facts["Rejects below an OOD score of"] = f"{thresholds.ood_below:.4g}, by {TITLES[decider.ood.name]}"
    return facts


def _error_topic(account: Summary) -> Topic:
    thresholds, test = account.choice.decider.thresholds, account.decision_metrics.test
    sentences = ["A lower threshold on the confidence answers more images, and lets more mistakes through."]
    if error := test.error:
        which = "thresholds" if thresholds.promise.per_class else "threshold"
        sentences.append(
            f"The dot marks the served {which} ({_range(thresholds.abstain_below)}): {test.wrong:,} wrong of "
            f"{test.answered:,} answered, or {error.value:.1f}% (95% interval: {error.low:.1f}% to {error.high:.1f}%)."
        )
    else:
        sentences.append("The model answers none of the test images, so no threshold is marked.")
    if thresholds.promise.per_class:
        sentences.append("The curve is of one threshold for all classes, so the dot need not lie on it.")
    if test.rejected:
        sentences.append("The curve ends short of 100%, since a rejected image is never answered.")
    sentences.append("The test images had no part in setting the threshold.")
    chart = error_chart(account.decision_metrics, thresholds.promise.error_rate)
    return Topic("Error against the share answered", sentences, [chart])


def _served_ood_table(account: Summary, score: str) -> Table:
    rows: list[list[Cell]] = []
    for data, counts in account.decision_metrics.ood.items():
        shares = (
            Number(100 * count / counts.images, 1, unit="percent") for count in (counts.rejected, counts.answered)
        )
        figures = (figure_cell(account.evaluation.rows[0], data, f"{metric.name}_{score}") for metric in OOD_METRICS)
        rows.append([data.removeprefix("ood/"), Number(counts.images, 0), *shares, *figures])
    header = ["OOD set", "Images", "Rejected", "Answered", *(metric.title for metric in OOD_METRICS)]
    return Table("served-ood", f"OOD detection as served, by {TITLES[score]}", header, rows)


def _shift_and_ood_topic(account: Summary) -> Topic:
    topic = Topic("Shift and OOD", [*account.on_ood(), *account.on_shift()])
    if account.decision_metrics.ood and (score := account.choice.decider.ood):
        topic.tables.append(_served_ood_table(account, score.name))
    if account.decision_metrics.shift:
        topic.charts = before_and_after(account.evaluation.rows[0], account.row, "shift")
        topic.caption = "On the shifted images."
    if not topic.sentences:
        topic.sentences.append("Neither was measured. With a model and its images, --shift and --ood do that.")
    return topic


def calibration_page(account: Summary) -> Page:
    choice, decision_metrics = account.choice, account.decision_metrics
    topics = [
        _error_topic(account),
        classes_topic(decision_metrics.by_class, account.classes, choice.decider.thresholds),
        mistakes_topic(decision_metrics.mistakes),
        _shift_and_ood_topic(account),
    ]
    if sentences := account.on_the_choice():
        topics.append(Topic("More on the choice", sentences))
    section = evaluation_section(account.evaluation, topics)
    section.tables = [table.marking(choice.name, "chosen") for table in section.tables]
    section.tables[:0] = [table.marking(choice.name, "") for table in choice_tables(choice)]  # A column says so.
    page = evaluation_page(account.evaluation, account.answers, section, account.row)
    page.facts = _facts(account)
    return page
