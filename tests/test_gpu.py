"""Run with `make test-gpu` or `make gpu-check`, or on the pretend GPU. Every other test hides the GPU."""

import json
import math
import os
import signal
import sys

import numpy as np
import pytest
import torch
from helpers import (
    LAUNCH,
    QUICK_EVALUATION,
    QUICK_HEAD,
    ROOT,
    TINY,
    call_tst,
    doc_blocks,
    finish,
    mean_result,
    random_images,
    refusal,
    run_tst,
    same_tensors,
    start,
    write_class_folders,
)
from PIL import Image

import tst_utils
from tst_utils.data.batches import Batches, ToInput
from tst_utils.data.preprocessing import Geometry
from tst_utils.scripts import train_base, train_head
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.training import checkpoint
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.tracking import Meter

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

V1 = ROOT / "tests/stored/v1"
IS_PRETEND = "pretend_gpu" in sys.modules
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""} | ({"PYTHONPATH": str(ROOT)} if IS_PRETEND else {})
BASE = (*TINY, "--model", "wrn-10-1", "--limit", 320, "--lr", 0.01, "--bn-momentum", 0.1, "--augment", "on")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda own: own + torch.ones(2),
        lambda own: torch.cat([torch.ones(2), own[:1]]),
        lambda own: torch.nn.Linear(2, 2)(own),
        lambda own: torch.ones(2)[own.long()],
        lambda own: (2 * own).numpy(),
        lambda own: own.normal_(generator=torch.Generator()),
    ],
)
def test_the_device_refuses_what_cuda_refuses(mistake):
    """It shows that the tests below can fail on the pretend GPU."""
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_all_stages_run_and_resume_in_each_precision(tmp_path, precision):
    for epochs in (3, 6):
        log = run_tst("train-base", *BASE, "--precision", precision, "--epochs", epochs, "--out", tmp_path).stderr
    assert ("only emulated" in log) == (precision == "bf16" and torch.cuda.get_device_capability() < (8, 0))
    run_tst("train-head", "--base", tmp_path, *QUICK_HEAD, "--method", "vtst", "--reestimate-bn")
    calibrators = "--calibrators", "vector-scaling", "ensemble", "shift-temperature", "temperature-truncated"
    calibrators += "laplace", "head-laplace"
    run_tst("evaluate", tmp_path, *QUICK_EVALUATION, "--ood", "demo-held-out", *calibrators)
    run = Run.open(tmp_path)
    assert run.environments[0]["hardware"]["device"] == torch.cuda.get_device_name()
    assert mean_result(tmp_path, "base", "val", "nll") == pytest.approx(run.result.validation["nll"], rel=0.02)
    assert run.result.validation["accuracy"] > 30


def test_fp16_training_stops_within_an_epoch_and_goes_on_with_its_loss_scale(tmp_path, monkeypatch):
    step, scales = train_base.train_step, []

    def watched(accelerator, *arguments):
        scales.append(accelerator.scaler.get_scale())
        outputs = step(accelerator, *arguments)
        if len(scales) == 4:
            accelerator.scaler.update(128.0)
            os.kill(os.getpid(), signal.SIGTERM)
        return outputs

    monkeypatch.setattr(train_base, "train_step", watched)
    monkeypatch.setattr(checkpoint, "MOST_STEPS_APART", 1)
    words = "train-base", *BASE, "--precision", "fp16", "--epochs", 1, "--out", tmp_path
    assert call_tst(*words).returncode == 128 + signal.SIGTERM
    run_tst(*words)
    assert (len(scales), scales[4]) == (10, 128)


@pytest.fixture
def no_waits(monkeypatch):
    """Makes a wait an error from the first call of `owner.name` until an epoch's figures are read."""

    def watch(owner, name):
        plain, columns, calls = getattr(owner, name), Meter.columns, []

        def strict(*arguments):
            calls.append(name)
            if len(calls) > 2:  # The first steps allocate state.
                torch.cuda.set_sync_debug_mode("error")
            return plain(*arguments)

        monkeypatch.setattr(owner, name, strict)
        monkeypatch.setattr(Meter, "columns", lambda *own: torch.cuda.set_sync_debug_mode("default") or columns(*own))
        return calls

    yield watch
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("precision", "recipe"), [("fp16", "paper"), ("fp16", "quick"), ("bf16", "paper")])
@pytest.mark.parametrize("fits", [True, False])
def test_no_step_of_stage_1_waits_for_the_device(tmp_path, monkeypatch, no_waits, precision, recipe, fits):
    batches = no_waits(Batches, "take")
    monkeypatch.setattr(Runtime, "home_for", lambda self, _: self.device if fits else torch.device("cpu"))
    flags = "--precision", precision, "--recipe", recipe, "--epochs", 1
    log = run_tst("train-base", *BASE, *flags, "--out", tmp_path).stderr
    assert (len(batches), "do not fit on the GPU" in log) == (20, not fits)


