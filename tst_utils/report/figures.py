"""The figures of one evaluation."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tst_utils.config.names import BASE_MODEL
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.report.result_tables import shift_name
from tst_utils.report.sheet import BLUE, COLOURS, GREY, VERMILION, Sheet
from tst_utils.training.run import Run
from tst_utils.training.stage2.stored_head import head_events
from tst_utils.training.tracking import read_curves

RELIABILITY_CAPTION = (
    "Each point is a bin of confidence: below the diagonal is overconfident, above it underconfident. "
    "The grey bars count the images in each bin. A head's seeds are pooled in the points."
)


def _count(images: float) -> str:
    return (
        f"{images / 1000:.{0 if images >= 9950 else 1}f}k"
        if images >= 999.5
        else f"{images:.0f}"
        if images >= 0.5
        else ""
    )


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
            axes = sheet.axes(panel, f"{label}\nECE {row.mean(data, 'ece'):.2f}", bottom=0.33)
            axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.8)
            axes.vlines(x, x, y, color=VERMILION, linewidth=3)
            axes.plot(x, y, "o-", color=BLUE, markersize=3.5, clip_on=False)
            axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[0, 0.5, 1], ylabel="Accuracy")

            counts = sheet.axes(panel, bottom=0.14, top=0.3)
            edges = np.linspace(0, 1, len(count) + 1)
            counts.stairs(count, edges, fill=True, color="#BBBBBB")
            for middle, images in zip(edges[:-1] + edges[1] / 2, count if len(count) <= 12 else [], strict=False):
                counts.text(middle, images, _count(images), ha="center", va="bottom", size=6.5)
            counts.set(xlim=(0, 1), ylim=(0, 1.4 * count.max()), xticks=[0, 0.5, 1], yticks=[])
            counts.set(xlabel="Confidence", ylabel="Images")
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
    sheet = Sheet("ece-by-severity", f"ECE under {shift_name(evaluation)}", caption, 2)

    def points(row: Row) -> tuple[range, list[float]]:
        return range(len(row.severity_ece) + 1), [row.mean("test", "ece"), *row.severity_ece]

    return _lines_sheet(sheet, evaluation.rows, points, xlabel="Severity", ylabel="ECE (%)")


def _roc_sheet(evaluation: Evaluation) -> Sheet:
    caption = f"The test set against {' and '.join(evaluation.ood_sets)}, scored by the largest probability."
    labels = {"xlabel": "Share of OOD images accepted", "ylabel": "Share of test images accepted", "xlim": (0, 1)}
    sheet = Sheet("roc", "OOD detection (ROC)", caption, 2)
    return _lines_sheet(sheet, evaluation.rows, lambda row: (row.roc, np.linspace(0, 1, len(row.roc))), **labels)


def _draw_curves(axes: Axes, curves: list[dict[str, dict[int, float]]], chosen: list[int]) -> None:
    width = 1.3 if len(curves) == 1 else 0.6
    for own, epoch in zip(curves, chosen, strict=True):
        for tag, colour, dashes in (("train/loss", GREY, "--"), ("val/loss", BLUE, "-")):
            steps = sorted(own.get(tag, {}))
            axes.plot(steps, [own[tag][step] for step in steps], dashes, color=colour, linewidth=width)
        if epoch in own.get("val/loss", {}):
            axes.plot(epoch, own["val/loss"][epoch], "o", color=VERMILION, markersize=4, zorder=3)
    axes.set(xlabel="Epoch", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(axes.lines[:3], ["training", "validation", "chosen epoch"][: len(axes.lines)], fontsize=7.5)


def _training_sheet(evaluation: Evaluation, run: Run) -> Sheet | None:
    panels = {}
    for row in evaluation.rows:
        if "selected_epochs" in row.settings and row.model not in panels:
            folders = [
                run.events / "base" if row.model == BASE_MODEL else head_events(run, row.model, s) for s in row.seeds
            ]
            if any(curves := [read_curves(folder) for folder in folders]):
                panels[row.model] = curves, row.settings["selected_epochs"]
    if not panels:
        return None
    sheet = Sheet("training", "Training curves", "From the run's TensorBoard events, one line a seed.", len(panels))
    with sheet.drawing():
        for panel, (model, (curves, chosen)) in enumerate(panels.items()):
            _draw_curves(sheet.axes(panel, model), curves, chosen)
    return sheet


def evaluation_sheets(evaluation: Evaluation, run: Run | None) -> list[Sheet]:
    rows = evaluation.rows
    sheets = [reliability_sheet("reliability", "Reliability on the test set", [(r.label, r, "test") for r in rows])]
    if evaluation.shift:
        name = shift_name(evaluation)
        panels = [(f"{row.label}\n{name}", row, "shift") for row in rows]
        sheets += [
            reliability_sheet("reliability-shift", f"Reliability under {name}", panels),
            _severity_sheet(evaluation),
        ]
    if evaluation.ood_sets:
        sheets.append(_roc_sheet(evaluation))
    if run and (training := _training_sheet(evaluation, run)):
        sheets.append(training)
    return sheets
