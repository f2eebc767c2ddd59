"""Tiny models of the kinds that torchvision, timm, transformers and PEFT make."""

import json
import shutil

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import refusal, saved_timm
from timm.models._hub import save_for_hf

from tst_utils import TstError
from tst_utils.config.inputs import ModelSettings
from tst_utils.models.build import load_backbone, load_pretrained, save_backbone
from tst_utils.models.supplied import SuppliedSettings

SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 56}
EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.5}
LEVIT = {"hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "depths": [1] * 3, "key_dim": [8] * 3}
POOLS = {"hidden_sizes": [4] * 4, "depths": [1] * 4}


def load(model, **flags):
    return load_pretrained(model, supplied=SuppliedSettings(ModelSettings.from_dict(flags), note=print))


def assert_stored_logits(loaded, name, own_logits, folder):
    """Check the logits of its features, once it is stored and opened again."""
    backbone = load_backbone(save_backbone(loaded.backbone, name, folder), folder)
    pixels = torch.randn(2, 3, *backbone.preprocessing.geometry.size)
    torch.testing.assert_close(backbone.classifier(backbone.features(pixels)), own_logits(pixels), atol=1e-5, rtol=1e-4)


def saved_transformer(folder, family, kind="ForImageClassification", **settings):
    config = getattr(transformers, f"{family}Config")(**{"num_labels": 3} | settings)
    network = getattr(transformers, family + kind)(config).eval()
    network.save_pretrained(folder)
    getattr(transformers, f"{family}ImageProcessor")().save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("DeiT", "ForImageClassificationWithTeacher", SHAPE),
        ("Levit", "ForImageClassificationWithTeacher", LEVIT),
        ("PoolFormer", "ForImageClassification", POOLS),
        ("EfficientNet", "ForImageClassification", EFFICIENT),
    ],
)
def test_transformers_with_two_heads_or_a_processor_of_their_own(tmp_path, family, kind, settings):
    network = saved_transformer(tmp_path / "source", family, kind, **settings)
    name = f"hf:{tmp_path / 'source'}"
    assert_stored_logits(load(name), name, lambda x: network(x).logits, tmp_path / "stored")


def test_a_gray_transformer_with_one_logit(tmp_path):
    network = saved_transformer(tmp_path / "source", "ViT", num_labels=1, num_channels=1, **SHAPE)
    transformers.ViTImageProcessor(image_mean=[0.3], image_std=[0.2]).save_pretrained(tmp_path / "source")
    loaded, pixels = load(f"hf:{tmp_path / 'source'}"), torch.randn(2, 1, 224, 224)
    assert (loaded.needs_names, loaded.backbone.preprocessing.mean) == (True, (0.3,) * 3)
    torch.testing.assert_close(loaded.backbone(pixels.expand(-1, 3, -1, -1))[:, 1:], network(pixels).logits)


def test_a_timm_checkpoint_opens_through_transformers(tmp_path):
    network, name = saved_timm(tmp_path / "source", 3)
    loaded = load(f"hf:{tmp_path / 'source'}")
    assert loaded.backbone.preprocessing == load(name).backbone.preprocessing
    assert_stored_logits(loaded, f"hf:{tmp_path / 'source'}", network, tmp_path / "stored")


@pytest.mark.parametrize(
    ("model", "build", "flags"),
    [
        ("torchvision:shufflenet_v2_x0_5", torchvision.models.shufflenet_v2_x0_5, {}),
        ("timm:test_vit", lambda **count: timm.create_model("test_vit", img_size=32, **count), {"image_size": 32}),
    ],
)
def test_a_fine_tuned_network_takes_its_class_count_from_the_weights(tmp_path, capsys, model, build, flags):
    network = build(num_classes=4).eval()
    torch.save({"state_dict": network.state_dict()}, tmp_path / "best.pth")
    loaded = load(model, weights=tmp_path / "best.pth", **flags)
    assert (loaded.classes, loaded.needs_names) == (("0", "1", "2", "3"), True)
    assert "taken to be --image-size" in capsys.readouterr().out
    assert_stored_logits(loaded, model, network, tmp_path / "stored")


def test_a_librarys_network_takes_one_channel_if_its_weights_do(tmp_path):
    network = timm.create_model("test_resnet", in_chans=1, num_classes=2).eval()
    torch.save(network.state_dict(), tmp_path / "gray.pth")
    loaded = load("timm:test_resnet", weights=tmp_path / "gray.pth", mean=0.5, std=0.2, image_size=32)
    luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
    assert_stored_logits(
        loaded, "timm:test_resnet", lambda x: network((x * luma).sum(1, keepdim=True)), tmp_path / "stored"
    )


def test_torchvisions_own_weights_bring_classes_and_preprocessing(tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    cached = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), cached)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    loaded = load("torchvision:squeezenet1_1")
    assert (loaded.classes[0], loaded.backbone.preprocessing.geometry.resize) == ("tench", 256)
    assert not loaded.backbone.has_features  # A ReLU follows its last convolution.
    with pytest.raises(TstError, match="Did you mean 'resnet18'"):
        load("torchvision:resnet_18")


def test_multi_label_models_and_towers_are_refused(tmp_path):
    saved_transformer(tmp_path / "tags", "ViT", problem_type="multi_label_classification", **SHAPE)
    small = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    tower = timm.create_model("vit_base_patch32_clip_224.openai", **small)
    save_for_hf(tower, tmp_path / "tower", model_args=small, safe_serialization=True)
    messages = {
        f"hf:{tmp_path / 'tags'}": "Multi-label",
        f"timm:local-dir:{tmp_path / 'tower'}": "512 outputs are an embedding",
        f"hf:{tmp_path / 'tower'}": "512 outputs are an embedding",
    }
    for model, message in messages.items():
        assert message in refusal("calibrate", "--model", model, "--data", "demo", "--out", tmp_path / "m")


def test_an_adapter_is_merged_and_stands_alone(tiny_vit, tmp_path):
    import peft

    base = shutil.copytree(tiny_vit, tmp_path / "base")
    network = transformers.ViTForImageClassification.from_pretrained(base, num_labels=2, ignore_mismatched_sizes=True)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False)
    adapted = peft.get_peft_model(network, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = load(f"hf:{tmp_path / 'adapter'}")
    assert (loaded.classes, loaded.needs_names) == (("0", "1"), True)

    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(TstError, match="does not fit its base"):
        load(f"hf:{tmp_path / 'adapter'}")
    for folder in (base, tmp_path / "adapter"):
        shutil.rmtree(folder)
    assert_stored_logits(loaded, f"hf:{tmp_path / 'adapter'}", lambda x: adapted(x).logits, tmp_path / "stored")
