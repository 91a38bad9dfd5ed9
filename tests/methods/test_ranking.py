import numpy as np
import pytest
import pytrec_eval
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.sparse import csr_array

from arborec.evaluation.groups import compute_group_recalls
from arborec.evaluation.protocol import HeldOut
from arborec.evaluation.significance import apply_holm_correction, compute_paired_p_value
from arborec.evaluation.topk import NO_ITEM, select_top_k

EXTRA_METRICS = ["precision", "hit", "mrr", "map", "coverage", "gini", "popularity"]
SCORES = st.sampled_from([-np.inf, 0, 1]) | st.floats(-9, 9, width=32)


def evaluate_scores(scores, targets, seen, cutoffs):
    scores, seen = (
        torch.tensor(np.array(scores), dtype=torch.float32),
        csr_array(np.array(seen, float)),
    )
    held_out = HeldOut(csr_array(np.array(targets)), seen, seen[: len(scores), : scores.shape[1]])
    return held_out, held_out.evaluate_ranking(lambda users: scores[users], cutoffs, EXTRA_METRICS)


@pytest.mark.parametrize(
    ("scores", "ndcg", "recall"), [([9, 0, 5, 4], 0.6131, 0.5), ([9, 4, 5, 0], 0.9197, 1)]
)
def test_ndcg_is_normalized_by_ideal_dcg_of_target_count(scores, ndcg, recall):
    actual = evaluate_scores([scores], [[1, 1, 0, 0]], [[0, 0, 0, 0]], [3])[1].scores
    assert (actual["ndcg@3"], actual["recall@3"]) == (pytest.approx(ndcg, abs=5e-5), recall)


def to_column_major(scores):
    """Return `scores` in an embedding model's layout, which selects the compiled top-k kernel."""
    return torch.from_numpy(scores.T.copy()).T


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, to_column_major])
@pytest.mark.parametrize("seed", range(20))
def test_top_k_matches_stable_sort(convert, seed):
    rng = np.random.default_rng(seed)
    width, k = rng.integers(1, rng.choice([700, 9000])), rng.integers(1, rng.choice([60, 400]))
    scores = rng.integers(rng.choice([1, 5, 10**6]), size=(7, width)).astype(np.float32)
    scores[rng.random(scores.shape) < rng.choice([0, 0.95])] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    expected = np.where(np.take_along_axis(scores, order, 1) > -np.inf, order, NO_ITEM)
    assert (select_top_k(convert(scores), k)[0] == expected).all()


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=SCORES),
    st.integers(1, 45),
)
def test_top_k_returns_finite_scores_and_breaks_ties_by_column(scores, k):
    np.testing.assert_array_equal(select_top_k(to_column_major(scores), k), select_top_k(scores, k))
    for row, actual in zip(scores, select_top_k(scores, k)[0], strict=True):
        best = sorted(np.flatnonzero(row > -np.inf), key=lambda column: -row[column])[:k]
        assert actual.tolist() == best + [NO_ITEM] * (min(k, len(row)) - len(best))


def test_evaluation_masks_seen_item_that_is_also_held_out():
    seen = [[1, 1, 0, 0], [1, 0, 0, 0]]
    held_out, actual = evaluate_scores(
        [[4, 3, 2, 1]] * 2, [[1, 0, 0, 1], [1, 0, 0, 0]], seen, [1, 2]
    )
    assert held_out.users.tolist() == [0]
    assert (actual.scores["recall@1"], actual.scores["recall@2"]) == (0, 1)


def test_group_recall_excludes_pairs_of_unscored_users():
    held_out, actual = evaluate_scores([[2, 1]], [[0, 1], [0, 1]], [[1, 0], [0, 0]], [1])
    groups = [g for g in compute_group_recalls(held_out, actual) if g["by"].startswith("item")]
    assert [(group["size"], group["recall"]) for group in groups] == [(1, 1.0)] * 2


def test_tie_breaking_is_independent_of_targets():
    actual = evaluate_scores(np.zeros((2, 9)), np.eye(9)[[0, 8]], np.zeros((2, 9)), [3])[1]
    assert actual.user_scores["recall@3"].tolist() == [1, 0]
    assert actual.scores["coverage@3"] == 3 / 9


