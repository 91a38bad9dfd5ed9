"""A run's rows before filtering, so that an update can filter old and new rows together."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arborec.datamodules.cancellation import find_cancelled, find_run_starts, is_in_sorted
from arborec.datamodules.interactions import Interactions
from arborec.errors import ArborecError
from arborec.files import write_atomically

HISTORY_FILE = "history.arrow"
_OPTIONAL_COLUMNS = ("amount", "time", "file_index")
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class History(NamedTuple):
    rows: Interactions
    """Every row that meets `--data.where`. `rating` holds amounts, as `cancellation` defines
    them, and `part` orders the files that the rows came from."""
    resolved_options: dict[str, Any]
    """How the columns were read, for `DataSettings.with_resolved_options`."""


def write_history(history: History | None, run_directory: Path) -> None:
    if history is None:
        return
    rows = history.rows
    columns = {
        "user": _encode_ids(rows.user, rows.user_ids),
        "item": _encode_ids(rows.item, rows.item_ids),
    }
    optional_columns = zip(_OPTIONAL_COLUMNS, (rows.rating, rows.time, rows.part), strict=True)
    columns |= {name: array for name, array in optional_columns if array is not None}
    table = pa.table(columns, metadata={"resolved_options": json.dumps(history.resolved_options)})
    with (
        write_atomically(run_directory / HISTORY_FILE) as temporary_path,
        temporary_path.open("wb") as stream,
        pa.ipc.new_file(stream, table.schema) as writer,
    ):
        writer.write_table(table)


def read_history(run_directory: Path) -> History | None:
    """Return `None` if the run stored no history."""
    path = run_directory / HISTORY_FILE
    if not path.exists():
        return None
    try:
        table = pa.ipc.open_file(path.read_bytes()).read_all()
        table.validate(full=True)
        resolved_options = json.loads(table.schema.metadata[b"resolved_options"])
        user, item = (table[name].combine_chunks() for name in ("user", "item"))
    except OSError, ValueError, KeyError, TypeError:
        raise ArborecError(
            f"{path} is damaged; restore it, or delete it to update from the rows in model/ alone"
        ) from None
    columns = (
        table[name].to_numpy() if name in table.column_names else None for name in _OPTIONAL_COLUMNS
    )
    indices = user.indices.to_numpy(), item.indices.to_numpy()
    rows = Interactions(user.dictionary, item.dictionary, None, *indices, *columns)
    return History(rows, resolved_options)


def concatenate_rows(first: Interactions, second: Interactions) -> Interactions:
    """Both must have the same columns. The ids of `second` must start with those of `first`."""
    arrays = {
        name: np.concatenate([getattr(first, name), array])
        for name, array in vars(second).items()
        if isinstance(array, np.ndarray)
    }
    return replace(second, **arrays)


def remove_times(rows: Interactions) -> Interactions:
    """Apply the cancellations first, because they depend on the order that the times give."""
    assert rows.rating is not None
    amount = np.where(find_cancelled(rows), np.float32(0), rows.rating.clip(min=0))
    return replace(rows, rating=amount, time=None)


def merge_rows(old: Interactions, new: Interactions) -> tuple[Interactions, np.ndarray]:
    """Return the union of overlapping exports, and a mask of the duplicates among `new`.

    A row is a duplicate if an earlier file has the same user, item, time and sign. Equal rows
    within one file are repeats, so they are matched one to one. Without times, all are repeats.
    """
    if old.time is None or new.time is None:
        return concatenate_rows(old, new), np.zeros(len(new), bool)
    old_index = np.flatnonzero(
        is_in_sorted(old.compute_pair_keys(), np.sort(new.compute_pair_keys()))
    )
    rows = concatenate_rows(old[old_index], new)
    assert rows.rating is not None and rows.time is not None and rows.part is not None
    is_new, has_time = np.arange(len(rows)) >= len(old_index), ~np.isnan(rows.time)
    keys = [rows.compute_pair_keys(), rows.rating > 0, np.where(has_time, rows.time, np.inf)]
    source = np.where(is_new, rows.part, -1)
    is_duplicate = _find_duplicates(keys, source)

    # An old row of unknown time matches any row up to the last known time of its pair. That
    # only applies to an export that overlaps: the rows of a backfill are all new.
    is_resolved = np.zeros(len(rows), bool)
    if (is_duplicate & has_time).any():
        pair_index = np.unique(keys[0], return_inverse=True)[1]
        last_time = np.full(len(rows), np.nan)
        np.fmax.at(last_time, pair_index[~is_new], rows.time[~is_new])
        default_limit = np.where(keys[1], np.nanmax(old.time), np.inf)
        limit = np.where(np.isnan(last_time[pair_index]), default_limit, last_time[pair_index])
        is_unmatched = ~is_duplicate & ~_find_duplicates(keys, ~is_new)
        index = np.flatnonzero(is_unmatched & np.where(is_new, rows.time <= limit, ~has_time))
        for order in (is_new, ~is_new):
            is_resolved[index] |= _find_duplicates([key[index] for key in keys[:2]], order[index])

    # A resolved row is replaced by its duplicate, which has the time.
    is_kept = np.ones(len(old), bool)
    is_kept[old_index[is_resolved[~is_new]]] = False
    merged = concatenate_rows(old[is_kept], new[~is_duplicate[is_new]])
    return merged, (is_duplicate | is_resolved)[is_new]


def find_overlap(rows: Interactions, file_index: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that an earlier file has too, by the rule of `merge_rows`."""
    is_duplicate = np.zeros(len(rows), bool)
    if rows.time is None:
        return is_duplicate
    pairs = rows.compute_pair_keys()
    # Sorting by several keys is slow, so a hash of pair and time selects the candidates first.
    hashes = pairs * _HASH_MULTIPLIER + rows.time.view(np.int64)
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][np.diff(sorted_hashes) == 0]
    index = np.flatnonzero(is_in_sorted(hashes, repeated_hashes) & ~np.isnan(rows.time))
    keys = [pairs[index], rows.time[index]]
    if rows.rating is not None:
        keys.append(rows.rating[index] <= 0)
    is_duplicate[index] = _find_duplicates(keys, file_index[index])
    return is_duplicate


def _find_duplicates(keys: list[np.ndarray], source: np.ndarray) -> np.ndarray:
    """Mark the nth row with a key in its `source` if a lower source has n rows with that key."""
    order = np.lexsort([source, *keys])
    position = np.arange(len(order))
    is_start = find_run_starts([key[order] for key in (source, *keys)])
    occurrence = np.empty_like(order)
    occurrence[order] = position - np.maximum.accumulate(position * is_start)
    order = np.lexsort([source, occurrence, *keys])
    is_duplicate = np.empty(len(order), bool)
    is_duplicate[order] = ~find_run_starts([key[order] for key in (occurrence, *keys)])
    return is_duplicate


def _encode_ids(index: np.ndarray, ids: pa.Array) -> pa.DictionaryArray:
    """Omit the ids that no row uses."""
    is_used = np.bincount(index, minlength=len(ids)) > 0
    new_index = np.cumsum(is_used, dtype=np.int32) - 1
    return pa.DictionaryArray.from_arrays(new_index[index], ids.filter(is_used))
