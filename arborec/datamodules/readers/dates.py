"""Parse a column of date strings to Unix seconds. A string that does not parse gives NaN."""

import re
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from dateutil import parser as date_parser

from arborec.datamodules.options import DateOrder
from arborec.datamodules.readers.cells import AmbiguousDateError
from arborec.datamodules.times import to_timestamp

# dateutil takes 30 µs per string. 100,000 distinct days are 270 years, so more are not dates.
_MAX_DISTINCT_DATES = 100_000
# Fraction of rows that may contradict the date order of earlier data, as typos would.
_MAX_TYPO_FRACTION = 0.01
_MIN_YEAR = 1000
_DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
# A date such as 01/02/24 or 01-Feb-24, whose fields can be in several orders.
_ORDER_DEPENDENT_DATE = re.compile(r"(?<![\w:/.-])(\d\d?)[-/. ]+(\d\d?|[A-Za-z]+)[-/., ]+\d\d")
_BEFORE_COLON = r"^(?P<prefix>.*[\sT])(?P<hour>[01]?\d|2[0-3])$"
_AFTER_COLON = r"^(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?(?P<suffix>[^\d:.,].*|)$"
# dateutil resolves abbreviations only for the machine's own time zone.
_UTC_OFFSET_HOURS = frozendict(
    {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
    | {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
)


def to_unix_seconds(timestamps: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert Arrow timestamps. Those without a time zone are taken as UTC."""
    ticks_per_second = np.timedelta64(1, "s") / np.timedelta64(1, timestamps.type.unit)
    ticks = timestamps.cast(pa.int64()).cast(pa.float64(), safe=False)
    return np.asarray(ticks) / ticks_per_second


def parse_iso_dates(text: pa.Array) -> np.ndarray | None:
    """Return the seconds if every string is in ISO 8601, which Arrow parses fastest."""
    for timestamp_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            text[:1].cast(timestamp_type)  # A failing cast is slow, so one value is tried first.
            return to_unix_seconds(text.cast(timestamp_type))
        except pa.ArrowInvalid:
            continue
    return None


def parse_with_format(text: pa.Array, time_format: str) -> np.ndarray:
    """Parse with a `strptime` format: Arrow's for speed, and Python's where Arrow's is wrong."""
    parsed = pc.strptime(text, time_format, "s", error_is_null=True)
    seconds = to_unix_seconds(parsed)
    # Arrow lacks %f, reads 24 as a four-digit year, and rolls 30 February over into March.
    year, month, day = (np.asarray(field(parsed)) for field in (pc.year, pc.month, pc.day))
    needs_check = ~(year >= _MIN_YEAR) | (day <= np.where(month == 3, 3, 1))
    encoded = text.filter(needs_check).dictionary_encode()
    checked = np.full(len(encoded.dictionary), np.nan)
    error_count = 0
    for index, value in enumerate(encoded.dictionary.to_pylist()):
        try:
            checked[index] = to_timestamp(datetime.strptime(value, time_format))
        except ValueError, re.PatternError:
            if (error_count := error_count + 1) > _MAX_DISTINCT_DATES:
                break
    seconds[needs_check] = checked[encoded.indices]
    return seconds


def parse_dates(
    text: pa.Array, date_order: DateOrder | None, default_order: DateOrder | None
) -> tuple[np.ndarray, DateOrder | None]:
    """Parse dates in any notation with dateutil, and return the field order if one was needed.

    Without `date_order`, the order that fits the most rows applies to all of them.
    `default_order` breaks a tie; otherwise a tie raises `AmbiguousDateError`.
    """
    dates, seconds_of_day = _split_time_of_day(text)
    encoded = dates.dictionary_encode()
    if len(encoded.dictionary) > _MAX_DISTINCT_DATES:
        return np.full(len(text), np.nan), None
    distinct, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    orders = (date_order,) if date_order else _DATE_ORDERS
    if not any(map(_ORDER_DEPENDENT_DATE.search, distinct)):
        orders = orders[:1]
    candidates = {order: np.array([_parse_date(d, order) for d in distinct]) for order in orders}
    if len(orders) > 1:
        orders = _select_date_orders(candidates, indices, default_order)
        date_order = orders[0] if len(orders) == 1 else None
    return candidates[orders[0]][indices] + seconds_of_day, date_order


def _select_date_orders(
    candidates: dict[DateOrder, np.ndarray], indices: np.ndarray, default_order: DateOrder | None
) -> tuple[DateOrder, ...]:
    """Return the best order, or several if they give the same dates, as for 01/01/2024.

    `candidates` has the seconds of each distinct date, and `indices` each row's date.
    """
    row_counts = np.bincount(indices)
    error_counts = {order: row_counts[np.isnan(s)].sum() for order, s in candidates.items()}
    tolerance = _MAX_TYPO_FRACTION * len(indices)
    if default_order and error_counts[default_order] <= min(error_counts.values()) + tolerance:
        return (default_order,)
    # Every dd/mm/yy date is also a valid yy/mm/dd date, but its days then spread over 30 years.
    spans = {order: np.fmax.reduce(s) - np.fmin.reduce(s) for order, s in candidates.items()}
    if error_counts["dmy"] < len(indices) / 2 and spans["ymd"] >= spans["dmy"]:
        del error_counts["ymd"]
    min_errors = min(error_counts.values())
    best, *others = (order for order, count in error_counts.items() if count == min_errors)
    for other in others:
        differs = np.abs(candidates[best] - candidates[other]) > 0
        if differs.any():
            leading_fields = "day or the month" if other == "mdy" else "year last or the year"
            raise AmbiguousDateError(
                int(differs[indices].argmax()),
                f"may have the {leading_fields} first; pass --data.date_order {best} or {other}, "
                "or a --data.time_format such as %d/%m/%y or %m/%d/%Y",
            )
    return best, *others


def _split_time_of_day(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return each string with its time of day set to 00:00, and the seconds that were removed.

    This leaves one distinct string per day, so dateutil is fast enough for any row count.
    A string without a recognized time of day is returned unchanged.
    """
    halves = pc.split_pattern(text, ":", max_splits=1)
    halves = pc.list_slice(halves, 0, 2, return_fixed_size_list=True)
    # Each half has few distinct values, and a regular expression on every row is ten times slower.
    heads, tails = (pc.list_element(halves, index).dictionary_encode() for index in (0, 1))
    prefix, hour = pc.extract_regex(heads.dictionary, _BEFORE_COLON).flatten()
    minute, second, suffix = pc.extract_regex(tails.dictionary, _AFTER_COLON).flatten()
    midnight = pa.scalar("00:00", text.type)
    dates = pc.binary_join_element_wise(
        prefix.take(heads.indices), suffix.take(tails.indices), midnight
    )

    def to_row_values(field: pa.Array, encoded: pa.DictionaryArray) -> np.ndarray:
        return np.asarray(pc.utf8_lpad(field, 1, "0").cast(pa.float64()).take(encoded.indices))

    has_meridiem = pc.match_substring_regex(suffix, r"(?i)^[\s\pZ]*[ap]\.?m").take(tails.indices)
    # dateutil adds the 12 hours of `00:00 PM`.
    hours = to_row_values(hour, heads) % np.where(has_meridiem.fill_null(False), 12, 24)
    seconds = 3600 * hours + 60 * to_row_values(minute, tails) + to_row_values(second, tails)
    return pc.coalesce(dates, text), np.nan_to_num(seconds)


def _parse_date(text: str, date_order: DateOrder) -> float:
    # In JavaScript's `GMT-0500 (Eastern Standard Time)`, dateutil would invert the sign.
    text = re.sub(r"(GMT|UTC)(?=[+-]\d)|\(.*\)$", "", text)
    fields = _ORDER_DEPENDENT_DATE.search(text)
    try:
        parsed = date_parser.parse(
            text,
            default=datetime.min,
            dayfirst=bool(fields) and date_order == "dmy",
            yearfirst=date_order == "ymd",
            tzinfos=_get_utc_offset,
        )
        seconds = to_timestamp(parsed)
    except ValueError, KeyError, ArithmeticError:
        return np.nan
    if fields:
        # dateutil treats the order as a hint, and tries another one if the date is invalid.
        values = {"d": parsed.day, "m": parsed.month, "y": parsed.year % 100}
        if int(fields[1]) != values[date_order[0]] or (
            int(fields[2]) != values[date_order[1]] if fields[2].isdigit() else date_order == "mdy"
        ):
            return np.nan
    return seconds if parsed.year >= _MIN_YEAR else np.nan


def _get_utc_offset(zone_name: str | None, offset_seconds: int | None) -> int | None:
    if zone_name and offset_seconds is None:
        return 3600 * _UTC_OFFSET_HOURS[zone_name]
    return offset_seconds
