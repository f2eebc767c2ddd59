import os
import pty
import re
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, call_tst, finish, refusal, run_tst, start

from tst_utils.cli import parse
from tst_utils.cli.commands import COMMANDS
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import format_seeds, parse_seeds
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train-base --epoch 3", "Did you mean --epochs?"),
        ("score --jsno a.csv", "Did you mean --json?"),
        ("train-base --select acuracy", "Did you mean 'accuracy'?"),
        ("train-base --epochs many", "--epochs must be a whole number"),
        ("train-head --base x --layers 2", "1, 3, 4"),
        ("train-base --model resnet-50", "Did you mean 'resnet50'?"),
        ("train-base --model wrn-27-10", "depth must be"),
        ("train-base --dataset cifar-10", "Did you mean 'cifar10'?"),
        ("train-base --dataset /no/such/folder", "does not exist"),
        ("train-base --lr 0", "--lr must be above 0"),
        ("train-base --lr nan", "--lr must be a finite number"),
        ("train-base --epochs 0", "needs --init-weights"),
        ("train-base --batch-size -1", "--batch-size must be at least 1"),
        ("train-base --label-smoothing 1", "below 1"),
        ("train-base --data-dir /no/such/folder", "/no/such/folder does not exist"),
        ("train-base --config /no/such.yaml", "/no/such.yaml does not exist"),
        ("train-head --base nowhere", "nowhere is not a run"),
        ("train-head --base x --seeds 9-0", "rising ranges"),
        ("train-head --base x --method vtts", "Did you mean 'vtst'?"),
        ("train-base --loss idea.py", "FILE.py:NAME"),
        ("train-base --loss idea.py:brier", "idea.py does not exist"),
        ("calibrate --out x", "--model with --data, or --predictions"),
        ("calibrate --predictions x.npz --shift-aware --out x", "--shift-aware is for a model with images"),
        ("train-head --base x --name ../up", "cannot name a head"),
        ("train-head --base x --name temperature", "another row"),
        ("evaluate x --mc-samples 0", "at least 1"),
        ("evaluate x --bins 0", "--bins must be at least 1"),
        ("evaluate x --ood none svhn", "does not mix"),
        ("study fokal", "Did you mean 'focal'?"),
        ("calibrate --model microsoft/resnet-50 --data demo --out x", "Did you mean hf:microsoft/resnet-50?"),
        ("predict x y --error-rate None", "--error-rate must be a finite number"),
        ("export x", "--onnx FILE"),
        ("predict x", "image"),
        ("evalute", "Did you mean 'evaluate'?"),
    ],
)
def test_a_mistake_gets_a_line_or_two_and_leaves_nothing_behind(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = refusal(*words.split())
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("words", "message"), [("train-base --lr", "--lr"), ("train-head", "--base")])
def test_a_missing_flag_or_value_is_named(words, message):
    result = call_tst(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_an_unreachable_hub_says_how_to_use_data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "pass --data-dir DIR, where DIR has cifar10/plain_text/train-*.parquet" in refusal(
        "train-base", "--out", tmp_path / "run"
    )


def test_flags_win_over_a_config_file_and_take_either_spelling(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("lr: 1e-3\nbatch-size: 8\nseed: 5\ncompile: true\naugment: off\n")
    config = parse(BaseConfig, ["--seed=7", "--config", str(file), "--weight_decay", "0.1", "--no-compile"], "")
    assert config == BaseConfig(lr=0.001, batch_size=8, seed=7, weight_decay=0.1, augment="off")
    assert parse(BaseConfig, ["--config", str(file), "--lr", "None"], "").lr is None
    assert parse(HeadConfig, ["--base", "7", "--layers", "4", "--seeds", "3"], "") == HeadConfig(
        base="7", layers=4, seeds=("3",)
    )
    file.write_text("run: stored\nmc_samples: [2, 3]\nood: svhn\n")
    assert parse(EvalConfig, ["--config", str(file)], "") == EvalConfig(run="stored", mc_samples=(2, 3), ood=("svhn",))
    assert parse(EvalConfig, ["--config", str(file), "other"], "").run.name == "other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("epochs: 1.5", "--epochs must be a whole number"),
        ("epochs: true", "--epochs must be a whole number"),
        ("lr: yes", "--lr must be a finite number"),
        ("dataset: 1.10", "--dataset must be text"),
        ("out: [a]", "--out must be a path"),
        ("value_range: [0, on]", "--value-range must be a finite number"),
        ("select: acuracy", "Did you mean 'accuracy'"),
        ("lr: 1\nlr: 2", "given twice"),
        ("lr: [", "not valid YAML"),
        ("- lr", "name: value"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_faulty_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    assert message in refusal("train-base", "--config", tmp_path / "settings.yaml")


def test_python_callers_may_give_numpy_values_and_none_for_no_promise():
    given = {"latent_dims": np.array([8, 8, 16]), "members": np.int64(2), "ood": "svhn", "error_rate": None}
    config = CalibrateConfig.from_dict(given | {"model": "hf:x", "data": "not UTF-8 \udcff", "out": "~"})
    assert (config.latent_dims, config.members, config.ood, config.out) == ((8, 16), 2, ("svhn",), Path.home())
    assert config.promise().is_empty


def test_seeds_are_numbers_and_ranges():
    assert parse_seeds(["7,0-2", "2"]) == (0, 1, 2, 7)
    assert format_seeds([7, 0, 1, 2]) == "0-2,7"


def test_help_and_mistakes_load_no_heavy_library():
    program = f"""
import sys
from tst_utils.cli import run_command
for name in {list(COMMANDS)}:
    assert run_command(name, ["--no-such-flag"], "tst") == 2
    assert run_command(name, ["--help"], "tst") == 0
assert "pydantic" not in sys.modules
for words in (["train-base", "--dataset", "cifar"], ["train-head", "--base", "nowhere"], ["evaluate", "nowhere"]):
    assert run_command(words[0], words[1:], "tst") == 2
assert not {{"torch", "numpy", "datasets", "matplotlib"}} & set(sys.modules)
"""
    assert "--latent-dim" in finish(start(sys.executable, "-c", program)).stdout


def test_help_starts_with_the_flags_that_most_people_need_and_groups_the_others():
    first, others = run_tst("calibrate", "--help", status=0).stdout.split("calibration options")
    assert first.index("--model") < first.index("--out") < first.index("--error-rate")
    assert others.index("data options") < others.index("--limit") < others.index("machine options")
    assert "Use a seeded" in others
    assert "sample spans" in " ".join(re.findall(r"\w+", others))


@pytest.mark.parametrize("script", ["train_base.py", "train_head.py", "evaluate.py"])
def test_scripts_exit_with_status_2_and_no_traceback(script):
    assert finish(start(sys.executable, script, "--wrong"), 2).stderr == "error: Unknown flag --wrong. See --help.\n"


@pytest.mark.slow
def test_import_evaluate_from_the_projects_root_gives_the_library():
    program = "import evaluate; from evaluate import Metric; print(evaluate.__file__)"
    assert finish(start(sys.executable, "-c", program)).stdout.strip() != str(ROOT / "evaluate.py")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 150))
    words = "train_base.py", *TINY, "--limit", 40, "--epochs", 2, "--out", tmp_path
    process = start(sys.executable, *words, stderr=writer)
    assert "kept epoch" in finish(process).stdout
    shown = os.read(reader, 65536).decode(errors="replace")
    assert "base 100% |█" in shown
    assert "<00:00, epoch 2/2" in shown
    assert " left" not in shown


def test_the_time_left_leaves_out_a_slow_start(monkeypatch, capsys):
    from tst_utils import console

    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    bar = console.Progress("base", 12, 0, None)
    for seconds in (50, 5):
        bar.advance()
        clock[0] += seconds
        bar.report("epoch")
    assert capsys.readouterr().err.endswith("base: epoch, 50 s left\n")
