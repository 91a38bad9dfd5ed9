"""User-item interactions, with ids encoded as indices."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

log = logging.getLogger("arborec")

# Maximum fraction of rows whose name differs from their item's most frequent name.
_MAX_CONFLICT_FRACTION = 0.3
_MIN_NAMES_PER_ITEM = 1.1


@dataclass(frozen=True)
class Interactions:
    """Parallel arrays of shape (rows,). `user` and `item` index `user_ids` and `item_ids`.

    `rating` and `time` are NaN in rows that have none.
    """

    user_ids: pa.Array
    item_ids: pa.Array
    item_names: pa.Array | None
    user: np.ndarray
    item: np.ndarray
    rating: np.ndarray | None = None
    time: np.ndarray | None = None
    part: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Encode the ids of a table whose columns are named by role."""
        user_ids, user = _encode_ids(table["user"])
        item_ids, item = _encode_ids(table["item"])
        roles = table.column_names
        names = _select_item_names(item, table["name"]) if "name" in roles else None
        optional_roles = (role for role in ("rating", "time", "part") if role in roles)
        arrays = {role: table[role].to_numpy() for role in optional_roles}
        return cls(user_ids, item_ids, names, user, item, **arrays)

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, rows: np.ndarray) -> Self:
        arrays = {name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)

    def compute_pair_keys(self) -> np.ndarray:
        """Return an int64 key per row that identifies its pair, and sorts by user, then item."""
        return self.user.astype(np.int64) << 32 | self.item

    def sort_rows(self, by_time: bool = True) -> Self:
        """Sort by user, item, split and time, so that the result is independent of file order."""
        pairs = self.compute_pair_keys()
        order = np.argsort(pairs)
        if keys := [key for key in (self.time if by_time else None, self.part) if key is not None]:
            # Sorting by several keys is slow, and only the rows of repeated pairs need it.
            equals_next = np.diff(pairs[order]) == 0
            is_repeated = np.r_[equals_next, False] | np.r_[False, equals_next]
            rows = order[is_repeated]
            order[is_repeated] = rows[np.lexsort([key[rows] for key in (*keys, pairs)])]
        return self[order]

    def find_first_occurrences(self) -> np.ndarray:
        """Return a mask of each pair's first row. The rows must be sorted."""
        return np.diff(self.compute_pair_keys(), prepend=-1) != 0


def _encode_ids(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct ids, shortest first so that 9 precedes 10, and each row's index."""
    encoded = column.dictionary_encode().combine_chunks()
    ids = encoded.dictionary
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]).to_numpy()
    return ids.take(order), np.argsort(order).astype(np.int32)[encoded.indices.to_numpy()]


def _select_item_names(item: np.ndarray, names: pa.ChunkedArray) -> pa.Array | None:
    """Return each item's most frequent name, or None if the column does not describe items."""
    rows = pa.table({"item": item, "name": names}).drop_null()
    counts = rows.group_by(["item", "name"]).aggregate([([], "count_all")])
    sort_keys = [("item", "ascending"), ("count_all", "descending"), ("name", "ascending")]
    counts = counts.sort_by(sort_keys)
    if not len(counts):
        return None
    modes = counts.filter(np.diff(counts["item"].to_numpy(), prepend=-1) != 0)
    conflict_count = len(rows) - pc.sum(modes["count_all"]).as_py()
    # An item's first row cannot conflict, so it is excluded from the denominator.
    conflict_fraction = conflict_count / max(len(rows) - len(modes), 1)
    names_per_item = len(counts) / len(modes)
    if conflict_fraction > _MAX_CONFLICT_FRACTION and names_per_item > _MIN_NAMES_PER_ITEM:
        log.warning(
            "The name column is ignored: %.0f%% of its rows conflict with their item's most "
            "frequent name. Pass --data.name with the column of item names, or with `ignore`.",
            100 * conflict_fraction,
        )
        return None
    indices = pc.index_in(pa.array(np.arange(item.max() + 1, dtype=item.dtype)), modes["item"])
    return modes["name"].take(indices).combine_chunks()
