"""Whether the images will do to calibrate this model."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.base import Classifier, outcomes_of
from tst_utils.console import Note
from tst_utils.data.class_columns import guesses_contradict_order
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import likeliest

FEWEST_IMAGES = 20
NEARLY_PERFECT = 0.995


def check_enough_to_calibrate(data: str, images: int) -> None:
    if images < FEWEST_IMAGES:
        raise TstError(f"{data} leaves {images} images to calibrate on, and at least {FEWEST_IMAGES} are needed.")


def note_training_data(classifier: Classifier, pool: FeatureSet, note: Note) -> None:
    correct = outcomes_of(classifier, pool).correct
    if len(correct) >= 50 and correct.mean() >= NEARLY_PERFECT:
        note(
            f"The model is right on {correct.mean():.1%} of the calibration images, so it was probably "
            "trained on them. Calibration needs images that it has not seen."
        )


def _guesses(classifier: Classifier, pool: FeatureSet, offset: np.ndarray | float = 0) -> np.ndarray:
    return np.concatenate([likeliest(np.asarray(classifier(chunk.values)) - offset) for chunk in pool.chunks()])


def _centred_guesses(classifier: Classifier, pool: FeatureSet) -> np.ndarray:
    """Without each class's mean logit: a model that merely favours a class is in the right order."""
    mean = sum(np.asarray(classifier(chunk.values)).sum(0) for chunk in pool.chunks()) / len(pool)
    return _guesses(classifier, pool, mean)


def check_match(classifier: Classifier, pool: FeatureSet, classes: Sequence[str], note: Note) -> None:
    """Refuse a good model whose classes are in the wrong order. Any other mismatch looks just like a poor model."""
    guesses = _guesses(classifier, pool)
    usual = {label: int(np.bincount(guesses[pool.labels == label]).argmax()) for label in np.unique(pool.labels)}
    accuracy, chance = np.mean(guesses == pool.labels), 1 / len(usual)
    looks_misordered = guesses_contradict_order(guesses, pool.labels)
    if looks_misordered and guesses_contradict_order(_centred_guesses(classifier, pool), pool.labels):
        swaps = [f"{classes[label]} for {classes[guess]}" for label, guess in usual.items() if label != guess]
        finding = (
            f"The model is far more accurate with its classes in another order: it mostly takes {some(swaps)}. "
            "Check the labels, the order of --classes, and that numbered classes count from 0."
        )
        label_of = {guess: label for label, guess in usual.items()}
        recall = np.mean([np.mean(guesses[pool.labels == label] == guess) for guess, label in label_of.items()])
        if swaps and recall * len(label_of) / len(usual) >= (1 + chance) / 2:  # Halfway from chance to perfect.
            raise TstError(f"{finding} If the data's classes are others than the model's, pass --new-classifier.")
        note(finding)
    elif len(pool) >= 50 and accuracy <= chance + 2 * np.sqrt(chance * (1 - chance) / len(pool)):
        note(
            f"The model is right on {accuracy:.1%} of the calibration images, no more than by chance. "
            "Check its weights, its classes and its preprocessing, such as --mean and --std."
        )
