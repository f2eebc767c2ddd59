"""Downloads from a Hub on loopback."""

import io
import json
import tarfile

import datasets
import numpy as np
import pytest
from helpers import LAUNCH_TWO, encode, finish, random_images, refusal, results, run_tst, start
from layouts import pixels_of, refused, sources_of, write_hub_layout

from tst_utils.data.splits import DatasetLoader

CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: small/test-*}
  - {split: extra, path: small/extra-*}
- config_name: large
  data_files:
  - {split: train, path: large/train-*}
---
"""
TRAIN_AND_TEST = ["small/test-0.parquet", "small/train-0.parquet"]


def write_parquet(path, pixels):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["b", "a"])})
    columns = {
        "image": [{"bytes": encode(image), "path": None} for image in pixels],
        "label": np.arange(len(pixels)) % 2,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        datasets.Dataset.from_dict(columns, features).to_parquet(file)


@pytest.fixture
def pets(hub, tmp_path):
    """A repository with two configurations, under a name that no other test has fetched."""
    for seed, name in enumerate(("small/train", "small/test", "small/extra", "large/train")):
        write_parquet(tmp_path / f"pets/{name}-0.parquet", random_images(20, 8, seed))
    (tmp_path / "pets/README.md").write_text(CARD)
    hub.publish(name := f"someone/{tmp_path.name}", tmp_path / "pets")
    return name


def test_a_hub_id_names_a_configuration_and_only_its_used_splits_are_fetched(hub, pets, tmp_path, capsys):
    sources = sources_of(f"{pets}:small")
    assert hub.fetched() == TRAIN_AND_TEST
    assert "Leaving out extra" in capsys.readouterr().err
    assert sources["test"].classes == ("b", "a")
    assert np.array_equal(pixels_of(sources["test"]), random_images(20, 8, 1))
    assert np.array_equal(pixels_of(sources_of(f"{pets}:large")["train"]), random_images(20, 8, 3))
    for name in (pets, f"{pets}:tiny"):
        assert f"{pets}:small, {pets}:large" in refused(name)


def test_an_ood_set_fetches_its_last_split_alone(hub, pets, tmp_path):
    assert np.array_equal(pixels_of(DatasetLoader().ood_source(f"{pets}:small")), random_images(20, 8, 1))
    assert hub.fetched() == ["small/test-0.parquet"]


def test_a_hub_id_serves_while_the_hub_is_down_and_a_change_there_is_noticed(hub, pets, tmp_path):
    words = "train-base", "--model", "cnn", "--dataset", f"{pets}:small", "--epochs", 1, "--out", tmp_path / "run"
    run_tst(*words)
    hub.fail("", 403, times=99)
    repeated = run_tst(*words).stderr
    assert "already trained" in repeated
    assert hub.fetched() == TRAIN_AND_TEST
    hub.faults.clear()
    write_parquet(tmp_path / "pets/small/train-0.parquet", random_images(20, 8, 9))
    hub.publish(pets, tmp_path / "pets")
    assert "have changed" in refusal(*words)


@pytest.mark.parametrize(("suffix", "label"), [("cls", "{}"), ("json", '{{"label": {}}}')])
def test_a_webdataset_repository_loads(hub, tmp_path, suffix, label):
    for seed, split in enumerate(("train", "validation")):
        with tarfile.open(tmp_path / f"{split}-0000.tar", "w") as archive:
            for number, image in enumerate(random_images(6, 8, seed)):
                for name, data in {"png": encode(image), suffix: label.format(number % 3).encode()}.items():
                    member = tarfile.TarInfo(f"{number:03}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    hub.publish(f"someone/{suffix}-wds", tmp_path)
    source = sources_of(f"someone/{suffix}-wds")["val"]
    assert (source.classes, source.labels.tolist()) == (("0", "1", "2"), [0, 1, 2] * 2)
    assert np.array_equal(pixels_of(source), random_images(6, 8, 1))


def test_a_repository_of_class_folders_loads(hub, tmp_path):
    pixels = random_images(4, 8)
    for image, name in zip(pixels, ("train/cat", "train/dog", "test/cat", "test/dog"), strict=True):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(encode(image))
    hub.publish("someone/folders", tmp_path)
    hub.repositories["someone/folders"]["README.md"] = b"Cats and dogs."
    source = sources_of("someone/folders")["test"]
    assert source.classes == ("cat", "dog")
    assert np.array_equal(pixels_of(source), pixels[2:])


@pytest.fixture
def svhn(hub, tmp_path):
    repository = write_hub_layout(tmp_path, "svhn") / "svhn"
    (repository / "cropped_digits/extra-00000-of-00001.parquet").write_bytes(b"a gigabyte")
    hub.publish("ufldl-stanford/svhn", repository)


def test_a_built_in_set_fetches_only_its_splits_and_then_needs_no_hub(hub, svhn):
    assert len(sources_of("svhn")["train"].labels) == 60
    assert [name.partition("/")[2][:10] for name in hub.fetched()] == ["test-00000", "train-0000", "train-0000"]
    hub.requests.clear()
    assert len(sources_of("svhn")["test"].labels) == 20
    assert not hub.requests
    assert "--data-dir" in refused("cifar10")


@pytest.mark.parametrize(("part", "status"), [("/api/", 503), ("/api/", 429), ("/api/", 0), ("GET /datasets", 404)])
def test_a_failure_of_the_hub_names_the_remedy_and_does_not_last(hub, svhn, part, status):
    hub.fail(part, status)
    assert "Run again, or pass --data-dir" in refused("svhn")
    assert len(sources_of("svhn")["test"].labels) == 20


def test_a_hub_id_that_cannot_be_fetched_names_the_remedy(hub, pets):
    hub.fail("", 403, times=99)
    assert "run again, or download its parquet files" in refused(f"{pets}:small")


TWO_PROCESSES = """
import json, sys, datasets
from tst_utils.cli import run_command
datasets.config.USE_PARQUET_EXPORT = False
for command, *words in json.loads(sys.argv[1]):
    assert run_command(command, words, "tst") == 0
"""


@pytest.mark.slow
def test_one_process_fetches_and_all_agree_on_what_is_at_hand(hub, svhn, pets, tmp_path):
    hub.publish("uoft-cs/cifar100", write_hub_layout(tmp_path, "cifar100") / "cifar100")
    hub.fail("ufldl-stanford/svhn", 403)  # Once: a second process that asked would get the set that the first did not.
    cnn, run = ["--model", "cnn", "--epochs", "1"], str(tmp_path / "run")
    commands = [
        ["train-base", *cnn, "--data-dir", str(write_hub_layout(tmp_path / "data", "cifar10")), "--out", run],
        ["evaluate", run, "--resamples", "100"],
        ["train-base", *cnn, "--dataset", f"{pets}:small", "--out", str(tmp_path / "pets run")],
    ]
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    assert "svhn is left out" in finish(start(*LAUNCH_TWO, tmp_path / "script.py", json.dumps(commands))).stderr
    assert {key[3] for key in results(tmp_path / "run")} == {"train", "val", "test", "ood", "ood/cifar100"}
    assert sum("svhn" in line for line in hub.requests) == 1
    assert hub.fetched() == ["cifar100/test-00000-of-00001.parquet", *TRAIN_AND_TEST]
