"""Compare a step's time with its lower bound: the time in sparse and dense matrix products."""

import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

lazy from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.measuring import call_in_subprocess, print_table_header, print_table_row
lazy import arborec
lazy from arborec.config.run import RunConfig
lazy from arborec.datamodules.load import load_split
lazy from arborec.kernels import SparseOperator, pairs
lazy from arborec.kernels.memory import keep_freed_memory

BASELINES = ["wrmf", "ultragcn", "cml", "transcf", "lrml", "sml", "vaecf", "hae", "hvae"]
_WARMUP_STEP_COUNT, _TIMED_STEP_COUNT = 2, 8
# The profiler events that count as products. Nested ones are counted once.
_PRODUCT_EVENTS = {
    "sparse product",
    *(f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")),
    *(f"aten::{name}" for name in ("convolution", "convolution_backward", "embedding_bag")),
}


def benchmark_lower_bounds(flags: Namespace, work_directory: Path) -> None:
    columns = "Flags", "Step (ms)", "Products (ms)", "Optimiser (ms)", "Step / products"
    print_table_header(f"A step and its products on {Path(flags.data).name}", *columns)
    for line in flags.train or [f"--baseline {name}" for name in BASELINES]:
        arguments = shlex.split(line)
        options = {
            name.lstrip("-"): v for name, v in zip(arguments[::2], arguments[1::2], strict=True)
        }
        milliseconds = call_in_subprocess(profile_step, {"data": flags.data} | options)
        cells = (f"{milliseconds[name]:.1f}" for name in ("step", "products", "optimiser"))
        print_table_row(
            f"`{line}`", *cells, f"{milliseconds['step'] / milliseconds['products']:.1f}x"
        )


def profile_step(options: dict[str, Any]) -> dict[str, float]:
    """Return the mean CPU milliseconds per category, without batch sampling or Lightning."""
    keep_freed_memory()
    steps, totals = _iter_step_functions(options), Counter()
    for step in islice(steps, _WARMUP_STEP_COUNT):
        step()
    timed_steps = list(islice(steps, _TIMED_STEP_COUNT))
    with _label_kernels(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        for step in timed_steps:
            with record_function("step"):
                step()
    for event in profiler.events():
        if category := _classify_event(event):
            totals[category] += event.cpu_time_total / 1000 / _TIMED_STEP_COUNT
    return {name: totals[name] for name in ("step", "products", "optimiser")}


def _iter_step_functions(options: dict[str, Any]) -> Iterator[Any]:
    """Yield functions that each run one step. For a closed form, a step is a full fit."""
    config = RunConfig.parse(options)
    if not config.needs_training:
        component = config.components["baseline"]
        split = load_split(config.source.data, config.data)
        return repeat(component.cls.from_split(split, ("train",), **vars(component.options)).fit)
    module, data = arborec.build(**options)
    model = module.model
    training = config.apply_recipe(data.graph).training
    optimizer = model.optimizer(**training.optimizer_options)
    model.start_epoch(training.epochs - 1)  # Every loss term is active in the last epoch.

    def run_step(batch: Any) -> None:
        optimizer.zero_grad()
        sum(model(batch).values()).backward()
        optimizer.step()

    samples = chain.from_iterable(repeat(data.train_dataloader()))
    return (partial(run_step, sample.batch) for sample in samples)


@contextmanager
def _label_kernels() -> Iterator[None]:
    """Label the Numba kernels, which the profiler does not record."""
    with ExitStack() as stack:
        for owner, name in (SparseOperator, "multiply_dense"), (pairs, "_pair_dots"):
            labelled = record_function("sparse product")(getattr(owner, name))
            stack.enter_context(patch.object(owner, name, labelled))
        yield


def _classify_event(event: Any) -> str | None:
    if event.name.startswith("Optimizer.step"):
        return "optimiser"
    if event.name not in _PRODUCT_EVENTS:
        return "step" if event.name == "step" else None
    while event := event.cpu_parent:
        if event.name in _PRODUCT_EVENTS:
            return None
    return "products"
