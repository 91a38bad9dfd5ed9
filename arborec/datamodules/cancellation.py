"""Returns and later low ratings, which cancel a pair's earlier rows.

Both are expressed as one signed *amount* per row. A positive row has its quantity, or 1. A return
has minus its quantity, and a low rating has -inf. A row with 0 is no positive and cancels nothing.
"""

import re

import numpy as np

from arborec.datamodules.interactions import Interactions

_RATING_COLUMN = re.compile(r"rat(ing|e)|star|overall|score|like", re.IGNORECASE)
_COUNT_COLUMN = re.compile(r"quantity|qty|units|count|plays|click", re.IGNORECASE)
# Amounts are summed as integer multiples of 1 / _RESOLUTION, so that a full return is exact.
_RESOLUTION = 1000
_MAX_AMOUNT = 1e6


def compute_amounts(values: np.ndarray, column: str, min_rating: float | None) -> np.ndarray:
    """Return the amount of each value of a rating, label or quantity column. NaN counts as 1."""
    is_low = values < (min_rating or 0)
    is_rating = min_rating is not None or _RATING_COLUMN.search(column)
    if is_rating and not _COUNT_COLUMN.search(column):
        return np.where(is_low | (values <= 0), np.float32(-np.inf), np.float32(1))
    amounts = np.sign(values) * np.abs(values).clip(1 / _RESOLUTION, _MAX_AMOUNT)
    return np.where(is_low & (values > 0), 0, np.nan_to_num(amounts, nan=1)).astype(np.float32)


def find_cancelled(rows: Interactions, within_split: bool = False) -> np.ndarray:
    """Return a mask of the positive rows that later rows of the same pair cancel in full.

    `rows.rating` holds amounts. Rows are ordered by `rows.time` and then by `rows.part`, and a
    return applies to the latest purchases first. With `within_split`, a row only cancels rows
    that have the same `rows.part`.
    """
    is_cancelled = np.zeros(len(rows), bool)
    if rows.rating is None or not (rows.rating < 0).any():
        return is_cancelled
    pairs = rows.compute_pair_keys()
    negative_pairs = np.sort(pairs[rows.rating < 0])
    mixed_pairs = negative_pairs[is_in_sorted(negative_pairs, np.sort(pairs[rows.rating > 0]))]
    if not len(mixed_pairs):
        return is_cancelled

    index = np.flatnonzero(is_in_sorted(pairs, mixed_pairs))
    amount = rows.rating[index].astype(np.float64)
    is_return = np.isfinite(amount) & (amount < 0)
    source = np.zeros(len(index)) if rows.part is None else rows.part[index]
    # At equal times a return follows its purchase, while a low rating cancels nothing.
    sort_keys = [np.where(is_return, np.inf, amount), source]
    if rows.time is not None:
        time = rows.time[index]
        sort_keys.append(np.where(np.isnan(time), np.where(is_return, np.inf, -np.inf), time))
    group_keys = [source, pairs[index]] if within_split else [pairs[index]]
    order = np.lexsort(sort_keys + group_keys)
    index, amount = index[order], amount[order]
    group = np.cumsum(find_run_starts([key[order] for key in group_keys])) - 1

    units = np.round(amount * _RESOLUTION)
    units = np.maximum(units, -np.bincount(group, units.clip(min=0))[group]).astype(np.int64)
    balance = np.cumsum(units)
    # A row is cancelled once its group's balance falls to the level that it had before the row.
    levels, level_index = np.unique(balance, return_inverse=True)
    suffix_minimum = np.minimum.accumulate((group << 32 | level_index)[::-1])[::-1] & 0xFFFFFFFF
    is_cancelled[index] = (units > 0) & (levels[suffix_minimum] <= balance - units)
    return is_cancelled


def is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Equivalent to `np.isin`, without its sort of both arrays."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(np.searchsorted(sorted_values, values), mode="clip") == values


def find_run_starts(sorted_keys: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the entries at which any of the parallel `sorted_keys` changes."""
    is_start = np.ones(len(sorted_keys[0]), bool)
    is_start[1:] = np.any([key[1:] != key[:-1] for key in sorted_keys], axis=0)
    return is_start
