"""Libraries that may be missing from a light install, or hidden by our evaluate.py."""

import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tst_utils.errors import TstError

# The libraries that a light install may lack. Each small one is of use on its own.
SMALL = ("onnx", "onnxruntime", "pyarrow", "openpyxl", "matplotlib", "huggingface_hub")
FOR_TRAINING = ("torch", "torchvision", "accelerate", "datasets", "transformers", "evaluate", "tensorboard")
FOR_DOWNLOADS = ("requests",)
FOR_A_SERVER = ("fastapi", "uvicorn", "python_multipart")  # The extra `serve`.


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def lacking(library: str, purpose: str = "This") -> TstError:
    whole = "the ordinary install, `pip install .` in a clone of the project"
    remedy = f"Run `pip install {library}`, or make {whole}" if library in SMALL else f"Make {whole}"
    if library in FOR_A_SERVER:
        remedy = "Run `pip install fastapi uvicorn python-multipart`, which is the extra `serve`"
    name = "PyTorch" if library == "torch" else library
    return TstError(f"{purpose} needs {name}, which is not installed. {remedy}.")


def require(purpose: str, *libraries: str) -> None:
    """Raise TstError if a library is missing. It imports none, so it is cheap before long work."""
    for library in libraries:
        if not is_installed(library):
            raise lacking(library, purpose)


@contextmanager
def naming_missing_libraries() -> Iterator[None]:
    """Turn the failed import of a library that a light install lacks into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (library := str(error.name).partition(".")[0]) in (*SMALL, *FOR_TRAINING, *FOR_DOWNLOADS):
            raise lacking(library) from error
        raise


@naming_missing_libraries()
def import_on_use(package: str, homes: Mapping[str, str], name: str) -> Any:
    """A name that `package` imports on first use. With its first two arguments bound, this is its `__getattr__`."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{package}.{homes[name]}:{name}")


def import_evaluate() -> ModuleType:
    """Hugging Face's `evaluate`, which the project's evaluate.py hides when its folder is on the path."""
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
