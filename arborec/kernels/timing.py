"""Timing the work of a device. The host's clock would time only the queueing of that work."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch

IntervalReader = Callable[[], float]
"""Returns an interval's seconds, after synchronizing with its end."""


class DeviceTimer:
    """Recording an interval never synchronizes with the device; only reading one does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = self._record_timestamp()

    def record_interval(self) -> IntervalReader:
        """End an interval after all the work queued so far, and start the next."""
        start, self._last = self._last, self._record_timestamp()
        return partial(_get_elapsed_seconds, start, self._last)

    def _record_timestamp(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _get_elapsed_seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
