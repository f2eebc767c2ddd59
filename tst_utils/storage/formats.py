"""The stored formats and their versions. A record of an earlier version is migrated as it is read."""

import collections
import json
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tst_utils import limits
from tst_utils.errors import TstError, reading
from tst_utils.storage import migrations
from tst_utils.storage.files import write_atomically
from tst_utils.storage.migrations import Record

# YAML that is read strictly, and refused if it would expand beyond reason.


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes, source: str) -> None:
        super().__init__(text)
        self._source, self._depth = source, 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count each node's values as they are read, before any alias or merge is written out."""
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        limits.YAML_DEPTH.check(self._source, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not is_alias:
            self._sizes[node] = 1 + sum(self._sizes[child] for child in _children(node))
        # An alias that has no size yet lies inside its own anchor, and so has no end.
        limits.YAML_VALUES.check(self._source, self._sizes.get(node, limits.YAML_VALUES.most + 1))
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = collections.Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise TstError(f"In {self._source}, '{repeated[0]}' is given twice.")
        return super().construct_mapping(node, deep)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def parse_yaml(text: str | bytes, source: str) -> Any:
    with reading(source, "Mend it."):
        try:
            return _Loader(text, source).get_single_data()
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise TstError(f"{source}{line} is not valid YAML: {error.problem}.") from error


def read_yaml(path: Path, limit: limits.Limit = limits.YAML_BYTES) -> dict[str, Any]:
    with reading(path), path.open("rb") as stream:
        text = stream.read(limit.most + 1)
    limit.check(str(path), len(text))
    if not isinstance(content := parse_yaml(text, str(path)), dict):
        raise TstError(f"{path} must hold lines of the form `name: value`.")
    return content


TYPE_NAMES = {
    str: "text",
    bool: "true or false",
    dict: "a set of `name: value` lines",
    list: "a list",
    int: "a whole number",
}


def checked_field(record: dict[str, Any], name: str, kind: type) -> Any:
    """People do edit records."""
    if name not in record:
        raise TstError(f"`{name}` is missing.")
    if type(record[name]) is not kind:
        raise TstError(f"`{name}` must be {TYPE_NAMES[kind]}, not {reprlib.repr(record[name])}.")
    return record[name]


@dataclass(frozen=True)
class Migration:
    record: Callable[[Record], Record]
    arrays: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """For the arrays that are stored beside the record."""


@dataclass(frozen=True)
class Format:
    name: str
    migrations: tuple[Migration, ...] = ()
    """From version 1 on."""

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def stamped(self, content: Record) -> Record:
        return {"format": self.name, "format_version": self.version, **content}

    def write(self, path: Path, content: Record) -> None:
        record = self.stamped(content)
        if path.suffix == ".json":
            write_atomically(path, json.dumps(record))
        else:
            write_atomically(path, yaml.safe_dump(record, sort_keys=False, allow_unicode=True))

    def read(self, path: Path) -> Record:
        return self.upgraded(self._parse(path), path)

    def is_outdated(self, path: Path) -> bool:
        return bool(self._pending(self._parse(path), path))

    def upgraded(self, stored: Record, path: Path) -> Record:
        record = {name: value for name, value in stored.items() if name not in ("format", "format_version")}
        for migration in self._pending(stored, path):
            record = migration.record(record)
        return record

    def upgraded_arrays(self, arrays: dict[str, Any], record_path: Path) -> dict[str, Any]:
        for migration in self._pending(self._parse(record_path), record_path):
            arrays = migration.arrays(arrays)
        return arrays

    def _parse(self, path: Path) -> Record:
        with reading(path):
            stored = json.loads(path.read_bytes()) if path.suffix == ".json" else read_yaml(path, limits.RECORD_BYTES)
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise TstError(f"{path} is damaged, or is not in the format '{self.name}'.")
        return stored

    def _pending(self, stored: Record, path: Path) -> tuple[Migration, ...]:
        found = stored.get("format_version")
        if type(found) is not int or found < 1:
            raise TstError(f"{path} is damaged: its format version is {found!r}. Restore it from a good copy.")
        if found > self.version:
            raise TstError(
                f"{path} has format version {found}, from a newer release. This one reads up to version "
                f"{self.version}. Upgrade tst."
            )
        return self.migrations[found - 1 :]


RUN_FORMAT = Format(
    "tst run", (Migration(migrations.run_1_to_2), Migration(migrations.run_2_to_3), Migration(migrations.run_3_to_4))
)
HEAD_FORMAT = Format("tst head")
EVALUATION_FORMAT = Format("tst evaluation")
CHECKPOINT_FORMAT = Format("tst checkpoint", (Migration(migrations.checkpoint_1_to_2),))
MODEL_FORMAT = Format(
    "tst calibrated model",
    (
        Migration(migrations.model_1_to_2, migrations.model_arrays_1_to_2),
        Migration(migrations.model_2_to_3),
        Migration(migrations.model_3_to_4),
        Migration(migrations.model_4_to_5),
        Migration(migrations.model_5_to_6),
    ),
)
