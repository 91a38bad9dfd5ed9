from itertools import permutations

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F

from arborec.backbones import HRCF, NTCF, LightGCN, structure
from arborec.baselines import Popularity
from arborec.config.recipes import derive_default_recipe, get_paper_recipe
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.config.run import RunConfig
from arborec.datamodules.batches import TripleLoader
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.graph import Graph
from arborec.losses import BPR, Margin
from arborec.model import Model
from arborec.ssl import NLGCL, Objective, RecDCL, SimGCL
from arborec.testing import generate_planted_graph
from examples.own_loss import ScaledBPR
from tests.graphs import make_random_graph

SMALL_GRAPH = Graph(generate_planted_graph())


def derive_recipe(backbone, objective=Objective, loss=BPR, graph=SMALL_GRAPH, typed_flags=None):
    encoder = backbone(graph, dim=4)
    return derive_default_recipe(
        Model(objective(encoder), loss(encoder.geometry)), typed_flags or {}
    )


@pytest.mark.parametrize(
    "backbone", [b for name, b in BUILT_IN_CLASSES["backbone"].items() if name != "mf"]
)
def test_subclass_inherits_default_and_paper_recipes(backbone):
    for objective in BUILT_IN_CLASSES["ssl"].values():
        children = [type("Subclass", (parent,), {}) for parent in (backbone, objective)]
        assert derive_recipe(*children) == derive_recipe(backbone, objective)
        assert get_paper_recipe(*children, "yelp") == get_paper_recipe(backbone, objective, "yelp")


def test_paper_recipe_selects_options_by_component_and_data_set():
    assert get_paper_recipe(HRCF, Objective, "unknown")["backbone.layers"] == 7
    assert get_paper_recipe(HRCF, Objective, "yelp2020")["backbone.layers"] == 3
    assert get_paper_recipe(LightGCN, RecDCL, "yelp")["backbone.dim"] == 2048
    assert get_paper_recipe(NTCF, RecDCL, "kindle") == {"lr": 5e-4, "ssl.alone": True}
    assert not get_paper_recipe(HRCF, RecDCL, "yelp")["ssl.alone"]


def test_default_recipe_applies_custom_component_recipe():
    class CustomObjective(Objective):
        def recipe(self, run):
            return {"warmup": run["epochs"] // 2, "lr": run["lr"] / 2, "backbone.layers": 2}

    reference = derive_recipe(LightGCN)
    actual = derive_recipe(LightGCN, CustomObjective, ScaledBPR, typed_flags={"epochs": 8})
    assert (actual["ssl.warmup"], actual["backbone.layers"], actual["epochs"]) == (4, 2, 8)
    assert (actual["lr"], actual["weight_decay"]) == (
        reference["lr"] / 2,
        2 * reference["weight_decay"],
    )


def test_recipe_scales_weight_with_rows_only_for_sum_reduction():
    for objective, factor in ((NLGCL, 4), (SimGCL, 1)):
        few_rows_recipe, many_rows_recipe = (
            derive_recipe(
                HRCF, objective, Margin, typed_flags={"batch_size": 4096, "ssl.rows": rows}
            )
            for rows in (256, 1024)
        )
        assert few_rows_recipe["ssl.weight"] == pytest.approx(
            factor * many_rows_recipe["ssl.weight"]
        )


@pytest.mark.parametrize("backbone", ["ntcf", "ngcf", "fkan"])
def test_only_default_recipe_initializes_layers_as_identity(backbone):
    def apply_first_layer(recipe):
        config = RunConfig.parse({"backbone": backbone, "recipe": recipe}).apply_recipe(SMALL_GRAPH)
        return config.build_model(SMALL_GRAPH).backbone.eval().layer(1, self_embeddings, neighbours)

    self_embeddings, neighbours = torch.rand(2, 5, 64)
    assert torch.allclose(
        apply_first_layer("default"), F.normalize(self_embeddings + neighbours), atol=1e-6
    )
    assert not torch.allclose(
        apply_first_layer("paper"), F.normalize(self_embeddings + neighbours), atol=0.01
    )


@pytest.mark.parametrize("shape", [(7, 9), (9, 6)])
def test_excess_four_cycles_matches_brute_force_count(shape):
    graph = make_random_graph(3, *shape)
    r = graph.interactions.toarray().astype(float)
    users, items = r.sum(axis=1), r.sum(axis=0)
    four_cycles = sum(
        1 / (users[u] * users[v] * items[i] * items[j])
        for u, v in permutations(range(len(users)), 2)
        for i, j in permutations(np.flatnonzero(r[u] * r[v]), 2)
    )
    random_expectation = (
        np.prod([np.maximum(d - 1, 0).sum() / r.sum() for d in (users, items)]) ** 2
    )
    assert structure.compute_excess_four_cycles(graph) == pytest.approx(
        four_cycles - random_expectation, rel=1e-4
    )


@pytest.mark.parametrize("max_paths", [10**9, 10**5])
@pytest.mark.parametrize("community_count", [1, 2, 8])
def test_excess_four_cycles_grows_with_community_count(community_count, max_paths, monkeypatch):
    monkeypatch.setattr(structure, "_MAX_PATHS", max_paths)
    same_community = np.arange(1200)[:, None] % community_count == np.arange(800) % community_count
    graph = Graph(
        same_community
        & (np.random.default_rng(0).random(same_community.shape) < 0.03 * community_count)
    )
    per_community = (1 - 1 / 24) ** 2 * (1 - 1 / 36) ** 2  # Each node of a cycle needs two edges.
    expected = pytest.approx((community_count - 1) * per_community, abs=0.03, rel=0.03)
    assert structure.compute_excess_four_cycles(graph) == expected


@pytest.fixture(scope="module")
def sparse_grocery():
    """A 10% sample of `grocery`, on which no model is much better than popularity."""
    pairs = sp.coo_array(InteractionDataModule("grocery").split.merge_splits("train", "valid"))
    pairs.data *= np.random.default_rng(1).random(pairs.nnz) < 0.1
    pairs.eliminate_zeros()
    return InteractionDataModule(pairs.tocsr())


@pytest.mark.parametrize("backbone", ["lightgcn", "ntcf"])
def test_default_recipe_does_not_overfit_tiny_data(backbone, sparse_grocery):
    data = sparse_grocery
    config = RunConfig.parse({"backbone": backbone, "backbone.dim": 16}).apply_recipe(data.graph)
    model = config.build_model(data.graph)
    optimizer = model.optimizer(**config.training.optimizer_options)
    batches = TripleLoader(data.graph.interactions, config.training.batch_size, seed=0)
    for step in (step for _ in range(30) for step in batches):
        optimizer.zero_grad()
        sum(model(step.batch).values()).backward()
        optimizer.step()
    model_recall, popularity_recall = (
        data.build_held_out("valid")
        .evaluate_ranking(method.build_score_function(), [20])
        .scores["recall@20"]
        for method in (model, Popularity(data.graph))
    )
    assert model_recall > 0.5 * popularity_recall
