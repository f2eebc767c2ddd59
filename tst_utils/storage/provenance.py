"""The one check for "already done": what an output was made from, and what differs now.

A run, a head, a study's evaluation and a calibration each store their provenance. A repeated command compares it with
today's, and then skips the work, does it again, or refuses.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tst_utils.config.options import Settings, flag
from tst_utils.errors import TstError


@dataclass(frozen=True)
class Changes:
    """What differs between a stored output's provenance and today's. False if nothing does."""

    settings: list[str]
    """Phrases, such as "--lr is 0.1 there and 0.2 here"."""
    code: list[str]
    """Phrases, such as "the code that --loss names has changed"."""
    inputs: list[str]
    """The names of the inputs."""

    def __bool__(self) -> bool:
        return bool(self.settings or self.code or self.inputs)


@dataclass(frozen=True)
class Provenance:
    """What an output is made from."""

    settings: Settings | None = None
    """None where the output's name already stands for them, as in a study."""
    code: Mapping[str, str] = field(default_factory=dict)
    """By setting, a digest of the user's code that it names."""
    inputs: Mapping[str, object] = field(default_factory=dict)
    """By name, a digest of each input. Today's leave out what is not at hand, and that is then not compared."""

    @classmethod
    def of(cls, settings: Settings, **inputs: object) -> Self:
        """The provenance of what these settings would make now."""
        return cls(settings, settings.code_digests(), inputs)

    def changes_since(self, stored: "Provenance", free: Collection[str] = ()) -> Changes:
        """What differs from the `stored` provenance. The `free` settings may differ."""
        return Changes(
            self.settings.differences(stored.settings, free) if self.settings and stored.settings else [],
            [f"the code that {flag(name)} names has changed" for name in _differing(self.code, stored.code)],
            _differing(self.inputs, stored.inputs),
        )


def _differing(today: Mapping[str, object], stored: Mapping[str, object]) -> list[str]:
    return [name for name, digest in today.items() if digest != stored.get(name)]


def other_settings(folder: Path, phrases: Iterable[str], new_folder_flag: str = "--out", advice: str = "") -> TstError:
    """The error for a folder that was made in another way."""
    message = f"{folder} has other settings: {'; '.join(phrases)}. Use those, or another {new_folder_flag}. {advice}"
    return TstError(message.rstrip())
