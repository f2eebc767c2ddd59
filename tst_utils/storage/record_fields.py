"""Fields of a stored record, which people do edit."""

import reprlib
from typing import Any

from tst_utils.errors import TstError

TYPE_NAMES = {str: "text", dict: "a set of `name: value` lines", list: "a list", int: "a whole number"}


def checked_field(record: dict[str, Any], name: str, kind: type) -> Any:
    if name not in record:
        raise TstError(f"`{name}` is missing.")
    if type(record[name]) is not kind:
        raise TstError(f"`{name}` must be {TYPE_NAMES[kind]}, not {reprlib.repr(record[name])}.")
    return record[name]
