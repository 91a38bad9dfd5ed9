"""A log with repeats and cold-start users: storage, buy-again, and evaluation of new users."""

import json
from dataclasses import replace

import numpy as np
import pytest

from arborec import Recommender
from arborec.baselines import ItemKNN
from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.serving.buy_again import COUNT_ONLY_RULE, BuyAgainRule, evaluate_rule, select_rule
from arborec.serving.cold_start import evaluate_cold_start
from arborec.serving.store import SavedModel
from tests.serving.orders import generate_orders
from tests.serving.test_recommending import group_items_by_query


def fit_item_knn(log, **settings):
    split = load_split(log, DataSettings(split="global_time", **settings))
    return split, SavedModel.from_split(
        split, ("train",), ItemKNN(Graph(split.merge_splits("train"))).fit()
    )


@pytest.fixture(scope="module")
def log():
    return generate_orders()


def select_split_rows(log, split, split_index):
    """A split ends at its last new pair; the repeats that follow belong to the next split."""
    end_times = [-1, *(last for _, last in split.periods[:2]), np.inf]
    return log[log.time.between(*end_times[split_index : split_index + 2], inclusive="right")]


@pytest.mark.parametrize("keep_repeats", [False, True])
def test_saved_model_round_trips_full_split(log, keep_repeats, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rated = log.assign(rating=np.where(log.time % 9, 5, 1))
    split, model = fit_item_knn(rated, keep_repeats=keep_repeats, min_rating=3)
    model.write("~")
    restored = SavedModel.read(tmp_path)
    assert split.dropped.nnz and restored.fitted.shape[0] < len(split.user_ids)
    assert (restored.fitted != split.merge_splits("train")).nnz == 0
    expected = replace(split, sources=(), steps=()).to_arrays()
    np.testing.assert_equal(restored.to_split().to_arrays(), expected)


def test_buy_again_scores_match_formula(log):
    split, model = fit_item_knn(log)
    rule = select_rule(split)
    pairs = log.groupby(["user", "item"]).time.agg(["size", "max"]).reset_index()
    age = (pairs["max"].max() - pairs["max"]) / np.ptp(pairs["max"])
    by_item = pairs.groupby("item")["size"]
    rate = (by_item.transform("sum") + 5 * pairs["size"].mean()) / (by_item.transform("size") + 5)
    pairs["expected"] = pairs["size"] * (age + 0.05) ** -rule.recency * rate**rule.loyalty
    recommendations = Recommender(model).buy_again(k=99, deny="i3").to_pandas()
    merged = recommendations.merge(pairs[pairs["item"] != "i3"], how="outer")
    np.testing.assert_allclose(merged.score, merged.expected, rtol=1e-5)
    assert (recommendations.groupby("user").score.diff().dropna() <= 0).all()
    top_two = Recommender(model).buy_again(k=2, deny="i3")
    assert (
        group_items_by_query(top_two)
        == recommendations[recommendations["rank"] <= 2].groupby("user")["item"].agg(list).to_dict()
    )


def test_buy_again_evaluation_ranks_train_rows_against_all_test_rows(log):
    split, _ = fit_item_knn(log)
    order, recalls = split.item_ids.to_pylist(), []
    targets = select_split_rows(log, split, 2).groupby("user")["item"].agg(set)
    for user, rows in select_split_rows(log, split, 0).groupby("user"):
        counts = rows["item"].value_counts()
        expected_items = sorted(counts.index, key=lambda item: (-counts[item], order.index(item)))[
            :3
        ]
        if user in targets:
            recalls.append(len(targets[user].intersection(expected_items)) / len(targets[user]))
    scores = evaluate_rule(split, ("train",), "test", COUNT_ONLY_RULE, [3])
    assert scores["recall@3"] == pytest.approx(np.mean(recalls))


def test_rule_selection_is_independent_of_test_rows(log):
    split, _ = fit_item_knn(log)
    other = replace(
        split, counts_by_split={**split.counts_by_split, "test": split.counts_by_split["train"]}
    )
    assert select_rule(other) == select_rule(split) != BuyAgainRule(0, 0)


def test_evaluate_command_scores_buy_again_above_count_baseline(log, run_cli, tmp_path):
    fit_item_knn(log)[1].write(tmp_path)
    scores = json.loads(run_cli("evaluate", tmp_path, "--buy_again", "--json")[1])
    for name in ("valid", "test"):
        assert scores["buy_again"][name]["ndcg@10"] > scores["own_counts"][name]["ndcg@10"]
    assert "Own counts" in run_cli("evaluate", tmp_path, "--buy_again")[1]
    assert "new users" in run_cli("evaluate", tmp_path)[1]
    assert json.loads(run_cli("evaluate", tmp_path, "--json")[1])["new_users"]["users"]
    fit_item_knn(log.drop_duplicates(["user", "item"]))[1].write(tmp_path)
    assert "no test row repeats" in run_cli("evaluate", tmp_path, "--buy_again")[2]


def test_buy_again_raises_error_for_format_1_model(log):
    with pytest.raises(ArborecError, match="no counts and no times"):
        Recommender(replace(fit_item_knn(log)[1], has_counts=False)).buy_again()


def test_new_user_recall_matches_fold_in_of_first_visits(log):
    split, model = fit_item_knn(log)
    recommender, recalls = Recommender(model), []
    valid, test = select_split_rows(log, split, 1), select_split_rows(log, split, 2)
    for user, rows in test[~test.user.isin(select_split_rows(log, split, 0).user)].groupby("user"):
        last = rows.groupby("item").time.max()
        visits = np.unique(last)
        early = last.isin(visits[: len(visits) // 2])
        history = {*valid["item"][valid.user == user], *last.index[early]}
        if history and (targets := set(last.index) - history):
            recommendations = recommender.for_history(history, 5)["item"].to_pylist()
            recalls.append(len(targets.intersection(recommendations)) / len(targets))
    new = evaluate_cold_start(model, [5])
    assert new.users == len(recalls) > 3
    assert new.scores["recall@5"] == pytest.approx(np.mean(recalls))
    assert new.scores["recall@5"] > new.popularity["recall@5"]
