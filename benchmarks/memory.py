"""Count the memory of the default training runs without a GPU: `python -m benchmarks.memory`.

The count is of the tensors that autograd keeps for the backward pass under 16-bit autocast, measured at two small
batch sizes and extended in a straight line, plus the weights, their gradients and Adam's two moments.
"""

import torch

from tst_utils.config.stages import BaseConfig
from tst_utils.console import size_on_disk
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import new_backbone


def saved_bytes(backbone: Backbone, batch: int) -> int:
    weights = {parameter.untyped_storage().data_ptr() for parameter in backbone.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    pixels = torch.randn(batch, *backbone.preprocessing.geometry.size, 3).permute(0, 3, 1, 2)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        backbone.train()(pixels)
    return sum(size for address, size in saved.items() if address not in weights)


def training_bytes(config: BaseConfig, classes: int) -> tuple[int, int]:
    """The bytes of the activations, and of the weights with their gradients and Adam's state."""
    backbone = new_backbone(config, tuple(map(str, range(classes)))).place(torch.device("cpu"))
    two, four = saved_bytes(backbone, 2), saved_bytes(backbone, 4)
    return two + (four - two) * (config.full_recipe.batch_size - 2) // 2, 4 * sum(
        parameter.nbytes for parameter in backbone.parameters()
    )


if __name__ == "__main__":
    for settings, count in ((BaseConfig(), 10), (BaseConfig(model="vit-b16", dataset="tiny-imagenet"), 200)):
        activations, state = map(size_on_disk, training_bytes(settings, count))
        print(f"{settings.model}, batch {settings.full_recipe.batch_size}: activations {activations}, state {state}")
