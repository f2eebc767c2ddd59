"""Results on standard output, and messages and progress on standard error, from the first process only."""

import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

# What a terminal would obey: control codes, line breaks, and overrides of the direction of writing.
CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
QUIET_SECONDS = 30  # In a log, work that has no lines of its own reports this often.

T = TypeVar("T")
Note = Callable[[str], None]
"""A function that takes a caveat for the report."""


def is_main_process() -> bool:
    """Whether this is the first process, the only one that prints."""
    return os.environ.get("RANK", "0") == "0"


def show(*paragraphs: str) -> None:
    """Print a result on standard output, with a blank line between paragraphs."""
    if is_main_process():
        write_lines("\n\n".join(paragraph for paragraph in paragraphs if paragraph), sys.stdout)


def say(message: str) -> None:
    """Print a message on standard error."""
    if is_main_process():
        write_lines(message, sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def write_lines(text: str, stream: TextIO) -> None:
    """Print text with its control codes escaped, since names and messages can hold anybody's text."""
    text = escaped(text, keep="\n\t")
    if stream is sys.stderr and stream.isatty():
        from tqdm import tqdm

        tqdm.write(text, stream)  # Above any bar.
    else:
        print(text, file=stream, flush=True)


def escaped(text: str, keep: str = "") -> str:
    """The text with each control code written as Python would, such as `\\t` or `\\x1b`."""
    return CONTROL_CODES.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)


def tab_separated(*cells: str) -> str:
    """The cells as one line, whatever they hold."""
    return "\t".join(map(escaped, cells))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def size_on_disk(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


# Notes for a report


def ignore(message: str) -> None:
    """Drop the message. This is the `Note` of work whose result is not kept."""


class Description(str):
    """A note that only says how the input was read. A report keeps it apart from the warnings."""


def descriptions_in(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if isinstance(line, Description)]


class Notes:
    """Caveats that belong in a report."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        self.lines.append(line)

    def warn(self, line: str) -> None:
        """Print the line now, and keep it for the report."""
        if isinstance(line, Description):
            say(line)
        else:
            warn(line)
        self.add(line)


# Progress


class Progress:
    """tqdm's bar on a terminal. In a log, which tqdm would fill with carriage returns, plain lines."""

    def __init__(self, label: str, total: int, done: int, bar: "tqdm | None") -> None:
        self._label, self._total, self._done, self._bar = label, total, done, bar
        self._last_line = time.monotonic()
        self._marks = [(self._last_line, done)]  # The start, and then the first line.

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line > QUIET_SECONDS:
            self.report(f"{self._done / self._total:.0%}")

    def report(self, status: str) -> None:
        """Show a status beside the bar, or as a line of the log."""
        if self._bar is not None:
            self._bar.set_postfix_str(escaped(status))
            return
        self._last_line = time.monotonic()
        # The pace leaves out what came before the first line, which can be a minute of compiling.
        since, done = next((mark for mark in reversed(self._marks) if mark[1] < self._done), self._marks[0])
        pace = (self._last_line - since) / max(self._done - done, 1)
        self._marks = [*self._marks, (self._last_line, self._done)][:2]
        say(f"{self._label}: {status}, {duration(pace * (self._total - self._done))} left")


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Progress]:
    if not (is_main_process() and sys.stderr.isatty()):
        yield Progress(label, total, done, None)
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}<{remaining}{postfix}"
    with tqdm(desc=escaped(label), total=total, initial=done, leave=False, smoothing=0, bar_format=layout) as bar:
        yield Progress(label, total, done, bar)


def counted(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """The items, with progress shown as they are taken."""
    with progress(label, total) as bar:
        for item in items:
            yield item
            bar.advance()


# Readers that leave early


class _ForgivingPipe(io.FileIO):
    """A standard stream whose reader may leave early, as `head` does, without stopping the work."""

    reader_left = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.reader_left = True
            return len(data)


def survive_closed_pipes() -> None:
    """Make the standard streams survive a closed pipe, also for what libraries and users' code print."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is not getattr(sys, f"__{name}__"):  # A notebook's, for one.
            continue
        old = getattr(sys, name) or Path(os.devnull).open("w")  # noqa: SIM115 (None if it was closed at the start)
        old.flush()
        raw = io.BufferedWriter(_ForgivingPipe(old.fileno(), "w", closefd=False))
        # A ± or a file's name must not fail in an ASCII locale.
        setattr(sys, name, io.TextIOWrapper(raw, old.encoding, "backslashreplace", line_buffering=True))
        setattr(sys, f"__{name}__", old)  # Keeps it open.


def reader_left() -> bool:
    """Whether nobody reads standard output any more."""
    return getattr(getattr(getattr(sys.stdout, "buffer", None), "raw", None), "reader_left", False)
