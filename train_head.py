"""Stage 2: train a TST or V-TST head on a run's stored features. `accelerate launch train_head.py --help` has more.

A group of seeds trains as one model, and processes share out the groups, so there are no gradients to exchange. A
seed's order and noise derive from that seed and the epoch, the loss is a sum over seeds, and Adam works element by
element. So a seed learns the same whichever seeds run beside it.

`train` has the set-up, `epochs` the loop, and `HeadTrainer` the state.
To try another loop, copy this file and edit `train_step` or `train_epoch`.
"""

from __future__ import annotations

from tst_utils.cli import read_flags, run_script
from tst_utils.config.stages import HeadConfig

if __name__ == "__main__":
    settings = read_flags(HeadConfig)  # First, so that --help and a mistake need not wait for torch.

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from tst_utils.config.names import format_seeds
from tst_utils.console import progress, say, show, warn
from tst_utils.dashboard import is_diagram_due, log_epoch
from tst_utils.data.feature_set import CHUNK_IMAGES, FeatureSet
from tst_utils.errors import TstError, some
from tst_utils.models.devices import to_device
from tst_utils.models.heads import HeadShape, HeadStack, Objective, head_class, seeded_generators
from tst_utils.plugins import Trust
from tst_utils.storage.files import derive_seed, remove_partial_files, require_disk, writing
from tst_utils.storage.tensors import save_tensors, send
from tst_utils.training.checkpoint import (
    STORED_BYTES_A_PARAMETER,
    BestEpoch,
    CheckpointSchedule,
    restore_checkpoint,
    save_checkpoint,
)
from tst_utils.training.compiling import EAGER, CompileMode
from tst_utils.training.features import LoadedRun
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import Runtime, explaining_out_of_memory
from tst_utils.training.stored_head import StoredHead, head_events, head_folder, head_to_continue
from tst_utils.training.tracking import Figures, Meter


def main(config: HeadConfig, runtime: Runtime) -> None:
    head = train_head(config, runtime, config.trust)
    kept = [info["selection"] for info in head.seed_info().values()]
    accuracy, ece, nll = (fmean(own["validation"][name] for own in kept) for name in ("accuracy", "ece", "nll"))
    show(
        f"{head.folder}: the seeds kept epochs {some([own['epoch'] for own in kept], 10)}, with mean validation "
        f"accuracy {accuracy:.2f}, ECE {ece:.2f} and NLL {nll:.4f}."
    )


def train_head(config: HeadConfig, runtime: Runtime, trust: Trust) -> StoredHead:
    """Train a head into its run's folder, or go on with what is there."""
    config = config.with_located_code()
    head_class(config.method).check_settings(config)
    with writing(config.base, runtime):
        run = Run.open(config.base)
        if config.views and config.views > 1 and not run.config.augmented:
            warn(f"{run.folder} was trained without augmentation, so there is one view, not {config.views}.")
        config = config.resolved(run.config)
        run.model_code(trust)  # Refuses a network whose code is not trusted, before anything is changed.
        if config.code_digests():
            try_head(config, run.load_backbone(trust).width, len(run.classes), runtime)
        check_unchanged(run, config, runtime, ["train", "val"])

        if earlier := runtime.on_main(lambda: head_to_continue(run, config)):  # New seeds join its own.
            config = replace(config, seeds=(format_seeds({*config.seed_list, *earlier.config.seed_list}),))
            if not earlier.unfinished(config):
                if (moved := earlier.config.with_code_of(config)) != earlier.config:
                    runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
                say(f"{earlier.folder} is already trained for these seeds and epochs.")
                return earlier
        return train(config, run, runtime, trust)


def try_head(config: HeadConfig, features: int, classes: int, runtime: Runtime) -> None:
    """Run a user's head and loss on made-up input, so that a mistake in them shows before anything is changed."""
    HeadShape.of(config, features, classes).load_loss(config.loss, runtime.device)


