"""One job never overwrites another's output."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, contents, refusal, run_tst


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
