"""Counts the operations, transfers, synchronizations and peak bytes of a GPU's eager step.

Without a GPU it traces the same operations on the CPU, where a transfer is any NumPy array that
becomes a tensor.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

import arborec
from arborec.config.run import RunConfig
from arborec.datamodules.batches import TripleLoader
from arborec.datamodules.split import Split
from arborec.kernels import compiled
from arborec.step import StepRunner
from arborec.training.memory import estimate_model_bytes
from arborec.training.tracing import MemoryTracker, list_dense_tensors
from benchmarks.gpu import DEVICE, ON_GPU, PLAIN_FORMS, load_data
from benchmarks.measuring import print_table_header, print_table_row
from benchmarks.peers import plain_torch
from benchmarks.steps import METHODS

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class StepCounts(NamedTuple):
    operations: int
    transfers: int
    synchronizations: int
    peak_bytes: int


class Tracer(MemoryTracker):
    """Also counts the operations that launch a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.transfers = self.synchronizations = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        packet = operation.overloadpacket
        inputs, outputs = (list_dense_tensors(x) for x in ((args, kwargs), result))
        if not operation.is_view and packet not in _ALLOCATIONS and operation.namespace == "aten":
            self.operations[packet.__name__] += 1
        is_upload = packet is aten.lift_fresh and not ON_GPU
        self.transfers += is_upload or len({x.device for x in inputs + outputs if x.ndim}) > 1
        reads_values = bool(_READS_VALUES & set(operation.tags))
        if packet is aten.index:  # only a boolean mask makes its shape depend on values
            reads_values = any(x.dtype == torch.bool for x in inputs[1:])
        self.synchronizations += reads_values
        return result


def trace_step(step: Callable[[], Any]) -> StepCounts:
    """The peak is of one step's temporaries and gradients, without weights or optimizer state."""
    step()  # uploads the constants, and samples the epoch
    with Tracer() as tracer:
        step()
    operation_count = tracer.operations.total()
    return StepCounts(operation_count, tracer.transfers, tracer.synchronizations, tracer.peak_bytes)


def trace_arborec(split: Split, flags: dict[str, Any]) -> tuple[StepCounts, float, int]:
    """Return the counts, with the model's whole peak; its memory estimate; and the batch size."""
    module, data = arborec.build(split, **flags)
    model = module.model.to(DEVICE)
    optimizer, runner = model.optimizer(1e-3), StepRunner(model)
    batches = iter(TripleLoader(data.graph.interactions, data.batch_size, 0, device=DEVICE))

    def run_step() -> None:
        runner(next(batches).batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with nullcontext() if ON_GPU else patch.object(compiled, "is_available", lambda like: False):
        counts = trace_step(run_step)
    state = tree_leaves([*model.state_dict().values(), *optimizer.state.values()])
    peak_bytes = counts.peak_bytes + sum(tensor.nbytes for tensor in state)
    config = RunConfig.parse(flags).apply_recipe(data.graph)
    estimate = estimate_model_bytes(config, data.graph, model, on_gpu=True)
    return counts._replace(peak_bytes=peak_bytes), estimate, data.batch_size


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--data", help="as in benchmarks.gpu")
    parser.add_argument("--methods", nargs="+", choices=PLAIN_FORMS, default=list(PLAIN_FORMS))
    parser.add_argument("--recipe", choices=["paper", "default"], default="paper")
    arguments = parser.parse_args()
    name, split = load_data(arguments.data)
    graph = arborec.build(split, backbone="mf")[1].graph
    columns = "Operations", "Transfers", "Synchronizations", "Peak (MB)", "Estimate / peak"
    print_table_header(f"An eager step on {name}: Arborec / plain PyTorch", "Method", *columns)
    for method in arguments.methods:
        flags = {"recipe": arguments.recipe} | METHODS[method].flags
        flags = {"batch_size": 4096} | flags if arguments.recipe == "paper" else flags
        actual, estimate, batch_size = trace_arborec(split, flags)
        if arguments.recipe == "paper":
            plain = trace_step(
                plain_torch.build_step_function(PLAIN_FORMS[method], graph, batch_size, DEVICE)
            )
            cells = [f"{a} / {b}" for a, b in zip(actual[:3], plain[:3], strict=True)]
        else:  # the plain forms would contrast every triple of a large batch
            cells = list(map(str, actual[:3]))
        print_table_row(
            method, *cells, f"{actual.peak_bytes / 1e6:.0f}", f"{estimate / actual.peak_bytes:.2f}"
        )


if __name__ == "__main__":
    main()
