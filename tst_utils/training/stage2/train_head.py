"""Stage 2: train a head's seeds on a run's stored features, or go on with them."""

import math
from dataclasses import replace

from tst_utils.config.names import format_seeds
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError
from tst_utils.models.heads.stack import HeadShape, head_class
from tst_utils.models.losses import load_loss
from tst_utils.storage.files import numbered, remove_partial_files, require_disk, writing
from tst_utils.system.console import say, warn
from tst_utils.system.user_code import Trust
from tst_utils.training.checkpoint import STORED_BYTES_A_PARAMETER, checkpoint_info
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import Runtime, explaining_out_of_memory
from tst_utils.training.stage2.head_loop import HeadTrainer, train_stored_group
from tst_utils.training.stage2.stored_head import FREE_SETTINGS, StoredHead, head_events, head_folder
from tst_utils.training.workspace import Workspace


def train_head(config: HeadConfig, runtime: Runtime, trust: Trust) -> StoredHead:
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
        earlier = runtime.on_main(lambda: _head_to_continue(run, config))
        if earlier:
            config = replace(config, seeds=(format_seeds({*config.seed_list, *earlier.config.seed_list}),))
            if not earlier.unfinished(config):
                if (moved := earlier.config.with_code_of(config)) != earlier.config:
                    runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
                say(f"{earlier.folder} is already trained for these seeds and epochs.")
                return earlier
        return _train(config, Workspace(run, config, runtime, trust))


def try_head(config: HeadConfig, features: int, classes: int, runtime: Runtime) -> None:
    """Run a user's head and loss on made-up input, so that a mistake in them shows before anything is changed."""
    load_loss(config.loss, classes, runtime.device)
    HeadShape.of(config, features, classes).build([0])


def _train(config: HeadConfig, workspace: Workspace) -> StoredHead:
    run, runtime = workspace.run, workspace.runtime
    store, sets = workspace.store(config.reestimate_bn), workspace.splits.sets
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
    views = config.view_list(run.config)
    store.require_room([(sets["val"], None), *((sets["train"], view) for view in views)])
    stored_seeds = len(head.unfinished()) + shape.group_size
    require_disk(run.folder, STORED_BYTES_A_PARAMETER * shape.parameters * stored_seeds, "Training the head")

    def begin() -> list[tuple[int, ...]]:
        remove_partial_files(run.folder)
        head.save()
        return _groups(head, shape.group_size, runtime.world)

    groups = runtime.on_main(begin)
    val = store.of(sets["val"], "val")
    train = [store.of(sets["train"], f"train, view {n + 1}/{len(views)}", view) for n, view in enumerate(views)]

    def train_share() -> None:
        for seeds in runtime.share(groups):
            with explaining_out_of_memory("Pass a smaller --batch-size, --latent-dim or --train-samples."):
                trainer = HeadTrainer(config, shape, seeds, train, val, runtime)
                train_stored_group(trainer, head, [head_events(run, head.name, seed) for seed in seeds])

    runtime.together(train_share)
    return head


def _put_aside(run: Run, head: StoredHead, cause: str) -> None:
    aside = next(
        place for place in numbered(run.folder / "outdated-heads" / head.base_digest / head.name) if not place.exists()
    )
    aside.parent.mkdir(parents=True, exist_ok=True)
    head.folder.rename(aside)
    if (events := head_events(run, head.name, 0).parent).exists():
        events.rename(aside / "tensorboard")
    warn(f"{head.name} is trained again: {cause}. The old head is now in {aside}.")


def _head_to_continue(run: Run, config: HeadConfig) -> StoredHead | None:
    folder = head_folder(run.folder, config.label)
    if (head := StoredHead.find(folder)) is None:
        return None
    checkpoints = [checkpoint_info(file) for file in head.checkpoints.glob("*.safetensors")]
    if not (checkpoints or head.seed_info()):
        return None  # It failed in its first epoch: the settings that mend it are welcome.
    differences = config.differences(head.config, FREE_SETTINGS)
    if differences and head.base_digest == run.weights_digest:
        raise TstError(f"{folder} has other settings: {'; '.join(differences)}. Use those, or another --name.")
    if cause := head.why_outdated(run, config):
        _put_aside(run, head, cause)
        return None
    done = max([info["epoch"] for info in checkpoints] + [info["epochs"] for info in head.seed_info().values()])
    if config.epoch_count < done:
        raise TstError(
            f"{folder} has already trained for {done} epochs. Pass --epochs {done} or more, or another --name."
        )
    return head


def _groups(head: StoredHead, most_seeds: int, processes: int) -> list[tuple[int, ...]]:
    """The unfinished seeds, in groups that train as one model. Seeds that share a checkpoint stay together."""
    left = set(head.unfinished())
    begun = [tuple(checkpoint_info(file)["seeds"]) for file in sorted(head.checkpoints.glob("*.safetensors"))]
    new = sorted(left.difference(*begun))
    size = min(most_seeds, max(1, math.ceil(len(new) / processes)))
    going_on = [seeds for seeds in begun if left & set(seeds)]
    return going_on + [tuple(new[start : start + size]) for start in range(0, len(new), size)]
