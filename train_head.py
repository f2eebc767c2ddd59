"""Stage 2: train a TST or V-TST head on a run's stored features. `accelerate launch train_head.py --help` has more.

A group of seeds trains as one model, and processes share out the groups, so there are no gradients to exchange. A
seed's order and noise derive from that seed and the epoch, the loss is a sum over seeds, and Adam works element by
element. So a seed learns the same whichever seeds run beside it.

`train` has the set-up and `epochs` the loop. `HeadTrainer` holds the model, its optimizer and the best weights.
To try another loop, copy this file and edit `train_step` or `train_epoch`.
"""

from tst_utils.cli import read_flags, run_script
from tst_utils.config.stages import HeadConfig

if __name__ == "__main__":
    settings = read_flags(HeadConfig)  # First, so that --help and a mistake need not wait for torch.

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from tst_utils.config.names import format_seeds
from tst_utils.console import progress, say, show, warn
from tst_utils.data.feature_set import chunk_rows
from tst_utils.errors import some
from tst_utils.models.devices import CPU
from tst_utils.models.heads import HeadShape, Objective, head_class, seeded_generators
from tst_utils.plugins import Trust
from tst_utils.storage.files import remove_partial_files, require_disk, writing
from tst_utils.storage.tensors import send
from tst_utils.training.checkpoint import STORED_BYTES_A_PARAMETER, CheckpointSchedule, StopRequest
from tst_utils.training.features import Workspace
from tst_utils.training.head_trainer import Figures, HeadTrainer, try_head
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import (
    GraphedStep,
    Runtime,
    SpeedUps,
    choose_speed_ups,
    compiled,
    explaining_out_of_memory,
)
from tst_utils.training.stored_head import StoredHead, head_events, head_folder, head_to_continue
from tst_utils.training.tracking import Meter, tagged

NO_SPEED_UPS = SpeedUps()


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
        run.model_code(trust)
        if config.code_digests():
            try_head(config, run.load_backbone(trust).classifier.in_features, len(run.classes), runtime)
        check_unchanged(run, config, runtime, ["train", "val"])
        if earlier := runtime.on_main(lambda: head_to_continue(run, config)):
            config = replace(config, seeds=(format_seeds({*config.seed_list, *earlier.config.seed_list}),))
            if not earlier.unfinished(config):
                if (moved := earlier.config.with_code_of(config)) != earlier.config:
                    runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
                say(f"{earlier.folder} is already trained for these seeds and epochs.")
                return earlier
        return train(config, run, runtime, trust)


def train(config: HeadConfig, run: Run, runtime: Runtime, trust: Trust) -> StoredHead:
    # Settings. A head's kernels are small, so a graph gains nearly all that there is, and takes no time to compile.
    obstacle = "a head or a loss of your own" if config.code_digests() else None
    speed_ups = choose_speed_ups(runtime, obstacle, wants_both=False) if config.compile else NO_SPEED_UPS

    # Model: its shape, and its folder
    workspace = Workspace(run, config, runtime, trust)
    shape = HeadShape.of(config, workspace.backbone.classifier.in_features, len(run.classes))
    head = StoredHead(
        head_folder(run.folder, config.label),
        config,
        shape.features,
        shape.classes,
        run.weights_digest,
        environment={"precision": workspace.precision, **runtime.describe()},
        code=config.code_digests(),
    )
    store, sets, views = workspace.store(config.reestimate_bn), workspace.splits.sets, config.view_list(run.config)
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
                train_group(HeadTrainer(config, shape, seeds, viewed, val, runtime), speed_ups, head, run)

    runtime.together(train_own_groups)
    return head


