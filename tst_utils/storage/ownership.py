"""Which kind of job a folder belongs to, so that no job writes over another's output."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tst_utils.config.names import holds_a_run
from tst_utils.errors import TstError
from tst_utils.storage.files import atomic_path, numbered, write_atomically

RUN, MODEL, STUDY, STUDY_REPORT, SCORE = "a run", "a calibrated model", "a study", "a study's report", "a score report"
CHECK = "a check's report"
CHECK_FIGURES = "check.json"
RUN_SPLIT = "split.npz"
MODEL_RECORD = "calibrated.yaml"
MODEL_ONNX = "model.onnx"
CLASSIFIER_ONNX, USERS_ONNX = "classifier.onnx", "onnx-classifier"  # A user's own file, and its `architecture`.
CALIBRATING_MARKER = ".calibrating"
REPORT_MARKER = ".from-tst"
SCORED_FILE = ".scored"


def _is_study(folder: Path) -> bool:
    return any(folder.glob(f"bases/*/{RUN_SPLIT}")) or any(folder.glob(f"reports/*/tables/{REPORT_MARKER}"))


def owner_of(folder: Path) -> str | None:
    if (folder / MODEL_RECORD).exists() or (folder / CALIBRATING_MARKER).exists():
        return MODEL
    if holds_a_run(folder) and (folder / RUN_SPLIT).exists():
        return RUN
    if _is_study(folder):
        return STUDY
    if not (folder / "tables" / REPORT_MARKER).exists():
        return None
    if (folder / CHECK_FIGURES).exists():
        return CHECK
    parent = folder.resolve().parent
    return STUDY_REPORT if parent.name == "reports" and (parent.parent / "evaluations").is_dir() else SCORE


def check_owner(folder: Path, kind: str, overwrite: bool = False) -> None:
    if (owner := owner_of(folder)) not in (None, kind):
        raise TstError(f"{folder} holds {owner}, and {kind} would write over it. Choose another --out.")


def check_not_anothers(path: Path, replaceable: bool = False) -> None:
    """A file that we write may replace an earlier one, but none that a stored model or run needs."""
    owner = next(filter(None, map(owner_of, path.absolute().parents)), None)
    if owner and path.exists() and not replaceable:
        raise TstError(f"{path} is part of {owner}, and this would write over it. Choose another name.")


def check_made_by_report(folder: Path) -> None:
    """Refuse to replace a folder that no report wrote."""
    if folder.exists() and not (folder / REPORT_MARKER).exists():
        raise TstError(f"{folder} is not from a report, and a report would replace it. Move it, or use another folder.")


@contextmanager
def report_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder that replaces `folder` whole, so that nothing from an earlier report lingers."""
    check_made_by_report(folder)
    with atomic_path(folder) as scratch:
        write_atomically(scratch / REPORT_MARKER, "This folder is replaced by every new report.\n")
        yield scratch


def scored_file_note(predictions: Path) -> bytes:
    return os.fsencode(predictions.resolve())


def holds_another_score(folder: Path, predictions: Path) -> bool:
    note = folder / SCORED_FILE
    return note.exists() and note.read_bytes() != scored_file_note(predictions)


def default_score_folder(predictions: Path) -> Path:
    """runs/score-NAME, with a number if that holds the report of another file of the same name."""
    folders = numbered(Path("runs") / f"score-{predictions.stem}")
    return next(folder for folder in folders if not holds_another_score(folder, predictions))