@pytest.mark.parametrize("method", ["--mixup 0.4 --augment augmix", "--loss oko --augment trivial"])
def test_the_baselines_wait_for_nothing_and_train_as_on_the_cpu(tmp_path, monkeypatch, no_waits, method):
    words = *TINY, "--limit", 192, "--epochs", 1, "--optimizer", "sgd", "--lr", 0.01, "--precision", "fp32"
    words += (*method.split(),)
    finish(start(sys.executable, "train_base.py", *words, "--out", tmp_path / "cpu", env=os.environ | ON_THE_CPU))
    with monkeypatch.context() as patch:
        patch.setattr("tst_utils.training.compiling.has_compiler", lambda _: False)
        run_tst("train-base", *words, "--compile", "--out", tmp_path / "graph")
    no_waits(Batches, "take")
    run_tst("train-base", *words, "--out", tmp_path / "eager")
    for name in ("eager", "graph"):
        same_tensors(tmp_path / name / "model.safetensors", tmp_path / "cpu/model.safetensors", 1e-3)


@pytest.mark.parametrize("fits", [True, False])
def test_no_step_of_stage_2_waits_for_the_device(run, monkeypatch, no_waits, fits):
    steps = no_waits(train_head, "train_step")
    monkeypatch.setattr(Runtime, "home_for", lambda self, _: self.device if fits else torch.device("cpu"))
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--method", "vtst", "--batch-size", 32)
    assert len(steps) == 20


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: counted.append(replay(self)))
    return counted


@pytest.mark.parametrize(
    "flags",
    [
        ("--precision", "fp32", "--optimizer", "sgd", "--schedule", "cosine", "--grad-accum", 2),
        ("--precision", "fp16", "--lr", 1e-3),
        ("--precision", "fp16", "--recipe", "quick"),
    ],
)
def test_stage_1_as_a_cuda_graph_equals_its_plain_steps(tmp_path, replays, flags):
    words = "train-base", *BASE, "--limit", 170, "--epochs", 2, "--select", "last", *flags
    run_tst(*words, "--out", tmp_path / "plain")
    log = run_tst(*words, "--compile", "--out", tmp_path / "graph").stderr
    assert ("torch.compile" in log) == (torch.cuda.get_device_capability() >= (8, 0))
    assert len(replays) == 7  # Of 10 full batches, 3 warm up.
    plain, graph = (Run.open(tmp_path / name).result.validation["nll"] for name in ("plain", "graph"))
    assert graph == pytest.approx(plain, rel=1e-6 if IS_PRETEND else 0.05)  # Real kernels round differently.


@pytest.mark.parametrize("method", ["tst", "vtst"])
def test_heads_as_a_cuda_graph_equal_their_plain_steps(run, replays, method):
    words = "train-head", "--base", run, *QUICK_HEAD, "--method", method, "--batch-size", 32
    run_tst(*words, "--name", "plain", "--epochs", 3)
    for epochs in (2, 3):
        run_tst(*words, "--name", "graph", "--compile", "--epochs", epochs)
    assert len(replays) == 27 - 2 * 3
    for seed in range(2):
        same_tensors(run / f"heads/plain/seed-{seed}.safetensors", run / f"heads/graph/seed-{seed}.safetensors", 1e-5)


def test_compiling_a_users_loss_for_a_gpu_without_triton_says_that_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    (idea := tmp_path / "idea.py").write_text(doc_blocks("docs/extending.md", "python")[0])
    flags = "--loss", f"{idea}:brier", "--compile", "--limit", 32, "--epochs", 1, "--out", tmp_path / "run"
    assert "needs compute capability 8.0" in run_tst("train-base", *BASE, *flags).stderr


def test_a_gpu_that_torch_has_no_kernels_for_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (6, 0))
    for words in (("train-base", "--out", tmp_path / "run"), ("predict", V1 / "model-linear", V1 / "image.png")):
        message = refusal(*words)
        assert "capability is 6.0, and they start at 7.5" in message
        assert "CUDA 12.6" in message
    assert run_tst("predict", V1 / "run", V1 / "image.png", "--device", "cpu").stdout


