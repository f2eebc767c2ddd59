"""What a command may replace, and which local paths it may pass on. One rule holds for every output:

- A new name, an empty file, a pipe or a device is free.
- An input is never replaced, and neither is a part of a stored model, run or study.
- A file that the same command wrote is replaced. Its content shows that, and not its name.
- Any other file is replaced only with --overwrite.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tst_utils.config.names import RUN_RECORD, holds_a_run
from tst_utils.errors import TstError
from tst_utils.storage.files import MODEL_RECORD as MODEL_RECORD
from tst_utils.storage.files import (
    files_in,
    is_free,
    is_stream,
    move_files,
    numbered,
    real_path,
    remove,
    scratch_in,
    write_atomically,
)

# What a folder may hold, as a message calls it.
RUN, MODEL, STUDY = "a run", "a calibrated model", "a study"
STUDY_REPORT, SCORE, CHECK = "a study's report", "a score report", "a check's report"
COMPARISON = "a comparison"

CHECK_FIGURES = "check.json"
RUN_SPLIT, TRAINED_ON, SEEN = IMAGE_RECORDS = "split.npz", "trained-on.npy", "seen.npz"
MODEL_ONNX = "model.onnx"
CLASSIFIER_ONNX, USERS_ONNX = "classifier.onnx", "onnx-classifier"  # A user's own file, and its `architecture`.
CALIBRATING_MARKER = ".calibrating"
REPORT_MARKER = ".from-tst"
SCORED_FILE = ".scored"

PAGE = ("report.html", "tables", "figures")
REPORT = (*PAGE, "results.csv", "evaluation.json")
STORED = (*REPORT, "model.safetensors", "model", "code")
# The files and folders that make up each stored thing.
PARTS = {
    MODEL: (*STORED, MODEL_RECORD, MODEL_ONNX, CLASSIFIER_ONNX, "calibrator.safetensors", "held-out.safetensors"),
    RUN: (*STORED, RUN_RECORD, *IMAGE_RECORDS, "checkpoint.safetensors", "heads", "batch-norm"),
    STUDY: ("report.html", "bases", "evaluations", "reports"),
}
# What shows that a report wrote a file of this name.
SIGNATURES = {
    "report.html": rb'<p class="note">Made by tst ',
    "results.csv": rb"\A(base,)?model,seed,mc_samples,data,metric,value\n",
    "evaluation.json": rb'\A{"format": "tst evaluation"',
    CHECK_FIGURES: rb'\A{"n": .*"drift_size": .*"shortlist_size": ',
}


def is_of_a_report(path: Path) -> bool:
    """Whether a report wrote this file or folder, which has one of a report's names."""
    if path.is_dir():
        return (path / REPORT_MARKER).exists()
    return path.name in SIGNATURES and path.is_file() and bool(re.search(SIGNATURES[path.name], path.read_bytes()))


def _is_study(folder: Path) -> bool:
    return any(folder.glob(f"bases/*/{RUN_SPLIT}")) or any(folder.glob(f"reports/*/tables/{REPORT_MARKER}"))


def owner_of(folder: Path) -> str | None:
    """The kind of output that the folder holds, if any."""
    if (folder / MODEL_RECORD).exists() or (folder / CALIBRATING_MARKER).exists():
        return MODEL
    if holds_a_run(folder) and (folder / RUN_SPLIT).exists():
        return RUN
    if _is_study(folder):
        return STUDY
    if not (folder / "tables" / REPORT_MARKER).exists():
        return None
    if is_of_a_report(figures := folder / CHECK_FIGURES) or (figures.exists() and not (folder / SCORED_FILE).exists()):
        return CHECK
    parent = folder.resolve().parent
    if parent.name == "reports" and (parent.parent / "evaluations").is_dir():
        return STUDY_REPORT
    return COMPARISON if (folder / "tables/comparison.csv").exists() else SCORE


