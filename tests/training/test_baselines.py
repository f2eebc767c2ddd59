"""Mixup, OKO, the stronger augmentations, and a user's loss of the features and the batch, in both stages."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import QUICK_HEAD, TINY, load_run, refusal, run_tst, same_tensors
from safetensors.torch import load_file

from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import ToInput
from tst_utils.models.build import new_backbone
from tst_utils.models.heads import HeadShape
from tst_utils.models.losses import load_loss
from tst_utils.storage.files import derive_seed
from tst_utils.training.run import Run
from tst_utils.training.tracking import read_curves

CPU = torch.device("cpu")
BASE = (*TINY, "--limit", 70, "--epochs", 1, "--optimizer", "sgd", "--lr", 0.05)
OKO = load_loss("oko", 1, 2, CPU)
LOSSES = """
import torch.nn.functional as F

def compact(logits, labels, features):
    return F.cross_entropy(logits, labels) + (features - features.mean(0)).square().mean()

def batch_size(logits, labels):
    return 0 * logits.sum() + len(labels)

def classes_in_batch(logits, labels):
    return 0 * logits.sum() + len(labels.unique())

def width(logits, labels, *, features):
    return 0 * logits.sum() + features.shape[1]

def narrow_head(features, classes):
    from torch import nn
    return nn.Sequential(nn.Linear(features, 7), nn.ReLU(), nn.Linear(7, classes))
"""


@pytest.fixture
def losses(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    return tmp_path / "losses.py"


def plain_epoch(folder, batches_of, loss_of):
    """The run's weights must be those of a plain loop, in which `loss_of` gets the network and a whole batch."""
    run = Run.open(folder)
    torch.manual_seed(derive_seed(1, "initial weights"))
    backbone = new_backbone(run.config, run.classes)
    images, network = load_run(folder).splits.sets["train"], backbone.network.train()
    pixels = ToInput(backbone.preprocessing, CPU)(torch.from_numpy(images.read(0, 70))).contiguous()
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, nesterov=True)
    for rows in batches_of(images.labels):
        optimizer.zero_grad()
        loss_of(backbone, pixels[rows], torch.from_numpy(images.labels)[rows]).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), network.state_dict(), atol=2e-6, rtol=0)


def shuffled(_):
    return torch.randperm(70, generator=torch.Generator().manual_seed(derive_seed(1, "order", 0))).split(32)


def test_mixup_equals_a_plain_loop_on_soft_labels(tmp_path):
    run_tst("train-base", *BASE, "--mixup", 0.7, "--grad-accum", 3, "--out", tmp_path)
    shares = iter(np.random.default_rng(derive_seed(1, "mixup", 0)).beta(0.7, 0.7, 3))

    def loss_of(backbone, pixels, labels):
        share = max(drawn := float(next(shares)), 1 - drawn)
        one_hot = F.one_hot(labels, backbone.classes).float()
        pixels, targets = (share * own + (1 - share) * own.roll(1, 0) for own in (pixels, one_hot))
        return F.cross_entropy(backbone(pixels), targets)

    plain_epoch(tmp_path, shuffled, loss_of)


def test_oko_equals_a_plain_loop_over_sets(tmp_path):
    run_tst("train-base", *BASE, "--loss", "oko", "--grad-accum", 4, "--out", tmp_path)

    def loss_of(backbone, pixels, labels):
        return F.cross_entropy(sum(backbone(pixels[member::3]) for member in range(3)), labels[1::3])

    plain_epoch(tmp_path, lambda labels: OKO.draw_order(labels, derive_seed(1, "order", 0)).split(30), loss_of)
    figures = Run.open(tmp_path).result.validation
    assert figures["loss"] == pytest.approx(figures["nll"])  # It is judged on single images.
    assert "Choose one" in refusal("train-base", *BASE, "--loss", "oko", "--mixup", 1)


def test_okos_sets_are_a_pair_and_an_odd_one_with_classes_drawn_evenly():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 5], [29_000, 997, 2, 1]))
    sets = OKO.draw_order(labels, 0).numpy().reshape(-1, 3)
    first, second, odd = labels[sets].T
    assert (first == second).all()
    assert (first != odd).all()
    assert ((sets[:, 0] == sets[:, 1]) == (first == 5)).all()  # Only a class of one image repeats it.
    assert np.unique(10 * first + odd, return_counts=True)[1] / len(sets) == pytest.approx([1 / 12] * 12, abs=0.012)
    assert len(np.unique(sets[labels[sets] == 2])) > 990


