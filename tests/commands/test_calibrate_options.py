"""The review of unusual images, --shift-aware, --mirror and --ood, from images to a served model."""

import re
import shutil

import numpy as np
import onnx
import pytest
import torch
import yaml
from helpers import (
    NO_ONNX,
    assert_onnx_agrees,
    encode,
    fingerprint,
    image_counts,
    in_pytorch,
    mean_result,
    random_images,
    record_of,
    refusal,
    run_tst,
    write_class_folders,
)
from PIL import Image, ImageOps
from torch import nn

import tst_utils
from tst_utils.commands.calibrate_report import shift_advice
from tst_utils.decisions.ood import TITLES, Mahalanobis, Neighbours
from tst_utils.evaluation.results import Evaluation
from tst_utils.storage.files import derive_seed

CLASSES = "Shirt", "Pullover", "Coat"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_class_folders(folder / "val", 150, CLASSES)
    write_class_folders(folder / "test", 10, CLASSES, skip=150)
    return folder


def summary_of(folder):
    return " ".join(record_of(folder)["origin"]["summary"])


def served_nll(model, files):
    return -np.mean([np.log(model.predict(file).probabilities[file.parent.name]) for file in files])


def test_a_network_whose_early_layers_cannot_be_read_gets_no_rule_that_would_only_cost_answers(
    stored_run, photos, tmp_path
):
    words = "--data", photos, "--error-rate", 0.6, "--out", tmp_path
    assert "early layers cannot be read" in run_tst("calibrate", "--model", stored_run, *words).stderr
    assert tst_utils.load(tmp_path).predict(next(photos.glob("test/*/*"))).unusual is None


@pytest.mark.slow
def test_noisy_images_go_to_review_by_default_in_every_form_and_at_any_later_rate(wrn_run, photos, tmp_path):
    files, out = sorted(photos.glob("test/*/*")), tmp_path / "model"
    noise = np.random.default_rng(0).normal(0, 32, (32, 32, 3))
    noisy = [encode((np.asarray(Image.open(file)) + noise).clip(0, 255).astype(np.uint8)) for file in files]
    model = tst_utils.calibrate(wrn_run, photos, out, error_rate=0.6)
    plain = tst_utils.calibrate(wrn_run, photos, tmp_path / "plain", error_rate=0.6, review_unusual=False)
    on_clean, on_noisy = model.predict_many(files), model.predict_many(noisy)
    assert (
        np.mean([answer.unusual for answer in on_clean]) < 0.25 < 0.6 < np.mean([answer.unusual for answer in on_noisy])
    )
    for ours, theirs in zip(on_noisy, plain.predict_many(noisy), strict=True):
        assert (ours.probabilities, theirs.unusual) == (pytest.approx(theirs.probabilities, abs=1e-4), None)
        assert not (ours.unusual and ours.decision == "answer")
    assert "answer" in {answer.decision for answer in plain.predict_many(noisy)}
    assert "taps" not in record_of(tmp_path / "plain")["backbone"]
    graph = onnx.load(tmp_path / "plain/model.onnx").graph  # onnxruntime warns of a constant that no node reads.
    assert {constant.name for constant in graph.initializer} <= {name for node in graph.node for name in node.input}
    assert_onnx_agrees(in_pytorch(out), out / "model.onnx", [*files, *noisy])
    checked = tst_utils.check(model, noisy)
    assert checked["unusual"] == pytest.approx(100 * np.mean([own.unusual and not own.ood for own in on_noisy]))
    assert (checked["signals"]["shift score"]["drift"], checked["advice"] != "carry on") == (True, True)

    run_tst("export", out, "--error-rate", 0.5, "--out", tmp_path / "later", "--onnx", tmp_path / "later.onnx")
    direct = tst_utils.calibrate(wrn_run, photos, tmp_path / "direct", error_rate=0.5)
    assert tst_utils.load(tmp_path / "later").thresholds == direct.thresholds != model.thresholds
    assert_onnx_agrees(direct, tmp_path / "later.onnx", [*files, *noisy])
    assert not any(answer.abstain for answer in tst_utils.load(out, error_rate="none").predict_many(noisy))


