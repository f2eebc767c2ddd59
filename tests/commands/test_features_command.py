import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, refusal, run_tst, write_class_folders

import tst_utils
from tst_utils.training.run import Run


def written(tmp_path, *words):
    run_tst("features", *words, "--out", tmp_path / "arrays.npz")
    return dict(np.load(tmp_path / "arrays.npz"))


def test_a_runs_own_split_scores_as_it_did_in_training(stored_run, tmp_path):
    arrays = written(tmp_path, stored_run, "--split", "val")
    assert {name: len(values) for name, values in arrays.items()} == {"classes": 9} | dict.fromkeys(
        ["features", "logits", "labels", "paths"], 300
    )
    scored = json.loads(run_tst("score", tmp_path / "arrays.npz", "--json").stdout)
    assert scored["nll"] == pytest.approx(Run.open(stored_run).result.validation["nll"], rel=1e-5)
    assert [path[:11] for path in written(tmp_path, stored_run, "--limit", 2)["paths"]] == ["demo (test)"] * 2


def test_each_row_is_that_of_its_path_with_the_models_own_label(stored_run, tmp_path):
    images = write_class_folders(tmp_path / "images", 4)
    arrays, model = written(tmp_path, stored_run, "--data", images), tst_utils.load(stored_run)
    backbone, pixels = (
        Run.open(stored_run).load_backbone(),
        torch.tensor(np.stack([model.preprocess(path) for path in arrays["paths"].tolist()])),
    )
    np.testing.assert_allclose(arrays["features"], backbone.features(pixels).detach(), atol=1e-4)
    np.testing.assert_allclose(arrays["logits"], backbone(pixels).detach(), atol=1e-4)
    assert arrays["classes"][arrays["labels"]].tolist() == [Path(path).parent.name for path in arrays["paths"]]

    assert written(tmp_path, stored_run, "--data", images / "Coat").keys() == {"features", "logits", "paths", "classes"}
    (images / "Coat").rename(images / "Giraffe")
    arrays = written(tmp_path, stored_run, "--data", images)
    assert ("logits" in arrays, arrays["classes"][arrays["labels"][0]]) == (False, "Giraffe")


def test_a_calibrated_model_gives_its_calibrated_logits(tmp_path):
    stored = ROOT / "tests/stored/v1"
    (tmp_path / "flat").mkdir()
    shutil.copy(stored / "image.png", tmp_path / "flat")
    logits = written(tmp_path, stored / "model-head", "--data", tmp_path / "flat")["logits"]
    expected = json.loads((stored / "answers.json").read_text())["model-head"]["probabilities"]
    np.testing.assert_allclose(torch.tensor(logits[0]).softmax(0), list(expected.values()), atol=1e-5)


def test_what_cannot_be_written_is_refused(run, tmp_path):
    stored, out = ROOT / "tests/stored/v1", ("--out", tmp_path / "arrays.npz")
    assert "with --data" in refusal("features", stored / "model-head", *out)
    assert "stored as ONNX" in refusal("features", stored / "model-onnx", "--data", "demo", *out)
    assert "part of a run" in refusal("features", run, "--out", run / "split.npz")
    assert "part of a run" in refusal("features", run, "--out", run / "seen.npz")
    assert ".npz file" in refusal("features", run, "--out", tmp_path / "arrays.csv")
