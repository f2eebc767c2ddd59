import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, call_tst, contents, refusal, run_tst, same_tensors, tensorboard_steps
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tst_utils.config.stages import BaseConfig, Locations
from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import ToInput
from tst_utils.models.build import new_backbone
from tst_utils.scripts import train_base
from tst_utils.storage.files import derive_seed, sole_writer
from tst_utils.training.recipe import learning_rate
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits
from tst_utils.training.runtime import choose_precision
from tst_utils.training.tracking import read_curves

SMALL = (*TINY, "--limit", 70, "--augment", "on", "--select", "last")


def train(folder, *flags, epochs=2):
    return run_tst("train-base", *SMALL, "--epochs", epochs, *flags, "--out", folder)


def test_defaults_are_the_papers():
    config = BaseConfig().resolved()
    assert (config.model, config.dataset, config.loss, config.seed) == ("wrn-28-10", "cifar10", "ce", 1)
    assert (config.epochs, config.batch_size, config.lr, config.select) == (600, 256, 1e-4, "loss")
    assert (config.optimizer, config.weight_decay, config.schedule) == ("adam", 0, "constant")
    assert (config.augment, config.bn_momentum, config.label_smoothing) == ("on", 0.01, 0)
    vit = BaseConfig(model="vit-b16", dataset="tiny-imagenet").resolved()
    assert (vit.epochs, vit.batch_size, vit.augment) == (5, 64, "off")


@pytest.mark.parametrize("modern", [False, True])
def test_training_equals_a_plain_loop(tmp_path, modern):
    flags = "--optimizer", "sgd", "--lr", 0.05, "--weight-decay", 0.01, "--label-smoothing", 0.1, "--schedule", "cosine"
    train(tmp_path, *flags * modern)
    run = Run.open(tmp_path)
    torch.manual_seed(derive_seed(1, "initial weights"))
    backbone = new_backbone(run.config, run.classes)
    model, to_input = backbone.network.train(), ToInput(backbone.preprocessing, torch.device("cpu"))
    images = load_splits(run, run.dataset_loader(Locations())).sets["train"]
    pixels, labels = torch.from_numpy(images.read(0, 70)), torch.from_numpy(images.labels)
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = (
        torch.optim.SGD(groups, 0.05, 0.9, nesterov=True) if modern else torch.optim.Adam(model.parameters(), 1e-4)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 if modern else 10**9)
    for epoch in range(2):
        order = torch.randperm(70, generator=torch.Generator().manual_seed(derive_seed(1, "order", epoch)))
        for batch in order.split(32):
            logits = model(to_input(pixels[batch], Augmentation.draw("on", 70, 1, epoch)[batch.numpy()]).contiguous())
            optimizer.zero_grad()
            F.cross_entropy(logits, labels[batch], label_smoothing=0.1 * modern).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict(), atol=2e-5, rtol=0)


def test_one_cycle_follows_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 1000)
    for step in range(999):
        ours = learning_rate(BaseConfig(schedule="one-cycle", lr=0.01).full_recipe, step / 1000)
        assert ours == pytest.approx(schedule.get_last_lr()[0], abs=6e-5)
        optimizer.step()
        schedule.step()


def test_gradient_accumulation_keeps_the_global_batch(tmp_path):
    train(tmp_path / "whole", "--optimizer", "sgd", "--lr", 0.05)
    train(tmp_path / "pieces", "--optimizer", "sgd", "--lr", 0.05, "--grad-accum", 7)
    same_tensors(tmp_path / "whole/model.safetensors", tmp_path / "pieces/model.safetensors", 1e-6)


def test_a_step_never_reads_a_value_back_from_the_device(tmp_path, monkeypatch):
    operations, step = set(), train_base.train_step

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    def recorded(*arguments):
        with Record():
            return step(*arguments)

    monkeypatch.setattr(train_base, "train_step", recorded)
    train(tmp_path, "--loss", "fla", "--model", "wrn-10-1", epochs=1)
    assert "convolution_backward" in operations
    assert not operations & {"_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero"}


@pytest.mark.parametrize(("criterion", "pick"), [("loss", min), ("nll", min), ("ece", min), ("accuracy", max)])
def test_the_best_epoch_is_kept(tmp_path, criterion, pick):
    flags = "--select", criterion, "--lr", 0.01, "--augment", "off", "--loss", "fl"
    train(tmp_path / "long", *flags, epochs=25)
    curve = read_curves(tmp_path / "long/tensorboard/base")[f"val/{criterion}"]
    best = pick(curve, key=curve.get)
    assert Run.open(tmp_path / "long").result.selected_epoch == best < 25
    train(tmp_path / "short", *flags, "--select", "last", epochs=best)
    same_tensors(tmp_path / "long/model.safetensors", tmp_path / "short/model.safetensors")


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_more_epochs_extend_a_run_exactly(tmp_path, optimizer):
    flags = "--model", "wrn-10-1", "--optimizer", optimizer, "--lr", 0.01, "--weight-decay", 0.01
    train(tmp_path / "once", *flags, epochs=3)
    train(tmp_path / "twice", *flags, epochs=1)
    assert "Going on from epoch 1" in train(tmp_path / "twice", *flags, epochs=3).stderr
    same_tensors(tmp_path / "once/model.safetensors", tmp_path / "twice/model.safetensors")
    assert tensorboard_steps(tmp_path / "twice/tensorboard/base") == [1, 2, 3]


