"""Fit the calibrators on stored features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.shift_temperature import fit_shift_temperature
from tst_utils.calibrators.temperature import fit_temperature, fit_truncated_temperature, fit_vector_scaling, rescaled
from tst_utils.config.names import BASE_MODEL, TEMPERATURE
from tst_utils.data.distortions import distorted_views
from tst_utils.data.images import ImageSet
from tst_utils.evaluation.predictors import logits_of
from tst_utils.models.heads.stack import HeadStack
from tst_utils.training.feature_store import FeatureSet, FeatureStore
from tst_utils.training.runtime import runtime
from tst_utils.training.workspace import Workspace

SHIFT_TEMPERATURE = "shift-temperature"
TEMPERATURE_FITS = {TEMPERATURE: fit_temperature, "temperature-truncated": fit_truncated_temperature}
FITTED = (*TEMPERATURE_FITS, "vector-scaling", SHIFT_TEMPERATURE)

Note = Callable[[str], None]
Fitted = tuple[nn.Module, dict[str, Any]]


def fit_scaling(name: str, classifier: nn.Linear, data: FeatureSet, note: Note) -> Fitted:
    """The base model or a scaling of its logits, and what was found."""
    if name == BASE_MODEL:
        return classifier, {}
    logits, labels = logits_of(classifier, data), torch.from_numpy(data.labels)
    if name == "vector-scaling":
        return rescaled(classifier, *fit_vector_scaling(logits, labels)), {}
    temperature = TEMPERATURE_FITS[name](logits, labels)
    if temperature.caveat:
        note(temperature.caveat)
    return rescaled(classifier, 1 / temperature.value), {"temperature": temperature.value}


def fit_shift_aware(classifier: nn.Linear, store: FeatureStore, reference: Tensor, images: ImageSet) -> nn.Module:
    clean, *distorted = (
        own.chunk(0, len(own)) for own in store.of_all({"val": images} | distorted_views(images)).values()
    )
    return fit_shift_temperature(
        classifier, reference, clean, distorted, torch.from_numpy(images.labels).to(clean.device)
    )


def tempered_ensemble(stack: HeadStack, data: FeatureSet, note: Note) -> HeadEnsemble:
    ensemble = HeadEnsemble(stack).to(runtime().device)
    temperature = fit_temperature(logits_of(ensemble, data), torch.from_numpy(data.labels))
    if temperature.caveat:
        note(f"An ensemble's temperature: {temperature.caveat}")
    ensemble.temperature.fill_(temperature.value)
    return ensemble


def fit_calibrator(name: str, workspace: Workspace, note: Note) -> Fitted:
    store, sets = workspace.store(), workspace.splits.sets
    classifier = rescaled(store.backbone.classifier)
    if name == SHIFT_TEMPERATURE:
        return fit_shift_aware(classifier, store, store.of(sets["train"], "train").reference(), sets["val"]), {}
    return fit_scaling(name, classifier, store.of(sets["val"], "val"), note)
