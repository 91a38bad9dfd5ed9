"""Adding new rows to a split, whose users and items keep their indices."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from arborec.datamodules.build_split import MIN_DISJOINT_IDS
from arborec.datamodules.cancellation import find_cancelled, is_in_sorted
from arborec.datamodules.filters import InteractionFilter
from arborec.datamodules.history import History, merge_rows, remove_times
from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.datamodules.interactions import Interactions
from arborec.datamodules.load import keep_positives, read_source
from arborec.datamodules.options import IGNORE, SPLIT_NAMES, DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.readers.values import NoRowsError
from arborec.datamodules.split import Split
from arborec.datamodules.times import is_date, require_comparable
from arborec.errors import ArborecError
from arborec.ids import IdIndex, find_altered_ids

log = logging.getLogger("arborec")

# These options describe how the first data was split, or where it was in a directory.
_FIRST_FIT_OPTIONS = ("split", "test_from", "valid_from", "core", "member", *SPLIT_NAMES)


class ExtendedSplit(NamedTuple):
    split: Split
    """All rows, old and new, are in train."""
    added: dict[str, int]
    """The counts of new `rows`, `users` and `items`, and of the duplicate rows, as `held`."""


def extend_split(
    old: Split, source: Any, settings: DataSettings, all_new: bool = False
) -> ExtendedSplit:
    """Read `source` as the run's data was read, and add its rows to all rows of `old`.

    Unless `all_new`, some of its users and some of its items must be known.
    """
    assert old.history is not None
    rows, resolved_options = old.history
    rows = _reindex_rows(_fill_columns(rows), old.user_ids, old.item_ids)
    if settings.time == IGNORE and rows.time is not None:
        rows = remove_times(rows)
    settings = settings.model_copy(update=dict.fromkeys(_FIRST_FIT_OPTIONS))
    row_filter, sources = _read_new_rows(source, settings.with_resolved_options(resolved_options))

    is_duplicate = np.zeros(0, bool)
    history, new = History(rows, resolved_options), rows[np.arange(0)]
    if row_filter:
        if old.has_ratings and not row_filter.has_ratings and settings.rating != IGNORE:
            raise ArborecError(
                "the run's data had a rating, a label or a quantity, and the new rows have none; "
                "name it with --data.rating, or count every row with --data.rating ignore"
            )
        history, new, is_duplicate = _add_rows(history, row_filter.history, old, settings, all_new)
    is_positive = np.asarray(new.rating) > 0
    split = _build_extended_split(
        old, history, new[is_positive & ~is_duplicate], settings.keep_repeats
    )
    if row_filter:
        split = replace(split, has_ratings=row_filter.has_ratings, steps=row_filter.steps)
    counts = {
        "rows": int((is_positive & ~is_duplicate).sum()),
        "users": len(split.user_ids) - len(old.user_ids),
        "items": len(split.item_ids) - len(old.item_ids),
        "held": int((is_positive & is_duplicate).sum()),
    }
    return ExtendedSplit(replace(split, sources=sources), counts)


def _read_new_rows(
    source: Any, settings: DataSettings
) -> tuple[InteractionFilter | None, tuple[str, ...]]:
    """Return the filtered rows, or `None` if no row meets `--data.where`, and a line per file."""
    try:
        readings = read_source(source, settings)
    except NoRowsError as error:
        return None, (str(error),)
    sources = tuple(reading.format_summary() for reading in readings)
    readings = [reading for reading in readings if pc.any(reading.table["selected"]).as_py()]
    if not readings:
        return None, sources
    for file_index, reading in enumerate(readings):
        table = reading.table.select([n for n in reading.table.column_names if n != "part"])
        table = table.append_column("part", [np.full(len(table), file_index, np.int32)])
        readings[file_index] = reading._replace(table=table)
    return keep_positives(readings, settings, allow_empty=True), sources


def _add_rows(
    history: History, new_history: History, old: Split, settings: DataSettings, all_new: bool
) -> tuple[History, Interactions, np.ndarray]:
    """Return the merged history, the new rows in its indices, and their mask of duplicates."""
    rows = history.rows
    if "altered_ids" not in settings.allow:
        _check_altered_ids("user", rows.user_ids, new_history.rows.user_ids)
        _check_altered_ids("item", rows.item_ids, new_history.rows.item_ids)
    new = _reindex_rows(_fill_columns(new_history.rows), rows.user_ids, rows.item_ids)
    assert rows.part is not None and new.part is not None and new.rating is not None
    if not all_new:
        _check_shared_ids(rows, new[new.rating > 0])
    new = replace(new, part=new.part + rows.part.max() + 1)
    if rows.time is None:
        new = replace(new, time=None)
    elif new.time is None:
        raise ArborecError(
            "found no time column in the new rows, and the run's data has one; name it with "
            "--data.time, or continue without times with --data.time ignore"
        )
    else:
        require_comparable(np.nanmedian(rows.time), np.nanmedian(new.time))

    resolved_options = new_history.resolved_options | history.resolved_options
    resolved_options["where"] = settings.where
    if not (settings.name or "name" in history.resolved_options or _has_same_names(old, new)):
        if (column := resolved_options.pop("name", IGNORE)) != IGNORE:
            log.warning(
                f"Column {format_printable(column)!r} does not match the run's item names, and "
                "is not used. If it holds item names, pass it as --data.name."
            )
        new = replace(new, item_names=None)
    merged, is_duplicate = merge_rows(rows, new)
    _check_not_added_before(rows, new, is_duplicate)
    return History(merged, resolved_options), new, is_duplicate


def _build_extended_split(
    old: Split, history: History, added: Interactions, keep_repeats: bool
) -> Split:
    """Fit every uncancelled positive row among the ids of `old` and those of the `added` rows.

    This restores the earlier rows of a user or an item that a filter had removed.
    """
    rows = history.rows
    assert rows.rating is not None
    is_cancelled = find_cancelled(rows)
    if is_cancelled.any():
        log.info(f"Returns or later ratings cancel {is_cancelled.sum():,} row(s) in all.")
    is_fitted = (rows.rating > 0) & ~is_cancelled
    added = (
        added[np.isin(added.compute_pair_keys(), rows.compute_pair_keys()[is_fitted])]
        if is_cancelled.any()
        else added
    )
    users = np.union1d(np.arange(len(old.user_ids)), added.user)
    items = np.union1d(np.arange(len(old.item_ids)), added.item)
    is_known = is_in_sorted(rows.user, users) & is_in_sorted(rows.item, items)
    shape = len(users), len(items)

    def count_rows(mask: np.ndarray) -> InteractionCounts:
        subset = rows[mask & is_known]
        indices = np.searchsorted(users, subset.user), np.searchsorted(items, subset.item)
        return InteractionCounts.from_rows(shape, *indices, subset.time)

    fitted, empty = count_rows(is_fitted), count_rows(np.zeros_like(is_fitted))
    if not fitted.counts.nnz:
        raise ArborecError("the new rows cancel every row of the run; check --data.rating")
    names = [
        _pad_with_nulls(n, len(rows.item_ids)) for n in (old.item_names, added.item_names) if n
    ]
    return replace(
        old,
        user_ids=rows.user_ids.take(users),
        item_ids=rows.item_ids.take(items),
        item_names=pc.coalesce(*names).take(items) if names else None,
        train=fitted.counts if keep_repeats else fitted.counts.sign(),
        valid=empty.counts,
        test=empty.counts,
        dropped=count_rows(~is_fitted).counts.astype(bool) > fitted.counts.astype(bool),
        counts_by_split={"train": fitted, "valid": empty, "test": empty},
        periods=(),
        history=history,
    )


def reconstruct_history(split: Split, where: str | None) -> History:
    """Approximate the history of a run that stored none. Only each pair's last row has a time."""
    counts, last_times = split.count_interactions(*SPLIT_NAMES)
    dropped = split.dropped
    if where and not split.has_ratings:  # These pairs were outside `--data.where`.
        dropped = csr_array(dropped.shape, dtype=bool)
    repeats = counts.data.astype(np.int64)
    user, item = (
        np.concatenate([np.repeat(positive, repeats), other])
        for positive, other in zip(counts.tocoo().coords, dropped.nonzero(), strict=True)
    )
    amount = (np.arange(len(user)) < repeats.sum()).astype(np.float32)
    time = None
    if last_times is not None:
        time = np.full(len(user), np.nan)
        time[np.cumsum(repeats) - 1] = last_times
        if is_date(np.nanmedian(last_times)):
            time[~is_date(time)] = np.nan
    resolved_options = {"where": where, "time": IGNORE if time is None else "timestamp"}
    resolved_options |= {"name": IGNORE} if split.item_names is None else {}
    rows = Interactions(split.user_ids, split.item_ids, None, user, item, amount, time)
    return History(rows, resolved_options)


