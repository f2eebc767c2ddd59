"""Stage 1: train a base classifier. `accelerate launch train_base.py --help` lists the settings.

Order, augmentation and dropout derive from the seed and the step, so a run that is resumed ends with the weights of an
unbroken one. To try another loop, copy this file and edit `train_step` or `train`.

Three things differ from the usual Accelerate script. The images stay on the device, so there is no DataLoader.
Gradients accumulate over the pieces of one batch, and not over batches. And a checkpoint is one atomic file without
pickles, which `save_state` does not give. `runtime` wraps Accelerate's PartialState: it has `rank`, `world`,
`is_main` and `on_main(f)`.
"""

from tst_utils.cli import read_flags, run_script
from tst_utils.config.stages import BaseConfig

if __name__ == "__main__":
    settings = read_flags(BaseConfig)  # First, so that --help and a mistake need not wait for torch.

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, broadcast
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from tst_utils.console import progress, say, show
from tst_utils.dashboard import is_diagram_due, log_epoch, log_result
from tst_utils.data.batches import Batches
from tst_utils.data.splits import DatasetLoader, fitted_classes
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone, ForLoss
from tst_utils.models.build import new_backbone
from tst_utils.models.devices import autocast, seed_generators
from tst_utils.models.losses import Loss, load_loss
from tst_utils.storage.files import derive_seed, require_disk, writing
from tst_utils.storage.tensors import Tensors, load_tensors, load_weights, snapshot
from tst_utils.training.base_run import begin_run, find_earlier_run, finish_run, is_already_trained
from tst_utils.training.checkpoint import BestEpoch, CheckpointSchedule, restore_checkpoint, save_checkpoint
from tst_utils.training.compiling import EAGER, CompileMode
from tst_utils.training.epoch import Epochs, even_parts
from tst_utils.training.recipe import learning_rate, make_optimizer, say_expected_time
from tst_utils.training.run import Run
from tst_utils.training.run_images import training_splits
from tst_utils.training.runtime import Runtime, explaining_out_of_memory
from tst_utils.training.tracking import Figures, Meter


def main(config: BaseConfig, runtime: Runtime) -> None:
    run = train_base(config, runtime)
    result, figures = run.result, run.result.validation
    show(
        f"{run.folder}: kept epoch {result.selected_epoch} of {result.epochs}, with validation accuracy "
        f"{figures['accuracy']:.2f}, ECE {figures['ece']:.2f} and NLL {figures['nll']:.4f}."
    )


def train_base(config: BaseConfig, runtime: Runtime) -> Run:
    """Train into the run's folder, or go on with what is there."""
    with writing(config.folder, runtime):
        config, earlier = find_earlier_run(config, runtime)
        if earlier and is_already_trained(earlier, config, runtime):
            say(f"{config.folder} is already trained for {config.epoch_count} epochs.")
            return earlier
        remedy = f"Pass --grad-accum {2 * config.grad_accum}, which keeps the global batch."
        with explaining_out_of_memory(f"{remedy} Or drop --compile." if config.compile else remedy):
            return train(config, earlier, runtime)


