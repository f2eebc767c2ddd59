"""A stored head's rows, with a figure for each of its seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tst_utils.evaluation.predictors import Predict, Predictor
from tst_utils.models.devices import to_device
from tst_utils.models.heads.stack import HeadStack, head_class
from tst_utils.system.user_code import Trust
from tst_utils.training.stored_head import StoredHead


@torch.no_grad()
def sampled_logits(stack: HeadStack, samples: int | None, features: np.ndarray, name: str) -> np.ndarray:
    noise = stack.fresh_noise(samples or 0, len(features), name)
    return stack(to_device(features, stack.device), noise).cpu().numpy()


@dataclass(frozen=True)
class HeadSeeds:
    """A head, and those of its seeds that are wanted and have weights."""

    stored: StoredHead
    seeds: list[int]
    trust: Trust

    def load(self) -> HeadStack:
        return self.stored.load(self.seeds, self.trust)

    def predictors(self, mc_samples: Sequence[int], device: torch.device) -> Iterator[Predictor]:
        config, info = self.stored.config, self.stored.seed_info()
        settings = config.to_dict() | {"selected_epochs": [info[seed]["selection"]["epoch"] for seed in self.seeds]}
        for samples in head_class(config.method).sample_counts(mc_samples):
            groups = partial(self._groups, samples, device)
            yield Predictor(self.stored.name, self.seeds, groups, samples, config.reestimate_bn, settings)

    def _groups(self, samples: int | None, device: torch.device) -> Iterator[Predict]:
        size = self.stored.shape(self.trust).group_size
        for start in range(0, len(self.seeds), size):
            stack = self.stored.load(self.seeds[start : start + size], self.trust)
            yield partial(sampled_logits, stack.to(device), samples)
