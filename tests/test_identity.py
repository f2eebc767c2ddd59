"""Changed input is redone or named, and no image is on both sides of a fit."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import (
    QUICK_EVALUATION,
    QUICK_HEAD,
    ROOT,
    call_tst,
    contents,
    refusal,
    results,
    run_tst,
    same_tensors,
    saved_timm,
    write_class_folders,
)
from PIL import Image
from safetensors.torch import load_file, save_file

import tst_utils
from tst_utils import cache
from tst_utils.calibration.inputs import Subject
from tst_utils.calibration.job import Job
from tst_utils.config.products import CalibrateConfig
from tst_utils.config.stages import EvalConfig
from tst_utils.data.copies import find_copies
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import DataAccess
from tst_utils.run import Run
from tst_utils.serving.folder import read_model_record
from tst_utils.workspace import Workspace

NO_HEADS = ("--latent-dims",)


def invert(path):
    """Another picture under the same name, size and time."""
    before = path.stat()
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path, "PNG")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def double(folder):
    for path in list(folder.rglob("*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    return folder


def training(images, run, epochs=1):
    return "train-base", "--model", "cnn", "--dataset", images, "--epochs", epochs, "--out", run


def as_released(run):
    """Without what the release did not record."""
    record = yaml.safe_load((run / "config.yaml").read_text())
    del record["files"], record["model_files"], record["settings"]["checkpoint_minutes"]
    (run / "config.yaml").write_text(yaml.safe_dump(record))
    (run / "trained-on.npy").unlink()


def job_for(run, data, **settings):
    return Job(CalibrateConfig(model=str(run), data=str(data), out="", **settings), Subject.named(str(run)))


@pytest.fixture
def images(tmp_path):
    return write_class_folders(tmp_path / "images", 40)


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
        patch.setattr(DataAccess, "load", None)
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
    file = min(images.glob("Coat/*"))
    pq.write_table(pa.table({"image": [cell(file)], "label": ["Coat"]}), tmp_path / "list.parquet")
    for _ in range(2):
        invert(file)
        loaded, _ = (
            DataAccess()
            .sources(str(tmp_path / "list.parquet"))["train"]
            .load(np.arange(1), Geometry((32, 32)), tmp_path)
        )
        assert np.array_equal(loaded.read(0, 1)[0], Image.open(file))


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


def test_a_calibration_is_redone_for_new_ood_images_and_for_lost_files(stored_run, images, tmp_path):
    ood, out = write_class_folders(tmp_path / "ood", 10, ["Shirt"]), tmp_path / "model"
    words = "calibrate", "--model", stored_run, "--data", images, "--ood", ood, "--out", out, *NO_HEADS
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


@pytest.mark.parametrize("released", [False, True])
def test_images_that_a_run_trained_on_never_calibrate_it(tmp_path, released):
    images, run = write_class_folders(tmp_path / "images", 60), tmp_path / "run"
    run_tst(*training(images, run))
    trained = {
        image.tobytes() for image in Workspace(Run.open(run), EvalConfig(run=run)).splits.sets["train"].read(0, 999)
    }
    copy = shutil.copytree(images, tmp_path / "copy")
    Image.new("RGB", (32, 32), "red").save(copy / "Coat/0.png")
    if released:
        as_released(run)
    else:
        shutil.rmtree(images)
    job = job_for(run, copy)
    used = {image.tobytes() for own in job.sets.values() for image in own.read(0, 999)}
    assert (len(used), used & trained) == (181 - len(trained), set())
    assert f"{len(trained)} of the images are left out" in "".join(job.notes.lines)
    assert "leaves 0 images" in refusal(
        "calibrate", "--model", run, "--data", only(copy, trained), "--out", tmp_path / "m"
    )
    if released:
        shutil.rmtree(images)
        assert "nothing checks that it never saw" in "".join(job_for(run, copy).notes.lines)


def only(folder, pictures):
    for file in list(folder.rglob("*.png")):
        if Image.open(file).tobytes() not in pictures:
            file.unlink()
    return folder


def test_built_in_training_images_are_known_in_a_folder_at_another_input_size(tmp_path):
    run = tmp_path / "run"
    flags = "--model", "wrn-10-1", "--image-size", 16, "--dataset", "demo", "--limit", 900, "--epochs", 1
    run_tst("train-base", *flags, "--out", run)
    trained = {
        image.tobytes() for image in Workspace(Run.open(run), EvalConfig(run=run)).splits.sets["train"].read(0, 999)
    }
    images = write_class_folders(tmp_path / "images", 40, part="train")
    expected = sum(Image.open(file).tobytes() in trained for file in images.rglob("*.png"))
    assert job_for(run, images).left_out == expected > 0


def test_a_folder_that_holds_each_image_twice_flags_no_more_as_ood(stored_run, tmp_path):
    images = double(write_class_folders(tmp_path / "images", 100))
    model = tst_utils.calibrate(stored_run, images, tmp_path / "model", latent_dims=[])
    sizes = json.loads((tmp_path / "model/evaluation.json").read_text())["images"]
    assert sizes["val"] + sizes["test"] == 300
    assert sizes["test"] == pytest.approx(60, abs=15)
    assert "300 copies are left out" in (tmp_path / "model/report.html").read_text()
    fresh = write_class_folders(tmp_path / "fresh", 100, skip=100)
    assert np.mean([model.predict(file).ood for file in fresh.rglob("*.png")]) < 0.1


def test_a_copy_in_the_users_test_split_gives_way_and_other_labels_are_counted(tmp_path):
    for split, skip in (("train", 0), ("val", 4), ("test", 8)):
        double(write_class_folders(tmp_path / split, 5, ["Coat", "Shirt"], skip=skip))
    Image.open(min(tmp_path.glob("train/Coat/*"))).save(tmp_path / "test/Shirt/mislabelled.png")
    access = DataAccess()
    splits = access.load("", access.divide("", access.sources(str(tmp_path))), Geometry((32, 32)))
    copies = find_copies(splits, ["train", "val", "test"])
    assert [len(own) for own in splits.without(copies.spare).sets.values()] == [20, 8, 8]
    assert copies.relabelled == 1


def test_a_runs_temperature_is_not_fitted_on_copies_of_its_training_images(images, tmp_path):
    run_tst(*training(double(images), tmp_path / "run"))
    workspace = Workspace(Run.open(tmp_path / "run"), EvalConfig(run=tmp_path / "run"))
    train, val = ([image.tobytes() for image in workspace.splits.sets[name].read(0, 999)] for name in ("train", "val"))
    assert len(set(val) - set(train)) == len(val) > 0
    assert "validation images are copies" in "".join(workspace.notes.lines)
    as_released(tmp_path / "run")  # It must keep its answers, so it is only warned of.
    workspace = Workspace(Run.open(tmp_path / "run"), EvalConfig(run=tmp_path / "run"))
    assert len(workspace.splits.sets["val"]) == workspace.run.split["val"]["images"]
    assert "Identical images in two splits" in "".join(workspace.notes.lines)


def test_a_run_inherits_the_training_images_of_the_weights_that_it_starts_from(images, tmp_path):
    run_tst(*training(images, tmp_path / "first"))
    run_tst(
        *training(images, tmp_path / "second"),
        "--split-seed",
        1,
        "--init-weights",
        tmp_path / "first/model.safetensors",
    )
    first, second = (
        Workspace(Run.open(tmp_path / name), EvalConfig(run=tmp_path)).splits for name in ("first", "second")
    )
    assert 0 < len(second.parts["val"].rows) < len(first.parts["val"].rows)
    assert not set(second.parts["val"].rows) & set(first.parts["train"].rows)


@pytest.mark.parametrize(("added", "other"), [("Hat", "val"), ("Dress", "val"), ("Ant", "train")])
def test_a_class_in_the_test_split_alone_decides_nothing(stored_run, tmp_path, added, other):
    for name in ("one", "two"):
        write_class_folders(tmp_path / name / other, 30, ["Shirt", "Coat"])
        write_class_folders(tmp_path / name / "test", 25, ["Shirt", "Coat"], skip=30)
    (write_class_folders(tmp_path / "spare", 5, ["Dress"]) / "Dress").rename(tmp_path / "two/test" / added)
    for name in ("one", "two"):
        run_tst(
            "calibrate",
            "--model",
            stored_run,
            "--data",
            tmp_path / name,
            "--out",
            tmp_path / f"{name}.model",
            *NO_HEADS,
        )
    one, two = (read_model_record(tmp_path / f"{name}.model") for name in ("one", "two"))
    assert [one[key] for key in ("method", "thresholds", "classes")] == [
        two[key] for key in ("method", "thresholds", "classes")
    ]
    same_tensors(tmp_path / "one.model/calibrator.safetensors", tmp_path / "two.model/calibrator.safetensors")
    assert f"Test images of {added} are left out" in (tmp_path / "two.model/report.html").read_text()


def test_a_served_class_that_only_the_test_split_has_is_tested(stored_run, tmp_path):
    write_class_folders(tmp_path / "val", 15, ["Shirt", "Coat"])
    write_class_folders(tmp_path / "test", 5, ["Dress", "Coat"], skip=15)
    job = job_for(stored_run, tmp_path, keep_all_classes=True)
    assert sorted(job.classes[label] for label in job.sets["test"].labels) == ["Coat"] * 5 + ["Dress"] * 5


def test_a_class_in_the_test_split_alone_changes_no_run_and_not_its_calibration_images(tmp_path):
    write_class_folders(tmp_path / "data/train", 60, ["Shirt", "Coat"])
    write_class_folders(tmp_path / "data/test", 5, ["Shirt", "Coat"], skip=60)
    run_tst(*training(tmp_path / "data", tmp_path / "one"))
    before = job_for(tmp_path / "one", tmp_path / "data").sets["val"].digest
    write_class_folders(tmp_path / "data/test", 5, ["Dress"])
    assert "Test images of Dress are left out" in run_tst(*training(tmp_path / "data", tmp_path / "two")).stderr
    same_tensors(tmp_path / "one/model.safetensors", tmp_path / "two/model.safetensors")
    assert job_for(tmp_path / "one", tmp_path / "data").sets["val"].digest == before
    run_tst("train-head", "--base", tmp_path / "one", *QUICK_HEAD)


def test_very_unequal_classes_stand_in_the_report(stored_run, tmp_path):
    write_class_folders(write_class_folders(tmp_path / "images", 100, ["Coat"]), 5, ["Shirt"])
    run_tst("calibrate", "--model", stored_run, "--data", tmp_path / "images", "--out", tmp_path / "model", *NO_HEADS)
    assert (
        "very unequal: the val split has 80 images of Coat and 4 of Shirt"
        in (tmp_path / "model/report.html").read_text()
    )


@pytest.mark.parametrize("owner", ["run", "study", "model-linear", "model-onnx"])
def test_no_job_writes_over_another_kinds_folder(tmp_path, owner):
    out = shutil.copytree(ROOT / "tests/stored/v1" / owner, tmp_path / "out")
    before = contents(out)
    np.savez(tmp_path / "p.npz", logits=np.eye(2), labels=[0, 1])
    commands = {
        "score": ("score", tmp_path / "p.npz"),
        "study": ("study", ROOT / "tests/stored/v1/study.yaml"),
        "run": ("train-base", "--dataset", "demo", "--model", "cnn", "--epochs", 1),
    }
    for kind in commands.keys() - {owner}:
        assert "would write over it" in refusal(*commands[kind], "--out", out)
    for file in [*out.glob("model.*"), *out.rglob("*.yaml")]:
        assert "would write over it" in refusal("export", ROOT / "tests/stored/v1/model-onnx", "--onnx", file)
    assert contents(out) == before


def test_two_files_of_one_name_get_a_score_report_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
        np.savez(f"{name}/p.npz", logits=np.eye(2), labels=[0, 1])
    reports = [run_tst("score", f"{name}/p.npz").stdout.split()[-1] for name in "aba"]
    assert reports == ["runs/score-p/report.html", "runs/score-p-2/report.html", "runs/score-p/report.html"]


@pytest.mark.parametrize(
    ("model", "old", "new", "message"),
    [
        ("head", "abstain_below: 2.0", "abstain_below: .nan", "`abstain_below` must be a number"),
        ("onnx", "abstain_below: 2.0", "abstain_below: high", "`abstain_below` must be a number"),
        ("head", "error_rate: 0.05", "error_rate: true", "`error_rate` must be a number"),
        ("head", "error_rate: 0.05", "error_rate: 0.05\n  error_rate: 0.1", "given twice"),
        ("head", "- Dress", "- Coat", "'Coat' more than once"),
        ("head", "- Dress", "- 7", "must hold text"),
        ("head", "- Dress\n", "", "8 names, and the model 9 outputs"),
        ("onnx", "- Sandal\n", "", "2 names, and the model 3 outputs"),
        ("onnx", "classes:\n- Coat\n- Sandal\n- Trouser", "classes: abc", "must be a list"),
        ("head", "method: vtst-z2+ensemble", "method: [1]", "`method` must be text"),
        ("head", "mean:\n    - 0.5", "mean:\n    - .nan", "`mean` must be three numbers"),
        ("onnx", "std:\n    - 0.5", "std:\n    - 0", "three positive ones"),
        ("head", "interpolation: bilinear", "interpolation: smooth", "`interpolation` must name"),
        ("head", "size:\n    - 8\n    - 8\n    resize", "size: eight\n    resize", "positive numbers of pixels"),
        ("head", "mean:\n    - 0.5", "mean:\n    - true", "`mean` must be three numbers"),
        ("onnx", "std:\n    - 0.5", "std:\n    - 1.0e-60", "three positive ones"),
        ("onnx", "resize: null", "resize: true", "positive numbers of pixels"),
        ("head", "kind: head", "kind: tail", "Unknown kind of calibrator"),
        ("head", "latent_dim: 2", "latent_dim: 200000", "larger than its stored weights"),
    ],
)
def test_a_wrong_value_in_a_calibrated_models_record_is_named(tmp_path, model, old, new, message):
    record = shutil.copytree(ROOT / f"tests/stored/v1/model-{model}", tmp_path / "model") / "calibrated.yaml"
    assert old in record.read_text()
    record.write_text(record.read_text().replace(old, new))
    error = refusal("predict", tmp_path / "model", ROOT / "tests/stored/v1/image.png")
    assert message in error
    assert "calibrated.yaml" in error


@pytest.mark.parametrize(
    ("old", "new"), [("- Dress", "- Coat"), ("- 0.21", "- .nan"), ("outputs: 9", "outputs: 900000000")]
)
def test_a_wrong_value_in_a_runs_record_is_named(tmp_path, old, new):
    record = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run") / "config.yaml"
    record.write_text(record.read_text().replace(old, new))
    assert "`" in refusal("evaluate", tmp_path / "run", *QUICK_EVALUATION)