def test_metrics_ignore_padding_when_k_exceeds_candidate_count():
    actual = evaluate_scores([[5, 4, 3, 2, 1]], [[0, 0, 0, 0, 1]], [[1, 1, 1, 0, 0]], [20])[
        1
    ].scores
    assert (actual["coverage@20"], actual["mrr@20"], actual["precision@20"]) == (
        2 / 5,
        1 / 2,
        1 / 20,
    )


def test_evaluation_counts_unknown_item_as_miss_and_skips_unknown_user():
    actual = evaluate_scores([[2, 1]], [[1, 0, 1], [1, 0, 0]], [[0, 1, 0], [0, 0, 0]], [5])[1]
    assert actual.user_scores["recall@5"].tolist() == [0.5]


@pytest.mark.parametrize("seed", range(8))
def test_metrics_match_trec_eval_and_reference_formulas(seed):
    rng, k = np.random.default_rng(seed), (1, 3, 10, 20)[seed % 4]
    scores, samples = -rng.permutation(40 * 60).reshape(40, 60), rng.random((40, 60))
    targets, seen = samples < 0.06, samples > 0.8
    held_out, actual = evaluate_scores(scores, targets, seen, [k, 30])
    recommendations = {
        u: np.argsort(np.where(seen[u], np.inf, -scores[u]))[:k] for u in held_out.users
    }
    qrels = {str(u): {str(i): 1 for i in np.flatnonzero(targets[u])} for u in recommendations}
    run = {
        str(u): {str(i): float(scores[u, i]) for i in items} for u, items in recommendations.items()
    }
    names = {
        "recall": "recall",
        "ndcg": "ndcg_cut",
        "precision": "P",
        "hit": "success",
        "map": "map_cut",
    }
    measures = {name: f"{trec_name}_{k}" for name, trec_name in names.items()} | {
        "mrr": "recip_rank"
    }
    reference = pytrec_eval.RelevanceEvaluator(qrels, set(measures.values())).evaluate(run)
    for name, measure in measures.items():
        expected = [reference[str(user)][measure] for user in recommendations]
        assert actual.user_scores[f"{name}@{k}"] == pytest.approx(expected)
        assert actual.scores[f"{name}@{k}"] == pytest.approx(np.mean(expected))

    recommended_items = np.concatenate(list(recommendations.values()))
    exposure_counts = np.bincount(recommended_items, minlength=60)
    gini = np.abs(exposure_counts[:, None] - exposure_counts).mean() / (2 * exposure_counts.mean())
    expected = [np.mean(exposure_counts > 0), gini, seen.sum(0)[recommended_items].mean()]
    assert [actual.scores[f"{name}@{k}"] for name in EXTRA_METRICS[-3:]] == pytest.approx(expected)


def test_recall_groups_partition_users_and_held_out_pairs():
    rng = np.random.default_rng(0)
    samples = rng.random((50, 80)) / rng.uniform(0.2, 1, 80)
    targets, seen = samples < 0.1, (samples > 0.1) & (samples < 0.4)
    held_out, actual = evaluate_scores(rng.random((50, 80)), targets, seen, [5, 20])
    groups = compute_group_recalls(held_out, actual)
    for by in ("user activity", "user depth", "item popularity", "item depth"):
        sizes, recalls = np.array([(g["size"], g["recall"]) for g in groups if g["by"] == by]).T
        if "user" in by:
            expected = len(held_out.users), actual.user_scores["recall@20"].sum()
        else:
            expected = targets.sum(), actual.user_scores["precision@20"].sum() * 20
        assert len(sizes) > 1
        assert (sizes.sum(), sizes @ recalls) == pytest.approx(expected)
    rarest = next(group for group in groups if group["by"] == "item popularity")
    assert rarest["size"] == targets[:, seen.sum(0) <= int(rarest["group"].split("-")[1])].sum()


@pytest.mark.parametrize("seed", range(5))
def test_paired_p_value_matches_scipy(seed):
    first, second = np.random.default_rng(seed).random((2, 3 + 40 * seed))
    assert compute_paired_p_value(first, second + 0.05) == pytest.approx(
        scipy.stats.ttest_rel(first, second + 0.05).pvalue
    )
    assert compute_paired_p_value(first, first) == 1


def test_holm_correction_is_monotonic_and_capped_at_one():
    assert apply_holm_correction(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )
    assert apply_holm_correction(np.array([0.9, 0.6])).tolist() == [1, 1]
