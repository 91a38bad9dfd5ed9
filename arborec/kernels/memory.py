"""Keeping freed memory for the next step."""

import ctypes
import mmap
import platform
from functools import cache

import numpy as np
import torch
from torch import Tensor

from arborec.kernels.intrinsics import CACHE_LINE
from arborec.process import are_huge_pages_enabled

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_KEPT_BYTES = 1 << 30
# Kept blocks fragment, and can take twice the memory in use. In huge pages a fresh one costs little
# beside the work on a table this large.
_MAX_KEPT_BYTES_WITH_HUGE_PAGES = 1 << 25
_REUSE_THRESHOLD = 1 << 20


def allocate_table(like: Tensor, row_count: int | None = None) -> Tensor:
    """`torch.empty_like` for a CPU table, optionally with another number of rows.

    PyTorch asks glibc for aligned blocks, and such a request does not fit the hole that an equal
    one has left. NumPy's plain requests do, which keeps a step's tables in the same memory.
    """
    shape = len(like) if row_count is None else row_count, like.shape[1]
    size = shape[0] * shape[1] * like.element_size()
    if size < _REUSE_THRESHOLD:
        return like.new_empty(shape)
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    dtype = np.dtype(f"f{like.element_size()}")
    return torch.from_numpy(block[start : start + size].view(dtype).reshape(shape))


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, which each step would fault in again page by page.

    Also ask for huge pages, which spare the sparse products most of their address lookups.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
    if are_huge_pages_enabled():
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_KEPT_BYTES_WITH_HUGE_PAGES)
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_KEPT_BYTES)
    # The block is never touched, so it costs nothing; later tensors are carved out of it.
    libc.malloc.restype, size = ctypes.c_void_p, _MAX_KEPT_BYTES - (1 << 20)
    if block := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Return the kept blocks, before work whose own blocks would be too large to reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
