"""The metrics and intervals of an array of predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tst_utils.data.prediction_arrays import PROBABILITY_FLOOR, as_array, check, to_logits
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.evaluation.rows import record_test
from tst_utils.metrics.outcomes import Outcomes, Predictions
from tst_utils.storage.files import sole_writer, write_atomically
from tst_utils.storage.ownership import SCORED_FILE, holds_another_score, scored_file_note
from tst_utils.system.console import warn


@dataclass(frozen=True)
class Score:
    """Accuracy and the calibration errors are in percent."""

    n: int
    kind: str
    """What the predictions were taken for: logits, probabilities or percentages."""
    accuracy: float
    ece: float
    mce: float
    nll: float
    brier: float
    ece_equal_mass: float
    ece_classwise: float
    ce_debiased: float
    aurc: float
    ece_noise_floor: float
    images_behind_mce: int
    intervals: dict[str, tuple[float, float]]
    """95% intervals for accuracy, ece, nll and brier."""


def score_predictions(
    predictions: Any,
    labels: Any,
    kind: str,
    bins: int,
    name: str = "model",
    row: Callable[[int], str] = "Row {}".format,
) -> tuple[Score, Evaluation]:
    values, truth = check(as_array(predictions, "predictions"), as_array(labels, "labels"), row)
    logits, taken_for = to_logits(values, kind, row)
    logits -= logits.max(1, keepdims=True)  # In float64, so that a large common offset costs no precision.
    parts, gaps, step = [], np.zeros(()), max(1, 2_000_000 // logits.shape[1])
    for start in range(0, len(logits), step):
        chunk = Predictions.from_logits(torch.from_numpy(logits[None, start : start + step].clip(-1e30)))
        parts.append(chunk.outcomes(truth[start : start + step]))
        gaps = gaps + chunk.classwise_gaps(truth[start : start + step], bins)
    result = Row(name, None, [0])
    record_test(result, Outcomes.join(parts, -1), gaps, bins, 1000)

    notes = [f"The predictions were read as {taken_for}."]
    if values.shape[1] == 1:
        notes.append("The single column was read as one of two classes: the one that its name gives, or else class 1.")
    elif zeros := int((values[np.arange(len(truth)), truth] == (-np.inf if taken_for == "logits" else 0)).sum()):
        notes.append(
            f"The true class has probability 0 in {zeros} of the rows. The NLL counts that as {PROBABILITY_FLOOR:g}."
        )
    assert result.noise_floor is not None
    score = Score(
        len(truth),
        taken_for,
        **{metric: values[0] for metric, values in result.figures["test"].items()},
        ece_noise_floor=result.noise_floor.value,
        images_behind_mce=result.images_behind_mce,
        intervals={metric: (own.low, own.high) for metric, own in result.intervals.items()},
    )
    return score, Evaluation(name, [result], {"test": len(truth)}, bins, notes=notes)


def write_score_report(folder: Path, score: Score, evaluation: Evaluation, predictions: Path) -> None:
    from tst_utils.report.page import evaluation_section, write_page

    low, high = score.intervals["ece"]
    sentence = (
        f"On {score.n:,} images the ECE is {score.ece:.2f}, and the true one lies between {low:.2f} and {high:.2f} "
        f"(95%). A perfectly calibrated model would show about {score.ece_noise_floor:.2f}."
    )
    section = evaluation_section(evaluation, None)
    with sole_writer(folder):
        if holds_another_score(folder, predictions):
            warn(f"{folder} held the report of another file, which this one replaces.")
        write_page(folder, f"Calibration of {evaluation.title}", {"": [sentence]}, [section])
        write_atomically(folder / SCORED_FILE, scored_file_note(predictions))
