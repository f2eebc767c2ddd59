"""A recipe of stage 1 at work: its optimizer, its learning rate, and the time that it will take."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.config.stages import RECIPES, BaseConfig, Recipe
from tst_utils.console import duration, say
from tst_utils.data.splits import Splits
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import DTYPES, autocast
from tst_utils.training.runtime import Runtime

MOMENTUM = 0.9
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
MUON_STEP = 0.2  # Of an orthogonal update, so that one rate suits the matrices and the other parameters.
WARM_UP_SHARES = {"one-cycle": 0.3, "linear": 0.1}
WARM_UP_START = 0.04
LONG_SECONDS = 3600
LONGEST_TRIAL_SECONDS = 0.5


def make_optimizer(model: nn.Module, recipe: Recipe, precision: str) -> torch.optim.Optimizer:
    """The recipe's optimizer. It is fused, since the loss scaler would wait for the device in every step of another."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if recipe.optimizer == "adam":
        return torch.optim.AdamW(groups, recipe.lr, fused=True)  # Without decay, AdamW is Adam.
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, recipe.lr, MOMENTUM, nesterov=True, fused=True)
    else:
        optimizer = Muon(groups, recipe.lr, DTYPES[precision])
    for parameter in model.parameters():  # Else a first step that the loss scaler skips leaves them unset.
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(recipe: Recipe, share_done: float) -> float:
    """The rate at this share of training. It needs no scheduler that must be stored, or stepped once a process."""
    if recipe.schedule == "constant":
        return recipe.lr

    def falling(share: float) -> float:
        return 1 - share if recipe.schedule == "linear" else (1 + math.cos(math.pi * share)) / 2

    warm_up = WARM_UP_SHARES.get(recipe.schedule, 0)
    if share_done < warm_up:
        return recipe.lr * (1 - (1 - WARM_UP_START) * falling(share_done / warm_up))
    return recipe.lr * falling((share_done - warm_up) / (1 - warm_up))


class Muon(torch.optim.SGD):
    """Muon (Jordan et al., 2024) for the first group: its Nesterov update is made orthogonal. SGD for the second.

    torch's own Muon takes no kernels, and makes the loss scaler wait for the device.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, dtype: torch.dtype) -> None:
        matrices, others = groups
        super().__init__(
            [matrices | {"momentum": 0, "nesterov": False}, others], lr, MOMENTUM, nesterov=True, fused=True
        )
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # The loss scaler sets these two. SGD's kernel then divides by the one, and skips the step for the other.
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scale = 1.0 if scale is None else scale
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            gradient, kept = parameter.grad / scale, self.state[parameter]["momentum_buffer"]
            momentum = gradient.add(kept, alpha=MOMENTUM)
            kept.copy_(momentum if overflow is None else torch.where(overflow > 0, kept, momentum))
            parameter.grad.copy_(orthogonalised(gradient.add_(momentum, alpha=MOMENTUM), self.dtype))
            parameter.grad.mul_(MUON_STEP * scale)
        super().step()


def orthogonalised(update: Tensor, dtype: torch.dtype) -> Tensor:
    """The update as a matrix of (outputs, the rest), with each of its singular values moved near 1."""
    matrix = (update / update.norm().clamp_min(1e-12)).flatten(1).to(dtype)
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide, (a, b, c) = matrix.T if is_tall else matrix, NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if is_tall else wide).reshape(update.shape)


def say_expected_time(
    config: BaseConfig, backbone: Backbone, splits: Splits, done: int, precision: str, runtime: Runtime
) -> None:
    """Say how long the epochs after the first `done` will take, from a trial that leaves the backbone as it was.

    All processes must call this, since a network's layers may exchange statistics.
    """
    recipe, images = config.full_recipe, len(splits.sets["train"])
    if done >= recipe.epochs:
        return
    piece = math.ceil(min(recipe.batch_size, images) / (runtime.world * config.grad_accum))
    passes = (images + len(splits.sets["val"]) / 3) / runtime.world  # A forward pass is a third of the work.
    epoch_seconds = passes * _seconds_an_image(backbone, piece, precision, runtime)
    total = (recipe.epochs - done) * epoch_seconds
    say(f"Expect about {duration(total)} until epoch {recipe.epochs}.")
    if config.recipe == "paper" and recipe.epochs == RECIPES["paper"].epochs and not config.pretrained:
        quick = RECIPES["quick"].epochs
        say(f"--recipe quick trains for {quick} epochs, in about {duration(quick * epoch_seconds)}.")
    if total > LONG_SECONDS and not runtime.on_gpu:
        say("No GPU is in use. `tst demo` shows the method in minutes, and --model and --limit shrink this run.")


def _seconds_an_image(backbone: Backbone, batch: int, precision: str, runtime: Runtime) -> float:
    """The time of a forward and a backward pass. A CPU gets few images: a step of the paper's WRN takes it a minute."""

    def seconds_for(count: int) -> float:
        pixels = torch.randn(count, *backbone.preprocessing.geometry.size, 3, device=runtime.device)
        started = time.perf_counter()
        with autocast(runtime.device, precision):
            logits = backbone(pixels.permute(0, 3, 1, 2))
        logits.sum().backward()
        if runtime.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    statistics = [buffer.clone() for buffer in backbone.train().buffers()]
    count = batch if runtime.on_gpu else min(2, batch)
    while seconds_for(count) < LONGEST_TRIAL_SECONDS and count < batch:
        count = min(4 * count, batch)
    seconds = seconds_for(count) / count
    backbone.zero_grad()
    for buffer, before in zip(backbone.buffers(), statistics, strict=True):
        buffer.copy_(before)
    return seconds
