"""Kills and full disks. TST_KILLS=10 gives the long form."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest
from forked import Script
from helpers import LAUNCH, QUICK_HEAD, TINY, run_tst, same_tensors, start, tensorboard_steps

from tst_utils.training.checkpoint import checkpoint_info

KILLS = int(os.environ.get("TST_KILLS", "2"))
EPOCHS = 5 * KILLS + 5
RECIPE = ("--augment", "on", "--schedule", "cosine", "--lr", 0.01, "--epochs", EPOCHS)
BASE = (*TINY, "--model", "wrn-10-1", "--limit", 64, *RECIPE)
HEAD = (*QUICK_HEAD, "--method", "vtst", "--seeds", "0-2", "--batch-size", 8, "--epochs", EPOCHS)


def interrupt(words, number, moment):
    """Let two epochs finish, then send the signal at that share of the next. Returns the rest of the output."""
    script, times = Script(*words), []
    for line in script.output:
        times += [time.monotonic()] * (": epoch" in line)
        if len(times) == 2:
            time.sleep(moment * (times[1] - times[0]))
            os.kill(script.process.pid, number)
            break
    return script.finish(-number if number == signal.SIGKILL else 128 + number)


def kill_and_resume(*words):
    moments = random.Random(0)
    for _ in range(KILLS):
        interrupt((*words, "--checkpoint-minutes", 0.001), signal.SIGKILL, moments.random())
    Script(*words).finish()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    run_tst("train-base", *BASE, "--out", run)
    return run


def assert_as_if_unbroken(run, unbroken):
    for name in ("model.safetensors", "checkpoint.safetensors"):
        same_tensors(run / name, unbroken / name)
    assert tensorboard_steps(run / "tensorboard/base") == list(range(1, EPOCHS + 1))
    assert not list(run.rglob("*.partial"))


def test_killed_training_ends_with_identical_weights(unbroken, tmp_path):
    kill_and_resume("train_base.py", *BASE, "--out", tmp_path)
    assert_as_if_unbroken(tmp_path, unbroken)


@pytest.mark.slow
def test_killed_heads_end_with_identical_weights(run):
    run_tst("train-head", "--base", run, *HEAD, "--name", "unbroken")
    kill_and_resume("train_head.py", "--base", run, *HEAD, "--name", "killed")
    for name in ("checkpoints/from-seed-0", "seed-0", "seed-1", "seed-2"):
        same_tensors(run / f"heads/killed/{name}.safetensors", run / f"heads/unbroken/{name}.safetensors")
    for seed in range(3):
        assert tensorboard_steps(run / f"tensorboard/heads/killed/seed-{seed}") == list(range(1, EPOCHS + 1))


@pytest.mark.slow
def test_signals_and_a_failed_write_end_in_one_line_and_lose_nothing(unbroken, tmp_path):
    words = "train_base.py", *BASE, "--out", tmp_path
    for number in (signal.SIGINT, signal.SIGTERM):
        error = interrupt(words, number, 0.3)
        assert "Stopped." in error
        assert "Traceback" not in error
    # The checkpoint outgrows this limit after its epoch's events are written, as on a disk that fills up.
    last_line = Script(*words, most_file_bytes=200_000).finish(2).splitlines()[-1]
    assert "checkpoint.safetensors. Free some space" in last_line
    run_tst("train-base", *BASE, "--out", tmp_path)
    assert_as_if_unbroken(tmp_path, unbroken)


@pytest.mark.parametrize("config", ["cpu", "cpu_2proc"])
@pytest.mark.slow
def test_stopping_the_launcher_or_one_of_its_processes_saves_a_checkpoint(tmp_path, config):
    words = "train_base.py", *TINY, "--limit", 200, "--epochs", 10_000, "--out", tmp_path
    launcher = start(*LAUNCH, "--config_file", f"accelerate_configs/{config}.yaml", *words)
    next(line for line in launcher.stderr if ": epoch 3/" in line)
    workers = psutil.Process(launcher.pid).children()
    try:
        (launcher if config == "cpu" else workers[-1]).terminate()
        assert "Stopped." in launcher.communicate(timeout=120)[1]
    finally:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
    assert checkpoint_info(tmp_path / "checkpoint.safetensors")["epoch"] >= 3
