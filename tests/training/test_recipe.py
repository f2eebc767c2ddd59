"""The quick recipe, and its optimizer against torch's own."""

import copy

import pytest
import torch
from helpers import TINY, refusal, run_tst

from tst_utils.config.stages import RECIPES, BaseConfig
from tst_utils.training.recipe import learning_rate, make_optimizer, orthogonalised
from tst_utils.training.run import Run

QUICK = RECIPES["quick"]


def test_the_quick_recipe_keeps_plain_cross_entropy_and_gives_way_to_flags():
    config = BaseConfig(recipe="quick", lr=0.5).resolved()
    assert (config.model, config.loss, config.label_smoothing, config.init) == ("wrn-28-10", "ce", 0, "paper")
    assert (config.optimizer, config.epochs, config.lr) == ("muon", 20, 0.5)
    assert config.folder != BaseConfig().folder
    assert "from scratch" in refusal("train-base", "--recipe", "quick", "--model", "vit-b16")
    for flags in (("--recipe", "quick", "--optimizer", "adam"), ("--optimizer", "muon")):
        assert "Give --lr and --weight-decay" in refusal("train-base", *flags)


def test_the_linear_schedule_rises_for_a_tenth_and_falls_to_zero():
    rates = [learning_rate(QUICK, share) / QUICK.lr for share in (0, 0.05, 0.1, 0.55, 1)]
    assert rates == pytest.approx([0.04, 0.52, 1, 0.5, 0])


@pytest.mark.parametrize("model", ["cnn", "wrn-10-1"])
def test_the_quick_recipe_learns_in_a_few_steps(tmp_path, model):
    run_tst(
        "train-base", *TINY, "--model", model, "--recipe", "quick", "--limit", 400, "--epochs", 3, "--out", tmp_path
    )
    assert Run.open(tmp_path).result.validation["accuracy"] > 55


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 2, 3, 3), (5, 12)])
def test_an_orthogonal_update_keeps_its_directions_and_evens_their_sizes(shape):
    update = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(update.flatten(1), full_matrices=False)
    in_its_basis = left.T @ orthogonalised(update, torch.float32).flatten(1) @ right.T
    torch.testing.assert_close(in_its_basis, in_its_basis.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < in_its_basis.diag().min() <= in_its_basis.diag().max() < 1.25


@pytest.mark.parametrize("is_scaled", [False, True])
def test_muon_equals_torchs_and_passes_over_a_step_that_overflows(is_scaled):
    torch.manual_seed(0)
    ours = torch.nn.Linear(24, 8)
    theirs, optimizer = copy.deepcopy(ours), make_optimizer(ours, QUICK, "fp32")
    references = (
        torch.optim.Muon([theirs.weight], lr=0.04, weight_decay=0.1, momentum=0.9),
        torch.optim.SGD([theirs.bias], lr=0.2, momentum=0.9, nesterov=True),
    )
    scaler, start = torch.amp.GradScaler("cpu", enabled=is_scaled), ours.weight.detach().clone()
    for step, (inputs, targets) in enumerate(zip(torch.randn(8, 64, 24), torch.randn(8, 64, 8), strict=True)):
        overflows = is_scaled and step in (0, 3)
        scaler.scale((ours(inputs) * targets).mean() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if not overflows:
            (theirs(inputs) * targets).mean().backward()
            for reference in references:
                reference.step()
                reference.zero_grad()
    assert (ours.weight - start).abs().max() > 0.05
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-3, rtol=0)  # torch's works in bf16.
