"""Every chart and figure of a report."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tst_utils.decisions.thresholds import CONFIDENCE, HeldOut, percent
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.results import Evaluation, Row, TrainingCurves
from tst_utils.report.drawing import Chart, Dot, Figure, Line, Point, Style, Text, ticks
from tst_utils.report.tables import FEW_IMAGES, model_name, shift_name

# Okabe and Ito's colours, which colour-blind readers can tell apart. The models' lines differ in their dashes as well.
BLUE, VERMILION = "#0072B2", "#D55E00"
COLOURS = ("#000000", "#E69F00", BLUE, "#009E73", VERMILION, "#CC79A7", "#56B4E9")
DASHES = ((), (7, 3), (2, 2), (8, 2, 2, 2))
CURVE, GUIDE, BAR = Style(BLUE, 2), Style("#666666", 1, (4, 3)), Style("#FFFFFF", 1, fill="#D3D3D3")
FULL_DOT, HOLLOW_DOT = Style(BLUE, 1.3, fill=BLUE), Style(BLUE, 1.3, fill="#FFFFFF")
GAP, FAINT_GAP, MARK = Style(VERMILION, 3), Style("#E69E66", 1), Style(VERMILION, 2, fill=VERMILION)

SHIFT_FIGURES = SHIFT_RELIABILITY, SHIFT_SEVERITY = "reliability-shift", "ece-by-severity"
RELIABILITY_KEY = (
    "Each dot is a bin of confidence. On the diagonal, the model is right as often as it says; below, it is "
    f"overconfident. A hollow dot has fewer than {FEW_IMAGES} images. Grey bars show each bin's share of the images."
)
CURVE_POINTS = 200
FIRST_SHARE = 0.05  # The error among fewer answers is mostly noise, and would set the scale.


def reliability_chart(title: str, bins: Mapping[str, Any], ece: float) -> Chart:
    """A reliability diagram. `bins` has each bin's `count`, and its summed `confidence` and `correct`."""
    count, confidence, correct = (np.asarray(bins[key]) for key in ("count", "confidence", "correct"))
    chart = Chart(title, "Confidence (%)", "Accuracy (%)", f"ECE {ece:.2f}%")
    edges, filled = np.linspace(0, 100, len(count) + 1), np.flatnonzero(count)
    for position in filled:
        chart.lines.append(Line(_steps(edges[position : position + 2], [100 * count[position] / count.sum()]), BAR))
    chart.lines.append(Line([(0, 0), (100, 100)], GUIDE))
    for position in filled:
        images = count[position]
        x, y = 100 * confidence[position] / images, 100 * correct[position] / images
        gap, dot = (FAINT_GAP, HOLLOW_DOT) if images < FEW_IMAGES else (GAP, FULL_DOT)
        chart.lines.append(Line([(x, x), (x, y)], gap))
        chart.dots.append(Dot((x, y), dot, f"Confidence {x:.1f}%, accuracy {y:.1f}%, images {images:,.0f}"))
    return chart


def _steps(edges: np.ndarray, heights: Iterable[float]) -> list[Point]:
    """The outline of a histogram."""
    return list(zip(np.repeat(edges, 2), [0, *np.repeat(list(heights), 2), 0], strict=True))


def row_reliability(title: str, row: Row, data: str = "test") -> Chart:
    return reliability_chart(title, row.reliability[data], row.mean(data, "ece"))


def before_and_after(before: Row, after: Row, data: str = "test") -> list[Chart]:
    """The reliability diagrams of two models, or one diagram where they are the same."""
    if before is after:
        return [row_reliability(f"As it is: {model_name(before)}", before, data)]
    return [
        row_reliability(f"Before: {model_name(before)}", before, data),
        row_reliability(f"After: {model_name(after)}", after, data),
    ]


def reliability_figure(name: str, title: str, charts: Sequence[Chart]) -> Figure:
    return Figure(name, title, f"{RELIABILITY_KEY} Seeds are pooled.", charts)


def evaluation_figures(evaluation: Evaluation, curves: Sequence[TrainingCurves]) -> list[Figure]:
    """The figures that show all models of an evaluation."""
    charts = [row_reliability(row.label, row) for row in evaluation.rows]
    figures = [reliability_figure("reliability", "Reliability on the test set", charts)]
    if evaluation.shift:
        name = shift_name(evaluation)
        charts = [row_reliability(f"{row.label}, under {name}", row, "shift") for row in evaluation.rows]
        figures.append(reliability_figure(SHIFT_RELIABILITY, f"Reliability under {name}", charts))
    if evaluation.rows[0].severity_ece:
        figures.append(_severity_figure(evaluation))
    if evaluation.ood_sets:
        figures.append(_roc_figure(evaluation))
    if curves:
        caption = "From the run's TensorBoard events, one line a seed."
        figures.append(Figure("training", "Training curves", caption, list(map(_training_chart, curves))))
    return figures


