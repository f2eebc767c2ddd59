"""Failures that a user can mend. The command line prints them without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class TstError(Exception):
    """Bad input or a bad state. The message names the cause and the remedy."""


class NotAvailable(TstError):
    """Data or weights are neither on disk nor reachable."""


class Finding(Exception):
    """Ends a command that did its work and said what it found, with an exit status that a script can act on."""

    status: int


class CheckFailed(Finding):
    """The images drifted, or their labels show that the promise is broken."""

    status = 3


class AnswersNothing(Finding):
    """The model is stored, but its error rate could not be proved."""

    status = 4


def unknown_name(kind: str, name: str, known: Iterable[str]) -> TstError:
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return TstError(f"Unknown {kind} '{name}'.{hint} Choose from: {some(choices, 12) or 'nothing yet'}.")


def some(items: Sequence[object], most: int = 3) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


@contextmanager
def reading(path: object, remedy: str = "Restore it from a good copy.") -> Iterator[None]:
    """Blame `path` for what goes wrong inside: parsers raise a wide range of types on damaged files."""
    try:
        yield
    except (TstError, MemoryError, ModuleNotFoundError):
        raise
    except FileNotFoundError as error:
        raise TstError(f"{error.filename or path} does not exist.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise TstError(f"Cannot read {path}: {first_line(error)}. {remedy}") from error


@contextmanager
def checking(path: object) -> Iterator[None]:
    """Blame `path` as `reading` does, and also for a check that fails inside."""
    with reading(path):
        try:
            yield
        except TstError as error:
            raise TstError(f"In {path}: {error}") from error
