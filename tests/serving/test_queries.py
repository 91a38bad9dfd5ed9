"""Queries with new history items, explanations and the best-seller fallback."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from arborec import Recommender
from arborec.serving import backend
from arborec.serving.explanations import build_contribution_function
from arborec.serving.scorers import Ensemble, GraphFilter, QueryBatch, normalize_interactions
from arborec.serving.store import SavedModel
from tests.serving.test_recommending import get_planted_group, group_items_by_query
from tests.serving.test_scorers import FITTED_ON, PERSONALIZED_SCORERS, SCORER_NAMES

LINEAR_SCORERS = ["itemknn", "ease", "chebycf"]


@pytest.fixture
def build_recommender(split, scorers):
    return lambda scorer_name: Recommender(
        SavedModel.from_split(split, FITTED_ON, scorers[scorer_name])
    )


@pytest.fixture(scope="module")
def model_directory(split, scorers, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    SavedModel.from_split(split, FITTED_ON, scorers["blend"]).write(path)
    return path


def get_train_items(split, user):
    row = split.user_ids.to_pylist().index(user)
    return split.item_ids.take(split.train[[row]].indices).to_pylist()


def compute_dense_weights(scorer, fitted):
    if not isinstance(scorer, GraphFilter):
        return csr_array(scorer.weights).toarray()
    q, degree_scales = normalize_interactions(fitted).toarray(), fitted.sum(axis=0) ** scorer.beta
    powers = (np.linalg.matrix_power(q.T @ q, n + 1) for n in range(len(scorer.coefficients)))
    polynomial = sum(c * power for c, power in zip(scorer.coefficients, powers, strict=True))
    low_rank = scorer.alpha * scorer.vectors @ scorer.vectors.T
    return (polynomial + low_rank) * degree_scales / degree_scales[:, None]


@pytest.mark.parametrize("scorer_name", [*LINEAR_SCORERS, "blend"])
def test_because_is_largest_term_of_linear_score(scorer_name, split, scorers):
    fitted = split.merge_splits(*FITTED_ON)
    names = LINEAR_SCORERS if scorer_name == "blend" else [scorer_name]
    members, seen = [scorers[name] for name in names], fitted.toarray()
    terms = 0  # (user_count, item_count, item_count)
    for member, weight in zip(members, (0.2, 0.3, 0.5), strict=False):
        member_terms = seen[:, :, None] * compute_dense_weights(member, fitted)
        std = np.nanstd(np.where(seen, np.nan, member_terms.sum(axis=1)), axis=1)
        terms += member_terms * (weight / std[:, None, None] if scorer_name == "blend" else 1)
    scorer = Ensemble(members, (0.2, 0.3, 0.5)) if scorer_name == "blend" else members[0]
    table = Recommender(SavedModel.from_split(split, FITTED_ON, scorer)).recommend(
        k=5, explain=True
    )
    users, items = split.user_ids.to_pylist(), split.item_ids.to_pylist()
    for row in table.to_pylist():
        contributions = terms[users.index(row["user"]), :, items.index(row["item"])]
        assert contributions.sum() == pytest.approx(row["score"], rel=1e-3)
        actual = contributions[items.index(row["because"])]
        assert actual == pytest.approx(contributions.max(), rel=1e-3)


@pytest.mark.parametrize("coefficients", [(), (2.0,), (1.0, -0.5), (0.5, 2.0, -1.0)])
@pytest.mark.parametrize("batch_size", [1, 64, 70])
def test_graph_filter_matches_dense_matrix(coefficients, batch_size, monkeypatch):
    monkeypatch.setattr(backend, "_CACHE_BYTES", 0)
    monkeypatch.setattr(backend, "_TRANSPOSE_CHUNK_SIZE", 16)
    rng = np.random.default_rng(0)
    fitted = csr_array(rng.poisson(0.3, (70, 40)).astype(np.float32))
    scorer = GraphFilter(0.3, coefficients, 0.2, rng.standard_normal((40, 3), np.float32))
    weights, batch = compute_dense_weights(scorer, fitted), QueryBatch(fitted[:batch_size])
    scores = scorer.build_batch_score_function(fitted)(batch)
    np.testing.assert_allclose(scores, batch.history @ weights, atol=1e-4)
    history, items = fitted[[0]], np.array([7, 2, 30])
    expected = history.data[:, None] * weights[history.indices][:, items]
    actual = build_contribution_function(scorer, fitted)(batch, 0, items)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("scorer_name", PERSONALIZED_SCORERS)
def test_because_is_in_planted_group_of_item(scorer_name, build_recommender):
    history = ["i3", "i9", "i15", "i4", "i10", "i16"]
    recommender = build_recommender(scorer_name)
    table = recommender.for_history(history, 8, explain=True)
    assert table.drop_columns("because").equals(recommender.for_history(history, 8))
    for row in table.to_pylist():
        assert row["because"] in history
        assert get_planted_group(row["because"]) == get_planted_group(row["item"])


def test_because_is_null_for_popularity(build_recommender):
    table = build_recommender("popularity").recommend("007", explain=True)
    assert table["because"].null_count == 10


@pytest.mark.parametrize("scorer_name", PERSONALIZED_SCORERS)
def test_history_changes_known_users_recommendations(scorer_name, build_recommender, split):
    recommender, train_items = build_recommender(scorer_name), get_train_items(split, "u9")
    before = recommender.recommend("u9")
    assert recommender.recommend("u9", history=train_items[:2]).equals(before)
    new_items = [f"i{n}" for n in range(4, 70, 6)]
    after = recommender.recommend("u9", history=new_items, explain=True).to_pandas()
    assert not set(after["item"]) & {*new_items, *train_items}
    assert set(after["because"]) & set(new_items)
    scores = [
        recommender.recommend("u9", history=items, allow="i88", exclude="none")["score"][0].as_py()
        for items in ([], new_items)
    ]
    assert scores[1] > scores[0]
    if scorer_name in LINEAR_SCORERS:
        cold_start = recommender.for_history(train_items + new_items, exclude="none")
        known_user = recommender.recommend("u9", history=new_items, exclude="none")
        assert known_user.drop_columns("user").equals(cold_start.drop_columns("user"))


@pytest.mark.parametrize("scorer_name", SCORER_NAMES)
def test_fallback_returns_labelled_best_sellers_for_unknown_ids(scorer_name, build_recommender):
    recommender, options = build_recommender(scorer_name), {"k": 3, "deny": "i3", "fallback": True}
    popularity = build_recommender("popularity")
    best_sellers = popularity.recommend("u9", 3, exclude="none", deny="i3")["item"].to_pylist()
    for run_query, ids in (
        (recommender.recommend, ["nobody", "u9", "none", "007"]),
        (recommender.buy_again, ["nobody", "u9", "none", "007"]),
        (recommender.similar, ["nothing", "i4", "none", "i5"]),
    ):
        table = run_query(ids, **options)
        assert table["source"].to_pylist() == (["best-sellers"] * 3 + ["model"] * 3) * 2
        actual, query_column = (
            group_items_by_query(table, table.column_names[0]),
            table.column_names[0],
        )
        assert list(actual) == ids and actual[ids[0]] == actual[ids[2]] == best_sellers
        assert (
            group_items_by_query(run_query(ids[1::2], k=3, deny="i3"), query_column).items()
            <= actual.items()
        )
    for history in ([], ["nothing"]):
        assert recommender.for_history(history, **options)["item"].to_pylist() == best_sellers
    unknown_user = recommender.recommend("nobody", history="i4", **options)
    assert (
        group_items_by_query(unknown_user)["nobody"]
        == group_items_by_query(recommender.for_history("i4", **options))["new"]
    )


@pytest.mark.parametrize("scorer_name", ["embeddings", "blend"])
def test_similar_for_all_items_matches_single_queries(scorer_name, build_recommender):
    batched = group_items_by_query(build_recommender(scorer_name).similar(k=3), "like")
    assert len(batched) == 90
    for item in ("=1+1", "i40", "i89"):
        assert build_recommender(scorer_name).similar(item, 3)["item"].to_pylist() == batched[item]


def test_output_is_replaced_only_with_flag_and_on_success(model_directory, run_cli):
    Path("a.csv").write_text("previous")
    Path("a.csv").chmod(0o640)
    flags = "recommend", model_directory, "--out", "a.csv", "--user", "u9", "nobody", "--explain"
    assert "already exists" in run_cli(*flags, "--fallback")[2]
    assert "unknown user 'nobody'" in run_cli(*flags, "--replace")[2]
    assert Path("a.csv").read_text() == "previous"
    assert run_cli(*flags, "--fallback", "--replace")[0] == 0
    assert list(pd.read_csv("a.csv"))[-3:] == ["name", "because", "source"]
    assert [(f.name, f.stat().st_mode & 0o777) for f in Path().iterdir()] == [("a.csv", 0o640)]


@pytest.mark.parametrize(
    ("flags", "row_count"),
    [
        ("--history --fallback", 2),
        ("--user u9 --history i3 --explain", 2),
        ("--similar i3 i4", 4),
        ("--similar_all", 180),
        ("--all --buy_again", 240),
    ],
)
def test_recommend_prints_expected_row_count(model_directory, run_cli, flags, row_count):
    assert (
        len(run_cli("recommend", model_directory, *flags.split(), "-k", 2)[1].splitlines())
        == row_count + 1
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--user u9 u8 --history i3", "one user"),
        ("--all --history i3", "cannot be combined with"),
        ("--similar i3 --explain", "cannot be combined with"),
        ("--user u9 --buy_again --exclude none", "cannot be combined with"),
        ("--user nobody --buy_again", "unknown user"),
        ("--all --replace", "needs --out"),
        ("--all --replace --out .", "already exists"),
        ("--history", "--fallback"),
    ],
)
def test_invalid_flag_combination_prints_error_and_no_output(
    model_directory, run_cli, flags, message
):
    status, out, err = run_cli("recommend", model_directory, *flags.split())
    assert (status, out) == (2, "") and message in err
