"""Run training steps without Lightning, for interleaved comparisons in one process."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle, islice
from time import perf_counter
from typing import Any

lazy from arborec.config.run import RunConfig
lazy from arborec.datamodules.batches import TripleLoader
lazy from arborec.datamodules.load import load_split
lazy from arborec.graph import Graph
lazy from arborec.kernels.memory import keep_freed_memory

type StepFunction = Callable[[], None]
_BATCH_COUNT = 4


def load_graph(data: Any) -> Graph:
    return Graph(load_split(data).merge_splits("train", "valid"))


def build_step_function(graph: Graph, flags: dict[str, Any]) -> StepFunction:
    """Return a function that runs one training step on pre-sampled batches."""
    keep_freed_memory()
    config = RunConfig.parse(flags).apply_recipe(graph)
    model = config.build_model(graph)
    model.start_epoch(config.training.epochs - 1)  # Every loss term is active in the last epoch.
    optimizer = model.optimizer(**config.training.optimizer_options)
    loader = TripleLoader(graph.interactions, config.training.batch_size, seed=0)
    batches = cycle([step.batch for step in islice(loader, _BATCH_COUNT)])

    def run_step() -> None:
        optimizer.zero_grad()
        sum(model(next(batches)).values()).backward()
        optimizer.step()

    return run_step


def measure_milliseconds(
    step: Callable[[], Any], repeats: int, within: AbstractContextManager[Any] | None = None
) -> float:
    """Return the median time of `step`, after one warm-up call that compiles and allocates."""
    durations = []
    with within or nullcontext():
        step()
        for _ in range(repeats):
            start = perf_counter()
            step()
            durations.append(perf_counter() - start)
    return 1000 * statistics.median(durations)
