"""The paper's figures, and the run that each of its rows came from."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tst_utils.storage.yaml_text import read_yaml


@dataclass(frozen=True)
class PublishedRow:
    label: str
    base: str
    """DATASET/MODEL/LOSS/SEED."""
    model: str
    mc_samples: int | None
    figures: tuple[str | None, ...] = ()
    """As printed, such as `92.44 ± 0.02`."""


@dataclass(frozen=True)
class Misprint:
    rows: list[str]
    note: str
    column: str | None = None
    """A column's name, or `label`. None is every figure in the row."""


@dataclass(frozen=True)
class Exhibit:
    """A table or a figure."""

    title: str
    rows: list[PublishedRow]
    columns: list[str]
    misprints: list[Misprint]
    note: str | None


def _exhibit(stored: dict[str, Any]) -> Exhibit:
    rows = [PublishedRow(*row) for row in stored["rows"]]
    misprints = [Misprint(**misprint) for misprint in stored.get("misprints", [])]
    return Exhibit(stored["title"], rows, stored.get("columns", []), misprints, stored.get("note"))


@functools.cache
def published(kind: str) -> dict[int, Exhibit]:
    """The `tables` or the `figures`, by number."""
    stored = read_yaml(Path(__file__).with_name("published.yaml"))[kind]
    return {number: _exhibit(exhibit) for number, exhibit in stored.items()}
