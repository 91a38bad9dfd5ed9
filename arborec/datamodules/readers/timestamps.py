"""Convert the time column to numbers, and find the rows whose value is unusable."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers import dates
from arborec.datamodules.readers.cells import (
    NUMBER,
    InvalidCellError,
    normalize_text,
    parse_numbers,
)
from arborec.datamodules.times import EARLIEST_DATE, LATEST_DATE, format_time, is_date

_TICKS_PER_SECOND = frozendict({"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9})
# Below the Unix time of 1980, sub-second units would overlap numbers such as 202403011200.
_MIN_SUBSECOND_DATE = 3.15e8
_SECONDS_PER_YEAR = 365.25 * 86_400
_MAX_GAP_YEARS = 5
_MAX_OUTLIER_FRACTION = 0.1


class ParsedTimes(NamedTuple):
    values: np.ndarray
    """Shape (rows,), float64: Unix seconds for dates, other numbers unchanged, NaN if unusable."""
    resolved_options: dict[str, Any]
    """The `date_order` and `time_unit` that applied."""
    error: InvalidCellError | None
    """The error of the first row that is NaN."""


def parse_times(column: pa.ChunkedArray, settings: DataSettings) -> ParsedTimes:
    """Parse every row. Raise `InvalidCellError` if the column is unreadable or ambiguous."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    elif not (pa.types.is_timestamp(column.type) or pa.types.is_integer(column.type)):
        column = normalize_text(column)
    column = column.combine_chunks()
    is_present = np.asarray(column.is_valid())
    if not is_present.any():
        raise InvalidCellError(0, "is empty, as in every row; name another column with --data.time")
    values = np.full(len(column), np.nan)
    values[is_present], options = _parse_values(column, is_present, settings)
    is_unreadable = is_present & ~np.isfinite(values)
    unreadable_problem = (
        f"does not match --data.time_format {settings.time_format}; correct one of them"
        if settings.time_format
        else "is not a valid date or number; correct it, or pass --data.time_format"
    )
    if is_unreadable.sum() > is_present.sum() / 2:
        raise InvalidCellError(int(is_unreadable.argmax()), unreadable_problem)
    values[is_unreadable] = np.nan

    is_outlier = np.zeros(len(values), bool)
    if options.get("time_unit") != "none" and "outlier_times" not in settings.allow:
        is_outlier = _find_outliers(values)
        values[is_outlier] = np.nan
    if not np.isnan(values).any():
        return ParsedTimes(values, options, None)
    row = int(np.isnan(values).argmax())
    if is_outlier[row]:
        problem = (
            f"is far from the other times, {format_time(np.nanmin(values))} to "
            f"{format_time(np.nanmax(values))}; correct it, or pass --data.allow outlier_times"
        )
    else:
        problem = unreadable_problem if is_present[row] else "is empty; fill it in or drop the row"
    return ParsedTimes(values, options, InvalidCellError(row, problem))


