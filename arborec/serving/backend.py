"""The array operations that scorers need, in NumPy.

`arborec.baselines.device` overrides them in PyTorch, so each scorer is written once for both.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from arborec.threads import BLOCK_WIDTH
lazy from arborec.serving.wide_product import multiply_sparse_dense

Array = Any
"""A NumPy array, or a tensor on a backend's device."""

# Below either threshold, compiling the sparse product takes longer than it saves.
_COMPILE_NNZ_THRESHOLD = 500_000
_COMPILE_COLUMN_THRESHOLD = 48
_CACHE_BYTES = 1 << 22
_TRANSPOSE_CHUNK_SIZE = 256


class Backend:
    def to_array(self, values: np.ndarray) -> Array:
        """Convert `values` to float32. The result may share memory with `values`."""
        return np.asarray(values, np.float32)

    def compute_inner_products(self, a: Array, b: Array) -> Array:
        """Return a · bᵀ."""
        return a @ b.T

    def build_inner_product(self, embeddings: np.ndarray) -> Callable[[Array], Array]:
        """Return the function a ↦ a · embeddingsᵀ.

        A single query is memory-bound, and BLAS reads a transposed copy twice as fast.
        """
        rows = self.to_array(embeddings)
        if not isinstance(rows, np.ndarray) or rows.nbytes <= _CACHE_BYTES:
            return lambda a: self.compute_inner_products(a, rows)
        get_columns = cache(lambda: self.transpose_matrix(rows))
        return lambda a: a @ (get_columns() if len(a) == 1 else rows.T)

    def transpose_matrix(self, x: Array) -> Array:
        """Return xᵀ. A NumPy array is copied, in chunks that fit in the CPU cache."""
        if not isinstance(x, np.ndarray) or min(x.shape) <= 1:
            return x.T
        out = np.empty(x.shape[::-1], x.dtype)
        source, target = (x, out) if len(x) > len(out) else (x.T, out.T)
        for rows in _split_range(len(source), _TRANSPOSE_CHUNK_SIZE):
            target[:, rows] = source[rows].T
        return out

    def add_transposed(self, total: Array, x: Array) -> None:
        """Compute total += xᵀ, for an `x` with more rows than columns."""
        is_chunked = isinstance(x, np.ndarray) and x.shape[1] > 1
        for rows in _split_range(len(x), _TRANSPOSE_CHUNK_SIZE if is_chunked else len(x)):
            total[:, rows] += x[rows].T

    def split_batch(self, query_count: int, node_count: int) -> list[slice]:
        """Return the slices of a batch that go through sparse products together.

        Each query of a slice needs a dense vector of `node_count` entries.
        """
        return _split_range(query_count, BLOCK_WIDTH)

    def build_left_product(self, matrix: csr_array) -> Callable[[Array], Array]:
        """Return the function x ↦ matrix · x, for a dense x."""

        def multiply_dense(x: np.ndarray) -> np.ndarray:
            if matrix.nnz < _COMPILE_NNZ_THRESHOLD or x.shape[1] < _COMPILE_COLUMN_THRESHOLD:
                return matrix @ x
            return multiply_sparse_dense(matrix, x)

        return multiply_dense

    def build_right_product(self, matrix: csr_array) -> Callable[[csr_array], Array]:
        """Return the function x ↦ x · matrix, for a sparse x. Its result is dense."""
        return lambda x: (x @ matrix).toarray()


def _split_range(length: int, chunk_size: int) -> list[slice]:
    return [slice(start, start + chunk_size) for start in range(0, length, max(chunk_size, 1))]


NUMPY_BACKEND = Backend()
