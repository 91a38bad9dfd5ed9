"""Nearest items by co-occurrence, without a dense (items, items) array."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array

from arborec.baselines.device import TorchBackend
from arborec.graph import Graph

MAX_HISTORY_LENGTH = 5000
_MAX_BLOCK_ENTRIES = 1 << 24

# For each item, the column indices and values of its largest entries, in descending order.
NeighbourRows = Iterator[tuple[np.ndarray, np.ndarray]]


def find_nearest_items(
    graph: Graph,
    row_scale: np.ndarray,
    column_scale: np.ndarray,
    k: int,
    include_self: bool,
    device: torch.device | str = "cpu",
) -> csr_array:
    """Return the k largest entries in each row of diag(row_scale) · RᵀR · diag(column_scale).

    Each row is stored in descending order. `include_self` lets an item be its own neighbour.
    """
    matrix, backend = subsample_long_histories(graph.interactions), TorchBackend(device)
    if backend.device.type == "cpu":
        neighbour_rows = _find_neighbours_sparse(matrix, column_scale, k, include_self)
    else:
        neighbour_rows = _find_neighbours_dense(matrix, column_scale, k, include_self, backend)
    columns, values = [], []
    for scale, (item_indices, weights) in zip(row_scale, neighbour_rows, strict=True):
        columns.append(item_indices[weights > 0].astype(np.int32))
        values.append((scale * weights[weights > 0]).astype(np.float32))
    row_offsets = np.cumsum([0, *map(len, columns)])
    row_offsets = row_offsets.astype(np.int32) if row_offsets[-1] < 2**31 else row_offsets
    return csr_array(
        (np.concatenate(values), np.concatenate(columns), row_offsets), (graph.items,) * 2
    )


def subsample_long_histories(interactions: csr_array) -> csr_array:
    """Subsample each history to 5,000 items, as the cost is quadratic in its length."""
    matrix, generator = interactions.copy(), np.random.RandomState(0)
    for user in np.flatnonzero(np.diff(matrix.indptr) > MAX_HISTORY_LENGTH):
        entries = np.arange(matrix.indptr[user], matrix.indptr[user + 1])
        matrix.data[generator.permutation(entries)[MAX_HISTORY_LENGTH:]] = 0
    matrix.eliminate_zeros()
    return matrix


def _find_neighbours_sparse(
    matrix: csr_array, scale: np.ndarray, k: int, include_self: bool
) -> NeighbourRows:
    """The CPU path, which visits only the item pairs that have a user in common."""
    item_rows, item_count = matrix.T.tocsr(), matrix.shape[1]
    block_size = max(_MAX_BLOCK_ENTRIES // item_count, 256)
    for start in range(0, item_count, block_size):
        block = item_rows[start : start + block_size] @ matrix
        row_ends = block.indptr[1:-1]
        rows = zip(np.split(block.indices, row_ends), np.split(block.data, row_ends), strict=True)
        for item, (item_indices, co_counts) in enumerate(rows, start):
            weights = co_counts * scale[item_indices] * (include_self | (item_indices != item))
            top = np.argpartition(-weights, min(k, len(weights)) - 1)[:k]
            top = top[np.argsort(-weights[top])]
            yield item_indices[top], weights[top]


def _find_neighbours_dense(
    matrix: csr_array, scale: np.ndarray, k: int, include_self: bool, backend: TorchBackend
) -> NeighbourRows:
    scales = backend.to_array(scale)
    for start, block in iter_gram_blocks(matrix, matrix, backend):
        block = block * scales
        if not include_self:
            block.diagonal(start).zero_()
        top = block.topk(min(k, block.shape[1]))
        yield from zip(top.indices.cpu().numpy(), top.values.cpu().numpy(), strict=True)


def iter_gram_blocks(
    left: csr_array, right: csr_array, backend: TorchBackend
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield leftᵀ · right in dense row blocks, each with the index of its first row."""
    item_rows, multiply = left.T.tocsr(), backend.build_left_product(right.T.tocsr())
    max_size = 256 if max(left.shape) * 256 < 4 * _MAX_BLOCK_ENTRIES else 64
    block_size = backend.get_block_size(sum(left.shape), max_size)
    for start in range(0, left.shape[1], block_size):
        yield start, multiply(backend.to_dense(item_rows[start : start + block_size].T)).T
