"""The paper's networks for 32x32 images."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn


class SmallCnn(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * 5 * 5, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, x: Tensor) -> Tensor:
        assert self.conv1.bias is not None
        # Two channels of zeros make six into eight, which fill a vector register: pooling six runs scalar code.
        first, bias = F.pad(self.conv1.weight, (0, 0, 0, 0, 0, 0, 0, 2)), F.pad(self.conv1.bias, (0, 2))
        second = F.pad(self.conv2.weight, (0, 0, 0, 0, 0, 2))
        # ReLU and max-pooling commute, and pooling first leaves a quarter of the values.
        x = F.max_pool2d(F.conv2d(x, first, bias), 2).relu()
        x = F.max_pool2d(F.conv2d(x, second, self.conv2.bias), 2).relu()
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


class WideBlock(nn.Module):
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
    import torchvision

    network = torchvision.models.resnet50(num_classes=classes)
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out", nonlinearity="relu")
    network.maxpool = nn.Identity()
    return network


def efficientnet_b5(classes: int) -> nn.Module:
    import torchvision

    network = torchvision.models.efficientnet_b5(num_classes=classes)
    network.features[0][0].stride = (1, 1)
    return network
