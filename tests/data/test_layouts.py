"""Labelled images as people lay them out give their own classes and splits, or a refusal that names its flag."""

import json
import re
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import QUICK_EVALUATION, encode, random_images, refusal, run_tst, training, write_images
from layouts import read, refused, sources_of
from onnx_models import write_onnx
from prediction_forms import write_table

from tst_utils import limits
from tst_utils.data.folder_tables import has_metadata

CLASSES = ("cat", "dog")
NAMES = [f"{name}{number}" for name in CLASSES for number in range(3)]
LABELS = [name[:3] for name in NAMES]
PATHS = [f"images/{name}.png" for name in NAMES]
ALL = list(zip(NAMES, LABELS, strict=True))
LAST_HELD_OUT = [name.endswith("2") for name in NAMES]
BY_COLUMN = {"train": [pair for pair in ALL if pair[0][-1] != "2"], "val": [("cat2", "cat"), ("dog2", "dog")]}


def classes_of(run):
    return tuple(yaml.safe_load((run / "config.yaml").read_text())["classes"])


def fill(root, *patterns):
    """In a pattern, {c} is the class and {n} the image's name."""
    return write_images(root, *(pattern.format(c=label, n=name) for pattern in patterns for name, label in ALL))


@pytest.fixture
def table(tmp_path):
    fill(tmp_path, "images/{n}.png")
    return lambda columns, name="list.csv", **options: write_table(tmp_path / name, columns, **options)


@pytest.mark.parametrize(
    ("pattern", "train", "test"),
    [
        ("{s}/{c}/{n}.png", "training_set", "test_set"),
        ("{s}/{c}/{n}.png", "TrainData", "Testing"),
        ("{s}/{s}/{c}/{n}.png", "seg_train", "seg_test"),
        ("archive/pets/{s}/{c}/{n}.png", "train", "test"),
        ("{s}/images/{c}/{n}.png", "train", "test"),
        ("{c}/{s}/{n}.png", "train", "test"),
        ("{s}/{c}/{n}", "train", "test"),
    ],
)
def test_the_users_splits_are_found_wherever_they_are(tmp_path, pattern, train, test):
    fill(tmp_path, pattern.replace("{s}", train), pattern.replace("{s}", test).replace("{n}", "new_{n}"))
    assert read(tmp_path) == {"train": ALL, "test": [(f"new_{name}", label) for name, label in ALL]}
    assert list(read(tmp_path, split_column="none")) == ["train"]


def test_classes_that_sound_like_splits_or_masks_stay_classes(tmp_path):
    for number, classes in enumerate([("bus", "train"), ("mask", "no_mask"), ("bullet_train", "test_tube", "cat")]):
        root = write_images(tmp_path / str(number), *(f"{name}/{name}.png" for name in classes))
        assert read(root) == {"train": sorted(zip(classes, classes, strict=True))}


def test_a_class_is_one_whatever_case_each_split_writes_it_in(tmp_path, capsys):
    write_images(tmp_path, "train/Cat/a.png", "train/Dog/b.png", "test/cat/c.png", "test/dog/d.png")
    assert read(tmp_path)["test"] == [("c", "Cat"), ("d", "Dog")]
    assert "differ in how they write cat, dog" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("patterns", "flags"),
    [
        (("{c}/images/{n}.png", "{c}/masks/{n}.png"), {"skip_masks": True}),
        (("{c}/{n}.png", "{c}/{n}_mask.png"), {"skip_masks": True}),
        (("images/{c}/{n}.png", "masks/{c}/{n}.png"), {"skip_masks": True}),
        (("{c}/{n}.png", "unlabelled/{n}.png"), {"skip_unlabelled": True}),
    ],
)
def test_masks_and_unlabelled_images_are_named_and_left_out_on_request(tmp_path, capsys, patterns, flags):
    fill(tmp_path, *patterns)
    assert "--" + next(iter(flags)).replace("_", "-") in refused(tmp_path)
    assert len(read(tmp_path, as_is=True)["train"]) == 12
    assert read(tmp_path, **flags) == {"train": ALL}
    assert "Leaving out 6 " in capsys.readouterr().err


