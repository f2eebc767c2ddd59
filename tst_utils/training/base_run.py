"""The folder of stage 1: whether a command may go on with what is there, and what it records first and last."""

from dataclasses import replace
from pathlib import Path

from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.config.stages import BaseConfig
from tst_utils.console import Notes, say
from tst_utils.data.datasets import DATASETS
from tst_utils.data.listing import refuse_few_groups, refuse_twin_classes
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import (
    DataAccess,
    Part,
    Splits,
    classes_of,
    cut_by_groups,
    data_warnings,
    fitted_classes,
    note_groups,
    repeated_in_val,
    shared_with_earlier,
    with_groups,
)
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import has_its_weights, save_backbone
from tst_utils.storage.cache import cache_root, files_digest
from tst_utils.storage.files import file_digest, remove, remove_partial_files, require_disk
from tst_utils.storage.ownership import IMAGE_RECORDS, RUN, check_owner
from tst_utils.training.checkpoint import Selection, checkpoint_info
from tst_utils.training.run import FREE_SETTINGS, Run, Trained, remembering_locations
from tst_utils.training.run_images import (
    check_same_images,
    check_unchanged,
    describe_split,
    inherited_traces,
    save_split,
    source_digests,
    stored_parts,
)
from tst_utils.training.runtime import Runtime

MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "*.pth*")


def _same_or_moved(stored: str, given: str) -> bool:
    old, new = Path(stored), Path(given)
    moved = old.is_absolute() and new.is_absolute() and old.name == new.name and not old.exists()
    return moved or same_dataset(stored, given)


def model_files_digest(config: BaseConfig) -> str | None:
    """Of the local folder that --model names. None if it names none."""
    _, _, name = config.model.partition(":")
    folder = Path(name.removeprefix("local-dir:"))
    if not (name and (folder / "config.json").is_file()):
        return None
    files = sorted({file for pattern in MODEL_FILES for file in folder.glob(pattern)})
    return files_digest(files, cache_root(config.cache_dir))


def started_from_other_files(run: Run, config: BaseConfig) -> bool:
    """False where that is unknown: the run has no digest of them, or the folder is gone."""
    return run.model_files is not None and model_files_digest(config) not in (None, run.model_files)


def _is_finished(run: Run, config: BaseConfig) -> bool:
    return bool(
        run.trained and run.trained.epochs == config.epoch_count and has_its_weights(run.trained.model, run.folder)
    )


def _run_to_continue(config: BaseConfig, names_init: bool) -> Run | None:
    """The run in the folder, or None if there is nothing to keep. Other settings than its own are an error."""
    folder = config.folder
    if (run := Run.find(folder)) is None:
        for name in ("model.safetensors", "model", "checkpoint.safetensors", "heads", *IMAGE_RECORDS):
            if (folder / name).exists():
                raise TstError(f"{folder} holds {name} but no config.yaml, so it is not a run. Choose another --out.")
        return None
    if not (run.trained or run.checkpoint.exists()):
        return None  # It failed in its first epoch: the settings that mend it are welcome.

    file = config.init_weights
    same_start = (
        file_digest(file) == run.init_weights_digest if file and file.exists() else file == run.config.init_weights
    )
    has_all_epochs = run.trained is not None and run.trained.epochs == config.epoch_count
    free = [*FREE_SETTINGS, "init_weights"]
    if not names_init:
        free.append("init")  # A run goes on from the weights that it began with.
    if _same_or_moved(run.config.dataset, config.dataset):
        free.append("dataset")  # Its rows are checked once loaded.
    if run.config.images and config.images and _same_or_moved(run.config.images, config.images):
        free.append("images")
    if config.precision == "fp32" and not has_all_epochs:
        free.append("precision")  # The way on from an fp16 overflow.
    differences = config.differences(run.config, free) or config.code_edits(run.code)
    if not same_start:
        differences.append("--init-weights names other weights")
    if config.model == run.config.model and started_from_other_files(run, config):
        differences.append(f"the files of {config.model} have changed since it started from them")
    if config.schedule != "constant" and config.epochs != run.config.epochs:
        differences.append(f"--epochs is {run.config.epochs} there, and the {config.schedule} schedule depends on it")
    if differences and not run.trained and checkpoint_info(run.checkpoint)["epoch"] == 0:
        say(f"{folder} was stopped in its first epoch under other settings, so it starts afresh.")
        return None
    if differences:
        raise TstError(f"{folder} has other settings: {'; '.join(differences)}. Use those, or another --out.")

    if _is_finished(run, config):
        return run
    if has_all_epochs and not run.checkpoint.exists():
        raise TstError(f"The weights in {folder} are missing or damaged. Restore them, or train with another --out.")
    if not run.checkpoint.exists():
        raise TstError(
            f"{folder} has no checkpoint to go on from. Start a new run from its weights with --init-weights."
        )
    info = checkpoint_info(run.checkpoint)
    done = info["epoch"] + 1 if info["step"] else info["epoch"]
    if done > config.epoch_count:
        raise TstError(
            f"{folder} has already trained for {done} epochs. Pass --epochs {done} or more, or another --out."
        )
    return run


