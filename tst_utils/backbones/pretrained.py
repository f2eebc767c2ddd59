"""What models from transformers and timm share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tst_utils.backbones.backbone import Backbone
from tst_utils.errors import NotAvailable, TstError, first_line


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
