"""Dense products.

On a CPU, large float32 products run as 1x1 convolutions. That reaches oneDNN, which uses the widest
vector units of any processor; the MKL behind `torch.mm` does so only on Intel's. Without AVX-512,
MKL is faster for weight gradients and for blocks that stay in cache.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from arborec.kernels import compiled
from arborec.kernels.overriding import overridable

# Below this many multiplications, preparing a convolution costs more than it saves.
_CONVOLUTION_THRESHOLD = 1 << 24
# It has no effect on a 1x1 kernel, but stops PyTorch from dispatching to MKL.
_DILATION = 2
ROW_STEP = 128
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_EMULATES_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX2"


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """Disable autocast, and the TF32 or bfloat16 products that a user's script may have enabled."""
    backend: Any = torch.backends.mkldnn.matmul if like.is_cpu else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    precision = "ieee" if torch.compiler.is_compiling() else backend.fp32_precision
    is_reduced = precision in ("tf32", "bf16")
    if is_reduced:
        backend.fp32_precision = "ieee"
    try:
        with nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False):
            yield
    finally:
        if is_reduced:
            backend.fp32_precision = precision


def disable_emulated_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Float32 on a CPU without bfloat16, where emulating it makes a step many times slower."""
    is_emulated = device.type == "cpu" and _EMULATES_BFLOAT16
    return torch.autocast("cpu", enabled=False) if is_emulated else nullcontext()


@overridable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias. Mixed precision stays inside the product: the result is as wide as x."""
    if not _should_use_convolution(x, len(weight)):
        return F.linear(x, weight, bias).to(x.dtype)
    return _ConvolutionLinear.apply(x, weight, bias)


def matmul_into(x: Tensor, matrix: Tensor, buffer: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x · matrix + bias, with no gradient, in the first rows of `buffer` where possible.

    A loop over blocks that reuses one buffer keeps it in cache.
    """
    if _HAS_AVX512 and _should_use_convolution(x, matrix.shape[1]):
        return linear(x, matrix.T, bias)
    out = buffer[: len(x)]
    return torch.mm(x, matrix, out=out) if bias is None else torch.addmm(bias, x, matrix, out=out)


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ · b for two tall matrices."""
    if not (_HAS_AVX512 and _should_use_convolution(a, b.shape[1])):
        return (a.T @ b).to(a.dtype)
    shape = (a.shape[1], b.shape[1])
    kernel = conv2d_weight(_as_image(b), (*shape, 1, 1), _as_image(a), dilation=_DILATION)
    return kernel.reshape(shape)


def needs_padding(x: Tensor) -> bool:
    """Return whether blocks of `x` go to oneDNN, which builds code for each shape."""
    return _HAS_AVX512 and compiled.is_available(x)


def pad_rows(x: Tensor) -> Tensor:
    """Append zero rows up to a multiple of `ROW_STEP`, if `x` needs padding."""
    missing = -len(x) % ROW_STEP
    return torch.cat([x, x.new_zeros(missing, x.shape[1])]) if missing and needs_padding(x) else x


class _ConvolutionLinear(torch.autograd.Function):
    """Its own backward pass lets each gradient take the route that is fastest for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        kernel = weight.contiguous()[:, :, None, None]
        image = F.conv2d(_as_image(x), kernel, bias, dilation=_DILATION)
        return image.permute(0, 2, 3, 1).reshape(len(x), -1).detach()  # no view, to allow `relu_`

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x_grad, needs_weight_grad, needs_bias_grad) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        return (
            linear(grad, weight.T) if needs_x_grad else None,
            matmul_transposed(grad, x) if needs_weight_grad else None,
            grad.sum(dim=0) if needs_bias_grad else None,
        )


def _should_use_convolution(x: Tensor, columns: int) -> bool:
    return (
        compiled.is_available(x)
        and x.dtype == torch.float32
        and x.numel() * columns >= _CONVOLUTION_THRESHOLD
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
    )


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous().view(1, len(x), 1, -1).permute(0, 3, 1, 2)
