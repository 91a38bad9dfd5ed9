"""Masking of seen items, shared by top-k selection on the host and on a GPU."""

import numpy as np
from scipy.sparse import csr_array

NO_ITEM = -1


def get_nonzero_indices(matrix: csr_array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the entries in the first `width` columns."""
    row = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    column = matrix.indices.astype(np.int64)
    within = column < width
    return row[within], column[within]