def test_a_finished_run_is_left_alone(tmp_path):
    assert "epoch 2/2" in train(tmp_path).stderr
    before = contents(tmp_path)
    assert "already trained" in train(tmp_path).stderr
    message = refusal("train-base", *SMALL, "--epochs", 2, "--lr", 0.5, "--seed", 3, "--out", tmp_path)
    assert "--lr is 0.0001 there and 0.5 here; --seed is 1 there and 3 here" in message
    assert "already trained for 2 epochs" in refusal("train-base", *SMALL, "--epochs", 1, "--out", tmp_path)
    with sole_writer(tmp_path):
        assert "Another job" in refusal("train-base", *SMALL, "--epochs", 3, "--out", tmp_path)
    assert contents(tmp_path) == before
    tags = read_curves(tmp_path / "tensorboard/base").keys()
    assert tags >= {f"{part}/{name}" for part in ("train", "val") for name in ("loss", "accuracy", "ece")}
    assert "train/images_per_second" in tags


def test_a_scheduled_run_cannot_be_extended(tmp_path):
    train(tmp_path, "--schedule", "cosine")
    assert "schedule depends" in refusal("train-base", *SMALL, "--schedule", "cosine", "--epochs", 3, "--out", tmp_path)


def test_a_loss_that_is_not_finite_stops_training_and_other_settings_may_follow(tmp_path):
    assert "no longer finite" in refusal("train-base", *SMALL, "--epochs", 2, "--lr", 1e30, "--out", tmp_path)
    assert "has not finished" in refusal("evaluate", tmp_path)
    train(tmp_path)
    assert tensorboard_steps(tmp_path / "tensorboard/base") == [1, 2]


def test_weights_are_adopted_as_they_are(stored_run, tmp_path):
    train(tmp_path, "--init-weights", stored_run / "model.safetensors", epochs=0)
    same_tensors(tmp_path / "model.safetensors", stored_run / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("fc2.bias"), "missing: fc2.bias"),
        (lambda weights: weights.update(spare=torch.zeros(1)), "extra: spare"),
        (lambda weights: weights.update({"fc3.bias": torch.zeros(4)}), "fc3.bias is (4,), not (9,)"),
        (lambda weights: weights["fc3.bias"].fill_(np.nan), "not finite: fc3.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(stored_run, tmp_path, change, message):
    weights = load_file(stored_run / "model.safetensors")
    change(weights)
    save_file(weights, tmp_path / "weights.safetensors")
    assert message in refusal(
        "train-base", *SMALL, "--init-weights", tmp_path / "weights.safetensors", "--out", tmp_path / "run"
    )


def test_a_run_knows_its_initial_weights_by_their_content(stored_run, tmp_path):
    run, moved = tmp_path / "run", shutil.copy(stored_run / "model.safetensors", tmp_path)
    train(run, "--init-weights", stored_run / "model.safetensors")
    assert "already trained" in train(run, "--init-weights", moved).stderr
    words = "train-base", *SMALL, "--epochs", 2, "--out", run
    assert "names other weights" in refusal(*words, "--init-weights", run / "model.safetensors")
    assert "there and not given here" in refusal(*words)


def test_a_pickle_or_a_missing_file_is_not_loaded_as_weights(tmp_path):
    flags = *SMALL, "--init-weights", tmp_path / "weights.pt", "--out", tmp_path / "run"
    assert "weights.pt does not exist" in refusal("train-base", *flags)
    torch.save({}, tmp_path / "weights.pt")
    assert ".safetensors" in refusal("train-base", *flags)


def test_someone_elses_weights_are_not_overwritten(stored_run, tmp_path):
    shutil.copy(stored_run / "model.safetensors", tmp_path)
    assert "is not a run" in refusal("train-base", *SMALL, "--out", tmp_path)


def test_a_damaged_checkpoint_is_named(tmp_path):
    train(tmp_path)
    data = bytearray((tmp_path / "checkpoint.safetensors").read_bytes())
    data[-100] ^= 1
    (tmp_path / "checkpoint.safetensors").write_bytes(data)
    assert "checkpoint.safetensors is damaged" in refusal("train-base", *SMALL, "--epochs", 3, "--out", tmp_path)


def test_bf16_really_autocasts_and_keeps_float32_weights(tmp_path):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, __, output: seen.add(getattr(output, "dtype", None))
    ):
        train(tmp_path / "bf16", "--precision", "bf16")
    train(tmp_path / "fp32", "--precision", "fp32")
    assert torch.bfloat16 in seen
    assert Run.open(tmp_path / "bf16").environments[0]["precision"] == "bf16"
    same_tensors(tmp_path / "bf16/model.safetensors", tmp_path / "fp32/model.safetensors", 2e-3)


