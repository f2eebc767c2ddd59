"""The heads of stage 2: TST, V-TST and a user's module. Several seeds run as one model, seed first in each output."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.config.options import flag
from tst_utils.config.stages import HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError
from tst_utils.machine import processor_name
from tst_utils.models.devices import CPU, seeded_randomness
from tst_utils.models.losses import Loss, load_loss
from tst_utils.models.probing import watching
from tst_utils.plugins import PROBE_IMAGES, blaming, takes
from tst_utils.registry import HEADS
from tst_utils.storage.files import derive_seed
from tst_utils.storage.tensors import Tensors, load_weights

LATENT_MULTIPLES = {1: [], 3: [3, 1], 4: [6, 3, 1]}  # By --layers, the hidden widths as multiples of Z.
SAMPLING_SETTINGS = ("train_samples", "kl_weight")
OPTIONAL_SETTINGS = ("latent_dim", "layers")  # A user's head gets those that it has a parameter for.
FIXED_SAMPLES = 32  # Of z, in a served V-TST head.
GROUP_SEEDS = 10
GROUP_PARAMETERS = 25_000_000  # With gradients, Adam's moments and the best copy, half a gigabyte.
ONEDNN_FROM_PRODUCTS = 4_000_000  # Below this many multiplications a seed, one batched call beats a call a seed.


def seeded_generators(seeds: Sequence[int], device: torch.device, *purpose: str | int) -> list[torch.Generator]:
    """A generator for each seed, which depends on that seed and the `purpose` alone."""
    return [torch.Generator(device).manual_seed(derive_seed(seed, *purpose)) for seed in seeds]


def _log_summed_softmax(logits: Tensor, dim: int) -> Tensor:
    return logits.log_softmax(-1).logsumexp(dim)


def average_softmax(logits: Tensor, dim: int) -> Tensor:
    """Logits whose softmax is the mean of the softmax outputs along `dim`, and whose energy is their mean energy."""
    energy = logits.logsumexp(-1, keepdim=True)
    return _log_summed_softmax(logits, dim) - math.log(logits.shape[dim]) + energy.mean(dim)


@dataclass(frozen=True)
class HeadShape:
    """The kind and the sizes of a head: all that it takes to build one."""

    method: str
    features: int
    classes: int
    latent_dim: int
    layers: int

    @classmethod
    def of(cls, config: HeadConfig, features: int, classes: int) -> Self:
        return cls(config.method, features, classes, config.latent_dim, config.layers)

    def build(self, seeds: Sequence[int]) -> "HeadStack":
        return head_class(self.method)(self, seeds)

    @property
    def parameters(self) -> int:
        """The number of one seed's parameters. A built-in head is counted without memory."""
        with torch.device("cpu" if HEADS.reference(self.method) else "meta"):
            return sum(parameter.numel() for parameter in self.build([0]).parameters())

    def load_loss(self, name: str, device: torch.device) -> Loss:
        """The loss for this head. One that reads features gets what the head's last layer reads."""
        width = _encoder_widths(self)[-1]
        if HEADS.reference(self.method):
            width = self.build([0]).logits_and_latent(torch.zeros(PROBE_IMAGES, self.features))[1].shape[-1]
        return load_loss(name, width, self.classes, device)

    @property
    def group_size(self) -> int:
        """How many seeds run as one model."""
        if HEADS.reference(self.method):  # Dropout draws from one generator, so a seed would depend on its company.
            return 1
        return max(1, min(GROUP_SEEDS, GROUP_PARAMETERS // self.parameters))


@dataclass(frozen=True)
class Objective:
    """The losses and logits of a batch."""

    loss: Tensor
    """(seeds, images)"""
    logits: Tensor
    """(seeds, images, classes)"""
    logged: dict[str, Tensor] = field(default_factory=dict)
    """More values of (seeds, images), for TensorBoard."""

    def detached(self) -> "Objective":
        logged = {name: values.detach() for name, values in self.logged.items()}
        return Objective(self.loss.detach(), self.logits.detach(), logged)


class HeadStack(nn.Module, ABC):
    """Several seeds of a head as one model. A subclass writes `forward`, and one that samples also its `objective`."""

    SAMPLES: ClassVar[bool] = False
    """Whether it samples z, for which it then gets standard normal noise of (seeds, samples, images or 1, Z)."""

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.seeds = shape, tuple(seeds)

    @abstractmethod
    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        """Logits of (seeds, images, classes), for features of (seeds, images, D) or shared ones of (images, D)."""

    @classmethod
    def check_settings(cls, config: HeadConfig) -> None:
        """Refuse what this head cannot do."""
        for name in SAMPLING_SETTINGS:
            if not cls.SAMPLES and getattr(config, name) != getattr(HeadConfig, name):
                raise TstError(f"{flag(name)} applies to V-TST only: add --method vtst.")

    def objective(
        self, features: Tensor, labels: Tensor, loss: Loss, config: HeadConfig, noise: Tensor | None
    ) -> Objective:
        logits, z = self.logits_and_latent(features) if loss.reads_features else (self(features), None)
        return Objective(loss(logits, labels, z), logits)

    def logits_and_latent(self, features: Tensor, noise: Iterable[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """The logits, and what the last linear layer made them of. A head without one has only its own input."""
        inputs = [features.expand(len(self.seeds), -1, -1)]
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear | StackedLinear)]
        with watching(layers, lambda _, given, __: inputs.append(given[0])):
            logits = self(features, noise)
        return logits, inputs[-1].reshape(*logits.shape[:-1], -1)  # A user's head trains one seed at a time.

    def training_epoch(self, epoch: int) -> AbstractContextManager[None]:
        """The context in which an epoch trains."""
        return nullcontext()

    @classmethod
    def sample_counts(cls, wanted: Sequence[int]) -> Sequence[int | None]:
        """The numbers of samples that each get a row of results. [None] for a head that samples nothing."""
        return wanted if cls.SAMPLES else [None]

    def draw_noise(self, generators: Sequence[torch.Generator], samples: int, images: int) -> Tensor | None:
        """The noise for `objective`, from each seed's generator. It is drawn apart, so that a step can be replayed."""
        return self._normal(generators, samples, images) if self.SAMPLES else None

    def fresh_noise(self, samples: int, images: int, purpose: str) -> Iterator[Tensor]:
        """The noise for `forward`, with other samples for every image, as in the paper."""
        generators = seeded_generators(self.seeds, self.device, "prediction", purpose)
        return (self._normal(generators, 1, images) for _ in range(samples))

    def fixed_noise(self) -> Tensor | None:
        """The noise that all images share, so that each always gets one answer. Opposite pairs cancel most error."""
        half = self.draw_noise(seeded_generators(self.seeds, CPU, "fixed"), FIXED_SAMPLES // 2, 1)
        return None if half is None else torch.cat([half, -half], 1)

    def _normal(self, generators: Sequence[torch.Generator], samples: int, images: int) -> Tensor:
        noise = torch.empty(len(generators), samples, images, self.shape.latent_dim, device=generators[0].device)
        for of_seed, generator in zip(noise, generators, strict=True):
            of_seed.normal_(generator=generator)
        return noise

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def stacked_weights(self) -> Tensors:
        """The weights, with the seed as each tensor's first dimension."""
        return self.state_dict()

    def load_stacked(self, weights: Tensors, source: Path | str = "the head") -> None:
        load_weights(self, weights, source)

    def first_seed(self) -> "HeadStack":
        single = self.shape.build(self.seeds[:1])
        single.load_stacked({name: tensor[:1] for name, tensor in self.stacked_weights().items()})
        return single


def head_class(method: str) -> type[HeadStack]:
    return UsersHead if HEADS.reference(method) else HEADS.load(method)


# TST and V-TST (Jordahn and Olmos, 2024)


class TstHead(HeadStack):
    """z = MLP(features), and logits = W z + b."""

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        generators = seeded_generators(seeds, CPU, "initial weights")
        self.mean = _new_encoder(shape, generators)
        self.classifier = StackedLinear(_encoder_widths(shape)[-1], shape.classes, generators)

    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        return self.classifier(self.mean(features.expand(len(self.seeds), -1, -1)))


def _encoder_widths(shape: HeadShape) -> list[int]:
    """The widths of the layers, from the features to z."""
    return [shape.features, *(multiple * shape.latent_dim for multiple in LATENT_MULTIPLES[shape.layers])]


def _new_encoder(shape: HeadShape, generators: Sequence[torch.Generator]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(_encoder_widths(shape)):
        layers += [StackedLinear(inputs, outputs, generators), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])  # No activation between z and the classifier.


class VariationalHead(HeadStack):
    """z ~ N(MLP(features), sigmoid(MLP'(features))), and p = the mean of softmax(W z + b) over m samples of z.

    It trains on the mean loss of its samples, plus kl_weight * KL / Z.
    """

    SAMPLES = True

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        generators = seeded_generators(seeds, CPU, "initial weights")
        self.mean = _new_encoder(shape, generators)
        self.variance = _new_encoder(shape, generators)
        self.classifier = StackedLinear(shape.latent_dim, shape.classes, generators)

    @classmethod
    def check_settings(cls, config: HeadConfig) -> None:
        if config.layers == 1:
            raise TstError("V-TST needs a latent layer: use --layers 3 or 4, or --method tst.")

    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        """The logits of p. `noise` comes in blocks of samples, so memory is bounded."""
        mean, log_variance = self._encode(features)
        log_total, samples = None, 0
        for block in noise:
            log_sum = _log_summed_softmax(self._sample(mean, log_variance, block)[0], 1)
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
        logits, z = self._sample(mean, log_variance, noise)
        data_loss = loss(logits, labels.unsqueeze(1), z).mean(1)
        kl = kl_per_dimension(mean, log_variance)
        prediction = logits[:, 0] if config.train_samples == 1 else average_softmax(logits.detach(), 1)
        logged = {"kl": kl, "variance": log_variance.detach().exp().mean(-1)}
        return Objective(data_loss + config.kl_weight * kl, prediction, logged)

    def logits_and_latent(self, features: Tensor, noise: Iterable[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """The logits of p, and the mean of z."""
        return self(features, noise), self._encode(features)[0]

    def _encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance of z."""
        features = features.expand(len(self.seeds), -1, -1)
        log_variance = F.logsigmoid(self.variance(features))
        return self.mean(features), log_variance

    def _sample(self, mean: Tensor, log_variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of (seeds, samples, images, classes), and the samples of z behind them."""
        z = torch.addcmul(mean.unsqueeze(1), (0.5 * log_variance).exp().unsqueeze(1), noise)
        return self.classifier(z.flatten(1, 2)).unflatten(1, (z.shape[1], -1)), z


def kl_per_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)) / Z. The undivided sum outweighs the data, and the head collapses."""
    return 0.5 * (torch.addcmul(log_variance.exp() - log_variance, mean, mean).mean(-1) - 1)


# A user's head


class UsersHead(HeadStack):
    """A plain nn.Module for each seed, from the user's NAME(features, classes)."""

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        self.members = nn.ModuleList(_new_module(shape, seed) for seed in seeds)
        self.eval()

    @classmethod
    def check_settings(cls, config: HeadConfig) -> None:
        super().check_settings(config)
        for name in sorted({*OPTIONAL_SETTINGS} - {*_optional_settings(config.method)}):
            if getattr(config, name) != getattr(HeadConfig, name):
                warn(f"{config.method} has no parameter {name}, so that setting changes only the head's name.")

    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        inputs = features.expand(len(self.seeds), -1, -1)
        if self.training and inputs.shape[1] == 1:  # An epoch's last batch, on which BatchNorm could not train.
            logits = self.eval()(features)
            self.train()
            return logits
        with blaming(self.shape.method):
            # Copies, since a module may work in place and stored features are read-only.
            return torch.stack([member(inputs[position].clone()) for position, member in enumerate(self.members)])

    @contextmanager
    def training_epoch(self, epoch: int) -> Iterator[None]:
        self.train()
        with seeded_randomness(derive_seed(*self.seeds, "dropout", epoch), self.device):
            yield
        self.eval()

    def stacked_weights(self) -> Tensors:
        states = [member.state_dict() for member in self.members]
        return {name: torch.stack([state[name] for state in states]) for name in states[0]}

    def load_stacked(self, weights: Tensors, source: Path | str = "the head") -> None:
        for position, member in enumerate(self.members):
            load_weights(member, {name: tensor[position] for name, tensor in weights.items()}, source)


def _optional_settings(method: str) -> list[str]:
    """The optional settings that the user's function has a parameter for."""
    function = HEADS.load(method)
    for names in (OPTIONAL_SETTINGS, *([name] for name in OPTIONAL_SETTINGS), ()):
        if takes(function, "features", "classes", **dict.fromkeys(names)):
            return list(names)
    raise TstError(f"The head {method} must be a function or a class that takes (features, classes), two numbers.")


def _new_module(shape: HeadShape, seed: int) -> nn.Module:
    """One seed of the user's head, once it has passed a trial on made-up features."""
    name = shape.method
    settings = {setting: getattr(shape, setting) for setting in _optional_settings(name)}
    with blaming(name), seeded_randomness(derive_seed(seed, "initial weights"), CPU):
        module = HEADS.load(name)(shape.features, shape.classes, **settings)
        if not isinstance(module, nn.Module):
            raise TstError(f"The head {name} must return an nn.Module, not {type(module).__name__}.")
        probe = torch.randn(PROBE_IMAGES, shape.features)
        logits, again = module.eval()(probe), module(probe)
    if not isinstance(logits, Tensor) or logits.shape != (PROBE_IMAGES, shape.classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise TstError(
            f"The head {name} must give logits of (images, classes), {(PROBE_IMAGES, shape.classes)} here, not {found}."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise TstError(f"The head {name} has no parameters to train.")
    if not torch.equal(logits, again):
        raise TstError(f"The head {name} must give an image the same finite logits each time, once in eval mode.")
    return module


# Many seeds' linear layers as one


class StackedLinear(nn.Module):
    """One nn.Linear for each generator, with PyTorch's default initialisation. Weights are (seeds, out, in)."""

    def __init__(self, inputs: int, outputs: int, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(generators), outputs, inputs))
        self.bias = nn.Parameter(torch.empty(len(generators), outputs))
        bound = 1 / math.sqrt(inputs)
        for weight, bias, generator in zip(self.weight.data, self.bias.data, generators, strict=True):
            weight.uniform_(-bound, bound, generator=generator)
            bias.uniform_(-bound, bound, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # An exported graph must hold only ordinary operators.
            return torch.baddbmm(self.bias.unsqueeze(1), x, self.weight.mT)
        return _Linear.apply(x, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    """`_products` with its own backward pass.

    Autograd's gives the weight's gradient transposed, and copying that costs a fifth of a step.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _products(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = context.saved_tensors
        of_input = _products(gradient, weight.mT) if context.needs_input_grad[0] else None
        return of_input, _products(gradient.mT, x.mT), gradient.sum(1)


def _products(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.mT + bias, for each seed."""
    wide = x.shape[1] * weight.shape[1:].numel() >= ONEDNN_FROM_PRODUCTS
    if x.is_cpu and wide and _onednn_is_faster():
        biases = [None] * len(weight) if bias is None else bias
        seeds = zip(x, weight, biases, strict=True)
        return torch.stack([torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "") for operands in seeds])
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


@functools.cache
def _onednn_is_faster() -> bool:
    """Whether this is an AMD processor with AVX-512, which MKL, and so torch.bmm, leaves unused.

    There a default head trains 1.4 to 1.8 times as long without oneDNN's operator, which is private to torch.
    """
    capable = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return capable and "AMD" in processor_name()
