"""Evaluation of cold-start users, whom a model was not fitted on, by fold-in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.evaluation.protocol import HeldOut
from arborec.serving.scorers import QueryBatch
from arborec.serving.store import SavedModel


class ColdStartResult(NamedTuple):
    """The field names are the keys of `new_users` in `metrics.json`."""

    users: int
    scores: dict[str, float]
    popularity: dict[str, float]
    """The metrics of best-sellers, for the same users and targets."""


def evaluate_cold_start(
    model: SavedModel, cutoffs: Sequence[int], metrics: Sequence[str] = ()
) -> ColdStartResult | None:
    """A history is a user's validation rows and the earlier half of their test rows.

    The later half are the targets. Return `None` if no cold-start user has both.
    """
    fitted = model.fitted
    fitted_user_count, fitted_item_count = fitted.shape
    if fitted_user_count == len(model.users):
        return None
    split = model.to_split()
    earlier, later = _split_visits(split.count_interactions("test"), fitted_user_count)
    history = (split.valid + earlier)[fitted_user_count:]
    nonempty_rows = np.flatnonzero(np.diff(history.indptr))
    history, targets = history[nonempty_rows], later[nonempty_rows + fitted_user_count]
    if not model.is_fitted_on_counts:
        history = history.sign()
    excluded = csr_array(history.shape, dtype=bool) if model.seen_are_candidates else history
    held_out = HeldOut(targets, excluded, fitted)
    # `HeldOut` keeps only rows that `fitted` has, but these rows index `history`.
    held_out.users = np.flatnonzero(np.diff(held_out.targets.indptr))
    if not len(held_out.users):
        return None
    compute_scores = model.scorer.build_batch_score_function(fitted)
    history, item_degrees = history[:, :fitted_item_count], fitted.sum(axis=0)

    def score_by_popularity(users: np.ndarray) -> np.ndarray:
        return np.tile(item_degrees, (len(users), 1))

    def score_by_history(users: np.ndarray) -> np.ndarray:
        batch = QueryBatch(history[users])
        scores = compute_scores(batch)
        scores[np.diff(batch.history.indptr) == 0] = item_degrees  # No history item is fitted.
        return scores

    model_metrics, popularity_metrics = (
        held_out.evaluate_numpy_ranking(score_function, cutoffs, metrics).scores
        for score_function in (score_by_history, score_by_popularity)
    )
    return ColdStartResult(len(held_out.users), model_metrics, popularity_metrics)


def _split_visits(interactions: InteractionCounts, first_user: int) -> tuple[csr_array, csr_array]:
    """Return the earlier and the later half of the visits of each user from `first_user` on.

    A visit is the pairs that share a last timestamp, so no basket predicts itself, and a single
    visit is in the later half. Without timestamps, each pair is a visit, in random order.
    """
    counts, start = interactions.counts, interactions.counts.indptr[first_user]
    users, items = (indices[start:] for indices in counts.tocoo().coords)
    if interactions.last_times is None:
        times = np.random.RandomState(0).permutation(len(users))
    else:
        times = interactions.last_times[start:]
    visits, visit_indices = np.unique(np.stack([users, times]), axis=1, return_inverse=True)
    starts, ends = (np.searchsorted(visits[0], users, side) for side in ("left", "right"))
    is_early = visit_indices.ravel() - starts < (ends - starts) // 2
    earlier, later = (
        csr_array((counts.data[start:][mask], (users[mask], items[mask])), counts.shape)
        for mask in (is_early, ~is_early)
    )
    return earlier, later
