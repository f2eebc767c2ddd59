"""Images and tables as people really have them."""

import shutil
import struct
import sys
import unicodedata
import zlib
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import (
    QUICK_EVALUATION,
    encode,
    mean_result,
    random_images,
    refusal,
    run_tst,
    write_class_folders,
    write_images,
)
from layouts import load, pixels_of, read, refused, sources_of
from PIL import Image

from tst_utils import TstError
from tst_utils.data import images as decoding
from tst_utils.data.pixels import open_image
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import data_warnings

RGB = random_images(1, 12)[0][:8]
GRAY = RGB[..., :1].repeat(3, -1)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


FORMS = {
    "upper.PNG": (lambda path: Image.fromarray(RGB).save(path), RGB),
    "a.webp": (lambda path: Image.fromarray(RGB).save(path, lossless=True), RGB),
    "a.tiff": (lambda path: Image.fromarray(RGB).save(path), RGB),
    "a.bmp": (lambda path: Image.fromarray(RGB).save(path), RGB),
    "misnamed.jpg": (lambda path: path.write_bytes(encode(RGB)), RGB),
    "gray.png": (lambda path: Image.fromarray(GRAY[..., 0]).save(path), GRAY),
    "palette.png": (lambda path: Image.fromarray(RGB).quantize().save(path), RGB),
    "opaque.png": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), RGB),
    "transparent.png": (lambda path: Image.fromarray(np.dstack([RGB, 0 * RGB[..., 0]])).save(path), 0 * RGB + 255),
    "cmyk.tif": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path), RGB),
    "16-bit.png": (lambda path: Image.fromarray(GRAY[..., 0].astype(np.uint16) * 257).save(path), GRAY),
    "16-bit.tif": (lambda path: Image.fromarray(GRAY[..., 0].astype(">u2") * np.uint16(257)).save(path), GRAY),
    "32-bit.tif": (lambda path: Image.fromarray(GRAY[..., 0].astype(np.int32)).save(path), GRAY),
    "float.tif": (lambda path: Image.fromarray(GRAY[..., 0] / np.float32(255)).save(path), GRAY),
    "rotated.png": (rotated, RGB),
    "rotated.tif": (rotated, RGB),
    "写真 [1] (é).png": (lambda path: Image.fromarray(RGB).save(path), RGB),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_an_image_gives_the_same_pixels(tmp_path, name):
    save, expected = FORMS[name]
    (tmp_path / "class").mkdir()
    save(tmp_path / "class" / name)
    assert np.array_equal(pixels_of(sources_of(tmp_path)["train"], (8, 12))[0], expected)


def test_oversized_images_are_refused_from_their_header(tmp_path):
    png = bytearray(encode(RGB))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2 << 30)
    for encoded in (bytes(png), tmp_path / "huge.png", encode(np.zeros((1, 5000), np.uint8))):
        with pytest.raises(TstError, match="over the limit"):
            open_image(encoded, Geometry((8, 8)))


def test_clutter_is_passed_over_and_names_never_decide_a_split(tmp_path, capsys):
    root = write_images(
        tmp_path / "my [data]", "test_tube/test_2.png", "bullet_train/deep/train.JPG", "train/a.png", "猫 (1)/b.png"
    )
    write_images(
        root,
        ".DS_Store",
        "train/._a.png",
        "train/Thumbs.db",
        ".git/x.png",
        "train/.ipynb_checkpoints/a.png",
        "__MACOSX/c/a.png",
    )
    write_images(root, unicodedata.normalize("NFD", "café/c.png"), "train/notes.txt")
    (root / "empty").mkdir()
    (root / "train/loop").symlink_to(root / "train")
    expected = [("a", "train"), ("b", "猫 (1)"), ("c", "café"), ("test_2", "test_tube"), ("train", "bullet_train")]
    assert read(root) == {"train": expected}
    warnings = capsys.readouterr().err
    assert "empty: no images there" in warnings
    assert "notes.txt: not images" in warnings


def test_a_class_missing_from_one_split_shifts_no_label(tmp_path, capsys):
    splits = load(
        write_images(tmp_path, "Train/a/1.png", "Train/b/1.png", "Train/c/1.png", "validation/c/1.png", "test/b/1.png")
    )
    assert [images.labels.tolist() for images in splits.sets.values()] == [[0, 1, 2], [2], [1]]
    assert "The val split has no image of a, b." in data_warnings(splits)


