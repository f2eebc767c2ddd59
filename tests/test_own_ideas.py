"""A user's loss, head, calibrator and network, from the file that docs/extending.md shows."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_EVALUATION,
    TINY,
    contents,
    doc_blocks,
    edit_record,
    load_run,
    mean_result,
    overconfident_logits,
    refusal,
    results,
    run_tst,
    same_tensors,
)
from PIL import Image

import tst_utils
from tst_utils.evaluation.results import Evaluation
from tst_utils.plugins import Trust, load_code
from tst_utils.training.run import Run

[IDEA], [STUDY] = doc_blocks("docs/extending.md", "python"), doc_blocks("docs/extending.md", "yaml")
HEAD = "--seeds", "0-1", "--epochs", 2, "--lr", 3e-3, "--views", 1


@pytest.fixture
def idea(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "idea.py").write_text(IDEA)
    return tmp_path / "idea.py"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_pages_commands_run_and_give_each_idea_a_full_row(idea):
    base, head, evaluation = (line.split()[1:] for line in doc_blocks("docs/extending.md", "sh")[0].splitlines())
    run_tst(*base, "--limit", 600, "--batch-size", 32)
    run_tst(*head)
    run_tst(*evaluation, "--ood", "none", "--resamples", 100)
    run = idea.parent / "runs/idea"
    found = Evaluation.load(run / "evaluation.json")
    assert [(row.model, row.seeds) for row in found.rows] == [
        ("base", [1]),
        ("temperature", [1]),
        ("MatchAccuracy", [1]),
        ("dropout_head", [0, 1, 2]),
    ]
    assert all(row.mean("test", "accuracy") > 45 and row.intervals and row.versus for row in found.rows)
    assert "MatchAccuracy" in (run / "report.html").read_text()

    assert "--trust-code" in refusal("export", run, "--out", "model")
    run_tst("export", run, "--head", "idea.py:MatchAccuracy", "--out", "model", "--trust-code")
    idea.unlink()
    test, model = load_run(run).splits.sets["test"], tst_utils.load("model")  # As ONNX it needs no code.
    answers = [model.predict(Image.fromarray(pixels)).probabilities for pixels in test.read(0, 600)]
    nll = -np.log([answer[model.classes[label]] for answer, label in zip(answers, test.labels, strict=True)])
    assert nll.mean() == pytest.approx(mean_result(run, "MatchAccuracy", "test", "nll"), rel=1e-4)


def test_a_users_cross_entropy_trains_as_the_built_in_does(idea, run):
    idea.write_text("import torch\nplain = torch.nn.CrossEntropyLoss(reduction='none')")
    for name, loss in (("ours", "ce"), ("theirs", "idea.py:plain")):
        run_tst("train-base", *TINY, "--limit", 60, "--epochs", 1, "--optimizer", "sgd", "--loss", loss, "--out", name)
        run_tst(
            "train-head",
            "--base",
            run,
            *HEAD,
            "--method",
            "vtst",
            "--latent-dim",
            4,
            "--train-samples",
            2,
            "--loss",
            loss,
            "--name",
            name,
        )
    same_tensors("ours/model.safetensors", "theirs/model.safetensors", 1e-6)
    same_tensors(run / "heads/ours/seed-1.safetensors", run / "heads/theirs/seed-1.safetensors", 1e-4)


def test_a_users_head_learns_the_same_alone_in_company_and_after_a_stop(idea, run):
    words = "train-head", "--base", run, *HEAD, "--method", "idea.py:dropout_head", "--select", "last"
    run_tst(*words, "--name", "together")
    for epochs in (1, 2):
        torch.manual_seed(epochs)
        run_tst(*words, "--name", "alone", "--seeds", 1, "--epochs", epochs)
    same_tensors(run / "heads/together/seed-1.safetensors", run / "heads/alone/seed-1.safetensors")
    with pytest.raises(AssertionError):
        same_tensors(run / "heads/together/seed-0.safetensors", run / "heads/alone/seed-1.safetensors", 0.01)


def test_an_edit_meets_no_stale_head_and_a_move_is_no_edit(idea, run):
    words = "train-head", "--base", run, *HEAD, "--method"
    run_tst(*words, "idea.py:dropout_head")
    idea = idea.rename("moved.py")
    assert "already trained" in run_tst(*words, "moved.py:dropout_head").stderr
    weights = (run / "heads/dropout_head/seed-0.safetensors").read_bytes()

    edit(idea, "nn.Linear(64, classes)", "nn.Linear(63, classes)")
    assert "cannot be multiplied" in refusal(*words, "moved.py:dropout_head")
    assert (run / "heads/dropout_head/seed-0.safetensors").read_bytes() == weights
    edit(idea, "nn.Linear(features, 64)", "nn.Linear(features, 63)")
    assert "dropout_head is left out: its code" in run_tst("evaluate", run, *QUICK_EVALUATION, "--trust-code").stderr
    assert "its code has changed" in run_tst(*words, "moved.py:dropout_head").stderr
    assert next(run.glob("outdated-heads/*/dropout_head/seed-0.safetensors")).read_bytes() == weights
    run_tst("evaluate", run, *QUICK_EVALUATION, "--trust-code")
    assert ("dropout_head", "1", "", "test", "nll") in results(run)


def test_an_edit_to_a_file_that_the_loss_imports_meets_no_stale_run(idea):
    Path("knob").mkdir()
    Path("knob/__init__.py").write_text("from .values import WEIGHT")
    Path("knob/values.py").write_text("WEIGHT = 1")
    idea.write_text("import knob\ndef loss(logits, labels): return knob.WEIGHT * logits.square().sum(1)")
    words = "train-base", *TINY, "--limit", 30, "--epochs", 1, "--loss", "idea.py:loss"
    run_tst(*words)
    assert "already trained" in run_tst(*words).stderr
    edit(Path("knob/values.py"), "1", "2")
    assert "the code that --loss names has changed" in refusal(*words)
    assert "has changed since" in run_tst("evaluate", "runs/demo-cnn-loss", *QUICK_EVALUATION).stderr
    forget_loaded_code()
    stored = Run.open(Path("runs/demo-cnn-loss")).stored_code["loss"].open(Trust(everything=True))
    assert [load_code(name)(torch.ones(1, 1), None) for name in ("idea.py:loss", stored)] == [2, 1]


def test_a_head_with_batch_norm_survives_a_last_batch_of_one(idea, run):
    edit(idea, "nn.Dropout(0.2)", "nn.BatchNorm1d(64)")
    words = "--base", run, *HEAD, "--method", "idea.py:dropout_head", "--batch-size", 299
    assert "the seeds kept epochs" in run_tst("train-head", *words).stdout


def test_a_calibrator_that_draws_random_numbers_is_seeded_and_leaves_the_callers_alone(idea):
    edit(idea, "min(np.geomspace(0.1, 10, 200), key=gap)", "1 + np.random.rand() + __import__('torch').rand(1).item()")
    logits, labels = overconfident_logits(50)
    answers = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        answers.append(tst_utils.fit(logits, labels, method="idea.py:MatchAccuracy").predict_proba(logits))
        assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(*answers)


@pytest.mark.parametrize(
    ("fitted", "applied", "message"),
    [("object()", "2", "`temperature` is no number"), ("[2.0]", "len(self.temperature * 2)", "answers otherwise")],
)
def test_a_calibrator_that_would_not_come_back_the_same_is_not_stored(idea, fitted, applied, message):
    edit(idea, "min(np.geomspace(0.1, 10, 200), key=gap)", fitted)
    edit(idea, "/ self.temperature", f"/ {applied}")
    logits, labels = overconfident_logits(50)
    np.savez("given.npz", logits=logits, labels=labels)
    assert message in refusal(
        "calibrate", "--predictions", "given.npz", "--calibrators", "idea.py:MatchAccuracy", "--out", "out"
    )
    with pytest.raises(tst_utils.TstError, match=message):
        tst_utils.fit(logits, labels, method="idea.py:MatchAccuracy").save("out")
    assert not Path("out").exists()


def test_a_calibrator_is_not_stored_with_code_that_was_edited_after_its_fit(idea):
    before = tst_utils.fit(*overconfident_logits(50), method="idea.py:MatchAccuracy")
    edit(idea, "/ self.temperature", "* self.temperature")
    tst_utils.fit(*overconfident_logits(50), method="idea.py:MatchAccuracy")
    with pytest.raises(tst_utils.TstError, match="changed since it ran"):
        before.save("out")


def test_no_folder_runs_code_unless_it_is_trusted(idea, run, images):
    run_tst("train-head", "--base", run, *HEAD, "--method", "idea.py:dropout_head")
    run_tst("train-base", *TINY, "--limit", 30, "--epochs", 1, "--model", "py:idea.py:tiny_net", "--out", "net")
    run_tst("export", run, "--head", "dropout_head+ensemble", "--out", "model", "--trust-code")
    tst_utils.fit(*overconfident_logits(100), method="idea.py:MatchAccuracy").save("fitted")
    np.savez("given.npz", logits=np.eye(5) * 4)
    image = next(images.rglob("*.png"))
    expected = tst_utils.load(run, head="dropout_head+ensemble", trust_code=True).predict(image)
    idea.unlink()
    forget_loaded_code()

    run_tst("predict", "model", image)  # Its ONNX model needs no code, and its weights do.
    edit_record(Path("model"), lambda record: record.pop("onnx"))
    commands = [
        ("evaluate", run, *QUICK_EVALUATION),
        ("evaluate", "net", *QUICK_EVALUATION),
        ("train-head", "--base", "net", *HEAD),
        ("features", "net", "--out", "net.npz"),
        ("calibrate", "--model", "net", "--data", images, "--out", "calibrated"),
        ("study", "cnn", "--base", "net"),
        ("predict", "model", image),
        ("predict", "fitted", "given.npz"),
    ]
    for words in commands:
        assert "--trust-code" in refusal(*words)
    edit(Path("net/config.yaml"), f"  model: py:{idea}:tiny_net", "  model: cnn")
    assert "not run from there" in refusal("features", "net", "--out", "net.npz", "--trust-code")
    assert not forget_loaded_code()

    exported = tst_utils.load("model", trust_code=True).predict(image)
    assert vars(exported) == vars(expected) | {"ood_score": pytest.approx(expected.ood_score, abs=1e-6)}
    assert run_tst("predict", "fitted", "given.npz", "--trust-code").stdout.count("\n") == 5
    edit(next(Path("fitted/code").rglob("idea.py")), "/ self.temperature", "* self.temperature")
    assert "gone or edited" in refusal("predict", "fitted", "given.npz", "--trust-code")


def forget_loaded_code():
    """Returns the users' files that had run."""
    return [sys.modules.pop(name) for name in list(sys.modules) if name.startswith("user_code_")]