def test_a_head_learns_by_oko(run):
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--loss", "oko", "--batch-size", 8)
    curves = read_curves(run / "tensorboard/heads/tst-z8-oko/seed-0")
    assert curves["val/accuracy"][2] > 45
    assert curves["val/loss"][2] == curves["val/nll"][2]


def test_a_heads_views_have_its_bases_augmentation(tmp_path):
    run_tst("train-base", *BASE, "--augment", "augmix", "--out", tmp_path)
    loaded = load_run(tmp_path)
    images, store = loaded.splits.sets["train"], loaded.store()
    crops_only = type(store)(loaded.backbone, loaded.loader.cache, "fp32", loaded.runtime).of(images, "", 0).values
    pixels = torch.from_numpy(images.read(0, 70))
    pixels = ToInput(loaded.backbone.preprocessing, CPU)(pixels, Augmentation.draw("augmix", 70, "view", 0))
    np.testing.assert_allclose(store.of(images, "", 0).values, loaded.backbone.features(pixels).detach(), atol=1e-5)
    assert not np.allclose(store.of(images, "", 0).values, crops_only, atol=1e-3)


def test_a_loss_of_the_features_and_the_batch_equals_a_plain_loop(tmp_path, losses):
    run_tst("train-base", *BASE, "--loss", f"{losses}:compact", "--out", tmp_path / "run")

    def loss_of(backbone, pixels, labels):
        features = backbone.features(pixels)
        return F.cross_entropy(backbone.classifier(features), labels) + features.var(0, correction=0).mean()

    plain_epoch(tmp_path / "run", shuffled, loss_of)


@pytest.mark.parametrize("method", ["tst", "vtst", "narrow_head"])
def test_in_stage_2_the_features_are_what_the_last_layer_reads(losses, method):
    shape = HeadShape(f"{losses}:{method}" if "_" in method else method, 6, 3, 4, 3)
    stack, loss = shape.build([0] if "_" in method else [0, 1]), shape.load_loss(f"{losses}:width", CPU)
    seen, loss._function = [], lambda logits, labels, features: seen.append((logits, features)) or logits.sum()
    noise = stack.draw_noise([torch.Generator() for _ in stack.seeds], 1, 5)
    config = type("Config", (), {"train_samples": 1, "kl_weight": 1})
    stack.objective(torch.randn(5, 6), torch.zeros(1, 5).long(), loss, config, noise)
    *_, weight, bias = stack.stacked_weights().values()
    assert len(seen) == len(stack.seeds)
    for seed, (logits, features) in enumerate(seen):
        assert features.requires_grad
        torch.testing.assert_close(features @ weight[seed].T + bias[seed], logits)


def test_the_batch_is_the_part_that_runs_at_once_in_training_and_in_validation(tmp_path, run, losses):
    words = *BASE, "--limit", 64, "--loss", f"{losses}:batch_size", "--grad-accum", 2
    assert "in 2 parts" in run_tst("train-base", *words, "--out", tmp_path / "base").stderr
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--loss", f"{losses}:batch_size", "--batch-size", 50)
    for events, size in (("base/tensorboard/base", 16), ("run/tensorboard/heads/tst-z8-batch_size/seed-1", 50)):
        curves = read_curves(tmp_path / events)
        assert curves["train/loss"][1] == curves["val/loss"][1] == size


def test_validation_batches_mix_the_classes_of_a_sorted_folder(images, tmp_path, losses):
    words = "--dataset", images, "--model", "cnn", "--epochs", 1, "--batch-size", 6
    run_tst("train-base", *words, "--loss", f"{losses}:classes_in_batch", "--out", tmp_path / "run")
    assert Run.open(tmp_path / "run").result.validation["loss"] > 2


def test_a_mean_over_the_batch_trains_a_head_as_the_built_in_does(run, losses):
    losses.write_text("from torch.nn.functional import cross_entropy")
    for name, loss in (("ours", "ce"), ("theirs", f"{losses}:cross_entropy")):
        run_tst("train-head", "--base", run, *QUICK_HEAD, "--loss", loss, "--name", name)
    same_tensors(run / "heads/ours/seed-1.safetensors", run / "heads/theirs/seed-1.safetensors", 1e-4)
