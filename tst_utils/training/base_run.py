"""The first and last steps of train_base.py: find a run to go on with, record its start, and store its result."""

import os
from dataclasses import replace
from pathlib import Path

from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.config.stages import BaseConfig
from tst_utils.console import say
from tst_utils.data.datasets import DATASETS
from tst_utils.data.splits import Splits, data_warnings
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import has_its_weights, save_backbone
from tst_utils.storage.cache import cache_root, files_digest
from tst_utils.storage.files import file_digest, remove, remove_partial_files
from tst_utils.storage.ownership import IMAGE_RECORDS, RUN, check_owner
from tst_utils.storage.provenance import Provenance, other_settings
from tst_utils.training.checkpoint import BestEpoch, check_epochs, checkpoint_info
from tst_utils.training.run import FREE_SETTINGS, Run, TrainingResult
from tst_utils.training.run_images import check_same_images, check_unchanged, describe_split, save_split, source_digests
from tst_utils.training.runtime import Runtime

MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "*.pth*")


def find_earlier_run(given: BaseConfig, runtime: Runtime) -> tuple[BaseConfig, Run | None]:
    """The settings in full, and the run in their folder if there is one to go on with."""
    config = _with_absolute_paths(replace(given, dataset=locate_dataset(given.dataset)).resolved())
    check_owner(config.folder, RUN)
    if earlier := runtime.on_main(lambda: _run_to_continue(config, names_init=given.init is not None)):
        if earlier.config.init != config.init:
            say(f"{config.folder} began from PyTorch's initial weights. A new --out gets the paper's.")
        config = replace(config, init=earlier.config.init, as_is=config.as_is or earlier.config.as_is)
        config = replace(config, **vars(earlier.locations(config)))
    return config, earlier


