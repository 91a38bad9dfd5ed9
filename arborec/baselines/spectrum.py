"""The leading eigenvectors of P = QᵀQ, which are the leading right singular vectors of Q.

`torch.svd_lowrank` orthonormalises after every product, and needs dozens of them on the flat
spectrum of a sparse graph. Here a Chebyshev polynomial separates the eigenvalues far faster,
so there are only a few QR decompositions.
"""

import math

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.baselines.device import TorchBackend
from arborec.kernels import full_precision
from arborec.kernels.dense import matmul_transposed
from arborec.serving.scorers import ItemOperator, normalize_interactions

_TOTAL_DEGREE = 16
# With more amplification between two QR decompositions, float32 loses the smaller eigenvectors.
_MAX_AMPLIFICATION = 1e10
_COLUMN_CHUNK_SIZE = 64
_MIN_EIGENVALUE = 1e-5


def get_basis_width(rank: int, item_count: int) -> int:
    """Return `rank` plus the oversampling that lets the last eigenvectors converge."""
    return min(rank + max(rank // 4, 32), item_count)


def compute_leading_eigenvectors(
    interactions: csr_array, rank: int, backend: TorchBackend
) -> np.ndarray:
    """Return (items, rank), by descending eigenvalue, or fewer columns if P has a lower rank."""
    operator, item_count = ItemOperator(interactions, backend), interactions.shape[1]
    shape = item_count, get_basis_width(rank, item_count)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(shape, generator=generator).to(backend.device)
    # The filter damps eigenvalues up to `cutoff`, which starts at the mean eigenvalue.
    cutoff = float(normalize_interactions(interactions).power(2).sum()) / item_count
    total_degree = 0
    while total_degree < _TOTAL_DEGREE:
        cutoff = min(max(cutoff, 1e-3), 0.9)
        degree = min(int(math.acosh(_MAX_AMPLIFICATION) / math.acosh(2 / cutoff - 1)), 8)
        for columns in basis.split(_COLUMN_CHUNK_SIZE, dim=1):
            columns[:] = _apply_chebyshev_filter(operator, columns.contiguous(), degree, cutoff)
        basis = torch.linalg.qr(basis).Q.contiguous()
        image = torch.cat(
            [operator.multiply_dense(x) for x in basis.split(_COLUMN_CHUNK_SIZE, dim=1)], dim=1
        )
        with full_precision(basis):
            eigenvalues, rotation = torch.linalg.eigh(matmul_transposed(basis, image).double())
        basis = backend.compute_inner_products(basis, rotation.flip(1).T.float())
        cutoff, total_degree = float(eigenvalues[0]), total_degree + degree
    column_count = min(rank, int((eigenvalues > _MIN_EIGENVALUE).sum()))
    return basis[:, :column_count].contiguous().cpu().numpy()


def _apply_chebyshev_filter(
    operator: ItemOperator, x: Tensor, degree: int, cutoff: float
) -> Tensor:
    """Return T_degree(2P/cutoff − I) · x. T is within ±1 up to `cutoff`, and grows fast above."""
    previous, x = x, operator.multiply_dense(x).mul_(2 / cutoff).sub_(x)
    for _ in range(degree - 1):
        previous, x = x, operator.multiply_dense(x).mul_(4 / cutoff).sub_(x, alpha=2).sub_(previous)
    return x
