"""Asynchronous, cached uploads of host arrays to a device."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

# More indices than a step uses, so those that every step uses stay on the device.
_REMEMBERED = 32
_KEY_SAMPLE_COUNT = 64
_recent: OrderedDict[tuple[Any, ...], tuple[np.ndarray, Tensor]] = OrderedDict()


def to_device(array: np.ndarray | Tensor, like: Tensor) -> Tensor:
    """A host array on the device of `like`, and in its precision if it is floating-point."""
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if tensor.is_floating_point():
        tensor = tensor.to(like.dtype)
    if like.is_cuda and tensor.is_cpu:  # only a copy from pinned memory is asynchronous
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(like.device, non_blocking=True)


def to_device_index(rows: np.ndarray | Tensor, like: Tensor) -> Tensor:
    """`to_device` for a read-only index. An array equal to a recent one is not uploaded again."""
    if isinstance(rows, Tensor) or like.is_cpu:
        return to_device(rows, like)
    key = like.device, rows.dtype, rows.shape, rows[:: len(rows) // _KEY_SAMPLE_COUNT + 1].tobytes()
    cached = _recent.pop(key, None)
    if cached is None or not np.array_equal(cached[0], rows):
        with torch.inference_mode(False):  # what evaluation sends, training may reuse
            cached = rows.copy(), to_device(rows, like)
    _recent[key] = cached
    if len(_recent) > _REMEMBERED:
        _recent.popitem(last=False)
    return cached[1]


class Constant:
    """A host array that never changes. It follows its reader's device, so it is no buffer."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.require(array, requirements=["C", "W"])
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}}

    def on(self, like: Tensor) -> Tensor:
        """Return `to_device`'s result, uploaded only once. It must not be changed in place."""
        key = (like.device, like.dtype)
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = to_device(self.array, like)
        return self._copies[key]
