"""Noise and dropout, each fused with the arithmetic around it. All follows from PyTorch's seed.

On a CPU that seed keys SplitMix64, whose n-th draw needs no earlier one, so any number of threads
gives the same table.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.compiled import compile_inline, compile_parallel, dot, prange
from arborec.kernels.memory import allocate_table
from arborec.kernels.overriding import overridable
from arborec.kernels.rows import MIN_NORM, unit

_SLOPE = 0.2
_STRIDE = 0x9E3779B97F4A7C15
_FIRST_ROW = ContextVar("first_row", default=0)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the host and one device, at a fraction of `torch.manual_seed`'s cost."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def sample_uniform(like: Tensor) -> Tensor:
    """Independent draws from U(0, 1), wherever no compiled loop makes its own."""
    return torch.rand_like(like)


@overridable
def add_signed_noise(x: Tensor, length: float, first: int = 0, width: int | None = None) -> Tensor:
    """x + length · sign(x) ⊙ unit(U), with U uniform and fresh. The noise has no gradient.

    x may hold only some columns of rows that are `width` wide, from column `first` on.
    """
    width = width or x.shape[1]
    if compiled.is_available(x):
        return _SignedNoise.apply(x.contiguous(), length, first, width)
    directions = unit(sample_uniform(x if width == x.shape[1] else x.new_empty(len(x), width)))
    local_directions = directions[:, first : first + x.shape[1]]
    return torch.addcmul(x, x.detach().sign(), local_directions, value=length)


@overridable
def apply_activation(x: Tensor, dropout: float) -> Tensor:
    """unit(Dropout(LeakyReLU(x))). unit() cancels dropout's rescaling, so that is left out."""
    if compiled.is_available(x):
        return _Activate.apply(x.contiguous(), dropout)
    return unit(F.leaky_relu(x * (sample_uniform(x) >= dropout) if dropout else x, _SLOPE))


@contextmanager
def use_row_offset(first: int) -> Iterator[None]:
    """Offset the random counter, so that a shard of rows gets the full table's draws."""
    token = _FIRST_ROW.set(first)
    try:
        yield
    finally:
        _FIRST_ROW.reset(token)


def _key(width: int) -> np.uint64:
    skipped = _FIRST_ROW.get() * width * _STRIDE
    return np.uint64((int(torch.randint(1 << 62, ())) + skipped) % (1 << 64))


def draw_dropout_key(like: Tensor, dropout: float) -> np.uint64:
    return _key(like.shape[1]) if dropout else np.uint64(0)


@compile_inline
def _draw(key: Any, counter: int) -> Any:
    z = key + np.uint64(counter) * np.uint64(_STRIDE)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.float32(np.int32(z >> np.uint64(40))) * np.float32(2.0**-24)


@compile_parallel
def _add_noise(x: Any, length: float, key: Any, first: int, width: int, out: Any) -> None:
    real, local_width = x.dtype.type, x.shape[1]
    for row in prange(len(x)):
        source, target, start = x[row], out[row], row * width
        for c in range(local_width):
            target[c] = _draw(key, start + first + c)
        squares = dot(target, target)
        for c in range(width - local_width):  # the columns that other devices hold
            squares += real(_draw(key, start + c + (local_width if c >= first else 0))) ** 2
        scale = real(length / max(np.sqrt(squares), MIN_NORM))
        for c in range(local_width):
            step = scale * target[c]
            target[c] = source[c] + (step if source[c] > 0 else -step if source[c] < 0 else real(0))


class _SignedNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float, first: int, width: int) -> Tensor:
        out = allocate_table(x)
        _add_noise(x, float(length), _key(width), first, width, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad, None, None, None


@compile_parallel
def activate_rows(x: Any, dropout: float, key: Any, first: int, out: Any, scales: Any) -> None:
    """`apply_activation` for a table's rows from `first` on. `scales` gets the factor of each."""
    real, width = x.dtype.type, x.shape[1]
    for row in prange(len(out)):
        source, target, start = x[row], out[row], (first + row) * width
        for c in range(width):
            target[c] = source[c] * (real(1) if source[c] > 0 else real(_SLOPE))
        for c in range(width if dropout else 0):
            target[c] *= real(_draw(key, start + c) >= np.float32(dropout))
        scale = scales[row] = real(1 / max(np.sqrt(dot(target, target)), MIN_NORM))
        for c in range(width):
            target[c] *= scale


@compile_parallel
def activate_rows_backward(grad: Any, out: Any, scales: Any, x_grad: Any) -> None:
    """The output tells each entry's slope: its sign is the input's, and a dropped entry is 0."""
    real = out.dtype.type
    for row in prange(len(out)):
        g, y, target, scale = grad[row], out[row], x_grad[row], scales[row]
        radial = dot(g, y)
        for c in range(len(y)):
            slope = real(1) if y[c] > 0 else real(_SLOPE) if y[c] < 0 else real(0)
            target[c] = (g[c] - radial * y[c]) * scale * slope


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: float) -> Tensor:
        out, scales = allocate_table(x), x.new_empty(len(x))
        activate_rows(x, float(dropout), draw_dropout_key(x, dropout), 0, out, scales)
        ctx.save_for_backward(out, scales)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out, scales = ctx.saved_tensors
        x_grad = allocate_table(out)
        activate_rows_backward(grad.contiguous(), out, scales, x_grad)
        return x_grad, None
