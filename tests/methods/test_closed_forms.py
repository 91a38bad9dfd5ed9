"""The closed forms against their equations, and their searches against single fits."""

import time

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, random_array

from arborec.baselines import (
    EASE,
    WRMF,
    ChebyCF,
    ItemKNN,
    Popularity,
    Recent,
    closed_form,
    ease,
    neighbours,
)
from arborec.baselines.device import TorchBackend, evaluate_scorer
from arborec.baselines.search import Validator
from arborec.baselines.spectrum import compute_leading_eigenvectors
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.errors import ArborecError
from arborec.evaluation.protocol import HeldOut
from arborec.graph import Graph
from arborec.serving.backend import NUMPY_BACKEND, Backend
from arborec.serving.scorers import normalize_interactions
from arborec.testing import generate_planted_graph
from tests.graphs import make_random_graph

GRAPH = make_random_graph(0)
R = GRAPH.interactions.toarray().astype(float)
USER_DEGREE, ITEM_DEGREE = np.maximum(R.sum(1), 1), np.maximum(R.sum(0), 1)


@pytest.fixture(params=["numpy", "compiled", "portable"])
def compute_scores(request):
    if request.param == "portable":
        request.getfixturevalue("portable_kernels")
    backend: Backend = NUMPY_BACKEND if request.param == "numpy" else TorchBackend()
    users = np.arange(GRAPH.users)
    return lambda method: np.asarray(
        method.fit().build_score_function(GRAPH.interactions, backend)(users)
    )


@pytest.fixture(scope="module")
def data():
    noise = random_array(generate_planted_graph().shape, density=0.08, rng=np.random.default_rng(0))
    return InteractionDataModule((csr_array(generate_planted_graph()) + noise).astype(bool))


def test_popularity_scores_equal_item_degrees(compute_scores):
    assert (compute_scores(Popularity(GRAPH)) == R.sum(0)).all()


def test_recent_ignores_missing_times_and_mistyped_years():
    counts, now = csr_array(np.eye(5, dtype=np.float32)), 1.7e9
    method = Recent(Graph(counts), days=1)
    method.interaction_counts = InteractionCounts(
        counts, np.array([now, now - 60, now - 1e6, np.nan, 7.4e9])
    )
    assert (method.fit().scores >= 1).tolist() == [True, True, False, False, False]


def test_itemknn_matches_truncated_cosine_similarity(compute_scores):
    norms = np.maximum(np.linalg.norm(R, axis=0), 1)
    cosines = R.T @ R / np.outer(norms, norms) * (1 - np.eye(GRAPH.items))
    assert compute_scores(ItemKNN(GRAPH, neighbours=99)) == pytest.approx(R @ cosines, abs=1e-5)
    sorted_weights = np.sort(ItemKNN(GRAPH, neighbours=3).fit().weights.toarray(), axis=0)
    assert sorted_weights[-3:] == pytest.approx(np.sort(cosines, axis=0)[-3:])
    assert not sorted_weights[:-3].any()


@pytest.mark.parametrize("include_self", [False, True])
def test_dense_neighbour_search_matches_sparse(include_self, portable_kernels):
    matrix = csr_array(
        random_array((40, 300), density=0.2, rng=np.random.default_rng(0)), dtype="f"
    )
    arguments = matrix, np.linspace(1, 2, 300), 4, include_self
    sparse = neighbours._find_neighbours_sparse(*arguments)
    dense = neighbours._find_neighbours_dense(*arguments, TorchBackend())
    for (items, values), (expected_items, expected) in zip(dense, sparse, strict=True):
        assert items.tolist() == expected_items.tolist() and values == pytest.approx(expected)


def test_only_histories_over_the_limit_are_subsampled():
    matrix = csr_array(np.arange(6000) < np.array([[6000], [5000], [3]]), dtype="f")
    assert np.diff(neighbours.subsample_long_histories(matrix).indptr).tolist() == [5000, 5000, 3]
    assert matrix.data.all()


@pytest.mark.parametrize(("p", "b", "a"), [(0, 0, 0), (0.3, 0.5, 0.2)])
def test_ease_matches_explicit_inverse(compute_scores, p, b, a):
    c = np.linalg.inv(R.T / USER_DEGREE**b @ R + np.diag(5 + p * R.sum(0)))
    weights = -np.outer(ITEM_DEGREE**a, ITEM_DEGREE**-a) * c / np.diag(c) + np.eye(GRAPH.items)
    actual = compute_scores(EASE(GRAPH, l2=5, degree_l2=p, user_power=b, item_power=a))
    assert actual == pytest.approx(R @ weights, abs=1e-5)


@pytest.mark.parametrize(("rank", "alpha", "square"), [(5, 0.3, -0.5), (5, 0, 0), (999, 1, 1)])
def test_chebycf_matches_dense_filter(compute_scores, rank, alpha, square):
    q = R / np.sqrt(np.outer(USER_DEGREE, ITEM_DEGREE))
    p, v = q.T @ q, np.linalg.svd(q)[2][: min(rank, np.linalg.matrix_rank(q))].T
    expected = R * ITEM_DEGREE**-0.4 @ (p + square * p @ p + alpha * v @ v.T) * ITEM_DEGREE**0.4
    actual = compute_scores(ChebyCF(GRAPH, beta=0.4, rank=rank, alpha=alpha, square=square))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("density", [0.01, 0.3])