def test_two_levels_that_could_be_the_classes_need_the_flag(tmp_path):
    fill(tmp_path, "fold1/{c}/{n}.png", "fold2/{c}/{n}.png")
    assert "--class-level 2 takes cat, dog" in refused(tmp_path)
    assert read(tmp_path, class_level=2) == {"train": sorted(2 * ALL)}
    assert {label for _, label in read(tmp_path, class_level=1)["train"]} == {"fold1", "fold2"}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_as_its_folder_and_keeps_its_name(tmp_path, capsys, kind):
    folder = fill(tmp_path / "whole", "pets/{c}/{n}.png", "__MACOSX/pets/{c}/._{n}.png")
    archive = shutil.make_archive(tmp_path / "pets", kind, folder)
    assert read(archive) == read(archive) == {"train": ALL}
    assert capsys.readouterr().err.count("Unpacking") == 1
    assert sources_of(archive)["train"].describe(0) == f"{archive}/pets/cat/cat0.png"


def test_a_cut_or_oversized_archive_is_refused(tmp_path, monkeypatch):
    archive = tmp_path / "pets.zip"
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, label in ALL:
            zipped.writestr(f"{label}\\{name}.png", encode(random_images(1, 8)[0]))
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:-50])
    assert "Unpack it yourself" in refused(tmp_path / "cut.zip")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "ARCHIVE_FILES", limits.Limit(5, "files"))
        assert "over the limit" in refused(archive)
    assert read(archive) == {"train": ALL}


TABLES = {
    "other names": {"Image Path": PATHS, "Ground Truth": LABELS},
    "any names": {"shot": PATHS, "species": LABELS},
    "ids": {"id": NAMES, "label": LABELS},
    "bare names": {"file": [f"{name}.png" for name in NAMES], "label": LABELS},
    "one-hot": {"filename": PATHS} | {name: [int(label == name) for label in LABELS] for name in CLASSES},
    "a list of one": {"path": PATHS, "labels": [[label] for label in LABELS]},
}


@pytest.mark.parametrize("name", ["list.csv", "list.parquet", "list.xlsx", "list.jsonl"])
@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_the_same_images_in_every_form(table, form, name):
    assert read(table(TABLES[form], name)) == {"train": ALL}


def test_a_list_file_needs_no_header_and_its_paths_may_have_spaces(tmp_path):
    write_images(tmp_path, "my cat.png", "my dog.png")
    (tmp_path / "list.txt").write_text("my cat.png 0\nmy dog.png 1\n")
    assert read(tmp_path / "list.txt") == {"train": [("my cat", "0"), ("my dog", "1")]}


@pytest.mark.parametrize(
    "column",
    [
        {"is_valid": LAST_HELD_OUT},
        {"subset": ["validation" if held else "Training" for held in LAST_HELD_OUT]},
        {"where": ["val" if held else "train" for held in LAST_HELD_OUT]},
    ],
)
def test_a_split_column_is_found_by_its_name_or_its_values(table, column):
    path = table({"path": PATHS, "label": LABELS} | column)
    assert read(path) == BY_COLUMN
    assert read(path, split_column="none") == {"train": ALL}


def test_splits_that_cannot_be_read_are_never_dropped_in_silence(table, tmp_path, capsys):
    assert read(table({"path": PATHS, "label": LABELS, "fold": [0, 1, 2] * 2})) == {"train": ALL}
    assert "The column fold of" in capsys.readouterr().err
    two = table({"path": PATHS, "label": LABELS, "is_valid": LAST_HELD_OUT, "is_test": LAST_HELD_OUT[::-1]})
    assert "--split-column" in refused(two)
    assert read(two, split_column="is_valid") == BY_COLUMN
    folder = fill(tmp_path / "folders", "{c}/{n}.png")
    (folder / "test.txt").write_text("cat/cat2.png\n")
    assert read(folder) == {"train": ALL}
    assert "may hold splits, and is not read" in capsys.readouterr().err
    (tmp_path / "classes.txt").write_text("cat\ndog")
    model = "--model", write_onnx(tmp_path / "m.onnx", np.eye(2, 192).reshape(2, 3, 8, 8)), "--output-name", "scores"
    words = "calibrate", *model, "--classes", tmp_path / "classes.txt", "--mean", 0, "--std", 1, "--data", folder
    assert "may have learnt from" in refusal(*words, "--out", tmp_path / "out")
    assert "at least 20" in refusal(*words, "--out", tmp_path / "out", "--split-column", "none")


