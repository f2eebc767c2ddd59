"""Operations that take NumPy arrays and torch tensors alike.

Reports and answers are computed on arrays. An ONNX export traces the very same code on tensors.
"""

import sys
from typing import Any

import numpy as np

Array = Any
"""A NumPy array, or during an export a tensor."""


def namespace(values: Array) -> Any:
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def as_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False) if isinstance(values, np.ndarray) else values.float()


def softmax(logits: Array) -> Array:
    xp = namespace(logits)
    weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def log_sum_exp(logits: Array) -> Array:
    xp = namespace(logits)
    top = xp.amax(logits, axis=-1)
    return top + xp.log(xp.exp(logits - top[..., None]).sum(axis=-1))


def exponential(values: Array) -> Array:
    """In float64 for an array."""
    return np.exp(values, dtype=np.float64) if isinstance(values, np.ndarray) else values.exp()


def largest(values: Array, count: int) -> Array:
    """Of each row, the largest first."""
    if not isinstance(values, np.ndarray):
        return values.topk(count).values
    return np.sort(np.partition(values, -count)[..., -count:])[..., ::-1]
