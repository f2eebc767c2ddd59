"""Arrays for other tools."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.storage.files import open_output


def write_npz(path: Path, arrays: Mapping[str, Any], comment: bytes = b"") -> None:
    """Write what `np.savez` does, with a comment that says who made the archive."""
    with open_output(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = comment
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def comment_of(path: Path) -> bytes:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment
    return b""
