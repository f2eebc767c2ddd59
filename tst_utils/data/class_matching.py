"""Match the data's classes to a model's outputs, by name."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from tst_utils.errors import some
from tst_utils.system.console import Note


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _output_named(name: str, outputs: Sequence[str]) -> int | None:
    """The one output of that name. ImageNet's names list synonyms, as in `tabby, tabby cat`."""
    rules: tuple[Callable[[str], bool], ...] = (
        lambda output: output == name,
        lambda output: _key(output) == _key(name),
        lambda output: _key(name) in map(_key, output.split(",")),
    )
    for rule in rules:
        if found := [index for index, output in enumerate(outputs) if rule(output)]:
            return found[0] if len(found) == 1 else None
    return None


def outputs_of_classes(classes: Sequence[str], outputs: Sequence[str], note: Note) -> list[int | None]:
    """The model's output for each of the data's classes, where it has one."""
    matched = [_output_named(name, outputs) for name in classes]
    are_positions = all(name.isdecimal() and int(name) < len(outputs) for name in classes)
    # Ten numbered folders are no reason to believe that they are the first ten classes of ImageNet.
    if are_positions and 2 * len(classes) > len(outputs) and all(index is None for index in matched):
        note(f"The data's classes are numbers, taken as the model's outputs from 0: 0 is '{outputs[0]}'.")
        return [int(name) for name in classes]
    return matched


def outputs_by_name(classes: Sequence[str], outputs: Sequence[str], note: Note) -> tuple[list[int], list[str]]:
    """The outputs of the data's classes, and those classes that have none to themselves."""
    matched = outputs_of_classes(classes, outputs, note)
    pairs = zip(classes, matched, strict=True)
    unmatched = [name for name, index in pairs if index is None or matched.count(index) > 1]
    return [index for index in matched if index is not None], unmatched


def match_classes(classes: Sequence[str], outputs: Sequence[str] | None, note: Note) -> list[int] | None:
    """The model's output for each of the data's classes, or None if its classifier is for other classes."""
    if outputs is None:
        note("The model has no classifier for these classes, so a new classifier is trained on its features.")
        return None
    matched, unmatched = outputs_by_name(classes, outputs, note)
    if unmatched:
        note(
            f"The data has other classes than the model ({some(unmatched)}, against {some(outputs)}), "
            "so a new classifier is trained on its features."
        )
        return None
    return matched


def match_further(classes: Sequence[str], matched: dict[str, int], outputs: Sequence[str]) -> dict[str, int]:
    """`matched`, and those other `classes` that name an output in the same way."""
    by_number = all(name == str(output) for name, output in matched.items())
    further = {
        name: int(name) if by_number and name.isdecimal() else _output_named(name, outputs)
        for name in classes
        if name not in matched
    }
    return matched | {name: output for name, output in further.items() if output is not None}