def train(config: HeadConfig, run: Run, runtime: Runtime, trust: Trust) -> StoredHead:
    """Set up the folder and the features, and train the unfinished seeds, a group at a time."""
    # Settings. A head's kernels are small, so a graph gains nearly all that there is, and takes no time to compile.
    obstacle = "a head or a loss of your own" if config.code_digests() else None
    compile_mode = CompileMode.choose(runtime, obstacle, wants_both=False) if config.compile else EAGER

    # Model: its shape, and its folder
    loaded_run = LoadedRun(run, config, runtime, trust)
    shape = HeadShape.of(config, loaded_run.backbone.width, len(run.classes))
    head = StoredHead(
        head_folder(run.folder, config.label),
        config,
        shape.features,
        shape.classes,
        run.weights_digest,
        environment={"precision": loaded_run.precision, **runtime.describe()},
        code=config.code_digests(),
    )
    store, sets, views = loaded_run.store(config.reestimate_bn), loaded_run.splits.sets, config.view_list(run.config)
    store.require_room([(sets["val"], None), *((sets["train"], view) for view in views)])
    stored_seeds = len(head.unfinished()) + shape.group_size
    require_disk(run.folder, STORED_BYTES_A_PARAMETER * shape.parameters * stored_seeds, "Training the head")

    def begin() -> list[tuple[int, ...]]:
        remove_partial_files(run.folder)
        head.save()
        return head.groups_to_train(shape.group_size, runtime.world)

    groups = runtime.on_main(begin)

    # Data: the backbone sees each view once, and later heads find its features in the cache.
    val = store.of(sets["val"], "val")
    viewed = [store.of(sets["train"], f"train, view {n + 1}/{len(views)}", view) for n, view in enumerate(views)]

    def train_own_groups() -> None:
        for seeds in runtime.share(groups):
            with explaining_out_of_memory("Pass a smaller --batch-size, --latent-dim or --train-samples."):
                train_group(HeadTrainer(config, shape, seeds, viewed, val, runtime), compile_mode, head, run)

    runtime.together(train_own_groups)
    return head


def train_group(trainer: HeadTrainer, compile_mode: CompileMode, head: StoredHead, run: Run) -> None:
    """Run a group of seeds to its end, with events and checkpoints, and store each seed's best weights."""
    if (path := head.checkpoint(trainer.seeds)).exists():
        trainer.resume(path)
    config, label = trainer.config, f"{head.name}, seeds {format_seeds(trainer.seeds)}"
    steps = math.ceil(len(trainer.views[0]) / config.batch)  # Of an epoch.
    with ExitStack() as stack:
        folders = [head_events(run, head.name, seed) for seed in trainer.seeds]
        writers = [stack.enter_context(SummaryWriter(folder, purge_step=trainer.epoch + 1)) for folder in folders]
        bar = stack.enter_context(progress(label, config.epoch_count, trainer.epoch))
        checkpoints = stack.enter_context(CheckpointSchedule(partial(trainer.save, path), config.checkpoint_minutes))
        learning = trainer.learning  # As it was when the epoch began, so that a seed's last epoch is logged too.
        for training, validation in epochs(trainer, compile_mode):
            is_due = is_diagram_due(trainer.epoch, config.epoch_count, steps, most=10)
            for at in itertools.compress(range(len(writers)), learning):
                # Drawing takes as long as a seed's epoch, so the first seed stands for its group.
                log_epoch(writers[at], trainer.epoch, training[at], validation[at], with_diagram=is_due and at == 0)
            learning = trainer.learning
            checkpoints.after_epoch(trainer.epoch, is_last=trainer.finished)
            loss, accuracy, ece = (fmean(own[name] for own in validation) for name in ("loss", "accuracy", "ece"))
            bar.advance()
            status = f"val loss {loss:.4f}, accuracy {accuracy:.2f}, ECE {ece:.2f}"
            bar.report(f"epoch {trainer.epoch}/{config.epoch_count}, {status}")
    trainer.save_best(head)


def epochs(trainer: HeadTrainer, compile_mode: CompileMode = EAGER) -> Iterator[tuple[list[Figures], list[Figures]]]:
    """Train to the end, and yield each epoch's training and validation figures. `tst calibrate` runs this loop too."""
    objective = compile_mode.for_model(trainer.stack.objective)
    step = compile_mode.for_step(partial(train_step, trainer, objective), trainer.optimizer)
    while not trainer.finished:
        with trainer.stack.training_epoch(trainer.epoch):
            training = train_epoch(trainer, step)
        validation = validate(trainer)
        trainer.end_epoch(training, validation)
        yield training, validation


def train_epoch(trainer: HeadTrainer, step: Callable[..., Objective]) -> list[Figures]:
    """One pass over the epoch's view, in which each seed has its own order and noise."""
    started, config, device = time.perf_counter(), trainer.config, trainer.device
    view, loss = trainer.views[trainer.epoch % len(trainer.views)], trainer.loss
    features, labels = trainer.tensors(view)
    seeds = [derive_seed(seed, "order", trainer.epoch) for seed in trainer.seeds]
    orders = torch.stack([loss.draw_order(view.labels, seed) for seed in seeds])
    generators, meter = seeded_generators(trainer.seeds, device, "noise", trainer.epoch), Meter(orders.shape[1])
    for batch in orders.to(labels.device).split(loss.in_whole_sets(config.batch), dim=1):  # Of (seeds, images)
        inputs = send(features.index_select(0, batch.flatten()).unflatten(0, batch.shape), device)
        targets = send(labels.take(batch), device)
        result = step(inputs, targets, trainer.stack.draw_noise(generators, config.train_samples, batch.shape[1]))
        meter.add(result.logits, targets, loss=result.loss, **result.logged)
    for own in (figures := meter.figures()):
        own["images_per_second"] = meter.images / (time.perf_counter() - started)
    return figures


