"""Loops compiled by Numba, which do in one pass over a table what PyTorch does in many.

Each has a plain PyTorch twin for other devices, and the tests hold the two together.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

# With OpenMP, Numba shares PyTorch's threads; two pools on the same cores would stall each other.
# On macOS, PyTorch bundles its own OpenMP runtime, and loading a second one is reported to crash.
numba.config.THREADING_LAYER_PRIORITY = (  # type: ignore[attr-defined]
    ["workqueue", "tbb", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
)

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_launch_lock = threading.Lock()  # Numba's workqueue layer aborts on concurrent calls
_has_inherited_thread_pool = False

compile_inline = numba.njit(**_OPTIONS, inline="always")
prange: Callable[[int], range] = numba.prange


def is_available(like: Tensor) -> bool:
    """Return whether `like` takes the CPU's eager path: Numba kernels and data-dependent shapes.

    This is the only policy switch. Everything else, on a GPU or under `torch.compile`, uses
    PyTorch operations whose shapes are the same in every step.
    """
    is_half = like.dtype in (torch.float16, torch.bfloat16)
    return like.is_cpu and not is_half and not torch.compiler.is_compiling()


def _reset_after_fork() -> None:
    """Numba kills a forked child that uses the OpenMP threads which its parent started."""
    global _launch_lock, _has_inherited_thread_pool
    _launch_lock = threading.Lock()
    with suppress(ValueError):  # no threads have been started
        _has_inherited_thread_pool = bool(numba.threading_layer())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


@cache
def _hash_kernel_sources() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


class _KernelCache(FunctionCache):
    """Numba's own cache ignores changes to inlined functions, and fails on a damaged file."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), _hash_kernel_sources()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise any type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that is read-only
            super().save_overload(signature, data)


def _compile_with_cache(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    kernel: Any = numba.njit(**_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        kernel._cache = _KernelCache(function)
    return kernel


def compile_serial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop over arrays that stays in the calling thread, and releases the GIL."""
    return _compile_with_cache(function, nogil=True)


def compile_parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first use. Tensors arrive as arrays, and `prange` uses PyTorch's thread count."""
    kernel = _compile_with_cache(function, parallel=True)
    serial_kernel = numba.njit(**_OPTIONS)(function)  # the cache cannot tell the two apart

    @wraps(function)
    def launch_kernel(*arguments: Any) -> None:
        arrays = [a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments]
        if _has_inherited_thread_pool:
            serial_kernel(*arrays)
            return
        threads = torch.get_num_threads()
        with _launch_lock:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            kernel(*arrays)
        if torch.get_num_threads() != threads:  # Numba's first call resets it
            torch.set_num_threads(threads)

    return launch_kernel


@compile_inline
def dot(a: Any, b: Any) -> Any:
    total = a.dtype.type(0)
    for column in range(len(a)):
        total += a[column] * b[column]
    return total
