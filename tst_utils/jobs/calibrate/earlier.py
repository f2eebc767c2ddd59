"""What is already in the folder that a calibration is to write."""

from pathlib import Path
from typing import Any

import torch

from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.errors import TstError, checking
from tst_utils.evaluation.results import Evaluation
from tst_utils.serving.model_folder import RECORD, load_served, read_model_record
from tst_utils.serving.record_checks import check_origin

# Content digests stand for the model and the data.
FREE_SETTINGS = ("out", "model", "data", "data_dir", "cache_dir", "skip_damaged")
STARTED = ".calibrating"
REPORT_FILES = ("report.html", "results.csv", "evaluation.json", "tables/choice.csv", "figures/reliability.png")


def earlier_origin(config: CalibrateConfig) -> dict[str, Any] | None:
    """What the calibration in the folder was made from. Other settings than its own are an error."""
    out = config.out
    if (out / RECORD).exists() and (origin := read_model_record(out).get("origin")):
        with checking(out / RECORD):
            check_origin(origin)
            settings = CalibrateConfig.from_dict(origin["settings"])
        if differences := config.differences(settings, FREE_SETTINGS):
            raise TstError(f"{out} has other settings: {'; '.join(differences)}. Use those, or another --out.")
        return origin
    if not (out / STARTED).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise TstError(f"{out} already holds other files. Choose a new or empty folder for --out.")
    return None


def reason_to_redo(out: Path, origin: dict[str, Any], ood_digests: dict[str, str]) -> str | None:
    if origin.get("ood", {}) != ood_digests:
        return "The OOD images are not known to be the ones in its report."
    if missing := [name for name in REPORT_FILES if not ((out / name).exists() and (out / name).stat().st_size)]:
        return f"It lacks {missing[0]}."
    try:
        load_served(out, torch.device("cpu"))
        Evaluation.load(out / "evaluation.json")
    except TstError as error:
        return f"It is not whole: {error}"
    return None
