"""Which kind of job a folder belongs to, so that no job writes over another's output."""

import itertools
import os
from pathlib import Path

from tst_utils.errors import TstError

RUN, MODEL, STUDY, STUDY_REPORT, SCORE = "a run", "a calibrated model", "a study", "a study's report", "a score report"
REPORT_MARKER = ".from-tst"
SCORED_FILE = ".scored"


def _is_study(folder: Path) -> bool:
    return any(folder.glob("bases/*/split.npz")) or any(folder.glob(f"reports/*/tables/{REPORT_MARKER}"))


def owner_of(folder: Path) -> str | None:
    if (folder / "calibrated.yaml").exists() or (folder / ".calibrating").exists():
        return MODEL
    if (folder / "config.yaml").exists() and (folder / "split.npz").exists():
        return RUN
    if _is_study(folder):
        return STUDY
    if not (folder / "tables" / REPORT_MARKER).exists():
        return None
    parent = folder.resolve().parent
    return STUDY_REPORT if parent.name == "reports" and (parent.parent / "evaluations").is_dir() else SCORE


def check_owner(folder: Path, kind: str) -> None:
    if (owner := owner_of(folder)) not in (None, kind):
        raise TstError(f"{folder} holds {owner}, and {kind} would write over it. Choose another --out.")


def scored_file_note(predictions: Path) -> bytes:
    return os.fsencode(predictions.resolve())


def holds_another_score(folder: Path, predictions: Path) -> bool:
    note = folder / SCORED_FILE
    return note.exists() and note.read_bytes() != scored_file_note(predictions)


def default_score_folder(predictions: Path) -> Path:
    """runs/score-NAME, with a number if that holds the report of another file of the same name."""
    for number in itertools.count(1):
        folder = Path("runs") / f"score-{predictions.stem}{f'-{number}' if number > 1 else ''}"
        if not holds_another_score(folder, predictions):
            break
    return folder
