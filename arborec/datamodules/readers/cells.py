"""Convert columns of raw cells to normalized text and numbers."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"


@dataclass
class InvalidCellError(Exception):
    """An invalid cell at index `row`. `problem` completes "the rating 'x' ..."."""

    row: int
    problem: str


class AmbiguousDateError(InvalidCellError):
    """Several orders of day, month and year fit every date of a column."""


def normalize_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to text and strip whitespace. Empty strings become null."""
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    is_empty = pc.equal(text, "")
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text


def parse_ratings(column: pa.ChunkedArray, min_rating: float | None) -> pa.ChunkedArray:
    """Parse numbers with a decimal point or comma. True and yes give 1; false and no give 0."""
    column = column.cast(pa.large_string())
    distinct = pc.unique(column)
    text = pc.utf8_lower(normalize_text(distinct))
    for pattern, number in (("^(true|yes|y)$", "1"), ("^(false|no|n)$", "0")):
        text = pc.replace_substring_regex(text, pattern, number)
    indices = pc.index_in(column, distinct)
    ratings = parse_numbers(text).take(indices)
    _raise_at_first(
        ratings.is_null(),
        "is not a number; correct it, or pass --data.rating ignore to leave this column unread",
    )
    if min_rating is not None:
        is_ambiguous = pc.match_substring_regex(text, r"^[1-9]\d{0,2},\d{3}$").take(indices)
        _raise_at_first(
            is_ambiguous,
            "may have a decimal or a thousands comma; use a decimal point and no digit grouping",
        )
    return ratings


def simplify_name(name: str) -> str:
    """Normalize a column name: `user_id:token`, `userId` and `User ID` all give `userid`."""
    return re.sub(r":(token|float)\w*\s*$|\(.*\)|[\W_]", "", name.casefold())


def format_printable(text: str, width: int = 80) -> str:
    """Truncate `text` to `width` characters, and escape terminal control characters."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:width])
    return escaped + ("..." if text[width:] else "")


def parse_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return float64 values, with null for text that is not a number."""
    if pc.all(pc.ascii_is_decimal(text)).as_py():
        return text.cast(pa.float64())
    numbers = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None)
    return pc.replace_substring(numbers, ",", ".").cast(pa.float64())


def _raise_at_first(is_invalid: pa.ChunkedArray, problem: str) -> None:
    if (row := pc.index(is_invalid, True).as_py()) >= 0:
        raise InvalidCellError(row, problem)
