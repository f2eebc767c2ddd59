import pytest
import timm
import torch
from torch import nn

from benchmarks.cifar_resnet import CifarResNet
from tst_utils import Preprocessing
from tst_utils.models.backbone import Backbone
from tst_utils.models.networks import SmallCnn


def backbone_of(network, side=32, is_users_code=False):
    return Backbone(network, Preprocessing.of(side, [0.5] * 3, [0.25] * 3), is_users_code)


def test_a_resnet_is_hooked_after_its_stem_and_in_its_early_stages_within_the_one_pass():
    network, pixels, passes = CifarResNet(20), torch.randn(3, 3, 32, 32), []
    plain = backbone_of(network)
    hooked = plain.with_hooks()
    assert [hook.layer.removesuffix(".conv1") for hook in hooked.hooks] == [
        "layer1.0",
        "layer1.1",
        "layer2.0",
        "layer3.0",
    ]
    network.register_forward_hook(lambda *_: passes.append(1))
    values = hooked.features(pixels)
    assert len(passes) == 1
    stem = network.bn1(network.conv1(pixels)).relu()
    maps = [stem, network.layer1[0](stem), network.layer1(stem), network.layer2(network.layer1(stem))]
    moments = [(part**power).mean((2, 3)) for power in (1, 2) for part in maps]
    torch.testing.assert_close(values, torch.cat([plain.features(pixels), *moments], 1))
    assert len({plain.digest(), hooked.digest(), plain.with_mirror(True).digest()}) == 3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_vit", {"img_size": 32}),
        ("test_convnext", {}),
        ("test_efficientnet", {}),
        ("swin_tiny_patch4_window7_224", {"img_size": 32, "embed_dim": 24, "depths": (2, 2), "window_size": 4}),
    ],
)
def test_other_families_get_several_hooks_that_describe_each_image_by_itself(name, settings):
    hooked, pixels = backbone_of(timm.create_model(name, **settings)).with_hooks(), torch.randn(3, 3, 32, 32)
    assert len(hooked.hooks) >= 3
    together = hooked.features(pixels)
    assert together.shape == (3, hooked.width + 2 * sum(hooked.channels))
    torch.testing.assert_close(together[1:2], hooked.features(pixels[1:2]), atol=1e-4, rtol=1e-4)


def test_a_transformer_gives_the_same_statistics_with_its_tokens_first():
    class Encoder(nn.Module):
        def __init__(self, batch_first):
            super().__init__()
            torch.manual_seed(0)
            self.patches, self.head, self.order = (
                nn.Conv2d(3, 8, 8, 8),
                nn.Linear(8, 3),
                (0, 2, 1) if batch_first else (2, 0, 1),
            )
            self.blocks = nn.Sequential(
                *(nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first) for _ in range(3))
            )

        def forward(self, pixels):
            return self.head(self.blocks(self.patches(pixels).flatten(2).permute(self.order)).mean(self.order.index(2)))

    pixels = torch.randn(3, 3, 32, 32)
    usual, tokens_first = (
        backbone_of(Encoder(batch_first), is_users_code=True).with_hooks() for batch_first in (True, False)
    )
    assert len(tokens_first.hooks) == 4
    torch.testing.assert_close(tokens_first.features(pixels), usual.features(pixels), atol=1e-4, rtol=1e-4)


def test_a_layer_that_runs_twice_is_passed_over_and_vectors_serve_where_there_are_no_maps():
    twice = nn.Conv2d(4, 4, 1)
    network = nn.Sequential(nn.Conv2d(3, 4, 1), twice, twice, nn.Conv2d(4, 2, 1), nn.Flatten(), nn.Linear(2048, 2))
    assert [hook.layer for hook in backbone_of(network).with_hooks().hooks] == ["3"]
    assert [hook.layer for hook in backbone_of(SmallCnn(3)).with_hooks().hooks] == ["fc1", "fc2", "fc3"]


def test_the_mirror_averages_the_logits_of_an_image_and_its_mirror_image():
    backbone, pixels = backbone_of(SmallCnn(3)).with_mirror(True), torch.randn(2, 3, 32, 32)
    expected = (backbone.network(pixels) + backbone.network(pixels.flip(3))) / 2
    torch.testing.assert_close(backbone.classifier(backbone.features(pixels)), expected)


def test_a_users_network_that_needs_the_usual_memory_layout_still_gets_it():
    class Viewing(nn.Linear):
        def forward(self, pixels):
            return super().forward(pixels.view(len(pixels), -1))

    network, pixels = nn.Sequential(Viewing(192, 4), nn.Linear(4, 3)), torch.randn(2, 3, 8, 8)
    features = backbone_of(network, 8, is_users_code=True).features(
        pixels.contiguous(memory_format=torch.channels_last)
    )
    torch.testing.assert_close(features, network[0](pixels))
