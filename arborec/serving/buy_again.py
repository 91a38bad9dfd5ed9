"""Ranks a user's own items by how likely the user is to interact with them again.

score = count · (age + ε)^-recency · rate^loyalty

An age runs from the pair's last time to the log's end, as a fraction of the log's duration. An
item's rate is its mean row count per buyer. With both exponents at 0, the score is the count.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.evaluation import metrics
from arborec.evaluation.protocol import HeldOut
from arborec.evaluation.topk import NO_ITEM, Ranking
from arborec.threads import split_into_batches
lazy from arborec.datamodules.split import Split


class BuyAgainRule(NamedTuple):
    recency: float
    loyalty: float


COUNT_ONLY_RULE = BuyAgainRule(0, 0)
DEFAULT_RULE = BuyAgainRule(0.5, 0.5)
_EXPONENTS = (0, 0.25, 0.5, 1)
_EPSILON = 0.05
# An item's rate is shrunk towards the mean rate, with a prior weight of this many buyers.
_PRIOR_BUYER_COUNT = 5
_SELECTION_CUTOFF = 10
_MAX_VALID_USERS = 2_000
_USER_CHUNK_SIZE = 4_096


class BuyAgainRanker:
    """Ranks each user's own items under a `BuyAgainRule`."""

    def __init__(self, interaction_counts: InteractionCounts) -> None:
        self.counts, self._last_times = interaction_counts

    def rank_items(
        self, users: np.ndarray, rule: BuyAgainRule, k: int, is_excluded: np.ndarray | None = None
    ) -> Ranking:
        """Return the top `k` of each user's own items, except those in the mask `is_excluded`."""
        starts, ends = self.counts.indptr[users], self.counts.indptr[users + 1]
        row = np.repeat(np.arange(len(users)), ends - starts)
        entries = np.arange(len(row)) + (ends - np.cumsum(ends - starts))[row]
        if is_excluded is not None:
            is_allowed = ~is_excluded[self.counts.indices[entries]]
            row, entries = row[is_allowed], entries[is_allowed]
        items = self.counts.indices[entries]
        scores = self.counts.data[entries] * self._rates[items] ** rule.loyalty
        scores *= self._ages[entries] ** -rule.recency
        # Positive float32 values sort like their bits, so one key orders by user and then by score.
        order = np.argsort((row << 32) - scores.view(np.int32), kind="stable")
        position = np.arange(len(row)) - np.searchsorted(row, row)
        is_listed = position < k
        order, listed = order[is_listed], (row[is_listed], position[is_listed])
        shape = len(users), min(k, int(position.max(initial=0)) + 1)
        ranking = Ranking(np.full(shape, NO_ITEM), np.zeros(shape, np.float32))
        ranking.items[listed], ranking.scores[listed] = items[order], scores[order]
        return ranking

    @cached_property
    def _ages(self) -> np.ndarray:
        times = self._last_times
        if times is None or not np.fmax.reduce(times) > np.fmin.reduce(times):
            return np.ones(self.counts.nnz, np.float32)
        ages = (np.nanmax(times) - times) / (np.nanmax(times) - np.nanmin(times))
        return np.nan_to_num(ages, nan=1).astype(np.float32) + _EPSILON

    @cached_property
    def _rates(self) -> np.ndarray:
        buyer_counts = np.bincount(self.counts.indices, minlength=self.counts.shape[1])
        row_counts = self.counts.sum(axis=0) + _PRIOR_BUYER_COUNT * self.counts.data.mean()
        return (row_counts / (buyer_counts + _PRIOR_BUYER_COUNT)).astype(np.float32)


def select_rule(split: Split) -> BuyAgainRule:
    """Return the rule with the best NDCG@10 on validation, when fitted on train.

    The grid includes `COUNT_ONLY_RULE`. If validation repeats no train pair, the result is
    `DEFAULT_RULE`. An updated run has no validation rows, and inherits its rule.
    """
    if split.buy_again_rule is not None:
        return BuyAgainRule(*split.buy_again_rule)
    if not split.valid.nnz:
        return DEFAULT_RULE
    ranker, targets = (
        BuyAgainRanker(split.count_interactions("train")),
        split.count_interactions("valid").counts,
    )
    repeat_buyers = np.flatnonzero(np.diff(targets.multiply(ranker.counts).tocsr().indptr))
    if not len(repeat_buyers):
        return DEFAULT_RULE
    users = repeat_buyers[:: len(repeat_buyers) // _MAX_VALID_USERS + 1]
    held_out = _build_unmasked_held_out(targets, ranker)
    target_counts = np.diff(held_out.targets.indptr)[users]

    def compute_ndcg(rule: BuyAgainRule) -> float:
        hits = held_out.find_hits(users, ranker.rank_items(users, rule, _SELECTION_CUTOFF).items)
        return metrics.compute_user_metric("ndcg", hits, target_counts, _SELECTION_CUTOFF).mean()

    return max(
        (BuyAgainRule(*exponents) for exponents in product(_EXPONENTS, repeat=2)), key=compute_ndcg
    )


def evaluate_rule(
    split: Split,
    fitted_on: Sequence[str],
    split_name: str,
    rule: BuyAgainRule,
    cutoffs: Sequence[int],
    extra_metrics: Sequence[str] = (),
) -> dict[str, float]:
    """Rank from the rows of `fitted_on` alone. Every pair in `split_name` is a target."""
    ranker = BuyAgainRanker(split.count_interactions(*fitted_on))
    held_out = _build_unmasked_held_out(split.count_interactions(split_name).counts, ranker)
    users = held_out.users[np.diff(ranker.counts.indptr)[held_out.users] > 0]
    target_counts = np.diff(held_out.targets.indptr)
    degree = ranker.counts.sum(axis=0)[: ranker.counts.indices.max() + 1]
    accumulator = metrics.MetricAccumulator(len(users), degree, cutoffs, extra_metrics)
    for indices in split_into_batches(np.arange(len(users)), _USER_CHUNK_SIZE):
        batch_users = users[indices]
        items = ranker.rank_items(batch_users, rule, max(cutoffs)).items
        accumulator.add_batch(
            indices, items, held_out.find_hits(batch_users, items), target_counts[batch_users]
        )
    return accumulator.compute_result().scores


def _build_unmasked_held_out(targets: csr_array, ranker: BuyAgainRanker) -> HeldOut:
    return HeldOut(targets, csr_array(targets.shape, dtype=bool), ranker.counts)
