"""Train, validation and test matrices over one index of users and items."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from arborec.datamodules.filters import FilterStep, InteractionFilter
from arborec.datamodules.history import History
from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import SPLIT_NAMES
from arborec.datamodules.times import format_time
from arborec.ids import ID_TYPE
lazy from arborec.evaluation.protocol import HeldOut

CANCELLED = "cancelled"
# Checkpoints store these names.
_MATRIX_FIELDS = (*SPLIT_NAMES, "dropped")
_METADATA_FIELDS = ("sources", "steps", "seen_are_candidates", "periods", "has_ratings")
_STRING_FIELDS = ("user_ids", "item_ids", "item_names")
_METADATA_KEY = "facts"
_CSR_ARRAYS = ("data", "indices", "indptr")


@dataclass(frozen=True, eq=False)
class Split:
    """Three (users, items) matrices of 1s, or of row counts where repeats are kept.

    Indices run over the ids in train, then those first seen in valid, then those only in test,
    so the ids that a model may know always form a leading block.
    """

    user_ids: pa.Array
    item_ids: pa.Array
    item_names: pa.Array | None
    train: csr_array
    valid: csr_array
    test: csr_array
    sources: tuple[str, ...] = ()
    steps: tuple[FilterStep, ...] = ()
    dropped: csr_array = None
    """The pairs that meet `--data.where`, but are in no split: (users, items), boolean."""
    seen_are_candidates: bool = False
    """Whether evaluation ranks a user's earlier items, instead of masking them."""
    counts_by_split: Mapping[str, InteractionCounts] | None = None
    """Row counts and times by split name; `None` if there are no merged repeats and no times.

    Under a split by time, the later rows of a train pair are counted in later splits. The key
    `CANCELLED` has negative counts, of the rows that a row of a later split cancels.
    """
    periods: tuple[tuple[float, float], ...] = ()
    """Under a split by time, the first and the last time of each split."""
    has_ratings: bool = False
    """Whether a rating, label or quantity column determined the positive rows."""
    buy_again_rule: tuple[float, float] | None = None
    """The rule that an earlier run selected on its validation rows."""
    history: History | None = None
    """The rows before filtering. Neither a checkpoint nor `model/` holds them."""

    def __post_init__(self) -> None:
        if self.dropped is None:
            object.__setattr__(self, "dropped", csr_array(self.train.shape, dtype=bool))

    @classmethod
    def from_rows(
        cls,
        row_filter: InteractionFilter,
        split_index: np.ndarray,
        counted: Interactions | None = None,
        cancelled: Interactions | None = None,
    ) -> Self:
        """Build a split from `row_filter.rows` and their `split_index`.

        `counted` holds those rows and their repeats, each with its split index. `cancelled` holds
        those of `counted` that a row of a later split cancels.
        """
        rows, masks = row_filter.rows, [split_index == index for index in range(len(SPLIT_NAMES))]
        users, user_index = _order_by_first_split(rows.user, len(rows.user_ids), masks)
        items, item_index = _order_by_first_split(rows.item, len(rows.item_ids), masks)

        def build_matrix(user: np.ndarray, item: np.ndarray) -> csr_array:
            entries = np.ones(len(user), np.float32), (user_index[user], item_index[item])
            matrix = csr_array(entries, (len(user_index), len(item_index)))
            matrix.resize(len(users), len(items))
            return matrix

        def count_rows(subset: Interactions) -> InteractionCounts:
            indices = user_index[subset.user], item_index[subset.item]
            return InteractionCounts.from_rows((len(users), len(items)), *indices, subset.time)

        train, valid, test = (build_matrix(rows.user[mask], rows.item[mask]) for mask in masks)
        dropped = counts = None
        if row_filter.dropped_pairs:
            dropped = build_matrix(*np.hstack(row_filter.dropped_pairs)).astype(bool)
            dropped = dropped > (train + valid + test).astype(bool)
        if counted is not None and counted.part is not None:
            counts = {
                name: count_rows(counted[counted.part == i]) for i, name in enumerate(SPLIT_NAMES)
            }
            if cancelled:
                cancelled_counts, last_times = count_rows(cancelled)
                counts[CANCELLED] = InteractionCounts(-cancelled_counts, last_times)
        names = None if rows.item_names is None else rows.item_names.take(items)
        ids, steps = (rows.user_ids.take(users), rows.item_ids.take(items)), row_filter.steps
        return cls(
            *ids, names, train, valid, test, steps=steps, dropped=dropped, counts_by_split=counts
        )

    def count_interactions(self, *split_names: str) -> InteractionCounts:
        """Return each pair's row count and last time, from the rows of `split_names` alone."""
        if self.counts_by_split and len(split_names) == 1:
            return self.counts_by_split[split_names[0]]
        counts = self.counts_by_split or {
            name: InteractionCounts(getattr(self, name), None) for name in split_names
        }
        if split_names == SPLIT_NAMES and CANCELLED in counts:
            split_names += (CANCELLED,)
        return InteractionCounts.merge_counts(
            [counts[name] for name in split_names], self.train.shape
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize to numeric arrays for a checkpoint. Strings are encoded as JSON bytes."""
        strings = {name: getattr(self, name) for name in _STRING_FIELDS}
        metadata = {name: array.to_pylist() for name, array in strings.items() if array is not None}
        metadata |= {name: getattr(self, name) for name in _METADATA_FIELDS}
        arrays = {
            f"{name}.{array}": getattr(getattr(self, name), array)
            for name, array in product(_MATRIX_FIELDS, _CSR_ARRAYS)
        }
        for name, (counts, last_times) in (self.counts_by_split or {}).items():
            arrays |= {f"{name}.counts.{array}": getattr(counts, array) for array in _CSR_ARRAYS}
            arrays |= {} if last_times is None else {f"{name}.last_times": last_times}
        arrays[_METADATA_KEY] = np.frombuffer(bytearray(json.dumps(metadata), "ascii"), np.uint8)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        fields = json.loads(arrays[_METADATA_KEY].tobytes())
        shape = len(fields["user_ids"]), len(fields["item_ids"])
        for name in _STRING_FIELDS:
            fields[name] = pa.array(fields[name], ID_TYPE) if name in fields else None

        def read_matrix(name: str) -> csr_array:
            return csr_array(tuple(arrays[f"{name}.{array}"] for array in _CSR_ARRAYS), shape)

        counts = {
            name: InteractionCounts(read_matrix(f"{name}.counts"), arrays.get(f"{name}.last_times"))
            for name in (*SPLIT_NAMES, CANCELLED)
            if f"{name}.counts.data" in arrays
        }
        fields |= {name: read_matrix(name) for name in _MATRIX_FIELDS}
        fields["periods"] = tuple(map(tuple, fields.get("periods", ())))
        fields["sources"] = tuple(fields["sources"])
        fields["steps"] = tuple(FilterStep(*step) for step in fields["steps"])
        return cls(**fields, counts_by_split=counts or None)

    def build_held_out(self, split_name: str, fitted: csr_array) -> HeldOut:
        """Return the evaluation targets and mask for a model that was fitted on `fitted`.

        Validation masks train, and test masks train and validation; a masked pair is no target.
        With `seen_are_candidates`, nothing is masked.
        """
        masked_splits = (
            () if self.seen_are_candidates else SPLIT_NAMES[: SPLIT_NAMES.index(split_name)]
        )
        empty = csr_array(self.train.shape, dtype=self.train.dtype)
        seen = sum((getattr(self, name) for name in masked_splits), empty)
        return HeldOut(getattr(self, split_name), seen, fitted)

    def format_summary(self) -> list[str]:
        """Return a line per filter step that dropped rows, and the periods of a split by time."""
        lines = [
            f"Dropped {step.dropped:,} of {step.dropped + step.row_count:,} rows: {step.name}"
            for step in self.steps
            if step.dropped
        ]
        return lines + self.format_periods()

    def format_periods(self) -> list[str]:
        """Return a line per entry of `periods`."""
        return [
            f"{name.capitalize()} runs from {format_time(start)} to {format_time(end)}"
            for name, (start, end) in zip(SPLIT_NAMES, self.periods, strict=False)
        ]

    def merge_splits(self, *split_names: str) -> csr_array:
        """Return the sum of the named matrices, sliced to the users and items that occur in it."""
        first, *others = (getattr(self, name) for name in split_names)
        union = sum(others, first)
        user_count, item_count = _get_occupied_shape(union)
        return union[:user_count, :item_count]

    def get_sizes(self) -> dict[str, int]:
        """Return the sizes, the counts of ids that train lacks, and of test pairs that it has."""
        user_count, item_count = self.train.shape
        train_user_count, train_item_count = _get_occupied_shape(self.train)
        return {
            "users": user_count,
            "items": item_count,
            **{name: int(getattr(self, name).data.sum(dtype=np.float64)) for name in SPLIT_NAMES},
            "users_not_in_train": user_count - train_user_count,
            "items_not_in_train": item_count - train_item_count,
            "test_pairs_in_train": int(self.train.multiply(self.test).nnz),
        }

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids and the three matrices."""
        return self._compute_fingerprint(self.user_ids, self.item_ids)

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a run used this split. Format 1 kept the `.0` of ids written as floats."""
        id_variants = (
            (ids, pc.replace_substring_regex(ids, r"^-?\d+$", r"\0.0"))
            for ids in (self.user_ids, self.item_ids)
        )
        return stored == self.fingerprint or any(
            stored == self._compute_fingerprint(*ids) for ids in product(*id_variants)
        )

    def _compute_fingerprint(self, user_ids: pa.Array, item_ids: pa.Array) -> str:
        digest = hashlib.sha256(np.array(self.train.shape, "<i8").tobytes())
        for ids in (user_ids, item_ids):
            digest.update(pc.binary_length(ids).to_numpy().astype("<i8").tobytes())
            digest.update("".join(ids.to_pylist()).encode())
        for matrix in (self.train, self.valid, self.test):
            for array in (matrix.indptr, matrix.indices, matrix.data):
                digest.update(array.astype("<i4").tobytes())
        return digest.hexdigest()[:16]


def format_sizes(sizes: dict[str, int]) -> str:
    template = "{users:,} users, {items:,} items; train {train:,}, valid {valid:,}, test {test:,}"
    return template.format(**sizes)


def _order_by_first_split(
    node: np.ndarray, node_count: int, masks: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that occur, ordered by their first split, and each node's new index."""
    first_split = np.full(node_count, len(masks), np.int8)
    for index in reversed(range(len(masks))):
        first_split[node[masks[index]]] = index
    order = np.argsort(first_split, kind="stable")
    return order[: np.count_nonzero(first_split < len(masks))], np.argsort(order).astype(np.int32)


def _get_occupied_shape(matrix: csr_array) -> tuple[int, int]:
    """Return the shape of the smallest leading block that holds every entry."""
    return int(np.searchsorted(matrix.indptr, matrix.nnz)), int(matrix.indices.max(initial=-1)) + 1
