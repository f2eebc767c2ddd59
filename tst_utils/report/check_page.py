"""The sentences, tables and page of `tst check`."""

from pathlib import Path

import numpy as np

from tst_utils.decisions.drift import (
    FALSE_ALARMS,
    PREDICTED_CLASSES,
    SMALLEST_CLASS_DRIFT,
    SMALLEST_DRIFT,
    usual_shares,
)
from tst_utils.decisions.thresholds import HeldOut, promise_sentences
from tst_utils.errors import some
from tst_utils.evaluation.findings import Comparison, Findings
from tst_utils.evaluation.monitor import ALL, StreamingStats
from tst_utils.report.figures import RELIABILITY_KEY, reliability_chart, signals_figure
from tst_utils.report.html import Page, Section, Topic, write_page
from tst_utils.report.pages import SHOWN_CLASSES, classes_topic, mistakes_topic, unusual_topic
from tst_utils.report.tables import Cell, Number, Table, rate_cell

KEY = (
    "The held-out images are those calibration images that set the model's thresholds, and drift is a change from "
    "them. Familiarity is how near an image's features lie to the reference images'. Where it is low, the image is "
    "out of distribution (OOD). The shift score is how unusual it looks to the network's early layers. "
    "ECE, the expected calibration error, is the mean gap between confidence and accuracy."
)


def write_check_page(folder: Path, title: str, findings: Findings) -> None:
    stats, model, section = findings.stats, findings.stats.model, Section()
    page = Page(title, findings.notes, _answers(findings), [section], KEY, verdict=findings.advice.line)
    if findings.comparison and model.held_out:
        signals = signals_figure(stats.sample.signals, model.held_out)
        section.topics.append(Topic("What has changed", tables=[_drift_table(findings.comparison)], figures=[signals]))
    if findings.overall and stats.labelled.images.any():
        section.topics.append(classes_topic(stats.labelled, model.classes, model.thresholds))
    if ece := findings.overall.get("ece"):
        page.charts = [reliability_chart("On the labelled images", vars(stats.labelled.tally(ALL)), ece.value)]
        page.caption = RELIABILITY_KEY
        section.tables.append(_labelled_table(findings))
    elif findings.by_decision:
        section.topics.append(Topic("The labels of each decision", tables=[_decisions_table(findings)]))
    if findings.by_decision:
        section.topics.append(mistakes_topic(stats.mistakes.examples))
    section.topics.append(unusual_topic(stats.unusual.examples))
    section.topics.append(Topic("The shares of the classes", tables=[_shares_table(findings)], most_rows=SHOWN_CLASSES))
    write_page(folder, page)


def check_sentences(findings: Findings) -> list[str]:
    return [findings.advice.line, *(sentence for sentences in _answers(findings).values() for sentence in sentences)]


def _answers(findings: Findings) -> dict[str, list[str]]:
    stats, model = findings.stats, findings.stats.model
    drift, promise = [], []
    if findings.comparison and model.held_out:
        drift = [_drift_sentence(findings.comparison, stats, model.held_out)]
        if not findings.overall:
            drift.append(_estimate_sentence(findings, model.held_out))
    if findings.overall or not (findings.comparison and findings.comparison.drifted):
        promise = promise_sentences(model.thresholds, model.held_out, model.classes)
    opening = [
        ("Have the images drifted?", drift),
        ("What the labels show", _labelled_sentences(findings)),
    ]
    return dict(reversed(opening) if findings.breaks_promise else opening) | {
        "What is promised": promise,
        "How much gets answered": [_decisions_sentence(stats)],
    }


def _change_phrase(comparison: Comparison, name: str) -> str:
    if name != PREDICTED_CLASSES:
        return f"{name} is {comparison.changes[name].direction}"
    classes = [f"'{label}' went from {old:.1%} to {new:.1%}" for label, (old, new, _) in comparison.classes.items()]
    return "the predicted classes have other shares" + (f" ({some(classes)})" if classes else "")


def _drift_sentence(comparison: Comparison, stats: StreamingStats, held_out: HeldOut) -> str:
    if not (names := comparison.drifted):
        return f"No drift was found between the {stats.independent:,} images and the {len(held_out):,} held-out ones."
    sentence = (
        f"Drift: the {stats.independent:,} images differ from the calibration images by {comparison.size:.0%}: "
        f"{', '.join(_change_phrase(comparison, name) for name in names)}. "
        "What the model promises does not cover such images."
    )
    if names[0] == PREDICTED_CLASSES:
        sentence += " If only the class shares changed, --reweight adjusts the model to them."
    return sentence


def _estimate_sentence(findings: Findings, held_out: HeldOut) -> str:
    if (estimate := findings.estimated_accuracy) is None:
        return "The images have changed so much that no estimate of the accuracy can be trusted. Labels measure it."
    sentence = (
        f"The estimated accuracy is {estimate.value:.0f}% ({estimate.low:.0f}% to {estimate.high:.0f}%), against "
        f"{held_out.correct.mean():.0%} on the held-out images."
    )
    if findings.comparison and findings.comparison.drifted:
        sentence += " Such intervals have held under most corruptions, but are too high for unknown classes."
    return sentence


