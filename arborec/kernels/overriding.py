"""Lets a tensor-like object override a kernel through `__torch_function__`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor


def overridable[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    @wraps(kernel)
    def dispatch_kernel(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if not isinstance(argument, Tensor) and hasattr(argument, "__torch_function__"):
                return argument.__torch_function__(
                    dispatch_kernel, (type(argument),), arguments, options
                )
        return kernel(*arguments, **options)

    return dispatch_kernel  # type: ignore[return-value]
