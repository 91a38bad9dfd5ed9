"""Ways to multiply a CSR matrix by a dense one, and the choice among them."""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.compiled import compile_parallel, prange
from arborec.kernels.dense import full_precision
from arborec.kernels.intrinsics import CACHE_LINE, add_scaled, allocate_on_stack, prefetch
from arborec.kernels.memory import allocate_table
from arborec.kernels.transfers import to_device

Product = Callable[[Tensor], Tensor]

# With fewer entries the rows stay in cache, and compiling for their width gains nothing.
_COMPILE_THRESHOLD = 200_000
# The sum of a wider row is far from fitting in registers, and PyTorch's bags are faster.
_MAX_STREAMED_WIDTH = 256
_ROW_CHUNK_SIZE = 128
_PREFETCH_DISTANCE = 40


def select_product(matrix: csr_array, like: Tensor) -> Product:
    if like.is_meta:  # it has no sparse product, and only shapes matter there
        return lambda x: x.new_empty(matrix.shape[0], x.shape[1])
    if not compiled.is_available(like):
        # cuSPARSE may sum a row in any order; `embedding_bag` is deterministic.
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return (build_bag_product if is_deterministic else build_csr_product)(matrix, like)
    return (build_streamed_product if matrix.nnz >= _COMPILE_THRESHOLD else build_bag_product)(
        matrix, like
    )


def build_csr_product(matrix: csr_array, like: Tensor) -> Product:
    """The product by the device's sparse library."""
    starts, columns, values = _upload_csr_arrays(matrix, like)
    with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
        tensor = torch.sparse_csr_tensor(starts, columns, values, matrix.shape)
    return full_precision(like)(lambda x: tensor @ x)


def build_bag_product(matrix: csr_array, like: Tensor) -> Product:
    """The product as weighted bags of rows, which is PyTorch's fastest on a CPU."""
    return partial(_multiply_by_bags, *_upload_csr_arrays(matrix, like))


def _multiply_by_bags(starts: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    return F.embedding_bag(
        columns,
        x.detach().contiguous(),  # `requires_grad` would select a slower kernel
        starts,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


def build_streamed_product(matrix: csr_array, like: Tensor) -> Product:
    """The product by a compiled loop, for tables that outgrow the cache."""
    starts, columns, values = _upload_csr_arrays(matrix, like)

    def multiply_dense(x: Tensor) -> Tensor:
        if len(x) != matrix.shape[1]:  # the loop would read past the end
            raise IndexError(
                f"x has {len(x)} rows; it must have one per matrix column ({matrix.shape[1]})"
            )
        if x.shape[1] > _MAX_STREAMED_WIDTH:
            return _multiply_by_bags(starts, columns, values, x)
        out = allocate_table(x, matrix.shape[0])
        product_kernel = _compile_product_kernel(x.shape[1], x.shape[1] * x.element_size())
        product_kernel(starts, columns, values, x.contiguous(), out, torch.get_num_threads())
        return out

    return multiply_dense


def _upload_csr_arrays(matrix: csr_array, like: Tensor) -> list[Tensor]:
    return [to_device(array, like) for array in (matrix.indptr, matrix.indices, matrix.data)]


@cache
def _compile_product_kernel(width: int, row_bytes: int) -> Callable[..., None]:
    """A loop for one width, as a constant width lets a row's sum stay in registers.

    Threads take chunks of rows round-robin, which balances hubs and keeps them on one side.
    """
    # Rows that do not start on a cache line can reach into one more.
    prefetch_bytes = row_bytes + CACHE_LINE - math.gcd(row_bytes, CACHE_LINE)

    @compile_parallel
    def product_kernel(
        starts: Any, columns: Any, values: Any, x: Any, out: Any, threads: int
    ) -> None:
        for thread in prange(threads):
            total, table, last = (
                allocate_on_stack(x, width),
                np.intp(x.ctypes.data),
                len(columns) - 1,
            )
            for first in range(thread * _ROW_CHUNK_SIZE, len(out), threads * _ROW_CHUNK_SIZE):
                for row in range(first, min(first + _ROW_CHUNK_SIZE, len(out))):
                    for c in range(width):
                        total[c] = 0
                    for entry in range(starts[row], starts[row + 1]):
                        upcoming = columns[np.uintp(min(entry + _PREFETCH_DISTANCE, last))]
                        for offset in range(0, prefetch_bytes, CACHE_LINE):
                            prefetch(table + upcoming * row_bytes + offset)
                        source = table + columns[np.uintp(entry)] * row_bytes
                        add_scaled(total, values[np.uintp(entry)], source, width)
                    for c in range(width):
                        out[row, c] = total[c]

    return product_kernel