def train(config: BaseConfig, earlier: Run | None, runtime: Runtime) -> Run:
    """Set up, loop and save. `earlier` is the unfinished run in the folder, if there is one."""
    # Settings
    recipe, precision, device = config.full_recipe, runtime.precision(config.precision), runtime.device
    obstacle = graph_obstacle(config, runtime)
    compile_mode = CompileMode.choose(runtime, obstacle, wants_both=True) if config.compile else EAGER

    # Data: the files and their classes. The images are decoded below, at the size that the model takes.
    datasets = DatasetLoader.of(config, runtime)
    parts = datasets.divide(config.dataset, datasets.sources(config.dataset), by_groups=not earlier)
    classes = earlier.classes if earlier else fitted_classes(parts)
    if len(classes) < 2:
        raise TstError(f"{config.dataset} has a single class, '{classes[0]}'. A classifier needs at least two.")

    # Model
    torch.manual_seed(derive_seed(config.seed, "initial weights"))
    backbone = new_backbone(config, classes, runtime).place(device)
    loss_function = load_loss(config.loss, backbone.width, len(classes), device, config.label_smoothing)
    if config.init_weights and not earlier:
        load_weights(backbone.network, load_tensors(config.init_weights), config.init_weights)
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    # A checkpoint is four times the weights, and is written beside the last one.
    require_disk(config.folder, weight_bytes * (5 if earlier else 9), "Training")

    # Images
    splits, files = training_splits(config, earlier, datasets, parts, backbone.preprocessing.geometry)
    run = begin_run(config, earlier, splits, files, precision, runtime)
    train_set, val_set = (
        Batches(images, backbone.preprocessing, runtime.home_for(images.store.nbytes), device)
        for images in (splits.sets["train"], splits.sets["val"])
    )
    epochs = Epochs(config, train_set, loss_function, runtime)
    steps = epochs.steps  # Of an epoch.
    say(
        f"{config.model} on {config.dataset}: {len(train_set):,} training and {len(val_set):,} validation images, "
        f"{precision} on {runtime.world} x {runtime.device_name}."
    )
    if loss_function.reads_batch and (parts_of_batch := runtime.world * config.grad_accum) > 1:
        say(f"Your loss sees each batch of {recipe.batch_size} images in {parts_of_batch} parts, one at a time.")

    # Accelerate, the optimizer, and the checkpoint to go on from
    AcceleratorState._reset_state()  # It keeps one precision for a process's life, and a study trains many bases.
    has_spare_parameters = config.pretrained or backbone.is_users_code  # Such as a mask token, which is never used.
    accelerator = Accelerator(
        cpu=not runtime.on_gpu,
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_spare_parameters)],
    )
    optimizer = make_optimizer(backbone, recipe, precision)
    state = TrainingState(run, backbone, optimizer, accelerator.scaler, runtime, Meter(epochs.images))
    if run.checkpoint.exists():
        state.resume()
        within = f" and {state.step} of the next one's {steps} steps" if state.step else ""
        say(f"Going on from epoch {state.epoch}{within}.")
    say_expected_time(config, backbone, splits, state.epoch, precision, runtime)

    # The step
    model, optimizer = accelerator.prepare(ForLoss(backbone, loss_function.reads_features), optimizer)
    model = compile_mode.for_model(model)
    update = partial(train_step, accelerator, model, optimizer, loss_function, config.grad_accum)
    run_step = compile_mode.for_step(update, optimizer)

    if recipe.epochs == 0:  # The given weights are adopted as they are.
        state.best_epoch = BestEpoch(
            validation=dict(validate(backbone, val_set, loss_function, config, precision, runtime))
        )
        state.best_weights = snapshot(backbone.state_dict())
        state.save()

    # A killed run may have logged epochs after its checkpoint, which are purged.
    tensorboard: Any = nullcontext()
    if runtime.is_main:
        tensorboard = SummaryWriter(run.events / "base", purge_step=state.epoch + 1)

    # The loop. Nothing in a step reads a value back, so the host runs ahead of the device.
    with (
        tensorboard as writer,
        progress("base", recipe.epochs * steps, state.epoch * steps + state.step) as bar,
        CheckpointSchedule(state.save, config.checkpoint_minutes, runtime) as checkpoints,
    ):
        for epoch in range(state.epoch, recipe.epochs):
            started, images_left = time.perf_counter(), epochs.images - state.step * epochs.batch_size
            epochs.draw(epoch)
            rates = [learning_rate(recipe, (epoch * steps + step) / (recipe.epochs * steps)) for step in range(steps)]
            device_rates = torch.tensor(rates, device=device)

            model.train()
            for step in range(state.step, steps):
                seed = derive_seed(config.seed, "dropout", epoch * steps + step, runtime.rank)
                seed_generators(seed, runtime.on_gpu)
                batch, loss_factor = epochs.own_share(step)
                logits, losses = run_step(*batch, loss_factor, device_rates[step])
                if loss_factor:
                    state.meter.add(logits, batch.labels, loss=losses)
                state.step = step + 1
                bar.advance()
                if state.step < steps:
                    checkpoints.after_step()
            [training] = state.meter.figures(runtime)
            training["images_per_second"] = images_left / (time.perf_counter() - started)
            training["learning_rate"] = rates[-1]

            # Evaluate, log and save
            validation = validate(backbone, val_set, loss_function, config, precision, runtime)
            state.end_epoch(training, validation)
            with_diagram = is_diagram_due(state.epoch, recipe.epochs, steps, most=100)
            runtime.on_main(partial(log_epoch, writer, state.epoch, training, validation, with_diagram))
            checkpoints.after_epoch(state.epoch, is_last=state.epoch == recipe.epochs)
            bar.report(
                f"epoch {state.epoch}/{recipe.epochs}, loss {training['loss']:.4f}, val loss {validation['loss']:.4f}, "
                f"accuracy {validation['accuracy']:.2f}, ECE {validation['ece']:.2f}"
            )

    backbone.load_state_dict(state.best_weights)
    finished = runtime.on_main(lambda: finish_run(run, backbone, state.best_epoch))
    runtime.on_main(lambda: log_result(finished))
    return finished