def train_group(trainer: HeadTrainer, speed_ups: SpeedUps, head: StoredHead, run: Run) -> None:
    """Run a group of seeds to its end, with events and checkpoints, and store each seed's best weights."""
    trainer.resume(head)
    config, label = trainer.config, f"{head.name}, seeds {format_seeds(trainer.seeds)}"
    with ExitStack() as stack:
        # Accelerate's tracker writes one curve, from the first process. Here each seed has its own, on any process.
        folders = [str(head_events(run, head.name, seed)) for seed in trainer.seeds]
        writers = [stack.enter_context(SummaryWriter(folder, purge_step=trainer.epoch + 1)) for folder in folders]
        bar = stack.enter_context(progress(label, config.epoch_count, trainer.epoch))
        stop = stack.enter_context(StopRequest())
        checkpoints = CheckpointSchedule(partial(trainer.save_checkpoint, head), config.checkpoint_minutes, stop)
        learning = trainer.learning
        for training, validation in epochs(trainer, speed_ups):
            for writer, *figures in itertools.compress(zip(writers, training, validation, strict=True), learning):
                for tag, value in tagged(*figures).items():
                    writer.add_scalar(tag, value, trainer.epoch)
                writer.flush()
            learning = trainer.learning
            checkpoints.after_epoch(trainer.epoch, is_last=trainer.finished)
            loss, accuracy, ece = (fmean(own[name] for own in validation) for name in ("loss", "accuracy", "ece"))
            bar.advance()
            status = f"val loss {loss:.4f}, accuracy {accuracy:.2f}, ECE {ece:.2f}"
            bar.report(f"epoch {trainer.epoch}/{config.epoch_count}, {status}")
    trainer.save_best(head)


def epochs(trainer: HeadTrainer, speed_ups: SpeedUps = NO_SPEED_UPS) -> Iterator[tuple[Figures, Figures]]:
    """The loop, which `tst calibrate` runs too. It yields each epoch's training and validation figures."""
    objective = compiled(trainer.stack.objective) if speed_ups.kernels else trainer.stack.objective
    step: Callable[..., Objective] = partial(train_step, trainer, objective)
    if speed_ups.graph:
        step = GraphedStep(step, trainer.optimizer)
    while not trainer.finished:
        with trainer.stack.training_epoch(trainer.epoch):
            training = train_epoch(trainer, step)
        validation = validate(trainer)
        trainer.end_epoch(training, validation)
        yield training, validation


def train_epoch(trainer: HeadTrainer, step: Callable[..., Objective]) -> Figures:
    started, config, device = time.perf_counter(), trainer.config, trainer.device
    features, labels = trainer.tensors(trainer.views[trainer.epoch % len(trainer.views)])
    shufflers = seeded_generators(trainer.seeds, CPU, "order", trainer.epoch)
    orders = torch.stack([torch.randperm(len(labels), generator=shuffler) for shuffler in shufflers])
    generators, meter = seeded_generators(trainer.seeds, device, "noise", trainer.epoch), Meter(len(labels))
    for batch in orders.to(labels.device).split(config.batch, dim=1):  # Of (seeds, images)
        inputs = send(features.index_select(0, batch.flatten()).unflatten(0, batch.shape), device)
        targets = send(labels.take(batch), device)
        result = step(inputs, targets, trainer.stack.draw_noise(generators, config.train_samples, batch.shape[1]))
        meter.add(result.logits, targets, loss=result.loss, **result.logged)
    figures = meter.means_by_seed()
    return [own | {"images_per_second": len(labels) / (time.perf_counter() - started)} for own in figures]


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
def validate(trainer: HeadTrainer) -> Figures:
    config, device = trainer.config, trainer.device
    features, labels = trainer.tensors(trainer.val)
    # The same noise in every epoch, so that luck does not choose between epochs.
    generators, meter = seeded_generators(trainer.seeds, device, "validation noise"), Meter(len(labels))
    for rows in chunk_rows(len(labels)):
        inputs, targets = send(features[rows], device), send(labels[None, rows], device)
        noise = trainer.stack.draw_noise(generators, config.train_samples, len(inputs))
        result = trainer.stack.objective(inputs, targets, trainer.loss, config, noise)
        meter.add(result.logits, targets, loss=result.loss, **result.logged)
    return meter.means_by_seed()


if __name__ == "__main__":
    run_script(main, settings)