def find_earlier_run(given: BaseConfig, runtime: Runtime) -> tuple[BaseConfig, Run | None]:
    """The settings in full, and the run in their folder if there is one to go on with."""
    config = remembering_locations(replace(given, dataset=locate_dataset(given.dataset)).resolved())
    config = config.with_located_code()
    check_owner(config.folder, RUN)
    if earlier := runtime.on_main(lambda: _run_to_continue(config, given.init is not None)):
        if earlier.config.init != config.init:
            say(f"{config.folder} began from PyTorch's initial weights. A new --out gets the paper's.")
        config = replace(config, init=earlier.config.init, as_is=config.as_is or earlier.config.as_is)
        config = replace(config, **vars(earlier.locations(config)))
    return config, earlier


def is_already_trained(earlier: Run, config: BaseConfig, runtime: Runtime) -> bool:
    """If it is, but on other images than today's, that is an error."""
    if not runtime.on_main(lambda: _is_finished(earlier, config)):
        return False
    skip_damaged = config.skip_damaged or earlier.config.skip_damaged
    check_unchanged(replace(earlier, config=replace(config, skip_damaged=skip_damaged)), config, runtime)
    if (moved := earlier.config.with_code_of(config)) != earlier.config:
        runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
    return True


def require_room(config: BaseConfig, earlier: Run | None, backbone: Backbone) -> None:
    """A checkpoint holds the weights four times over, and is written beside the one that it replaces."""
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    require_disk(config.folder, weight_bytes * (5 if earlier else 9), "Training")


def training_splits(
    config: BaseConfig, earlier: Run | None, access: DataAccess, parts: dict[str, Part], geometry: Geometry
) -> tuple[Splits, dict[str, str]]:
    """With the digests of their files. A new run on a user's data gets splits that share no group."""
    if earlier or config.dataset in DATASETS:
        parts, classes = (stored_parts(earlier, parts), earlier.classes) if earlier else (parts, fitted_classes(parts))
        files = access.digests(parts)
        return access.load(config.dataset, parts, geometry, classes), files
    refuse_few_groups([part.source for part in parts.values()], config.group_column)
    refuse_twin_classes(() if config.as_is else classes_of(list(parts.values())))
    splits = with_groups(access.load(config.dataset, parts, geometry, fitted_classes(parts)), inherited_traces(config))
    splits = cut_by_groups(splits, config.split_seed)
    note_groups(splits, Notes().warn)
    left_out = shared_with_earlier(splits)
    left_out["val"] |= repeated_in_val(splits)
    splits = splits.without(left_out).limited(config.limit, config.split_seed)
    if empty := [name for name, images in splits.sets.items() if not len(images)]:
        raise TstError(
            f"{config.dataset} leaves no {empty[0]} image that is independent of the other splits. Add other photos "
            "or groups. --split-column none cuts new splits, and --group-column none passes over a column of ids."
        )
    return splits, access.digests(splits.parts)


def begin_run(
    config: BaseConfig, earlier: Run | None, splits: Splits, files: dict[str, str], precision: str, runtime: Runtime
) -> Run:
    """Record the settings, the images and the machine. `files` are the digests of the images' files."""
    if earlier:
        check_same_images(earlier, splits, files)
    if config.dataset not in DATASETS:
        data_warnings(splits)
    run = replace(earlier or _new_run(config, splits), config=config, files=files, code=config.code_digests())
    environment = {"precision": precision, **runtime.describe()}
    if run.environments[-1:] != [environment]:
        run = replace(run, environments=[*run.environments, environment])

    def write() -> None:
        remove_partial_files(run.folder)
        if not earlier:
            remove(run.checkpoint)  # Part of a first epoch, under other settings.
            run.save()  # First, so that a later attempt knows the next files for ours.
            save_split(run, splits)
        for stored in run.stored_code.values():
            stored.keep_copy()
        run.save()

    runtime.on_main(write)
    return run


def _new_run(config: BaseConfig, splits: Splits) -> Run:
    return Run(
        config.folder,
        config,
        splits.classes,
        describe_split(splits),
        init_weights_digest=file_digest(config.init_weights) if config.init_weights else None,
        environments=[],
        model_files=model_files_digest(config),
        sources={} if splits.sets["train"].groups is None else source_digests(splits.parts),
    )


def finish_run(run: Run, backbone: Backbone, selection: Selection) -> Run:
    """Store the backbone's weights as the run's result."""
    replace(run, trained=None).save()  # A kill must not leave new weights under the old record.
    model = save_backbone(backbone, run.config.model, run.folder)
    finished = replace(run, trained=Trained(run.config.epoch_count, selection.epoch, selection.validation, model))
    finished.save()
    return finished
