"""Convert the cells of the selected columns to ids, ratings, times and item names."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import IGNORE, DataSettings
from arborec.datamodules.readers import events
from arborec.datamodules.readers.cells import (
    AmbiguousDateError,
    InvalidCellError,
    format_printable,
    normalize_text,
    parse_ratings,
)
from arborec.datamodules.readers.columns import is_quantity_column, resolve_columns
from arborec.datamodules.readers.timestamps import ParsedTimes, parse_times
from arborec.errors import ArborecError
from arborec.ids import InvalidIdError, convert_to_ids

log = logging.getLogger("arborec")


class NoRowsError(ArborecError):
    """A file has no interactions. This is not an error in one shard of a table."""


class DateOrderError(ArborecError):
    """A file's dates fit several field orders. Another file of the data set may decide."""


class SourceTable(NamedTuple):
    """The rows of one source that have both ids. `labels` maps each role to its column name.

    The column `selected` marks the rows that meet `--data.where`. Only they have ratings and times.
    A time is null if it is unusable.
    """

    source: str
    table: pa.Table
    missing_ids: int
    labels: Mapping[str, str]
    resolved_options: dict[str, Any]
    """The `--data.X` options, as `X`, that reproduce how the columns and values were read."""
    is_adjacency: bool = False

    def format_summary(self) -> str:
        roles = (role for role in self.labels if " " not in role)
        columns = ", ".join(f"{role} = {format_printable(self.labels[role])}" for role in roles)
        return f"{self.source}: {len(self.table) + self.missing_ids:,} rows; {columns}"


def merge_resolved_options(
    readings: Sequence[SourceTable], interactions: Interactions
) -> dict[str, Any]:
    """Return the resolved options of a data set, for `DataSettings.with_resolved_options`.

    `interactions` holds the rows of `readings`, and may have rejected their names or times.
    """
    options: dict[str, Any] = {}
    for reading in readings:
        options |= {
            name: value
            for name, value in reading.resolved_options.items()
            if options.get(name, IGNORE) == IGNORE
        }
    optional_columns = {"name": interactions.item_names, "time": interactions.time}
    return options | {role: IGNORE for role, column in optional_columns.items() if column is None}


def convert_cells(
    source: str,
    cells: pa.Table,
    labels: Mapping[str, str],
    settings: DataSettings,
    locate: Callable[[int], str] = lambda row: f"row {row + 1}",
) -> SourceTable:
    """Convert `cells`, whose columns are named by role.

    `labels` has each role's column name, and `locate` formats a row index for error messages.
    """

    converter = _ColumnConverter(source, cells, labels, locate)
    table = pa.table(
        {role: converter.convert_column(role, convert_to_ids) for role in ("user", "item")}
    )
    for role in labels:
        if role.startswith(events.WHERE):
            table = table.append_column(
                role, converter.convert_column(role, events.normalize_values)
            )
        elif role.startswith(events.UNUSED_ROLES):
            # A column that does not convert to text holds neither events nor labels.
            with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
                table = table.append_column(role, cells[role].cast(pa.large_string()))
    has_ids = pc.and_(table["user"].is_valid(), table["item"].is_valid()).to_numpy()
    if not has_ids.any():
        raise NoRowsError(
            f"{source} has no rows with both a user (column {labels['user']!r}) and an item "
            f"(column {labels['item']!r}); check the file, or --data.user and --data.item"
        )
    is_selected = has_ids & events.evaluate_conditions(table, settings)
    table = table.append_column("selected", pa.array(is_selected))
    result = table if is_selected.all() else table.filter(is_selected)
    converter = replace(converter, row_mask=is_selected)
    convert_ratings = partial(parse_ratings, min_rating=settings.min_rating)
    for role, convert in (("rating", convert_ratings), ("name", normalize_text)):
        if role in labels and len(result):
            result = result.append_column(role, converter.convert_column(role, convert))
    resolved_options: dict[str, Any] = {"where": settings.where} if settings.where else {}
    if "time" in labels and len(result):
        if times := _read_times(converter, settings):
            result = result.append_column("time", pa.array(times.values, from_pandas=True))
            resolved_options |= times.resolved_options
        else:
            labels = {role: label for role, label in labels.items() if role != "time"}
    if (is_excluded := has_ids & ~is_selected).any():
        result = pa.concat_tables([result, table.filter(is_excluded)], promote_options="default")
    resolved_options |= resolve_columns(labels, settings)
    return SourceTable(source, result, len(cells) - len(result), labels, resolved_options)


@dataclass(frozen=True)
class _ColumnConverter:
    """Applies conversions to the rows in `row_mask`, and locates their errors in the source."""

    source: str
    cells: pa.Table
    labels: Mapping[str, str]
    locate: Callable[[int], str]
    row_mask: np.ndarray | None = None

    def convert_column[T](self, role: str, function: Callable[[pa.ChunkedArray], T]) -> T:
        column = self.cells[role]
        if self.row_mask is not None and not self.row_mask.all():
            column = column.filter(self.row_mask)
        try:
            return function(column)
        except AmbiguousDateError as error:
            raise DateOrderError(self.format_error(role, error)) from None
        except (InvalidCellError, InvalidIdError) as error:
            raise ArborecError(self.format_error(role, error)) from None
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            raise ArborecError(
                f"{self.source}: column {self.labels[role]!r} holds {column.type}, not text or "
                f"numbers; name another column with --data.{role.split()[0]}"
            ) from None

    def format_error(self, role: str, error: InvalidCellError | InvalidIdError) -> str:
        row = error.row if self.row_mask is None else int(np.flatnonzero(self.row_mask)[error.row])
        value = self.cells[role].slice(row, 1)
        if pa.types.is_temporal(value.type):
            value = value.cast(pa.string())  # Python's datetime has a narrower range than Arrow's.
        text = format_printable(str(value[0].as_py()) if value[0].is_valid else "")
        noun = "quantity" if role == "rating" and is_quantity_column(self.labels[role]) else role
        return f"{self.source}, {self.locate(row)}: the {noun} '{text}' {error.problem}"


def warn_times_unused(error: ArborecError, settings: DataSettings) -> None:
    """Log why the time column is not used, or raise `error` if `settings` require times."""
    if settings.requires_times:
        raise error
    log.warning("Times are not used, as in --data.time ignore: %s.", error)


def _read_times(converter: _ColumnConverter, settings: DataSettings) -> ParsedTimes | None:
    """Return None if the time column is unusable and nothing requires it."""
    try:
        times = converter.convert_column("time", partial(parse_times, settings=settings))
    except ArborecError as error:
        if isinstance(error, DateOrderError):
            raise
        warn_times_unused(error, settings)
        return None
    if times.error:
        message = converter.format_error("time", times.error)
        if settings.is_split_by_time:
            raise ArborecError(message)
        row_count = np.count_nonzero(np.isnan(times.values))
        log.warning("Kept %s row(s) without a time. The first: %s.", f"{row_count:,}", message)
    return times