def _line_for_each(points: Mapping[str, Sequence[Point]], x_label: str, y_label: str) -> Chart:
    """A chart with a line for each row's label."""
    chart = Chart("", x_label, y_label, is_broad=True)
    for label, colour, dashes in zip(points, itertools.cycle(COLOURS), itertools.cycle(DASHES)):
        chart.key[label] = Style(colour, 1.5, dashes)
        chart.lines.append(Line(points[label], chart.key[label]))
    return chart


def _severity_figure(evaluation: Evaluation) -> Figure:
    points = {row.label: list(enumerate([row.mean("test", "ece"), *row.severity_ece])) for row in evaluation.rows}
    chart = _line_for_each(points, "Severity", "ECE (%)")
    chart.x_ticks = range(len(evaluation.rows[0].severity_ece) + 1)
    chart.fit_y_axis()
    caption = "All corruptions of one severity are pooled. Severity 0 is the clean test set."
    return Figure(SHIFT_SEVERITY, f"ECE under {shift_name(evaluation)}", caption, [chart])


def _roc_figure(evaluation: Evaluation) -> Figure:
    accepted = np.linspace(0, 100, len(evaluation.rows[0].roc))
    points = {row.label: list(zip(100 * np.array(row.roc), accepted, strict=True)) for row in evaluation.rows}
    chart = _line_for_each(points, "OOD images accepted (%)", "Test images accepted (%)")
    caption = f"The test set against {' and '.join(evaluation.ood_sets)}, scored by the largest probability."
    return Figure("roc", "OOD detection by the largest probability (ROC)", caption, [chart])


def _training_chart(curves: TrainingCurves) -> Chart:
    width = 1.5 if len(curves.of_seeds) == 1 else 0.8
    key = {"training": GUIDE._replace(width=width), "validation": CURVE._replace(width=width), "chosen epoch": MARK}
    chart = Chart(curves.model, "Epoch", "Loss", key=key)
    for of_seed, chosen in zip(curves.of_seeds, curves.chosen_epochs, strict=True):
        for name, tag in {"training": "train/loss", "validation": "val/loss"}.items():
            if points := [point for point in sorted(of_seed.get(tag, {}).items()) if math.isfinite(point[1])]:
                chart.lines.append(Line(points, key[name]))
            if name == "validation":
                chart.dots += [Dot(point, MARK) for point in points if point[0] == chosen]
    chart.x_ticks = ticks(0, max((line.points[-1][0] for line in chart.lines), default=1), least_step=1)
    chart.fit_y_axis(from_zero=False)
    return chart


def error_chart(decision_metrics: DecisionMetrics, error_rate: float | None, is_bound: bool) -> Chart:
    """The error against the share answered, as a curve for one threshold on all classes, and a dot as it is served.

    With `is_bound`, the dot has the promised rate for its error.
    """
    curve, test = decision_metrics.curve, decision_metrics.test
    chart = Chart("", "Test images answered (%)", "Answers that are wrong (%)", is_broad=True)
    steps = np.flatnonzero(curve.answered >= min(FIRST_SHARE * test.images, test.answered or test.images))
    if len(steps) > CURVE_POINTS:
        steps = steps[np.linspace(0, len(steps) - 1, CURVE_POINTS).round().astype(int)]
    answered, errors = curve.answered[steps], curve.errors[steps]
    chart.lines.append(Line(list(zip(100 * answered / test.images, 100 * errors / answered, strict=True)), CURVE))
    if error_rate:
        chart.lines.append(Line([(0, 100 * error_rate), (100, 100 * error_rate)], GUIDE))
        chart.labels.append(Text((0, 100 * error_rate), f"limit {percent(error_rate)}"))
    if error := test.error:
        x, y = 100 * test.answered / test.images, 100 * error_rate if is_bound and error_rate else error.value
        chart.lines.append(Line([(x, 0), (x, y)], Style(VERMILION, 1)))
        chart.dots.append(Dot((x, y), MARK, f"Answered {x:.1f}%, wrong {'at most ' * is_bound}{y:.1f}%"))
        chart.labels.append(Text((x, y), "threshold", colour="#A84A00"))
    chart.fit_y_axis(headroom=1.1)  # For the labels.
    return chart


def signals_figure(new: Mapping[str, np.ndarray], held_out: HeldOut) -> Figure:
    """A check's histograms: each signal on the new images, over the same on the held-out ones."""
    charts = []
    for name in filter(held_out.signals.__contains__, new):
        x_label = "Log-odds" if name == CONFIDENCE else name.capitalize()
        chart = Chart(name.capitalize(), x_label, "Images (%)", key={"held out": BAR, "new": CURVE})
        samples = held_out.signals[name].round(4), new[name].round(4)
        edges = np.histogram_bin_edges(np.concatenate(samples), 20)
        for values, style in zip(samples, chart.key.values(), strict=True):
            chart.lines.append(Line(_steps(edges, 100 * np.histogram(values, edges)[0] / len(values)), style))
        chart.x_ticks = ticks(float(edges[0]), float(edges[-1]))
        chart.fit_y_axis()
        charts.append(chart)
    return Figure("signals", "The signals", "Without drift, the line follows the grey area.", charts)
