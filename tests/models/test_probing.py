from collections import namedtuple

import pytest
import torch
from torch import nn

from tst_utils import Preprocessing, TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.probing import OutputHints

PLAIN = Preprocessing.of(8, [0] * 3, [1] * 3)
PIXELS = torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """`finish(self, features)` gives the output."""

    def __init__(self, finish, outputs=3, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.finish = nn.Conv2d(channels, 6, 3), finish
        self.fc, self.other, self.conv = nn.Linear(6, outputs), nn.Linear(6, outputs), nn.Conv2d(6, outputs, 1)

    def forward(self, pixels):
        self.maps = self.body(pixels).relu()
        return self.finish(self, self.maps.mean((2, 3)))


def plain(net, x):
    return net.fc(x)


def two_heads(net, x):
    return (net.fc(x) + net.other(x.sqrt())) / 2


def convolution(net, x):
    return net.conv(net.maps).mean((2, 3))


def rectified(net, x):
    return (net.conv(net.maps) + 2).relu().mean((2, 3))


def log_probabilities(backbone):
    features = backbone.features(PIXELS)
    return (backbone.classifier(features) if backbone.has_features else features).log_softmax(1)


@pytest.mark.parametrize(
    ("finish", "logits", "width"),
    [
        (lambda net, x: net.fc(x).softmax(1), plain, 6),
        (lambda net, x: net.fc(x).log_softmax(1), plain, 6),
        (lambda net, x: (x, net.fc(x), net.maps), plain, 6),
        (lambda net, x: {"logits": net.fc(x), "embedding": x}, plain, 6),
        (two_heads, two_heads, 12),
        (convolution, convolution, 6),
        (lambda net, x: net.conv(x[:, :, None, None]), convolution, 6),
        (rectified, rectified, None),
        (lambda net, x: (20 * net.fc(x)).softmax(1), lambda net, x: 20 * net.fc(x), None),
    ],
)
def test_the_logits_are_the_networks_own_with_features_or_without(finish, logits, width):
    backbone = Backbone(Net(finish), PLAIN, hints=OutputHints(classes=3))
    assert (backbone.has_features, backbone.width) == (width is not None, width or 3)
    torch.testing.assert_close(log_probabilities(backbone), Net(logits)(PIXELS).log_softmax(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (plain, "auto"),
        (lambda net, x: net.fc(x).squeeze(), "auto"),
        (lambda net, x: net.fc(x).sigmoid(), "auto"),
        (lambda net, x: (x @ net.fc.weight.T + net.fc.bias).sigmoid(), "probs"),
        (lambda net, x: x @ net.fc.weight.T + net.fc.bias, "logits"),
    ],
)
def test_one_output_is_the_second_of_two_classes(finish, kind):
    backbone = Backbone(Net(finish, outputs=1), PLAIN, hints=OutputHints(kind=kind))
    torch.testing.assert_close(log_probabilities(backbone).exp()[:, 1:], Net(plain, outputs=1)(PIXELS).sigmoid())
    assert backbone(PIXELS[:1]).shape == (1, 2)


def test_a_network_of_one_channel_gets_gray_images():
    from torchvision.transforms.functional import rgb_to_grayscale

    network = Net(plain, channels=1)
    torch.testing.assert_close(Backbone(network, PLAIN)(PIXELS), network(rgb_to_grayscale(PIXELS)), atol=1e-4, rtol=0)
    with pytest.raises(TstError, match="one number each"):
        Backbone(network, Preprocessing.of(8, [0.4, 0.5, 0.6], [1] * 3))


@pytest.mark.parametrize(
    ("finish", "outputs", "message"),
    [
        (lambda net, x: net.fc(x).sigmoid(), 3, "Multi-label"),
        (lambda net, x: (2 * net.fc(x)).sigmoid(), 3, "Multi-label"),
        (lambda net, x: (2 * net.fc(x)).sigmoid(), 1, "--output-kind"),
        (lambda net, x: net.maps, 3, "no classifier"),
        (lambda net, x: (net.fc(x), net.other(x)), 3, "--output-name"),
    ],
)
def test_what_is_no_classifier_or_is_in_doubt_is_refused(finish, outputs, message):
    with pytest.raises(TstError, match=message):
        Backbone(Net(finish, outputs), PLAIN, hints=OutputHints(classes=3))


def test_the_named_output_is_read_even_if_another_head_runs_after_it():
    backbone = Backbone(Net(lambda net, x: (net.fc(x), net.other(x))), PLAIN, hints=OutputHints("0"))
    assert backbone.interface.layers == ("fc",)


def test_a_network_may_give_more_outputs_in_training():
    outputs = namedtuple("Outputs", ["logits", "auxiliary"])
    backbone = Backbone(Net(lambda net, x: outputs(net.fc(x), x) if net.training else net.fc(x)), PLAIN)
    torch.testing.assert_close(backbone.train()(PIXELS), Net(plain)(PIXELS))


@pytest.mark.parametrize("finish", [two_heads, convolution])
def test_such_a_classifier_can_be_replaced_for_training(finish):
    backbone = Backbone(Net(finish), PLAIN)
    backbone.replace_classifier(7)
    assert backbone(PIXELS).shape == (5, 7)
    torch.testing.assert_close(backbone.classifier(backbone.features(PIXELS)), backbone(PIXELS))
