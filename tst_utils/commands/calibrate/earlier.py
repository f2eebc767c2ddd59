"""What is already in the folder that a calibration is to write."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tst_utils.config.commands import CalibrateConfig
from tst_utils.errors import TstError, checking
from tst_utils.evaluation.results import Evaluation
from tst_utils.report.html import can_draw
from tst_utils.serving.record_checks import check_origin
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import CALIBRATING_MARKER, MODEL_RECORD

# Content digests stand for the model and the data.
FREE_SETTINGS = ("out", "model", "weights", "classes", "data", "predictions", "data_dir", "cache_dir", "skip_damaged")
REPORT_FILES = ("report.html", "results.csv", "evaluation.json", "tables/choice.csv")
FIGURE = "figures/reliability.png"


def _other_settings(config: CalibrateConfig, earlier: CalibrateConfig, differences: list[str]) -> TstError:
    out = config.out
    if config.model != earlier.model:
        return TstError(f"{out} holds a calibration of {earlier.model or 'predictions'}. Use another --out.")
    message = f"{out} has other settings: {'; '.join(differences)}. Use those, or another --out."
    if config.promise() != earlier.promise():
        message += f" For another promise, `tst export {out} --out NEW` takes those flags, and is quicker."
    return TstError(message)


def earlier_origin(config: CalibrateConfig) -> dict[str, Any] | None:
    """What the calibration in the folder was made from. Other settings than its own are an error."""
    out = config.out
    if (out / MODEL_RECORD).exists() and (origin := MODEL_FORMAT.read(out / MODEL_RECORD).get("origin")):
        with checking(out / MODEL_RECORD):
            check_origin(origin)
            settings = CalibrateConfig.from_dict(origin["settings"])
        if differences := config.differences(settings, FREE_SETTINGS) or config.code_edits(origin.get("code", {})):
            raise _other_settings(config, settings, differences)
        return origin
    if not (out / CALIBRATING_MARKER).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise TstError(f"{out} already holds other files. Choose a new or empty folder for --out.")
    return None


def _lacks(out: Path, name: str) -> bool:
    return not ((out / name).exists() and (out / name).stat().st_size)


def reason_to_redo(
    out: Path, origin: dict[str, Any], ood_digests: Mapping[str, str], open_saved: Callable[[], object]
) -> str | None:
    if origin.get("ood", {}) != ood_digests:
        return "The OOD images are not known to be the ones in its report."
    if missing := [name for name in REPORT_FILES if _lacks(out, name)]:
        return f"It lacks {missing[0]}."
    if _lacks(out, FIGURE) and can_draw():  # Without matplotlib, another attempt would lack it too.
        return f"It lacks {FIGURE}."
    try:
        open_saved()
        Evaluation.load(out / "evaluation.json")
    except TstError as error:
        return f"It is not whole: {error}"
    return None
