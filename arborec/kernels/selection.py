"""The highest entries of each column, by one pass that compares many columns at once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from arborec.kernels.compiled import compile_inline, compile_parallel, prange

MAX_K = 256
"""Entries are put in order by insertion, which costs the square of a list's length."""
_GROUPS_PER_ENTRY = 4
_ROWS_PER_RUN = 16


def select_column_top_k(scores: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows and values, each columns x k and best first. Ties go to the lower row.

    −∞ and NaN are never listed. A list that runs out ends in row −1.
    """
    runs = _compute_group_maxima(scores.detach().numpy(), _ROWS_PER_RUN)
    groups = _compute_group_maxima(runs, max(len(runs) // (_GROUPS_PER_ENTRY * k), 1))
    rows = np.full((scores.shape[1], k), -1)
    values = np.full(rows.shape, -np.inf, runs.dtype)
    # A column's threshold is the k-th highest of its groups' maxima, so k entries reach it.
    thresholds = values[:, 0].copy()
    if len(groups) >= k:
        thresholds[:] = np.partition(groups.T.copy(), -k)[:, -k]
    _collect_top_k(scores, runs, thresholds, rows, values, torch.get_num_threads())
    return rows, values


def _compute_group_maxima(table: np.ndarray, size: int) -> np.ndarray:
    """Return the maxima of each `size` rows, ignoring NaN: (groups, columns)."""
    maxima = np.empty((-(-len(table) // size), table.shape[1]), table.dtype)
    _fill_group_maxima(table, size, maxima)
    return maxima


@compile_parallel
def _fill_group_maxima(table: Any, size: int, maxima: Any) -> None:
    for group in prange(len(maxima)):
        first = group * size
        target, last = maxima[group], min(first + size, len(table)) - 1
        for c in range(len(target)):
            target[c] = -np.inf
        # Two rows at a time, as one would compile to masked stores, which are slow on AMD.
        for row in range(first, last + 1, 2):
            upper, lower = table[row], table[min(row + 1, last)]
            for c in range(len(target)):
                target[c] = max(max(target[c], upper[c]), lower[c])


@compile_parallel
def _collect_top_k(
    scores: Any, runs: Any, thresholds: Any, rows: Any, values: Any, thread_count: int
) -> None:
    """Only a run of rows whose maximum reaches the threshold is read a second time."""
    for thread in prange(thread_count):
        first, end = len(rows) * thread // thread_count, len(rows) * (thread + 1) // thread_count
        limits = thresholds[first:end]
        for run in range(len(runs)):
            maxima, start = runs[run, first:end], run * _ROWS_PER_RUN
            for c in range(len(limits)):
                if maxima[c] >= limits[c]:
                    column = first + c
                    for row in range(start, min(start + _ROWS_PER_RUN, len(scores))):
                        if scores[row, column] >= limits[c]:
                            _insert_sorted(rows[column], values[column], row, scores[row, column])


@compile_inline
def _insert_sorted(rows: Any, values: Any, row: int, value: Any) -> None:
    index = len(values) - 1
    if value > values[index]:
        while index and value > values[index - 1]:
            rows[index], values[index] = rows[index - 1], values[index - 1]
            index -= 1
        rows[index], values[index] = row, value
