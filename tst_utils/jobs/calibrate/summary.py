"""What calibration chose and why, in sentences and a table."""

import numpy as np
import torch

from tst_utils.calibrators.choice import Standing
from tst_utils.config.names import BASE_MODEL, TEMPERATURE
from tst_utils.evaluation.predictors import logits_of
from tst_utils.evaluation.results import Evaluation
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.report.result_tables import REFERENCES
from tst_utils.report.table import Cell, Number, Table
from tst_utils.serving.decider import ServedNetwork
from tst_utils.training.feature_store import FeatureSet

NEARLY_PERFECT = 0.995


def suspicion_of_training_data(own: Outcomes) -> str | None:
    if len(own.correct) < 50 or own.correct.mean() < NEARLY_PERFECT:
        return None
    return (
        f"The model is right on {own.correct.mean():.1%} of the calibration images, so it was probably "
        "trained on them. Calibration needs images that it has not seen."
    )


def choice_table(table: list[Standing], chosen: str, images: int, folds: int) -> Table:
    rows: list[list[Cell]] = [
        [own.name, "chosen" * (own.name == chosen), *(Number(value, 4) for value in (own.nll, own.behind, own.noise))]
        for own in table
    ]
    how = f"by {folds}-fold cross-validation" if folds > 1 else "held out from the fit"
    note = "From the simplest down. The first whose distance behind the best is within noise (one-sided 95%) wins."
    asked = [] if chosen in (own.name for own in table) else [f"None of these is served: {chosen} was asked for."]
    header = ["Candidate", "Choice", "NLL", "Behind the best", "Noise"]
    return Table("choice", f"The choice, on {images:,} images {how}", header, rows, [note, *asked])


def choice_sentences(evaluation: Evaluation, chosen: str, on_request: bool, dropped_classes: int) -> list[str]:
    row = evaluation.row(chosen)
    assert row is not None
    if chosen == BASE_MODEL:
        opening = "Keep the model's own logits" if dropped_classes else "Change nothing"
        opening += ": no candidate beat the base model on held-out images by more than noise."
    else:
        reason = "as asked" if on_request else "the simplest candidate within noise of the best on held-out images"
        opening = f"The calibrated model uses {REFERENCES.get(chosen, chosen)}, {reason}."
    if dropped_classes:
        opening += f" The base model here is yours without its {dropped_classes} classes that the data lacks."
    images = evaluation.images["test"]
    accuracy, ece, nll = (row.mean("test", metric) for metric in ("accuracy", "ece", "nll"))
    result = f"On the {images:,} test images it has accuracy {accuracy:.2f}, ECE {ece:.2f} and NLL {nll:.4f}."
    if row.noise_floor:
        result += f" A perfectly calibrated model would show an ECE of about {row.noise_floor.value:.2f} on so many."
    sentences = [opening, result]
    for model in (BASE_MODEL, TEMPERATURE):
        if (other := evaluation.row(model)) and model in row.versus:
            change = row.versus[model]["nll"]
            judgement = (
                ("better" if change.value < 0 else "worse") + ", beyond noise"
                if change.excludes_zero
                else "within noise"
            )
            figures = f"ECE {other.mean('test', 'ece'):.2f}, NLL {other.mean('test', 'nll'):.4f}"
            sentences.append(f"Against {REFERENCES[model]} ({figures}), its NLL is {judgement}.")
    return sentences


def verdict_sentence(network: ServedNetwork, test: FeatureSet) -> str:
    def verdicts(features: torch.Tensor) -> torch.Tensor:
        probabilities, abstain, _, ood = network.from_features(features)
        return torch.stack([probabilities.argmax(1), abstain, ood], 1)

    predicted, abstained, flagged = logits_of(verdicts, test).cpu().numpy().T
    answered = abstained == 0
    errs = f" and errs on {np.mean((predicted != test.labels)[answered]):.1%} of those" if answered.any() else ""
    return (
        f"Aiming at an error rate of {network.thresholds.error_rate:.1%}, it answers {answered.mean():.1%} of the test "
        f"images{errs}. It flags {flagged.mean():.1%} of them as OOD."
    )
