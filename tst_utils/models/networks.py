"""The paper's networks for 32x32 images."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class SmallCnn(nn.Module):
    """The paper's CNN: two 5x5 convolutions, each with ReLU and max-pooling, and three linear layers."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * 5 * 5, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, x: Tensor) -> Tensor:
        assert self.conv1.bias is not None
        assert self.conv2.bias is not None
        # Two channels of zeros make six into eight, which fill a vector register: pooling six runs scalar code.
        first, bias = F.pad(self.conv1.weight, (0, 0, 0, 0, 0, 0, 0, 2)), F.pad(self.conv1.bias, (0, 2))
        second = F.pad(self.conv2.weight, (0, 0, 0, 0, 0, 2))
        # The bias and ReLU commute with max-pooling, and pooling first leaves a quarter of the values.
        if HAS_AVX512 and x.is_cpu and not torch.compiler.is_compiling():
            x = pooled_convolution(x, first)
        else:
            x = F.max_pool2d(F.conv2d(x, first), 2)
        x = x.add_(bias[:, None, None]).relu_()
        x = F.max_pool2d(F.conv2d(x, second), 2).add_(self.conv2.bias[:, None, None]).relu_()
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


def pooled_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """A convolution and a 2x2 max-pool, with the four places of a pool as channels of one convolution of stride 2.

    Eight channels fill half of an AVX-512 register. This takes 15% off the CNN's step there, and gains nothing on AVX2.
    """
    shifted = torch.cat([F.pad(weight, (left, 1 - left, top, 1 - top)) for top in (0, 1) for left in (0, 1)])
    maps = F.conv2d(x, shifted, stride=2).permute(0, 2, 3, 1)
    return F.max_pool2d(maps.unflatten(3, (4, -1)).flatten(2, 3).permute(0, 3, 1, 2), (1, 4))


class WideBlock(nn.Module):
    """A wide ResNet's residual block, with BatchNorm and ReLU before each convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, momentum: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs, momentum=momentum)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs, momentum=momentum)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        residual = self.conv2(self.bn2(self.conv1(activated)).relu_())
        return residual.add_(x if self.shortcut is None else self.shortcut(activated))


def wide_resnet(classes: int, depth: int, width: int, momentum: float) -> nn.Module:
    blocks, channels = [], 16
    for stage, outputs in enumerate((16 * width, 32 * width, 64 * width)):
        for position in range((depth - 4) // 6):
            blocks.append(WideBlock(channels, outputs, 2 if stage and not position else 1, momentum))
            channels = outputs
    layers = OrderedDict(
        stem=nn.Conv2d(3, 16, 3, 1, 1, bias=False),
        blocks=nn.Sequential(*blocks),
        bn=nn.BatchNorm2d(channels, momentum=momentum),
        relu=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(channels, classes),
    )
    return nn.Sequential(layers)


def resnet50(classes: int) -> nn.Module:
    """torchvision's ResNet-50, with a 3x3 first convolution of stride 1 and no max-pool."""
    import torchvision

    network = torchvision.models.resnet50(num_classes=classes)
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out", nonlinearity="relu")
    network.maxpool = nn.Identity()
    return network


def efficientnet_b5(classes: int) -> nn.Module:
    """torchvision's EfficientNet-B5, with a first stride of 1."""
    import torchvision

    network = torchvision.models.efficientnet_b5(num_classes=classes)
    network.features[0][0].stride = (1, 1)
    return network


def initialise_as_published(model: str, network: nn.Module) -> None:
    """Draw the weights again as the paper's code does.

    The WRN gets He's normal kernels and a zero bias. The ResNet-50 gets PyTorch's defaults, not torchvision's.
    """
    kernels = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    if model == "resnet50":
        for layer in kernels:
            layer.reset_parameters()
    else:
        for layer in kernels:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(network.get_parameter("fc.bias"))
