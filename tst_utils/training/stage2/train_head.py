"""Stage 2: train a head's seeds on a run's stored features, or go on with them."""

import math
from dataclasses import replace

from tst_utils.config.names import format_seeds
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError
from tst_utils.storage.files import remove_partial_files, require_disk
from tst_utils.system.console import say, warn
from tst_utils.training.checkpoint import STORED_BYTES_A_PARAMETER, checkpoint_info
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import explaining_out_of_memory, runtime
from tst_utils.training.stage2.head_loop import HeadTrainer, train_stored_group
from tst_utils.training.stage2.stored_head import FREE_SETTINGS, StoredHead, group_size, head_events, head_folder
from tst_utils.training.workspace import Workspace


def train_head(config: HeadConfig) -> StoredHead:
    world = runtime()
    with world.writing(config.base):
        run = Run.open(config.base)
        if config.views and config.views > 1 and not run.config.augmented:
            warn(f"{run.folder} was trained without augmentation, so there is one view, not {config.views}.")
        config = config.resolved(run.config)
        check_unchanged(run, config, ["train", "val"])
        earlier = world.on_main(lambda: _head_to_continue(run, config))
        if earlier:
            config = replace(config, seeds=(format_seeds({*config.seed_list, *earlier.config.seed_list}),))
            if not replace(earlier, config=config).unfinished():
                say(f"{earlier.folder} is already trained for these seeds and epochs.")
                return earlier

        workspace = Workspace(run, config)
        store, sets = workspace.store(config.reestimate_bn), workspace.splits.sets
        environment = {"precision": workspace.precision, **world.describe()}
        features = run.backbone.classifier.in_features
        head = StoredHead(
            head_folder(run.folder, config.label), config, features, len(run.classes), run.weights_digest, environment
        )
        views = config.view_list(run.config)
        store.require_room([(sets["val"], None), *((sets["train"], view) for view in views)])
        seeds = len(head.unfinished()) + group_size(head.shape)
        require_disk(run.folder, STORED_BYTES_A_PARAMETER * head.shape.parameters * seeds, "Training the head")

        def begin() -> list[tuple[int, ...]]:
            remove_partial_files(run.folder)
            head.save()
            return _groups(head, world.world)

        groups = world.on_main(begin)
        val = store.of(sets["val"], "val")
        train = [store.of(sets["train"], f"train, view {n + 1}/{len(views)}", view) for n, view in enumerate(views)]

        def train_own_groups() -> None:
            for seeds in world.share(groups):
                with explaining_out_of_memory("Pass a smaller --batch-size, --latent-dim or --train-samples."):
                    trainer = HeadTrainer(config, head.shape, seeds, train, val)
                    train_stored_group(trainer, head, [head_events(run, head.name, seed) for seed in seeds])

        world.together(train_own_groups)
        return head


def _head_to_continue(run: Run, config: HeadConfig) -> StoredHead | None:
    folder, digest = head_folder(run.folder, config.label), run.weights_digest
    if not (folder / "config.yaml").exists():
        return None
    head = StoredHead.open(folder)
    checkpoints = [checkpoint_info(file) for file in head.checkpoints.glob("*.safetensors")]
    if not (checkpoints or head.seed_info()):
        return None  # It failed in its first epoch: the settings that mend it are welcome.
    if head.base_digest != digest:
        aside = run.folder / "outdated-heads" / head.base_digest / head.name
        aside.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(aside)
        if (events := head_events(run, head.name, 0).parent).exists():
            events.rename(aside / "tensorboard")
        warn(f"The base model has changed since {head.name} was trained. The old head is now in {aside}.")
        return None
    if differences := config.differences(head.config, FREE_SETTINGS):
        raise TstError(f"{folder} has other settings: {'; '.join(differences)}. Use those, or another --name.")
    done = max([info["epoch"] for info in checkpoints] + [info["epochs"] for info in head.seed_info().values()])
    if config.epoch_count < done:
        raise TstError(
            f"{folder} has already trained for {done} epochs. Pass --epochs {done} or more, or another --name."
        )
    return head


def _groups(head: StoredHead, processes: int) -> list[tuple[int, ...]]:
    """The unfinished seeds, in groups that train as one model. Seeds that share a checkpoint stay together."""
    left = set(head.unfinished())
    begun = [tuple(checkpoint_info(file)["seeds"]) for file in sorted(head.checkpoints.glob("*.safetensors"))]
    new = sorted(left.difference(*begun))
    size = min(group_size(head.shape), max(1, math.ceil(len(new) / processes)))
    return [seeds for seeds in begun if left & set(seeds)] + [
        tuple(new[at : at + size]) for at in range(0, len(new), size)
    ]
