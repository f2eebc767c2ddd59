"""`tst score`: the metrics and intervals of predictions from any framework."""

import dataclasses
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tst_utils.calibrators.base import given_logits
from tst_utils.config.commands import ScoreConfig
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import printable
from tst_utils.console import descriptions_in, is_main_process, say, show
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.prediction_files import read_predictions
from tst_utils.data.predictions import GivenPredictions, LabelledGuesses, labelled_logits
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_guesses, score_model
from tst_utils.metrics.scores import NEED_ALL_PROBABILITIES
from tst_utils.report.html import Topic, write_page
from tst_utils.report.pages import evaluation_page
from tst_utils.report.tables import evidence_tables, headline_tables
from tst_utils.storage.files import sole_writer, write_atomically
from tst_utils.storage.ownership import SCORE, SCORED_FILE, check_owner, default_score_folder, scored_file_note


@dataclass(frozen=True)
class Score:
    """The figures of some predictions. Accuracy and the calibration errors are in percent."""

    n: int
    kind: str
    """What the predictions were taken for: logits, probabilities or percentages.

    Or guesses, for a file with only the top class and its confidence. Then nll, brier and ece_classwise are None.
    """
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


def main(config: ScoreConfig) -> None:
    if not is_main_process():  # Under a launcher, one process does it.
        return
    out = config.out or (None if config.json else default_score_folder(config.predictions))
    if out:
        check_owner(out, SCORE, inputs=[config.predictions, *filter(None, [config.labels])])
    given = read_predictions(config.predictions, PredictionSettings.of(config))
    result, evaluation = score_predictions(given, config.bins, printable(config.predictions.stem))
    for note in evaluation.notes:
        say(note)
    if out:
        _write_report(out, result, evaluation, config.predictions)
    if config.json:
        show(json.dumps(asdict(result)))
    else:
        show(
            "\n".join(_sentences(result, evaluation)),
            *(table.text() for table in headline_tables(evaluation) + evidence_tables(evaluation)),
            f"Report: {out}/report.html",
        )


def score_predictions(
    given: GivenPredictions | LabelledGuesses, bins: int, name: str = "model"
) -> tuple[Score, Evaluation]:
    row, images, taken_for, notes = _row(given, bins, name)
    assert row.noise_floor is not None
    public = {field.name for field in dataclasses.fields(Score)}
    figures: dict[str, Any] = dict.fromkeys(NEED_ALL_PROBABILITIES)
    figures |= {metric: values[0] for metric, values in row.figures["test"].items() if metric in public}
    score = Score(
        images,
        taken_for,
        **figures,
        ece_noise_floor=row.noise_floor.value,
        images_behind_mce=row.images_behind_mce,
        intervals={metric: (interval.low, interval.high) for metric, interval in row.intervals.items()},
    )
    lines, descriptions = list(map(printable, notes)), list(map(printable, descriptions_in(notes)))
    return score, Evaluation(name, [row], {"test": images}, bins, notes=lines, descriptions=descriptions)


def _row(given: GivenPredictions | LabelledGuesses, bins: int, name: str) -> tuple[Row, int, str, list[str]]:
    """The figures, the number of images, what the predictions were taken for, and notes."""
    if isinstance(given, LabelledGuesses):
        row = score_guesses(name, given.confidence, given.correct, bins, given.groups)
        return row, len(given.correct), "guesses", given.notes
    predictions = labelled_logits(given, to_calibrate=False)
    test = FeatureSet(predictions.logits, predictions.labels, predictions.groups)
    row = score_model(Predictor.of(name, given_logits), EvaluationSets(test), bins)
    return row, len(test), predictions.taken_for, predictions.notes


def _sentences(score: Score, evaluation: Evaluation) -> list[str]:
    [row] = evaluation.rows
    assert row.noise_floor is not None
    confidence = 100 * sum(row.reliability["test"]["confidence"]) / score.n
    means = f"mean confidence is {confidence:.2f}%, and their accuracy {score.accuracy:.2f}%"
    if score.ece <= row.noise_floor.high:
        opening = "These predictions cannot be told from perfectly calibrated ones"
    elif abs(confidence - score.accuracy) < score.ece / 2:
        opening = "These predictions are miscalibrated, in parts too confident and in parts too little"
    else:
        opening = f"These predictions are {'over' if confidence > score.accuracy else 'under'}confident"
    low, high = score.intervals["ece"]
    return [
        f"{opening}. Their {means}.",
        f"On {score.n:,} images the ECE is {score.ece:.2f}%, and with 95% confidence the true one lies between "
        f"{low:.2f}% and {high:.2f}%. A perfectly calibrated model would show about {score.ece_noise_floor:.2f}%.",
    ]


def _write_report(folder: Path, score: Score, evaluation: Evaluation, predictions: Path) -> None:
    answers = {"The finding": _sentences(score, evaluation)}
    topics = [Topic("The figures", tables=headline_tables(evaluation))]
    page = evaluation_page(evaluation, answers, topics, evaluation.rows[0])
    with sole_writer(folder):
        write_page(folder, page)
        write_atomically(folder / SCORED_FILE, scored_file_note(predictions))
