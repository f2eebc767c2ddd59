"""A table's file as bytes: unpacked, within the limit, and for text in UTF-8."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from tst_utils.config import limits
from tst_utils.errors import TstError, some
from tst_utils.system.console import warn

ENCODINGS = ("utf_8", "utf_16", "cp1252")
NO_WESTERN_WORD = r"[^\0-\x7f]{3,}|(?<![A-Za-z0-9])[^\0-\x7f]{2}(?![A-Za-z0-9])"
READ_BYTES = 1 << 24


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise TstError(f"{path} must hold one table, and holds: {some(names) or 'nothing'}. Unpack it.")
        return archive.open(names[0])


def _zstandard(path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path, "zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
    ".zip": _only_member,
}


def format_suffix(path: Path) -> str:
    """`.csv` for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def unpacked(path: Path) -> bytes:
    limits.TABLE_BYTES.check(str(path), path.stat().st_size)
    if path.suffix.lower() not in OPENERS:
        return path.read_bytes()
    parts = []
    with OPENERS[path.suffix.lower()](path) as stream:
        while part := stream.read(READ_BYTES):
            parts.append(part)
            limits.TABLE_BYTES.check(f"{path}, unpacked,", len(parts) * READ_BYTES)
    return b"".join(parts)


def utf8_text(path: Path, encoding: str | None) -> bytes:
    import charset_normalizer

    raw, allowed = unpacked(path), [encoding] if encoding else list(ENCODINGS)
    # Its ranking garbles short names, so of the encodings that fit, ours decides.
    fitting = charset_normalizer.from_bytes(raw, cp_isolation=allowed, threshold=100, preemptive_behaviour=False)
    match = min(fitting, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None or (b"\0" in raw[:4096] and match.encoding in ("utf_8", "cp1252")):
        raise TstError(
            f"{path} is not text in {encoding or 'UTF-8'}. Save it so, or name its encoding with --encoding."
        )
    if match.encoding == "cp1252" and not encoding and not raw.isascii():
        if garbled := re.search(NO_WESTERN_WORD, str(match)):
            raise TstError(
                f"{path} is not UTF-8, and as Windows-1252 it reads '{garbled[0][:20]}'. "
                "Name its encoding, such as --encoding cp1251, or save it as UTF-8."
            )
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
    return raw if raw.isascii() and match.encoding == "utf_8" else str(match).removeprefix("\ufeff").encode()
