"""Test NeuMF and UltraGCN against their equations, and FKAN's `rank_with` option."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from arborec.backbones import FKAN
from arborec.baselines import NeuMF, UltraGCN
from tests.graphs import make_random_batch, make_random_graph

GRAPH = make_random_graph(0)
R = GRAPH.interactions.toarray().astype(float)


def compute_scores(baseline):
    return baseline.build_score_function()(np.arange(GRAPH.users)).double().numpy()


def test_fkan_rank_with_table_returns_embedding_table_in_eval_mode():
    backbone = FKAN(GRAPH, dim=4, rank_with="table")
    assert torch.cat(backbone()).shape[1] == 12
    assert_close(torch.cat(backbone.eval()()), backbone.table)


def test_neumf_scores_and_loss_match_reference():
    model = NeuMF(GRAPH, dim=4, hidden=(6, 5, 3)).double().eval()
    batch = make_random_batch(GRAPH, 9)
    model.factors.data *= 100
    model.features.data *= 100
    users, items = torch.cartesian_prod(
        torch.arange(GRAPH.users), torch.arange(GRAPH.users, GRAPH.nodes)
    ).T
    hidden = torch.cat([model.features[users], model.features[items]], 1)
    for layer in model.layers:
        hidden = layer(hidden).relu()
    s = model.output(torch.cat([model.factors[users] * model.factors[items], hidden], 1)).view(
        R.shape
    )
    assert_close(torch.from_numpy(compute_scores(model)), s)
    logits = torch.cat([s[batch.users, side - GRAPH.users] for side in batch.sides[1:]])
    labels = (torch.arange(18) < 9).double()
    assert_close(model(batch)["bce"], F.binary_cross_entropy_with_logits(logits, labels))


def test_ultragcn_weights_and_loss_terms_match_reference():
    model, batch = UltraGCN(GRAPH, dim=4, negatives=7).double(), make_random_batch(GRAPH, 40)
    model.table.data.normal_()

    def compute_degree_weights(row_degrees, column_degrees):
        return np.outer(
            np.sqrt(row_degrees + 1) / np.maximum(row_degrees, 1), 1 / np.sqrt(column_degrees + 1)
        )

    beta = torch.from_numpy(1e-7 + compute_degree_weights(R.sum(1), R.sum(0)))
    omega = R.T @ R * compute_degree_weights(*[(R.T @ R).sum(1)] * 2)
    truncated_omega = model.omega.toarray()
    assert np.sort(truncated_omega)[:, -10:] == pytest.approx(np.sort(omega)[:, -10:])
    assert (
        truncated_omega == pytest.approx(omega * (truncated_omega > 0))
        and (truncated_omega > 0).sum(1).max() == 10
    )

    u, i = batch.users, batch.positives - GRAPH.users
    s = model.table[: GRAPH.users] @ model.table[GRAPH.users :].T
    with torch.random.fork_rng():
        negatives = np.resize(torch.randperm(GRAPH.items), (5, 7))  # Five groups cover all items.
    users, user_index = np.unique(u, return_inverse=True)
    negatives = negatives[user_index // -(-len(users) // 5)]
    expected = {
        "positives": (beta * F.softplus(-s))[u, i].sum(),
        "negatives": 200 * (beta * F.softplus(s))[u[:, None], negatives].mean(1).sum(),
        "items": 1e-3 * (torch.from_numpy(truncated_omega[i]) * F.softplus(-s[u])).sum(),
        "penalty": 1e-4 * model.table.square().sum() / 2,
    }
    assert_close(model(batch), expected)
