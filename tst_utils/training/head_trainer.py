"""The state of stage 2 for a group of seeds that train as one model. The loop is in train_head.py."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tst_utils.config.stages import HeadConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError
from tst_utils.models.devices import to_device
from tst_utils.models.heads import HeadShape, HeadStack
from tst_utils.models.losses import load_loss
from tst_utils.storage.tensors import save_tensors
from tst_utils.training.checkpoint import Selection, restore_checkpoint, save_checkpoint
from tst_utils.training.runtime import Runtime
from tst_utils.training.stored_head import StoredHead

Figures = list[dict[str, float]]
"""Of each seed."""


def try_head(config: HeadConfig, features: int, classes: int, runtime: Runtime) -> None:
    """Run a user's head and loss on made-up input, so that a mistake in them shows before anything is changed."""
    load_loss(config.loss, classes, runtime.device)
    HeadShape.of(config, features, classes).build([0])


class HeadTrainer:
    """The data, the model, its optimizer, and each seed's best weights so far."""

    def __init__(
        self,
        config: HeadConfig,
        shape: HeadShape,
        seeds: Sequence[int],
        views: Sequence[FeatureSet],
        val: FeatureSet,
        runtime: Runtime,
    ) -> None:
        self.config, self.seeds, self.views, self.val = config, tuple(seeds), views, val
        self.runtime, self.device = runtime, runtime.device
        self.loss = load_loss(config.loss, shape.classes, self.device)
        self.stack = shape.build(seeds).to(self.device)
        self.optimizer = torch.optim.Adam(self.stack.parameters(), config.lr, fused=True)
        self.best = {name: tensor.clone() for name, tensor in self.stack.stacked_weights().items()}
        self.selections = [Selection() for _ in seeds]
        self.epoch = 0
        self._on_device: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def learning(self) -> list[bool]:
        """Whether each seed still counts. One out of patience runs on with its group, but is no longer selected."""
        patience = self.config.patience or math.inf
        return [self.epoch - selection.epoch < patience for selection in self.selections]

    @property
    def finished(self) -> bool:
        return self.epoch >= self.config.epoch_count or not any(self.learning)

    def best_stack(self) -> HeadStack:
        """A copy on the CPU, with each seed's best weights so far."""
        stack = self.stack.shape.build(self.seeds)
        stack.load_stacked({name: tensor.cpu() for name, tensor in self.best.items()})
        return stack

    def tensors(self, data: FeatureSet) -> tuple[Tensor, Tensor]:
        """The features and labels of a view or of `val`. They stay on the device while it has room."""
        if id(data) not in self._on_device:
            home = self.runtime.home_for(data.values.nbytes)
            self._on_device[id(data)] = to_device(data.values, home), to_device(data.labels, home)
        return self._on_device[id(data)]

    def end_epoch(self, training: Figures, validation: Figures) -> None:
        """Keep each seed's weights if they are its best."""
        learning = self.learning
        self.epoch += 1
        weights = self.stack.stacked_weights()
        for position in np.flatnonzero(learning):
            if not math.isfinite(training[position]["loss"] + validation[position]["loss"]):
                raise TstError(
                    f"The loss of seed {self.seeds[position]} is no longer finite in epoch {self.epoch}; "
                    "the last checkpoint is kept. Train a head with a lower --lr."
                )
            if self.selections[position].consider(self.config.select, self.epoch, validation[position]):
                for name, tensor in weights.items():
                    self.best[name][position] = tensor[position]

    def _checkpoint(self, head: StoredHead) -> Path:
        return head.checkpoints / f"from-seed-{self.seeds[0]}.safetensors"

    def save_checkpoint(self, head: StoredHead) -> None:
        info = {"epoch": self.epoch, "seeds": self.seeds, "selections": list(map(asdict, self.selections))}
        save_checkpoint(self._checkpoint(head), self.stack, {"best": self.best}, self.optimizer, info)

    def resume(self, head: StoredHead) -> None:
        """From the group's checkpoint, if it has one."""
        if (path := self._checkpoint(head)).exists():
            kept, info = restore_checkpoint(path, self.stack, self.optimizer)
            self.best = {name: tensor.to(self.device) for name, tensor in kept["best"].items()}
            self.epoch, self.selections = info["epoch"], [Selection(**stored) for stored in info["selections"]]

    def save_best(self, head: StoredHead) -> None:
        for position, seed in enumerate(self.seeds):
            weights = {name: tensor[position] for name, tensor in self.best.items()}
            info = {"seed": seed, "epochs": self.config.epoch_count, "selection": asdict(self.selections[position])}
            save_tensors(head.seed_file(seed), weights, info)
