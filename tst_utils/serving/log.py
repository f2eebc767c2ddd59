"""The record of an answer, as `tst predict` and `tst serve` write it. It holds all that a check needs of the image."""

import io
import itertools
import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tst_utils.config.inputs import TableSettings
from tst_utils.data.columns import Column
from tst_utils.data.images import appearance, fingerprints_of
from tst_utils.data.tables import ARRAY_SUFFIXES, PARQUET_SUFFIXES, format_suffix, read_table, utf8_text
from tst_utils.data.user_data import is_archive
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError, reading
from tst_utils.serving.postprocess import ANSWER, DECISIONS, REJECT, BatchOutput, Prediction
from tst_utils.storage.files import is_stream
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import check_output

APPEARANCE = ("brightness", "contrast", "sharpness", "saturation")
SIGNALS = ("shift_score", *APPEARANCE)
ANSWER_COLUMNS = [field.name for field in fields(Prediction) if field.name != "probabilities"]
CHECK_COLUMNS = ["id", "model", "fingerprint", *SIGNALS]
"""In a table, these follow the probabilities."""
HEADER_BYTES = 8 << 20


def traces_of(pixels: np.ndarray, output: BatchOutput) -> list[Record]:
    """For each image of a batch, what a check needs beside its `Prediction`.

    A digest starts with a letter, or a spreadsheet would take some for numbers.
    """
    signals = {"shift_score": output.shift_score} | appearance(pixels)
    return [
        {
            "fingerprint": f"x{fingerprint:016x}",
            "signals": {name: float(values[row]) for name, values in signals.items() if values is not None},
        }
        for row, fingerprint in enumerate(fingerprints_of(pixels).tolist())
    ]


def as_row(record: Record) -> Record:
    """A record as a table's row. A shortlist is a JSON list, and each probability and signal has a column."""
    row = {name: record[name] for name in ("path", *ANSWER_COLUMNS)}
    row["shortlist"] = json.dumps(row["shortlist"], ensure_ascii=False)
    row |= {f"p_{name}": value for name, value in record["probabilities"].items()}
    if "signals" in record:  # A calibrator of predictions has none.
        flat = record | record["signals"]
        row |= {name: flat.get(name) for name in CHECK_COLUMNS}
    return row


class LogWriter:
    """Appends a line for each record. The file is opened each time, so it can be rotated under a running server."""

    def __init__(self, path: Path, inputs: Iterator[Path]) -> None:
        check_output(path, "serve", _starts_with_a_record, inputs=inputs)
        self._path, self._lock = path, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()

    def add(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        with self._lock, self._path.open("ab" if is_stream(self._path) else "a+b") as file:
            if file.readable() and file.tell():  # A kill or a full disk may have left half a line.
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)


def _starts_with_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(100).startswith(b'{"time": ')


# Reading


class Logged(NamedTuple):
    """Consecutive records, as arrays."""

    output: BatchOutput
    fingerprints: np.ndarray
    appearance: dict[str, np.ndarray]


@dataclass(frozen=True)
class Log:
    """A file of records: lines of JSON, or a table."""

    path: Path
    text: bytes
    settings: TableSettings

    @classmethod
    def find(cls, path: Path, settings: TableSettings) -> Self | None:
        """The log in this file, or None if it is something else."""
        if path.is_file() and not is_archive(path) and format_suffix(path) not in (*ARRAY_SUFFIXES, *PARQUET_SUFFIXES):
            with suppress(TstError), reading(path):  # Its own reader says why.
                text = utf8_text(path, settings.encoding)
                if all(name.encode() in text[:HEADER_BYTES] for name in ("fingerprint", "ood_score", "saturation")):
                    return cls(path, text, settings)
        return None

    def records(self) -> Iterator[tuple[str, Record | None]]:
        """Each record after its place in the file. A line that is not whole gives None."""
        if (start := self.text[:HEADER_BYTES].lstrip()[:1]) == b"[":
            raise TstError(f"{self.path} is one list, and a log has a record on each line. Give it as it was written.")
        if start != b"{":
            yield from self._rows()
            return
        for number, line in enumerate(io.BytesIO(self.text), 1):
            if line.strip():
                record = None
                with suppress(ValueError, RecursionError):
                    record = json.loads(line)
                yield f"{self.path}, line {number}", record if isinstance(record, dict) else None

    @cached_property
    def _columns(self) -> list[Column]:
        """Parsed once, since a check goes through the records twice."""
        return read_table(self.path, self.settings).columns

    def _rows(self) -> Iterator[tuple[str, Record]]:
        columns = self._columns
        # Numbers through their column, which knows a decimal comma.
        is_number = [own.name.startswith("p_") or own.name in (*SIGNALS, "ood_score") for own in columns]
        cells = [
            own.numbers.tolist() if number and own.numbers is not None else own.texts
            for own, number in zip(columns, is_number, strict=True)
        ]
        for position, values in enumerate(zip(*cells, strict=True)):
            row = {
                own.name: value for own, value in zip(columns, values, strict=True) if value == value and value != ""
            }
            row["probabilities"] = {name[2:]: value for name, value in row.items() if name.startswith("p_")}
            row["signals"] = {name: row[name] for name in SIGNALS if name in row}
            row["unusual"] = {"true": True, "false": False}.get(row.get("unusual", "").lower())
            with suppress(ValueError):
                row["shortlist"] = json.loads(row.get("shortlist", ""))
            yield columns[0].place(position), row


def as_arrays(records: list[tuple[str, Record]], classes: tuple[str, ...], thresholds: Thresholds) -> Logged:
    """The records of one model as the outputs that they were written from."""
    has_scores = thresholds.ood_below is not None, thresholds.unusual_above is not None
    names = [*itertools.compress(("ood_score", "shift_score"), has_scores), *APPEARANCE]
    rows = []
    for place, record in records:
        try:
            rows.append(_values(record, classes, names))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise TstError(f"{place} is not as `tst predict` or `tst serve` wrote it: {problem}.") from error
    probabilities, decision, shortlist, unusual, fingerprints, numbers = zip(*rows, strict=True)
    columns = dict(zip(names, np.array(numbers, np.float32).T, strict=True))
    ood_score, shift_score = columns.pop("ood_score", None), columns.pop("shift_score", None)
    decided = np.array(decision)
    output = BatchOutput(
        np.array(probabilities, np.float32),
        decided != ANSWER,
        ood_score,
        None if ood_score is None else decided == REJECT,
        decided,
        np.array(shortlist),
        shift_score,
        None if shift_score is None else np.array(unusual),
    )
    return Logged(output, np.array(fingerprints, np.uint64), columns)


def _values(record: Record, classes: tuple[str, ...], signals: list[str]) -> tuple[Any, ...]:
    probabilities = np.array([record["probabilities"][name] for name in classes], np.float64)
    if not (abs(probabilities.sum() - 1) < 1e-3 and probabilities.min() >= 0):
        raise ValueError("its probabilities do not sum to 1")
    flat = record | record["signals"]
    numbers = np.array([flat[name] for name in signals], np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError("a signal is no number")
    fingerprint, listed = record["fingerprint"], record["shortlist"]
    if not (isinstance(listed, list) and len(fingerprint) == 17 and record["decision"] in DECISIONS):
        raise ValueError("its shortlist, fingerprint or decision is damaged")
    return (
        probabilities,
        DECISIONS.index(record["decision"]),
        [name in listed for name in classes],
        bool(record["unusual"]),
        np.uint64(int(fingerprint[1:], 16)),
        numbers,
    )
