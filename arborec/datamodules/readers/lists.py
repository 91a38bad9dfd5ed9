"""Adjacency lists: text with one user's items on each line."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.datamodules.limits import check_load_memory
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.readers.columns import SAMPLE_ROWS, find_candidate_columns
from arborec.datamodules.readers.values import SourceTable, convert_cells
from arborec.errors import ArborecError

_TO_SPACES = bytes.maketrans(b",;|\t", b"    ")
_SAMPLE_BYTES = 1 << 16
_USER_AND_COLON = r"^([^\s:]*\d):"
# Ids that each contain a digit, such as `103 108` or `i1|i2`.
ID_SEQUENCE = r"(?=\w*\d)\w++([ ,;|]+(?=\w*\d)\w++)+"
# The text of a list, set or tuple, as Python, NumPy, JSON or PostgreSQL writes it.
_BRACKETED_LIST = r"(?s)\[.*\]|\{[^-]*\}|[{(].*,.*[})]"


def parse_adjacency_lists(source: str, text: bytes, settings: DataSettings) -> SourceTable:
    """Parse `user item ...` or `user:item ...` lines; in layout `counted`, `count item ...`."""
    if settings.min_rating is not None or settings.is_split_by_time or settings.where:
        raise ArborecError(
            f"{source} is an adjacency list, with no ratings for --data.min_rating, "
            "no times for --data.split and no columns for --data.where; omit those options"
        )
    text = text.translate(_TO_SPACES)
    if re.search(rb'(?m)^\S+ +"?\[.*\]"? *$|^\S+ +".*" *$', text[:_SAMPLE_BYTES]):
        # Brackets and quotes enclose a list or its ids, and are not part of an id.
        text = text.translate(None, b"[]\"'")
    check_load_memory(source, text.count(b" "), len(text))
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    lines = lines.filter(pc.invert(pc.starts_with(lines, "# ")))
    lines = pc.utf8_trim_whitespace(lines)
    lines = lines.filter(pc.not_equal(lines, ""))
    if settings.header or (settings.header is None and _starts_with_header(lines)):
        lines = lines[1:]
    # A colon on some lines only, or among the items too, is part of the ids.
    if text.count(b":") and _has_colon_after_each_user(lines):
        lines = pc.utf8_trim_whitespace(pc.replace_substring(lines, ":", " "))
    tokens = pc.utf8_split_whitespace(lines)
    items, first_tokens = pc.list_slice(tokens, 1), pc.list_element(tokens, 0)
    line_indices = pc.list_parent_indices(items)
    if settings.layout == "counted":
        _check_item_counts(source, first_tokens, pc.list_value_length(items))
        users, user_label = line_indices, "the line's number from 0"
    else:
        users, user_label = first_tokens.take(line_indices), "first on a line"
    cells = pa.table({"user": users, "item": items.flatten()})
    reading = convert_cells(source, cells, {"user": user_label, "item": "the rest"}, settings)
    return reading._replace(is_adjacency=True)


def reject_list_cells(reading: SourceTable) -> SourceTable:
    """Return `reading`, unless its item cells are the text of lists, such as `[103, 108]`."""
    items = reading.table["item"][:SAMPLE_ROWS].to_pylist()
    bracketed = [item for item in items if re.fullmatch(_BRACKETED_LIST, item)]
    sequences = [item for item in items if re.fullmatch(ID_SEQUENCE, item)]
    # Composite ids such as `12|3` all have the same number of fields.
    lengths_vary = len({len(re.split("[ ,;|]+", item)) for item in sequences}) > 1
    list_cells = bracketed + (sequences if lengths_vary else [])
    if len(list_cells) > len(items) / 2:
        raise ArborecError(
            f"{reading.source}: column {reading.labels['item']!r} holds lists, such as "
            f"'{format_printable(list_cells[0], 40)}'; write one row per item "
            "(DataFrame.explode), or for text with only a user and a list per line, pass "
            "--data.layout adjacency"
        )
    return reading


def _has_colon_after_each_user(lines: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(lines, _USER_AND_COLON + "[^:]*$")).as_py())


def _starts_with_header(lines: pa.Array) -> bool:
    """Whether the first token is a recognized name for a user column."""
    return len(lines) > 0 and bool(
        find_candidate_columns("user", lines[0].as_py().split()[:1], DataSettings())
    )


def _check_item_counts(source: str, expected: pa.Array, actual: pa.Array) -> None:
    mismatches = np.flatnonzero(pc.not_equal(expected, actual.cast(expected.type)))
    if len(mismatches):
        index = mismatches[0]
        raise ArborecError(
            f"{source}: list {index + 1} does not start with its item count ({actual[index]}) but "
            f"with '{format_printable(str(expected[index]), 30)}'; "
            "correct it, or omit --data.layout counted"
        )