def train_step(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    loss_function: Loss,
    grad_accum: int,
    pixels: Tensor,
    labels: Tensor,
    blended_labels: Tensor | None,
    blended_share: Tensor | None,
    loss_factor: float,
    lr: Tensor,
) -> tuple[Tensor, Tensor]:
    """One update, from this process's share of a `Batch`. Returns each image's logits and loss.

    `loss_factor` is the number of processes over the size of the whole batch. Accelerate applies autocast and the fp16
    scaler.

    --compile may replay this as a CUDA graph, which skips the Python. So what changes between steps must be a tensor:
    a number that Python or NumPy draws here would be drawn once.
    """
    pieces, all_logits, all_losses = even_parts(len(labels), grad_accum, loss_function.set_size), [], []
    for rows in pieces:
        with nullcontext() if rows is pieces[-1] else accelerator.no_sync(model):
            logits, features = model(pixels[rows])
            losses = loss_function(logits, labels[rows], features)
            if blended_labels is not None and blended_share is not None:
                losses = losses.lerp(loss_function(logits, blended_labels[rows], features), blended_share)
            accelerator.backward(losses.sum() * loss_factor)
        all_logits.append(logits.detach())
        all_losses.append(losses.detach())
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return torch.cat(all_logits), torch.cat(all_losses)


@torch.no_grad()
def validate(
    backbone: Backbone, val_set: Batches, loss_function: Loss, config: BaseConfig, precision: str, runtime: Runtime
) -> Figures:
    """The loss, accuracy, NLL and ECE on the validation set."""
    backbone.eval()
    for buffer in backbone.buffers():
        broadcast(buffer)  # Each process has its own BatchNorm statistics, and the first one's are stored.
    meter = Meter(len(val_set))
    size = math.ceil(config.full_recipe.batch_size / (runtime.world * config.grad_accum))
    model, loss_function = ForLoss(backbone, loss_function.reads_features), loss_function.for_validation()
    order = loss_function.validation_order(len(val_set))
    for batch in runtime.share(np.split(order, range(size, len(order), size))):
        pixels, labels = val_set.take(batch)
        with autocast(runtime.device, precision):
            logits, features = model(pixels)
        meter.add(logits, labels, loss=loss_function(logits, labels, features))
    return meter.figures(runtime)[0]


def graph_obstacle(config: BaseConfig, runtime: Runtime) -> str | None:
    """What keeps a step from being replayed as a CUDA graph. Code from elsewhere may branch or count in Python."""
    if runtime.world > 1:
        return "several processes"
    return "a network or a loss from elsewhere" if config.pretrained or config.code_digests() else None


@dataclass
class TrainingState:
    """All that a checkpoint holds: where the run stands, its weights, its optimizer and its best epoch so far."""

    run: Run
    backbone: Backbone
    optimizer: Optimizer
    scaler: torch.GradScaler | None
    runtime: Runtime
    meter: Meter  # Like `step`, of the epoch under way.
    step: int = 0
    epoch: int = 0
    best_epoch: BestEpoch = field(default_factory=BestEpoch)
    best_weights: Tensors = field(default_factory=dict)

    def end_epoch(self, training: Figures, validation: Figures) -> None:
        """Count the epoch, and keep its weights if they are the best so far."""
        if not math.isfinite(training["loss"] + validation["loss"]):
            raise self.divergence()
        self.epoch, self.step, self.meter = self.epoch + 1, 0, Meter(self.meter.images)
        if self.best_epoch.consider(self.run.config.select, self.epoch, validation):
            self.best_weights = snapshot(self.backbone.state_dict())

    def divergence(self) -> TstError:
        in_fp32 = ", or go on with --precision fp32" if self.scaler else ""
        return TstError(
            f"The loss is no longer finite in epoch {self.epoch + 1}; the last checkpoint is kept. "
            f"Start again with a lower --lr{in_fp32}."
        )

    def save(self) -> None:
        """Write the checkpoint. All processes must call this."""
        columns = self.meter.columns(self.runtime) if self.step else {}
        self.runtime.on_main(lambda: self._write({name: torch.from_numpy(column) for name, column in columns.items()}))

    def _write(self, meter: Tensors) -> None:
        # Within an epoch nothing has looked at the loss yet, and a good checkpoint must not give way to a bad one.
        tensors = [*meter.values(), *self.backbone.state_dict().values()]
        if self.step and not all(tensor.isfinite().all() for tensor in tensors):
            raise self.divergence()
        scaler = self.scaler and self.scaler.state_dict()
        info = {"epoch": self.epoch, "step": self.step, "selection": asdict(self.best_epoch), "scaler": scaler}
        kept = {"best": self.best_weights, "meter": meter}
        save_checkpoint(self.run.checkpoint, self.backbone, kept, self.optimizer, info)

    def resume(self) -> None:
        kept, info = restore_checkpoint(self.run.checkpoint, self.backbone, self.optimizer)
        self.epoch, self.step = info["epoch"], info["step"]
        self.best_weights, self.best_epoch = kept["best"], BestEpoch(**info["selection"])
        if self.step and self.runtime.is_main:
            self.meter.extend({name: column.to(self.runtime.device) for name, column in kept["meter"].items()})
        if self.scaler and info["scaler"]:
            self.scaler.load_state_dict(info["scaler"])


if __name__ == "__main__":
    run_script(main, settings)
