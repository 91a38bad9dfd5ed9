"""The time that a run has left, and how fast this machine is."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Self

import numpy as np
import torch

from arborec.baselines.device import TorchBackend
from arborec.evaluation.topk import select_top_k
from arborec.graph import Graph
from arborec.serving.scorers import ItemOperator

# Kept back for starting Python, writing files and errors in the estimates.
_SPARE_SHARE, _SPARE_SECONDS = 0.05, 10.0


class Clock:
    def __init__(self, minutes: float, started: float) -> None:
        """`started` is a time by `time.monotonic`."""
        self.allowed, self.started = 60 * minutes, started

    @property
    def used(self) -> float:
        return monotonic() - self.started

    @property
    def left(self) -> float:
        """The seconds that may still be planned for."""
        return (1 - _SPARE_SHARE) * self.allowed - _SPARE_SECONDS - self.used

    def charge(self, seconds: float) -> None:
        """Count the time of work that was done before the run was resumed."""
        self.started -= seconds

    def __str__(self) -> str:
        return "[{}:{:02}]".format(*divmod(round(self.used), 60))


@dataclass(frozen=True)
class Speeds:
    """Seconds for one unit of each kind of work. They tell whether a part is worth starting."""

    dense: float
    """One multiplication and addition in a dense product."""
    sparse: float
    """The same in a product with the graph."""
    ranking: float
    """One score's share of finding a user's best."""

    @classmethod
    def measure(cls, graph: Graph, device: torch.device) -> Self:
        backend, width = TorchBackend(device), 64
        values = np.random.default_rng(0).random((graph.items, width), np.float32)
        items, times_p = (
            backend.to_array(values),
            ItemOperator(graph.interactions, backend).multiply_dense,
        )
        users = items[:256]
        scores = backend.compute_inner_products(users, items)
        return cls(
            _seconds(lambda: backend.compute_inner_products(users, items)[0].cpu())
            / (scores.numel() * width),
            _seconds(lambda: times_p(items)[0].cpu()) / (2 * graph.interactions.nnz * width),
            _seconds(lambda: select_top_k(scores, 100)) / scores.numel(),
        )


def _seconds(work: Callable[[], object]) -> float:
    """The least of a few tries, as the first one compiles loops and allocates."""
    times = []
    for _ in range(4):
        started = monotonic()
        work()
        times.append(monotonic() - started)
    return min(times)
