"""The tables of `tst check`."""

import numpy as np

from tst_utils.decisions.class_shares import usual_shares
from tst_utils.decisions.drift import FALSE_ALARMS, SMALLEST_CLASS_DRIFT, SMALLEST_DRIFT
from tst_utils.evaluation.audit import Audit, Figures
from tst_utils.evaluation.findings import Comparison, Findings
from tst_utils.report.table import Cell, Number, Table, rate_cell

TITLES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "answered": "Answered",
    "error_among_answered": "Error among answered",
    "coverage": "Coverage",
}


def _drift_table(comparison: Comparison) -> Table:
    of_classes = {f"predicted as {name}": change for name, (*_, change) in comparison.classes.items()}
    rows: list[list[Cell]] = [
        [
            name,
            Number(100 * change.size, 1, unit="percent"),
            Number(change.p_value, 4, is_chance=True),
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
    """The largest change first."""
    model, new = findings.survey.model, findings.class_shares
    columns = {"New, estimated" if findings.shares_are_estimated else "New": new}
    order = np.argsort(-new, kind="stable")
    if model.held_out:
        old = usual_shares(model.held_out)
        columns, order = {"At calibration": old} | columns, np.argsort(-np.abs(new - old), kind="stable")
    rows: list[list[Cell]] = [
        [model.classes[label], *(Number(100 * shares[label], 1) for shares in columns.values())] for label in order
    ]
    return Table("class-shares", "Class shares, in percent", ["Class", *columns], rows)


def _audit_row(name: str, figures: Figures) -> list[Cell]:
    return [name, Number(figures.images, 0), *map(rate_cell, figures.intervals.values())]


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