def test_a_data_dir_of_the_same_name_does_not_stand_in_for_a_folder_that_exists(tmp_path):
    mine, other = write_images(tmp_path / "mine/data", "cat/1.png"), write_images(tmp_path / "other/data", "x/1.png")
    assert sources_of(mine, data_dir=other)["train"].classes == ("cat",)


def test_missing_splits_are_made_stratified(tmp_path):
    write_images(
        tmp_path, *(f"{name}/{number}.png" for name, count in (("2", 50), ("10", 25)) for number in range(count))
    )
    splits = load(tmp_path)
    assert splits.classes == ("2", "10")
    assert [np.bincount(images.labels).tolist() for images in splits.sets.values()] == [[32, 16], [8, 4], [10, 5]]
    assert data_warnings(splits) == [f"{tmp_path}: 75 images of 2 classes (2, 10), labelled by their folders."]


def test_damaged_images_are_listed_at_once_and_skipped_only_on_request(tmp_path):
    write_images(
        tmp_path,
        *(f"{split}/{name}/{number}.png" for split in ("train", "val", "test") for name in "ab" for number in range(2)),
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "train/a/black.png")
    damaged = {"train/a/0.png": b"", "val/b/1.png": encode(RGB)[:90], "test/a/1.png": b"<html>"}
    for name, content in damaged.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):  # The second time from the cache.
        message = refused(tmp_path)
        assert all(part in message for part in ("3 of the images", *damaged))
    assert [len(images) for images in load(tmp_path, skip_damaged=True).sets.values()] == [4, 3, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([f"only/{number}.png" for number in range(9)], "a single class"),
        (["a.png"], "no class folders"),
        (["train/1.png", "test/2.png"], "have no labels"),
        (["train/a/1.png", "b/2.png"], "mixes splits"),
        (["val/a/1.png", "valid/a/2.png"], "the same split"),
        (["a/1.png", "b/1.png"], "too few images"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_explained(tmp_path, names, message):
    assert message in refused(write_images(tmp_path, *names))


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_workers_decode_mixed_sizes_in_order_and_never_far_ahead(monkeypatch, platform):
    monkeypatch.setattr(decoding, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(decoding, "usable_cores", lambda: 2)
    files, taken = [encode(random_images(1, 5 + number % 9, number)[0]) for number in range(700)], []
    blocks = decoding.decode_blocks((taken.append(file) or file for file in files), 700, Geometry((8, 8)))
    first = next(blocks)
    assert len(taken) <= 5 * decoding.BLOCK_IMAGES
    assert np.array_equal(
        np.concatenate([block.pixels for block in (first, *blocks)]),
        [Geometry((8, 8)).apply(open_image(file, Geometry((8, 8)))[0]) for file in files],
    )


TABLES = {
    "plain": "path,label\nimg/a 1.png,cat\nimg/é.png,dog\n",
    "semicolons": "path;label;weight\nimg/a 1.png;cat;0,5\nimg/é.png;dog;1,5\n",
    "tabs": "path\tlabel\nimg/a 1.png\tcat\nimg/é.png\tdog",
    "mark and CRLF": "\ufeffpath,label\r\nimg/a 1.png,cat\r\nimg/é.png,dog\r\n",
    "title and blank rows": "My images, 2026\n\npath,label\n\nimg/a 1.png,cat\n,\nimg/é.png,dog\n\n",
    "pandas index": ",path,label\n0,img/a 1.png,cat\n1,img/é.png,dog\n",
    "header case": 'Label, File Name\n"cat", img/a 1.png\ndog , img/é.png\n',
    "backslashes": "path,label\nimg\\a 1.png,cat\n.\\img\\é.png,dog\n",
}


@pytest.mark.parametrize(
    ("form", "encoding"), [*((form, "utf-8") for form in TABLES), ("tabs", "utf-16"), ("plain", "cp1252")]
)
def test_every_form_of_a_table_gives_the_same_images(tmp_path, form, encoding):
    (write_images(tmp_path, "img/a 1.png", "img/é.png") / "list.csv").write_bytes(TABLES[form].encode(encoding))
    assert read(tmp_path / "list.csv") == {"train": [("a 1", "cat"), ("é", "dog")]}


def test_a_no_break_space_makes_no_new_class(tmp_path):
    (write_images(tmp_path, "a.png", "b.png") / "list.csv").write_bytes(
        "path,label\na.png,big cat\nb.png,big\xa0cat".encode()
    )
    assert read(tmp_path / "list.csv") == {"train": [("a", "big cat"), ("b", "big cat")]}


def test_a_table_may_number_its_labels_and_name_its_splits(tmp_path):
    (write_images(tmp_path, "a.png", "b.png") / "list.csv").write_text(
        "path,label,split\na.png,1.0,Training\nb.png,0,valid\n"
    )
    assert read(tmp_path / "list.csv") == {"train": [("a", "1")], "val": [("b", "0")]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,kind\na.png,x", "column named label"),
        ("where,label\na,x", "column named path"),
        ("path,label\n", "no rows"),
        ("path,label\na.png,x\na.png,", "line 3: the label column is empty"),
        ("path,label\na.png,x,y", "line 2: 3 cells"),
        ("path,label\nb.png,x", "b.png does not exist"),
        ("path,label\na.png,Cat\na.png,cat", "differ only in case"),
        ("path,label,split\na.png,x,spare", "line 2: the split is 'spare'"),
    ],
)
def test_a_faulty_table_is_explained(tmp_path, text, message):
    (write_images(tmp_path, "a.png") / "list.csv").write_text(text)
    assert message in refused(tmp_path / "list.csv")


@pytest.mark.parametrize(
    "cell", [lambda image: {"bytes": encode(image), "path": None}, encode], ids=["struct", "bytes"]
)
def test_parquet_files_give_their_images_across_row_groups(tmp_path, cell):
    pixels, names = random_images(600, 8), ["b", "a"] * 300
    for name in ("train-0", "test-0"):
        pq.write_table(pa.table({"Image": list(map(cell, pixels)), "label": names}), tmp_path / f"{name}.parquet", 70)
    splits = load(tmp_path, limit=50)
    rows = splits.parts["test"].rows
    assert np.array_equal(splits.sets["test"].read(0, 50), pixels[rows])
    assert [splits.classes[label] for label in splits.sets["test"].labels] == [names[row] for row in rows]
    assert sum(map(len, load(tmp_path / "train-0.parquet", limit=10).sets.values())) == 30


def test_a_run_trains_on_a_folder_and_finds_it_again_after_a_move(tmp_path):
    images, run = write_class_folders(tmp_path / "images", 30), tmp_path / "run"
    run_tst("train-base", "--model", "cnn", "--dataset", images, "--epochs", 15, "--lr", 3e-3, "--out", run)
    assert yaml.safe_load((run / "config.yaml").read_text())["classes"] == ["Coat", "Sandal", "Trouser"]
    moved = shutil.move(images, tmp_path / "elsewhere/images")
    assert "--data-dir" in refusal("evaluate", run, *QUICK_EVALUATION)
    run_tst("evaluate", run, *QUICK_EVALUATION, "--data-dir", moved.parent)
    assert mean_result(run, "base", "test", "accuracy") > 80
    write_images(moved, "Coat/0000-new.png")
    assert "not the one that" in refusal("evaluate", run, *QUICK_EVALUATION, "--data-dir", moved)


def test_an_image_that_failed_once_does_not_stay_black(tmp_path, monkeypatch):
    write_images(tmp_path / "images", "a/1.png", "b/2.png")
    [source] = sources_of(tmp_path / "images").values()

    def load():
        return source.load(np.arange(2), Geometry((8, 8)), tmp_path / "cache")

    with monkeypatch.context() as patch:
        patch.setattr("tst_utils.data.pixels.MAX_PIXELS", 1)
        assert len(load()[1]) == 2
    images, damaged = load()
    assert not damaged
    assert np.array_equal(images.read(0, 1)[0], Image.open(tmp_path / "images/a/1.png"))


def test_a_run_goes_on_after_its_images_have_moved(tmp_path):
    def words(images, epochs):
        return "train-base", "--model", "cnn", "--dataset", images, "--epochs", epochs, "--out", tmp_path / "run"

    old = write_class_folders(tmp_path / "old/images", 10)
    run_tst(*words(old, 1))
    new = shutil.copytree(old, tmp_path / "new/images")
    assert "--dataset" in refusal(*words(new, 2))
    shutil.rmtree(old)
    assert "Going on from epoch 1" in run_tst(*words(new, 2)).stderr
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["settings"]["dataset"] == str(new)
