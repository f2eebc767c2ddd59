"""Hugging Face's `evaluate`, which the project's evaluate.py hides when its folder is on the path."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tst_utils.errors import TstError


def import_evaluate() -> ModuleType:
    if hasattr(loaded := sys.modules.get("evaluate"), "__path__"):
        return sys.modules["evaluate"]
    folders = [folder for folder in sys.path if not (Path(folder) / "evaluate.py").is_file()]
    spec = importlib.machinery.PathFinder.find_spec("evaluate", folders)
    if spec is None or spec.loader is None:
        raise TstError("The `evaluate` library is not installed. Run `pip install evaluate`.")
    library = sys.modules["evaluate"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(library)
    except BaseException:
        del sys.modules["evaluate"]
        if loaded:
            sys.modules["evaluate"] = loaded
        raise
    return library
