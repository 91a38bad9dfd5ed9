"""Reading rows by index, and finding the distinct values of an index."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.overriding import overridable
from arborec.kernels.transfers import to_device_index

Index = Tensor | np.ndarray
"""Row indices. A NumPy array is uploaded when it indexes a tensor on a GPU."""


class DistinctIndices(NamedTuple):
    """The distinct values of an index. With static shapes, other values pad them."""

    indices: Tensor
    """(size,), with no value twice."""
    counts: Tensor
    """(size,): how often each value occurs, as a float; 0 for padding."""
    mask: Tensor | None
    """(size,): 1, or 0 for padding. `None` if there is no padding."""


@overridable
def take(table: Tensor, rows: Index | None) -> Tensor:
    """`table[rows]`, whose backward pass repeats bit for bit on a CPU. `None` is every row."""
    return table if rows is None else table.index_select(0, to_device_index(rows, table))


@overridable
def gather_rows(table: Tensor, rows: Index | None) -> Tensor:
    """`take`, but always whole rows in an ordinary tensor, even if devices share the table."""
    return take(table, rows)


def find_distinct(indices: Tensor, bound: int, dtype: torch.dtype) -> DistinctIndices:
    """Find the distinct `indices`, all below `bound`: exactly, or padded to a static size."""
    if compiled.is_available(indices):
        values, counts = map(torch.from_numpy, np.unique(indices.numpy(), return_counts=True))
        return DistinctIndices(values, counts.to(dtype), None)
    ones = indices.new_ones(len(indices), dtype=dtype)
    histogram = ones.new_zeros(bound).index_add_(0, indices, ones)
    counts, values = histogram.topk(min(len(indices), bound), sorted=False)
    return DistinctIndices(values, counts, counts.sign())


@overridable
def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return `value`, and pass its gradient unchanged to `source`, which has the same shape."""
    return _StraightThrough.apply(value.detach(), source)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
