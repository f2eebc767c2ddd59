"""The CIFAR ResNets of He et al. (2016), for the weights of `akamaster/pytorch_resnet_cifar10`."""

from pathlib import Path

import pyarrow.parquet as pq
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from tst_utils import Preprocessing
from tst_utils.data.datasets import built_in_parquet

PREPROCESSING = Preprocessing.of(32, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
CALIBRATION_ROWS = 5000


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.padding = outputs // inputs, (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))
        if self.padding:
            maps = F.pad(maps[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return (residual + maps).relu()


def _stage(inputs: int, outputs: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(Block(inputs, outputs), *(Block(outputs, outputs) for _ in range(blocks - 1)))


class CifarResNet(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        blocks = (depth - 2) // 6
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(pixels)).relu())))
        return self.linear(maps.mean((2, 3)))


def trained_resnet(depth: int, data_dir: Path) -> CifarResNet:
    network = CifarResNet(depth)
    network.load_state_dict(load_file(data_dir / f"resnet{depth}-cifar10.safetensors"))
    return network.eval()


def resnet20() -> CifarResNet:
    """For `--model py:`."""
    return CifarResNet(20)


def write_unseen_splits(data_dir: Path, folder: Path) -> tuple[str, ...]:
    """The ResNets learnt from all training images, so the test set's halves are val and test. Returns the classes."""
    test = pq.read_table(next(data_dir.glob("cifar10/*/test-*.parquet")))
    folder.mkdir()
    pq.write_table(test[:CALIBRATION_ROWS], folder / "val.parquet")
    pq.write_table(test[CALIBRATION_ROWS:], folder / "test.parquet")
    return built_in_parquet([folder / "val.parquet"]).classes