@pytest.mark.parametrize("mark", ["NA", "-1", "", "?"])
def test_a_row_without_a_label_is_no_class(table, mark):
    path = table({"path": PATHS, "label": [mark, *LABELS[1:]]})
    assert re.search("line 2.*--skip-unlabelled", refused(path))
    assert read(path, skip_unlabelled=True) == {"train": ALL[1:]}


@pytest.mark.parametrize(
    "columns",
    [
        {"path": PATHS, "label": ["cat|dog", *LABELS[1:]]},
        {"path": PATHS, "label": ["cat dog", *LABELS[1:]]},
        {"path": PATHS, "label": ["['cat', 'dog']", *(f"['{label}']" for label in LABELS[1:])]},
        {"path": PATHS, "cat": [1, 1, 1, 1, 0, 0], "dog": [0, 0, 0, 1, 1, 1]},
        {"path": PATHS, "label": ["cat,indoor", *LABELS[1:]]},
        {"path": PATHS, "label": 3 * ["0 1 0"] + 3 * ["1 1 0"]},
        {"path": PATHS, "tags": 3 * ["clear water"] + 3 * ["haze road"]},
        {"path": PATHS + PATHS[:1], "label": [*LABELS, "dog"]},
    ],
)
def test_several_labels_an_image_are_named(table, columns):
    assert "Several labels an image are not supported" in refused(table(columns))


def test_a_faulty_cell_of_a_one_hot_table_is_named(table):
    path = table({"path": PATHS, "cat": [1, 1, 1, 0, 0, 0], "dog": [0, 0, 0, 1, 1, "n/a"]})
    assert "line 7: 'n/a' in the column dog" in refused(path)


@pytest.mark.parametrize("images", [PATHS, [encode(image) for image in random_images(6, 4)]], ids=["paths", "bytes"])
@pytest.mark.parametrize("flags", [(), ("--as-is",)])
@pytest.mark.parametrize(
    "labels",
    [pa.array([b"cat", b"d\xceg"] * 3).view(pa.string()), pa.array([0, 10**15] * 3, pa.timestamp("ms"))],
    ids=["not UTF-8", "past the year 9999"],
)
def test_cells_that_parquet_reads_and_python_cannot_are_named(tmp_path, images, flags, labels):
    pq.write_table(pa.table({"image": images, "label": labels}), write_images(tmp_path, *PATHS) / "pets.parquet")
    assert "Cannot read" in refused(tmp_path / "pets.parquet", *flags)


def test_several_labels_in_parquet_are_named(tmp_path):
    cells = [{"bytes": encode(pixels), "path": None} for pixels in random_images(3, 8)]
    pq.write_table(pa.table({"image": cells, "label": [[0], [1], [0, 1]]}), tmp_path / "pets.parquet")
    assert "Several labels an image are not supported" in refused(tmp_path / "pets.parquet")


def test_names_in_another_encoding_are_never_garbled(table):
    path = table({"path": PATHS, "label": 3 * ["кошка"] + 3 * ["собака"]}, encoding="cp1251")
    assert "--encoding" in refused(path)
    assert {label for _, label in read(path, encoding="cp1251")["train"]} == {"кошка", "собака"}


def test_an_id_of_two_images_needs_the_images_folder(table, tmp_path):
    fill(tmp_path, "thumbnails/{n}.jpg")
    path = table({"id": NAMES, "label": LABELS})
    assert "--images" in refused(path)
    assert read(path, images="images") == {"train": ALL}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_is_labelled_by_the_table_in_it_or_in_each_split(tmp_path, name):
    for split in ("train", "test"):
        fill(tmp_path / split, "{n}.png")
        write_table(tmp_path / split / name, {"file_name": [f"{name}.png" for name in NAMES], "label": LABELS})
    assert read(tmp_path) == {"train": ALL, "test": ALL}
    assert read(tmp_path / "test") == {"train": ALL}


