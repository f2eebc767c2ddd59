"""Labelled images in a file of arrays, through the commands."""

import zipfile

import numpy as np
import pytest
from helpers import NO_PROMISE, random_images, refusal, run_tst
from onnx_models import write_onnx

import tst_utils

GRAY, LABELS = random_images(24, 8)[..., 0], np.arange(24) % 3
COLOUR = random_images(24, 8)
WEIGHT = np.random.default_rng(0).standard_normal((3, 3, 8, 8))


@pytest.fixture
def features(tmp_path):
    """The words of `tst features` for a linear model and these arrays."""

    def words(**arrays):
        if arrays:
            np.savez(tmp_path / "data.npz", **arrays)
        (tmp_path / "classes.txt").write_text("ant\nbee\ncat")
        model = write_onnx(tmp_path / "m.onnx", WEIGHT), "--classes", tmp_path / "classes.txt", "--mean", 0, "--std", 1
        return "features", *model, "--data", tmp_path / "data.npz", "--out", tmp_path / "out.npz"

    return words


@pytest.mark.parametrize(
    ("arrays", "pixels"),
    [
        (
            {
                "train_images": COLOUR[:3],
                "train_labels": [[0], [1], [2]],
                "val_images": COLOUR,
                "val_labels": LABELS[:, None],
            },
            COLOUR,
        ),
        ({"x_train": GRAY[:3], "y_train": LABELS[:3], "x_test": GRAY, "y_test": LABELS}, GRAY),
        ({"trainX": GRAY[..., None], "trainY": np.eye(3)[LABELS], "testX": GRAY[::-1]}, GRAY),
        ({"images": COLOUR.transpose(0, 3, 1, 2) / 255, "labels": LABELS + 0.0, "notes": [{}] * 24}, COLOUR),
        (
            {
                "data": GRAY.astype(np.uint16) * 257,
                "masks": GRAY,
                "target": 2 - LABELS,
                "classes": ["cat", "bee", "ant"],
            },
            GRAY,
        ),
        ({"arr_0": COLOUR.astype(int), "arr_1": np.array(["ant", "bee", "cat"])[LABELS]}, COLOUR),
    ],
)
def test_images_and_labels_are_read_as_people_save_them(features, tmp_path, arrays, pixels):
    run_tst(*features(**arrays))
    found = np.load(tmp_path / "out.npz")
    colour = pixels if pixels.ndim == 4 else pixels[..., None].repeat(3, 3)
    np.testing.assert_allclose(found["logits"], np.einsum("nhwc,kchw->nk", colour / 255, WEIGHT), atol=1e-3)
    assert found["labels"].tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_images": GRAY, "train_labels": np.ones((24, 14), "uint8")}, "Several labels an image"),
        ({"train_images": np.zeros((24, 8, 8, 8), "uint8"), "train_labels": LABELS}, "3D volumes"),
        ({"images": np.array([*GRAY[1:], None], object), "labels": LABELS}, "is pickled"),
        ({"images": GRAY, "labels": LABELS, "patient_id": LABELS.astype(object)}, "patient_id of"),
        ({"images": GRAY, "labels": LABELS[1:]}, "24 images, and labels of shape (23,)"),
        ({"images": COLOUR / 127.5 - 1, "labels": LABELS}, "before any normalising"),
        ({"logits": np.eye(3)[LABELS], "labels": LABELS}, "no array of images"),
    ],
)
def test_other_arrays_are_named(features, arrays, message):
    assert message in refusal(*features(**arrays))


def test_a_header_that_claims_a_huge_array_meets_the_limit(features, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**10, 8, 8)})
    assert "over the limit" in refusal(*features())


@pytest.mark.parametrize(("name", "flags"), [("patient_id", ()), ("scan", ("--group-column", "scan"))])
def test_an_array_gives_the_groups_across_splits(features, name, flags):
    arrays = {"x_val": GRAY, "y_val": LABELS, f"val_{name}": np.arange(24) // 2}
    arrays |= {"x_test": COLOUR, "y_test": LABELS, f"{name}_test": 10 + np.arange(24) // 2}
    assert f"22 groups by {name}" in run_tst(*features(**arrays), *flags).stderr


def test_medmnists_splits_train_a_model_and_calibrate_it(tmp_path):
    labels = np.arange(130) % 2
    images = random_images(130, 28)[..., 0] // 2 + (120 * labels).astype(np.uint8)[:, None, None]
    parts = {"train": slice(60), "val": slice(60, 100), "test": slice(100, 130)}
    arrays = {
        f"{split}_{name}": values[rows]
        for split, rows in parts.items()
        for name, values in (("images", images), ("labels", labels[:, None]))
    }
    np.savez_compressed(data := tmp_path / "data.npz", **arrays)
    said = run_tst("train-base", "--model", "cnn", "--dataset", data, "--epochs", 1, "--out", tmp_path / "run").stderr
    assert "60 training and 40 validation images" in said
    run_tst("calibrate", "--model", tmp_path / "run", "--data", data, "--out", tmp_path / "out", *NO_PROMISE)
    assert tst_utils.load(tmp_path / "out").classes == ("0", "1")
    assert tst_utils.check(tmp_path / "out", data)["accuracy"] is not None
