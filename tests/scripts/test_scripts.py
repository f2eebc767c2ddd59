"""The three scripts are the program: a copy runs its own loop, and every command runs the originals."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from forked import Script
from helpers import QUICK_EVALUATION, QUICK_HEAD, ROOT, TINY, finish, results, run_tst, same_tensors, start
from safetensors.torch import load_file

from tst_utils.scripts import evaluate, train_base, train_head

BASE = (*TINY, "--limit", 64, "--epochs", 1, "--optimizer", "sgd")


def run_edited(script, folder, old, new, *words):
    text = (ROOT / script).read_text()
    assert text.count(old) == 1
    (copy := folder / f"my_{script}").write_text(text.replace(old, new))
    return Script(copy, *words, cwd=folder).finish()


def test_the_commands_run_the_files_in_the_root():
    files = [Path(script.__file__) for script in (train_base, train_head, evaluate)]
    assert files == [ROOT / name for name in ("train_base.py", "train_head.py", "evaluate.py")]


@pytest.mark.slow
def test_a_copy_of_each_script_runs_with_its_edit(tmp_path):
    run, plain = tmp_path / "run", tmp_path / "plain"
    # Twice the loss is twice the rate, for SGD without decay.
    run_edited("train_base.py", tmp_path, "losses.sum() *", "2 * losses.sum() *", *BASE, "--lr", 0.02, "--out", run)
    run_tst("train-base", *BASE, "--lr", 0.04, "--out", plain)
    same_tensors(run / "model.safetensors", plain / "model.safetensors", 1e-6)

    frozen = "trainer.optimizer.step()", "trainer.stack.classifier.bias.data.fill_(7)"
    run_edited("train_head.py", tmp_path, *frozen, "--base", run, *QUICK_HEAD)
    assert torch.all(load_file(run / "heads/tst-z8/seed-1.safetensors")["classifier.bias"] == 7)

    first_two = "for predictor in predictors]", "for predictor in predictors[:2]]"
    assert "Report:" in run_edited("evaluate.py", tmp_path, *first_two, run, *QUICK_EVALUATION)
    assert {key[0] for key in results(run)} == {"base", "temperature"}


@pytest.mark.parametrize("script", ["train_base.py", "train_head.py", "evaluate.py"])
def test_a_scripts_help_loads_no_torch(script, tmp_path):
    shutil.copy(ROOT / script, tmp_path)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was loaded')")
    assert "--cache-dir" in finish(start(sys.executable, tmp_path / script, "--help")).stdout
