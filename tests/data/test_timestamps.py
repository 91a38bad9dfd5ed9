"""Parsing of the time column, in every row."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers import read_source_tables
from arborec.errors import ArborecError

# 300 times at every hour of the day, so that the last rows are beyond any sample.
MOMENTS = [datetime(2024, 2, 13, 9, 30, 5, tzinfo=UTC) + timedelta(hours=7 * n) for n in range(300)]
SECONDS = [int(moment.timestamp()) for moment in MOMENTS]
NEW_YORK = timezone(timedelta(hours=-5))
BY_TIME = {"split": "global_time"}


def format_moments(time_format, zone=UTC):
    return [moment.astimezone(zone).strftime(time_format) for moment in MOMENTS]


def read_times(values, resolved_options=(), **options):
    """Return the parsed times (None without a time column) and the resolved options."""
    table = pa.table({"user": range(len(values)), "item": range(len(values)), "time": values})
    settings = DataSettings.parse(options).with_resolved_options(dict(resolved_options))
    (reading,) = read_source_tables(table, settings)
    return reading.table.to_pydict().get("time"), reading.resolved_options


@pytest.mark.parametrize(
    ("time_format", "zone"),
    [
        ("%Y-%m-%d %H:%M:%S %z", NEW_YORK),
        ("%Y-%m-%d %H:%M:%S EST", NEW_YORK),
        ("%Y-%m-%d %H:%M:%S.%f UTC", UTC),
        ("%Y-%m-%dT%H:%M:%SZ", UTC),
        ("%Y%m%dT%H%M%S", UTC),
        ("%-m/%-d/%y %-I:%M:%S %p", UTC),
        ("%d/%m/%y %H:%M:%S", UTC),
        ("%d.%m.%Y, %H:%M:%S", UTC),
        ("%d-%b-%y %H:%M:%S", UTC),
        ("%H:%M:%S %d/%m/%Y", UTC),
        ("%B %d, %Y at %I:%M:%S%p", UTC),
        ("%a, %d %b %Y %H:%M:%S GMT", UTC),
        ("%a %b %d %H:%M:%S %z %Y", NEW_YORK),
        ("%a %b %d %Y %H:%M:%S GMT%z (Eastern Standard Time)", NEW_YORK),
    ],
)
def test_date_notation_gives_unix_seconds(time_format, zone):
    assert read_times(format_moments(time_format, zone), **BY_TIME)[0] == SECONDS


def test_fractional_seconds_are_kept():
    for options in ({}, {"time_format": "%Y-%m-%d %H:%M:%S.%f UTC"}):
        times, _ = read_times(["2024-02-13 09:30:05.250000 UTC"], **options)
        assert times == [SECONDS[0] + 0.25]


def test_rows_may_differ_in_unit_and_notation():
    ticks = [seconds * 1000 ** (row % 4) for row, seconds in enumerate(SECONDS)]
    assert read_times(ticks, **BY_TIME)[0] == SECONDS
    mixed = [*map(str, ticks[:250]), *format_moments("%Y-%m-%d %H:%M:%S")[250:]]
    assert read_times(mixed, **BY_TIME)[0] == SECONDS


@pytest.mark.parametrize(
    ("values", "invalid_value"),
    [
        *((format_moments("%Y-%m-%d %H:%M:%S"), value) for value in ("", "soon", "45336", "09:30")),
        *(
            (format_moments("%Y-%m-%d"), value)
            for value in ("2204-01-01", "2042-01-01", "1970-01-01", "9999-12-31", "0000-00-00")
        ),
        (format_moments("%d/%m/%Y"), "30/02/2024"),
        (format_moments("%d/%m/%y"), "30/02/24"),
        (format_moments("%d/%m/%Y"), "02/13/2024"),
        (format_moments("%Y%m%d"), "20240230"),
        (format_moments("%Y%m%d"), "0"),
        ([1000 * seconds for seconds in SECONDS], 0),
        (SECONDS, -1),
        (MOMENTS, None),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_invalid_time_is_reported_by_row_and_other_times_are_kept(values, invalid_value, caplog):
    expected, _ = read_times(values)
    values = [*values[:-1], invalid_value]
    assert read_times(values)[0] == [*expected[:-1], None]
    assert "row 300: the time" in caplog.text
    with pytest.raises(ArborecError, match="row 300: the time"):
        read_times(values, **BY_TIME)


def test_plausible_distant_times_are_not_outliers():
    for values in (
        ["2009-05-01", *format_moments("%Y-%m-%d")],
        [f"{year}-01-01" for year in range(1950, 2025)],
        [0, 5, 17, 10**6],
    ):
        assert None not in read_times(values, **BY_TIME)[0]
    assert read_times([0, *SECONDS], allow="outlier_times", **BY_TIME)[0] == [0, *SECONDS]


def test_time_format_is_strict():
    for value in ("30/02/2024", "13/02/24"):
        with pytest.raises(ArborecError, match=r"row 1: .* does not match --data.time_format"):
            read_times([value], time_format="%d/%m/%Y")


def test_ambiguous_dates_need_an_order_from_a_flag_or_from_earlier_data(caplog):
    dates, expected = ["01/07/2024", "02/07/2024"], read_times(["2024-07-01", "2024-07-02"])[0]
    for options in (BY_TIME, {"time": "time"}, {"resolved_options": {"time": "time"}}):
        with pytest.raises(ArborecError, match=r"--data.date_order dmy or mdy"):
            read_times(dates, **options)
    times, resolved_options = read_times(dates)
    assert (times, resolved_options["time"]) == (None, "ignore")
    assert "--data.date_order" in caplog.text

    _, resolved_options = read_times(format_moments("%d/%m/%Y"))
    assert read_times(dates, resolved_options)[0] == expected
    assert read_times(["2024-07-01", "2024-07-02"], resolved_options)[0] == expected
    assert read_times(dates, date_order="dmy")[0] == expected


def test_leading_two_digit_year_is_not_taken_for_a_day():
    dates = format_moments("%y/%m/%d %H:%M:%S")
    with pytest.raises(ArborecError, match="ymd"):
        read_times(dates, **BY_TIME)
    assert read_times(dates, date_order="ymd")[0] == SECONDS


def test_time_unit_overrides_the_magnitude():
    assert read_times([1000, 2000], time_unit="ms")[0] == [1, 2]
    counter = np.array([4, 5]) * 10**11
    _, resolved_options = read_times([1, 2])
    assert read_times(counter, resolved_options)[0] == counter.tolist()


def test_time_column_is_never_skipped_silently(caplog):
    table = pa.table({"user": [1], "item": [2], "date": [3], "created_at": [4]})
    read_source_tables(table, DataSettings())
    assert "--data.time with 'date' or 'created_at'" in caplog.text
    with pytest.raises(ArborecError, match="'day' does not exist"):
        read_source_tables(table, DataSettings(time="day"))
