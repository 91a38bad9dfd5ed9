"""Products of a fixed sparse matrix with a dense one, forward and backward."""

import itertools
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.indexing import Index, take
from arborec.kernels.overriding import overridable
from arborec.kernels.products import Product, select_product
from arborec.kernels.transfers import to_device_index

# An argument of a `torch.library` operator cannot be a Python object, so it is a key of this table.
_OPERATORS: WeakValueDictionary[int, SparseOperator] = WeakValueDictionary()
_OPERATOR_KEYS = itertools.count()


class SparseOperator:
    """A constant matrix. It follows its operand's device and precision, so it is no buffer."""

    def __init__(self, matrix: csr_array, symmetric: bool = False) -> None:
        self.matrix, self.row_count = matrix, int(matrix.shape[0])
        self._symmetric = symmetric
        self._products: dict[tuple[torch.device, torch.dtype, bool], Product] = {}
        self.key = next(_OPERATOR_KEYS)
        _OPERATORS[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseOperator, (self.matrix, self._symmetric)

    @cached_property
    def _transpose(self) -> SparseOperator:
        return SparseOperator(self.matrix.T.tocsr())

    def multiply_dense(self, x: Tensor) -> Tensor:
        key = (x.device, x.dtype, torch.are_deterministic_algorithms_enabled())
        if key not in self._products:
            with torch.inference_mode(False):  # what evaluation caches, training reuses
                self._products[key] = select_product(self.matrix, x)
        return self._products[key](x)

    def multiply_transposed(self, x: Tensor) -> Tensor:
        return (self if self._symmetric else self._transpose).multiply_dense(x)

    def select_rows(self, rows: np.ndarray) -> SparseOperator:
        """Return an operator with a copy of these rows, for repeated use."""
        return SparseOperator(self.matrix[rows])

    def select_rows_for_step(self, rows: np.ndarray, like: Tensor) -> Operator:
        """Return an operator for these rows, copied only if they hold under half the entries."""
        starts, half = self.matrix.indptr, self.matrix.nnz / 2
        if compiled.is_available(like) and np.sum(starts[rows + 1] - starts[rows]) < half:
            return self.select_rows(rows)
        return _RowSelection(self, rows)


class _RowSelection:
    """Rows of an operator, read from the whole product."""

    def __init__(self, full_operator: SparseOperator, rows: np.ndarray) -> None:
        self.full_operator, self.rows = full_operator, rows

    def multiply_dense(self, x: Tensor) -> Tensor:
        return take(self.full_operator.multiply_dense(x), self.rows)

    def multiply_transposed(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self.full_operator.matrix.shape[0], x.shape[1])
        return self.full_operator.multiply_transposed(
            padded.index_copy_(0, to_device_index(self.rows, x), x)
        )


Operator = SparseOperator | _RowSelection


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: Operator, *row_sets: Index) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.operator, ctx.shape = operator, x.shape
        ctx.row_sets = [to_device_index(rows, x) for rows in row_sets]
        return operator.multiply_dense(x), *(x.index_select(0, rows) for rows in ctx.row_sets)

    @staticmethod
    def backward(ctx: Any, product_grad: Tensor | None, *row_grads: Tensor | None) -> Any:
        total = None if product_grad is None else ctx.operator.multiply_transposed(product_grad)
        for rows, grad in zip(ctx.row_sets, row_grads, strict=True):
            if grad is not None:
                total = grad.new_zeros(ctx.shape) if total is None else total
                # A column slice of a concatenation would take a CPU kernel three times as slow.
                total.index_add_(0, rows, grad.contiguous())
        return total, None, *(None for _ in row_grads)


@torch.library.custom_op("arborec::sparse_product", mutates_args=())
def _sparse_product(x: Tensor, key: int, transpose: bool, row_count: int) -> Tensor:
    """The product as `torch.compile` sees it. Its backward pass uses the stored transpose."""
    return (
        _OPERATORS[key].multiply_transposed(x) if transpose else _OPERATORS[key].multiply_dense(x)
    )


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, key, transpose, _ = inputs
    ctx.arguments = key, not transpose, x.shape[0]


_sparse_product.register_fake(lambda x, key, transpose, count: x.new_empty(count, x.shape[1]))
_sparse_product.register_autograd(
    lambda ctx, grad: (_sparse_product(grad, *ctx.arguments), None, None, None),
    setup_context=_save_operator,
)


@overridable
def spmm(operator: Operator, x: Tensor, *row_sets: Index | None) -> tuple[Tensor, ...]:
    """`operator · x`, followed by `x[rows]` for each set of distinct rows (`None` is every row).

    Taking the rows here lets their gradients join the product's in place.
    """
    if torch.compiler.is_compiling() and isinstance(operator, SparseOperator):
        product = _sparse_product(x, operator.key, False, operator.row_count)
        return product, *(take(x, rows) for rows in row_sets)
    product, *taken = _Spmm.apply(x, operator, *(r for r in row_sets if r is not None))
    return product, *(x if rows is None else taken.pop(0) for rows in row_sets)
