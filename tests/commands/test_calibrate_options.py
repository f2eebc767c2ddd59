"""--shift-aware, --mirror and --ood, from images to a served model."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from helpers import assert_onnx_agrees, mean_result, random_images, refusal, run_tst, write_class_folders
from PIL import Image, ImageOps
from torch import nn

import tst_utils
from tst_utils.commands.calibrate.ood_choice import divide_ood
from tst_utils.commands.calibrate.shift_aware import advice
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import DataAccess
from tst_utils.decisions.ood import Mahalanobis, Neighbours
from tst_utils.evaluation.results import Evaluation
from tst_utils.serving.model_record import read_model_record

CLASSES = "Shirt", "Pullover", "Coat"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_class_folders(folder / "val", 150, CLASSES)
    write_class_folders(folder / "test", 10, CLASSES, skip=150)
    return folder


def summary_of(folder):
    return " ".join(read_model_record(folder)["origin"]["summary"])


def served_nll(model, files):
    return -np.mean([np.log(model.predict(file).probabilities[file.parent.name]) for file in files])


def test_all_options_at_once_are_served_exported_and_checked_as_reported(photos, tmp_path):
    """Of a user's network with other classes, so the temperature sits on a new classifier."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten()
    network, out = nn.Sequential(*layers, nn.Linear(100, 7)), tmp_path / "model"
    settings = {"image_size": 32, "mean": 0.3, "std": 0.05, "latent_dims": [], "shift_aware": True, "mirror": True}
    model = tst_utils.calibrate(
        network, photos, out, ood=str(write_class_folders(tmp_path / "ood", 45, ["Sandal"])), **settings
    )
    files = sorted(photos.glob("test/*/*"))
    assert served_nll(model, files) == pytest.approx(mean_result(out, "shift-temperature", "test", "nll"), rel=1e-4)
    accuracies = {mean_result(out, row, "test", "accuracy") for row in ("tst-l1", "tst-l1+ensemble", model.method)}
    assert len(accuracies) == 1
    assert Evaluation.load(out / "evaluation.json").row(model.method).settings["capacity"] != "plain"

    image = Image.open(files[0])
    assert model.predict(ImageOps.mirror(image)).probabilities == pytest.approx(
        model.predict(image).probabilities, abs=1e-5
    )
    confidence = np.mean([model.predict(file).confidence for file in files])
    assert tst_utils.check(model, files)["estimated_accuracy"] == pytest.approx(100 * confidence, abs=0.01)


def test_a_stored_transformer_keeps_its_taps_and_its_mirror(tiny_vit, images, tmp_path):
    out, files = tmp_path / "model", sorted(images.rglob("*.png"))[::20]
    model = tst_utils.calibrate(f"hf:{tiny_vit}", images, out, latent_dims=[], shift_aware=True, mirror=True)
    model.export_onnx(tmp_path / "model.onnx")
    assert_onnx_agrees(model, tmp_path / "model.onnx", files)
    assert model._served.held_out.knows_shift == (read_model_record(out)["calibrator"]["capacity"] != "plain")
    assert "takes the base model's accuracy from" in summary_of(out)
    run_tst("features", out, "--data", images, "--limit", 6, "--out", tmp_path / "features.npz")
    assert np.load(tmp_path / "features.npz")["features"].shape == (6, 32)

    record = yaml.safe_load((out / "calibrated.yaml").read_text())
    hooks = record["backbone"]["taps"]
    assert (len(hooks), record["backbone"]["mirror"]) == (4, True)
    moved, narrowed = ([*hooks[:3], hooks[3] | change] for change in ({"position": 99}, {"channels": 3}))
    for name, value in [("mirror", "no"), ("taps", [1, 2]), ("taps", moved), ("taps", narrowed), ("taps", [])]:
        (out / "calibrated.yaml").write_text(
            yaml.safe_dump(record | {"backbone": record["backbone"] | {name: value}}, sort_keys=False)
        )
        assert str(out) in refusal("predict", out, files[0])


def test_a_trial_says_what_shift_aware_would_give_and_serves_nothing(
    stored_run, photos, tmp_path, monkeypatch, backbone_passes
):
    monkeypatch.setattr("tst_utils.commands.calibrate.shift_aware.FEWEST_IN_A_TRIAL", 60)
    model = tst_utils.calibrate(stored_run, photos, tmp_path / "model", latent_dims=[], cache_dir=tmp_path / "cache")
    assert sum(backbone_passes) == 480 + 480 // 8
    assert "--shift-aware" in summary_of(tmp_path / "model")
    assert not model._served.network.backbone.hooks


@pytest.mark.parametrize(
    ("cost", "gain", "winners_gain", "expected"),
    [
        (0.001, 0.2, 0, "is recommended.*cost nothing"),
        (0.01, 0.2, 0, "trade-off.*0.0100 above"),
        (0.001, 0.2, 0.02, "trade-off.*0.0210 above that of matrix-scaling"),
        (0, 0, 0.02, "no gain.*0.0200 above that of matrix-scaling"),
    ],
)
def test_shift_aware_is_recommended_only_where_it_costs_nothing_against_the_winner(cost, gain, winners_gain, expected):
    found = {"clean_cost": cost, "clean_noise": 0.002, "distorted_gain": gain}
    contest = SimpleNamespace(winner="matrix-scaling", gain_over_plain=winners_gain)
    assert re.search(expected, advice(found, contest, is_served=False)[0])
    assert advice({"capacity": "plain"}, contest, is_served=False) == []


def test_the_ood_score_is_chosen_on_images_that_the_report_leaves_out(stored_run, photos, tmp_path, monkeypatch):
    """Each score is spoilt in turn, and the other is served."""
    outside, files = write_class_folders(tmp_path / "ood", 45, ["Sandal"]), sorted(photos.glob("test/*/*"))
    for spoilt, served in ((Neighbours, Mahalanobis), (Mahalanobis, Neighbours)):
        out = tmp_path / served.name
        with monkeypatch.context() as patch:
            patch.setattr(spoilt, "__call__", lambda _, features: np.ones(len(features), np.float32))
            tst_utils.calibrate(stored_run, photos, out, latent_dims=[], ood=str(outside))
        model = tst_utils.load(shutil.copytree(out, tmp_path / f"moved-{served.name}"))
        assert isinstance(model._served.network.decider.ood, served)
        area = mean_result(out, "base", "ood", f"auroc_{served.name}")
        assert f"chosen on 15 OOD images. On 30 other images its AUROC is {area:.4f}" in summary_of(out)
        reported = divide_ood({"ood": DataAccess().load_ood(str(outside), model._served.preprocessing.geometry)}, 0)[1]
        rejected = np.mean([model.predict(Image.fromarray(pixels)).ood for pixels in reported["ood"].read(0, 30)])
        assert f"rejects {rejected:.1%} of the OOD images" in (out / "report.html").read_text()
        assert (
            np.mean([model.predict(file).ood for file in files])
            < 0.25
            < np.mean([model.predict(file).ood for file in outside.rglob("*.png")])
        )


def test_copies_of_an_ood_image_stay_on_one_side_and_a_small_set_is_not_divided():
    twice = ImageSet.whole(np.tile(random_images(60), (2, 1, 1, 1)), np.zeros(120))
    choosing, reported = divide_ood({"twice": twice, "few": twice.subset(np.arange(29))}, 0)
    [chooses] = choosing.values()
    assert (len(chooses), len(reported["twice"]), len(reported["few"])) == (40, 80, 29)
    assert not set(chooses.fingerprints) & set(reported["twice"].fingerprints)
