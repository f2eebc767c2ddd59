"""The charts that lead a page: reliability, and error against the share answered."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tst_utils.decisions.thresholds import percent
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.results import Row
from tst_utils.report.chart import Chart, Dot, Label, Line
from tst_utils.report.tables import FEW_IMAGES, model_name

RELIABILITY_KEY = (
    "Each dot is a bin of confidence. On the diagonal, the model is right as often as it says; below, it is "
    f"overconfident. A hollow dot has fewer than {FEW_IMAGES} images. Grey bars show each bin's share of the images."
)
CURVE_POINTS = 200
FIRST_SHARE = 0.05  # The error among fewer answers is mostly noise, and would set the scale.


def reliability_chart(title: str, bins: Mapping[str, Any], ece: float) -> Chart:
    """`bins` has each bin's `count`, and its summed `confidence` and `correct`."""
    count, confidence, correct = (np.asarray(bins[key]) for key in ("count", "confidence", "correct"))
    chart = Chart(title, f"ECE {ece:.2f}%", "Confidence (%)", "Accuracy (%)")
    edges, filled = np.linspace(0, 100, len(count) + 1), np.flatnonzero(count)
    for position in filled:
        left, right, share = edges[position], edges[position + 1], 100 * count[position] / count.sum()
        chart.lines.append(Line("bar", [(left, 0), (left, share), (right, share), (right, 0)]))
    chart.lines.append(Line("guide", [(0, 0), (100, 100)]))
    for position in filled:
        images = count[position]
        x, y = 100 * confidence[position] / images, 100 * correct[position] / images
        style = "faint" if images < FEW_IMAGES else ""
        chart.lines.append(Line(f"gap {style}", [(x, x), (x, y)]))
        chart.dots.append(Dot(style, (x, y), f"Confidence {x:.1f}%, accuracy {y:.1f}%, images {images:,.0f}"))
    return chart


def before_and_after(before: Row, after: Row, data: str = "test") -> list[Chart]:
    """One chart where they are the same model."""
    rows = {f"Before: {model_name(before)}": before, f"After: {model_name(after)}": after}
    if before is after:
        rows = {f"As it is: {model_name(before)}": before}
    return [reliability_chart(title, row.reliability[data], row.mean(data, "ece")) for title, row in rows.items()]


def error_chart(decision_metrics: DecisionMetrics, error_rate: float | None) -> Chart:
    """The curve is of one threshold for all classes, and the dot of the decisions that are served."""
    curve, test = decision_metrics.curve, decision_metrics.test
    chart = Chart("", "", "Test images answered (%)", "Answers that are wrong (%)", width=400, height=230)
    steps = np.flatnonzero(curve.answered >= min(FIRST_SHARE * test.images, test.answered or test.images))
    if len(steps) > CURVE_POINTS:
        steps = steps[np.linspace(0, len(steps) - 1, CURVE_POINTS).round().astype(int)]
    answered, errors = curve.answered[steps], curve.errors[steps]
    chart.lines.append(Line("curve", list(zip(100 * answered / test.images, 100 * errors / answered, strict=True))))
    if error_rate:
        chart.lines.append(Line("guide", [(0, 100 * error_rate), (100, 100 * error_rate)]))
        chart.labels.append(Label("", (0, 100 * error_rate), f"limit {percent(error_rate)}"))
    if error := test.error:
        point = 100 * test.answered / test.images, error.value
        chart.lines.append(Line("drop", [(point[0], 0), point]))
        chart.dots.append(Dot("served", point, f"Answered {point[0]:.1f}%, wrong {point[1]:.1f}%"))
        chart.labels.append(Label("served", point, "threshold"))
    chart.highest = 1.15 * max((y for line in chart.lines for _, y in line.points), default=0)
    return chart
