"""Row filters, and the record of what each step dropped."""

from typing import NamedTuple

import numpy as np

from arborec.datamodules.history import History
from arborec.datamodules.interactions import Interactions
from arborec.errors import ArborecError


class FilterStep(NamedTuple):
    """The counts that remain after a filter, and the number of rows that it dropped."""

    name: str
    user_count: int
    item_count: int
    row_count: int
    dropped: int


class InteractionFilter:
    """Applies row masks in sequence, and records each as a `FilterStep`."""

    history: History
    """The rows before the rating filter."""

    def __init__(
        self, rows: Interactions, missing_id_count: int, allow_empty: bool = False
    ) -> None:
        self.rows, self.allow_empty = rows, allow_empty
        self.steps: tuple[FilterStep, ...] = ()
        self.dropped_pairs: tuple[np.ndarray, ...] = ()
        """Per step, the user and item indices of the dropped rows: (2, rows)."""
        self.has_ratings = rows.rating is not None
        self._record_step("no user or no item", missing_id_count)

    def apply_mask(self, step_name: str, is_kept: np.ndarray) -> None:
        self.replace_rows(step_name, self.rows if is_kept.all() else self.rows[is_kept], ~is_kept)

    def replace_rows(self, step_name: str, rows: Interactions, is_dropped: np.ndarray) -> None:
        """Continue with `rows`. `is_dropped` marks the current rows that they may lack."""
        if not (len(rows) or self.allow_empty):
            previous = self.steps[-1]
            raise ArborecError(
                f"nothing is left after the step '{step_name}'; before it there were "
                f"{previous.user_count:,} users, {previous.item_count:,} items and "
                f"{previous.row_count:,} rows. Relax that filter, or check the column that it reads"
            )
        if is_dropped.any():
            pairs = np.stack([self.rows.user[is_dropped], self.rows.item[is_dropped]])
            self.dropped_pairs += (pairs,)
        dropped_count, self.rows = len(self.rows) - len(rows), rows
        self._record_step(step_name, dropped_count)

    def _record_step(self, name: str, dropped_count: int) -> None:
        user_count, item_count = (
            int(np.count_nonzero(np.bincount(node))) for node in (self.rows.user, self.rows.item)
        )
        self.steps += (FilterStep(name, user_count, item_count, len(self.rows), dropped_count),)


def compute_k_core_mask(rows: Interactions, k: int) -> np.ndarray:
    """Return a mask of the largest set of rows in which every user and item has degree >= `k`."""
    trackers = [_DegreeTracker(rows.user), _DegreeTracker(rows.item)]
    is_kept = np.ones(len(rows), bool)
    removed = np.flatnonzero(~(has_min_degree(rows.user, k) & has_min_degree(rows.item, k)))
    # An iteration visits only the removed rows, so the cost does not grow with the iteration count.
    while len(removed):
        is_kept[removed] = False
        candidates = np.concatenate([tracker.remove_rows(removed, k) for tracker in trackers])
        removed = np.unique(candidates[is_kept[candidates]])
    return is_kept


class _DegreeTracker:
    """The remaining degree of each node of one type, user or item."""

    def __init__(self, node: np.ndarray) -> None:
        self.node = node
        self.initial_degree = np.bincount(node)
        self.degree = self.initial_degree.copy()
        self.end_offsets = np.cumsum(self.initial_degree)
        self.rows_by_node = np.argsort(node)

    def remove_rows(self, rows: np.ndarray, k: int) -> np.ndarray:
        """Remove `rows`, and return all rows of the nodes whose degree falls to 1 ... `k` - 1."""
        nodes, removed_counts = np.unique(self.node[rows], return_counts=True)
        self.degree[nodes] -= removed_counts
        nodes_below_k = nodes[(self.degree[nodes] > 0) & (self.degree[nodes] < k)]
        row_counts = self.initial_degree[nodes_below_k]
        offsets = np.repeat(self.end_offsets[nodes_below_k] - np.cumsum(row_counts), row_counts)
        return self.rows_by_node[offsets + np.arange(len(offsets))]


def has_min_degree(
    node: np.ndarray, min_degree: int, is_counted: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the rows whose `node` has `min_degree` rows, among those `is_counted`."""
    return (np.bincount(node, is_counted) >= min_degree)[node]
