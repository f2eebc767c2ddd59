"""More labelled images: --train-data, and a folder that has grown."""

import shutil

import pandas as pd
import pytest
from helpers import (
    NO_ONNX,
    ROOT,
    image_counts,
    mean_result,
    record_of,
    refusal,
    run_tst,
    same_tensors,
    set_aside,
    write_class_folders,
)
from PIL import Image

import tst_utils

CLASSES = "Shirt", "Pullover", "Coat"


def new_classes(folder, per_class, classes=CLASSES, skip=0):
    """Under names that the model lacks."""
    for own in list(write_class_folders(folder, per_class, classes, skip=skip).iterdir()):
        own.rename(folder / f"kind {CLASSES.index(own.name)}")
    return folder


@pytest.fixture
def calibrating(stored_run, tmp_path):
    flags = "--cache-dir", tmp_path / "cache", "--error-rate", 0.6, *NO_ONNX
    return lambda data, out: ("calibrate", "--model", stored_run, "--data", data, "--out", tmp_path / out, *flags)


def test_they_improve_the_probe_cost_one_pass_and_prove_nothing(calibrating, tmp_path, backbone_passes):
    data, more = new_classes(tmp_path / "data", 15), new_classes(tmp_path / "more", 150, skip=15)
    run_tst(*calibrating(data, "without"))
    backbone_passes.clear()
    printed = run_tst(*calibrating(data, "with"), "--train-data", more).stdout
    assert (sum(backbone_passes), "450 images of --train-data trained the served" in printed) == (450, True)
    without, with_them = (mean_result(tmp_path / name, "linear-probe", "test", "nll") for name in ("without", "with"))
    assert with_them < 0.95 * without
    files = sorted(data.rglob("*.png"))
    assert set_aside(tmp_path / "with", files) == set_aside(tmp_path / "without", files)

    assert "already calibrated" in run_tst(*calibrating(data, "with"), "--train-data", more).stderr
    next(more.rglob("*.png")).unlink()
    assert "other images" in refusal(*calibrating(data, "with"), "--train-data", more)


@pytest.mark.slow
def test_a_grown_folder_costs_a_pass_over_its_new_images_and_gives_the_model_of_an_empty_cache(
    calibrating, tmp_path, backbone_passes
):
    data, fp32 = new_classes(tmp_path / "data", 20), ("--precision", "fp32")
    run_tst(*calibrating(data, "first"), *fp32)
    shutil.copytree(new_classes(tmp_path / "more", 10, skip=20), data, dirs_exist_ok=True)
    backbone_passes.clear()
    run_tst(*calibrating(data, "grown"), *fp32)
    assert (backbone_passes[0], sum(backbone_passes) < 50) == (30, True)  # A few images check the ONNX model.
    shutil.rmtree(tmp_path / "cache")
    run_tst(*calibrating(data, "fresh"), *fp32)
    grown, fresh = (mean_result(tmp_path / name, "linear-probe", "test", "nll") for name in ("grown", "fresh"))
    assert grown == pytest.approx(fresh, abs=1e-4)


@pytest.mark.usefixtures("brief_heads")
@pytest.mark.parametrize("flags", [(), ("--latent-dims", 2, "--members", 1)], ids=["probe", "heads"])
def test_copies_of_held_out_images_are_left_out(calibrating, tmp_path, flags):
    data, more = new_classes(tmp_path / "data", 15), new_classes(tmp_path / "more", 10, CLASSES[:2], skip=15)
    run_tst(*calibrating(data, "clean"), "--train-data", more, *flags)
    held_out = [
        file for file in set_aside(tmp_path / "clean", sorted(data.rglob("*.png"))) if "2" not in file.parent.name
    ]
    shutil.copy(held_out[0], more / held_out[0].parent.name / "same.png")
    Image.open(held_out[1]).resize((64, 64)).save(more / held_out[1].parent.name / "larger.jpg", quality=90)
    log = run_tst(*calibrating(data, "copies"), "--train-data", more, *flags).stderr
    assert ("Leaving out 2 of the 22" in log, image_counts(tmp_path / "copies")["train-data"]) == (True, 20)
    same_tensors(tmp_path / "clean/calibrator.safetensors", tmp_path / "copies/calibrator.safetensors")
    assert record_of(tmp_path / "clean")["thresholds"] == record_of(tmp_path / "copies")["thresholds"]


