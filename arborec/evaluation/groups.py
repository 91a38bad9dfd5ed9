"""Recall by item popularity, user activity and NTCF depth."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from arborec.curvature import compute_curvature, compute_depth_shift
from arborec.evaluation.protocol import EvaluationResult, HeldOut

_PREFERRED_CUTOFF = 20
_DEPTH_LABELS = np.array(["L-1", "L", "L+1"])


class GroupRecall(TypedDict):
    by: str
    group: str
    size: int
    """The user count or, for an item group, the count of the scored users' held-out pairs."""
    k: int
    recall: float


def compute_group_recalls(held_out: HeldOut, result: EvaluationResult) -> list[GroupRecall]:
    """Return the recall of each user group and item group, at the cutoff nearest to 20.

    A user group has its users' mean recall; an item group, the fraction of its held-out pairs that
    were hits. Items unknown to the model are excluded. Depth groups always use the default tau,
    so they are the same for all methods.
    """
    k = min(result.item_hit_counts, key=lambda k: abs(k - _PREFERRED_CUTOFF))
    fitted, users = held_out.fitted, held_out.users
    user_depth, item_depth = np.split(
        compute_depth_shift(compute_curvature(fitted)) + 1, [fitted.shape[0]]
    )
    user_hits_and_sizes = result.user_scores[f"recall@{k}"], np.ones(len(users))
    item_hits_and_sizes = (
        result.item_hit_counts[k],
        held_out.targets[users].sum(axis=0)[: fitted.shape[1]],
    )
    groupings = {
        "user activity": (
            *_split_degree_quartiles(fitted.sum(axis=1)[users], user_hits_and_sizes[1]),
            *user_hits_and_sizes,
        ),
        "item popularity": (
            *_split_degree_quartiles(fitted.sum(axis=0), fitted.sum(axis=0)),
            *item_hits_and_sizes,
        ),
        "user depth": (user_depth[users], _DEPTH_LABELS, *user_hits_and_sizes),
        "item depth": (item_depth, _DEPTH_LABELS, *item_hits_and_sizes),
    }
    return [
        group for by, grouping in groupings.items() for group in _aggregate_groups(by, k, *grouping)
    ]


def _split_degree_quartiles(
    degree: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's group index, and the labels of degree ranges of about equal weight."""
    quantiles = [0.25, 0.5, 0.75, 1]
    ends = np.unique(np.quantile(degree, quantiles, weights=weights, method="inverted_cdf"))
    starts = [degree.min(), *ends[:-1] + 1]
    names = [f"{start:.0f}-{end:.0f}" for start, end in zip(starts, ends, strict=True)]
    return np.searchsorted(ends, degree), np.array(names)


def _aggregate_groups(
    by: str,
    k: int,
    group_indices: np.ndarray,
    names: np.ndarray,
    hits: np.ndarray,
    sizes: np.ndarray,
) -> Iterator[GroupRecall]:
    totals = (np.bincount(group_indices, values, len(names)) for values in (hits, sizes))
    for name, hit, size in zip(names.tolist(), *totals, strict=True):
        if size:
            yield GroupRecall(by=by, group=name, size=int(size), k=k, recall=float(hit / size))
