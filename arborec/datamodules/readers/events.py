"""Evaluate `--data.where`, and detect event or label columns that require a filter."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.datamodules.options import ANY_VALUE, IGNORE, DataSettings
from arborec.datamodules.readers.cells import NUMBER, format_printable, simplify_name
from arborec.errors import ArborecError
from arborec.ids import convert_to_ids

# A column that is read only to be checked has one of these roles, followed by the column's name.
WHERE, EVENT, INTEGER = "where ", "event ", "integer "
UNUSED_ROLES = (EVENT, INTEGER)
_EVENT_NAME = r"(event|action|behaviou?r|activity|interaction|feedback)(type|name)?"
_EVENT_VALUE = (
    r"([a-z]+[ _-]){0,2}(add ?to[ _-]?)?"
    r"(view|click|cart|buy|purchas|remov|return|refund|cancel|dislik|lik|skip|impression)"
    r"(e|s|al|p?ed|led)?(_[a-z_]+)?"
)
# These columns can hold values such as `Mountain View` or `golf cart`, which are not events.
_DESCRIPTIVE_NAME = (
    r"(customer|user|product|item|store|shipping|billing)?"
    r"(city|town|location|address|category|genre|brand|department|store)(name)?"
)
_STATUS_NAME = re.compile("status|state|type", re.IGNORECASE)
_MISSING_VALUES = ("none", "nan", "<na>", "null", r"\n", "#n/a")
_LABEL_VALUE = r"-?1|0|true|false|yes|no|[yn]"
_INTEGER_VALUE = r"-?\d+"
_MAX_EVENT_TYPES = 20
_MAX_EVENT_LENGTH = 64
# A column with another name holds events if this many rows, or this fraction, have an event value.
_MIN_EVENT_ROWS, _MIN_EVENT_FRACTION = 20, 0.1


def infer_unused_role(name: str, sample: Sequence[Any], has_rating: bool) -> str | None:
    """Return the role under which to check an otherwise unused column, or None to skip it.

    The sample can only rule a column out, so that free text is not loaded. A column that is
    constant or empty in the sample is read in full, and `require_positives` decides.
    """
    if any(isinstance(cell, list | dict | np.ndarray | bytes) for cell in sample):
        return None
    cells = [str(cell).encode(errors="replace") for cell in sample]
    counts = _count_values(pa.array(cells, pa.large_string()))
    if _is_event_column(name, counts):
        return EVENT
    is_numeric = bool(counts) and all(re.fullmatch(NUMBER, value) for value in counts)
    if is_numeric and not _has_event_name(name):
        if has_rating or not all(re.fullmatch(_INTEGER_VALUE, value) for value in counts):
            return None
        return INTEGER if len(counts) > 2 else EVENT
    is_short = all(len(value) <= _MAX_EVENT_LENGTH for value in counts)
    is_categorical = is_short and len(counts) <= _MAX_EVENT_TYPES
    return EVENT if is_categorical or _has_event_name(name) else None


def normalize_values(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Normalize values for comparison: `Buy.` gives `buy`, and `1.0` gives `1`."""
    column = column.cast(pa.large_string())
    distinct = pc.unique(column)
    text = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(distinct, "NFKC")), ". ")
    return convert_to_ids(text).take(pc.index_in(column, distinct))


def evaluate_conditions(table: pa.Table, settings: DataSettings) -> np.ndarray:
    """Return a mask of the rows that meet every condition of `--data.where`."""
    is_selected = np.ones(len(table), bool)
    for column, negated, values in settings.conditions:
        if ANY_VALUE not in values:
            is_match = pc.is_in(table[WHERE + column], normalize_values(pa.array(values)))
            is_selected &= np.asarray(is_match) != negated
    return is_selected


