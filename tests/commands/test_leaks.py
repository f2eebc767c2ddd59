"""No image is on both sides of a fit, and the test split decides nothing."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import (
    NO_ONNX,
    NO_PROMISE,
    QUICK_HEAD,
    ROOT,
    as_released,
    calibration_images,
    call_tst,
    encode,
    fingerprint,
    image_counts,
    load_run,
    random_images,
    record_of,
    refusal,
    run_tst,
    same_tensors,
    training,
    write_class_folders,
)
from PIL import Image

import tst_utils


def double(folder):
    for path in list(folder.rglob("*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    return folder


def only(folder, fingerprints):
    for file in list(folder.rglob("*.png")):
        if fingerprint(file) not in fingerprints:
            file.unlink()
    return folder


def calibrated_sizes(run, data, out, *flags, status=None):
    log = run_tst("calibrate", "--model", run, "--data", data, "--out", out, *NO_ONNX, *flags, status=status).stderr
    return image_counts(out), log


@pytest.mark.parametrize("released", [False, True])
def test_images_that_a_run_trained_on_never_calibrate_it(tmp_path, released):
    images, run = write_class_folders(tmp_path / "images", 60), tmp_path / "run"
    run_tst(*training(images, run))
    trained = set(map(fingerprint, load_run(run).splits.sets["train"].read(0, 999)))
    copy = shutil.copytree(images, tmp_path / "copy")
    Image.new("RGB", (32, 32), "red").save(copy / "Coat/0.png")
    if released:
        as_released(run)
        (run / "seen.npz").unlink()
    else:
        shutil.rmtree(images)
    sizes, _ = calibrated_sizes(run, copy, tmp_path / "model")
    assert (sum(sizes.values()), calibration_images(tmp_path / "model") & trained) == (181 - len(trained), set())
    assert record_of(tmp_path / "model")["origin"]["left_out"] == len(trained)
    assert "leaves 0 images" in refusal(
        "calibrate", "--model", run, "--data", only(copy, trained), "--out", tmp_path / "m"
    )
    if released:
        shutil.rmtree(images)
        assert "nothing checks these images for them" in calibrated_sizes(run, copy, tmp_path / "unchecked")[1]


def test_built_in_training_images_are_known_in_a_folder_at_another_input_size(tmp_path):
    run = tmp_path / "run"
    flags = "--model", "wrn-10-1", "--image-size", 16, "--dataset", "demo", "--limit", 900, "--epochs", 1
    run_tst("train-base", *flags, "--out", run)
    trained = {image.tobytes() for image in load_run(run).splits.sets["train"].read(0, 999)}
    images = write_class_folders(tmp_path / "images", 40, part="train")
    expected = sum(Image.open(file).tobytes() in trained for file in images.rglob("*.png"))
    calibrated_sizes(run, images, tmp_path / "model")
    assert record_of(tmp_path / "model")["origin"]["left_out"] == expected > 0


def test_a_folder_that_holds_each_image_twice_flags_no_more_as_ood(stored_run, tmp_path):
    images = double(write_class_folders(tmp_path / "images", 100))
    model = tst_utils.calibrate(stored_run, images, tmp_path / "model")
    sizes = image_counts(tmp_path / "model")
    assert (sizes["val"], sizes["test"]) == (150, 150)
    assert "600 images count as 300 independent ones" in (tmp_path / "model/report.html").read_text()
    fresh = write_class_folders(tmp_path / "fresh", 100, skip=100)
    assert np.mean([model.predict(file).ood for file in fresh.rglob("*.png")]) < 0.1


def write_table(file, header, rows):
    file.write_text("\n".join(",".join(map(str, row)) for row in [header.split(), *rows]))
    return file


def save_copy(file, number, folder=None):
    """Rescaled, recompressed or both."""
    side, suffix, quality = [(32, "jpg", 95), (32, "jpg", 70), (64, "webp", 80), (24, "png", 0)][number]
    copy = (folder or file.parent) / f"{file.stem}-{number}.{suffix}"
    Image.open(file).resize((side, side)).save(copy, quality=quality)
    return copy


@pytest.mark.parametrize("known_by", ["column", "pixels", "both"])
def test_five_images_of_a_group_stay_together_and_count_as_one(stored_run, tmp_path, known_by):
    photos = sorted(write_class_folders(tmp_path / "data", 100 if known_by == "column" else 20).rglob("*.png"))
    if known_by == "column":
        rows = [(file, file.parent.name, f"P{number // 5}") for number, file in enumerate(photos)]
    else:  # With both, only the first copy has its photo's id, so it takes a chain to join two photos.
        rows = [
            (copy, file.parent.name, number // 2 if known_by == "both" and copy == file else "")
            for number, file in enumerate(photos)
            for copy in (file, *(save_copy(file, kind) for kind in range(4)))
        ]
    table, groups = write_table(tmp_path / "labels.csv", "path label PatientID", rows), 30 if known_by == "both" else 60
    sizes, log = calibrated_sizes(stored_run, table, tmp_path / "model", "--error-rate", 0.05, status=4)
    assert f"300 images count as {groups} independent ones" in log
    assert (sizes["val"], sizes["test"]) == (150, groups / 2)
    assert record_of(tmp_path / "model")["thresholds"]["guaranteed"] is False


def test_groups_of_training_images_leave_the_users_splits_and_look_alikes_stay(stored_run, tmp_path):
    random = np.random.default_rng(0)
    for split, skip, count in (("train", 0, 5), ("val", 5, 20), ("test", 25, 10)):
        write_class_folders(tmp_path / "data" / split, count, ["Trouser", "Coat"], skip=skip)
    train, val, test = (sorted(tmp_path.glob(f"data/{split}/Coat/*")) for split in ("train", "val", "test"))
    for number in range(10):  # Different photos of one plain cloth.
        Image.fromarray(random.integers(110, 140, (32, 32), np.uint8)).save(val[0].with_name(f"cloth{number}.png"))
    save_copy(train[0], 2, val[0].parent)
    save_copy(val[0], 1, test[0].parent)
    shutil.copy(val[1], val[1].with_name("twice.png"))
    rows = [(train[1], 7), (val[2], "7.0"), (val[3], 8), (test[0], 8), (test[1], 9), (test[2], 9), (test[3], "NA")]
    write_table(tmp_path / "data/metadata.csv", "file_name donor", rows)
    flags = "--group-column", "donor", *NO_PROMISE
    sizes, log = calibrated_sizes(stored_run, tmp_path / "data", tmp_path / "model", *flags)
    assert (sizes["train"], sizes["val"], sizes["test"]) == (10, 49, 18)
    assert "Leaving out 2 of the 52 val images" in log


def test_group_columns_of_parquet_splits_are_read_together_and_doubtful_ones_are_named(stored_run, tmp_path):
    def refused(*flags, **columns):
        for split, rows in (("val", slice(14)), ("test", slice(14, 24))):
            images = [{"bytes": encode(pixels)} for pixels in random_images(24)]
            table = {"image": images, "label": ["Coat", "Shirt"] * 12, **columns}
            pq.write_table(pa.table(table)[rows], tmp_path / f"{split}.parquet")
        result = call_tst("calibrate", "--model", stored_run, "--data", tmp_path, "--out", tmp_path / "model", *flags)
        assert result.returncode == 2  # At the latest for too few images, which saves the calibration.
        return result.stderr

    assert "in 12 groups by video_id" in refused(video_id=[*range(12)] * 2)
    assert "subject only repeats the labels" in refused(subject=["a", "b"] * 12)
    assert "only 3 different ids" in refused(group=["a", "b", "c"] * 8)
    assert "in 3 groups by group" in refused("--group-column", "group", group=["a", "b", "c"] * 8)
    assert "groups by" not in refused("--group-column", "none", group=["a", "b", "c"] * 8)
    assert "look like one class" in refused(label=["Coat", "Shirt", "Coat."] * 8)
    assert "names 'donor'" in refused("--group-column", "donor")


def test_new_photos_of_a_runs_patients_and_copies_of_its_photos_do_not_calibrate_it(tmp_path):
    """Its data is not at hand. It was trained on the patients 0 and 3, and on the first of these photos."""
    trained_on = min(write_class_folders(tmp_path / "old", 1, ["Trouser"], part="train").rglob("*.png"))
    photos = sorted(write_class_folders(tmp_path / "new", 20, ["Trouser", "Sandal"]).rglob("*.png"))
    ids = [0, 0, 3, *range(100, 137)]
    rows = [(file, file.parent.name, patient) for file, patient in zip(photos, ids, strict=True)]
    table = write_table(
        tmp_path / "new.csv", "path label patient_id", [*rows, (save_copy(trained_on, 2), "Trouser", 99)]
    )
    sizes, _ = calibrated_sizes(ROOT / "tests/stored/v6/run-by-groups", table, tmp_path / "model", *NO_PROMISE)
    assert sizes["val"] + sizes["test"] == 37


def test_a_new_run_keeps_patients_and_copies_in_one_split_and_a_released_run_keeps_its_splits(tmp_path):
    photos = sorted(write_class_folders(tmp_path / "images", 25, ["Trouser", "Sandal"]).rglob("*.png"))
    rows = [(file, file.parent.name, number // 2) for number, file in enumerate(photos)]
    table = write_table(tmp_path / "plain.csv", "path label patient", rows)
    run_tst(*training(table, tmp_path / "old"), "--group-column", "none")
    record = yaml.safe_load((tmp_path / "old/config.yaml").read_text())
    del record["sources"], record["settings"]["group_column"]
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(record | {"format_version": 3}))
    assert "already trained" in run_tst(*training(table, tmp_path / "old")).stderr
    assert "Going on" in run_tst(*training(table, tmp_path / "old", epochs=2)).stderr

    copies = [(save_copy(file, 1), label, "") for file, label, _ in rows]
    table = write_table(tmp_path / "copies.csv", "path label patient", rows + copies)
    run_tst(*training(table, tmp_path / "new"))
    patients = {split: set(own % 50 // 2) for split, own in np.load(tmp_path / "new/split.npz").items()}
    assert [len(patients[split]) for split in ("train", "val", "test")] == [16, 4, 5]
    assert "Going on" in run_tst(*training(table, tmp_path / "new", epochs=2)).stderr
    write_table(table, "path label patient", rows + copies + copies[:1])
    assert "have changed" in refusal(*training(table, tmp_path / "new", epochs=2))


def test_a_run_inherits_the_training_images_of_the_weights_that_it_starts_from(images, tmp_path):
    run_tst(*training(images, tmp_path / "first"))
    run_tst(
        *training(images, tmp_path / "second"),
        "--split-seed",
        1,
        "--init-weights",
        tmp_path / "first/model.safetensors",
    )
    first, second = (load_run(tmp_path / name).splits for name in ("first", "second"))
    assert 0 < len(second.parts["val"].rows) < len(first.parts["val"].rows)
    assert not set(second.parts["val"].rows) & set(first.parts["train"].rows)


@pytest.mark.parametrize(("added", "other"), [("Hat", "val"), ("Dress", "val"), ("Ant", "train")])
def test_a_class_in_the_test_split_alone_decides_nothing(stored_run, tmp_path, added, other):
    for name in ("one", "two"):
        write_class_folders(tmp_path / name / other, 30, ["Shirt", "Coat"])
        write_class_folders(tmp_path / name / "test", 25, ["Shirt", "Coat"], skip=30)
    (write_class_folders(tmp_path / "spare", 5, ["Dress"]) / "Dress").rename(tmp_path / "two/test" / added)
    for name in ("one", "two"):
        calibrated_sizes(stored_run, tmp_path / name, tmp_path / f"{name}.model")
    one, two = (record_of(tmp_path / f"{name}.model") for name in ("one", "two"))
    assert [one[key] for key in ("method", "thresholds", "classes")] == [
        two[key] for key in ("method", "thresholds", "classes")
    ]
    same_tensors(tmp_path / "one.model/calibrator.safetensors", tmp_path / "two.model/calibrator.safetensors")
    assert f"Test images of {added} are left out" in (tmp_path / "two.model/report.html").read_text()


def test_a_served_class_that_only_the_test_split_has_is_tested(stored_run, tmp_path):
    write_class_folders(tmp_path / "data/val", 15, ["Shirt", "Coat"])
    write_class_folders(tmp_path / "data/test", 5, ["Dress", "Coat"], skip=15)
    calibrated_sizes(stored_run, tmp_path / "data", tmp_path / "model", "--keep-all-classes")
    tested = pd.read_csv(tmp_path / "model/tables/classes.csv").query("Images > 0")
    assert dict(zip(tested["Class"], tested["Images"], strict=True)) == {"Coat": 5, "Dress": 5}


def test_a_class_in_the_test_split_alone_changes_no_run_and_not_its_calibration_images(tmp_path):
    write_class_folders(tmp_path / "data/train", 60, ["Shirt", "Coat"])
    write_class_folders(tmp_path / "data/test", 5, ["Shirt", "Coat"], skip=60)
    run_tst(*training(tmp_path / "data", tmp_path / "one"))
    calibrated_sizes(tmp_path / "one", tmp_path / "data", tmp_path / "before")
    write_class_folders(tmp_path / "data/test", 5, ["Dress"])
    assert "Test images of Dress are left out" in run_tst(*training(tmp_path / "data", tmp_path / "two")).stderr
    same_tensors(tmp_path / "one/model.safetensors", tmp_path / "two/model.safetensors")
    calibrated_sizes(tmp_path / "one", tmp_path / "data", tmp_path / "after")
    assert calibration_images(tmp_path / "after") == calibration_images(tmp_path / "before")
    run_tst("train-head", "--base", tmp_path / "one", *QUICK_HEAD)