@pytest.mark.parametrize("interpolation", [name.lower() for name in Image.Resampling.__members__])
def test_every_filter_resizes_on_the_device(interpolation):
    images = torch.from_numpy(random_images(2) // 2 + 64)
    preprocessing = tst_utils.Preprocessing(Geometry((40, 40), 64, interpolation), (0.0,) * 3, (1 / 255,) * 3)
    resized = ToInput(preprocessing, torch.device("cuda"))(images.cuda())
    assert resized.is_cuda
    np.testing.assert_allclose(resized.cpu(), ToInput(preprocessing, torch.device("cpu"))(images), atol=2.01)


@pytest.mark.parametrize("flags", [("--full-heads",), ("--shift-aware", "--mirror")])
@pytest.mark.usefixtures("brief_heads")
def test_a_model_is_calibrated_and_served(stored_run, tmp_path, flags):
    images, model = write_class_folders(tmp_path / "images", 40), tmp_path / "model"
    run_tst("calibrate", "--model", stored_run, "--data", images, "--latent-dims", 4, *flags, "--out", model)
    answers = [json.loads(line) for line in run_tst("predict", model, images / "Trouser", "--json").stdout.splitlines()]
    assert sum(answer["label"] == "Trouser" for answer in answers) > 25
    on_cpu = tst_utils.load(model, device="cpu").predict(answers[0]["path"])
    assert answers[0]["probabilities"] == pytest.approx(on_cpu.probabilities, abs=1e-4)
    assert answers[-1]["probabilities"] == tst_utils.load(model).predict(answers[-1]["path"]).probabilities
    new = write_class_folders(tmp_path / "new", 40, skip=40)
    assert json.loads(run_tst("check", model, new, "--json").stdout)["accuracy"] > 60


def test_predict_fills_the_gpu_and_decides_once_a_batch(tmp_path, monkeypatch, backbone_passes):
    images, decided, decide = write_class_folders(tmp_path / "images", 100), [], Postprocessor.__call__
    monkeypatch.setattr(
        Postprocessor, "__call__", lambda self, values: decided.append(len(values)) or decide(self, values)
    )
    model = ROOT / "tests/stored/v2/model-scaling"
    lines = run_tst("predict", model, images, "--json").stdout.splitlines()
    batch = backbone_passes[0]
    assert batch >= 128
    assert decided == backbone_passes == [batch] * math.ceil(300 / batch)
    alone = tst_utils.load(model)
    for answer in map(json.loads, lines[::99]):
        own = dict(vars(alone.predict(answer.pop("path"))))
        # A matrix product's last bit may depend on a row's place in it.
        assert own.pop("probabilities") == pytest.approx(answer.pop("probabilities"), abs=1e-6)
        assert own.pop("ood_score") == pytest.approx(answer.pop("ood_score"), abs=1e-6)
        assert (own["decision"], own["shortlist"]) == (answer["decision"], answer["shortlist"])


def test_a_model_is_served_in_the_half_precision_that_it_was_calibrated_in(stored_run, tmp_path, backbone_passes):
    images, model, seen = write_class_folders(tmp_path / "images", 100), tmp_path / "model", set()
    run_tst(
        "calibrate", "--model", stored_run, "--data", images, "--latent-dims", "--precision", "fp16", "--out", model
    )
    backbone_passes.clear()
    new = write_class_folders(tmp_path / "new", 100, skip=100)
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: seen.add(output.dtype)):
        assert json.loads(run_tst("check", model, new, "--json").stdout)["accuracy"] > 60
    assert torch.float16 in seen
    assert len(backbone_passes) == math.ceil(300 / backbone_passes[0])


def test_a_users_network_loss_and_head_run_on_the_device(tmp_path):
    idea, run = tmp_path / "idea.py", tmp_path / "run"
    idea.write_text(doc_blocks("docs/extending.md", "python")[0])
    ideas = "--model", f"py:{idea}:tiny_net", "--loss", f"{idea}:brier"
    run_tst("train-base", *TINY, *ideas, "--limit", 320, "--epochs", 3, "--lr", 3e-3, "--out", run)
    head = "--method", f"{idea}:dropout_head", "--seeds", 0, "--epochs", 5, "--batch-size", 32, "--lr", 3e-3
    run_tst("train-head", "--base", run, *head, "--trust-code")
    run_tst("evaluate", run, *QUICK_EVALUATION, "--calibrators", f"{idea}:MatchAccuracy", "ensemble", "--trust-code")
    assert mean_result(run, "dropout_head+ensemble", "test", "accuracy") > 45


@pytest.mark.parametrize("name", ["model-linear", "model-head", "model-shift"])
def test_stored_transformers_models_give_their_answers_on_the_device(name):
    expected = json.loads((V1 / "answers.json").read_text())[name]["probabilities"]
    assert tst_utils.load(V1 / name).predict(V1 / "image.png").probabilities == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_one_gpus_weights(tmp_path):
    flags = *TINY, "--limit", 97, "--epochs", 2, "--precision", "fp32", "--optimizer", "sgd", "--lr", 0.01
    run_tst("train-base", *flags, "--out", tmp_path / "one")
    launch = *LAUNCH, "--config_file", "accelerate_configs/multi_gpu.yaml", "--num_processes", 2
    finish(start(*launch, "train_base.py", *flags, "--out", tmp_path / "two"))
    same_tensors(tmp_path / "one/model.safetensors", tmp_path / "two/model.safetensors", 1e-4)
