"""Reading YAML within fixed limits, as aliases let a small file expand exponentially."""

from pathlib import Path
from typing import Any

import yaml

from arborec.errors import ArborecError

MAX_BYTES = 4_000_000
MAX_DEPTH = 20
MAX_NODES = 50_000


def read_yaml(path: Path) -> Any:
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    try:
        if limit := _find_exceeded_limit(content):
            raise ArborecError(
                f"{path} exceeds a config file's limit of {limit}, with aliases expanded; "
                "write one `flag: value` per line"
            )
        return yaml.safe_load(content)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date such as 2024-13-01
        raise ArborecError(
            f"{path} is not valid YAML: {' '.join(str(error).split())}; correct that line"
        ) from None


def _find_exceeded_limit(content: bytes) -> str | None:
    """Measure the document from the parser's events, which builds nothing and does not recurse."""
    if len(content) > MAX_BYTES:
        return f"{MAX_BYTES:,} bytes"
    node_count = byte_count = 0
    open_nodes: list[tuple[str | None, int, int]] = []  # anchor, and both counts at its start
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            node_count += anchor_sizes.get(event.anchor, (0, 0))[0]
            byte_count += anchor_sizes.get(event.anchor, (0, 0))[1]
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, node_count, byte_count))
            anchor_sizes[event.anchor] = MAX_NODES, 0  # An alias of an open node is a cycle.
            node_count += 1
            byte_count += len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, first_node, first_byte = open_nodes.pop()
            anchor_sizes[anchor] = node_count - first_node, byte_count - first_byte
        if len(open_nodes) > MAX_DEPTH:
            return f"{MAX_DEPTH} levels of nesting"
        if node_count > MAX_NODES or byte_count > MAX_BYTES:
            return f"{MAX_NODES:,} values or {MAX_BYTES:,} bytes"
    return None