@pytest.mark.slow
def test_all_options_at_once_are_served_exported_and_checked_as_reported(photos, tmp_path):
    """Of a user's network with other classes, so the temperature sits on a new classifier."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten()
    network, out = nn.Sequential(*layers, nn.Linear(100, 7)), tmp_path / "model"
    settings = {"image_size": 32, "mean": 0.3, "std": 0.05, "shift_aware": True, "mirror": True}
    model = tst_utils.calibrate(
        network, photos, out, ood=str(write_class_folders(tmp_path / "ood", 45, ["Sandal"])), **settings
    )
    files = sorted(photos.glob("test/*/*"))
    assert served_nll(model, files) == pytest.approx(mean_result(out, "shift-temperature", "test", "nll"), rel=1e-4)
    accuracies = {mean_result(out, row, "test", "accuracy") for row in ("linear-probe", model.method)}
    assert len(accuracies) == 1
    assert Evaluation.load(out / "evaluation.json").row(model.method).settings["capacity"] != "plain"

    image = Image.open(files[0])
    assert model.predict(ImageOps.mirror(image)).probabilities == pytest.approx(
        model.predict(image).probabilities, abs=1e-5
    )
    confidence = np.mean([model.predict(file).confidence for file in files])
    surprise = np.mean(model.held_out.correct - model.held_out.outputs.confidence)
    assert tst_utils.check(model, files)["estimated_accuracy"] == pytest.approx(100 * (confidence + surprise), abs=0.01)


@pytest.mark.slow
def test_a_stored_transformer_keeps_its_taps_and_its_mirror(tiny_vit, images, tmp_path):
    out, files = tmp_path / "model", sorted(images.rglob("*.png"))[::20]
    model = tst_utils.calibrate(f"hf:{tiny_vit}", images, out, shift_aware=True, mirror=True)
    model.export_onnx(tmp_path / "model.onnx")
    assert_onnx_agrees(model, tmp_path / "model.onnx", files)
    assert record_of(out)["held_out"]["knows_shift"] == (record_of(out)["calibrator"]["capacity"] != "plain")
    assert "takes the base model's accuracy from" in summary_of(out)
    run_tst("features", out, "--data", images, "--limit", 6, "--out", tmp_path / "features.npz")
    assert np.load(tmp_path / "features.npz")["features"].shape == (6, 32)

    record = record_of(out)
    del record["onnx"]  # So that it is served from its weights.
    hooks = record["backbone"]["taps"]
    assert (len(hooks), record["backbone"]["mirror"]) == (4, True)
    moved, narrowed = ([*hooks[:3], hooks[3] | change] for change in ({"position": 99}, {"channels": 3}))
    for name, value in [("mirror", "no"), ("taps", [1, 2]), ("taps", moved), ("taps", narrowed), ("taps", [])]:
        (out / "calibrated.yaml").write_text(
            yaml.safe_dump(record | {"backbone": record["backbone"] | {name: value}}, sort_keys=False)
        )
        assert str(out) in refusal("predict", out, files[0])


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
    assert re.search(expected, shift_advice(found, "matrix-scaling", winners_gain, False)[0])
    assert shift_advice({"capacity": "plain"}, "matrix-scaling", winners_gain, False) == []


def test_the_ood_score_is_chosen_on_images_that_the_report_leaves_out(stored_run, photos, tmp_path, monkeypatch):
    """Each score is spoilt in turn, and the other is served."""
    outside, files = write_class_folders(tmp_path / "ood", 45, ["Sandal"]), sorted(photos.glob("test/*/*"))
    in_order = sorted(outside.rglob("*.png"), key=fingerprint)
    reported = np.random.default_rng(derive_seed("split", 0, "ood")).permutation(in_order)[15:]
    for spoilt, served in ((Neighbours, Mahalanobis), (Mahalanobis, Neighbours)):
        out = tmp_path / served.name
        with monkeypatch.context() as patch:
            patch.setattr(spoilt, "__call__", lambda _, features: np.ones(len(features), np.float32))
            tst_utils.calibrate(stored_run, photos, out, ood=str(outside))
        model = tst_utils.load(shutil.copytree(out, tmp_path / f"moved-{served.name}"))
        assert f"OOD score is by {TITLES[served.name]}" in summary_of(out)
        area = mean_result(out, "base", "ood", f"auroc_{served.name}")
        assert f"chosen on 15 OOD images. On 30 other images its AUROC is {area:.4f}" in summary_of(out)
        rejected = np.mean([model.predict(file).ood for file in reported])
        assert f"rejects {rejected:.1%} of the OOD images" in (out / "report.html").read_text()
        assert (
            np.mean([model.predict(file).ood for file in files])
            < 0.25
            < np.mean([model.predict(file).ood for file in outside.rglob("*.png")])
        )


def test_copies_of_an_ood_image_stay_on_one_side_and_a_small_set_is_not_divided(stored_run, images, tmp_path):
    """15 of the 45 different images choose, and one of the 45 is there 31 times."""
    noise = random_images(45)
    for name, pixels in {"copies": [*noise, *[noise[0]] * 30], "few": noise[:29]}.items():
        (tmp_path / name).mkdir()
        for number, image in enumerate(pixels):
            (tmp_path / name / f"{number}.png").write_bytes(encode(image))
    flags = "--ood", tmp_path / "copies", tmp_path / "few", *NO_ONNX
    run_tst("calibrate", "--model", stored_run, "--data", images, "--out", tmp_path / "model", *flags)
    reported = {count for name, count in image_counts(tmp_path / "model").items() if name not in ("val", "test")}
    assert reported in ({30, 29}, {60, 29})