def test_captions_do_not_replace_class_folders(tmp_path):
    fill(tmp_path, "{c}/{n}.png")
    rows = [{"file_name": f"{label}/{name}.png", "text": f"a photo of {name}"} for name, label in ALL]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(tmp_path) == {"train": ALL}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.json", '["cat", "dog"]'),
        ("labels.csv", "id,label\n0,cat\n1,dog\n"),
        ("metadata.csv", "file,camera\n" + "".join(f"{name}.png,{'AB'[name[-1] == '0']}\n" for name in NAMES)),
    ],
)
def test_nor_does_any_other_table_without_their_labels(tmp_path, capsys, name, text):
    (fill(tmp_path, "{c}/{n}.png") / name).write_text(text)
    assert read(tmp_path) == {"train": ALL}
    assert f"Not used: {name}" in capsys.readouterr().err


def test_folders_that_only_store_images_are_no_classes(tmp_path):
    write_images(tmp_path, *(f"images_part_{row % 2}/{name}.png" for row, name in enumerate(NAMES)))
    write_table(tmp_path / "lesions.csv", {"image_id": NAMES, "dx": LABELS, "site": 6 * ["arm"]})
    assert "--label-column" in refused(tmp_path)
    assert read(tmp_path, label_column="dx") == {"train": ALL}
    write_table(tmp_path / "lesions.csv", {"image_id": NAMES, "label": LABELS})
    assert read(tmp_path) == {"train": ALL}


def test_a_tables_paths_may_give_its_splits(tmp_path):
    paths = [f"{'val' if held else 'train'}/{name}.png" for name, held in zip(NAMES, LAST_HELD_OUT, strict=True)]
    assert read(write_table(write_images(tmp_path, *paths) / "all.csv", {"path": paths, "label": LABELS})) == BY_COLUMN


def test_a_split_without_class_folders_may_have_a_table(tmp_path, capsys):
    fill(tmp_path, "train/{c}/images/{n}.png", "val/images/{n}.png", "test/images/{n}.png")
    (tmp_path / "val/val_annotations.txt").write_text("".join(f"{name}.png\t{label}\t0\t9\n" for name, label in ALL))
    assert read(tmp_path) == {"train": ALL, "val": ALL}
    assert f"Leaving out {tmp_path / 'test'}: " in capsys.readouterr().err


def test_a_competitions_test_images_have_no_labels(tmp_path):
    fill(tmp_path / "tables", "train/{n}.png", "test/{n}.png")
    write_table(tmp_path / "tables/train.csv", {"id": NAMES, "label": LABELS, "site": 3 * ["x", "y"]})
    write_table(tmp_path / "tables/test.csv", {"id": NAMES, "site": 3 * ["x", "y"]})
    fill(tmp_path / "folders", "train/{c}/{n}.png", "test/unknown/{n}.png")
    assert read(tmp_path / "tables") == read(tmp_path / "folders") == {"train": ALL}
    assert has_metadata(tmp_path / "tables")


@pytest.mark.parametrize(
    ("name", "text"), [("labels.txt", "cat\ndog\n"), ("metadata.csv", "file,taken\ncat0.png,9:00\ncat1.png,9:05\n")]
)
def test_new_images_stay_unlabelled_beside_a_table_without_labels(tmp_path, name, text):
    (fill(tmp_path, "{n}.png") / name).write_text(text)
    assert not has_metadata(tmp_path)


def test_what_only_looks_like_a_split_or_a_class_is_not_taken_for_one(table, tmp_path):
    assert read(table({"path": PATHS, "label": LABELS, "valid": [0, 1, 1, 1, 1, 1]})) == {"train": ALL}
    vehicles = read(table({"path": PATHS, "bus": [1, 1, 1, 0, 0, 0], "train": [0, 0, 0, 1, 1, 1]}))
    assert [label for _, label in vehicles["train"]] == 3 * ["bus"] + 3 * ["train"]
    assert "measurements" in refused(table({"path": PATHS, "target": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}))
    assert "other classes again" in refused(fill(tmp_path / "twice", "{c}/{n}.png", "cells/{c}/{n}.png"))


