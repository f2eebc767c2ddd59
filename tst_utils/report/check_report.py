"""The sentences, tables and page of `tst check`."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.config.names import printable
from tst_utils.decisions.drift import FALSE_ALARMS, PREDICTED_CLASSES, SMALLEST_DRIFT
from tst_utils.decisions.held_out import CONFIDENCE, HeldOut
from tst_utils.decisions.statements import promise_sentences
from tst_utils.evaluation.audit import Audit, Figures
from tst_utils.evaluation.findings import Comparison, Findings
from tst_utils.evaluation.survey import Survey, Unusual
from tst_utils.report.page import Picture, Section, write_page
from tst_utils.report.sheet import BLUE, GREY, Sheet
from tst_utils.report.table import Cell, Number, Table

THUMBNAIL = 192
KEY = (
    "The held-out images are those calibration images that set the model's thresholds, and drift is a change from "
    "them. Familiarity is how near an image's features lie to the reference images'. Where it is low, the image is "
    "out of distribution (OOD). ECE, the expected calibration error, is the mean gap between confidence and accuracy."
)
TITLES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "answered": "Answered",
    "error_among_answered": "Error among answered",
    "coverage": "Coverage",
}


def _drift_sentences(comparison: Comparison, survey: Survey, held_out: HeldOut) -> list[str]:
    if names := comparison.drifted:
        changes = [
            "the predicted classes have other shares"
            if name == PREDICTED_CLASSES
            else f"{name} is {comparison.changes[name].direction}"
            for name in names
        ]
        opening = (
            f"Drift: the {survey.images:,} images differ from the calibration images by {comparison.size:.0%}: "
            f"{', '.join(changes)}. What the model promises does not cover such images."
        )
        if names[0] == PREDICTED_CLASSES:
            opening += " If only the class shares changed, --reweight adjusts the model to them."
    else:
        opening = f"No drift was found between the {survey.images:,} images and the {len(held_out):,} held-out ones."
    estimate = (
        f"The estimated accuracy is {comparison.estimated_accuracy:.1%}, against {held_out.correct.mean():.1%} on the "
        "held-out images."
    )
    if comparison.drifted:
        estimate += " Under drift it is rough, and too high where images are of none of the model's classes."
    return [opening, estimate]


def _audit_sentences(audit: Audit, survey: Survey) -> list[str]:
    accuracy, error = (audit.overall.intervals[name] for name in ("accuracy", "error_among_answered"))
    assert accuracy is not None
    sentence = f"By the {audit.overall.images:,} labels, the accuracy is {accuracy.value:.1f}%"
    if error:
        sentence += f", and {error.value:.1f}% of the answers are wrong ({error.low:.1f} to {error.high:.1f})"
    if audit.contradictions:
        return [f"{sentence}.", f"The labels contradict the promise: {'; '.join(audit.contradictions[:5])}."]
    if survey.model.thresholds.promise.is_empty:
        return [f"{sentence}."]
    return [f"{sentence}.", "The labels do not contradict the promise."]


def check_sentences(findings: Findings) -> list[str]:
    survey, model, sentences = findings.survey, findings.survey.model, []
    if findings.comparison and model.held_out:
        sentences += _drift_sentences(findings.comparison, survey, model.held_out)
    answered, reviewed, rejected = survey.decisions / survey.images
    sentence = f"The model answers {answered:.1%} of the images, and sends {reviewed:.1%} to review."
    if acceptance := model.thresholds.ood_acceptance:
        sentence += f" It rejects {rejected:.1%} as OOD, where about {1 - acceptance:.0%} is usual."
    if model.thresholds.promise.coverage:
        sentence += f" A shortlist has {survey.listed / survey.images:.2f} classes on average."
    sentences.append(sentence)
    if findings.audit or not (findings.comparison and findings.comparison.drifted):
        sentences += promise_sentences(model.thresholds, model.held_out, model.classes)
    return sentences + (_audit_sentences(findings.audit, survey) if findings.audit else [])


def _drift_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [
            name,
            Number(100 * change.size, 1),
            Number(change.p_value, 4),
            f"yes, {change.direction}" if name in comparison.drifted else "no",
        ]
        for name, change in comparison.changes.items()
    ]
    note = (
        "Change runs from 0, where the two sets agree, to 100, where they do not overlap. "
        f"Drift is a change of {100 * SMALLEST_DRIFT:g} or more with a p-value up to {FALSE_ALARMS / len(rows):.4f}."
    )
    return Table("drift", "Against the held-out images", ["Signal", "Change", "p-value", "Drift"], rows, [note])


def _shares_table(findings: Findings) -> Table:
    """The largest change first."""
    model, new = findings.survey.model, findings.class_shares
    columns = {"New, estimated" if findings.shares_are_estimated else "New": new}
    order = np.argsort(-new, kind="stable")
    if model.held_out:
        old = np.bincount(model.held_out.labels, minlength=len(new)) / len(model.held_out)
        columns, order = {"Held out": old} | columns, np.argsort(-np.abs(new - old), kind="stable")
    rows: list[list[Cell]] = [
        [model.classes[label], *(Number(100 * shares[label], 1) for shares in columns.values())] for label in order
    ]
    return Table("class-shares", "Class shares, in percent", ["Class", *columns], rows)


def _audit_row(name: str, figures: Figures) -> list[Cell]:
    cells: list[Cell] = [
        Number(interval.value, 1, interval=(interval.low, interval.high)) if interval else ""
        for interval in figures.intervals.values()
    ]
    return [name, Number(figures.images, 0), *cells]


def _audit_table(audit: Audit) -> Table:
    """The highest error first."""
    errors = {name: figures.intervals["error_among_answered"] for name, figures in audit.per_class.items()}
    order = sorted(errors, key=lambda name: -getattr(errors[name], "value", 0))
    rows = [_audit_row("All classes", audit.overall), *(_audit_row(name, audit.per_class[name]) for name in order)]
    note = "Accuracy and coverage are of a class's own images. The others are of the images that are predicted as it."
    header = ["Class", "Images", *(TITLES[name] for name in audit.overall.intervals)]
    return Table("labelled", "By the labels, in percent with 95% intervals", header, rows, [note])


def check_tables(findings: Findings) -> list[Table]:
    tables = [_drift_table(findings.comparison)] if findings.comparison else []
    return [*tables, _shares_table(findings), *([_audit_table(findings.audit)] if findings.audit else [])]


def _signals_sheet(survey: Survey, held_out: HeldOut) -> Sheet:
    new = {name: values for name, values in survey.sample.signals.items() if name in held_out.signals}
    sheet = Sheet("signals", "The signals", "Without drift, the line follows the grey area.", len(new))
    with sheet.drawing():
        for panel, (name, values) in enumerate(new.items()):
            old, axes = held_out.signals[name], sheet.axes(panel, name.capitalize())
            edges = np.histogram_bin_edges(np.concatenate([old, values]).round(4), 20)
            old_share, new_share = (np.histogram(part.round(4), edges)[0] / len(part) for part in (old, values))
            axes.stairs(100 * old_share, edges, fill=True, color=GREY, alpha=0.35, label="held out")
            axes.stairs(100 * new_share, edges, color=BLUE, linewidth=1.6, label="new")
            axes.set(xlabel="Log-odds" if name == CONFIDENCE else name.capitalize(), ylabel="Images (%)")
            axes.set_ylim(top=1.25 * axes.get_ylim()[1])
            axes.legend(ncols=2, loc="upper center", borderpad=0)
    return sheet


def _picture(entry: Unusual) -> Picture:
    assert entry.pixels is not None
    image, file, answer = Image.fromarray(entry.pixels), io.BytesIO(), entry.prediction
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "PNG")
    return Picture(
        file.getvalue(), f"{answer.decision}: {answer.label}, {answer.confidence:.0%}", printable(entry.name)
    )


def _unusual_table(unusual: list[Unusual]) -> Table:
    rows: list[list[Cell]] = [
        [printable(name), answer.label, Number(answer.confidence, 4), answer.decision] for name, answer, _ in unusual
    ]
    return Table("unusual", "The most unusual, as a table", ["Image", "Label", "Confidence", "Decision"], rows)


def write_check_page(folder: Path, title: str, findings: Findings) -> None:
    survey, held_out = findings.survey, findings.survey.model.held_out
    section = Section(
        notes=findings.notes,
        pictures=[_picture(entry) for entry in survey.unusual if entry.pixels is not None],
        tables=check_tables(findings),
        sheets=[_signals_sheet(survey, held_out)] if held_out else [],
        details=[_unusual_table(survey.unusual)],
    )
    write_page(folder, title, {"": check_sentences(findings)}, [section], key=KEY)
