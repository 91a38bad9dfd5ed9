import copy

import pytest
import torch

from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.training.memory import estimate_model_bytes, translate_memory_errors
from arborec.training.tracing import MemoryTracker, trace_step_bytes
from tests.graphs import OBJECTIVES, build_small_model, make_random_batch, make_random_graph

GRAPH = make_random_graph(0, users=300, items=400)


@pytest.mark.parametrize(("backbone", "ssl"), [("lightgcn", "none"), ("ntcf", "simgcl")])
def test_gpu_estimate_is_within_half_above_real_peak(backbone, ssl, portable_kernels):
    config = RunConfig.parse({"backbone": backbone, "ssl": ssl, "batch_size": 500})
    model = config.build_model(GRAPH)
    estimate = estimate_model_bytes(config, GRAPH, model, on_gpu=True)
    optimizer = model.optimizer(1e-3)
    with MemoryTracker() as tracker:
        for seed in range(2):
            sum(model(make_random_batch(GRAPH, 500, seed)).values()).backward()
            optimizer.step()
            optimizer.zero_grad()
    peak = tracker.peak_bytes + sum(weight.nbytes for weight in model.parameters())
    assert peak <= estimate <= 1.5 * peak


@pytest.mark.parametrize(
    ("backbone", "low", "high"), [("lightgcn", 0.5, 0.51), ("ngcf", 0.8, 0.95)]
)
def test_two_devices_halve_only_linear_backbones_estimate(backbone, low, high):
    config = RunConfig.parse({"backbone": backbone})
    model = config.build_model(GRAPH)
    one, two = (estimate_model_bytes(config, GRAPH, model, shard_count=n) for n in (1, 2))
    assert low <= two / one <= high


@pytest.mark.parametrize(
    ("backbone", "ssl", "options"),
    [
        *(("ntcf", ssl, {}) for ssl in OBJECTIVES),
        *(
            (backbone, "simgcl", {"loss": "softmax"})
            for backbone in ("hrcf", "lightgcnpp", "impgcn", "fkan")
        ),
    ],
)
def test_trace_covers_built_in_components_and_leaves_model_unchanged(backbone, ssl, options):
    model = build_small_model(GRAPH, backbone, ssl, options)
    expected = copy.deepcopy(model.state_dict())
    assert trace_step_bytes(model, 8) > 0
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_trace_returns_none_for_component_that_reads_values():
    model = build_small_model(GRAPH, "lightgcn")
    model.loss.of_gap = lambda gap: gap * gap.sum().item()
    assert trace_step_bytes(model, 8) is None
    assert model.backbone.table.is_cpu


def test_out_of_memory_error_names_batch_size():
    with pytest.raises(ArborecError, match="--batch_size"), translate_memory_errors():
        raise torch.OutOfMemoryError
