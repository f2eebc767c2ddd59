"""Real checkpoints from the Hub: `make test-download`."""

import shutil

import numpy as np
import pytest
import torch
from helpers import QUICK_EVALUATION, QUICK_HEAD, mean_result, run_tst, write_class_folders
from PIL import Image

import tst_utils
from tst_utils.models.build import load_pretrained
from tst_utils.training.run import Run

pytestmark = pytest.mark.download


def test_the_papers_vit_goes_through_all_three_scripts(tmp_path):
    run_tst("train-base", "--model", "vit-b16", "--dataset", "demo", "--limit", 4, "--epochs", 1, "--out", tmp_path)
    run_tst("train-head", "--base", tmp_path, *QUICK_HEAD)
    run_tst("evaluate", tmp_path, *QUICK_EVALUATION)
    run = Run.open(tmp_path)
    assert run.load_backbone().classifier.in_features == 768
    assert mean_result(tmp_path, "base", "val", "nll") == pytest.approx(run.result.validation["nll"], rel=1e-4)


@pytest.mark.parametrize(
    ("model", "features", "first"),
    [
        ("hf:microsoft/resnet-50", 2048, "tench"),
        ("hf:timm/resnet18.a1_in1k", 512, "tench"),
        ("hf:facebook/dinov2-small", 768, None),
    ],
)
def test_features_and_classifier_give_a_checkpoints_own_logits(model, features, first):
    loaded, x = load_pretrained(model), torch.randn(1, 3, 224, 224)
    assert loaded.backbone.features(x).shape == (1, features)
    assert (loaded.classes and loaded.classes[0].partition(",")[0]) == first
    torch.testing.assert_close(
        loaded.backbone.classifier(loaded.backbone.features(x)), loaded.backbone.network(x).logits
    )


def test_a_timm_checkpoint_is_calibrated_moved_and_exported(tmp_path):
    images = write_class_folders(tmp_path / "images", 20, ["Sandal", "Trouser"])
    (images / "Trouser").rename(images / "jean")
    tst_utils.calibrate("timm:resnet18.a1_in1k", images, tmp_path / "model")
    model = tst_utils.load(shutil.move(tmp_path / "model", tmp_path / "moved"))
    assert model.classes == ("jean", "Sandal")
    assert np.mean([model.predict(Image.open(file)).label == file.parent.name for file in images.glob("*/*.png")]) > 0.7
    assert model.export_onnx(tmp_path / "m.onnx") < 1e-4
