"""What a calibration's page and a check's share: classes, mistakes and unusual images."""

import io
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from tst_utils.config.names import printable
from tst_utils.decisions.thresholds import Thresholds, threshold_text
from tst_utils.evaluation.monitor import MISTAKES, Example, LabelledSums
from tst_utils.metrics.intervals import share_interval
from tst_utils.report.html import Picture, Topic
from tst_utils.report.tables import FEW_IMAGES, Cell, Number, Table, rate_cell

THUMBNAIL = 192
SHOWN_CLASSES = 10


def _class_row(sums: LabelledSums, label: int, thresholds: Thresholds) -> dict[str, Cell]:
    images, answered = sums.images[label], sums.answered[label]
    cells: dict[str, Cell] = {
        "Accuracy": rate_cell(share_interval(sums.right[label], images)),
        "Images": Number(int(images), 0),
        "Answers": Number(int(answered), 0),
        "Wrong answers": rate_cell(share_interval(sums.wrong[label], answered)),
    }
    if thresholds.promise.coverage:
        cells["Coverage"] = rate_cell(share_interval(sums.covered[label], images))
    if isinstance(thresholds.abstain_below, list):
        cells["Answers from"] = threshold_text(thresholds.abstain_below[label])
    return cells


def classes_topic(sums: LabelledSums, classes: Sequence[str], thresholds: Thresholds) -> Topic:
    """The lowest accuracy first, and of equals the class with more images. Those without an image come last."""
    accuracy = np.where(sums.images > 0, sums.right / np.maximum(sums.images, 1), np.inf)
    order = np.lexsort((-sums.images, accuracy)).tolist()
    cells = [_class_row(sums, label, thresholds) for label in order]
    rows = [[classes[label], *of_class.values()] for label, of_class in zip(order, cells, strict=True)]
    note = "Accuracy is of a class's own images, and answers are those that name the class. Brackets are 95% intervals."
    table = Table("classes", "Classes, worst first", ["Class", *cells[0]], rows, [note])
    worst, overall = order[0], sums.right.sum() / sums.images.sum()
    sentences = [
        f"The lowest accuracy is that of {classes[worst]}: {accuracy[worst]:.1%}, against {overall:.1%} overall."
    ]
    if np.median(sums.images[sums.images > 0]) < FEW_IMAGES:
        sentences.append(f"Most classes have fewer than {FEW_IMAGES} images here, so their order is largely chance.")
    if not (thresholds.promise.is_empty or thresholds.promise.per_class):
        sentences.append("The promise is for all classes together, so a single class may miss it. See --per-class.")
    return Topic(table.title, sentences, tables=[table], most_rows=SHOWN_CLASSES)


def _picture(example: Example) -> Picture:
    assert example.pixels is not None
    image, file, answer = Image.fromarray(example.pixels), io.BytesIO(), example.prediction
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "PNG")
    lines = [f"{answer.label}, {answer.confidence:.2%}", f"decision: {answer.decision}"]
    if example.truth is not None:
        lines.insert(1, f"labelled: {example.truth}")
    short_name = re.sub(r"^.*/(?=[^/]+/)", "", printable(example.name))  # The table has the whole path.
    return Picture(file.getvalue(), lines, short_name)


def _examples_topic(sentence: str, examples: Sequence[Example], table: Table) -> Topic:
    """Pictures with the table folded away, or for predictions the table's first rows."""
    pictures = [_picture(example) for example in examples if example.pixels is not None]
    return Topic(table.title, [sentence], pictures=pictures, tables=[table], most_rows=0 if pictures else MISTAKES)


def _answer_cells(example: Example) -> list[Cell]:
    answer = example.prediction
    return [answer.label, Number(answer.confidence, 4, unit="share"), answer.decision]


def mistakes_topic(mistakes: Sequence[Example]) -> Topic:
    title = "The most confident mistakes"
    if not mistakes:
        return Topic(title, ["The model made no mistake on these images."])
    rows = [[str(example.truth), *_answer_cells(example), printable(example.name)] for example in mistakes]
    table = Table("mistakes", title, ["Labelled", "Predicted", "Confidence", "Decision", "Image"], rows)
    return _examples_topic("The surest first. Some may be mistakes in the labels.", mistakes, table)


def unusual_topic(unusual: Sequence[Example]) -> Topic:
    rows = [[printable(example.name), *_answer_cells(example)] for example in unusual]
    table = Table("unusual", "The most unusual images", ["Image", "Label", "Confidence", "Decision"], rows)
    order = "confident" if unusual[0].prediction.ood_score is None else "familiar"
    return _examples_topic(f"The least {order} first.", unusual, table)
