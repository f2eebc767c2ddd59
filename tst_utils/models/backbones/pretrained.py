"""What trained models from any source share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from tst_utils.config import limits
from tst_utils.errors import NotAvailable, TstError, first_line
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.supplied import Supplied


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    classes: tuple[str, ...] | None
    """What its outputs mean. None if the checkpoint has no classifier."""
    needs_names: bool = False
    """Its classes are mere numbers, which the user is to name."""
    objection: str | None = None
    """Why its outputs are not the scores of exclusive classes. Its features are of use all the same."""

    @classmethod
    def unnamed(cls, backbone: Backbone) -> Self:
        return cls(backbone, tuple(map(str, range(backbone.classes))), needs_names=True)


def with_library_classes(backbone: Backbone, classes: Sequence[str], supplied: Supplied) -> Pretrained:
    """For a library's network with the user's weights."""
    if supplied.classes or backbone.classes != len(classes):
        return Pretrained.unnamed(backbone)
    supplied.note(f"The {len(classes):,} outputs are taken for ImageNet's classes. If they are not, pass --classes.")
    return Pretrained(backbone, tuple(classes))


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (TstError, MemoryError):
        raise
    except Exception as error:
        raise NotAvailable(
            f"Cannot load the model {name}: {first_line(error)}.\nCheck the name. Without a network, "
            "save the model elsewhere and pass hf:FOLDER, timm:local-dir:FOLDER or --weights."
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
