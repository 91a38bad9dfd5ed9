"""Functions of each row, with few passes over the table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arborec.kernels import compiled
from arborec.kernels.compiled import compile_parallel, dot, prange
from arborec.kernels.overriding import overridable

MIN_NORM = 1e-12
ColumnFunction = Callable[[Tensor], Tensor]


@overridable
def compute_row_dots(a: Tensor, b: Tensor) -> Tensor:
    """Each row's inner product, as a column, with no gradient."""
    if not compiled.is_available(a):
        return (a * b).sum(dim=1, keepdim=True)
    out = a.new_empty(len(a), 1)
    _row_dots(a.contiguous(), b.contiguous(), out)
    return out


@overridable
def scale_by_norm(
    x: Tensor, compute_factor: ColumnFunction, reduce_dots: ColumnFunction = lambda dots: dots
) -> Tensor:
    """x · compute_factor(max(‖x‖, 1e-12)), row by row.

    If x holds only some columns, `reduce_dots` completes its sums along the rows.
    """
    if torch.compiler.is_compiling():  # the compiler fuses this, and cannot trace a nested grad()
        return x * compute_factor(x.square().sum(dim=1, keepdim=True).clamp_min(MIN_NORM**2).sqrt())
    return _ScaleByNorm.apply(x, compute_factor, reduce_dots)


def unit(x: Tensor) -> Tensor:
    """x / max(‖x‖, 1e-12), row by row."""
    if isinstance(x, Tensor):  # a sharded tensor must reduce its norms across processes
        return _Unit.apply(x)
    return scale_by_norm(x, torch.reciprocal)


@overridable
def compute_squared_norms(x: Tensor) -> Tensor:
    """‖x‖² of each row."""
    return _SquaredNorms.apply(x)


@compile_parallel
def _row_dots(a: Any, b: Any, out: Any) -> None:
    for row in prange(len(a)):
        out[row, 0] = dot(a[row], b[row])


class _ScaleByNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, compute_factor: ColumnFunction, reduce_dots: ColumnFunction
    ) -> Tensor:
        norm = reduce_dots(compute_row_dots(x, x)).sqrt_().clamp_min_(MIN_NORM)
        ctx.compute_factor, ctx.reduce_dots = compute_factor, reduce_dots
        ctx.save_for_backward(x, norm)
        return x * compute_factor(norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, norm = ctx.saved_tensors
        with torch.enable_grad():
            length = norm.detach().requires_grad_()
            factor = ctx.compute_factor(length)
        (radial,) = torch.autograd.grad(factor, length, ctx.reduce_dots(compute_row_dots(grad, x)))
        radial = torch.where(norm > MIN_NORM, radial / norm, 0)
        return (grad * factor).addcmul_(x, radial), None, None


class _Unit(torch.autograd.Function):
    """`unit` in 7 operations for both passes, where `F.normalize` launches twice as many."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min_(MIN_NORM)
        out = x / norm
        ctx.save_for_backward(out, norm)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        out, norm = ctx.saved_tensors
        return torch.addcmul(grad, out, compute_row_dots(grad, out), value=-1).div_(norm)


class _SquaredNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return compute_row_dots(x, x)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad[:, None])
