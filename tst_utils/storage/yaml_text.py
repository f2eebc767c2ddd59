"""YAML that is read strictly, and refused if it would expand beyond reason."""

import collections
from pathlib import Path
from typing import Any

import yaml

from tst_utils.config import limits
from tst_utils.errors import TstError, reading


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