@pytest.mark.parametrize(
    ("requested", "launched", "gpu", "native_bf16", "expected"),
    [
        ("auto", None, False, False, "fp32"),
        ("auto", None, True, False, "fp16"),
        ("auto", None, True, True, "bf16"),
        ("auto", "fp32", True, True, "fp32"),
        ("auto", "fp16", True, True, "fp16"),
        ("bf16", "fp16", False, False, "bf16"),
    ],
)
def test_precision_is_chosen_by_flag_then_launcher_then_device(requested, launched, gpu, native_bf16, expected):
    assert choose_precision(requested, launched, gpu, native_bf16) == expected


def test_fp16_on_a_cpu_is_refused(tmp_path):
    assert "needs a GPU" in refusal("train-base", *SMALL, "--precision", "fp16", "--out", tmp_path)


def test_running_out_of_memory_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(train_base, "train_step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "--grad-accum 2" in refusal("train-base", *SMALL, "--out", tmp_path)


def test_the_first_lines_give_the_expected_time_and_name_the_quick_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(train_base, "train_step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    _, paper, quick, *_ = call_tst("train-base", *SMALL, "--out", tmp_path / "usual").stderr.splitlines()
    assert re.fullmatch(r"Expect about [\d.]+ (s|min) until epoch 600\.", paper)
    assert re.fullmatch(r"--recipe quick trains for \d+ epochs, in about [\d.]+ (s|min)\.", quick)
    assert "tst demo" in call_tst("train-base", *SMALL, "--epochs", 10**8, "--out", tmp_path / "long").stderr
    short = call_tst("train-base", *SMALL, "--epochs", 30, "--out", tmp_path / "short").stderr
    assert ("tst demo" in short, "--recipe quick" in short) == (False, False)


def test_timing_a_network_leaves_its_weights_and_statistics_alone(tmp_path, monkeypatch):
    train(tmp_path / "timed", "--model", "wrn-10-1", epochs=1)
    monkeypatch.setattr(train_base, "say_expected_time", lambda *_: None)
    train(tmp_path / "untimed", "--model", "wrn-10-1", epochs=1)
    same_tensors(tmp_path / "timed/model.safetensors", tmp_path / "untimed/model.safetensors")


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler on a CPU")
@pytest.mark.slow
def test_compiled_training_equals_eager(tmp_path):
    flags = "--limit", 64, "--optimizer", "sgd", "--lr", 0.05
    train(tmp_path / "eager", *flags)
    train(tmp_path / "compiled", *flags, "--compile")
    same_tensors(tmp_path / "eager/model.safetensors", tmp_path / "compiled/model.safetensors", 1e-5)


def test_a_run_may_go_on_in_fp32_and_records_both_precisions(tmp_path):
    train(tmp_path, "--precision", "bf16", epochs=1)
    for epochs, precision in ((1, "fp32"), (2, "auto")):
        flags = "--epochs", epochs, "--precision", precision, "--out", tmp_path
        assert "--precision is bf16 there" in refusal("train-base", *SMALL, *flags)
    train(tmp_path, "--precision", "fp32")
    assert [own["precision"] for own in Run.open(tmp_path).environments] == ["bf16", "fp32"]


@pytest.mark.parametrize("model", ["wrn-16-4", "resnet50"])
def test_a_new_run_starts_from_the_papers_initial_weights(model):
    def spreads(**flags):
        """Of each kernel, against the paper's."""
        network = new_backbone(BaseConfig(model=model, **flags), tuple("abcdefghij")).network
        kernels = [weight for weight in network.parameters() if weight.ndim == 4]
        if model == "resnet50":  # Uniform within 1 / sqrt(inputs x area).
            return network, [kernel.std().item() * (3 * kernel[0].numel()) ** 0.5 for kernel in kernels]
        return network, [kernel.std().item() * (kernel[:, 0].numel() / 2) ** 0.5 for kernel in kernels]

    torch.manual_seed(0)
    network, ratios = spreads()
    assert ratios == pytest.approx([1] * len(ratios), abs=0.1)
    assert np.median(ratios) == pytest.approx(1, abs=0.01)
    assert bool(network.fc.bias.any()) == (model == "resnet50")
    assert np.median(spreads(init="torch")[1]) == pytest.approx(2.45 if model == "resnet50" else 0.41, rel=0.02)