def stored_files(place: Path) -> Iterator[Path]:
    """The files of a calibrated model or a run, or an ONNX file itself."""
    parts = [place / name for name in PARTS.get(owner_of(place) or "", ())] or [place] * place.is_file()
    return (file for part in parts for file in files_in(part))


def _check_no_input(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse to replace an input. Links and hard links count, since files are compared and not names."""
    if not (replaced := {(state.st_dev, state.st_ino): file for file in files_in(path) for state in [file.stat()]}):
        return
    for source in inputs:
        with suppress(OSError):  # Its reader reports that.
            if file := replaced.get(((state := source.stat()).st_dev, state.st_ino)):
                raise TstError(f"{file} is an input of this command, and is never replaced. Choose another name.")


def _check_made_by(path: Path, is_ours: bool, maker: str, overwrite: bool | None) -> None:
    # Not a folder's hidden files: they may be what a killed report left.
    files = [file for file in files_in(path) if not str(file.relative_to(path)).startswith(".") or file == path]
    if not (is_ours or overwrite) and any(file.stat().st_size for file in files):
        remedy = "Move it, or choose another name" + ("" if overwrite is None else ", or pass --overwrite")
        raise TstError(f"{path} exists and is not from {maker}, so it is not replaced. {remedy}.")


def _check_no_part(path: Path) -> None:
    for folder in (real := real_path(path)).parents:
        if real.relative_to(folder).parts[0] in PARTS.get(owner := owner_of(folder) or "", ()):
            raise TstError(f"{path} is part of {owner}, and this would write over it. Choose another name.")


def check_output(
    path: Path, command: str, wrote: Callable[[Path], bool], overwrite: bool | None = None, inputs: Iterable[Path] = ()
) -> None:
    """Apply the rule to a file. `wrote` knows the command's files, and `overwrite` is None if it has no such flag."""
    if is_stream(path) or not path.exists():
        return
    if path.is_dir():
        raise TstError(f"{path} is a folder. Give the name of a file to write.")
    real = real_path(path)
    if not (is_ours := wrote(real)):
        _check_no_part(path)
    _check_no_input(path, inputs)
    _check_made_by(path, is_ours, f"`tst {command}`", overwrite)


def check_made_by_report(path: Path, overwrite: bool | None = None, inputs: Iterable[Path] = ()) -> None:
    """Apply the rule to a report's file or folder."""
    if path.exists() and path.is_dir() == bool(path.suffix):
        raise TstError(f"{path} is not from a report, which needs that name. Move it, or use another folder.")
    _check_no_input(path, inputs)
    _check_made_by(path, is_of_a_report(path), "a report", overwrite)


def check_owner(folder: Path, kind: str, overwrite: bool | None = None, inputs: Sequence[Path] = ()) -> None:
    """Apply the rule to the folder that is to hold this kind of output. `inputs` are files, or folders of them."""
    if folder.exists() and not folder.is_dir():
        raise TstError(f"{folder} is a file, and {kind} needs a folder. Choose another name.")
    if (owner := owner_of(folder)) not in (None, kind) and (owner in PARTS or not overwrite):
        raise TstError(f"{folder} holds {owner}, and {kind} would write over it. Choose another --out.")
    for name in {SCORE: PAGE, CHECK: (*PAGE, CHECK_FIGURES), COMPARISON: (*PAGE, "results.csv")}.get(kind, ()):
        check_made_by_report(folder / name, overwrite, (file for place in inputs for file in files_in(place)))


def check_new_model(folder: Path, overwrite: bool, source: Path) -> None:
    """Apply the rule to the folder for a copy of the model in `source`. `write_new_folder` tells a repeat later."""
    check_owner(folder, MODEL, overwrite)
    if overwrite:
        for name in PARTS[MODEL]:
            _check_no_input(folder / name, stored_files(source))
    elif not (is_free(folder) or (folder / MODEL_RECORD).exists()):
        raise TstError(f"{folder} is not empty. Choose a new folder, or pass --overwrite.")


def check_checkpoint_folder(folder: Path) -> None:
    """Apply the rule to the folder for a plain checkpoint. `write_new_folder` tells a repeat later."""
    if folder.exists() and not folder.is_dir():
        raise TstError(f"{folder} is a file, and a checkpoint needs a folder. Choose another name.")
    if owner := owner_of(folder):
        raise TstError(f"{folder} holds {owner}, and a checkpoint would write over it. Choose another name.")
    _check_no_part(folder)
    for name in ("adapter_config.json", "processor_config.json"):
        if (folder / name).exists():
            raise TstError(f"{folder} has {name}, which transformers would apply to the checkpoint. Use a new folder.")


def _listed_in(folder: Path) -> list[str] | None:
    """The files that the last report wrote there. None if there is no list, as the first releases wrote none."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads((folder / REPORT_MARKER).read_text().partition("\n")[2])
    return None


def clear_report_folder(folder: Path, keep: Collection[str] = ()) -> None:
    """Remove what the last report wrote there."""
    stale = set(_listed_in(folder) or ()) - set(keep)
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.relative_to(folder).as_posix() in stale and not any(path.glob("*")):
            remove(path)


@contextmanager
def report_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files take the place of the last report's. Files that a user added stay."""
    real_path(folder).mkdir(parents=True, exist_ok=True)
    with scratch_in(folder) as scratch:
        scratch.mkdir()
        yield scratch
        names = sorted(path.relative_to(scratch).as_posix() for path in scratch.rglob("*"))
        for name in set(names) - set(_listed_in(folder) or names):
            if (folder / name).is_file():
                _check_made_by(folder / name, False, "a report", None)
        clear_report_folder(folder, keep=names)
        write_atomically(folder / REPORT_MARKER, f"Every new report replaces these:\n{json.dumps(names)}\n")
        move_files(scratch, folder)


def scored_file_note(predictions: Path) -> bytes:
    return os.fsencode(predictions.resolve())


def holds_another_score(folder: Path, predictions: Path) -> bool:
    note = folder / SCORED_FILE
    return note.exists() and note.read_bytes() != scored_file_note(predictions)


def default_score_folder(predictions: Path) -> Path:
    """runs/score-NAME, with a number if that holds the report of another file of the same name."""
    folders = numbered(Path("runs") / f"score-{predictions.stem}")
    return next(folder for folder in folders if not holds_another_score(folder, predictions))


# Take this machine's paths out of what is passed on to others.


FOLDERS = re.compile(r"(?<![\w./\\])(?:file:/|~?/(?![/\s])|[A-Za-z]:[/\\]|\\\\).*[/\\](?=[^\s/\\])")
ONNX_NOTES = ("doc_string", "producer_name", "producer_version", "domain")
CLASS_NAMES = ("id2label", "label2id", "label_names")  # Such as /m/01g317, which only looks like a path.


def without_paths(value: Any) -> Any:
    """Text or a record, with each absolute path cut to its file's name."""
    if isinstance(value, dict):
        return {key: inner if key in CLASS_NAMES else without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return FOLDERS.sub("", value) if isinstance(value, str) else value


def strip_onnx_paths(message: Any) -> None:
    """Edit an ONNX model or any part of one, where exporters note their sources and stack traces."""
    for field in message.DESCRIPTOR.fields:  # Not ListFields, which would copy the weights.
        if field.name in ONNX_NOTES or field.full_name == "onnx.GraphProto.name":
            if (short := without_paths(text := getattr(message, field.name))) != text:
                setattr(message, field.name, short)
        elif field.name == "metadata_props":
            for entry in message.metadata_props:
                entry.key, entry.value = without_paths([entry.key, entry.value])
        elif field.message_type:
            inner = getattr(message, field.name)
            for part in [inner] * message.HasField(field.name) if hasattr(inner, "DESCRIPTOR") else inner:
                strip_onnx_paths(part)
