"""An early warning when a run on a CPU would take hours."""

import copy
import time

import torch

from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.system.console import duration, warn
from tst_utils.training.runtime import Runtime

LONG_SECONDS = 3600
SHORT_FOR_CERTAIN = 1e11  # Parameters times images, below which timing a step is not worth its cost.


def warn_if_slow(backbone: Backbone, images: int, batch: int, precision: str, runtime: Runtime) -> None:
    """Time a few images on a copy: one full step of the paper's WRN would keep the user waiting for a minute."""
    work = images * sum(parameter.numel() for parameter in backbone.parameters())
    if runtime.on_gpu or not runtime.is_main or work < SHORT_FOR_CERTAIN:
        return
    model = copy.deepcopy(backbone).train()

    def seconds_for(count: int) -> float:
        pixels = torch.randn(count, *backbone.preprocessing.geometry.size, 3).permute(0, 3, 1, 2)
        started = time.perf_counter()
        with runtime.autocast(precision):
            logits = model(pixels)
        logits.sum().backward()
        return time.perf_counter() - started

    count = 2
    while seconds_for(count) < 0.5 and count < batch:
        count *= 2
    if (total := seconds_for(count) / count * images / runtime.world) > LONG_SECONDS:
        warn(
            f"No GPU is in use, and this run would take about {duration(total)} on this CPU. To see the method at work "
            "in minutes, stop it and run `tst demo`; or shrink it with --model, --limit and --epochs."
        )
