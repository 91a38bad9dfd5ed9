"""Compare the loss terms and gradients of training steps with the dense oracles."""

import numpy as np
import pytest
import torch
from scipy.cluster.vq import kmeans2
from torch.testing import assert_close

from arborec.config.run import RunConfig
from arborec.kernels import random
from arborec.ssl.ncl import run_k_means
from tests import oracles
from tests.graphs import (
    OBJECTIVES,
    PAIRS,
    build_small_model,
    compute_gradients,
    fill_default_flags,
    make_random_batch,
    make_random_graph,
)

NTCF_VARIANTS = [
    {"backbone.pooling": "mean"},
    {"backbone.max_depth": 3},
    {"backbone.layers": 1},
    {"backbone.layer": "light"},
    {"backbone.layer": "light", "backbone.pooling": "mean"},
]
CASES = [
    *((backbone, ssl, {}) for backbone, ssl in PAIRS),
    *(("ntcf", ssl, variant) for ssl in ("none", *OBJECTIVES) for variant in NTCF_VARIANTS),
    *((b, ssl, {"backbone.layers": 1}) for b in ("lightgcn", "ngcf") for ssl in OBJECTIVES),
    *(
        (b, ssl, {"ssl.spread_rows" if ssl == "directau" else "ssl.rows": 4})
        for b in ("ntcf", "hrcf", "lightgcn")
        for ssl in OBJECTIVES
    ),
    *(
        (b, "none", {"loss": loss})
        for b in ("ntcf", "hrcf")
        for loss in ("bpr", "margin", "softmax")
    ),
    ("lightgcn", "none", {"loss": "softmax", "loss.source": "batch", "loss.negatives": 3}),
    ("ngcf", "recdcl", {"ssl.alone": True}),
    ("mf", "none", {"backbone.reg": 0.1}),
    *(("fkan", ssl, {"backbone.grid": 2}) for ssl in ("none", *OBJECTIVES)),
    *(("impgcn", ssl, {"backbone.layers": 4}) for ssl in ("none", *OBJECTIVES)),
]


