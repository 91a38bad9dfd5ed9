"""Top-k ranking metrics, in NumPy so that a saved model is evaluated without PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arborec.evaluation.topk import NO_ITEM

USER_METRICS = ("recall", "ndcg", "precision", "hit", "mrr", "map")


class EvaluationResult(NamedTuple):
    scores: dict[str, float]
    user_scores: dict[str, np.ndarray]
    """The per-user values of the `USER_METRICS`, in the order of `HeldOut.users`."""
    item_hit_counts: dict[int, np.ndarray]
    """By cutoff, each item's hit count, of shape (items,)."""


def compute_user_metric(
    name: str, hits: np.ndarray, target_counts: np.ndarray, k: int
) -> np.ndarray:
    """Return the metric `name`, one of `USER_METRICS`, at cutoff `k` for each user.

    `hits` is boolean, (users, ranks). `target_counts`, t, is each user's held-out item count.
    Recall = hits / t. NDCG = Σ_{hits} 1/log₂(rank + 1), divided by the same sum for min(t, k) hits
    at the top. MRR = 1 / the first hit's rank. MAP = Σ_{hits} precision at that rank / t.
    """
    hits = hits[:, :k]
    discounts, ranks = 1 / np.log2(np.arange(2, k + 2)), np.arange(1, hits.shape[1] + 1)
    ideal_dcg = discounts.cumsum()[np.minimum(target_counts, k) - 1]
    formulas = {
        "recall": lambda: hits.sum(axis=1) / target_counts,
        "ndcg": lambda: (hits * discounts[: len(ranks)]).sum(axis=1) / ideal_dcg,
        "precision": lambda: hits.sum(axis=1) / k,
        "hit": lambda: hits.any(axis=1).astype(float),
        "mrr": lambda: (hits / ranks).max(axis=1),
        "map": lambda: (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / target_counts,
    }
    return formulas[name]()


class MetricAccumulator:
    """Accumulates recall, NDCG and `extra_metrics` at each cutoff over batches of users.

    `item_degrees` is each item's training interaction count. The arrays in `sums` are additive,
    so an all-reduce over processes gives the single-process result.
    """

    def __init__(
        self,
        user_count: int,
        item_degrees: np.ndarray,
        cutoffs: Sequence[int],
        extra_metrics: Sequence[str] = (),
    ) -> None:
        self.item_degrees, self.cutoffs = item_degrees, sorted(set(cutoffs))
        self.metric_names = list(dict.fromkeys([*USER_METRICS[:2], *extra_metrics]))
        user_metrics = [name for name in self.metric_names if name in USER_METRICS]
        self.user_scores = {
            name: np.zeros((len(self.cutoffs), user_count)) for name in user_metrics
        }
        # (cutoffs, items): how often each item is recommended, and how often it is a hit.
        self.exposure_counts, self.hit_counts = np.zeros((2, len(self.cutoffs), len(item_degrees)))
        self.sums = [*self.user_scores.values(), self.exposure_counts, self.hit_counts]

    def add_batch(
        self,
        user_indices: np.ndarray,
        items: np.ndarray,
        hits: np.ndarray,
        target_counts: np.ndarray,
    ) -> None:
        """Add the recommendations for `user_indices`. `items` and `hits` are (users, ranks)."""
        for cutoff_index, k in enumerate(self.cutoffs):
            for name, values in self.user_scores.items():
                values[cutoff_index, user_indices] = compute_user_metric(
                    name, hits, target_counts, k
                )
            top_items = items[:, :k]
            np.add.at(self.exposure_counts[cutoff_index], top_items[top_items != NO_ITEM], 1.0)
            np.add.at(self.hit_counts[cutoff_index], top_items[hits[:, :k]], 1.0)

    def compute_result(self) -> EvaluationResult:
        exposure, item_count = self.exposure_counts, len(self.item_degrees)
        total_exposure = np.maximum(exposure.sum(axis=1), 1)
        values = {name: scores.mean(axis=1) for name, scores in self.user_scores.items()}
        values["coverage"] = (exposure > 0).mean(axis=1)
        values["popularity"] = exposure @ self.item_degrees / total_exposure
        if "gini" in self.metric_names:
            rank_weights = np.arange(1 - item_count, item_count, 2)
            values["gini"] = np.sort(exposure) @ rank_weights / (item_count * total_exposure)
        names, cutoffs = self.metric_names, list(enumerate(self.cutoffs))
        return EvaluationResult(
            {f"{name}@{k}": float(values[name][i]) for name in names for i, k in cutoffs},
            {f"{name}@{k}": rows[i] for name, rows in self.user_scores.items() for i, k in cutoffs},
            dict(zip(self.cutoffs, self.hit_counts, strict=True)),
        )
