"""A sparse-dense product for a batch of queries, compiled by Numba.

SciPy's loop does not use SIMD instructions. This one adds the same terms in the same order. It
takes a second to compile, so only large requests import it.
"""

import numba
import numpy as np
from scipy.sparse import csr_array

from arborec.threads import BLOCK_WIDTH


def multiply_sparse_dense(matrix: csr_array, x: np.ndarray) -> np.ndarray:
    """Return `matrix @ x` in float32: (m, n) @ (n, batch_size)."""
    csr_arrays = matrix.indptr, matrix.indices, matrix.data
    out = np.empty((matrix.shape[0], x.shape[1]), np.float32)
    if x.shape[1] == BLOCK_WIDTH and x.flags.c_contiguous:
        _multiply_block(*csr_arrays, x, out)
        return out
    block = np.zeros((matrix.shape[1], BLOCK_WIDTH), np.float32)
    for start in range(0, x.shape[1], BLOCK_WIDTH):
        columns = x[:, start : start + BLOCK_WIDTH]
        block[:, : columns.shape[1]] = columns
        _multiply_block(*csr_arrays, block, out[:, start : start + BLOCK_WIDTH])
    return out


@numba.njit(nogil=True)
def _multiply_block(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """`x` is (n, BLOCK_WIDTH). `out` is (m, at most BLOCK_WIDTH)."""
    total = np.empty(BLOCK_WIDTH, np.float32)
    for row in range(len(out)):
        total[:] = 0
        entry, end = indptr[row], indptr[row + 1]
        while entry + 4 <= end:  # Unrolled, so that the loads of four rows of `x` overlap.
            i, j, k, m = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
            a, b, c, d = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
            for n in range(BLOCK_WIDTH):
                total[n] = total[n] + a * x[i, n] + b * x[j, n] + c * x[k, n] + d * x[m, n]
            entry += 4
        for remaining_entry in range(entry, end):
            i, a = indices[remaining_entry], values[remaining_entry]
            for n in range(BLOCK_WIDTH):
                total[n] += a * x[i, n]
        for n in range(out.shape[1]):
            out[row, n] = total[n]
