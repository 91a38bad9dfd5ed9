"""Inner products of listed pairs of rows, without gathering a batch of rows into memory."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.compiled import compile_inline, compile_parallel, compile_serial, dot, prange
from arborec.kernels.indexing import Index
from arborec.kernels.intrinsics import CACHE_LINE, prefetch
from arborec.kernels.overriding import overridable
from arborec.kernels.sparse import SparseOperator
from arborec.kernels.transfers import to_device_index

_PREFETCH_DISTANCE = 8
_GATHER_CHUNK_ENTRIES = 1 << 24


@overridable
def compute_pair_dots(left: Tensor, right: Tensor, a: Index, b: Index) -> Tensor:
    """left[a[n]] · right[b[n]] for each n."""
    if not compiled.is_available(left):
        a, b = to_device_index(a, left), to_device_index(b, left)
        return _GatheredPairDots.apply(left, None if left is right else right, a, b)
    a, b = (np.require(rows, np.int64, ["C", "W"]) for rows in (a, b))  # one type to compile for
    for rows, table in ((a, left), (b, right)):  # a compiled loop would read past the end
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(table):
            raise IndexError(
                f"pair indices span {rows.min()} to {rows.max()}; they must be in [0, {len(table)})"
            )
    return _PairDots.apply(left.contiguous(), right.contiguous(), a, b)


class _GatheredPairDots(torch.autograd.Function):
    """Gathers a block of rows at a time, and keeps none. `right` is `None` if it is `left`."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, a, b)
        other, size = (
            left if right is None else right,
            max(_GATHER_CHUNK_ENTRIES // left.shape[1], 1),
        )
        dots = [
            left.index_select(0, i).mul_(other.index_select(0, j)).sum(dim=1)
            for i, j in zip(a.split(size), b.split(size), strict=True)
        ]
        return dots[0] if len(dots) == 1 else torch.cat(dots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        left, right, a, b = ctx.saved_tensors
        other, size = (
            left if right is None else right,
            max(_GATHER_CHUNK_ENTRIES // left.shape[1], 1),
        )
        left_grad = torch.zeros_like(left)
        other_grad = left_grad if right is None else torch.zeros_like(right)
        for i, j, scale in zip(*(x.split(size) for x in (a, b, grad[:, None])), strict=True):
            left_grad.index_add_(0, i, other.index_select(0, j).mul_(scale))
            other_grad.index_add_(0, j, left.index_select(0, i).mul_(scale))
        return left_grad, None if right is None else other_grad, None, None


@compile_inline
def _prefetch_row(table: Any, row: int) -> None:
    start = np.intp(table.ctypes.data) + row * table.strides[0]
    for line in range(start // CACHE_LINE * CACHE_LINE, start + table.strides[0], CACHE_LINE):
        prefetch(line)


@compile_parallel
def _pair_dots(left: Any, right: Any, a: np.ndarray, b: np.ndarray, out: Any) -> None:
    for n in prange(len(a)):
        upcoming = min(n + _PREFETCH_DISTANCE, len(a) - 1)
        _prefetch_row(left, a[upcoming])
        _prefetch_row(right, b[upcoming])
        out[n] = dot(left[a[n]], right[b[n]])


class _PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, a: np.ndarray, b: np.ndarray) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.pairs, ctx.one_table = (a, b), left is right
        out = left.new_empty(len(a))
        _pair_dots(left, right, a, b, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (left, right), (a, b) = ctx.saved_tensors, ctx.pairs
        weights = grad.contiguous().numpy()
        if ctx.one_table:
            return (
                _scatter_weighted_rows(weights, (a, b), (b, a), left, len(left)),
                None,
                None,
                None,
            )
        left_grad = _scatter_weighted_rows(weights, (a,), (b,), right, len(left))
        return left_grad, _scatter_weighted_rows(weights, (b,), (a,), left, len(right)), None, None


def _scatter_weighted_rows(
    weights: np.ndarray,
    targets: tuple[np.ndarray, ...],
    sources: tuple[np.ndarray, ...],
    table: Tensor,
    count: int,
) -> Tensor:
    """`count` rows, with weights[n] · table[sources[k][n]] added to row targets[k][n]."""
    arrays = _build_csr_arrays(weights, targets, sources, count)
    return SparseOperator(csr_array(arrays, (count, len(table)))).multiply_dense(table)


@compile_serial
def _build_csr_arrays(weights: Any, rows: Any, columns: Any, count: int) -> Any:
    """The arrays of a CSR matrix, by a counting sort. Repeats add up, so they may stay."""
    starts = np.zeros(count + 2, np.int32)
    for side in rows:
        for row in side:
            starts[np.uintp(row + 2)] += 1
    for row in range(1, len(starts)):
        starts[row] += starts[row - 1]
    values, indices = np.empty(starts[-1], weights.dtype), np.empty(starts[-1], np.int32)
    for k in range(len(rows)):
        for row, column, weight in zip(rows[k], columns[k], weights):  # noqa: B905
            index = np.uintp(starts[np.uintp(row + 1)])
            values[index], indices[index] = weight, column
            starts[np.uintp(row + 1)] += 1
    return values, indices, starts[:-1]
