"""The figures of one evaluation."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tst_utils.decisions.thresholds import CONFIDENCE, HeldOut
from tst_utils.evaluation.results import Evaluation, Row, TrainingCurves
from tst_utils.report.sheet import BLUE, COLOURS, GREY, VERMILION, Sheet
from tst_utils.report.tables import shift_name

SHIFT_SHEETS = SHIFTED_SHEET, SEVERITY_SHEET = "reliability-shift", "ece-by-severity"
RELIABILITY_CAPTION = (
    "Each point is a bin of confidence: below the diagonal is overconfident, above it underconfident. "
    "The grey bars count the images in each bin. A head's seeds are pooled in the points."
)


def _count(images: float) -> str:
    if images >= 9950:
        return f"{images / 1000:.0f}k"
    if images >= 999.5:
        return f"{images / 1000:.1f}k"
    return f"{images:.0f}" if images >= 0.5 else ""


def reliability_sheet(name: str, title: str, panels: Sequence[tuple[str, Row, str]]) -> Sheet:
    """`panels` are a title, a row and the name of the data."""
    sheet = Sheet(name, title, RELIABILITY_CAPTION, len(panels))
    with sheet.drawing():
        for panel, (label, row, data) in enumerate(panels):
            count, confidence, correct = (
                np.array(row.reliability[data][key]) for key in ("count", "confidence", "correct")
            )
            filled = count > 0
            x, y = confidence[filled] / count[filled], correct[filled] / count[filled]
            axes = sheet.axes(panel, f"{label}\nECE {row.mean(data, 'ece'):.2f}%", bottom=0.33)
            axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.8)
            axes.vlines(x, x, y, color=VERMILION, linewidth=3)
            axes.plot(x, y, "o-", color=BLUE, markersize=3.5, clip_on=False)
            axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[0, 0.5, 1], ylabel="Accuracy (%)")
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0, symbol=""))

            counts = sheet.axes(panel, bottom=0.14, top=0.3)
            edges = np.linspace(0, 1, len(count) + 1)
            counts.stairs(count, edges, fill=True, color="#BBBBBB")
            for middle, images in zip(edges[:-1] + edges[1] / 2, count if len(count) <= 12 else [], strict=False):
                counts.text(middle, images, _count(images), ha="center", va="bottom", size=6.5)
            counts.set(xlim=(0, 1), ylim=(0, 1.4 * count.max()), xticks=[0, 0.5, 1], yticks=[])
            counts.set(xlabel="Confidence (%)", ylabel="Images")
            counts.xaxis.set_major_formatter(PercentFormatter(1, 0, symbol=""))
    return sheet


def _lines_sheet(sheet: Sheet, rows: Sequence[Row], points: Callable[[Row], tuple[Any, Any]], **labels: Any) -> Sheet:
    """A line for each row in the first panel, and the legend in the second."""
    with sheet.drawing():
        axes, lines = sheet.axes(0, sheet.title), []
        for position, row in enumerate(rows):
            x, y = points(row)
            style: dict[str, Any] = {
                "color": COLOURS[position % len(COLOURS)],
                "marker": "osD^vP"[position % 6],
                "markersize": 3.5,
            }
            dashes = ("-", "--", ":", "-.")[position // len(COLOURS) % 4]
            lines += axes.plot(x, y, linestyle=dashes, linewidth=1.2, markevery=max(1, len(x) // 5), **style)
        axes.set(**labels)
        axes.set_ylim(bottom=0)
        key = sheet.axes(1, bottom=0.02, top=0.98)
        key.axis("off")
        names = [textwrap.fill(f" {row.label}", 34) for row in rows]  # The space keeps a leading _ from hiding a name.
        key.legend(lines, names, loc="center left", bbox_to_anchor=(-0.2, 0.5), fontsize=min(8.5, 130 / len(rows)))
    return sheet


def _severity_sheet(evaluation: Evaluation) -> Sheet:
    caption = "All corruptions of one severity are pooled. Severity 0 is the clean test set."
    sheet = Sheet(SEVERITY_SHEET, f"ECE under {shift_name(evaluation)}", caption, 2)

    def points(row: Row) -> tuple[range, list[float]]:
        return range(len(row.severity_ece) + 1), [row.mean("test", "ece"), *row.severity_ece]

    return _lines_sheet(sheet, evaluation.rows, points, xlabel="Severity", ylabel="ECE (%)")


def _roc_sheet(evaluation: Evaluation) -> Sheet:
    caption = f"The test set against {' and '.join(evaluation.ood_sets)}, scored by the largest probability."
    labels = {"xlabel": "OOD images accepted (%)", "ylabel": "Test images accepted (%)", "xlim": (0, 100)}
    sheet = Sheet("roc", "OOD detection by the largest probability (ROC)", caption, 2)

    def points(row: Row) -> tuple[np.ndarray, np.ndarray]:
        return 100 * np.array(row.roc), np.linspace(0, 100, len(row.roc))

    return _lines_sheet(sheet, evaluation.rows, points, **labels)


def _draw_curves(axes: Axes, curves: list[dict[str, dict[int, float]]], chosen: list[int]) -> None:
    width = 1.3 if len(curves) == 1 else 0.6
    for of_seed, epoch in zip(curves, chosen, strict=True):
        for tag, colour, dashes in (("train/loss", GREY, "--"), ("val/loss", BLUE, "-")):
            steps = sorted(of_seed.get(tag, {}))
            axes.plot(steps, [of_seed[tag][step] for step in steps], dashes, color=colour, linewidth=width)
        if epoch in of_seed.get("val/loss", {}):
            axes.plot(epoch, of_seed["val/loss"][epoch], "o", color=VERMILION, markersize=4, zorder=3)
    axes.set(xlabel="Epoch", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(axes.lines[:3], ["training", "validation", "chosen epoch"][: len(axes.lines)], fontsize=7.5)


def _training_sheet(models: Sequence[TrainingCurves]) -> Sheet:
    sheet = Sheet("training", "Training curves", "From the run's TensorBoard events, one line a seed.", len(models))
    with sheet.drawing():
        for panel, curves in enumerate(models):
            _draw_curves(sheet.axes(panel, curves.model), curves.of_seeds, curves.chosen_epochs)
    return sheet


def signals_sheet(new: Mapping[str, np.ndarray], held_out: HeldOut) -> Sheet:
    """Of a check."""
    shared = {name: values for name, values in new.items() if name in held_out.signals}
    sheet = Sheet("signals", "The signals", "Without drift, the line follows the grey area.", len(shared))
    with sheet.drawing():
        for panel, (name, values) in enumerate(shared.items()):
            old, axes = held_out.signals[name], sheet.axes(panel, name.capitalize())
            edges = np.histogram_bin_edges(np.concatenate([old, values]).round(4), 20)
            old_share, new_share = (np.histogram(part.round(4), edges)[0] / len(part) for part in (old, values))
            axes.stairs(100 * old_share, edges, fill=True, color=GREY, alpha=0.35, label="held out")
            axes.stairs(100 * new_share, edges, color=BLUE, linewidth=1.6, label="new")
            axes.set(xlabel="Log-odds" if name == CONFIDENCE else name.capitalize(), ylabel="Images (%)")
            axes.set_ylim(top=1.25 * axes.get_ylim()[1])
            axes.legend(ncols=2, loc="upper center", borderpad=0)
    return sheet


def evaluation_sheets(evaluation: Evaluation, curves: Sequence[TrainingCurves]) -> list[Sheet]:
    rows = evaluation.rows
    sheets = [reliability_sheet("reliability", "Reliability on the test set", [(r.label, r, "test") for r in rows])]
    if evaluation.shift:
        name = shift_name(evaluation)
        panels = [(f"{row.label}\n{name}", row, "shift") for row in rows]
        sheets.append(reliability_sheet(SHIFTED_SHEET, f"Reliability under {name}", panels))
    if rows[0].severity_ece:
        sheets.append(_severity_sheet(evaluation))
    if evaluation.ood_sets:
        sheets.append(_roc_sheet(evaluation))
    if curves:
        sheets.append(_training_sheet(curves))
    return sheets
