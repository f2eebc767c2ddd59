"""Whether a command may go on with what is already in its folder."""

from pathlib import Path

from tst_utils.config.names import same_dataset
from tst_utils.config.stage_settings import BaseConfig
from tst_utils.errors import TstError
from tst_utils.models.backbones.saving import has_its_weights
from tst_utils.storage.cache import cache_root, files_digest
from tst_utils.storage.digests import file_digest
from tst_utils.system.console import say
from tst_utils.training.checkpoint import checkpoint_info
from tst_utils.training.run import FREE_SETTINGS, Run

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


def is_finished(run: Run, config: BaseConfig) -> bool:
    return bool(
        run.trained and run.trained.epochs == config.epoch_count and has_its_weights(run.trained.model, run.folder)
    )


def run_to_continue(config: BaseConfig) -> Run | None:
    """The run in the folder, or None if there is nothing to keep. Other settings than its own are an error."""
    folder = config.folder
    if (run := Run.find(folder)) is None:
        for name in ("model.safetensors", "model", "checkpoint.safetensors", "heads"):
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

    if is_finished(run, config):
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