def test_leading_eigenvectors_converge_on_flat_spectrum(density):
    matrix = random_array((500, 400), density=density, rng=np.random.default_rng(0)) > 0
    matrix = Graph(matrix).interactions
    q = normalize_interactions(matrix).toarray()
    vectors = compute_leading_eigenvectors(matrix, 16, TorchBackend())
    assert vectors.T @ vectors == pytest.approx(np.eye(16), abs=1e-4)
    singular = np.linalg.svd(q, compute_uv=False)[:16]
    assert np.linalg.norm(q @ vectors, axis=0) == pytest.approx(singular, rel=2e-3)


@pytest.mark.parametrize("method", [Popularity, ItemKNN, EASE, ChebyCF, WRMF])
def test_search_score_matches_refit_with_selected_options(method, data):
    valid = data.build_held_out("valid")
    result = method(data.graph).search_hyperparameters(valid, "ndcg@5")
    reference_scorers = [method(data.graph, **options).fit() for options in (result.options, {})]
    actual, refitted, default_score = (
        evaluate_scorer(s, valid, [5]).scores["ndcg@5"] for s in (result.scorer, *reference_scorers)
    )
    assert result.score == pytest.approx(actual) == pytest.approx(refitted, abs=2e-3)
    assert actual >= default_score


def test_ease_search_on_item_subset_inverts_full_matrix_once(data, monkeypatch):
    valid, matrix_sizes, invert = data.build_held_out("valid"), [], torch.cholesky_inverse
    expected_score = EASE(data.graph).search_hyperparameters(valid).score

    def record_size(matrix):
        matrix_sizes.append(len(matrix))
        return invert(matrix)

    monkeypatch.setattr(ease, "_MIN_SEARCH_ITEMS", 60)
    monkeypatch.setattr(torch, "cholesky_inverse", record_size)
    result = EASE(data.graph).search_hyperparameters(valid)
    assert set(matrix_sizes[:-1]) == {60} and matrix_sizes[-1] == data.graph.items
    assert result.score == pytest.approx(expected_score, rel=0.05)
    refitted = EASE(data.graph, **result.options).fit()
    assert result.scorer.weights == pytest.approx(refitted.weights, abs=1e-5)
    assert result.score == pytest.approx(evaluate_scorer(refitted, valid, [20]).scores["ndcg@20"])


def test_chebycf_search_scores_zero_when_no_candidate_is_a_target():
    targets = csr_array(([1], ([0], [GRAPH.items])), (GRAPH.users, GRAPH.items + 1))
    seen = csr_array(np.pad(R, ((0, 0), (0, 1))))
    held_out = HeldOut(targets, seen, GRAPH.interactions)
    assert ChebyCF(GRAPH).search_hyperparameters(held_out).score == 0


def test_search_preserves_overrides_and_l2_override_disables_normalisation(data):
    def search_options(method, **options):
        valid = data.build_held_out("valid")
        return method(data.graph, **options).search_hyperparameters(valid).options

    assert search_options(EASE, l2=7) == {"l2": 7, "degree_l2": 0, "user_power": 0, "item_power": 0}
    assert search_options(EASE, degree_l2=0.77)["degree_l2"] == 0.77
    assert search_options(WRMF, dim=3, alpha=3, l2=7) == {
        "dim": 3,
        "alpha": 3,
        "l2": 7,
        "sweeps": 12,
    }
    assert search_options(ItemKNN, neighbours=7) == {"neighbours": 7}
    assert search_options(ChebyCF, rank=7, beta=0.77).items() >= {"rank": 7, "beta": 0.77}.items()


def test_coordinate_search_finds_maximum_without_repeats_and_respects_deadline(data):
    grids, start, evaluated_points = {"x": range(9), "y": range(9)}, {"x": 0, "y": 8}, []

    def evaluate_point(point):
        evaluated_points.append(tuple(point.values()))
        return -((point["x"] - 6) ** 2) - (point["y"] - 2) ** 2

    valid = data.build_held_out("valid")
    best_point = Validator(valid, "hit@1").run_coordinate_search(evaluate_point, grids, start)
    assert best_point == {"x": 6, "y": 2}
    assert len(evaluated_points) == len(set(evaluated_points))
    past_deadline = time.monotonic() - 1
    validator = Validator(valid, "hit@1", deadline=past_deadline)
    assert validator.run_coordinate_search(evaluate_point, grids, start) == start
    for method in (ItemKNN, EASE, ChebyCF):
        assert method(data.graph).search_hyperparameters(valid, deadline=past_deadline).score > 0


def test_check_rejects_model_that_exceeds_host_memory(monkeypatch):
    monkeypatch.setattr(closed_form, "get_host_memory_limit", lambda: 1000)
    with pytest.raises(ArborecError, match=r"EASE needs about .* 31 items"):
        EASE.check_graph_size(GRAPH)
