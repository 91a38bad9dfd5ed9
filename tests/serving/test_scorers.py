"""Saving, serving and evaluation of every scorer type."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from arborec import Recommender
from arborec.baselines.device import TorchBackend, evaluate_scorer
from arborec.errors import ArborecError
from arborec.serving.rescoring import evaluate_saved_model
from arborec.serving.scorers import Embeddings, Ensemble, ItemScores, compute_score_std
from arborec.serving.store import SavedModel
from arborec.serving.wide_product import multiply_sparse_dense
from tests.run_helpers import start_python, wait_for_exit
from tests.serving.test_recommending import get_planted_group, group_items_by_query

FITTED_ON = ("train",)
PERSONALIZED_SCORERS = ["embeddings", "itemknn", "ease", "chebycf", "wrmf", "blend"]
SCORER_NAMES = [*PERSONALIZED_SCORERS, "popularity"]


@pytest.mark.parametrize("scorer_name", SCORER_NAMES)
def test_saved_model_reproduces_test_metrics(scorer_name, split, scorers, tmp_path):
    model = SavedModel.from_split(split, FITTED_ON, scorers[scorer_name])
    model.write(tmp_path / "model")
    recommendations = Recommender.load(tmp_path).recommend(k=5, exclude="fitted")
    assert recommendations.equals(Recommender(model).recommend(k=5, exclude="fitted"))

    held_out, recommendations = (
        split.build_held_out("test", split.merge_splits(*FITTED_ON)),
        group_items_by_query(recommendations),
    )
    result = evaluate_scorer(scorers[scorer_name], held_out, [5])
    for user, recall in zip(held_out.users, result.user_scores["recall@5"], strict=True):
        targets = split.item_ids.take(split.test[[user]].indices).to_pylist()
        assert recall == np.isin(targets, recommendations[split.user_ids[user].as_py()]).mean()
    assert evaluate_saved_model(SavedModel.read(tmp_path), [5])[0]["test"] == result.scores


@pytest.mark.parametrize("scorer_name", SCORER_NAMES)
def test_torch_backend_matches_numpy_scores(scorer_name, split, scorers, kernel_backend):
    fitted, users = split.merge_splits(*FITTED_ON), np.arange(0, 120, 7)
    actual = scorers[scorer_name].build_score_function(fitted, TorchBackend())(users).numpy()
    expected = scorers[scorer_name].build_score_function(fitted)(users)
    assert expected.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("scorer_name", PERSONALIZED_SCORERS)
def test_history_and_similar_queries_return_planted_group(scorer_name, split, scorers):
    recommender = Recommender(SavedModel.from_split(split, FITTED_ON, scorers[scorer_name]))
    items = recommender.for_history(["i3", "i9", "i15", "i21"], k=6)["item"].to_pylist()
    assert {get_planted_group(item) for item in items} == {3} and "i3" not in items
    items = recommender.similar("i4", k=5)["item"].to_pylist()
    assert {get_planted_group(item) for item in items} == {4} and "i4" not in items


def test_ensemble_scores_match_formula():
    rng = np.random.default_rng(0)
    seen, embedding_tables = (
        rng.random((9, 300)) < 0.2,
        rng.normal(size=(2, 309, 4)).astype(np.float32),
    )
    expected = 0
    for table, weight in zip(embedding_tables, (0.7, 0.3), strict=True):
        scores = table[:9] @ table[9:].T
        top_scores = np.sort(np.where(seen, -np.inf, scores))[:, -100:]
        expected += weight * scores / top_scores.std(axis=1, keepdims=True)
    ensemble = Ensemble(
        [Embeddings("dot", table[:9], table[9:]) for table in embedding_tables], [0.7, 0.3]
    )
    actual = ensemble.build_score_function(csr_array(seen, dtype=np.float32))(np.arange(9))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(width=st.integers(1, 200), density=st.floats(0, 1))
def test_compiled_product_matches_scipy(width, density):
    rng = np.random.default_rng(width)
    matrix = csr_array(rng.random((9, 14), np.float32) * (rng.random((9, 14)) < density))
    x = rng.random((width, 14), np.float32).T
    np.testing.assert_allclose(multiply_sparse_dense(matrix, x), matrix @ x, rtol=1e-6)


def test_score_std_is_infinite_when_candidates_are_tied():
    history = csr_array(np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], np.float32))
    scores = np.array([[9, 5, 5], [1, 2, 3], [0, 0, 0]], np.float32)
    assert (compute_score_std(scores, history) == np.inf).all()


@given(seed=st.integers(0, 1000))
def test_held_out_rows_do_not_change_scores(split, scorers, seed):
    order = np.random.default_rng(seed).permutation(split.train.shape[0])
    shuffled_split = replace(split, valid=split.valid[order], test=split.test[order])
    expected, actual = (
        Recommender(SavedModel.from_split(s, FITTED_ON, scorers["blend"])).recommend(
            "u9", 99, exclude="none"
        )
        for s in (split, shuffled_split)
    )
    assert actual.equals(expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_saving_rejects_non_finite_values(split, scorers, value):
    invalid_scorer = ItemScores(np.array([1, value], np.float32))
    for scorer in (
        invalid_scorer,
        Ensemble([invalid_scorer], [1]),
        Ensemble([scorers["ease"]], [value]),
    ):
        with pytest.raises(ArborecError, match="not finite"):
            SavedModel.from_split(split, FITTED_ON, scorer)


def test_ensemble_serves_and_evaluates_without_torch(split, scorers, tmp_path):
    SavedModel.from_split(split, FITTED_ON, scorers["blend"]).write(tmp_path)
    code = """import sys; from arborec.cli import main
for flags in (["--user", "007"], ["--history", "i3"], ["--similar", "i3"]):
    assert main(["recommend", sys.argv[1], *flags]) == 0
assert main(["evaluate", sys.argv[1], "--groups"]) == 0 and "torch" not in sys.modules"""
    assert "recall@20" in wait_for_exit(start_python("-c", code, tmp_path))[0]


@pytest.mark.parametrize("baseline", ["popularity", "itemknn", "ease", "chebycf"])
def test_closed_form_supports_refit_and_final_fit(baseline, clicks_csv, run_cli):
    flags = "--baseline", baseline, "--refit", "--final", "--out", "run"
    assert run_cli("train", "--data", clicks_csv, *flags)[0] == 0
    assert SavedModel.read(Path("run/tested_model")).fitted_on == ("train", "valid")
    assert SavedModel.read(Path("run")).fitted_on == ("train", "valid", "test")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert json.loads(run_cli("evaluate", "run", "--json")[1]) == {"test": metrics["test"]}
    status, _, message = run_cli("export", "run")
    assert status == 2 and "has no vectors" in message and not Path("run/export").exists()


@pytest.mark.parametrize("seen", ["hidden", "candidates"])
def test_evaluate_reproduces_metrics_with_kept_repeats(seen, clicks_csv, run_cli):
    pd.read_csv(clicks_csv, dtype=str, keep_default_na=False).sample(
        frac=2, replace=True, random_state=0
    ).to_csv("repeats.csv", index=False)
    flags = "--data.keep_repeats", "--data.seen", seen, "--metrics", "popularity", "--out", "run"
    assert run_cli("train", "--data", "repeats.csv", "--baseline", "chebycf", *flags)[0] == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    reevaluated = json.loads(run_cli("evaluate", "run", "--metrics", "popularity", "--json")[1])
    assert reevaluated == {split_name: metrics[split_name] for split_name in ("valid", "test")}
