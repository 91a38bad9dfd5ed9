"""logsumexp(queries · keysᵀ) over the keys, holding one block of scores at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.dense import (
    ROW_STEP,
    linear,
    matmul_into,
    matmul_transposed,
    needs_padding,
    pad_rows,
)
from arborec.kernels.overriding import overridable
from arborec.kernels.rows import compute_row_dots

_CPU_BLOCK_SCORES = 1 << 20
_GPU_BLOCK_SCORES = 1 << 25
_MAX_STORED_SCORES = 1 << 25
# Powers of two within this range neither overflow a sum nor turn into slow denormals.
_SAFE_EXPONENT = 64.0


def _is_bounded(queries: Tensor, keys: Tensor) -> bool:
    """Whether every score is safe to exponentiate without subtracting the maximum."""
    if not len(queries):
        return False
    return bool(
        compute_row_dots(queries, queries).max() * compute_row_dots(keys, keys).max()
        < _SAFE_EXPONENT**2
    )


def _compute_blockwise(
    queries: Tensor, keys: Tensor, weights: Tensor | None, key_mask: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Each query's logsumexp and, given weights, both gradients of their weighted sum."""
    if compiled.is_available(keys) and key_mask is None:
        return _compute_blockwise_on_cpu(queries, keys, weights)
    bias = None if key_mask is None else key_mask.log()
    values, query_grads, key_grad, size = [], [], None, _get_block_size(keys)
    for start in range(0, max(len(queries), 1), size):
        block = queries[start : start + size]
        scores = linear(block, keys, bias)  # (block, keys)
        probabilities = scores.softmax(dim=1)
        values.append(scores.amax(dim=1) - probabilities.amax(dim=1).log())
        del scores
        if weights is not None:
            scale = weights[start : start + size, None]
            query_grads.append(linear(probabilities, keys.T) * scale)
            term = matmul_transposed(probabilities, block * scale)
            key_grad = term if key_grad is None else key_grad.add_(term)
        del probabilities
    grads = () if key_grad is None else (_concatenate_blocks(query_grads), key_grad)
    return _concatenate_blocks(values), *grads


def _concatenate_blocks(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


def _compute_blockwise_on_cpu(
    queries: Tensor, keys: Tensor, weights: Tensor | None
) -> tuple[Tensor, ...]:
    """`_compute_blockwise` for a CPU, in blocks that fit its cache."""
    count, real_keys = len(queries), len(keys)
    queries, keys = pad_rows(queries), pad_rows(keys)
    weights = None if weights is None else pad_rows(weights[:, None])
    exponents = queries / math.log(2)  # base 2, as exp2 is vectorised on every processor
    bounded = _is_bounded(exponents, keys)
    size = max(_CPU_BLOCK_SCORES // len(keys) // ROW_STEP, 1) * ROW_STEP
    values = queries.new_zeros(len(queries))
    query_grad, key_grad = torch.empty_like(queries), torch.zeros_like(keys)
    scores_buffer, grad_buffer = keys.new_empty(len(keys) * size), torch.empty_like(keys)
    for start in range(0, count, size):
        block = slice(start, start + size)
        shape = len(keys), len(exponents[block])
        powers = matmul_into(
            keys, exponents[block].T, scores_buffer[: math.prod(shape)].view(shape)
        )
        real = powers[:real_keys]  # the other rows are 0, and stay so
        if not bounded:
            peak = real.amax(dim=0)
            real.sub_(peak).clamp_min_(-_SAFE_EXPONENT)
            values[block] = peak * math.log(2)
        total = real.exp2_().sum(dim=0)
        values[block] += total.log()
        if weights is not None:
            scale = weights[block] / total[:, None]
            query_grad[block] = matmul_transposed(powers, keys) * scale
            key_grad += matmul_into(powers, queries[block] * scale, grad_buffer)
    return values[:count], query_grad[:count], key_grad[:real_keys]


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys)
        return _compute_blockwise(queries, keys, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        queries, keys = ctx.saved_tensors
        return _compute_blockwise(queries, keys, grad)[1:]


class _StoredLogSumExp(torch.autograd.Function):
    """Keeps each block's probabilities, which saves one of four matrix products."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        scaled_keys, values, blocks = keys / math.log(2), [], []
        for block in queries.split(_get_block_size(keys)):
            exponents = (block @ scaled_keys.T).to(block)  # (block, keys), in base 2
            peak = exponents.amax(dim=1, keepdim=True)
            blocks.append(exponents.sub_(peak).clamp_min_(-_SAFE_EXPONENT).exp2_())
            total = blocks[-1].sum(dim=1, keepdim=True)
            blocks[-1].div_(total)
            values.append(total.log_().add_(peak, alpha=math.log(2))[:, 0])
        ctx.save_for_backward(queries, keys, *blocks)
        return _concatenate_blocks(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, *blocks = ctx.saved_tensors
        query_grad, key_grad = torch.empty_like(queries), torch.zeros_like(keys)
        size = _get_block_size(keys)
        for index, probabilities in enumerate(blocks):
            rows = slice(index * size, (index + 1) * size)
            query_grad[rows] = (probabilities @ keys) * grad[rows, None]
            key_grad += matmul_transposed(probabilities, queries[rows] * grad[rows, None])
        return query_grad, key_grad


def _get_block_size(keys: Tensor) -> int:
    """Return how many queries to score at once."""
    budget = _CPU_BLOCK_SCORES if compiled.is_available(keys) else _GPU_BLOCK_SCORES
    return max(budget // len(keys), 1)


class _TotalLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, weights: Tensor, key_mask: Tensor | None
    ) -> Tensor:
        values, *grads = _compute_blockwise(queries, keys, weights, key_mask)
        ctx.save_for_backward(*grads)
        return (values * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        query_grad, key_grad = ctx.saved_tensors
        return grad * query_grad, grad * key_grad, None, None


@overridable
def logsumexp(queries: Tensor, keys: Tensor) -> Tensor:
    """One value per query. With many scores, the backward pass computes them again."""
    # oneDNN would build new code for each step's query count, so it keeps to padded blocks.
    if len(queries) * len(keys) <= _MAX_STORED_SCORES and not needs_padding(keys):
        return _StoredLogSumExp.apply(queries, keys)
    return _LogSumExp.apply(queries, keys)


@overridable
def sum_logsumexp(
    queries: Tensor, keys: Tensor, weights: Tensor, key_mask: Tensor | None = None
) -> Tensor:
    """Σ weight · logsumexp, without the keys whose `key_mask` is 0.

    The weights are constants, so one sweep gives both the value and its gradients.
    """
    return _TotalLogSumExp.apply(queries, keys, weights, key_mask)
