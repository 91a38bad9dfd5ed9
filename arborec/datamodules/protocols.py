"""Protocols that assign each row to train, valid or test. Rows are sorted by user and item."""

from dataclasses import replace

import numpy as np

from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.datamodules.times import format_time, parse_time
from arborec.errors import ArborecError

TRAIN, VALID, TEST = range(3)


def assign_splits(rows: Interactions, settings: DataSettings) -> np.ndarray:
    """Return each row's split index. Under a per-user protocol, every user has a row in train."""
    protocol = settings.protocol
    if protocol == "global_time":
        assert rows.time is not None
        return _split_by_global_time(rows.time, settings)
    degree = np.bincount(rows.user)[rows.user]
    if protocol == "random_80_20":
        test_size = np.minimum(-(-degree // 5), degree - 1)
        valid_size = _get_holdout_size(degree - test_size)
    else:
        size = np.ones_like(degree) if protocol == "leave_last" else _get_holdout_size(degree)
        test_size = np.minimum(size, degree - 1)
        valid_size = np.minimum(size, degree - test_size - 1)
    time = rows.time if settings.is_split_by_time else None
    later_count = _count_later_rows(rows.user, settings.seed, time)
    return (later_count < test_size).astype(np.int8) + (later_count < test_size + valid_size)


def assign_validation(rows: Interactions, seed: int) -> np.ndarray:
    """Return a fixed split's indices, with a tenth of each user's train rows moved to valid."""
    assert rows.part is not None
    split_index, is_train = rows.part.copy(), rows.part == TRAIN
    user = rows.user[is_train]
    is_valid = _count_later_rows(user, seed) < _get_holdout_size(np.bincount(user)[user])
    split_index[is_train] = np.where(is_valid, VALID, TRAIN)
    return split_index


def assign_repeats(
    rows: Interactions, assigned: Interactions, split_index: np.ndarray, settings: DataSettings
) -> Interactions:
    """Return the `rows` whose pair is in `assigned`, each with a split index.

    `assigned` is sorted, and `split_index` belongs to it. A row takes the split of its pair's first
    row, unless its file or a split by time puts it in a later one.
    """
    pairs, assigned_pairs = rows.compute_pair_keys(), assigned.compute_pair_keys()
    first_row = np.searchsorted(assigned_pairs, pairs).clip(max=len(assigned) - 1)
    if not (is_assigned := assigned_pairs[first_row] == pairs).all():
        rows, first_row = rows[is_assigned], first_row[is_assigned]
    result = split_index[first_row]
    if rows.part is not None:
        result = np.maximum(result, rows.part)
    if settings.is_split_by_time:
        assert assigned.time is not None
        assert rows.time is not None
        is_later = rows.time > assigned.time[first_row]
        for index in (VALID, TEST):
            start_times, mask = np.full(len(assigned.user_ids), np.inf), split_index == index
            np.minimum.at(start_times, assigned.user[mask], assigned.time[mask])
            if settings.protocol == "global_time":
                start_date = settings.valid_from if index == VALID else settings.test_from
                start_times[:] = parse_time(start_date) if start_date else start_times.min()
            result[is_later & (rows.time >= start_times[rows.user])] = index
    return replace(rows, part=result)


def _get_holdout_size(degree: np.ndarray) -> np.ndarray:
    """Return `degree // 10`, at least 1 and at most `degree - 1`."""
    return np.minimum(np.maximum(degree // 10, 1), degree - 1)


def _count_later_rows(user: np.ndarray, seed: int, time: np.ndarray | None = None) -> np.ndarray:
    """Count the rows of the same user that follow each row, by `time` or in a random order."""
    # RandomState's stream is frozen, so a seed gives the same split under every NumPy version.
    order = np.random.RandomState(seed).permutation(len(user))
    if time is not None:
        order = order[np.argsort(time[order], kind="stable")]
    position = np.arange(len(user))
    order = order[np.sort(user[order].astype(np.int64) << 32 | position) & 0xFFFFFFFF]
    later_count = np.empty_like(user)
    later_count[order] = np.cumsum(np.bincount(user))[user] - 1 - position
    return later_count


def _split_at_dates(time: np.ndarray, valid_from: str | None, test_from: str) -> np.ndarray:
    """Without `valid_from`, validation is the last ninth of the rows before `test_from`."""
    is_test = time >= parse_time(test_from)
    is_held_out = is_test
    if valid_from:
        is_held_out = time >= parse_time(valid_from)
    elif not is_test.all():
        earlier_times = time[~is_test]
        train_end = np.quantile(earlier_times, 8 / 9, method="inverted_cdf")
        is_held_out = time > train_end if train_end < earlier_times.max() else time >= train_end
    split_index = is_held_out.astype(np.int8) + is_test
    for name, row_count in zip(
        SPLIT_NAMES, np.bincount(split_index, minlength=len(SPLIT_NAMES)), strict=True
    ):
        if not row_count:
            raise ArborecError(
                f"--data.test_from {test_from}"
                + (f" with --data.valid_from {valid_from}" if valid_from else "")
                + f" leaves {name} empty: the data runs from {format_time(time.min())} "
                f"to {format_time(time.max())}; choose dates within that range"
            )
    return split_index


def _split_by_global_time(time: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Split 80:10:10 by `time`, or at the given dates. Rows with equal times share a split."""
    if settings.test_from:
        return _split_at_dates(time, settings.valid_from, settings.test_from)
    end_times = np.quantile(time, [0.8, 0.9], method="inverted_cdf")
    if not end_times[0] < end_times[1] < time.max():
        raise ArborecError(
            "--data.split global_time leaves valid or test empty: too many of the latest rows "
            f"share one time ({format_time(end_times[1])}); try --data.split user_time"
        )
    return np.searchsorted(end_times, time).astype(np.int8)
