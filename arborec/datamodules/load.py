"""The data pipeline: read a source, keep its positive rows, and split them."""

import logging
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from arborec.datamodules.build_split import build_split, keep_core
from arborec.datamodules.cancellation import compute_amounts, find_cancelled
from arborec.datamodules.catalogue import CATALOGUE, DataSet
from arborec.datamodules.filters import FilterStep, InteractionFilter, has_min_degree
from arborec.datamodules.history import History, find_overlap
from arborec.datamodules.id_checks import check_ids
from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers import read_multiple_files, read_source_tables
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.readers.events import require_positives
from arborec.datamodules.readers.values import SourceTable, merge_resolved_options
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.files import normalize_path
lazy from arborec.datamodules.download import fetch_files

log = logging.getLogger("arborec")

_UNSPLIT_DATA_OPTIONS = ("split", "test_from", "core")
_OVERLAP_STEP = "also in an earlier file"


def load_split(
    source: Any, settings: DataSettings | None = None, fingerprint: str | None = None
) -> Split:
    """Split a catalogue name, files, a directory, a DataFrame or a SciPy (users, items) matrix.

    `fingerprint` is that of a run that is resumed. If the run kept cancelled rows, or the rows
    that several files share, they are kept again.
    """
    source = paths[0] if len(paths := get_source_paths(source)) == 1 else source
    settings = settings or DataSettings()
    if isinstance(source, str) and source in CATALOGUE:
        return _load_published(source, settings)
    if len(paths) == 1 and not _path_exists(source):
        raise ArborecError(
            f"{str(source)!r} is not a file, a directory or a data set; pass an existing path, "
            f"or one of the data sets: {', '.join(CATALOGUE)}"
        )
    row_filter, sources = _filter_readings(read_source(source, settings), settings, len(paths) > 1)
    is_cancelled = find_cancelled(row_filter.history.rows)
    split = build_split(copy(row_filter), settings, settings.core, is_cancelled)
    if fingerprint and not split.has_fingerprint(fingerprint):
        if any(step.name == _OVERLAP_STEP for step in row_filter.steps):
            row_filter, _ = _filter_readings(read_source(source, settings), settings)
        split = build_split(row_filter, settings, settings.core)
    return replace(split, sources=sources, history=row_filter.history)


def get_source_paths(source: Any) -> list[str | Path]:
    """Return the paths in a list, or in a string with one per line; `[]` for data in memory."""
    if isinstance(source, str):
        return [*source.strip("\n").split("\n")]
    paths = list(source) if isinstance(source, list | tuple) else [source]
    return paths if all(isinstance(path, str | Path) for path in paths) else []


def read_source(source: Any, settings: DataSettings) -> list[SourceTable]:
    """Read the user's own files, or data in memory."""
    for path in get_source_paths(source):
        if not _path_exists(path):
            raise ArborecError(f"{str(path)!r} is not a file; check the path")
    paths = [normalize_path(path) for path in get_source_paths(source)]
    if len(paths) > 1:
        return read_multiple_files(paths, settings)
    return read_source_tables(paths[0] if paths else source, settings)


def keep_positives(
    readings: list[SourceTable],
    settings: DataSettings,
    allow_empty: bool = False,
    drop_overlap: bool = False,
) -> InteractionFilter:
    """Apply `--data.where` and the rating filters, and record the history between the two.

    With `drop_overlap`, a row that several of `readings` have counts once.
    """
    table = pa.concat_tables([reading.table for reading in readings], promote_options="default")
    require_positives(table, settings)
    if missing_id_count := sum(reading.missing_ids for reading in readings):
        log.warning(
            f"Dropped {missing_id_count:,} row(s) with no user or no item. If that is unexpected, "
            "check --data.user and --data.item."
        )
    row_filter = InteractionFilter(Interactions.from_table(table), missing_id_count, allow_empty)
    resolved_options = merge_resolved_options(readings, row_filter.rows)
    is_selected = table["selected"].to_numpy()
    if settings.where:
        row_filter.apply_mask(f"outside --data.where {settings.where}", is_selected)
    if drop_overlap:
        file_index = np.repeat(np.arange(len(readings)), [len(each.table) for each in readings])
        if (is_duplicate := find_overlap(row_filter.rows, file_index[is_selected])).any():
            row_filter.apply_mask(_OVERLAP_STEP, ~is_duplicate)
    row_filter.dropped_pairs = ()  # These rows are not interactions, so they mask no item.
    check_ids(row_filter.rows, readings[0].labels, settings)
    rows, rating, min_rating = row_filter.rows, row_filter.rows.rating, settings.min_rating
    if rating is not None:
        column = next(each.labels["rating"] for each in readings if "rating" in each.labels)
        row_filter.rows = replace(rows, rating=None)
        rows = replace(rows, rating=compute_amounts(rating, column, min_rating))
        # Negated comparisons keep the rows of a file without ratings, which are NaN here.
        is_positive = ~(rating <= 0)
        row_filter.apply_mask(f"{format_printable(column)} of 0 or less", is_positive)
        if min_rating is not None:
            is_high = ~(rating[is_positive] < min_rating)
            row_filter.apply_mask(f"below --data.min_rating {min_rating:g}", is_high)
    row_filter.history = History(rows, resolved_options)
    return row_filter


