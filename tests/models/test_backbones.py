import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import QUICK_EVALUATION, QUICK_HEAD, mean_result, random_images, refusal, run_tst
from PIL import Image
from torch import nn
from torchvision import models

from tst_utils import Preprocessing, TstError
from tst_utils.commands.study import model_size
from tst_utils.config.stages import BaseConfig
from tst_utils.data.batches import ToInput
from tst_utils.models import build, networks, pretrained
from tst_utils.models.backbone import Backbone
from tst_utils.registry import BACKBONES
from tst_utils.training.run import Run
from tst_utils.training.stored_head import stored_heads

PLAIN = Preprocessing.of(8, [0] * 3, [1] * 3)


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_networks_have_the_papers_sizes():
    with torch.device("meta"):
        x = torch.empty(2, 3, 32, 32)
        wrn, resnet, efficientnet = (
            networks.wide_resnet(10, 28, 10, 0.01),
            networks.resnet50(10),
            networks.efficientnet_b5(10),
        )
        assert parameters(wrn) == 36_479_194
        assert round(parameters(networks.efficientnet_b5(1000)) / 1e6, 1) == 30.4
        assert nn.Sequential(*list(resnet.children())[:-2])(x).shape[1:] == (2048, 4, 4)
        assert efficientnet.features(x).shape[1:] == (2048, 2, 2)
    for name, network in {"wrn-28-10": wrn, "resnet50": resnet, "efficientnet-b5": efficientnet}.items():
        assert model_size(name)[1] == pytest.approx(parameters(network), rel=0.02)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_the_cnn_and_its_gradients_equal_the_papers_layers(monkeypatch, has_avx512):
    monkeypatch.setattr(networks, "HAS_AVX512", has_avx512)
    cnn, x = networks.SmallCnn(10), torch.randn(4, 3, 32, 32)
    maps = F.max_pool2d(F.relu(cnn.conv2(F.max_pool2d(F.relu(cnn.conv1(x)), 2))), 2)
    fast, plain = cnn(x), cnn.fc3(F.relu(cnn.fc2(F.relu(cnn.fc1(maps.flatten(1))))))
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.square().sum(), list(cnn.parameters())) for own in (fast, plain))
    )


@pytest.mark.parametrize("model", [*BACKBONES, "wrn-10-2"])
def test_every_backbone_goes_through_all_three_scripts(model, tiny_vit, tmp_path, monkeypatch):
    # Small networks of the same layers stand in. The real sizes are tested above.
    monkeypatch.setattr(pretrained, "VIT_B16", str(tiny_vit))
    monkeypatch.setattr(
        models, "resnet50", partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, width_per_group=4)
    )
    monkeypatch.setattr(models, "efficientnet_b5", models.efficientnet_b0)
    run_tst("train-base", "--dataset", "demo", "--model", model, "--limit", 9, "--epochs", 1, "--out", tmp_path)
    run_tst("train-head", "--base", tmp_path, *QUICK_HEAD)
    run_tst("evaluate", tmp_path, *QUICK_EVALUATION)
    # Stored weights, stored features and the classifier together give what training saw.
    validation = Run.open(tmp_path).result.validation
    assert mean_result(tmp_path, "base", "val", "nll") == pytest.approx(validation["nll"], rel=1e-4)
    kept = [
        info["selection"]["validation"]["nll"]
        for info in stored_heads(Run.open(tmp_path))["tst-z8"].seed_info().values()
    ]
    assert mean_result(tmp_path, "tst-z8", "val", "nll") == pytest.approx(np.mean(kept), rel=1e-4)
    assert (tmp_path / ("model/config.json" if model == "vit-b16" else "model.safetensors")).is_file()


def test_vit_features_are_the_cls_token_after_the_last_layer_norm(tiny_vit):
    backbone, x = build.load_pretrained(f"hf:{tiny_vit}").backbone, torch.randn(2, 3, 224, 224)
    torch.testing.assert_close(backbone.features(x), backbone.network.vit(x).last_hidden_state[:, 0])


def test_a_pretrained_classifier_is_kept_only_for_the_same_classes(tiny_vit):
    config, own = BaseConfig(model=f"hf:{tiny_vit}"), build.load_pretrained(f"hf:{tiny_vit}")
    assert torch.equal(build.new_backbone(config, own.classes).classifier.weight, own.backbone.classifier.weight)
    assert not torch.equal(
        build.new_backbone(config, ("a", "b", "c")).classifier.weight, own.backbone.classifier.weight
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}),
        ("DeiTImageProcessor", {}),
        ("LevitImageProcessor", {}),
        ("PoolFormerImageProcessor", {}),
        ("MobileViTImageProcessor", {}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 288}, "do_flip_channel_order": False}),
        ("EfficientNetImageProcessor", {"resample": 0}),
        ("EfficientNetImageProcessor", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ],
)
def test_image_processors_are_restated_exactly(name, options):
    processor = getattr(transformers, name)(**options)
    preprocessing = pretrained.from_processor(name, processor)
    image = Image.fromarray(random_images(1, 20)[0]).resize((251, 333))
    theirs = processor(image, return_tensors="pt")["pixel_values"]
    ours = ToInput(preprocessing, torch.device("cpu"))(torch.tensor(preprocessing.geometry.apply(image))[None])
    torch.testing.assert_close(ours, theirs, atol=0.04, rtol=0)
    if "MobileViT" in name:  # Built-in data is resized on the device, where a crop may have to pad too.
        ours = ToInput(preprocessing, torch.device("cpu"))(torch.tensor(np.asarray(image))[None])
        torch.testing.assert_close(ours, theirs, atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Perceiver", {}), ("Siglip2", {}), ("TextNet", {"size": {"shortest_edge": 64}}), ("ViT", {"do_resize": False})],
)
def test_a_processor_that_does_more_is_refused(tiny_vit, tmp_path, name, options):
    model = shutil.copytree(tiny_vit, tmp_path / "model")
    getattr(transformers, f"{name}ImageProcessor")(**options).save_pretrained(model)
    message = refusal("calibrate", "--model", f"hf:{model}", "--data", "demo", "--out", tmp_path / "out")
    assert f"{name}ImageProcessor, does more than resize" in message


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Flatten(), nn.Linear(192, 3), nn.Softmax(1)], "softmax"),
        ([nn.Conv2d(3, 3, 8), nn.Flatten()], "last nn.Linear"),
        ([nn.Flatten(), nn.Linear(100, 3)], "does not run on"),
    ],
)
def test_a_model_that_does_not_end_in_a_linear_layer_is_not_trained(layers, message):
    with pytest.raises(TstError, match=message):
        Backbone(nn.Sequential(*layers), PLAIN).check_trainable()


def test_an_unreachable_model_says_what_to_do(tmp_path):
    message = refusal("train-base", "--dataset", "demo", "--model", "hf:nobody/nothing", "--out", tmp_path / "run")
    assert "hf:FOLDER" in message
    assert not (tmp_path / "run").exists()