def assert_step_matches_oracle(backbone, ssl, options, seed, triple_count):
    graph = make_random_graph(seed)
    model = build_small_model(graph, backbone, ssl, options)
    batch = make_random_batch(graph, triple_count, seed)
    oracle = oracles.Oracle(model, fill_default_flags({"backbone": backbone, "ssl": ssl} | options))
    expected = oracle.compute_terms(batch)
    expected_gradients = compute_gradients(sum(expected.values()), model)
    terms = model(batch)
    assert_close(terms, expected, rtol=1e-8, atol=1e-10)
    assert_close(
        compute_gradients(sum(terms.values()), model), expected_gradients, rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize(("backbone", "ssl", "options"), CASES, ids=str)
def test_portable_step_with_dropout_and_noise_matches_oracle(
    backbone, ssl, options, portable_kernels, monkeypatch
):
    monkeypatch.setattr(random, "sample_uniform", oracles.sample_deterministic_uniform)
    for seed, triple_count in ((0, 5), (1, 200)):
        assert_step_matches_oracle(backbone, ssl, options, seed, triple_count)


@pytest.mark.parametrize(("backbone", "ssl", "options"), CASES, ids=str)
def test_compiled_kernel_step_matches_oracle(backbone, ssl, options, monkeypatch):
    """The compiled kernels have a separate random generator, which test_kernels.py tests."""
    # IMP-GCN's grouping still calls `sample_uniform`.
    monkeypatch.setattr(random, "sample_uniform", oracles.sample_deterministic_uniform)
    deterministic_options = (
        {"backbone.dropout": 0.0} if backbone in ("ngcf", "ntcf", "fkan") else {}
    )
    deterministic_options |= {"ssl.eps": 0.0} if "simgcl" in ssl else {}
    for seed, triple_count in ((2, 5), (3, 200)):
        assert_step_matches_oracle(
            backbone, ssl, options | deterministic_options, seed, triple_count
        )


@pytest.mark.parametrize("backbone", ["lightgcn", "ntcf", "hrcf"])
def test_simgcl_matches_oracle_with_different_noise_per_pass(
    backbone, portable_kernels, monkeypatch
):
    """Each noisy pass uses a different deterministic noise, in the model and in the oracle."""
    graph, layer_count = make_random_graph(4), {"lightgcn": 3, "ntcf": 4, "hrcf": 7}[backbone]
    options = {"backbone.dropout": 0.0} if backbone == "ntcf" else {}
    model = build_small_model(graph, backbone, "simgcl", options)
    batch = make_random_batch(graph, 9)
    calls, sample_uniform = [], oracles.sample_deterministic_uniform

    def sample_per_pass(x):
        calls.append(None)
        return sample_uniform(x * (1 + (len(calls) - 1) // layer_count % 2))

    class TwoPassOracle(oracles.Oracle):
        def compute_layer(self, layer_index, e, a, eps=None):
            out = super().compute_layer(layer_index, e, a)
            if eps is None:
                return out
            noisy = out + eps * out.sign() * oracles.normalize_rows(sample_per_pass(out))
            return torch.where(self.depth[:, None] >= layer_index, noisy, out)

    monkeypatch.setattr(random, "sample_uniform", sample_per_pass)
    config = fill_default_flags({"backbone": backbone, "ssl": "simgcl"} | options)
    expected = TwoPassOracle(model, config).compute_terms(batch)["simgcl"]
    actual = model(batch)["simgcl"]
    assert len(calls) == 4 * layer_count
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, model), compute_gradients(expected, model))


@pytest.mark.parametrize(("backbone", "ssl"), PAIRS)
def test_exported_embeddings_reproduce_oracle_scores(backbone, ssl):
    graph = make_random_graph(5)
    model = build_small_model(graph, backbone, ssl).eval()
    with torch.no_grad():
        model.backbone.table.mul_(0.3)  # Keep hyperbolic distances below their clamp.
    oracle = oracles.Oracle(model, fill_default_flags({"backbone": backbone, "ssl": ssl}))
    node_scores = oracle.compute_scores(oracle.pool_layers(oracle.compute_layers()))
    expected = node_scores[: graph.users, graph.users :]
    users, items = model.compute_embeddings()
    actual = users @ items.T
    assert_close(-(-actual).acosh().square() if oracle.hyperbolic else actual, expected)


def test_impgcn_test_model_assigns_users_to_several_groups():
    graph = make_random_graph(0)
    backbone = build_small_model(graph, "impgcn").backbone
    features = backbone.table + backbone.operators.full.multiply_dense(backbone.table)
    assert backbone._compute_group_mask(features)[: graph.users].any(dim=0).sum() > 1


def test_lightgcl_factors_approximate_normalised_adjacency():
    graph = make_random_graph(6)
    objective = build_small_model(graph, "lightgcn", "lightgcl", {"ssl.rank": 3}).objective
    scale = np.maximum(graph.degree, 1) ** -0.5
    scales = np.outer(scale[: graph.users], scale[graph.users :])
    block = graph.interactions.toarray() * scales
    actual = (objective.user_factor @ objective.item_factor.T).numpy() * scales
    optimal_error = np.linalg.norm(np.linalg.svdvals(block)[3:])
    assert np.linalg.matrix_rank(actual, tol=1e-5) == 3
    assert optimal_error <= np.linalg.norm(block - actual) < 1.03 * optimal_error


def test_k_means_matches_scipy():
    points = torch.randn(5000, 4, dtype=torch.float64)
    centroids = points[:7].clone()
    expected, labels = kmeans2(points.numpy(), centroids.numpy().copy(), 3, minit="matrix")
    assert run_k_means(points, centroids, 3).tolist() == labels.tolist()
    assert_close(centroids.numpy(), expected)


def test_ncl_prototype_gradient_is_zero_during_warmup():
    graph = make_random_graph(7)
    model = RunConfig.parse({"ssl": "ncl", "ssl.warmup": 2}).build_model(graph)
    for epoch in range(3):
        model.start_epoch(epoch)
        term = model(make_random_batch(graph, 9))["ncl_prototypes"]
        assert compute_gradients(term, model)["objective.backbone.table"].any() == (epoch == 2)


def test_directau_uniformity_is_zero_for_single_triple():
    graph = make_random_graph(7)
    model = build_small_model(graph, "mf", "directau")
    assert model(make_random_batch(graph, 1))["uniformity"] == 0


def test_recdcl_history_stores_unmixed_outputs_of_batch_nodes_only():
    graph = make_random_graph(7)
    model, batch = build_small_model(graph, "lightgcn", "recdcl"), make_random_batch(graph, 6)
    expected, nodes = model.objective.history.clone(), np.r_[batch.users, batch.positives]
    expected[nodes] = model.compute_eval_view().output[nodes]
    model(batch)
    assert_close(model.objective.history, expected)
