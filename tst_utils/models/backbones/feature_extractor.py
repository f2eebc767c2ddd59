"""A network that ends in a linear layer, with its preprocessing."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError, first_line
from tst_utils.storage.digests import digest
from tst_utils.storage.safetensors_io import arrays_digest


def _logits_of(output: Any) -> Tensor:
    return getattr(output, "logits", output)


class Backbone(nn.Module):
    """Features are whatever the last linear layer reads, so no architecture needs code of its own here."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, foreign: bool = False) -> None:
        """`foreign` marks a user's own code, which may change between calls and may not take channels-last tensors."""
        super().__init__()
        self.network, self.preprocessing, self.foreign = network, preprocessing, foreign
        self.eval()
        self.classifier_name, self._probe_features = _find_classifier(network, preprocessing)

    def digest(self) -> str:
        """Of all that the features depend on. Strides and activations are in the description, not in the weights."""
        behaviour = {"probe": self._probe_features} if self.foreign else {}
        return digest(arrays_digest(self.state_dict() | behaviour), repr(self.network), self.preprocessing.to_dict())

    @property
    def classifier(self) -> nn.Linear:
        layer = self.network.get_submodule(self.classifier_name)
        assert isinstance(layer, nn.Linear)
        return layer

    def forward(self, pixels: Tensor) -> Tensor:
        return _logits_of(self.network(pixels.contiguous() if self.foreign else pixels))

    def features(self, pixels: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self(pixels)
        return seen[-1]

    @torch.no_grad()
    def largest_activation_bytes(self) -> int:
        """For one image."""
        sizes: list[int] = []
        with ExitStack() as hooks:
            for layer in self.network.modules():
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out: sizes.append(getattr(out, "nbytes", 0)))
                )
            self.network(self.classifier.weight.new_zeros(1, 3, *self.preprocessing.geometry.size))
        return max(sizes)

    def replace_classifier(self, classes: int) -> None:
        """With a new one, whose weights come from torch's global generator."""
        old = self.classifier
        self.network.set_submodule(self.classifier_name, nn.Linear(old.in_features, classes, old.bias is not None))

    def place(self, device: torch.device) -> "Backbone":
        self.to(device, memory_format=torch.preserve_format if self.foreign else torch.channels_last)  # type: ignore[call-overload]
        return self


@torch.no_grad()
def _find_classifier(network: nn.Module, preprocessing: Preprocessing) -> tuple[str, Tensor]:
    """The linear layer that ran last, and its input on a probe. Together they must give the network's own logits."""
    calls: list[tuple[str, nn.Linear, Tensor]] = []
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise TstError("The model has no nn.Linear layer. It must end in one, which gives the logits.")
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs, name=name: calls.append((name, layer, inputs[0])))
        for name, layer in layers
    ]
    height, width = preprocessing.geometry.size
    probe = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    try:
        logits = _logits_of(network(probe.to(layers[0][1].weight.device)))
    except Exception as error:
        raise TstError(f"The model does not run on float32 images of {height}x{width}: {first_line(error)}.") from error
    finally:
        for hook in hooks:
            hook.remove()
    if calls and isinstance(logits, Tensor):
        name, layer, features = calls[-1]
        rebuilt = nn.functional.linear(features, layer.weight, layer.bias)
        if rebuilt.shape == logits.shape and logits.ndim == 2 and torch.allclose(rebuilt, logits, 1e-3, 1e-4):
            return name, features
    raise TstError(
        "The model's output is not that of its last nn.Linear layer. Remove what follows, such as a softmax."
    )
