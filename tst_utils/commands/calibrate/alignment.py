"""Which of a model's outputs are served, and which of them each of the data's classes is."""

from dataclasses import replace

import numpy as np

from tst_utils.calibrators.base import Classifier, classifier_of
from tst_utils.commands.load import LoadedModel
from tst_utils.console import Notes, ignore
from tst_utils.data.classes import match_classes, match_further, outputs_by_name
from tst_utils.data.splits import Splits, fitted_classes
from tst_utils.data.vocabulary import distinct_names
from tst_utils.errors import TstError, some

NARROW_SHARE = 1 / 3
UNSEEN_SHARE = 0.01


def align(subject: LoadedModel, splits: Splits, keep_all: bool, notes: Notes) -> tuple[Classifier | None, Splits]:
    """The model's own classifier if it has these classes, and the images labelled with the classes to serve.

    The test split has no say in them. Its images of other classes get the label -1.
    """
    fitted = fitted_classes(splits.parts)
    _check_matchable(subject, fitted)
    matched = match_classes(fitted, subject.outputs, notes.warn)
    if matched is None or subject.outputs is None:
        return None, _relabelled(splits, fitted, {name: label for label, name in enumerate(fitted)})
    keep_all = keep_all or not _is_narrower_task(splits, len(matched), len(subject.outputs))
    kept = list(range(len(subject.outputs))) if keep_all else sorted(matched)
    if absent := [name.partition(",")[0] for index, name in enumerate(subject.outputs) if index not in kept]:
        notes.warn(
            f"The data has only {len(kept):,} of the model's {len(subject.outputs):,} classes, so the others are "
            f"dropped: {some(absent)}. --keep-all-classes keeps them."
        )
    classifier = classifier_of(subject.backbone, kept)
    # The data's spelling wins over the model's list of synonyms, and over a bare output number.
    spelt = {index: name for index, name in zip(matched, fitted, strict=True) if not name.isdecimal()}
    classes = distinct_names([spelt.get(index, subject.outputs[index]) for index in kept])
    output_of = match_further(splits.classes, dict(zip(fitted, matched, strict=True)), subject.outputs)
    label_of = {name: kept.index(output) for name, output in output_of.items() if output in kept}
    return classifier, _relabelled(splits, classes, label_of)


def _is_narrower_task(splits: Splits, present: int, outputs: int) -> bool:
    """Whether the data is about a few of the model's classes, and is no mere sample that misses the others."""
    labels = np.concatenate([images.labels for split, images in splits.sets.items() if split != "test"])
    # By Good and Turing, images of unseen classes are about as common as those that are alone in their class.
    alone = np.sum(np.bincount(labels) == 1)
    return present <= NARROW_SHARE * outputs and alone <= max(1, UNSEEN_SHARE * len(labels))


def _check_matchable(subject: LoadedModel, classes: tuple[str, ...]) -> None:
    """A new classifier is no answer to names that were forgotten, and it needs features."""
    if not (unmatched := outputs_by_name(classes, subject.outputs or (), ignore)[1]):
        return
    if subject.needs_names or not (subject.outputs or subject.backbone.has_features):
        raise TstError(
            f"Nothing says which of the model's outputs are {some(unmatched)}. Name its {subject.backbone.classes} "
            "classes with --classes FILE, one a line in the order of the outputs. "
            "With a single output, the negative class comes first. Numbered classes count from 0."
        )
    if not subject.backbone.has_features:
        raise TstError(
            f"The model has no class {some(unmatched)}, only {some(subject.outputs or ())}, and no features for a "
            "new classifier. Check --classes and the data's labels."
        )


def _relabelled(splits: Splits, classes: tuple[str, ...], label_of: dict[str, int]) -> Splits:
    labels = np.array([label_of.get(name, -1) for name in splits.classes])
    sets = {split: replace(images, labels=labels[images.labels]) for split, images in splits.sets.items()}
    tested = [splits.classes[label] for label in np.unique(splits.sets["test"].labels)]
    test_only = (*splits.test_only, *(name for name in tested if name not in label_of))
    return replace(splits, sets=sets, classes=classes, test_only=test_only)
