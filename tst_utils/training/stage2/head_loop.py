"""Stage 2's loop, for a group of seeds as one model.

A seed's order and noise derive from that seed and the epoch, the loss is a sum over seeds, and Adam works
element by element. So a seed learns the same whichever seeds run beside it.
"""

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tst_utils.config.names import format_seeds
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.errors import TstError
from tst_utils.models.devices import to_device
from tst_utils.models.heads.stack import HeadShape, HeadStack, seeded_generators
from tst_utils.models.losses import load_loss
from tst_utils.storage.tensors import save_tensors
from tst_utils.system.console import progress
from tst_utils.system.stopping import StopRequest
from tst_utils.training.checkpoint import CheckpointTimer, Selection, restore_checkpoint, save_checkpoint
from tst_utils.training.meter import Meter
from tst_utils.training.runtime import Runtime
from tst_utils.training.stage2.stored_head import StoredHead
from tst_utils.training.tracking import event_log

Figures = list[dict[str, float]]


class HeadTrainer:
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

    def advance(self) -> tuple[Figures, Figures]:
        """Train for one epoch, validate, and keep each seed's weights if they are its best."""
        learning = self.learning
        with self.stack.training_epoch(self.epoch):
            training = self._train_epoch()
        validation = self._validate()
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
        return training, validation

    def _train_epoch(self) -> Figures:
        started = time.perf_counter()
        view = self.views[self.epoch % len(self.views)]
        meter = Meter(len(view))
        home = self.device if self.runtime.has_room_for(view.values.nbytes) else torch.device("cpu")
        features, labels = to_device(view.values, home), torch.from_numpy(view.labels).to(home)
        shufflers = seeded_generators(self.seeds, torch.device("cpu"), "order", self.epoch)
        orders = torch.stack([torch.randperm(len(view), generator=shuffler) for shuffler in shufflers]).to(home)
        noise = seeded_generators(self.seeds, self.device, "noise", self.epoch)
        for batch in orders.split(self.config.batch, dim=1):
            inputs = features.index_select(0, batch.flatten()).unflatten(0, batch.shape)
            losses = self._objective(inputs.to(self.device), labels.take(batch).to(self.device), noise, meter)
            losses.mean(-1).sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        figures = self._figures(meter)
        speed = len(view) / (time.perf_counter() - started)
        return [of_seed | {"images_per_second": speed} for of_seed in figures]

    @torch.no_grad()
    def _validate(self) -> Figures:
        meter, labels = Meter(len(self.val)), torch.from_numpy(self.val.labels).to(self.device)
        # The same noise in every epoch, so that luck does not choose between epochs.
        noise = seeded_generators(self.seeds, self.device, "validation noise")
        for rows in chunk_rows(len(self.val)):
            self._objective(to_device(self.val.values[rows], self.device), labels[None, rows], noise, meter)
        return self._figures(meter)

    def _objective(self, features: Tensor, labels: Tensor, noise: list[torch.Generator], meter: Meter) -> Tensor:
        """The loss of each seed on each image."""
        objective = self.stack.objective(features, labels, self.loss, self.config, noise)
        meter.add(objective.logits, labels, loss=objective.loss, **objective.logged)
        return objective.loss

    def _figures(self, meter: Meter) -> Figures:
        figures = meter.figures()
        return [{name: float(values[at]) for name, values in figures.items()} for at in range(len(self.seeds))]


def train_stored_group(trainer: HeadTrainer, head: StoredHead, event_folders: Sequence[Path]) -> None:
    """Run the trainer to its end, with events and checkpoints, and store each seed's weights."""
    checkpoint = head.checkpoints / f"from-seed-{trainer.seeds[0]}.safetensors"
    if checkpoint.exists():
        kept, info = restore_checkpoint(checkpoint, trainer.stack, trainer.optimizer)
        trainer.best = {name: tensor.to(trainer.device) for name, tensor in kept["best"].items()}
        trainer.epoch, trainer.selections = info["epoch"], [Selection(**stored) for stored in info["selections"]]
    epochs = trainer.config.epoch_count
    with ExitStack() as stack:
        logs = [stack.enter_context(event_log(folder, trainer.epoch + 1)) for folder in event_folders]
        bar = stack.enter_context(progress(f"{head.name}, seeds {format_seeds(trainer.seeds)}", epochs, trainer.epoch))
        timer, stop = CheckpointTimer(trainer.config.checkpoint_minutes), stack.enter_context(StopRequest())
        while not trainer.finished:
            learning = trainer.learning
            training, validation = trainer.advance()
            for log, *figures in itertools.compress(zip(logs, training, validation, strict=True), learning):
                log.epoch(trainer.epoch, *figures)
            if (stop_signal := stop.number) or timer.is_due_after(trainer.epoch, trainer.finished):
                selections = list(map(asdict, trainer.selections))
                info = {"epoch": trainer.epoch, "seeds": trainer.seeds, "selections": selections}
                save_checkpoint(checkpoint, trainer.stack, {"best": trainer.best}, trainer.optimizer, info)
                timer.restart()
            if stop_signal:
                raise KeyboardInterrupt(stop_signal)
            loss, accuracy, ece = (
                np.mean([of_seed[name] for of_seed in validation]) for name in ("loss", "accuracy", "ece")
            )
            bar.advance()
            bar.report(f"epoch {trainer.epoch}/{epochs}, val loss {loss:.4f}, accuracy {accuracy:.2f}, ECE {ece:.2f}")
    for position, seed in enumerate(trainer.seeds):
        weights = {name: tensor[position] for name, tensor in trainer.best.items()}
        info = {"seed": seed, "epochs": epochs, "selection": asdict(trainer.selections[position])}
        save_tensors(head.seed_file(seed), weights, info)
