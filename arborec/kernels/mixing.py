"""NGCF's layer, a block of rows at a time, so that its intermediate results stay in cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from arborec.kernels import compiled, random
from arborec.kernels.compiled import compile_parallel, prange
from arborec.kernels.dense import ROW_STEP, linear, matmul_into, matmul_transposed
from arborec.kernels.memory import allocate_table
from arborec.kernels.overriding import overridable

_BLOCK_ENTRIES_PER_THREAD = 1 << 18


@overridable
def mix_and_activate(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """`apply_activation` of (a + b) · W₁ + (a ⊙ b) · W₂ + bias. `weight` stacks W₁ on W₂."""
    if compiled.is_available(a) and not torch.is_autocast_enabled("cpu"):
        return _Mix.apply(a.contiguous(), b.contiguous(), weight, bias, float(dropout))
    return random.apply_activation(
        linear(torch.cat([a + b, a * b], dim=1), weight.T, bias), dropout
    )


@compile_parallel
def _concatenate_features(a: Any, b: Any, out: Any) -> None:
    width = a.shape[1]
    for row in prange(len(a)):
        x, y, sums, products = a[row], b[row], out[row, :width], out[row, width:]
        for c in range(width):
            sums[c] = x[c] + y[c]
        for c in range(width):
            products[c] = x[c] * y[c]


@compile_parallel
def _concatenate_features_backward(grad: Any, a: Any, b: Any, a_grad: Any, b_grad: Any) -> None:
    width = a.shape[1]
    for row in prange(len(a)):
        sums_grad, products_grad = grad[row, :width], grad[row, width:]
        x, y, x_grad, y_grad = a[row], b[row], a_grad[row], b_grad[row]
        for c in range(width):
            x_grad[c] = sums_grad[c] + products_grad[c] * y[c]
        for c in range(width):
            y_grad[c] = sums_grad[c] + products_grad[c] * x[c]


def _iter_feature_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each block's rows, its [a + b, a ⊙ b], and a buffer as wide as `a`.

    Both are padded with zero rows to a multiple of `ROW_STEP`, and are reused for every block.
    """
    row_count, width = a.shape
    size = (
        max(_BLOCK_ENTRIES_PER_THREAD * torch.get_num_threads() // width // ROW_STEP, 1) * ROW_STEP
    )
    size = min(size, row_count + -row_count % ROW_STEP)
    features, buffer = a.new_empty(size, 2 * width), a.new_empty(size, width)
    for start in range(0, row_count, max(size, 1)):
        block, count = slice(start, start + size), min(size, row_count - start)
        if count < size:
            features, buffer = (x[: count + -count % ROW_STEP] for x in (features, buffer))
            features[count:] = buffer[count:] = 0
        _concatenate_features(a[block], b[block], features)
        yield block, features, buffer


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, dropout: float
    ) -> Tensor:
        out, scales = allocate_table(a), a.new_empty(len(a))
        key = random.draw_dropout_key(out, dropout)
        for block, features, buffer in _iter_feature_blocks(a, b):
            mixed = matmul_into(features, weight, buffer, bias)
            random.activate_rows(mixed, dropout, key, block.start, out[block], scales[block])
        ctx.save_for_backward(a, b, weight, out, scales)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weight, out, scales = ctx.saved_tensors
        a_grad, b_grad = allocate_table(a), allocate_table(b)
        weight_grad, bias_grad = torch.zeros_like(weight), grad.new_zeros(grad.shape[1])
        for block, features, mixed_grad in _iter_feature_blocks(a, b):
            random.activate_rows_backward(
                grad[block].contiguous(), out[block], scales[block], mixed_grad
            )
            weight_grad += matmul_transposed(features, mixed_grad)
            bias_grad += mixed_grad.sum(dim=0)
            features_grad = matmul_into(mixed_grad, weight.T, features)
            _concatenate_features_backward(
                features_grad, a[block], b[block], a_grad[block], b_grad[block]
            )
        return a_grad, b_grad, weight_grad, bias_grad, None