def train_step(
    trainer: HeadTrainer, objective: Callable[..., Objective], features: Tensor, labels: Tensor, noise: Tensor | None
) -> Objective:
    """One update of every seed.

    --compile may replay this as a CUDA graph, which skips the Python. So what changes between steps must be a tensor:
    a number that Python or NumPy draws here would be drawn once.
    """
    result = objective(features, labels, trainer.loss, trainer.config, noise)
    result.loss.mean(-1).sum().backward()
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    return result.detached()


@torch.no_grad()
def validate(trainer: HeadTrainer) -> list[Figures]:
    """Each seed's figures on the validation set."""
    config, device, loss = trainer.config, trainer.device, trainer.loss.for_validation()
    features, labels = trainer.tensors(trainer.val)
    order = send(torch.from_numpy(loss.validation_order(len(labels))), labels.device)
    # The same noise in every epoch, so that luck does not choose between epochs.
    generators, meter = seeded_generators(trainer.seeds, device, "validation noise"), Meter(len(labels))
    for rows in order.split(config.batch if loss.reads_batch else CHUNK_IMAGES):
        inputs, targets = send(features[rows], device), send(labels[None, rows], device)
        noise = trainer.stack.draw_noise(generators, config.train_samples, len(inputs))
        result = trainer.stack.objective(inputs, targets, loss, config, noise)
        meter.add(result.logits, targets, loss=result.loss, **result.logged)
    return meter.figures()


class HeadTrainer:
    """A group of seeds in training: the data, the model, its optimizer, and each seed's best weights so far."""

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
        self.loss = shape.load_loss(config.loss, self.device)
        self.stack = shape.build(seeds).to(self.device)
        self.optimizer = torch.optim.Adam(self.stack.parameters(), config.lr, fused=True)
        self.best_weights = {name: tensor.clone() for name, tensor in self.stack.stacked_weights().items()}
        self.best_epochs = [BestEpoch() for _ in seeds]
        self.epoch = 0
        self._on_device: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def learning(self) -> list[bool]:
        """Whether each seed still counts. One out of patience runs on with its group, but is no longer selected."""
        patience = self.config.patience or math.inf
        return [self.epoch - best.epoch < patience for best in self.best_epochs]

    @property
    def finished(self) -> bool:
        return self.epoch >= self.config.epoch_count or not any(self.learning)

    def best_stack(self) -> HeadStack:
        """A copy on the CPU, with each seed's best weights so far."""
        stack = self.stack.shape.build(self.seeds)
        stack.load_stacked({name: tensor.cpu() for name, tensor in self.best_weights.items()})
        return stack

    def tensors(self, data: FeatureSet) -> tuple[Tensor, Tensor]:
        """The features and labels of a view or of `val`. They stay on the device while it has room."""
        if id(data) not in self._on_device:
            home = self.runtime.home_for(data.values.nbytes)
            self._on_device[id(data)] = to_device(data.values, home), to_device(data.labels, home)
        return self._on_device[id(data)]

    def end_epoch(self, training: list[Figures], validation: list[Figures]) -> None:
        """Keep each seed's weights if they are its best."""
        learning = self.learning
        self.epoch += 1
        weights = self.stack.stacked_weights()
        for position in itertools.compress(range(len(self.seeds)), learning):
            if not math.isfinite(training[position]["loss"] + validation[position]["loss"]):
                raise TstError(
                    f"The loss of seed {self.seeds[position]} is no longer finite in epoch {self.epoch}; "
                    "the last checkpoint is kept. Train a head with a lower --lr."
                )
            if self.best_epochs[position].consider(self.config.select, self.epoch, validation[position]):
                for name, tensor in weights.items():
                    self.best_weights[name][position] = tensor[position]

    def save(self, path: Path) -> None:
        info = {"epoch": self.epoch, "seeds": self.seeds, "selections": list(map(asdict, self.best_epochs))}
        save_checkpoint(path, self.stack, {"best": self.best_weights}, self.optimizer, info)

    def resume(self, path: Path) -> None:
        kept, info = restore_checkpoint(path, self.stack, self.optimizer)
        self.best_weights = {name: tensor.to(self.device) for name, tensor in kept["best"].items()}
        self.epoch, self.best_epochs = info["epoch"], [BestEpoch(**stored) for stored in info["selections"]]

    def save_best(self, head: StoredHead) -> None:
        for position, seed in enumerate(self.seeds):
            weights = {name: tensor[position] for name, tensor in self.best_weights.items()}
            info = {"seed": seed, "epochs": self.config.epoch_count, "selection": asdict(self.best_epochs[position])}
            save_tensors(head.seed_file(seed), weights, info)


if __name__ == "__main__":
    run_script(main, settings)