def test_a_study_takes_the_ideas_and_does_an_edited_one_again(idea, monkeypatch):
    (idea.parent / "study.yaml").write_text(STUDY)
    monkeypatch.chdir(idea.parent.parent)
    out = idea.parent / "out"
    words = (
        "study",
        idea.parent / "study.yaml",
        "--out",
        out,
        "--limit",
        40,
        "--epochs",
        1,
        "--seeds",
        0,
        "--ood",
        "none",
        "--set",
        "evaluation.resamples=100",
    )
    edit(idea, "inputs.logits / self", "inputs.logits[:, 1:] / self")
    assert "one column a class" in refusal(*words)
    assert not out.exists()
    edit(idea, "[:, 1:]", "")
    printed = run_tst(*words).stdout
    assert all(name in printed for name in ("dropout_head", "MatchAccuracy", "tst-z128"))
    assert "to do" not in run_tst(*words, "--dry-run").stdout
    edit(idea, "square()", "abs()")
    assert run_tst(*words, "--dry-run").stdout.count("to do") == 4


CALIBRATOR = "import tst_utils\nclass it(tst_utils.Calibrator):\n"
FIT = "    @classmethod\n    def fit(cls, data): return cls()\n"


@pytest.mark.parametrize(
    ("flag", "code", "message"),
    [
        ("--loss", None, "idea.py does not exist"),
        ("--loss", "def its(logits, labels): ...", "Did you mean 'its'"),
        ("--loss", "def it(logits labels): ...", "SyntaxError"),
        ("--loss", "\nimport absent", "in line 2 of idea.py: ModuleNotFoundError"),
        ("--loss", "def it(logits): ...", "function of (logits, labels)"),
        ("--loss", "def it(logits, labels): return logits.mean(0)", "one number for the batch"),
        ("--loss", "def it(logits, labels): return labels.float()", "have a gradient"),
        ("--method", "def it(features): ...", "takes (features, classes)"),
        ("--method", "def it(features, classes): return 3", "must return an nn.Module"),
        ("--method", "from torch import nn\ndef it(f, c): return nn.Linear(f, c + 1)", "(5, 9) here, not (5, 10)"),
        ("--model", "def it(a, b): ...", "takes the number of classes"),
        (
            "--model",
            "from torch import nn\ndef it(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 4))",
            "4 outputs",
        ),
        ("--calibrators", "def it(logits): ...", "subclass of tst_utils.Calibrator"),
        ("--calibrators", CALIBRATOR + FIT, "lacks log_probabilities"),
        ("--calibrators", CALIBRATOR + "    def fit(self, data): ...\n    log_probabilities = fit", "@classmethod"),
        ("--calibrators", CALIBRATOR + FIT + "    def log_probabilities(self, x): return x.logits[0]", "not (9,)"),
        (
            "--calibrators",
            CALIBRATOR + FIT + "    def log_probabilities(self, x): return x.logits**0 / 9",
            "logarithms",
        ),
    ],
)
def test_a_mistake_is_named_before_training(idea, run, flag, code, message):
    idea.unlink() if code is None else idea.write_text(code)
    before = contents(run)
    command = {
        "--model": ("train-base", "--dataset", "demo", "--out", "new", "--model", "py:idea.py:it"),
        "--calibrators": ("evaluate", run, *QUICK_EVALUATION, flag, "idea.py:it"),
    }.get(flag, ("train-head", "--base", run, flag, "idea.py:it"))
    assert message in refusal(*command)
    assert contents(run) == before
    assert not Path("new").exists()