def _filter_readings(
    readings: list[SourceTable], settings: DataSettings, drop_overlap: bool = False
) -> tuple[InteractionFilter, tuple[str, ...]]:
    """Return the positive rows, and a summary line per file."""
    if any("part" in reading.table.column_names for reading in readings):
        for name in _UNSPLIT_DATA_OPTIONS:
            if value := getattr(settings, name):
                raise ArborecError(
                    f"--data.{name} does not apply to data that is already split; "
                    f"omit --data.{name} {value}"
                )
    sources = tuple(reading.format_summary() for reading in readings)
    return keep_positives(readings, settings, drop_overlap=drop_overlap), sources


def _path_exists(path: str | Path) -> bool:
    return bool(path) and normalize_path(path).exists()


def _load_published(name: str, overrides: DataSettings) -> Split:
    """The papers' filters count repeated pairs and cancel no rows, which determines their ids."""
    data_set = CATALOGUE[name]
    defaults = {
        k: value for k, value in data_set.default_options.items() if getattr(overrides, k) is None
    }
    settings = overrides.model_copy(update=defaults)
    row_filter, sources = _filter_readings(
        read_source_tables(_fetch_files(name, data_set), settings), settings
    )
    if data_set.filter_thresholds and overrides.core is None:
        _apply_degree_passes(row_filter, *data_set.filter_thresholds)
    keep_core(row_filter, settings.core)
    filter_options = ("where", "min_rating", "core")
    if all(
        getattr(overrides, key) in (None, data_set.default_options.get(key))
        for key in filter_options
    ):
        _check_published_counts(name, row_filter.steps[-1], data_set.published_counts)
    return replace(build_split(row_filter, settings, core=None), sources=sources)


def _fetch_files(name: str, data_set: DataSet) -> Path | list[Path]:
    if Path(name).exists():
        log.info("Using the data set %s; for the local path, write ./%s", name, name)
    if isinstance(data_set.files, Path):
        return data_set.files
    paths = fetch_files(name, data_set.files)
    return paths if len(paths) > 1 else paths[0]


def _apply_degree_passes(row_filter: InteractionFilter, min_rows: int, min_items: int) -> None:
    """Apply HGCF's filter: one pass each over users, items, and users' distinct items."""
    for node_type in ("user", "item"):
        is_kept = has_min_degree(getattr(row_filter.rows, node_type), min_rows)
        row_filter.apply_mask(f"{node_type}s under {min_rows} rows", is_kept)
    rows = row_filter.rows = row_filter.rows.sort_rows()
    is_kept = has_min_degree(rows.user, min_items, rows.find_first_occurrences())
    row_filter.apply_mask(f"users under {min_items} items", is_kept)


def _check_published_counts(name: str, step: FilterStep, expected: tuple[int, int, int]) -> None:
    actual = (step.user_count, step.item_count, step.row_count)
    if actual != expected:
        format_counts = "{:,} users, {:,} items and {:,} rows".format
        log.warning(
            f"This copy has {format_counts(*actual)}; published: {format_counts(*expected)}. "
            f"Check the edition of {name} before you compare scores."
        )