def require_positives(table: pa.Table, settings: DataSettings) -> None:
    """Raise if `--data.where` has a typo, or if an unused column marks rows as non-positive."""
    # The values of a run's own condition need not all occur in the rows of an update.
    is_new_condition = settings.where != settings.resolved_options.get("where")
    if is_new_condition and "unmatched_where" not in settings.allow:
        _check_condition_values(table, settings)
    has_rating = "rating" in table.column_names or settings.rating == IGNORE
    for role in table.column_names:
        if not role.startswith(UNUSED_ROLES):
            continue
        # Only a sign matters here, and counting distinct order numbers would be slow.
        if role.startswith(INTEGER) and not pc.any(pc.starts_with(table[role], "-")).as_py():
            continue
        counts = _count_values(table[role].filter(table["selected"]))
        name = format_printable(role.partition(" ")[2])
        if len(counts) > 1 and _is_event_column(name, counts):
            raise ArborecError(
                f"column {name!r} has several event types: {_format_counts(counts)}. Select the "
                f"positive ones with --data.where '{name}=A,B', or '{name}={ANY_VALUE}' for all"
            )
        if len(counts) > 1 and not has_rating and _is_label_column(counts):
            raise ArborecError(
                f"column {name!r} may be a label: it has the values {_format_counts(counts)}. "
                f"Pass --data.rating '{name}' to keep the rows above 0, "
                f"--data.where '{name}=VALUE' to select rows, or --data.rating ignore to keep all"
            )


def _check_condition_values(table: pa.Table, settings: DataSettings) -> None:
    for name, _, values in settings.conditions:
        column = table[WHERE + name]
        for value, text in zip(values, normalize_values(pa.array(values)).to_pylist(), strict=True):
            if text and value != ANY_VALUE and pc.index(column, text).as_py() < 0:
                raise ArborecError(
                    f"--data.where {settings.where}: no row has {name}={value}; the column holds "
                    f"{_format_counts(_count_values(column))}. Correct the value, "
                    "or pass --data.allow unmatched_where"
                )


def _has_event_name(name: str) -> bool:
    return bool(re.fullmatch(_EVENT_NAME, simplify_name(name)))


def _is_event_column(name: str, counts: dict[str, int]) -> bool:
    if re.fullmatch(_DESCRIPTIVE_NAME, simplify_name(name)):
        return False
    most_frequent = dict(islice(counts.items(), _MAX_EVENT_TYPES))
    event_rows = _count_matches(most_frequent, _EVENT_VALUE)
    has_few_values = len(counts) <= _MAX_EVENT_TYPES
    if _has_event_name(name):
        # An `event` column with many values may hold event names, not event types.
        return has_few_values or event_rows > 0
    if has_few_values and (event_rows >= _MIN_EVENT_ROWS or _STATUS_NAME.search(name)):
        return event_rows > 0
    return event_rows >= max(_MIN_EVENT_FRACTION * sum(counts.values()), 1)


def _is_label_column(counts: dict[str, int]) -> bool:
    """Whether the values are boolean, or integers of which some are negative."""
    is_signed = any(value.startswith("-") for value in counts)
    return all(re.fullmatch(_LABEL_VALUE, value) for value in counts) or (
        is_signed and all(re.fullmatch(_INTEGER_VALUE, value) for value in counts)
    )


def _count_matches(counts: dict[str, int], pattern: str) -> int:
    return sum(count for value, count in counts.items() if re.fullmatch(pattern, value))


def _count_values(column: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    """Return the row count of each normalized value that is not missing, most frequent first."""
    values, counts = pc.value_counts(column).flatten()
    table = pa.table({"value": normalize_values(values), "count": counts}).drop_null()
    table = table.filter(pc.invert(pc.is_in(table["value"], pa.array(_MISSING_VALUES))))
    table = table.group_by("value", use_threads=False).aggregate([("count", "sum")])
    table = table.sort_by([("count_sum", "descending")])
    return dict(zip(table["value"].to_pylist(), table["count_sum"].to_pylist(), strict=True))


def _format_counts(counts: dict[str, int]) -> str:
    most_frequent = islice(counts.items(), _MAX_EVENT_TYPES)
    entries = [f"{format_printable(value, 30)} ({count:,})" for value, count in most_frequent]
    return ", ".join(entries) + (", ..." if len(counts) > len(entries) else "")