def test_the_reading_is_said_in_a_line(table, capsys):
    read(path := table({"path": PATHS, "label": LABELS, "is_valid": LAST_HELD_OUT}))
    assert capsys.readouterr().err == (
        f"{path}: 6 images (train 4, val 2) of 2 classes (cat, dog), labelled by label. "
        "The column is_valid gives the splits.\n"
    )


def test_a_run_remembers_its_flags_from_any_folder(tmp_path, monkeypatch):
    names = [f"{label}{number}" for label in CLASSES for number in range(10)]
    write_images(tmp_path / "photos", *(f"{name}.png" for name in names))
    (tmp_path / "tables").mkdir()
    write_table(tmp_path / "tables/list.csv", {"id": names, "label": 20 * ["pet"], "kind": [n[:3] for n in names]})
    monkeypatch.chdir(tmp_path)
    words = (*training("tables/list.csv", tmp_path / "run"), "--images", "photos", "--label-column", "kind")
    run_tst(*words)
    run_tst(*words)
    monkeypatch.chdir("run")
    run_tst("evaluate", ".", *QUICK_EVALUATION)
    assert classes_of(tmp_path / "run") == CLASSES
    assert "is for your own data" in refusal(*training("demo", tmp_path / "other"), "--skip-masks")


def test_as_is_takes_folders_for_classes_and_only_exact_names_for_splits(tmp_path):
    wrapped = fill(tmp_path / "wrapped", "train/images/{c}/{n}.png", "Valid/{c}/{n}.png", "Valid/{c}/no_extension")
    write_table(wrapped / "metadata.csv", {"file_name": NAMES, "label": LABELS[::-1]})
    assert read(wrapped, as_is=True) == {"train": [(name, "images") for name in NAMES], "val": ALL}
    assert "--as-is reads no table" in refused(wrapped, "--as-is", "--label-column", "label")
    inside = fill(tmp_path / "inside", "{c}/train/{n}.png", "{c}/test/{n}.png")
    assert read(inside, as_is=True) == {"train": sorted(2 * ALL)}


def test_as_is_takes_labels_as_they_are_written_and_only_a_column_named_split(table, capsys):
    labels, splits = (
        ["NA", "-1", "cat|dog", "cat", "Cat", "dog"],
        ["val" if held else "train" for held in LAST_HELD_OUT],
    )
    path = table({"path": PATHS, "label": labels, "target": labels[::-1], "subset": splits})
    assert read(path, as_is=True) == {"train": list(zip(NAMES, labels, strict=True))}
    assert "The column subset of" in capsys.readouterr().err
    assert read(table({"path": PATHS, "label": LABELS, "split": splits}), as_is=True) == BY_COLUMN


def test_as_is_takes_no_splits_from_a_column_beside_the_images_themselves(table):
    cells = [{"bytes": encode(pixels), "path": None} for pixels in random_images(6, 8)]
    path = table({"image": cells, "label": LABELS, "split": ["train", "test"] * 3}, "pets.parquet")
    assert (list(read(path)), list(read(path, as_is=True))) == (["train", "test"], ["train"])


def test_a_released_run_keeps_the_classes_that_it_was_trained_on(tmp_path):
    """The release took `training_set` and `test_set` for classes."""
    data, run = tmp_path / "data", tmp_path / "run"
    fill(data, "training_set/{c}/{n}.png", "test_set/{c}/{n}.png")
    run_tst(*training(data, run), "--as-is")
    record = yaml.safe_load((run / "config.yaml").read_text())
    for name in ("as_is", "skip_masks", "class_level", "images", "split_column", "path_column", "label_column"):
        del record["settings"][name]
    (run / "config.yaml").write_text(yaml.safe_dump(record | {"format_version": 1}))
    run_tst("evaluate", run, *QUICK_EVALUATION)
    assert classes_of(run) == ("test_set", "training_set")


def test_a_list_without_a_header_is_described_by_its_columns_places(table, capsys):
    path = table({"path": PATHS, "label": LABELS})
    path.write_text(path.read_text().partition("\n")[2])
    read(path)
    assert capsys.readouterr().err.endswith("labelled by column 2.\n")
