"""Test the optimized propagation against `propagate_all`, and the hooks for custom components."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from arborec.backbones import IMPGCN, Backbone, LightGCN
from arborec.backbones.propagation import propagate_noisy, propagate_with_adjacency
from arborec.graph import Graph, NodeSubset, Normalisation
from arborec.kernels import unit
from arborec.losses import BPR
from arborec.model import Model
from arborec.ssl import EdgeDropout, Objective
from tests import oracles
from tests.graphs import compute_gradients, make_random_batch, make_random_graph

GRAPH = make_random_graph(0)
ADJACENCY = oracles.build_adjacency(GRAPH)


class NormalizedMessageBackbone(Backbone):
    """LightGCN++: Eˡ = D^-0.6 A D^0.1 unit(Eˡ⁻¹). It pools the layers, not the messages."""

    def normalisation(self, graph):
        degree = np.maximum(graph.degree, 1)
        return Normalisation(degree**-0.6, degree**0.1, np.zeros(graph.nodes))

    def message(self, number, own):
        return unit(own)


class AllHooksBackbone(Backbone):
    """Overrides `normalisation` (with a self-loop), `layer` and, optionally, `message`."""

    nonlinear_message = False

    def normalisation(self, graph):
        return graph.get_self_loop_normalisation()

    def message(self, number, own):
        return (number * own).tanh() if self.nonlinear_message else own

    def layer(self, number, own, neighbours):
        return own / number + neighbours


def add_deterministic_noise(layer):
    return layer + 0.1 * oracles.sample_deterministic_uniform(layer)


def assert_same_layers(backbone, actual, expected):
    assert_close(actual, expected)
    weights = torch.randn_like(torch.stack(expected))
    losses = [(torch.stack(layers) * weights).sum() for layers in (actual, expected)]
    assert_close(*(torch.autograd.grad(x, backbone.table, retain_graph=True) for x in losses))


@given(
    depths=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    nodes=st.sets(st.integers(0, GRAPH.nodes - 1), min_size=1),
    nonlinear_message=st.booleans(),
)
def test_optimized_propagation_paths_match_propagate_all(depths, nodes, nonlinear_message):
    backbone = AllHooksBackbone(GRAPH, 3, np.resize(depths, GRAPH.nodes)).double()
    backbone.nonlinear_message, backbone.linear = nonlinear_message, not nonlinear_message
    rows, all_nodes = NodeSubset(GRAPH, np.array([*nodes])), NodeSubset(GRAPH)

    def compute_reference_layers(noise=None):
        layers = backbone.propagate_all(backbone.table, backbone.operators.full, noise).layers
        return [layer[rows.select_rows(np.arange(GRAPH.nodes))] for layer in layers]

    full_view = backbone.propagate_subset(all_nodes)
    assert_same_layers(backbone, backbone.propagate_subset(rows).layers, compute_reference_layers())
    assert_same_layers(
        backbone,
        backbone.propagate_subset(rows, add_deterministic_noise).layers,
        compute_reference_layers(add_deterministic_noise),
    )
    for clean_view in (full_view, backbone.propagate_subset(rows)):
        assert_same_layers(
            backbone,
            propagate_noisy(backbone, clean_view, rows, add_deterministic_noise).layers,
            compute_reference_layers(add_deterministic_noise),
        )
    assert_same_layers(
        backbone,
        propagate_with_adjacency(backbone, full_view, rows, ADJACENCY.matmul),
        compute_reference_layers(),
    )


def test_backbone_pools_layer_outputs_instead_of_messages():
    backbone = NormalizedMessageBackbone(GRAPH, 4, 2).double()
    degree = ADJACENCY.sum(1).clamp_min(1)
    layers = [backbone.table]
    for _ in range(2):
        layers.append(
            degree[:, None] ** -0.6 * ADJACENCY * degree**0.1 @ oracles.normalize_rows(layers[-1])
        )
    assert_same_layers(backbone, [torch.cat(backbone())], [sum(layers) / 3])


def test_impgcn_propagates_first_layer_noise_to_later_layers():
    backbone, offsets = IMPGCN(GRAPH, dim=4, layers=4).double().eval(), [0, 0, 0, 1.0]
    clean_layers = backbone.propagate_subset(NodeSubset(GRAPH)).layers
    noisy_layers = backbone.propagate_subset(
        NodeSubset(GRAPH), lambda layer: layer + offsets.pop()
    ).layers
    assert_close(noisy_layers[2], backbone.operators.full.multiply_dense(noisy_layers[1]))
    assert all(
        (a - b).abs().max() > 0.1 for a, b in zip(clean_layers[1:], noisy_layers[1:], strict=True)
    )


class SGL(Objective):
    def __init__(self, backbone):
        super().__init__(backbone)
        self.graphs = torch.nn.ModuleList(EdgeDropout(backbone, 0.3) for _ in range(2))

    def start_epoch(self, epoch):
        for edges in self.graphs:
            edges.resample_edges()

    def terms(self, view, batch):
        first, second = (self.view_over(edges, batch.users).output for edges in self.graphs)
        return {
            "sgl": oracles.compute_info_nce(first[batch.users], second[batch.users], 0.2).mean()
        }


def build_sgl_model():
    backbone = LightGCN(GRAPH, dim=4)
    return Model(SGL(backbone), BPR(backbone.geometry))


def test_view_over_edge_dropout_equals_backbone_on_remaining_edges():
    objective, nodes = build_sgl_model().objective, np.arange(0, GRAPH.nodes, 5)
    remaining_edges = objective.graphs[0].build_graph().interactions
    assert remaining_edges.nnz == pytest.approx(0.7 * GRAPH.interactions.nnz, rel=0.15)
    assert (remaining_edges > GRAPH.interactions).nnz == 0
    reference = LightGCN(remaining_edges, dim=4)
    reference.load_state_dict(objective.backbone.state_dict())
    actual = objective.view_over(objective.graphs[0], nodes).output[nodes]
    assert_close(actual, torch.cat(reference())[nodes])


def test_edge_dropout_is_built_once_per_epoch_and_restored_from_checkpoint(monkeypatch):
    model = build_sgl_model()
    resumed = build_sgl_model()
    batch = make_random_batch(GRAPH, 8)
    build_calls = []
    build_operator = Graph.build_operator
    monkeypatch.setattr(
        Graph, "build_operator", lambda *args: build_calls.append(1) or build_operator(*args)
    )
    before = model(batch)["sgl"]
    model.start_epoch(1)
    assert before != model(batch)["sgl"] == model(batch)["sgl"]
    assert len(build_calls) == 4

    resumed(batch)
    torch.save(model.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (resumed, copy.deepcopy(model)):
        assert_close(
            *(compute_gradients(m(batch)["sgl"], m) for m in (model, other)), rtol=0, atol=0
        )
