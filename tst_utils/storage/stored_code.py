"""A user's code that a stored folder depends on. The folder has its reference, its digest and a copy of its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tst_utils.config.options import Settings
from tst_utils.console import warn
from tst_utils.errors import TstError
from tst_utils.plugins import Trust, code_digest, file_in, name_in, source_files
from tst_utils.storage.files import write_atomically

CODE_FOLDER = "code"


@dataclass(frozen=True)
class StoredCode:
    reference: str
    digest: str
    folder: Path

    @property
    def _copy(self) -> Path:
        return self.folder / CODE_FOLDER / self.digest

    @property
    def is_edited(self) -> bool:
        """Whether the original has changed. False where it is gone, as on another machine."""
        return code_digest(self.reference) not in (None, self.digest)

    def keep_copy(self) -> None:
        """Copy the code's files into the folder. An installed module is left to its installer."""
        if file := file_in(self.reference):
            if code_digest(self.reference) != self.digest:
                raise TstError(f"{self.reference} has changed since it ran, so it cannot be stored. Run it again.")
            for source in source_files(self.reference):
                write_atomically(self._copy / source.relative_to(file.parent), source.read_bytes())

    def open(self, trust: Trust) -> str:
        """A reference to the code as it was stored. This is the only way from a folder to code that runs."""
        if self.digest in trust.named:
            return trust.named[self.digest]
        if not trust.everything:
            raise TstError(
                f"{self.folder} needs the code {self.reference}, and opening a folder runs no code unasked. "
                "If you trust it, pass --trust-code (in Python, trust_code=True)."
            )
        file = file_in(self.reference)
        places = [self.reference, f"{self._copy.absolute() / file.name}:{name_in(self.reference)}"] if file else []
        for reference in places or [self.reference]:
            if code_digest(reference) == self.digest:
                return reference
        if not file and self.is_edited:
            warn(f"The module of {self.reference} has changed since {self.folder} was made, so its answers may too.")
            return self.reference
        remedy = "is gone or edited. Restore it" if file else "cannot be imported. Install it, or set PYTHONPATH"
        raise TstError(f"{self.folder} needs {self.reference} as it was, and that {remedy}.")


def stored_code(settings: Settings, digests: Mapping[str, str], folder: Path) -> dict[str, StoredCode]:
    """The code that each of a stage's settings names, with the digest that was stored for it."""
    return {
        name: StoredCode(reference, str(digests.get(name)), folder)
        for name in settings.REGISTRIES
        for reference in settings.references(name)
    }
