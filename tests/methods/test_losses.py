import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from arborec.errors import ArborecError
from arborec.geometry import Geometry
from arborec.graph import Batch, Graph, NodeEmbeddings, NodeSubset
from arborec.losses import BPR
from arborec.testing import generate_planted_graph
from tests.graphs import (
    OBJECTIVES,
    build_small_model,
    compute_gradients,
    make_random_batch,
    make_random_graph,
)


def test_bpr_does_not_underflow():
    table = torch.tensor([[1.0], [-100.0], [100.0]], requires_grad=True)
    output = NodeEmbeddings(table, NodeSubset(Graph(np.ones((1, 2)))))
    loss = BPR(Geometry())(output, Batch(*np.arange(3)[:, None]))
    loss.backward()
    assert loss == 200
    assert table.grad[1:, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("ssl", OBJECTIVES)
@pytest.mark.parametrize("backbone", ["lightgcn", "ntcf"])
def test_objective_does_not_overflow_with_large_norms_and_low_temperature(backbone, ssl):
    graph = make_random_graph(0)
    options = {} if ssl in ("recdcl", "directau") else {"ssl.temperature": 0.05}
    float64_model = build_small_model(graph, backbone, ssl, options)
    batch = make_random_batch(graph, 64)
    float64_model.backbone.table.data = 30 * torch.nn.functional.normalize(
        float64_model.backbone.table.data
    )
    results = []
    for model in (copy.deepcopy(float64_model).float(), float64_model):
        torch.manual_seed(0)
        loss = sum(model(batch).values())
        results.append([loss.detach(), *compute_gradients(loss, model).values()])
    for actual, expected in zip(*results, strict=True):
        assert actual.isfinite().all()
        assert_close(actual.double(), expected, rtol=1e-3, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize(
    ("backbone", "ssl", "factors"),
    [
        ("lightgcn", "none", {"bpr": 1, "penalty": 1}),
        ("lightgcn", "simgcl", {"bpr": 1, "simgcl": 1, "penalty": 2**-0.5}),
        ("lightgcn", "lightgcl", {"lightgcl": 1, "penalty": 1}),
        ("lightgcn", "recdcl", {"uibt": 1, "bcl": 1}),
        ("hrcf", "simgcl", {"margin": 2, "simgcl": 2, "penalty": 1}),
    ],
)
def test_loss_terms_scale_by_expected_factor_when_batch_is_duplicated(backbone, ssl, factors):
    graph, results = make_random_graph(1), []
    base_batch = make_random_batch(graph, 4)
    for batch in (base_batch, Batch(*(np.tile(side, 2) for side in base_batch.sides))):
        results.append(build_small_model(graph, backbone, ssl)(batch))
    for name, factor in factors.items():
        assert_close(results[1][name], factor * results[0][name])


def test_lightgcl_with_sampled_keys_keeps_each_anchor_in_its_denominator():
    graph = make_random_graph(2)
    batch, options = make_random_batch(graph, 8), {"backbone.dropout": 0.0}
    full_loss = build_small_model(graph, "ngcf", "lightgcl", options)(batch)["lightgcl"]
    sampled_model = build_small_model(graph, "ngcf", "lightgcl", options | {"ssl.keys": 1})
    sampled_loss = sampled_model(batch)["lightgcl"]
    assert 0 < sampled_loss < full_loss


@pytest.mark.parametrize("ssl", OBJECTIVES)
def test_objective_does_not_allocate_batch_by_items_tensor(ssl):
    class TensorSizeTracker(TorchDispatchMode):
        max_numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.max_numel = max(self.max_numel, result.numel())
            return result

    graph = Graph(generate_planted_graph(2000, 3000, group_count=300))
    model = build_small_model(
        graph, "lightgcn", ssl, {} if ssl == "directau" else {"loss": "softmax"}
    ).float()
    with TensorSizeTracker() as tracker:
        sum(model(make_random_batch(graph, 3000)).values()).backward()
    assert 0 < tracker.max_numel <= 2**20


@pytest.mark.parametrize(
    ("backbone", "ssl", "options", "reason"),
    [
        *(
            ("mf", ssl, {}, "has none")
            for ssl in ("simgcl", "xsimgcl", "lightgcl", "nlgcl", "sgl", "ncl")
        ),
        ("hrcf", "recdcl", {"ssl.alone": True}, "ignores the norms"),
        ("ngcf", "recdcl", {"ssl.alone": True, "loss": "softmax"}, "would not be used"),
        ("ngcf", "xsimgcl", {"ssl.layer": 4}, "from 0 to 3"),
    ],
)
def test_build_model_rejects_incompatible_components(backbone, ssl, options, reason):
    with pytest.raises(ArborecError, match=reason):
        build_small_model(make_random_graph(0), backbone, ssl, options)
