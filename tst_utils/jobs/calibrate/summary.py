"""What a calibration tells its user: whether the images will do, what it chose, and why."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.choice import Contest
from tst_utils.calibrators.classifier import Classifier, outcomes_of
from tst_utils.data.class_order import guesses_contradict_order
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError, some
from tst_utils.evaluation.results import Evaluation
from tst_utils.jobs.calibrate.chosen import Choice
from tst_utils.metrics.outcomes import Outcomes, likeliest
from tst_utils.metrics.paired import Gain
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.report.table import Cell, Number, Table
from tst_utils.report.tabulation import REFERENCES
from tst_utils.serving.decider import ANSWER, REJECT, Decider
from tst_utils.system.console import Note

FEWEST_IMAGES = 20
NEARLY_PERFECT = 0.995
MIRRORED = "Every row averages an image's logits with its mirror image's."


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


def note_mismatch(classifier: Classifier, pool: FeatureSet, classes: Sequence[str], note: Note) -> None:
    """Classes in the wrong order, or the wrong preprocessing, would only look like a poor model."""
    guesses = np.concatenate([likeliest(np.asarray(classifier(chunk.values))) for chunk in pool.chunks()])
    present = np.unique(pool.labels)
    accuracy, chance = np.mean(guesses == pool.labels), 1 / len(present)
    if guesses_contradict_order(guesses, pool.labels):
        usual = {label: int(np.bincount(guesses[pool.labels == label]).argmax()) for label in present}
        swaps = [f"{classes[label]} for {classes[guess]}" for label, guess in usual.items() if label != guess]
        note(
            f"The model is far more accurate with its classes in another order: it mostly takes {some(swaps)}. "
            "Check the order of --classes, and that numbered classes count from 0."
        )
    elif len(pool) >= 50 and accuracy <= chance + 2 * np.sqrt(chance * (1 - chance) / len(pool)):
        note(
            f"The model is right on {accuracy:.1%} of the calibration images, no more than by chance. "
            "Check its weights, its classes and its preprocessing, such as --mean and --std."
        )


def choice_table(choice: Choice) -> Table:
    contest, chosen = choice.contest, choice.name
    rows: list[list[Cell]] = []
    for standing in contest.standings:
        fate = f"stopped: 1 seed, {standing.stopped_after} epochs" if standing.stopped_after else ""
        figures = Number(standing.images, 0), Number(standing.nll, 4)
        gain = Number(standing.gain.value, 4, signed=True), Number(standing.gain.noise, 4)
        rows.append([standing.name, "chosen" if standing.name == chosen else fate, *figures, standing.rival, *gain])
    notes = [
        "To replace its rival, a candidate must gain more NLL than noise could (one-sided 95%). The best such wins.",
        "A temperature alone needs no such proof, unless its gain is a trifle.",
    ]
    if chosen not in contest.fitted:
        notes.append(f"None of these is served: {chosen} was asked for.")
    header = ["Candidate", "Choice", "Images", "NLL", "Rival", "Gain", "Noise"]
    return Table("choice", "The choice, on calibration images outside each fit", header, rows, notes)


def race_sentences(contest: Contest) -> list[str]:
    if not (stopped := [standing for standing in contest.standings if standing.stopped_after]):
        return []
    names, rival = ", ".join(standing.name for standing in stopped), stopped[0].rival
    return [f"Stopped early, with one seed, as out of reach of {rival}: {names}. --full-heads trains them in full."]


def mirror_sentence(mirrored: Outcomes, as_given: Outcomes) -> str:
    """Of the base model on the test images."""
    before, after = (100 * outcomes.correct.mean() for outcomes in (as_given, mirrored))
    sentence = f"{MIRRORED} That takes the base model's accuracy from {before:.2f} to {after:.2f}"
    if len(mirrored.correct) > 1 and Gain.of(mirrored.correct, over=as_given.correct).is_beyond_noise:
        return f"{sentence}, so left and right seem to matter here: drop --mirror."
    return f"{sentence}."


def choice_sentences(evaluation: Evaluation, chosen: str, on_request: bool, dropped_classes: int) -> list[str]:
    row = evaluation.row(chosen)
    assert row is not None
    if chosen == BASE_MODEL:
        opening = "Keep the model's own logits" if dropped_classes else "Change nothing"
        opening += ": no candidate beat the base model on images outside its fit by more than noise."
    else:
        reason = "as asked" if on_request else "which did best, allowing for noise, on images outside its fit"
        opening = f"The calibrated model uses {REFERENCES.get(chosen, chosen)}, {reason}."
    if dropped_classes:
        opening += f" The base model here is yours without its {dropped_classes} classes that the data lacks."
    images = evaluation.images["test"]
    accuracy, ece, nll = (row.mean("test", metric) for metric in ("accuracy", "ece", "nll"))
    result = f"On the {images:,} test images it has accuracy {accuracy:.2f}, ECE {ece:.2f} and NLL {nll:.4f}."
    if row.noise_floor:
        result += f" A perfectly calibrated model would show an ECE of about {row.noise_floor.value:.2f} on so many."
    sentences = [opening, result]
    if scaled := evaluation.row(TEMPERATURE):
        use = "" if chosen == TEMPERATURE else ", though it is not what is served"
        sentences.append(f"The fitted temperature is {scaled.settings['temperature']:.4f}{use}.")
    for model in (BASE_MODEL, TEMPERATURE):
        if (other := evaluation.row(model)) and model in row.versus:
            change = row.versus[model]["nll"]
            judgement = "within noise"
            if change.excludes_zero:
                judgement = f"{'better' if change.value < 0 else 'worse'}, beyond noise"
            figures = f"ECE {other.mean('test', 'ece'):.2f}, NLL {other.mean('test', 'nll'):.4f}"
            sentences.append(f"Against {REFERENCES[model]} ({figures}), its NLL is {judgement}.")
    return sentences


def verdict_sentence(decider: Decider, test: FeatureSet) -> str:
    wrong, answered, rejected, covered, listed = 0, 0, 0, 0, 0
    for chunk in test.chunks():
        verdicts = decider(chunk.values)
        answered += np.sum(verdicts.decision == ANSWER)
        wrong += np.sum((verdicts.decision == ANSWER) & (likeliest(verdicts.probabilities) != chunk.labels))
        rejected += np.sum(verdicts.decision == REJECT)
        covered += verdicts.shortlist[np.arange(len(chunk)), chunk.labels].sum()
        listed += verdicts.shortlist.sum()
    sentence = f"Of the test images, it answers {answered / len(test):.1%}"
    sentence += f" and errs on {wrong / answered:.1%} of those." if answered else "."
    if decider.ood is not None:
        sentence += f" It rejects {rejected / len(test):.1%} as OOD."
    if decider.thresholds.promise.coverage:
        sentence += f" Shortlists of {listed / len(test):.2f} classes on average cover {covered / len(test):.1%}."
    return sentence
