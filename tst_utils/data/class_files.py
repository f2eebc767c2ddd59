"""A file with the names of a model's outputs."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from tst_utils.errors import TstError, reading

FORMS = 'Give UTF-8 text with a name a line, or JSON such as ["cat", "dog"], {"0": "cat", ...} or {"cat": 0, ...}.'


def read_classes(path: Path) -> tuple[str, ...]:
    """In the order of the outputs."""
    with reading(path, FORMS):
        text = path.read_text("utf-8-sig").strip()
        is_json = path.suffix.lower() == ".json" or text.startswith(("[", "{"))
        entries = _in_order(json.loads(text)) if is_json else _without_numbers(text.splitlines())
        names = tuple(map(_name, entries))
    if "" in names:
        raise TstError(f"Class {names.index('')} of {path}, counted from 0, has no name. Remove the blank or name it.")
    if len(names) < 2:
        raise TstError(f"{path} must name two classes or more. For one logit, name the negative class first. {FORMS}")
    return names


def _without_numbers(lines: list[str]) -> list[str]:
    """Lines such as `0 cat` and `1: dog`, if they count from 0."""
    numbered = [re.fullmatch(rf"{number}[\s:,]+(\S.*)", line) for number, line in enumerate(lines)]
    return [line[1] for line in numbered if line] if all(numbered) else lines


def _in_order(parsed: Any) -> list[Any]:
    if isinstance(parsed, list):
        return parsed
    if not isinstance(parsed, dict):
        raise ValueError("it holds neither a list nor a mapping")
    parsed = parsed.get("id2label", parsed)  # The config.json of transformers.
    if all(type(value) is int for value in parsed.values()):
        by_number = {str(number): name for name, number in parsed.items()}
    else:
        by_number = parsed
    numbers = [str(number) for number in range(len(parsed))]
    if by_number.keys() != set(numbers):
        raise ValueError(f"its classes are not numbered from 0 to {len(parsed) - 1}")
    return [by_number[number] for number in numbers]


def _name(entry: Any) -> str:
    """Synonyms stand between commas, and an ImageNet id in front of a name counts as one."""
    synonyms = entry if isinstance(entry, list) else [entry]
    if not all(type(name) in (str, int) for name in synonyms):
        raise ValueError(f"{entry!r} is not a name")
    name = unicodedata.normalize("NFC", ", ".join(map(str, synonyms)).strip())
    return re.sub(r"^(n\d{8})\s+", r"\1, ", name)
