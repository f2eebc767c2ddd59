"""The head of variational two-stage training (Jordahn and Olmos, 2024)."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError
from tst_utils.models.heads.deterministic import TstHead, encoder_parameters, new_encoder, weight_generators
from tst_utils.models.heads.stack import (
    HeadShape,
    HeadStack,
    Objective,
    average_softmax,
    log_summed_softmax,
    seeded_generators,
)
from tst_utils.models.heads.stacked_linear import StackedLinear
from tst_utils.models.losses import Loss

FIXED_SAMPLES = 32


def kl_per_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)) / Z. The undivided sum outweighs the data, and the head collapses."""
    return 0.5 * (torch.addcmul(log_variance.exp() - log_variance, mean, mean).mean(-1) - 1)


class VariationalHead(HeadStack):
    """z ~ N(MLP(features), sigmoid(MLP'(features))), and p = the mean of softmax(W z + b) over m samples of z.

    It trains on the mean loss of its samples, plus kl_weight * KL / Z.
    """

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        generators = weight_generators(seeds)
        self.mean = new_encoder(shape, generators)
        self.variance = new_encoder(shape, generators)
        self.classifier = StackedLinear(shape.latent_dim, shape.classes, generators)

    @classmethod
    def count_parameters(cls, shape: HeadShape) -> int:
        return TstHead.count_parameters(shape) + encoder_parameters(shape)

    @classmethod
    def check_settings(cls, config: HeadConfig) -> None:
        if config.layers == 1:
            raise TstError("V-TST needs a latent layer: use --layers 3 or 4, or --method tst.")

    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        """`noise` comes in blocks of (seeds, samples, images or 1, Z), so that memory need not grow with m."""
        mean, log_variance = self._encode(features)
        log_total, samples = None, 0
        for block in noise:
            log_sum = log_summed_softmax(self._classify(mean, log_variance, block), 1)
            log_total = log_sum if log_total is None else torch.logaddexp(log_total, log_sum)
            samples += block.shape[1]
        assert log_total is not None, "V-TST needs noise"
        # The added energy is that of the mean z. It leaves the probabilities as they are.
        return log_total - math.log(samples) + self.classifier(mean).logsumexp(-1, keepdim=True)

    def objective(
        self, features: Tensor, labels: Tensor, loss: Loss, config: HeadConfig, noise: Tensor | None
    ) -> Objective:
        assert noise is not None, "V-TST needs noise"
        mean, log_variance = self._encode(features)
        logits = self._classify(mean, log_variance, noise)
        data_loss = loss(logits, labels.unsqueeze(1)).mean(1)
        kl = kl_per_dimension(mean, log_variance)
        prediction = logits[:, 0] if config.train_samples == 1 else average_softmax(logits.detach(), 1)
        logged = {"kl": kl, "variance": log_variance.detach().exp().mean(-1)}
        return Objective(data_loss + config.kl_weight * kl, prediction, logged)

    @classmethod
    def sample_counts(cls, wanted: Sequence[int]) -> Sequence[int]:
        return wanted

    def fresh_noise(self, samples: int, images: int, purpose: str) -> Iterator[Tensor]:
        generators = seeded_generators(self.seeds, self.device, "prediction", purpose)
        for _ in range(samples):
            yield self.draw_noise(generators, 1, images)

    def fixed_noise(self) -> Tensor:
        """In opposite pairs, which cancel most of the sampling error."""
        half = self.draw_noise(seeded_generators(self.seeds, torch.device("cpu"), "fixed"), FIXED_SAMPLES // 2, 1)
        return torch.cat([half, -half], 1)

    def _encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of z."""
        features = features.expand(len(self.seeds), -1, -1)
        log_variance = F.logsigmoid(self.variance(features))
        return self.mean(features), log_variance

    def draw_noise(self, generators: Sequence[torch.Generator], samples: int, images: int) -> Tensor:
        noise = torch.empty(len(generators), samples, images, self.shape.latent_dim, device=generators[0].device)
        for of_seed, generator in zip(noise, generators, strict=True):
            of_seed.normal_(generator=generator)
        return noise

    def _classify(self, mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
        """Logits of (seeds, samples, images, classes)."""
        z = torch.addcmul(mean.unsqueeze(1), (0.5 * log_variance).exp().unsqueeze(1), noise)
        return self.classifier(z.flatten(1, 2)).unflatten(1, (z.shape[1], -1))
