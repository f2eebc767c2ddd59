"""TensorBoard event files: writing them, and reading curves back."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tst_utils.config.names import printable

Curves = dict[str, dict[int, float]]


class EventLog:
    """Writes at once, unlike SummaryWriter's thread: a logged epoch survives a kill, and a full disk raises here."""

    def __init__(self, records: RecordWriter) -> None:
        self._records = records

    def event(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=float(value)) for tag, value in values.items()])
        self.event(step=step, summary=summary)

    def epoch(self, epoch: int, training: Mapping[str, float], validation: Mapping[str, float]) -> None:
        parts = {"train": training, "val": validation}
        self.scalars({f"{part}/{name}": value for part in parts for name, value in parts[part].items()}, epoch)

    def image(self, tag: str, pixels: np.ndarray) -> None:
        from torch.utils.tensorboard.summary import image

        self.event(summary=image(tag, pixels, dataformats="HWC"))

    def hyperparameters(self, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        from torch.utils.tensorboard.summary import hparams

        plain = {
            name: value if isinstance(value, int | float) else printable(str(value)) for name, value in settings.items()
        }
        _, start, end = hparams(plain, dict(metrics))  # Without the first part, TensorBoard lists every run's columns.
        self.event(summary=start)
        self.event(summary=end)
        self.scalars(metrics, 0)


@contextmanager
def event_log(folder: Path, first_step: int = 0) -> Iterator[EventLog]:
    """Open a new event file. Readers drop what earlier files hold from `first_step` on."""
    folder.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads a folder's files in order of name.
    with (folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}").open("xb") as stream:
        log = EventLog(RecordWriter(stream))
        log.event(file_version="brain.Event:2")
        log.event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield log


def read_curves(folder: Path) -> Curves:
    """Every scalar by tag and step, with the last value of a repeated step. Empty if the events are gone."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    curves: Curves = {}
    for file in sorted(folder.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, {})[event.step] = value.simple_value
    return curves
