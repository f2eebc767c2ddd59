import os
import pty
import sys
import termios

import pytest
from helpers import ROOT, TINY, finish, refusal, start

from tst_utils.cli.commands import COMMANDS
from tst_utils.cli.parsing import parse
from tst_utils.config.names import format_seeds, parse_seeds
from tst_utils.config.stages import BaseConfig, EvalConfig


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train-base --epoch 3", "Did you mean --epochs?"),
        ("train-base --model resnet-50", "Did you mean 'resnet50'?"),
        ("train-base --model wrn-27-10", "depth must be"),
        ("train-base --dataset cifar-10", "Did you mean 'cifar10'?"),
        ("train-base --dataset /no/such/folder", "does not exist"),
        ("train-base --select acuracy", "Did you mean 'accuracy'?"),
        ("train-base --lr 0", "--lr must be above 0"),
        ("train-base --lr nan", "--lr must be a finite number"),
        ("train-base --lr", "--lr"),
        ("train-base --epochs many", "--epochs"),
        ("train-base --epochs 0", "needs --init-weights"),
        ("train-base --batch-size -1", "--batch-size must be at least 1"),
        ("train-base --label-smoothing 1", "below 1"),
        ("train-base --data-dir /no/such/folder", "/no/such/folder does not exist"),
        ("train-base --config /no/such.yaml", "/no/such.yaml does not exist"),
        ("train-head", "--base"),
        ("train-head --base nowhere", "nowhere is not a run"),
        ("train-head --base x --layers 2", "1, 3, 4"),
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


def test_an_unreachable_hub_says_how_to_use_data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "Pass --data-dir DIR, where DIR has cifar10/plain_text/train-*.parquet" in refusal(
        "train-base", "--out", tmp_path / "run"
    )


def test_flags_win_over_a_config_file_and_take_either_spelling(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("lr: 1e-3\nbatch-size: 8\nseed: 5\ncompile: true\naugment: off\n")
    config = parse(BaseConfig, ["--seed=7", "--config", str(file), "--weight_decay", "0.1", "--no-compile"], "")
    assert config == BaseConfig(lr=0.001, batch_size=8, seed=7, weight_decay=0.1, augment="off")
    file.write_text("run: stored\nmc_samples: [2, 3]\nood: svhn\n")
    assert parse(EvalConfig, ["--config", str(file)], "") == EvalConfig(run="stored", mc_samples=(2, 3), ood=("svhn",))
    assert parse(EvalConfig, ["--config", str(file), "other"], "").run.name == "other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("epochs: 1.5", "whole number"),
        ("lr: 1\nlr: 2", "given twice"),
        ("lr: [", "not valid YAML"),
        ("- lr", "name: value"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_faulty_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    assert message in refusal("train-base", "--config", tmp_path / "settings.yaml")


def test_seeds_are_numbers_and_ranges():
    assert parse_seeds(["7,0-2", "2"]) == (0, 1, 2, 7)
    assert format_seeds([7, 0, 1, 2]) == "0-2,7"


def test_help_and_mistakes_load_no_heavy_library():
    program = f"""
import sys
from tst_utils.cli import run_command
for name in {list(COMMANDS)}:
    assert run_command(name, ["--no-such-flag"], "tst") == 2
    try:
        run_command(name, ["--help"], "tst")
    except SystemExit as stop:
        assert not stop.code
for words in (["train-base", "--dataset", "cifar"], ["train-head", "--base", "nowhere"], ["evaluate", "nowhere"]):
    assert run_command(words[0], words[1:], "tst") == 2
assert not {{"torch", "numpy", "datasets", "matplotlib"}} & set(sys.modules)
"""
    assert "--latent-dim" in finish(start(sys.executable, "-c", program)).stdout


def test_help_starts_with_the_commands_own_flags(capsys):
    with pytest.raises(SystemExit):
        parse(COMMANDS["calibrate"][0], ["--help"], "tst calibrate")
    text = capsys.readouterr().out
    assert text.index("--model") < text.index("--out") < text.index("--cache-dir")


@pytest.mark.parametrize("script", ["train_base.py", "train_head.py", "evaluate.py"])
def test_scripts_exit_with_status_2_and_no_traceback(script):
    assert finish(start(sys.executable, script, "--wrong"), 2).stderr == "error: Unknown flag --wrong. See --help.\n"


def test_import_evaluate_from_the_projects_root_gives_the_library():
    program = "import evaluate; from evaluate import Metric; print(evaluate.__file__)"
    assert finish(start(sys.executable, "-c", program)).stdout.strip() != str(ROOT / "evaluate.py")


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
