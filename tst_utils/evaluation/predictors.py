"""The base model, a calibrator and a head as one kind of thing: features in, logits out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tst_utils.metrics.outcomes import Outcomes, Predictions
from tst_utils.models.heads.stack import HeadStack, seeded_generators
from tst_utils.training.feature_store import FeatureSet
from tst_utils.training.runtime import runtime
from tst_utils.training.stage2.stored_head import StoredHead, group_size

CHUNK_IMAGES = 512

# Takes features of (images, D) and a name for them that seeds any noise. Gives logits of (seeds, images, classes).
Predict = Callable[[Tensor, str], Tensor]


@dataclass(frozen=True)
class Predictor:
    model: str
    seeds: list[int]
    groups: Callable[[], Iterator[Predict]]
    """The seeds, loaded a group at a time."""
    mc_samples: int | None = None
    reestimated_bn: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def plain_predictor(model: str, seed: int, logits: Callable[[Tensor], Tensor], **others: Any) -> Predictor:
    return Predictor(model, [seed], lambda: iter([lambda features, _: logits(features)[None]]), **others)


@torch.no_grad()
def logits_of(model: Callable[[Tensor], Tensor], features: FeatureSet) -> Tensor:
    """Written into one tensor, since small ones kept from every chunk would split the heap."""
    first = model(features.chunk(0, CHUNK_IMAGES))
    whole = first.new_empty(len(features), *first.shape[1:])
    for at in range(0, len(features), CHUNK_IMAGES):
        whole[at : at + CHUNK_IMAGES] = model(features.chunk(at, at + CHUNK_IMAGES)) if at else first
    return whole


def outcomes_of(model: Callable[[Tensor], Tensor], features: FeatureSet) -> Outcomes:
    return Predictions.from_logits(logits_of(model, features)).outcomes(features.labels)


def sampling(stack: HeadStack, samples: int | None) -> Predict:
    """A prediction is the mean of `samples` softmax outputs, with fresh noise for every image."""

    def predict(features: Tensor, name: str) -> Tensor:
        mean, log_variance = stack.encode(features)
        if samples is None:
            return stack.classify(mean, None, None)[:, 0]
        generators = seeded_generators(stack.seeds, features.device, "prediction", name)
        summed = torch.tensor(-math.inf, device=features.device)
        for _ in range(samples):  # One at a time, so that memory does not grow with m.
            logits = stack.classify(mean, log_variance, stack.draw_noise(generators, 1, len(features)))[:, 0]
            summed = torch.logaddexp(summed, logits.log_softmax(-1))
        # The added energy is that of the mean z. It leaves the probabilities as they are.
        return summed - math.log(samples) + stack.classifier(mean).logsumexp(-1, keepdim=True)

    return predict


def head_predictors(head: StoredHead, seeds: list[int], mc_samples: Sequence[int]) -> Iterator[Predictor]:
    size, info = group_size(head.shape), head.seed_info()
    settings = head.config.to_dict() | {"selected_epochs": [info[seed]["selection"]["epoch"] for seed in seeds]}
    for samples in mc_samples if head.config.variational else [None]:

        def groups(samples: int | None = samples) -> Iterator[Predict]:
            for start in range(0, len(seeds), size):
                yield sampling(head.load(seeds[start : start + size]).to(runtime().device), samples)

        yield Predictor(head.name, seeds, groups, samples, head.config.reestimate_bn, settings)
