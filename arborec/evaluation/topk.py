"""The k best columns of each row of scores, exactly. Ties go to the lower column.

The scores may be a NumPy array or a tensor on any device. Only a GPU's make it import PyTorch.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from arborec.evaluation.masking import NO_ITEM, get_nonzero_indices
lazy from arborec.evaluation import device_topk
lazy from arborec.kernels import compiled, selection

Scores = Any


class Ranking(NamedTuple):
    """Best first. A row with fewer than k items left ends in `NO_ITEM`."""

    items: np.ndarray
    scores: np.ndarray


def rank_top_k(scores: Scores, rows: np.ndarray, seen_mask: csr_array, k: int) -> Ranking:
    """Rank `rows` by their scores, leaving out the entries of `seen_mask`."""
    if not isinstance(scores, np.ndarray) and not scores.is_cpu:
        return Ranking(*map(_to_numpy, device_topk.rank_top_k(scores, seen_mask[rows], k)))
    # NumPy indexes several times faster than PyTorch, and shares a CPU tensor's memory.
    mask_scores(
        scores if isinstance(scores, np.ndarray) else scores.detach().numpy(), seen_mask[rows]
    )
    return Ranking(*select_top_k(scores, k))


def mask_scores(
    scores: Scores, seen_mask: csr_array
) -> tuple[tuple[np.ndarray, np.ndarray], Scores]:
    """Set the entries of `seen_mask` to −∞. Return their indices and previous scores."""
    indices = get_nonzero_indices(seen_mask, scores.shape[1])
    previous_scores = scores[indices]
    scores[indices] = -math.inf
    return indices, previous_scores


def select_top_values(scores: Scores, k: int) -> np.ndarray:
    """Each row's k highest scores, in ascending order."""
    return np.sort(_to_numpy(_select_candidates(scores, min(k, scores.shape[1]))[1]))


def select_top_k(scores: Scores, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns and values. A score of −∞ is never listed."""
    k = min(k, scores.shape[1])
    if not isinstance(scores, np.ndarray) and scores.T.is_contiguous():
        if compiled.is_available(scores) and k <= selection.MAX_K:
            return selection.select_column_top_k(scores.T, k)
        scores = scores.contiguous()
    # One more than asked for shows whether a tie straddles the cut.
    columns, values = (_to_numpy(array) for array in _select_candidates(scores, k + 1))
    order = np.lexsort((columns, -values))
    columns, values = (np.take_along_axis(array, order, axis=1) for array in (columns, values))
    if values.shape[1] > k:
        for row in np.flatnonzero((values[:, k] == values[:, k - 1]) & (values[:, k] > -math.inf)):
            above = np.count_nonzero(values[row] > values[row, k])
            tied = np.flatnonzero(_to_numpy(scores[row]) == values[row, k])
            columns[row, above:k] = tied[: k - above]
    return np.where(values > -math.inf, columns, NO_ITEM)[:, :k], values[:, :k]


def _select_candidates(scores: Scores, k: int) -> tuple[Scores, Scores]:
    """Columns and values of k best entries per row, in any order.

    Columns are divided into groups. The k groups with the highest maxima hold k best entries, and
    taking maxima is far cheaper than selecting.
    """
    xp = np if isinstance(scores, np.ndarray) else sys.modules["torch"]
    row_count, width = scores.shape
    row = xp.arange(row_count, device=scores.device)[:, None]
    group_size = max(math.isqrt(width // k), 1)
    group_count = width // group_size
    maxima = xp.amax(
        scores[:, : group_size * group_count].reshape(row_count, group_size, group_count), 1
    )
    members = (
        _find_largest(maxima, k)[:, None]
        + group_count * xp.arange(group_size, device=scores.device)[:, None]
    )
    remainder = xp.arange(group_size * group_count, width, device=scores.device) + 0 * row
    candidates = xp.concatenate([members.reshape(row_count, -1), remainder], 1)
    values = _gather_columns(scores, candidates)
    best = _find_largest(values, k)
    return _gather_columns(candidates, best), _gather_columns(values, best)


def _find_largest(values: Scores, k: int) -> Scores:
    k = min(k, values.shape[1])
    if isinstance(values, np.ndarray):
        return np.argpartition(values, -k, axis=1)[:, -k:]
    return values.topk(k, sorted=False).indices


def _gather_columns(values: Scores, columns: Scores) -> Scores:
    if isinstance(values, np.ndarray):
        return values.take(columns + values.shape[1] * np.arange(len(values))[:, None])
    return values.gather(1, columns)


def _to_numpy(array: Scores) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()
