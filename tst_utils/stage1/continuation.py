"""Whether a command may go on with what is already in its folder."""

from tst_utils.checkpoint import checkpoint_info
from tst_utils.config.stages import BaseConfig
from tst_utils.errors import TstError
from tst_utils.run import FREE_SETTINGS, Run
from tst_utils.storage import file_digest


def run_to_continue(config: BaseConfig) -> Run | None:
    """The run in the folder, or None if there is nothing to keep. Other settings than its own are an error."""
    folder = config.folder
    if not (folder / "config.yaml").exists():
        for name in ("model.safetensors", "model", "checkpoint.safetensors", "heads"):
            if (folder / name).exists():
                raise TstError(f"{folder} holds {name} but no config.yaml, so it is not a run. Choose another --out.")
        return None
    run = Run.open(folder)
    if not (run.trained or run.checkpoint.exists()):
        return None  # It failed in its first epoch: the settings that mend it are welcome.

    file = config.init_weights
    same_start = (
        file_digest(file) == run.init_weights_digest if file and file.exists() else file == run.config.init_weights
    )
    differences = config.differences(run.config, [*FREE_SETTINGS, "init_weights"])
    if not same_start:
        differences.append("--init-weights names other weights")
    if config.schedule != "constant" and config.epochs != run.config.epochs:
        differences.append(f"--epochs is {run.config.epochs} there, and the {config.schedule} schedule depends on it")
    if differences:
        raise TstError(f"{folder} has other settings: {'; '.join(differences)}. Use those, or another --out.")

    if run.trained and run.trained.epochs == config.epoch_count:
        return run
    if not run.checkpoint.exists():
        raise TstError(
            f"{folder} has no checkpoint to go on from. Start a new run from its weights with --init-weights."
        )
    if (done := checkpoint_info(run.checkpoint)["epoch"]) > config.epoch_count:
        raise TstError(
            f"{folder} has already trained for {done} epochs. Pass --epochs {done} or more, or another --out."
        )
    return run
