"""Arrays for other tools."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.storage.files import atomic_path


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as stream:
        np.savez(stream, **arrays)