def _parse_values(
    column: pa.Array, is_present: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the values of the non-null rows, and the options that were resolved."""
    column = column.drop_null()
    if pa.types.is_timestamp(column.type):
        return dates.to_unix_seconds(column), {}
    if settings.time_format:
        return dates.parse_with_format(normalize_text(column), settings.time_format), {}
    if pa.types.is_integer(column.type) or pc.all(pc.ascii_is_decimal(column)).as_py():
        return _convert_numbers(np.asarray(column.cast(pa.float64(), safe=False)), settings)
    if (seconds := dates.parse_iso_dates(column)) is not None:
        return seconds, {}

    is_number = np.asarray(pc.match_substring_regex(column, NUMBER))
    values = np.empty(len(column))
    options: dict[str, Any] = {}
    if is_number.any():
        numbers = np.asarray(parse_numbers(column.filter(is_number)))
        values[is_number], options = _convert_numbers(numbers, settings)
    if not is_number.all():
        default_order = settings.resolved_options.get("date_order")
        try:
            seconds, order = dates.parse_dates(
                column.filter(~is_number), settings.date_order, default_order
            )
        except InvalidCellError as error:
            error.row = int(np.flatnonzero(is_present)[~is_number][error.row])
            raise
        values[~is_number] = seconds
        if np.isfinite(seconds).any():
            options = {"date_order": order} if order else {}
    return values, options


def _convert_numbers(
    numbers: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, dict[str, Any]]:
    """Convert Unix times and dates such as 20240301 to seconds. Other numbers only order rows."""
    unit = settings.time_unit
    if unit or settings.resolved_options.get("time_unit") == "none":
        return numbers / _TICKS_PER_SECOND.get(unit or "none", 1), {"time_unit": unit or "none"}
    # 0 and -1 are common placeholders, so they are no evidence of the unit.
    is_positive = numbers > 0
    majority_count = is_positive.sum() // 2 + 1

    is_compact_date = (numbers >= 1900_01_01) & (numbers <= 2100_01_01)
    if is_compact_date.sum() >= majority_count:
        encoded = pa.array(numbers).dictionary_encode()
        seconds = dates.parse_with_format(normalize_text(encoded.dictionary), "%Y%m%d")[
            encoded.indices
        ]
        seconds[~is_compact_date] = np.nan
        if np.isfinite(seconds).sum() >= majority_count:
            return seconds, {}

    # The units' ranges are disjoint, so each row has its own unit, and a column may mix them.
    seconds, is_unix_time, row_counts = numbers.copy(), np.zeros(len(numbers), bool), {}
    for name, ticks in _TICKS_PER_SECOND.items():
        lower_bound = EARLIEST_DATE if name == "s" else _MIN_SUBSECOND_DATE * ticks
        in_range = (numbers >= lower_bound) & (numbers <= LATEST_DATE * ticks)
        np.divide(numbers, ticks, out=seconds, where=in_range)
        is_unix_time |= in_range
        row_counts[name] = np.count_nonzero(in_range)
    # A minority of Unix times far above all other numbers is a mixed column, not a counter.
    if is_unix_time.any() and (
        is_unix_time.sum() >= majority_count
        or numbers[is_unix_time].min() > 100 * numbers[~is_unix_time].max()
    ):
        return seconds, {"time_unit": max(row_counts, key=row_counts.__getitem__)}
    return numbers, {"time_unit": "none"}


def _find_outliers(seconds: np.ndarray) -> np.ndarray:
    """Return a mask of the placeholders and mistyped years, such as 1970 or 2204 among 2024.

    Times form clusters, separated by gaps of over `_MAX_GAP_YEARS`. Outside the largest cluster,
    only dates are kept: earlier ones, which old records explain, and large clusters of later ones.
    """
    is_outlier, is_present = np.zeros(len(seconds), bool), ~np.isnan(seconds)
    if np.nanmax(seconds) - np.nanmin(seconds) <= _MAX_GAP_YEARS * _SECONDS_PER_YEAR:
        return is_outlier
    seconds = seconds[is_present]
    years = ((seconds / _SECONDS_PER_YEAR).clip(-2000, 8000) + 2000).astype(np.int16)
    occupied_years = np.flatnonzero(np.bincount(years))
    starts_cluster = np.zeros(occupied_years[-1] + 1, np.int16)
    starts_cluster[occupied_years[1:]] = np.diff(occupied_years) > _MAX_GAP_YEARS
    clusters = np.cumsum(starts_cluster)[years]
    # Placeholders at or before the epoch may outnumber the real times.
    largest = np.bincount(clusters, np.where(seconds > 86_400, 1, 1e-9)).argmax()
    is_small = (np.bincount(clusters) <= _MAX_OUTLIER_FRACTION * len(clusters))[clusters]
    has_date = is_date(seconds)
    is_plausible = has_date & has_date[clusters == largest].any()
    is_plausible &= ~(is_small & (clusters > largest))
    is_outlier[is_present] = (clusters != largest) & ~is_plausible
    return is_outlier