def _with_absolute_paths(config: BaseConfig) -> BaseConfig:
    """The settings with absolute paths, the environment's included, so that later stages find them from anywhere."""

    def absolute(path: Path | None, variable: str = "") -> Path | None:
        chosen = path or os.environ.get(variable)
        return Path(os.path.abspath(chosen)) if chosen else None  # noqa: PTH100 (resolve() would follow links)

    return replace(
        config.with_located_code(),
        data_dir=absolute(config.data_dir, "TST_DATA_DIR"),
        cache_dir=absolute(config.cache_dir, "TST_CACHE_DIR"),
        init_weights=absolute(config.init_weights),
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
    if differences := _differences(run, config, names_init):
        if run.trained or checkpoint_info(run.checkpoint)["epoch"] > 0:
            raise other_settings(folder, differences)
        say(f"{folder} was stopped in its first epoch under other settings, so it starts afresh.")
        return None
    if not _is_finished(run, config):
        _check_checkpoint(run, config)
    return run


def _differences(run: Run, config: BaseConfig, names_init: bool) -> list[str]:
    """A phrase for each thing that keeps the run from going on under these settings."""
    stored, weights = run.config, config.init_weights
    inputs = {"init_weights": file_digest(weights)} if weights and weights.exists() else {}
    is_free = {
        "init_weights": bool(inputs),  # Their digest stands for them.
        "init": not names_init,  # A run goes on from the weights that it began with.
        "dataset": _same_or_moved(stored.dataset, config.dataset),  # Its rows are checked once loaded.
        "images": bool(stored.images and config.images and _same_or_moved(stored.images, config.images)),
        "precision": config.precision == "fp32" and not _has_all_epochs(run, config),  # After an fp16 overflow.
    }
    free = [*FREE_SETTINGS, *(name for name in is_free if is_free[name])]
    origin = Provenance(stored, run.code, {"init_weights": run.init_weights_digest})
    changes = Provenance.of(config, **inputs).changes_since(origin, free)
    differences = [*(changes.settings or changes.code)]
    if changes.inputs:
        differences.append("--init-weights names other weights")
    if config.model == stored.model and started_from_other_files(run, config):
        differences.append(f"the files of {config.model} have changed since it started from them")
    if config.schedule != "constant" and config.epochs != stored.epochs:
        differences.append(f"--epochs is {stored.epochs} there, and the {config.schedule} schedule depends on it")
    return differences


def _same_or_moved(stored: str, given: str) -> bool:
    old, new = Path(stored), Path(given)
    moved = old.is_absolute() and new.is_absolute() and old.name == new.name and not old.exists()
    return moved or same_dataset(stored, given)


def started_from_other_files(run: Run, config: BaseConfig) -> bool:
    """Whether the local folder that --model names is known to have changed since the run started from it."""
    return run.model_files is not None and _model_files_digest(config) not in (None, run.model_files)


def _model_files_digest(config: BaseConfig) -> str | None:
    """A digest of the local folder that --model names, or None if there is none."""
    _, _, name = config.model.partition(":")
    folder = Path(name.removeprefix("local-dir:"))
    if not (name and (folder / "config.json").is_file()):
        return None
    files = sorted({file for pattern in MODEL_FILES for file in folder.glob(pattern)})
    return files_digest(files, cache_root(config.cache_dir))


def _has_all_epochs(run: Run, config: BaseConfig) -> bool:
    return run.trained is not None and run.trained.epochs == config.epoch_count


def _is_finished(run: Run, config: BaseConfig) -> bool:
    return _has_all_epochs(run, config) and has_its_weights(run.result.model, run.folder)


def _check_checkpoint(run: Run, config: BaseConfig) -> None:
    """Refuse a run that has no checkpoint from which to reach the last epoch."""
    folder = run.folder
    if run.checkpoint.exists():
        info = checkpoint_info(run.checkpoint)
        check_epochs(folder, info["epoch"] + 1 if info["step"] else info["epoch"], config.epoch_count, "--out")
    elif _has_all_epochs(run, config):
        raise TstError(f"The weights in {folder} are missing or damaged. Restore them, or train with another --out.")
    else:
        raise TstError(
            f"{folder} has no checkpoint to go on from. Start a new run from its weights with --init-weights."
        )


def is_already_trained(earlier: Run, config: BaseConfig, runtime: Runtime) -> bool:
    """Whether the run has all its epochs and its weights. If its images have changed since, that is an error."""
    if not runtime.on_main(lambda: _is_finished(earlier, config)):
        return False
    skip_damaged = config.skip_damaged or earlier.config.skip_damaged
    check_unchanged(replace(earlier, config=replace(config, skip_damaged=skip_damaged)), config, runtime)
    if (moved := earlier.config.with_code_of(config)) != earlier.config:
        runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
    return True


def begin_run(
    config: BaseConfig, earlier: Run | None, splits: Splits, files: dict[str, str], precision: str, runtime: Runtime
) -> Run:
    """Record the settings, the images and the machine. `files` are the digests of the images' files."""
    if earlier:
        check_same_images(earlier, splits, files)
    if config.dataset not in DATASETS:
        data_warnings(splits)
    run = earlier or Run(
        config.folder,
        config,
        splits.classes,
        describe_split(splits),
        init_weights_digest=file_digest(config.init_weights) if config.init_weights else None,
        environments=[],
        model_files=_model_files_digest(config),
        sources={} if splits.sets["train"].groups is None else source_digests(splits.parts),
    )
    run = replace(run, config=config, files=files, code=config.code_digests())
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


def finish_run(run: Run, backbone: Backbone, best_epoch: BestEpoch) -> Run:
    """Store the backbone's weights as the run's result."""
    replace(run, trained=None).save()  # A kill must not leave new weights under the old record.
    model = save_backbone(backbone, run.config.model, run.folder)
    result = TrainingResult(run.config.epoch_count, best_epoch.epoch, best_epoch.validation, model)
    finished = replace(run, trained=result)
    finished.save()
    return finished
