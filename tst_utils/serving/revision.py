"""A stored model with other thresholds or for other class shares, made from what it stores."""

from dataclasses import replace
from typing import TypeVar

from tst_utils.config.commands import PromiseSettings
from tst_utils.console import Note
from tst_utils.decisions.drift import ShareChange
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.serving.shipped import Shipped, held_out_for

S = TypeVar("S", bound=Shipped)


def with_promise(model: S, settings: PromiseSettings, note: Note) -> S:
    if not settings.changes_promise:
        return model
    held_out = held_out_for("a change of thresholds", model)
    promise = settings.promise(model.thresholds.promise)
    setter = ThresholdSetter(promise, held_out, model.classes, note)
    return model.revised(setter.applied_to(model.thresholds), held_out)


def reweighted(model: S, change: ShareChange, settings: PromiseSettings, note: Note) -> S:
    """The promise is proved anew, on held-out images that are thinned to the new shares."""
    held_out = change.applied_to(held_out_for("--reweight", model))
    biased = replace(model.thresholds, class_bias=(change.bias + model.thresholds.class_bias).tolist())
    setter = ThresholdSetter(settings.promise(biased.promise), held_out, model.classes, note)
    return model.revised(setter.applied_to(biased), held_out)
