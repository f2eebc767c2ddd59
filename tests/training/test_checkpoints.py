"""When training saves its state, and that it goes on from any step as if it had never stopped."""

import os
import signal

import pytest
import torch
from helpers import QUICK_HEAD, TINY, call_tst, refusal, run_tst, same_tensors, tensorboard_steps

from tst_utils.scripts import train_base
from tst_utils.scripts.train_head import HeadTrainer
from tst_utils.training import checkpoint
from tst_utils.training.checkpoint import CheckpointSchedule, checkpoint_info
from tst_utils.training.tracking import read_curves

BASE = ("train-base", *TINY, "--limit", 100, "--augment", "on", "--schedule", "cosine", "--lr", 0.01, "--epochs", 5)
NOISY_NETWORK = """
from torch import nn

def network(classes):
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(64, classes))
"""


@pytest.fixture(autouse=True)
def agree_after_every_step(monkeypatch):
    monkeypatch.setattr(checkpoint, "MOST_STEPS_APART", 1)


@pytest.fixture
def saved(monkeypatch):
    """The epoch and step of each checkpoint."""
    places, save = [], checkpoint.save_tensors
    monkeypatch.setattr(
        checkpoint, "save_tensors", lambda *own: places.append((own[2]["epoch"], own[2].get("step"))) or save(*own)
    )
    return places


def after_calls(monkeypatch, owner, name, counts, action):
    plain, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(result := plain(*arguments))
        if len(calls) in counts:
            action(arguments)
        return result

    monkeypatch.setattr(owner, name, counted)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_checkpoints_go_by_elapsed_time(tmp_path, saved, monkeypatch):
    run_tst(*BASE, "--out", tmp_path / "quick")
    assert saved == [(1, 0), (5, 0)]
    saved.clear()
    run_tst(*BASE, "--checkpoint-minutes", 0, "--out", tmp_path / "each")
    assert saved == [(epoch, 0) for epoch in range(1, 6)]
    saved.clear()
    minutes = []
    after_calls(monkeypatch, train_base, "train_step", range(99), minutes.append)
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: 60 * len(minutes)}))
    run_tst(*BASE, "--checkpoint-minutes", 5, "--out", tmp_path / "slow")
    assert saved == [(1, 0), (2, 1), (3, 2), (4, 3), (5, 0)]


@pytest.mark.parametrize("method", ["--mixup 0.4 --augment augmix", "--loss oko --augment trivial"])
def test_a_run_with_dropout_and_batch_norm_goes_on_exactly_from_any_step(tmp_path, monkeypatch, method):
    (tmp_path / "noisy.py").write_text(NOISY_NETWORK)
    words = *BASE, *method.split(), "--model", f"py:{tmp_path}/noisy.py:network"
    run_tst(*words, "--out", tmp_path / "unbroken")
    after_calls(monkeypatch, train_base, "train_step", (2, 3, 8, 13), terminate)
    for place in ((0, 2), (0, 3), (2, 0), (3, 1)):
        assert call_tst(*words, "--out", tmp_path / "broken").returncode == 128 + signal.SIGTERM
        info = checkpoint_info(tmp_path / "broken/checkpoint.safetensors")
        assert (info["epoch"], info["step"]) == place
    assert "from epoch 3 and 1 of the next one's 4 steps" in run_tst(*words, "--out", tmp_path / "broken").stderr
    for name in ("model.safetensors", "checkpoint.safetensors"):
        same_tensors(tmp_path / "broken" / name, tmp_path / "unbroken" / name)
    one, other = (read_curves(tmp_path / name / "tensorboard/base") for name in ("broken", "unbroken"))
    assert one.pop("train/images_per_second").keys() == other.pop("train/images_per_second").keys()
    assert one == other
    assert tensorboard_steps(tmp_path / "broken/tensorboard/base") == [1, 2, 3, 4, 5]


def test_a_stop_within_the_first_epoch_leaves_the_folder_open_to_other_settings(tmp_path, monkeypatch):
    after_calls(monkeypatch, train_base, "train_step", (2,), terminate)
    call_tst(*BASE, "--out", tmp_path)
    assert "starts afresh" in run_tst(*BASE, "--model", "wrn-10-1", "--epochs", 1, "--out", tmp_path).stderr


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path, monkeypatch):
    after_calls(
        monkeypatch,
        train_base,
        "train_step",
        (6,),
        lambda given: given[1].backbone.classifier.bias.data.fill_(torch.nan),
    )
    monkeypatch.setattr(CheckpointSchedule, "is_due", True)
    assert "no longer finite in epoch 2" in refusal(*BASE, "--out", tmp_path)
    assert checkpoint_info(tmp_path / "checkpoint.safetensors")["step"] == 1


def test_a_head_saves_on_a_stop_signal_and_not_after_every_epoch(run, saved, monkeypatch):
    words = "train-head", "--base", run, *QUICK_HEAD, "--epochs", 6
    after_calls(monkeypatch, HeadTrainer, "end_epoch", (3,), terminate)
    assert call_tst(*words).returncode == 128 + signal.SIGTERM
    run_tst(*words)
    assert [epoch for epoch, _ in saved] == [1, 3, 6]


def test_a_second_ctrl_c_stops_at_once_and_the_handlers_are_put_back(monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    noted = []

    def press_thrice():
        with CheckpointSchedule(print, 0):
            for echo_seconds in (60, 60, 0):
                monkeypatch.setattr(checkpoint, "ECHO_SECONDS", echo_seconds)
                signal.raise_signal(signal.SIGINT)
                noted.append(echo_seconds)

    with pytest.raises(KeyboardInterrupt):
        press_thrice()
    assert noted == [60, 60]
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
