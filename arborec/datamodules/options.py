"""The `--data.X` options."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator

from arborec.datamodules.times import parse_time
from arborec.errors import ArborecError
from arborec.settings import Settings

SplitProtocol = Literal["random", "random_80_20", "user_time", "leave_last", "global_time"]
DateOrder = Literal["dmy", "mdy", "ymd"]
# The checks that `--data.allow` can disable.
Anomaly = Literal[
    "rounded_ids", "placeholder_ids", "altered_ids", "outlier_times", "unmatched_where"
]
SPLIT_NAMES = ("train", "valid", "test")
IGNORE = "ignore"
ANY_VALUE = "*"


class Condition(NamedTuple):
    """Matches rows whose `column` is in `values`, or is not if `negated`."""

    column: str
    negated: bool
    values: list[str]


class DataSettings(Settings):
    """How to read, filter and split. `None` leaves the choice to the data set or the file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    where: str | None = None
    """keep the rows with these values, as in `event=purchase,cart` or `event!=view;shop=3`"""
    min_rating: float | None = None
    """keep ratings of at least this; ratings of 0 or less are always dropped"""
    core: int | None = Field(default=None, ge=1)
    """keep users and items with at least this many interactions, repeated until stable"""
    keep_repeats: bool = False
    """keep repeated pairs, as the NTCF paper does; a pair can then be in train and in test"""
    seen: Literal["hidden", "candidates"] = "hidden"
    """whether evaluation masks all of a user's earlier items, or ranks them all"""
    split: SplitProtocol | None = None
    """how to split [the data set's default; for a file, random: 8:1:1 per user]"""
    test_from: str | None = None
    """split by time, and test on the rows from this date on, as in 2024-03-01"""
    valid_from: str | None = None
    """with it, validate from this date on [the last ninth of the earlier rows]"""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """seed of the split, independent of the model's seed"""
    user: str | None = None
    """user column, by name or by number from 1"""
    item: str | None = None
    """item column"""
    rating: str | None = None
    """rating or label column, or `ignore`"""
    time: str | None = None
    """time column, or `ignore`"""
    name: str | None = None
    """column of item names, or `ignore`"""
    time_format: str | None = None
    """`strptime` format of the dates, such as %d/%m/%Y"""
    date_order: DateOrder | None = None
    """order of day, month and year in a date such as 01/02/24 [the only one that fits]"""
    time_unit: Literal["s", "ms", "us", "ns", "none"] | None = None
    """unit of numeric Unix times, or `none` for numbers that only order rows [by magnitude]"""
    allow: tuple[Anomaly, ...] = ()
    """accept data that one of these checks rejects; the error names the check"""
    header: bool | None = None
    """whether the table starts with column names"""
    layout: Literal["table", "adjacency", "counted"] | None = None
    """what a line of text holds: one interaction, a user and their items, or a count and items"""
    encoding: str | None = None
    """text encoding, if not UTF-8, UTF-16 or Windows-1252"""
    member: str | None = None
    """file to read in a zip archive or directory"""
    train: str | None = None
    """file of a fixed split's train rows, in the directory or archive that --data names"""
    valid: str | None = None
    """file of its validation rows"""
    test: str | None = None
    """file of its test rows"""
    sheet: str | None = None
    """sheet to read in a workbook"""

    _resolved_options: dict[str, Any] = PrivateAttr(default_factory=dict)

    def with_resolved_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy that reads files as those of `SourceTable.resolved_options` were read.

        Explicit options take precedence. They are not modified, so `to_flags()` is unchanged.
        """
        settings = self.model_copy()
        settings._resolved_options = dict(options)
        return settings

    @property
    def resolved_options(self) -> Mapping[str, Any]:
        return self._resolved_options

    @field_validator("where")
    @classmethod
    def _check_conditions(cls, text: str | None) -> str | None:
        _parse_conditions(text)
        return text

    @field_validator("test_from", "valid_from", mode="before")
    @classmethod
    def _check_split_date(cls, value: Any) -> Any:
        value = value.isoformat() if isinstance(value, date) else value  # YAML parses dates.
        try:
            parse_time("0" if value is None else str(value))
        except ValueError:
            raise ValueError("write a date such as 2024-03-01 or 2024-03-01T12:00") from None
        return value

    @model_validator(mode="after")
    def _check_split_options(self) -> Self:
        if self.test_from and self.split not in (None, "global_time"):
            raise ArborecError(
                f"--data.test_from {self.test_from} does not apply to --data.split {self.split}; "
                "remove one of them"
            )
        if self.valid_from and not (
            self.test_from and parse_time(self.valid_from) < parse_time(self.test_from)
        ):
            raise ArborecError(
                f"--data.valid_from {self.valid_from} needs a later --data.test_from, which is "
                f"{self.test_from or 'not set'}; change one of them"
            )
        return self

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(
                "not a known encoding; use a Python codec name such as cp1252"
            ) from None
        return name

    @property
    def conditions(self) -> list[Condition]:
        return _parse_conditions(self.where)

    @property
    def split_files(self) -> dict[str, str]:
        """The file names of `--data.train`, `--data.valid` and `--data.test`, by split name."""
        return {name: getattr(self, name) for name in SPLIT_NAMES if getattr(self, name)}

    @property
    def protocol(self) -> SplitProtocol:
        return "global_time" if self.test_from else self.split or "random"

    @property
    def is_split_by_time(self) -> bool:
        return self.protocol in ("user_time", "leave_last", "global_time")

    @property
    def requires_times(self) -> bool:
        """Whether the split, an explicit option or the earlier data calls for a time column."""
        if self.is_split_by_time or self.time == IGNORE:
            return self.is_split_by_time
        has_option = any((self.time, self.time_format, self.date_order, self.time_unit))
        return has_option or self.resolved_options.get("time", IGNORE) != IGNORE


def _parse_conditions(text: str | None) -> list[Condition]:
    conditions = []
    for condition in text.split(";") if text else []:
        if not (match := re.fullmatch(r"\s*([^=]*[^=!\s])\s*(!=|==?)([^=]*)", condition)):
            raise ValueError("write COLUMN=A,B or COLUMN!=A,B, with ; between conditions")
        values = [value.strip() for value in match[3].split(",")]
        conditions.append(Condition(match[1], match[2] == "!=", values))
    return conditions
