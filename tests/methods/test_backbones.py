import numpy as np
import pytest
import torch
from torch.testing import assert_close

from arborec.backbones import NGCF, NTCF, LightGCN, propagation
from arborec.graph import Graph
from tests.graphs import build_small_model, compute_gradients, make_random_batch, make_random_graph


def test_ntcf_with_infinite_tau_equals_ngcf():
    graph, outputs = make_random_graph(0), []
    for build_backbone in (lambda: NTCF(graph, tau=np.inf, dropout=0.1), lambda: NGCF(graph)):
        torch.manual_seed(0)
        outputs.append(build_backbone()())
    assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_ntcf_depth_is_invariant_to_node_permutation(seed):
    graph, rng = make_random_graph(seed), np.random.default_rng(seed)
    users, items = rng.permutation(graph.users), rng.permutation(graph.items)
    depth = NTCF(graph).depth
    assert set(depth) == {2, 3, 4}
    assert (depth[graph.degree == 0] == 3).all()
    permuted_depth = NTCF(graph.interactions[users][:, items]).depth
    assert (permuted_depth == depth[np.r_[users, graph.users + items]]).all()


def test_ntcf_depth_increases_for_star_hub_and_decreases_for_leaves():
    assert NTCF(np.ones((1, 4))).depth.tolist() == [4, 2, 2, 2, 2]
    assert NTCF(np.ones((1, 4)), max_depth=3).depth.tolist() == [3, 2, 2, 2, 2]
    assert NTCF(np.ones((1, 4)), layers=2, max_depth="layers").depth.tolist() == [2, 1, 1, 1, 1]
    assert NTCF(np.ones((1, 4)), layers=1).depth.tolist() == [2, 1, 1, 1, 1]


def test_lightgcn_penalty_covers_only_initial_embeddings_of_batch():
    graph, penalties = make_random_graph(1), []
    batch = make_random_batch(graph, 3)
    for layer_count in (1, 3):
        model = build_small_model(graph, "lightgcn", options={"backbone.layers": layer_count})
        penalties.append(model(batch)["penalty"])
        (gradient,) = compute_gradients(penalties[-1], model).values()
        assert set(np.flatnonzero(gradient.abs().sum(1))) == set(np.concatenate(batch.sides))
    assert penalties[0] == penalties[1]


def test_graph_from_edge_index_equals_graph_from_matrix():
    graph = make_random_graph(2)
    edges = torch.tensor(np.array(graph.interactions.nonzero())).repeat(1, 2)
    actual = Graph.from_edge_index(edges, graph.users, graph.items)
    assert (actual.interactions != graph.interactions).nnz == 0


def test_backbone_forward_propagates_over_graph_argument():
    first, second = LightGCN(make_random_graph(3)), LightGCN(make_random_graph(4))
    second.load_state_dict(first.state_dict())
    assert_close(first(graph=second.graph.interactions), second())


def test_recomputation_of_noisy_passes_preserves_gradients(monkeypatch):
    graph, gradients = make_random_graph(0), []
    for threshold in (np.inf, 0):
        monkeypatch.setattr(propagation, "_RECOMPUTE_THRESHOLD", threshold)
        model = build_small_model(graph, "ntcf", "simgcl")
        gradients.append(compute_gradients(sum(model(make_random_batch(graph, 9)).values()), model))
    assert_close(*gradients, rtol=0, atol=0)


def test_mf_compute_embeddings_returns_detached_copy():
    model = build_small_model(make_random_graph(0), "mf")
    users, _ = model.compute_embeddings()
    assert not users.requires_grad and users.data_ptr() != model.backbone.table.data_ptr()
