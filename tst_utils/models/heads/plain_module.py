"""A user's head: NAME(features, classes) returns a plain nn.Module from features to logits, one for each seed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError
from tst_utils.models.devices import seeded_randomness
from tst_utils.models.heads.stack import HeadShape, HeadStack
from tst_utils.registry import HEADS
from tst_utils.storage.digests import derive_seed
from tst_utils.storage.tensors import Tensors, load_weights
from tst_utils.system.console import warn
from tst_utils.system.user_code import PROBE_IMAGES, blaming, takes

OPTIONAL_SETTINGS = ("latent_dim", "layers")


def _optional_settings(method: str) -> list[str]:
    """Those that the user's function has a parameter for."""
    function = HEADS.load(method)
    for names in (OPTIONAL_SETTINGS, *([name] for name in OPTIONAL_SETTINGS), ()):
        if takes(function, "features", "classes", **dict.fromkeys(names)):
            return list(names)
    raise TstError(f"The head {method} must be a function or a class that takes (features, classes), two numbers.")


def _new_module(shape: HeadShape, seed: int) -> nn.Module:
    name = shape.method
    settings = {setting: getattr(shape, setting) for setting in _optional_settings(name)}
    with blaming(name), seeded_randomness(derive_seed(seed, "initial weights"), torch.device("cpu")):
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


class PlainHead(HeadStack):
    TRAINS_SEEDS_TOGETHER = False  # Dropout draws from one generator, so a seed would depend on its company.

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        self.members = nn.ModuleList(_new_module(shape, seed) for seed in seeds)
        self.eval()

    @classmethod
    def count_parameters(cls, shape: HeadShape) -> int:
        return sum(parameter.numel() for parameter in _new_module(shape, 0).parameters())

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
