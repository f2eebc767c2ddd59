import dataclasses
import json
import re
import shutil

import pytest
from helpers import ROOT, refusal

import tst_utils
from tst_utils import limits
from tst_utils.cli import parse
from tst_utils.cli.commands import COMMANDS
from tst_utils.config.stages import HeadConfig
from tst_utils.storage.formats import parse_yaml

CALIBRATE = "calibrate --model hf:x --data demo --out x"
DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGING = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("train-base --model wrn-1000-100", limits.WRN_PARAMETERS),
        ("train-base --model wrn-30004-1", limits.WRN_DEPTH),
        ("train-base --image-size 100000", limits.IMAGE_SIDE),
        ("train-head --base x --latent-dim 1000000", limits.LATENT_DIM),
        ("train-head --base x --method vtst --train-samples 1000000", limits.SAMPLES),
        ("train-head --base x --seeds 0-9999 10000-99999999999999999999", limits.SEEDS),
        ("train-head --base x --views 1000000000 --epochs 1000000000", limits.VIEWS),
        ("evaluate x --mc-samples 1 1000000", limits.SAMPLES),
        (f"evaluate x --mc-samples {' '.join(map(str, range(1, 200)))}", limits.CANDIDATE_VALUES),
        ("evaluate x --resamples 5000000000", limits.RESAMPLES),
        ("evaluate x --resamples 100000 --bins 1000", limits.RESAMPLED_BINS),
        (f"{CALIBRATE} --latent-dims 32 1000000", limits.LATENT_DIM),
        (f"{CALIBRATE} --members 1000000", limits.MEMBERS),
        (f"{CALIBRATE} --members 100 --latent-dims 4096", limits.ENSEMBLE_SIZE),
        ("study cnn --model wrn-1000-100", limits.WRN_PARAMETERS),
        ("study cnn --set head.latent_dim=1000000", limits.LATENT_DIM),
        ("study cnn --set evaluation.resamples=5000000000", limits.RESAMPLES),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_setting_past_its_limit_is_refused_by_name(words, limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"over the limit of {limit}." in refusal(*words.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "train-base --model wrn-106-16 --image-size 1024",
        "train-base --model wrn-1204-1",
        "train-head --base x --method vtst --latent-dim 2048 --train-samples 100 --seeds 0-999 --views 600",
        "evaluate x --mc-samples 1 10 100 1000 --resamples 100000 --bins 100",
        f"{CALIBRATE} --members 20 --latent-dims 512 2048",
    ],
)
def test_large_settings_that_people_use_pass(words):
    command, *flags = words.split()
    assert isinstance(parse(COMMANDS[command][0], flags, "tst"), COMMANDS[command][0])


def test_the_python_api_has_the_same_limits_and_stored_settings_have_none(tmp_path):
    with pytest.raises(tst_utils.TstError, match=str(limits.MEMBERS)):
        tst_utils.calibrate("hf:x", "demo", tmp_path, members=10**6)
    with pytest.raises(tst_utils.TstError, match=str(limits.IMAGE_SIDE)):
        tst_utils.Preprocessing.of(10**5, [0] * 3, [1] * 3)
    assert HeadConfig.from_dict({"base": "run", "latent_dim": 5000}).latent_dim == 5000


@pytest.mark.parametrize(
    ("change", "limit"),
    [({"hidden_size": 10**6}, limits.PRETRAINED_PARAMETERS), ({"num_hidden_layers": 10**5}, limits.PRETRAINED_TENSORS)],
)
def test_a_pretrained_model_past_a_limit_is_refused_before_it_takes_memory(tiny_vit, tmp_path, change, limit):
    file = shutil.copytree(tiny_vit, tmp_path / "vit") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert str(limit) in refusal("calibrate", "--model", f"hf:{file.parent}", "--data", "demo", "--out", tmp_path / "m")


def test_a_studys_grid_and_includes_are_counted_before_they_are_written_out(tmp_path):
    grid = {name: list(range(1, 31)) for name in ("latent_dim", "epochs", "batch_size", "views", "patience")}
    (tmp_path / "grid.yaml").write_text(json.dumps({"bases": {"a": {}}, "heads": [grid]}))
    assert str(limits.STUDY_HEADS) in refusal("study", tmp_path / "grid.yaml", "--dry-run")
    (tmp_path / "0.yaml").write_text("bases: {a: {}}")
    for level in range(1, 30):
        (tmp_path / f"{level}.yaml").write_text(f"include: [{level - 1}.yaml, {level - 1}.yaml]")
    assert str(limits.STUDY_FILES) in refusal("study", tmp_path / "29.yaml", "--dry-run")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (DOUBLING, limits.YAML_VALUES),
        (MERGING, limits.YAML_VALUES),
        ("a: &a [*a]", limits.YAML_VALUES),
        ("a: " + "[" * 5000, limits.YAML_DEPTH),
    ],
    ids=["aliases", "merges", "endless", "deep"],
)
def test_yaml_that_expands_without_end_is_refused_wherever_it_is_read(tmp_path, text, limit):
    for name in ("file.yaml", "config.yaml", "calibrated.yaml"):
        (tmp_path / name).write_text(text)
    for words in (
        ("train-base", "--config", tmp_path / "file.yaml"),
        ("study", tmp_path / "file.yaml"),
        ("study", "cnn", "--set", f"base.lr={text}"),
        ("evaluate", tmp_path),
        ("predict", tmp_path, ROOT / "tests/stored/v1/image.png"),
    ):
        assert str(limit) in refusal(*words)


def test_ordinary_anchors_and_merges_work_and_a_huge_file_is_not_parsed(tmp_path):
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "")["b"] == {"x": 1, "y": 3}
    (tmp_path / "huge.yaml").write_text("# " * limits.YAML_BYTES.most)
    assert str(limits.YAML_BYTES) in refusal("train-base", "--config", tmp_path / "huge.yaml")


def test_the_reference_lists_every_limit():
    listed = re.findall(r"^\| ([\d,]+) \| ([^|]*) \|", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    every = [dataclasses.astuple(limit) for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [(int(most.replace(",", "")), unit) for most, unit in listed] == every
