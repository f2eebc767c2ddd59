"""The stored formats, and the YAML reader. A record of an earlier version is migrated as it is read."""

import collections
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tst_utils import limits
from tst_utils.config.options import validated
from tst_utils.errors import TstError, reading
from tst_utils.storage import migrations
from tst_utils.storage.files import write_atomically
from tst_utils.storage.migrations import Migration, Record


@dataclass(frozen=True)
class Format:
    """A kind of stored record, which carries its name and its version."""

    name: str
    migrations: tuple[Migration, ...] = ()
    """The steps from version 1 on."""
    complete: Callable[[Record], Record] = dict
    """Fills in the entries that were added without a new version."""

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
        return self.complete(record)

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
        """The migrations that the record has yet to go through."""
        found = stored.get("format_version")
        if type(found) is not int or found < 1:
            raise TstError(f"{path} is damaged: its format version is {found!r}. Restore it from a good copy.")
        if found > self.version:
            raise TstError(
                f"{path} has format version {found}, from a newer release. This one reads up to version "
                f"{self.version}. Upgrade tst."
            )
        return self.migrations[found - 1 :]


RUN_FORMAT = Format("tst run", migrations.RUN, migrations.complete_run)
HEAD_FORMAT = Format("tst head", complete=migrations.complete_head)
EVALUATION_FORMAT = Format("tst evaluation", complete=migrations.complete_evaluation)
CHECKPOINT_FORMAT = Format("tst checkpoint", migrations.CHECKPOINT)
MODEL_FORMAT = Format("tst calibrated model", migrations.MODEL, migrations.complete_model)


def checked_field(record: dict[str, Any], name: str, kind: type) -> Any:
    """A record's entry, which must be there and of this type: people do edit records."""
    if name not in record:
        raise TstError(f"`{name}` is missing.")
    validated(record[name], kind, f"`{name}`", strict=True)
    return record[name]


def read_yaml(path: Path, limit: limits.Limit = limits.YAML_BYTES) -> dict[str, Any]:
    """The `name: value` lines of a YAML file."""
    with reading(path), path.open("rb") as stream:
        text = stream.read(limit.most + 1)
    limit.check(str(path), len(text))
    if not isinstance(content := parse_yaml(text, str(path)), dict):
        raise TstError(f"{path} must hold lines of the form `name: value`.")
    return content


def parse_yaml(text: str | bytes, source: str) -> Any:
    with reading(source, "Mend it."):
        try:
            return _Loader(text, source).get_single_data()
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise TstError(f"{source}{line} is not valid YAML: {error.problem}.") from error


class _Loader(yaml.SafeLoader):
    """A loader that refuses a repeated key, and YAML that would expand beyond reason."""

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
