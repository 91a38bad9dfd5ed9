"""Evaluate the popularity baseline, which every model should outperform."""

from collections.abc import Sequence

import numpy as np
import torch

from arborec.evaluation.protocol import HeldOut


def score_popularity(
    held_out: HeldOut, cutoffs: Sequence[int], metrics: Sequence[str] = ()
) -> dict[str, float]:
    """Return the metrics of `--baseline popularity` without ranking all items.

    With items sorted by popularity, a user's top k lie within the first k + (seen item count)
    items, so only those are ranked.
    """
    item_count = held_out.fitted.shape[1]
    order = np.argsort(-held_out.fitted.sum(axis=0), kind="stable")
    full_order = np.concatenate([order, np.arange(item_count, held_out.targets.shape[1])])
    targets, hidden = (matrix[:, full_order] for matrix in (held_out.targets, held_out.seen_mask))
    reordered, seen_counts = (
        HeldOut(targets, hidden, held_out.fitted[:, order]),
        np.diff(hidden.indptr),
    )

    def score_top_items(users: np.ndarray) -> torch.Tensor:
        candidate_count = min(max(cutoffs) + int(seen_counts[users].max()), item_count)
        return torch.arange(0, -candidate_count, -1, dtype=torch.float64).repeat(len(users), 1)

    return reordered.evaluate_ranking(score_top_items, cutoffs, metrics).scores
