"""Sessions of onnxruntime that survive a fork."""

import ctypes
import importlib.util
import os
import weakref
from typing import Any

from tst_utils.errors import TstError

FATAL_ONLY = 4
_SESSIONS: weakref.WeakSet[object] = weakref.WeakSet()


def require_onnx(purpose: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise TstError(f"{purpose} needs ONNX. Run `pip install onnx onnxscript onnxruntime`.")
    # Else importing onnxruntime starts a thread that uploads telemetry, and for which a forked child waits at its exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def open_session(content: bytes) -> Any:
    require_onnx("Running an ONNX model")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # Its errors are raised too.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    _SESSIONS.add(session)
    return session


def _never_free_sessions() -> None:
    """A session joins its threads when it is freed. A forked child lacks them, and would wait for ever."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # A plain reference would be dropped at exit.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_sessions)
