"""The row count and last time of each user-item pair, which a binary matrix does not hold."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array


class InteractionCounts(NamedTuple):
    counts: csr_array
    """The row count of each pair: (users, items), float32, with sorted indices."""
    last_times: np.ndarray | None
    """Each pair's latest time, or NaN: (counts.nnz,), float64. Dates are Unix seconds."""

    @classmethod
    def from_rows(
        cls,
        shape: tuple[int, int],
        user: np.ndarray,
        item: np.ndarray,
        time: np.ndarray | None = None,
        count: np.ndarray | None = None,
    ) -> Self:
        """Aggregate rows in any order. `count` defaults to 1. Pairs that sum to 0 are omitted."""
        pairs = user.astype(np.int64) << 32 | item
        order = np.argsort(pairs, kind="stable")  # Fast on nearly sorted rows.
        starts = np.flatnonzero(np.diff(pairs[order], prepend=-1))
        count = np.ones(len(order), np.float32) if count is None else count[order]
        sums = np.add.reduceat(count, starts)
        is_nonzero = sums != 0
        last_times = None if time is None else np.fmax.reduceat(time[order], starts)[is_nonzero]
        first_rows = order[starts[is_nonzero]]
        indptr = np.bincount(user[first_rows] + 1, minlength=shape[0] + 1).cumsum(dtype=np.int32)
        counts = csr_array((sums[is_nonzero], item[first_rows].astype(np.int32), indptr), shape)
        return cls(counts, last_times)

    @classmethod
    def merge_counts(cls, terms: Sequence[Self], shape: tuple[int, int]) -> Self:
        """Sum the counts of `terms`, and take the latest times if every term has times."""
        matrices = [term.counts.tocoo() for term in terms]
        columns = zip(*((matrix.row, matrix.col, matrix.data) for matrix in matrices), strict=True)
        user, item, count = map(np.concatenate, columns)
        times = [term.last_times for term in terms if term.last_times is not None]
        time = np.concatenate(times) if len(times) == len(terms) else None
        return cls.from_rows(shape, user, item, time, count)
