"""Stage 1's loop. Order, augmentation and dropout derive from the seed and the step, so a resumed run is exact."""

import math
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict

import torch
from accelerate.utils import broadcast
from torch import Tensor

from tst_utils.data.splits import Splits
from tst_utils.data.transforms import draw_augmentation
from tst_utils.errors import TstError
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.devices import seed_generators
from tst_utils.models.losses import Loss
from tst_utils.storage.digests import derive_seed
from tst_utils.storage.tensors import Tensors, snapshot
from tst_utils.system.console import Progress, progress, say
from tst_utils.system.stopping import StopRequest
from tst_utils.training.checkpoint import CheckpointTimer, Selection, restore_checkpoint, save_checkpoint
from tst_utils.training.meter import Meter
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.stage1.batches import Batches
from tst_utils.training.stage1.forecast import warn_if_slow
from tst_utils.training.stage1.optimization import learning_rate, make_optimizer
from tst_utils.training.stage1.pauses import Pause, Pauses
from tst_utils.training.tracking import event_log


class Trainer:
    def __init__(
        self, run: Run, backbone: Backbone, loss: Loss, splits: Splits, precision: str, runtime: Runtime
    ) -> None:
        self.run, self.config, self.loss = run, run.config, loss
        self.precision, self.runtime = precision, runtime
        self.backbone = backbone.place(self.runtime.device)
        self.train_set = Batches(splits.sets["train"], backbone.preprocessing, runtime)
        self.val_set = Batches(splits.sets["val"], backbone.preprocessing, runtime)
        self.steps = math.ceil(len(self.train_set) / self.config.batch)
        self.epoch, self.selection = 0, Selection()
        self.best: Tensors = {}
        self.steps_done, self.meter = 0, Meter(len(self.train_set))  # Both of the epoch under way.

        # A pretrained or a user's model may carry parameters that classifying never uses, such as a mask token.
        self.accelerator = self.runtime.accelerator(
            precision, unused_parameters=self.config.pretrained or backbone.foreign
        )
        optimizer = make_optimizer(backbone, self.config)
        if run.checkpoint.exists():
            self.restore(optimizer)
        # The container takes Accelerate's wrappers, which leaves the backbone itself plain.
        self.model, self.optimizer = self.accelerator.prepare(torch.nn.Sequential(backbone), optimizer)
        self.forward = torch.compile(self.model) if self.config.compile else self.model

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        kept, info = restore_checkpoint(self.run.checkpoint, self.backbone, optimizer)
        self.epoch, self.steps_done = info["epoch"], info["step"]
        self.best, self.selection = kept["best"], Selection(**info["selection"])
        if self.steps_done and self.runtime.is_main:
            self.meter.extend({name: column.to(self.runtime.device) for name, column in kept["meter"].items()})
        if self.accelerator.scaler and info["scaler"]:
            self.accelerator.scaler.load_state_dict(info["scaler"])
        within = f" and {self.steps_done} of the next one's {self.steps} steps" if self.steps_done else ""
        say(f"Going on from epoch {self.epoch}{within}.")

    def train(self) -> Selection:
        """Train to the last epoch, and leave the selected weights in the backbone."""
        epochs = self.config.epoch_count
        if epochs == 0:
            self.selection = Selection(validation=self.validate())
            self.best = snapshot(self.backbone.state_dict())
            self.save()
        warn_if_slow(
            self.backbone, (epochs - self.epoch) * len(self.train_set), self.config.batch, self.precision, self.runtime
        )
        with ExitStack() as stack:
            if self.runtime.is_main:
                self.log = stack.enter_context(event_log(self.run.events / "base", self.epoch + 1))
            bar = stack.enter_context(progress("base", epochs * self.steps, self.epoch * self.steps + self.steps_done))
            pauses = Pauses(
                CheckpointTimer(self.config.checkpoint_minutes), stack.enter_context(StopRequest()), self.runtime
            )
            while self.epoch < epochs:
                training, validation = self.train_epoch(bar, pauses), self.validate()
                self.end_epoch(training, validation)
                self.pause(pauses.after_epoch(self.epoch, epochs), pauses.timer)
                bar.report(
                    f"epoch {self.epoch}/{epochs}, loss {training['loss']:.4f}, val loss {validation['loss']:.4f}, "
                    f"accuracy {validation['accuracy']:.2f}, ECE {validation['ece']:.2f}"
                )
        self.backbone.load_state_dict(self.best)
        return self.selection

    def train_epoch(self, bar: Progress, pauses: Pauses) -> dict[str, float]:
        config, images = self.config, len(self.train_set)
        images_left, started = images - self.steps_done * config.batch, time.perf_counter()
        shuffler = torch.Generator().manual_seed(derive_seed(config.seed, "order", self.epoch))
        order = torch.randperm(images, generator=shuffler).to(self.train_set.home)
        draws = draw_augmentation(images, config.seed, self.epoch).to(order.device) if config.augmented else None
        first_step, all_steps = self.epoch * self.steps, config.epoch_count * self.steps
        self.model.train()
        for batch in order.split(config.batch)[self.steps_done :]:
            step = first_step + self.steps_done
            seed_generators(derive_seed(config.seed, "dropout", step, self.runtime.rank), self.runtime.on_gpu)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate(config, step / all_steps)
            self.step(batch, draws, self.meter)
            self.steps_done += 1
            bar.advance()
            if self.steps_done < self.steps:
                self.pause(pauses.after_step(), pauses.timer)
        figures = self.figures(self.meter)
        rate = self.optimizer.param_groups[0]["lr"]
        return figures | {"images_per_second": images_left / (time.perf_counter() - started), "learning_rate": rate}

    def step(self, batch: Tensor, draws: Tensor | None, meter: Meter) -> None:
        """One update from a global batch. Shares may be uneven, so each counts by its number of images."""
        share = batch.tensor_split(self.runtime.world)[self.runtime.rank]
        # A process with no image must still join the gradient exchange: it runs the first ones at zero weight.
        pieces = share.tensor_split(min(self.config.grad_accum, len(share))) if len(share) else (batch[:2],)
        weight = self.runtime.world / len(batch) if len(share) else 0.0
        for piece in pieces:
            with nullcontext() if piece is pieces[-1] else self.accelerator.no_sync(self.model):
                pixels, labels = self.train_set.take(piece, draws)
                logits = self.forward(pixels)
                losses = self.loss(logits, labels)
                self.accelerator.backward(losses.sum() * weight)
            if len(share):
                meter.add(logits, labels, loss=losses)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        self.model.eval()
        for buffer in self.backbone.buffers():
            broadcast(buffer)  # Each process has its own BatchNorm statistics, and the first one's are stored.
        meter = Meter(len(self.val_set))
        size = math.ceil(self.config.batch / (self.runtime.world * self.config.grad_accum))
        for batch in self.runtime.share(torch.arange(len(self.val_set), device=self.val_set.home).split(size)):
            pixels, labels = self.val_set.take(batch)
            with self.runtime.autocast(self.precision):
                logits = self.backbone(pixels)
            meter.add(logits, labels, loss=self.loss(logits, labels))
        return self.figures(meter)

    def figures(self, meter: Meter) -> dict[str, float]:
        return {name: float(value) for name, value in meter.figures(self.runtime).items()}

    def end_epoch(self, training: dict[str, float], validation: dict[str, float]) -> None:
        if not math.isfinite(training["loss"] + validation["loss"]):
            raise self.divergence()
        self.epoch += 1
        self.steps_done, self.meter = 0, Meter(len(self.train_set))
        if self.selection.consider(self.config.select, self.epoch, validation):
            self.best = snapshot(self.backbone.state_dict())
        # Events may run ahead of the checkpoint. After a kill those steps are repeated, and readers drop the old ones.
        self.runtime.on_main(lambda: self.log.epoch(self.epoch, training, validation))

    def divergence(self) -> TstError:
        in_fp32 = ", or go on with --precision fp32" if self.precision == "fp16" else ""
        return TstError(
            f"The loss is no longer finite in epoch {self.epoch + 1}; the last checkpoint is kept. "
            f"Start again with a lower --lr{in_fp32}."
        )

    def pause(self, pause: Pause, timer: CheckpointTimer) -> None:
        if pause.save:
            self.save()
            timer.restart()
        if pause.stop_signal:
            raise KeyboardInterrupt(pause.stop_signal)

    def save(self) -> None:
        columns = self.meter.columns(self.runtime) if self.steps_done else {}
        meter = {name: torch.from_numpy(column) for name, column in columns.items()}
        scaler = self.accelerator.scaler
        info = {
            "epoch": self.epoch,
            "step": self.steps_done,
            "selection": asdict(self.selection),
            "scaler": scaler and scaler.state_dict(),
        }

        def write() -> None:
            # Within an epoch nothing has looked at the loss yet, and a good checkpoint must not give way to a bad one.
            state = [*meter.values(), *self.backbone.state_dict().values()]
            if self.steps_done and not all(tensor.isfinite().all() for tensor in state):
                raise self.divergence()
            save_checkpoint(
                self.run.checkpoint, self.backbone, {"best": self.best, "meter": meter}, self.optimizer, info
            )

        self.runtime.on_main(write)
