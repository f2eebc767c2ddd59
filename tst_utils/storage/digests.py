"""Digests of values and files, and the seeds that derive from them."""

import json
from pathlib import Path
from typing import Any

import xxhash

from tst_utils.errors import reading


def digest(*parts: Any) -> str:
    """A digest of buffers and of plain values that JSON can hold."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        state.update(xxhash.xxh3_128_digest(data))
    return state.hexdigest()


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with reading(path), path.open("rb") as stream:
        while block := stream.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def derive_seed(*parts: str | int) -> int:
    """A seed for one purpose, so that nothing random depends on what ran before it or beside it."""
    return int(digest(*parts)[:15], 16)