def test_other_images_of_held_out_patients_are_left_out_and_their_ids_are_needed(calibrating, tmp_path):
    def table(folder):
        files = sorted(folder.rglob("*.png"))
        cells = {"path": files, "label": [file.parent.name for file in files], "patient_id": range(len(files))}
        pd.DataFrame(cells).to_csv(folder.with_suffix(".csv"), index=False)
        return folder.with_suffix(".csv")

    data, more = table(new_classes(tmp_path / "data", 10)), new_classes(tmp_path / "more", 15, skip=10)
    assert "no such column" in refusal(*calibrating(data, "model"), "--train-data", more)
    run_tst(*calibrating(data, "model"), "--train-data", table(more))
    assert image_counts(tmp_path / "model") == {"val": 15, "test": 15, "train-data": 45 - 15}


def test_with_the_models_own_classes_the_probe_is_one_more_candidate(calibrating, tmp_path):
    data, more = (
        write_class_folders(tmp_path / "data", 20),
        write_class_folders(tmp_path / "more", 9, ["Coat"], skip=20),
    )
    run_tst(*calibrating(data, "model"), "--train-data", more)
    assert {"base", "temperature", "linear-probe"} <= set(
        pd.read_csv(tmp_path / "model/tables/choice.csv")["Candidate"]
    )


def test_unusable_images_are_refused_before_any_pass(calibrating, tmp_path, backbone_passes):
    data = write_class_folders(tmp_path / "data", 10)
    words = *calibrating(data, "model"), "--train-data"
    assert "will not serve: Dress" in refusal(
        *words, write_class_folders(tmp_path / "more", 3, ["Coat", "Dress"], skip=10)
    )
    assert "absent" in refusal(*words, tmp_path / "absent")
    assert "--train-data is for a model with images" in refusal(
        "calibrate", "--predictions", "a.npz", "--train-data", data, "--out", tmp_path / "model"
    )
    assert backbone_passes == []


def test_a_corrected_table_of_answers_trains_the_probe_and_then_tests_nothing(stored_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, queue = new_classes(tmp_path / "data", 10), new_classes(tmp_path / "queue", 20, skip=10)
    run_tst("predict", ROOT / "tests/stored/v5/model-both", "queue", "--csv", "reviewed.csv")
    table = pd.read_csv("reviewed.csv")
    table.assign(label=table["path"].str.split("/").str[-2]).to_csv("reviewed.csv", index=False)
    words = (
        "calibrate",
        "--model",
        stored_run,
        "--data",
        data,
        "--train-data",
        "reviewed.csv",
        "--out",
        "model",
        *NO_ONNX,
    )
    assert "pass --train-label-column label" in refusal(*words)
    run_tst(*words, "--train-label-column", "label")
    assert image_counts(tmp_path / "model")["train-data"] == 60
    assert "accuracy" not in tst_utils.check(tmp_path / "model", queue)


def test_the_shift_aware_temperature_keeps_a_probe_that_won(calibrating, tmp_path):
    """The model knows these classes, but has never seen such images of them."""
    for name, count, skip in (("data", 20, 0), ("more", 30, 20)):
        write_class_folders(tmp_path / name, count, ["Trouser", "Sandal"], skip=skip)
        for own in list((tmp_path / name).iterdir()):
            own.rename(own.with_name({"Trouser": "Shirt", "Sandal": "Pullover"}[own.name]))
    run_tst(*calibrating(tmp_path / "data", "model"), "--train-data", tmp_path / "more", "--shift-aware")
    base, probe, served = (
        mean_result(tmp_path / "model", row, "test", "accuracy")
        for row in ("base", "linear-probe", "shift-temperature")
    )
    assert base < probe == served