def _fill_columns(rows: Interactions) -> Interactions:
    """Default to an amount of 1, and to a single file."""
    amount = np.ones(len(rows), np.float32) if rows.rating is None else rows.rating
    file_index = np.zeros(len(rows), np.int32) if rows.part is None else rows.part
    return replace(rows, rating=amount, part=file_index.astype(np.int32))


def _reindex_rows(rows: Interactions, user_ids: pa.Array, item_ids: pa.Array) -> Interactions:
    """Return `rows` with id arrays that start with `user_ids` and `item_ids`."""
    user_ids, user_index = _append_ids(user_ids, rows.user_ids)
    item_ids, item_index = _append_ids(item_ids, rows.item_ids)
    names = rows.item_names
    if names is not None:
        names = names.take(pc.index_in(pa.array(np.arange(len(item_ids))), pa.array(item_index)))
    ids = {"user_ids": user_ids, "item_ids": item_ids, "item_names": names}
    return replace(rows, **ids, user=user_index[rows.user], item=item_index[rows.item])


def _append_ids(known_ids: pa.Array, ids: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return `known_ids` followed by the other `ids`, and the index of each of `ids` in that."""
    ids = ids.cast(known_ids.type)
    index = IdIndex(known_ids).find_indices(ids).astype(np.int32)
    is_new = index < 0
    index[is_new] = len(known_ids) + np.arange(is_new.sum())
    return pa.concat_arrays([known_ids, ids.filter(is_new)]), index


def _pad_with_nulls(names: pa.Array, length: int) -> pa.Array:
    return pa.concat_arrays([names, pa.nulls(length - len(names), names.type)])


def _has_same_names(old: Split, new: Interactions) -> bool:
    """Whether a detected column repeats the run's item names, and so holds no personal names."""
    if old.item_names is None or new.item_names is None:
        return False
    is_equal = pc.equal(old.item_names, new.item_names[: len(old.item_names)])
    return (pc.mean(is_equal).as_py() or 0) > 0.5


def _check_altered_ids(node_type: str, known_ids: pa.Array, new_ids: pa.Array) -> None:
    if altered := find_altered_ids(known_ids, new_ids):
        known_id, new_id = map(format_printable, altered[0])
        raise ArborecError(
            f"the run has the {node_type} '{known_id}' where the new rows have '{new_id}', and "
            f"{len(altered):,} id(s) differ in number format or text encoding, as a spreadsheet "
            f"can cause; export the {node_type} ids as UTF-8 text, or pass "
            "--data.allow altered_ids if they are new"
        )


def _check_shared_ids(old: Interactions, new: Interactions) -> None:
    """Ids in another format would duplicate every user or item, with no other symptom."""
    node_types = {
        "user": (len(old.user_ids), new.user_ids, np.unique(new.user)),
        "item": (len(old.item_ids), new.item_ids, np.unique(new.item)),
    }
    disjoint = {
        node_type: (ids, index)
        for node_type, (known_count, ids, index) in node_types.items()
        if len(index) and index[0] >= known_count
    }
    for node_type, (ids, index) in disjoint.items():
        if len(disjoint) == len(node_types) or len(index) >= MIN_DISJOINT_IDS:
            known_id, new_id = format_printable(str(ids[0])), format_printable(str(ids[index[-1]]))
            raise ArborecError(
                f"no {node_type} of the new rows is in the run, which has ids such as "
                f"'{known_id}' where they have '{new_id}'; use one id format, or pass --all_new "
                f"if every {node_type} is new"
            )


def _check_not_added_before(old: Interactions, new: Interactions, is_duplicate: np.ndarray) -> None:
    """Without times, a row looks like a duplicate if the run has its pair with the same sign."""
    assert old.rating is not None and new.rating is not None
    is_positive = new.rating > 0
    if old.time is None or new.time is None:
        old_pairs = old.compute_pair_keys()
        is_duplicate = np.isin(new.compute_pair_keys(), old_pairs[old.rating > 0])
        is_recent = is_duplicate & ~np.isin(new.compute_pair_keys(), old_pairs[old.rating <= 0])
        has_new_rows = np.where(is_positive, ~is_duplicate, is_recent).any()
    else:
        has_new_rows = (~is_duplicate & (is_positive | (new.time > np.nanmax(old.time)))).any()
    if is_positive.any() and not has_new_rows:
        raise ArborecError(
            f"the run holds all {is_positive.sum():,} of these rows already, so the data was "
            "probably added before; pass a file with new rows"
        )
