"""A classifier's network, with its preprocessing, its features and the statistics of its early layers."""

import copy
import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.probing import NO_HINTS, LinearLayer, OutputHints, pooled, probe_network, watching
from tst_utils.storage.arrays import arrays_digest
from tst_utils.storage.files import digest

HOOK_DEPTHS = (0, 1 / 9, 1 / 3, 2 / 3)  # Shares of the way through the network.
MOST_CHANNELS = 64  # Of a hook. More would cost time in serving, and need more images for their covariance.


class Backbone(nn.Module):
    """Any image classifier behind one interface: `forward` gives its logits, and `features` what its last layer reads.

    Where no such layer is found, the logits stand in for the features.
    """

    mirror = False
    """Whether `features` averages each image with its mirror image. The classifier is linear, so the logits follow."""
    hooks: tuple["Hook", ...] = ()
    """`features` ends in the means of these layers' channels, and then their mean squares."""

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        is_users_code: bool = False,
        hints: OutputHints = NO_HINTS,
    ) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        self.is_users_code = is_users_code
        """Whether it is a user's own code, which may change between calls and may not take channels-last tensors."""
        self.eval()
        self._examine(hints)
        if self.interface.gray and max(len(set(preprocessing.mean)), len(set(preprocessing.std))) > 1:
            raise TstError("The model takes gray images, so it needs one number each for --mean and --std.")

    def forward(self, pixels: Tensor) -> Tensor:
        return self._logits(pixels.contiguous() if self.is_users_code else pixels)

    def features(self, pixels: Tensor) -> Tensor:
        """A row for each image: its features, followed by the statistics of any hooks."""
        if self.mirror:
            return (self._features(pixels.flip(3)) + self._features(pixels)) / 2
        return self._features(pixels)

    def _logits(self, pixels: Tensor) -> Tensor:
        return self.interface.logits(self.interface.scores(self.network, pixels))

    def _features(self, pixels: Tensor) -> Tensor:
        return self.logits_and_features(pixels)[1]

    def logits_and_features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Both from one pass, without the mirror image."""
        seen: list[Tensor] = []
        moments: list[tuple[Tensor, Tensor]] = []
        layers, hook_of = self.layers, {self.network.get_submodule(hook.layer): hook for hook in self.hooks}
        with (
            watching(layers, lambda layer, inputs, _: seen.append(pooled(layer, inputs[0]))),
            watching(hook_of, lambda layer, inputs, _: moments.append(hook_of[layer].moments(layer, inputs[0]))),
        ):
            logits = self._logits(pixels.contiguous() if self._needs_contiguous else pixels)
        if not layers:
            return logits, logits
        statistics = [means for means, _ in moments] + [squares for _, squares in moments]
        return logits, torch.cat(seen[-len(layers) :] + statistics, 1)

    @property
    def has_features(self) -> bool:
        return bool(self.interface.layers)

    @property
    def classes(self) -> int:
        return max(2, self.interface.columns)

    @property
    def width(self) -> int:
        """The number of features, without the hooks' statistics."""
        return sum(layer.weight.shape[1] for layer in self.layers) or self.classes

    @property
    def channels(self) -> tuple[int, ...]:
        """The number of channels that each hook reads."""
        return tuple(hook.channels for hook in self.hooks)

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.parameters(), self.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    @property
    def layers(self) -> list[Any]:
        """The layers that make the logits of the features: one, two in a distilled model, or none."""
        return [self.network.get_submodule(name) for name in self.interface.layers]

    @property
    def classifier(self) -> nn.Linear:
        """The map from features to logits: the network's own layer if it is just that, and else a new one."""
        layers = self.layers
        if len(layers) == 1 and isinstance(layers[0], nn.Linear) and self.interface.columns > 1:
            return layers[0]
        weight = torch.cat([layer.weight.flatten(1) for layer in layers], 1)
        bias = sum((layer.bias for layer in layers if layer.bias is not None), weight.new_zeros(len(weight)))
        in_front = self.classes - len(weight)  # The other class of a single logit has the logit 0.
        merged = nn.Linear(self.width, self.classes, device="meta")
        merged.weight = nn.Parameter(F.pad(weight, (0, 0, in_front, 0)) / len(layers))
        merged.bias = nn.Parameter(F.pad(bias, (in_front, 0)) / len(layers))
        return merged

    def digest(self) -> str:
        """A digest of all that the features depend on. Strides and activations are in the repr, not in the weights."""
        weights = arrays_digest(self.state_dict() | self._behaviour)
        options = [self.mirror, self.hooks] if self.mirror or self.hooks else []
        return digest(weights, repr(self.network), self.preprocessing.to_dict(), *options)

    @torch.no_grad()
    def largest_activation_bytes(self) -> int:
        """The size of the largest tensor that a layer gives for one image."""
        pixels = torch.zeros(1, 3, *self.preprocessing.geometry.size, device=self.device)
        sizes: list[int] = []
        with watching(self.modules(), lambda _, __, output: sizes.append(getattr(output, "nbytes", 0))):
            self(pixels)
        return max(sizes)

    def with_mirror(self, mirror: bool) -> "Backbone":
        """A backbone on the same network, with or without the average over mirror images."""
        twin = copy.copy(self)
        twin.mirror = mirror
        return twin

    def with_hooks(self, positions: Collection[int] | None = None) -> "Backbone":
        """A backbone on the same network, with hooks at these positions or else at the usual depths."""
        twin, possible = copy.copy(self), _possible_hooks(self, self._probe())
        if positions is None:
            positions = {round(depth * len(possible)) for depth in HOOK_DEPTHS}
        twin.hooks = tuple(hook for hook in possible if hook.position in positions)
        return twin

    def place(self, device: torch.device) -> "Backbone":
        """Move it to the device, in the fastest memory layout that it is known to take."""
        self.to(device, memory_format=torch.preserve_format if self.is_users_code else torch.channels_last)  # type: ignore[call-overload]
        return self

    def check_trainable(self) -> None:
        if not self.has_features or self.interface.kind != "logits":
            raise TstError(
                "The model's output is not that of its last nn.Linear layer or 1x1 convolution. "
                "To train it, remove what follows, such as a softmax."
            )

    def replace_classifier(self, classes: int) -> None:
        """Give the network a new classifier, whose weights come from torch's global generator."""
        self.check_trainable()
        for name, old in zip(self.interface.layers, self.layers, strict=True):
            width, has_bias = old.weight.shape[1], old.bias is not None
            if isinstance(old, nn.Conv2d):
                self.network.set_submodule(name, nn.Conv2d(width, classes, 1, bias=has_bias))
            else:
                self.network.set_submodule(name, nn.Linear(width, classes, has_bias))
        self._examine(OutputHints(self.interface.output))

    @torch.no_grad()
    def _examine(self, hints: OutputHints) -> None:
        """Find out how to run the network and read its outputs, by passing made-up images through it."""
        probe = self._probe()
        self.interface = probe_network(self.network, probe, hints)
        self._needs_contiguous = self.is_users_code
        # An edit to a user's `forward` shows in neither the weights nor the repr, so the digest takes an output too.
        self._behaviour = {"probe": self._features(probe)} if self.is_users_code else {}
        if self.is_users_code:
            self._needs_contiguous = not self._takes_channels_last()

    def _probe(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(2, 3, *self.preprocessing.geometry.size, generator=generator).to(self.device)

    def _takes_channels_last(self) -> bool:
        """Whether a user's network gives the same logits in that faster layout, which a `view` may refuse."""
        try:
            logits = self._logits(self._probe().contiguous(memory_format=torch.channels_last))
        except Exception:
            return False
        return torch.allclose(logits, self(self._probe()), 1e-3, 1e-4)


class ForLoss(nn.Module):
    """A backbone that gives what a loss reads. It also takes Accelerate's wrappers, which leaves the backbone plain."""

    def __init__(self, backbone: Backbone, with_features: bool) -> None:
        super().__init__()
        self.backbone, self._with_features = backbone, with_features

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.backbone.logits_and_features(pixels) if self._with_features else (self.backbone(pixels), None)


class Hook(NamedTuple):
    """An early layer whose input is summarised by the mean and the mean square of each channel.

    The last features hardly notice noise or blur, and these statistics do. A stored record calls hooks `taps`.
    """

    position: int
    """Its place among the possible hooks. A stored model keeps this, since libraries rename their layers."""
    layer: str
    """The name of the convolution or linear layer."""
    image_axis: int
    channels: int
    is_early: bool
    """False for the pixels or the vectors that stand in where a network has no maps or tokens to read."""

    def moments(self, layer: nn.Module, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean and mean square over the image."""
        maps = _by_channel(layer, values, self.image_axis).float()
        return _mean_over_pixels(maps), _mean_over_pixels(maps * maps)


def _mean_over_pixels(maps: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        return maps.mean((2, 3))
    # onnxruntime pools in its convolutions' own layout. For a mean it reorders the maps first, at twice the cost.
    shape = (*maps.shape[:2], 1, 1)
    return torch.onnx.ops.symbolic("GlobalAveragePool", (maps,), dtype=maps.dtype, shape=shape).flatten(1)


@torch.no_grad()
def _possible_hooks(backbone: Backbone, probe: Tensor) -> list[Hook]:
    """Every hook that the network allows, in the order of a pass. Stored models rely on that order."""
    names = {layer: name for name, layer in backbone.network.named_modules() if isinstance(layer, LinearLayer)}
    calls: list[tuple[LinearLayer, Tensor]] = []
    with watching(names, lambda layer, inputs, _: calls.extend((layer, given) for given in inputs[:1])):
        backbone(probe)
    counts = Counter(layer for layer, _ in calls)
    read: dict[int, tuple[str, int, Tensor]] = {}  # By identity: attention's three projections read one tensor.
    for layer, given in calls:
        if counts[layer] == 1 and (axis := _image_axis(layer, given, len(probe))) is not None:
            read.setdefault(id(given), (names[layer], axis, _by_channel(layer, given, axis)))
    spatial = [(name, axis, maps) for name, axis, maps in read.values() if maps[0, 0].numel() > 1]
    # The first layer reads the pixels themselves. Those, or mere vectors, serve only where there is nothing else.
    usable = enumerate(spatial[1:] or read.values())
    return [Hook(position, name, axis, maps.shape[1], len(spatial) > 1) for position, (name, axis, maps) in usable]


def _image_axis(layer: nn.Module, values: Tensor, images: int) -> int | None:
    """The axis that counts images, or None where they are mixed with windows or positions."""
    if values.ndim > 1 and len(values) == images:
        return 0
    # PyTorch's own transformer layers put the tokens first.
    return 1 if isinstance(layer, nn.Linear) and values.ndim == 3 and values.shape[1] == images else None


def _by_channel(layer: nn.Module, values: Tensor, image_axis: int) -> Tensor:
    """The layer's input as (images, channels, height, width). Tokens stand for pixels."""
    if isinstance(layer, nn.Linear):
        values = values.transpose(0, 1) if image_axis else values
        values = values[:, None, None] if values.ndim == 2 else values.flatten(1, -2)[:, None]
        values = values.permute(0, 3, 1, 2)
    return values[:, :MOST_CHANNELS]
