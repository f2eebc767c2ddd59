"""Stage 1's optimizer and learning-rate schedule."""

import math

import torch
from torch import nn

from tst_utils.config.stage_settings import BaseConfig

WARM_UP_SHARE, WARM_UP_START = 0.3, 0.04


def make_optimizer(model: nn.Module, config: BaseConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, config.lr, momentum=0.9, nesterov=True, fused=True)
        for parameter in model.parameters():  # Else a first step that the loss scaler skips leaves them unset.
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    return torch.optim.AdamW(groups, config.lr, fused=True)  # Without decay, AdamW is Adam.


def learning_rate(config: BaseConfig, share_done: float) -> float:
    """A function of progress alone, so there is no scheduler to store or to step once per process."""
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "one-cycle":
        if share_done < WARM_UP_SHARE:
            return config.lr * (1 - (1 - WARM_UP_START) * _cosine(share_done / WARM_UP_SHARE))
        share_done = (share_done - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
    return config.lr * _cosine(share_done)


def _cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
