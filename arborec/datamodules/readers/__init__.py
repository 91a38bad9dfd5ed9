"""Reading paths and in-memory objects into tables of user, item, rating, time and name."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import issparse

from arborec.datamodules.options import IGNORE, SPLIT_NAMES, DataSettings
from arborec.datamodules.readers.directories import list_files, select_files
from arborec.datamodules.readers.exported import read_exported
from arborec.datamodules.readers.files import (
    InputFile,
    is_archive,
    open_archive,
    translate_read_errors,
)
from arborec.datamodules.readers.formats import get_format
from arborec.datamodules.readers.json_records import read_json
from arborec.datamodules.readers.lists import reject_list_cells
from arborec.datamodules.readers.structured import (
    is_lazy_frame,
    read_columnar,
    read_frame,
    read_matrix,
    read_npz,
    read_parquet,
    reject_pickle,
)
from arborec.datamodules.readers.text import read_text
from arborec.datamodules.readers.values import (
    DateOrderError,
    NoRowsError,
    SourceTable,
    warn_times_unused,
)
from arborec.datamodules.readers.workbook import read_workbook
from arborec.datamodules.times import require_comparable
from arborec.errors import ArborecError

_READERS = frozendict(
    text=read_text,
    parquet=read_parquet,
    feather=read_columnar,
    orc=read_columnar,
    json=read_json,
    workbook=read_workbook,
    npz=read_npz,
    pickle=reject_pickle,
)
# Files are compared in full only if this many evenly spaced rows are equal.
_COMPARISON_SAMPLE_ROWS = 32


def read_source_tables(source: Any, settings: DataSettings) -> list[SourceTable]:
    """Return one `SourceTable` per file. In a fixed split, each has a split index column."""
    if isinstance(source, list) and source and all(isinstance(path, Path) for path in source):
        files = [InputFile.from_path(path) for path in source]
        return _read_file_group("the list", files, settings)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        with translate_read_errors(path):
            return _read_file_group(str(path), list_files(path), settings, path)
    if path and is_archive(path):
        with open_archive(path) as files:
            return _read_file_group(str(path), files, settings)
    for split_name, name in settings.split_files.items():
        raise ArborecError(
            f"--data.{split_name} {name} names a file in a directory or an archive; "
            "pass that directory or archive as --data"
        )
    if path:
        return _read_shards([InputFile.from_path(path)], _read_file, settings)
    if issparse(source):
        return [read_matrix(source, settings)]
    if is_lazy_frame(source) or hasattr(source, "columns"):
        return [*map(reject_list_cells, _read_shards([source], read_frame, settings))]
    raise ArborecError(
        f"cannot read a {type(source).__name__} as data; pass a data set's name, a path, "
        "a DataFrame or a SciPy sparse matrix"
    )


def read_multiple_files(paths: list[Path], settings: DataSettings) -> list[SourceTable]:
    """Read files that have the same columns and together form one table."""
    containers = [str(path) for path in paths if path.is_dir() or is_archive(path)]
    split_flags = [f"--data.{key} {name}" for key, name in settings.split_files.items()]
    if conflicts := containers + split_flags:
        raise ArborecError(
            f"--data has {len(paths):,} paths, which are read as one table, so {conflicts[0]} "
            "cannot be used; pass a directory, an archive or a fixed split as the only path"
        )
    files = [InputFile.from_path(path, str(path)) for path in paths]
    readings = _read_shards(files, _read_file, settings)
    for reading in readings:
        if _get_key_columns(reading) != _get_key_columns(readings[0]):
            raise ArborecError(
                "the files of --data must have the same columns; rename the columns that differ:\n"
                f"  {readings[0].format_summary()}\n  {reading.format_summary()}"
            )
    _reject_duplicate_files(readings)
    tables = (reading.table for reading in readings if "time" in reading.table.column_names)
    last_times = [pc.max(table["time"]).as_py() for table in tables]
    for last_time in last_times:
        require_comparable(last_times[0], last_time)
    return readings


def _reject_duplicate_files(readings: list[SourceTable]) -> None:
    readings_by_sample: dict[str, list[SourceTable]] = {}
    for reading in readings:
        table = reading.table
        sample = table.take(np.linspace(0, len(table) - 1, _COMPARISON_SAMPLE_ROWS, dtype=int))
        similar = readings_by_sample.setdefault(repr(sample.to_pydict()), [])
        for other in similar:
            if other.table.equals(table):
                raise ArborecError(
                    f"{other.source} and {reading.source} hold the same rows; pass only one of them"
                )
        similar.append(reading)


def _get_key_columns(reading: SourceTable) -> dict[str, str]:
    """Return the names of the columns that determine which rows are positives."""
    labels = reading.labels
    return {role: labels[role].casefold() for role in ("user", "item", "rating") if role in labels}


def _read_file_group(
    source: str, files: list[InputFile], settings: DataSettings, directory: Path | None = None
) -> list[SourceTable]:
    if exported := read_exported(files, settings):
        return [_append_split_index(reading, name) for name, reading in exported.items()]
    readings: list[SourceTable] = []
    for split_name, shards in select_files(source, files, settings, directory).items():
        for reading in _read_shards(shards, _read_file, _share_date_order(readings, settings)):
            if reading.is_adjacency and settings.layout is None:
                # Held-out lists often have equal lengths, and would be detected as a table.
                settings = settings.model_copy(update={"layout": "adjacency"})
            readings.append(_append_split_index(reading, split_name) if split_name else reading)
    return readings


def _append_split_index(reading: SourceTable, split_name: str) -> SourceTable:
    split_indices = pa.array(np.full(len(reading.table), SPLIT_NAMES.index(split_name), np.int8))
    return reading._replace(table=reading.table.append_column("part", split_indices))


def _read_shards[T](
    shards: list[T], read_shard: Callable[[T, DataSettings], SourceTable], settings: DataSettings
) -> list[SourceTable]:
    """Read the shards that have rows. Raise `NoRowsError` if none has.

    A shard whose dates fit several field orders is read again, with the order of the others.
    """
    readings: dict[int, SourceTable] = {}
    errors: dict[int, DateOrderError] = {}
    for index, shard in enumerate(shards):
        try:
            readings[index] = read_shard(shard, settings)
        except DateOrderError as error:
            errors[index] = error.with_traceback(None)
        except NoRowsError:
            if not (readings or errors) and index == len(shards) - 1:
                raise
    settings = _share_date_order(readings.values(), settings)
    if errors and "date_order" not in settings.resolved_options:
        warn_times_unused(next(iter(errors.values())), settings)
        settings = settings.model_copy(update={"time": IGNORE})
    readings |= {index: read_shard(shards[index], settings) for index in errors}
    return [readings[index] for index in sorted(readings)]


def _share_date_order(readings: Iterable[SourceTable], settings: DataSettings) -> DataSettings:
    """Return `settings` with the date order of `readings` as the default, if they agree on one."""
    orders = {reading.resolved_options.get("date_order") for reading in readings} - {None}
    if len(orders) != 1:
        return settings
    return settings.with_resolved_options({**settings.resolved_options, "date_order": orders.pop()})


def _read_file(file: InputFile, settings: DataSettings) -> SourceTable:
    if not file.size:
        raise NoRowsError(f"{file} is empty; pass a file with interactions")
    with translate_read_errors(file):
        return reject_list_cells(_READERS[get_format(file)](file, settings))
