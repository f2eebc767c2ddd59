"""Changed input is redone or named, never reported as done."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import (
    NO_ONNX,
    QUICK_EVALUATION,
    QUICK_HEAD,
    as_released,
    call_tst,
    contents,
    refusal,
    results,
    run_tst,
    same_tensors,
    saved_timm,
    training,
    write_class_folders,
)
from PIL import Image
from safetensors.torch import load_file, save_file

import tst_utils
from tst_utils.data.splits import DatasetLoader
from tst_utils.storage import cache


def invert(path):
    """Another picture under the same name, size and time."""
    before = path.stat()
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path, "PNG")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "edited": lambda images: invert(min(images.glob("Coat/*"))),
    "added": lambda images: shutil.copy(min(images.glob("Coat/*")), images / "Coat/new.png"),
    "relabelled": lambda images: min(images.glob("Coat/*")).rename(images / "Sandal/moved.png"),
    "class renamed": lambda images: (images / "Coat").rename(images / "Cape"),
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_whose_images_have_changed_is_not_reported_as_done(images, tmp_path, change, released):
    run = tmp_path / "run"
    run_tst(*training(images, run))
    if released:
        as_released(run)
    assert "already trained" in run_tst(*training(images, run)).stderr
    before = contents(run)
    CHANGES[change](images)
    for epochs in (1, 2):
        assert "have changed since" in refusal(*training(images, run, epochs))
    assert contents(run) == before


def test_a_repeat_reads_no_image_and_the_same_pixels_in_new_files_are_no_change(images, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    run_tst(*training(images, tmp_path / "run"))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "file_digest", None)
        patch.setattr(DatasetLoader, "load", None)
        assert "already trained" in run_tst(*training(images, tmp_path / "run")).stderr
    file = min(images.glob("Coat/*"))
    Image.open(file).copy().save(file, compress_level=0)
    assert "already trained" in run_tst(*training(images, tmp_path / "run")).stderr


def test_a_remembered_digest_does_not_outlive_an_edit_that_keeps_size_and_time(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"one")
    first = cache.files_digest([file], tmp_path)
    assert not (tmp_path / "digests").exists()  # Too fresh to tell a second edit by its time.
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    assert cache.files_digest([file], tmp_path) == first
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(b"two")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.files_digest([file], tmp_path) != first


@pytest.mark.parametrize("cell", [str, lambda path: {"bytes": None, "path": str(path)}], ids=["text", "struct"])
def test_the_cache_sees_a_change_to_an_image_that_a_parquet_file_only_names(images, tmp_path, cell):
    files, table = sorted(images.glob("*/*")), tmp_path / "list.parquet"
    pq.write_table(pa.table({"image": list(map(cell, files)), "label": [file.parent.name for file in files]}), table)
    run_tst(*training(table, tmp_path / "run"))
    invert(files[0])
    assert "have changed since" in refusal(*training(table, tmp_path / "run"))


def test_altered_images_stop_a_head_and_stand_in_the_report(images, tmp_path):
    run = tmp_path / "run"
    run_tst(*training(images, run))
    run_tst("train-head", "--base", run, *QUICK_HEAD)
    for file in images.glob("Coat/*"):
        invert(file)
    assert "have changed since" in refusal("train-head", "--base", run, *QUICK_HEAD)
    run_tst("evaluate", run, *QUICK_EVALUATION)
    assert "other pixels than when the run was trained" in (run / "report.html").read_text()


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_new_weights_in_the_folder_that_a_run_started_from_are_named(images, tiny_vit, tmp_path, library):
    source = tmp_path / "source"
    if library == "hf":
        model = f"hf:{shutil.copytree(tiny_vit, source)}"
    else:
        _, model = saved_timm(source, 3)
    base = {"dataset": str(images), "model": model, "epochs": 1, "limit": 12}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump({"bases": {"b": base}, "evaluation": {"resamples": 100}}))
    study = "study", tmp_path / "s.yaml", "--out", tmp_path / "study"
    train = "train-base", *(word for key in base for word in (f"--{key}", base[key])), "--out", tmp_path / "run"
    run_tst(*study)
    run_tst(*train)
    (source / "README.md").write_text("No part of the model.")
    assert "already trained" in run_tst(*train).stderr

    weights = load_file(source / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, source / "model.safetensors")
    for words in (train, study):
        assert f"files of {model} have changed" in refusal(*words)
    shutil.rmtree(source)
    assert "already trained" in run_tst(*train).stderr


def test_a_run_that_lost_its_weights_gets_them_from_its_checkpoint_or_says_so(images, tmp_path):
    run = tmp_path / "run"
    run_tst(*training(images, run))
    (run / "model.safetensors").rename(tmp_path / "lost")
    assert ": epoch" not in run_tst(*training(images, run)).stderr
    same_tensors(run / "model.safetensors", tmp_path / "lost")
    for name in ("model", "checkpoint"):
        (run / f"{name}.safetensors").unlink()
    assert "missing or damaged" in refusal(*training(images, run))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.slow
def test_a_study_notices_new_ood_images_and_new_training_images(images, tmp_path, backbone_passes, released):
    ood, out = write_class_folders(tmp_path / "ood", 5, ["Shirt"]), tmp_path / "out"
    settings = {"bases": {"b": {"dataset": str(images), "model": "cnn", "epochs": 1}}}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(settings | {"evaluation": {"ood": str(ood), "resamples": 100}}))

    def study():
        backbone_passes.clear()
        printed = call_tst("study", tmp_path / "s.yaml", "--out", out, "--cache-dir", tmp_path / "cache")
        return printed.returncode, printed.stderr, (out / "reports/s/results.csv").read_text()

    _, _, first = study()
    assert study()[1:] == ("", first)
    invert(min(ood.rglob("*.png")))
    _, log, second = study()
    assert (": epoch" in log, sum(backbone_passes), second == first) == (False, 5, False)

    invert(min(images.glob("Coat/*")))
    [base], [evaluation] = out.glob("bases/*"), out.glob("evaluations/*")
    if released:
        as_released(base)
        evaluation.write_text(json.dumps(json.loads(evaluation.read_text()) | {"inputs": {}}))
    status, log, _ = study()
    assert (status, f"remove {base}" in log) == (2, True)
    shutil.rmtree(base)
    status, log, third = study()
    assert (status, ": epoch" in log, third == second) == (0, True, False)


@pytest.mark.slow
def test_a_calibration_is_redone_for_new_ood_images_and_for_lost_files(stored_run, images, tmp_path):
    ood, out = write_class_folders(tmp_path / "ood", 10, ["Shirt"]), tmp_path / "model"
    words = "calibrate", "--model", stored_run, "--data", images, "--ood", ood, "--out", out, *NO_ONNX
    run_tst(*words)
    first, weights = results(out), (out / "calibrator.safetensors").read_bytes()
    assert "already calibrated" in run_tst(*words).stderr
    for file in ood.rglob("*.png"):
        invert(file)
    run_tst(*words)
    assert {key[3] for key, value in results(out).items() if value != first[key]} == {"ood", "ood/ood"}
    for name in ("model.safetensors", "calibrator.safetensors"):
        (out / name).unlink()
        assert "is calibrated again" in run_tst(*words).stderr
    assert (out / "calibrator.safetensors").read_bytes() == weights
    assert tst_utils.load(out).classes == ("Trouser", "Coat", "Sandal")
    (out / "calibrated.yaml").write_text((out / "calibrated.yaml").read_text().replace("left_out: ", "left_out: x"))
    assert "`left_out` must be a whole number" in refusal(*words)
