"""Refusing a model that cannot fit, before it has taken the memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.memory import get_host_memory_limit
from arborec.model import Model
from arborec.sharding import get_unshardable_reason
from arborec.training.tracing import trace_step_bytes

# Fitted to measured peaks; docs/training.md has the method.
_IMPORTS = 0.5e9
_HOST_PER_INTERACTION = 80
_DEVICE_PER_INTERACTION = 140  # the operators, the sampler's index, and an epoch's triples
_GPU_HEADROOM = 1.1  # the allocator rounds blocks up, and libraries take workspaces
_COPIES_OF_A_WEIGHT = 4  # with its gradient and Adam's two moments
_ADVICE = (
    "lower --batch_size, --backbone.dim or --backbone.layers, choose a lighter backbone such as "
    "lightgcn, use more GPUs, or keep fewer users and items with --data.core"
)


def estimate_model_bytes(
    config: RunConfig,
    graph: Graph,
    model: Model | None = None,
    on_gpu: bool = False,
    shard_count: int = 1,
) -> float:
    """Return one device's peak for the weights, optimizer state and activations in training.

    Without a `model` whose layers it can inspect, this is a lower bound.
    """
    component = config.components["baseline" if "baseline" in config.components else "backbone"]
    item_size = 8 if str(config.trainer.get("precision")).startswith("64") else 4
    if model is None:
        table_size = graph.nodes * vars(component.options).get("dim", 0)
        return item_size * (1 + _COPIES_OF_A_WEIGHT) * table_size / shard_count
    backbone = model.backbone
    batch_size = min(config.training.batch_size, int(graph.interactions.sum()))
    if on_gpu and (traced_bytes := trace_step_bytes(model, batch_size)):
        activations = _GPU_HEADROOM * traced_bytes / 4
    else:
        tables_per_layer = 1.0 if backbone.linear else 4.0
        if model.objective.needs_layers:  # it makes further passes
            tables_per_layer += 0.5 if backbone.linear else 1.5
        activations = (1 + tables_per_layer * backbone.num_layers) * backbone.table.numel()
    # A device holds a weighted layer twice: its shard of the columns, and of the rows.
    activations *= min((1 if backbone.linear else 2) / shard_count, 1)
    weights = sum(weight.numel() for weight in model.parameters())
    weights -= backbone.table.numel() - backbone.table.numel() // shard_count
    buffers = sum(buffer.numel() for buffer in model.buffers())
    return item_size * (activations + _COPIES_OF_A_WEIGHT * weights + buffers)


def estimate_host_bytes(graph: Graph) -> float:
    """What a run needs besides its model: the libraries, the data and an epoch's triples."""
    return _IMPORTS + _HOST_PER_INTERACTION * graph.interactions.nnz


def check_memory(
    config: RunConfig, graph: Graph, device: torch.device, model: Model | None = None
) -> None:
    shard_count = config.running.devices * config.trainer.get("num_nodes", 1)
    if model is not None and get_unshardable_reason(model, shard_count):
        shard_count = 1
    model_bytes = estimate_model_bytes(config, graph, model, device.type == "cuda", shard_count)
    on_host = estimate_host_bytes(graph)
    if device.type == "cuda":
        on_device = model_bytes + _DEVICE_PER_INTERACTION * graph.interactions.nnz
        _require(on_device, torch.cuda.get_device_properties(device).total_memory, "the GPU has")
    else:
        on_host += model_bytes
    _require(config.running.devices * on_host, get_host_memory_limit(), "this process may use")


def _require(needed: float, limit: float, whose: str) -> None:
    if needed > limit:
        raise ArborecError(
            f"training needs about {needed / 1e9:,.1f} GB of memory or more, and {whose} "
            f"{limit / 1e9:,.1f} GB; {_ADVICE}"
        )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """An estimate can be too low, and other programs take memory too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        ran_out = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (ran_out or "can't allocate memory" in str(error)):
            raise
        raise ArborecError(f"training ran out of memory; {_ADVICE}") from None