def _labelled_sentences(findings: Findings) -> list[str]:
    if not findings.by_decision:
        return []
    count = findings.stats.labelled.count(ALL)
    if accuracy := findings.overall.get("accuracy"):
        sentence = f"By the {count:,} labels, the accuracy is {accuracy.value:.1f}%"
    else:
        sentence = (
            f"The {count:,} labels go with some decisions more than with others, so they give no overall accuracy"
        )
    if error := findings.error_among_answered:
        sentence += ", and" if accuracy else ". By those of answered images,"
        sentence += f" {error.value:.1f}% of the answers are wrong ({error.low:.1f}% to {error.high:.1f}%)"
    elif not accuracy:
        return [f"{sentence}. None is of an answered image, so they cannot test the promise."]
    if contradictions := "; ".join(findings.contradictions[:5]):
        return [f"The promise is broken. The labels contradict it: {contradictions}.", f"{sentence}."]
    if findings.stats.model.thresholds.promise.is_empty:
        return [f"{sentence}."]
    return ["The labels do not contradict the promise.", f"{sentence}."]


def _decisions_sentence(stats: StreamingStats) -> str:
    thresholds, counts = stats.model.thresholds, stats.decisions
    answered, reviewed, rejected = np.divide((counts.answered, counts.reviewed, counts.rejected), counts.images)
    sentence = f"The model answers {answered:.1%} of the images, and sends {reviewed:.1%} to review."
    if counts.unusual and thresholds.guaranteed:
        sentence = f"{sentence.removesuffix('.')}; {counts.unusual / counts.images:.1%} of all look unusual."
    if acceptance := thresholds.ood_acceptance:
        sentence += f" It rejects {rejected:.1%} as OOD, where about {1 - acceptance:.0%} is usual."
    if thresholds.promise.coverage:
        sentence += f" A shortlist has {counts.listed / counts.images:.2f} classes on average."
    return sentence


def check_tables(findings: Findings) -> list[Table]:
    tables = [_drift_table(findings.comparison)] if findings.comparison else []
    tables.append(_shares_table(findings))
    if findings.by_decision:
        tables.append(_labelled_table(findings) if findings.overall else _decisions_table(findings))
    return tables


def _decisions_table(findings: Findings) -> Table:
    rows: list[list[Cell]] = [
        [name, Number(images, 0), Number(labelled, 0), rate_cell(accuracy)]
        for name, (images, labelled, accuracy) in findings.by_decision.items()
    ]
    note = "Each accuracy holds only if the labelled images were drawn at random among those with that decision."
    header = ["Decision", "Images", "Labelled", "Accuracy"]
    return Table("by-decision", "By decision, in percent with 95% intervals", header, rows, [note])


def _drift_table(comparison: Comparison) -> Table:
    of_classes = {f"predicted as {name}": change for name, (*_, change) in comparison.classes.items()}
    rows: list[list[Cell]] = [
        [
            name,
            Number(100 * change.size, 1, unit="percent"),
            Number(change.p_value, 4, is_p_value=True),
            f"yes, {change.direction}" if name in comparison.drifted or name in of_classes else "no",
        ]
        for name, change in (comparison.changes | of_classes).items()
    ]
    note = (
        "Change runs from 0%, where the two sets agree, to 100%, where they do not overlap. Drift is a change of "
        f"{SMALLEST_DRIFT:.0%} or more with a p-value up to {FALSE_ALARMS / len(comparison.changes):.4f}, or of "
        f"{SMALLEST_CLASS_DRIFT:.0%} of one class's share with a p-value up to {FALSE_ALARMS}."
    )
    return Table("drift", "Against the held-out images", ["Signal", "Change", "p-value", "Drift"], rows, [note])


def _shares_table(findings: Findings) -> Table:
    """Each class's share of the images, the largest change first."""
    model, new = findings.stats.model, findings.class_shares
    columns = {"New, estimated" if findings.shares_are_estimated else "New": new}
    order = np.argsort(-new, kind="stable")
    if model.held_out:
        old = usual_shares(model.held_out)
        columns, order = {"At calibration": old} | columns, np.argsort(-np.abs(new - old), kind="stable")
    rows: list[list[Cell]] = [
        [model.classes[label], *(Number(100 * shares[label], 1) for shares in columns.values())] for label in order
    ]
    return Table("class-shares", "Class shares, in percent", ["Class", *columns], rows)


def _labelled_table(findings: Findings) -> Table:
    """The figures by the labels, the class with the highest error first."""
    sums, classes, per_class = findings.stats.labelled, findings.stats.model.classes, findings.per_class
    order = np.argsort(-sums.wrong / np.maximum(sums.answered, 1), kind="stable").tolist()
    lines = [("All classes", ALL, findings.overall), *((classes[label], label, per_class[label]) for label in order)]
    rows: list[list[Cell]] = [
        [name, Number(sums.count(label), 0), *map(rate_cell, figures.values())] for name, label, figures in lines
    ]
    note = "Accuracy and coverage are of a class's own images. The others are of the images that are predicted as it."
    header = ["Class", "Images", "Accuracy", "ECE", "Answered", "Error among answered", "Coverage"]
    return Table("labelled", "By the labels, in percent with 95% intervals", header, rows, [note])
