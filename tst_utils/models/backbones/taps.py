"""Statistics of what a network's early layers read. The last features hardly notice noise or blur, and these do."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tst_utils.models.backbones.probing import hooked

DEPTHS = (0, 1 / 9, 1 / 3, 2 / 3)  # Shares of the way through the network.
MOST_CHANNELS = 64  # Of a layer. More would cost time in serving, and need more images for their covariance.
READ_LAYERS: tuple[type[nn.Module], ...] = (nn.Conv2d, nn.Linear)


class Tap(NamedTuple):
    position: int
    """Among `possible_taps`. A stored model keeps this and not the name, since libraries rename their layers."""
    layer: str
    """The convolution or linear layer whose input is read."""
    image_axis: int
    channels: int

    def moments(self, layer: nn.Module, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean and mean square over the image."""
        maps = _by_channel(layer, values, self.image_axis).float()
        return maps.mean((2, 3)), (maps * maps).mean((2, 3))


def _by_channel(layer: nn.Module, values: Tensor, image_axis: int) -> Tensor:
    """The layer's input as (images, channels, height, width). Tokens stand for pixels."""
    if isinstance(layer, nn.Linear):
        values = values.transpose(0, 1) if image_axis else values
        values = values[:, None, None] if values.ndim == 2 else values.flatten(1, -2)[:, None]
        values = values.permute(0, 3, 1, 2)
    return values[:, :MOST_CHANNELS]


def _image_axis(layer: nn.Module, values: Tensor, images: int) -> int | None:
    """PyTorch's own transformer layers put the tokens first. None where images are mixed with windows or positions."""
    if values.ndim > 1 and len(values) == images:
        return 0
    return 1 if isinstance(layer, nn.Linear) and values.ndim == 3 and values.shape[1] == images else None


@torch.no_grad()
def possible_taps(network: nn.Module, run: Callable[[Tensor], object], probe: Tensor) -> list[Tap]:
    """By watching `run` pass the probe through the network. Stored models rely on this list's order."""
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, READ_LAYERS)}
    calls: list[tuple[nn.Module, Tensor]] = []
    with hooked(list(names), lambda layer, inputs, _: calls.extend((layer, given) for given in inputs[:1])):
        run(probe)
    counts = Counter(layer for layer, _ in calls)
    read: dict[int, tuple[str, int, Tensor]] = {}  # By identity: attention's three projections read one tensor.
    for layer, given in calls:
        if counts[layer] == 1 and (axis := _image_axis(layer, given, len(probe))) is not None:
            read.setdefault(id(given), (names[layer], axis, _by_channel(layer, given, axis)))
    spatial = [(name, axis, maps) for name, axis, maps in read.values() if maps[0, 0].numel() > 1]
    # The first layer reads the pixels themselves. Those, or mere vectors, serve only where there is nothing else.
    usable = spatial[1:] or read.values()
    return [Tap(position, name, axis, maps.shape[1]) for position, (name, axis, maps) in enumerate(usable)]


def early_taps(possible: Sequence[Tap]) -> tuple[Tap, ...]:
    positions = {round(depth * len(possible)) for depth in DEPTHS}
    return tuple(tap for tap in possible if tap.position in positions)
