"""Parse and format single times. Internally, a date is Unix seconds."""

from datetime import UTC, datetime
from typing import Any

from arborec.errors import ArborecError

# The Unix seconds of 1973 and of 2100. Numbers outside this range only order rows.
EARLIEST_DATE, LATEST_DATE = 1e8, 4.1e9


def parse_time(text: str) -> float:
    """Parse an ISO date, with or without a time of day, or a number."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return float(text)
    return to_timestamp(moment)


def to_timestamp(moment: datetime) -> float:
    """Return Unix seconds. A datetime without a time zone is taken as UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_date(time: Any) -> Any:
    """Whether a number, or each element of an array, is in the range of Unix times."""
    return (time >= EARLIEST_DATE) & (time <= LATEST_DATE)


def require_comparable(first: float, second: float) -> None:
    """Raise if only one time is a date, as when a spreadsheet saved the other as a day count."""
    if is_date(first) != is_date(second):
        raise ArborecError(
            f"the times {format_time(first)} and {format_time(second)} cannot be compared, as "
            "only one is a date; write dates in every file, or pass --data.time ignore"
        )


def format_time(time: float) -> str:
    if not is_date(time):
        return f"{time:.15g}"
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
