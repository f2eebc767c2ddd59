"""What models from transformers and timm share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from tst_utils.config import limits
from tst_utils.errors import NotAvailable, TstError, first_line
from tst_utils.models.backbones.feature_extractor import Backbone


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    classes: tuple[str, ...] | None
    """What its outputs mean. None if the checkpoint has no classifier."""


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (TstError, MemoryError):
        raise
    except Exception as error:
        raise NotAvailable(
            f"Cannot load the model {name}: {first_line(error)}.\n"
            "Check the name; without the Hub, save the model elsewhere and pass hf:FOLDER or timm:local-dir:FOLDER."
        ) from error


def check_size(name: str, build: Callable[[], object]) -> None:
    """Build the network without memory, and stop as soon as it passes a limit."""
    tensors = parameters = 0

    def count(module: nn.Module, key: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, parameters
        if parameter.is_meta:  # The hook sees other threads' modules too.
            tensors, parameters = tensors + 1, parameters + parameter.numel()
            limits.PRETRAINED_TENSORS.check(name, tensors)
            limits.PRETRAINED_PARAMETERS.check(name, parameters)

    with torch.device("meta"), nn.modules.module.register_module_parameter_registration_hook(count):
        build()
