"""The built-in data sets, from each kind of file that people have of them."""

import os
import pickle
import re
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from helpers import QUICK_EVALUATION, contents, refusal, results, run_tst
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    HUB,
    load,
    refused,
    sources_of,
    split_of,
    write_hub_layout,
    write_tiny_imagenet_zip,
    write_torchvision_layout,
)

from tst_utils import TstError
from tst_utils.data.datasets import DATASETS, DEMO_SAMPLE, DatasetSpec
from tst_utils.data.groups import stratified_order


def assert_holds_the_originals(splits, name):
    for split, images in splits.sets.items():
        from_train = split == "train" or (split == "val" and name != "tiny-imagenet")
        pixels, labels = split_of("train" if from_train else "test", HUB[name][-1])
        assert np.array_equal(images.read(0, len(images)), pixels[splits.parts[split].rows])
        assert np.array_equal(images.labels, labels[splits.parts[split].rows])


@pytest.mark.parametrize(
    ("name", "sizes"),
    {"cifar10": [48, 12, 20], "cifar100": [57, 3, 20], "svhn": [48, 12, 20], "tiny-imagenet": [60, 10, 10]}.items(),
)
def test_hub_layouts_load_with_the_papers_splits(tmp_path, name, sizes):
    root = write_hub_layout(tmp_path / "data [1]", name)
    before, splits = contents(root), load(name, root)
    assert [len(images) for images in splits.sets.values()] == sizes
    assert_holds_the_originals(splits, name)
    rest = "test" if name == "tiny-imagenet" else "train"
    assert not set(splits.parts["val"].rows) & set(splits.parts[rest].rows)
    assert contents(root) == before
    assert load(name, root / name).sets["test"].digest == splits.sets["test"].digest


def test_images_are_decoded_once(tmp_path):
    first = load("cifar10", write_hub_layout(tmp_path, "cifar10"), cache_dir=tmp_path / "cache")
    files = {path: path.stat().st_ino for path in tmp_path.glob("cache/images/*.npy")}
    assert load("cifar10", tmp_path, cache_dir=tmp_path / "cache").sets["train"].digest == first.sets["train"].digest
    assert {path: path.stat().st_ino for path in tmp_path.glob("cache/images/*.npy")} == files != {}


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_torchvisions_files_load_unchanged(tmp_path, name):
    before = contents(write_torchvision_layout(tmp_path, name))
    assert_holds_the_originals(load(name, tmp_path), name)
    assert contents(tmp_path) == before


def test_the_cifar_archive_loads_without_unpacking(tmp_path):
    folder = write_torchvision_layout(tmp_path / "source", "cifar10") / "cifar-10-batches-py"
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    assert_holds_the_originals(load("cifar10", tmp_path), "cifar10")


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_torchvision_layout(tmp_path, "cifar10") / "cifar-10-batches-py/test_batch").write_bytes(
        pickle.dumps(Payload())
    )
    assert re.search(r"asks to run \w+.mkdir", refused("cifar10", "--data-dir", tmp_path))
    assert not (tmp_path / "ran").exists()


def test_tiny_imagenet_is_the_same_zipped_and_unpacked(tmp_path):
    archive = write_tiny_imagenet_zip(tmp_path / "any name.zip")
    with zipfile.ZipFile(archive) as file:
        file.extractall(tmp_path / "unpacked")
    shutil.copy(archive, tmp_path / "tiny-imagenet-200.zip")
    for place in (archive, tmp_path, tmp_path / "unpacked", tmp_path / "unpacked/tiny-imagenet-200"):
        splits = load("tiny-imagenet", place)
        assert splits.classes == ("n03", "n01", "n02")
        assert [np.bincount(images.labels).tolist() for images in splits.sets.values()] == [[6] * 3, [3] * 3, [3] * 3]
        assert all(np.array_equal(own.read(0, 99).mean((1, 2, 3)), 50 * own.labels) for own in splits.sets.values())
        assert not splits.val_from_train


@pytest.mark.parametrize(
    ("name", "write", "file"),
    [
        ("cifar10", write_hub_layout, "cifar10/plain_text/train-00001-of-00002.parquet"),
        ("cifar10", write_torchvision_layout, "cifar-10-batches-py/data_batch_3"),
        ("svhn", write_torchvision_layout, "test_32x32.mat"),
        (
            "tiny-imagenet",
            lambda root, _: write_tiny_imagenet_zip(root / "tiny-imagenet-200.zip"),
            "tiny-imagenet-200.zip",
        ),
    ],
)
def test_a_file_that_is_cut_off_is_named(tmp_path, name, write, file):
    write(tmp_path, name)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:1000])
    assert re.search(f"Cannot read .*{file.split('/')[0]}", refused(name, "--data-dir", tmp_path))


def test_a_missing_shard_is_not_passed_over(tmp_path):
    (write_hub_layout(tmp_path, "cifar10") / "cifar10/plain_text/train-00001-of-00002.parquet").unlink()
    assert "lacks shard 1" in refused("cifar10", "--data-dir", tmp_path)


def test_one_data_set_is_never_taken_for_another(tmp_path):
    assert "svhn is not in" in refused("svhn", "--data-dir", write_hub_layout(tmp_path, "cifar10") / "cifar10")


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.floats(0, 1), st.integers(0, 9))
def test_every_prefix_of_the_order_is_stratified(counts, share, seed):
    labels = np.repeat(range(len(counts)), counts)
    order = stratified_order(labels, seed)
    assert sorted(order) == list(range(len(labels)))
    taken = np.bincount(labels[order[: round(share * len(labels))]], minlength=len(counts))
    assert np.abs(taken - taken.sum() * np.array(counts) / len(labels)).max() <= len(counts) / 2


def test_limit_is_stratified_and_the_split_has_its_own_seed():
    one, other = load("demo", None, limit=90), load("demo", None, limit=90, split_seed=1)
    assert all(np.bincount(images.labels).tolist() == [10] * 9 for images in one.sets.values())
    assert one.sets["val"].digest == load("demo", None, limit=90).sets["val"].digest != other.sets["val"].digest


def test_the_demo_sample_is_small_and_as_the_catalogue_says():
    assert DEMO_SAMPLE.stat().st_size < 4_000_000
    assert tuple(len(images) for images in load("demo", None).sets.values()) == DATASETS["demo"].sizes


def test_default_sets_that_are_not_at_hand_are_named_and_the_rest_is_reported(tmp_path):
    data, run = write_hub_layout(write_hub_layout(tmp_path / "data", "cifar10"), "cifar100"), tmp_path / "run"
    run_tst("train-base", "--model", "cnn", "--epochs", 1, "--data-dir", data, "--out", run)
    warnings = run_tst("evaluate", run, "--resamples", 100).stderr
    assert "svhn is left out" in warnings
    assert "--shift official to download" in warnings
    assert {key[3] for key in results(run)} == {"train", "val", "test", "ood", "ood/cifar100"}

    other = write_torchvision_layout(tmp_path / "other", "cifar10")
    batch = other / "cifar-10-batches-py/test_batch"
    batch.write_bytes(pickle.dumps(pickle.loads(batch.read_bytes()) | {"labels": [0] * 20}, 2))
    assert "not the one that" in refusal("evaluate", run, *QUICK_EVALUATION, "--data-dir", other)


def test_a_data_set_without_a_hub_id_is_read_from_its_files_or_missed(monkeypatch):
    monkeypatch.setitem(DATASETS, "mine", DatasetSpec())
    with pytest.raises(TstError, match="mine is not on the Hub"):
        sources_of("mine")
