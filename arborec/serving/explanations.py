"""Attribution of each recommendation to one item of the history.

A linear scorer computes s_i = Σ_h r_h W_hi, so history item h contributes r_h W_hi to item i.
"""

from collections.abc import Callable
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from arborec.evaluation.topk import NO_ITEM
from arborec.serving import scorers
from arborec.serving.scorers import Ensemble, QueryBatch, Scorer

ContributionFunction = Callable[[QueryBatch, int, np.ndarray], np.ndarray]
"""Maps a scored batch, a row of it and some items to contributions: (history_length, items)."""

_WeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps row and column indices to that block of W."""


def find_top_contributors(
    compute_contributions: ContributionFunction, batch: QueryBatch, ranked_items: np.ndarray
) -> np.ndarray:
    """Return the history item that contributes most to each of `ranked_items`: (batch_size, k).

    An entry is `NO_ITEM` if no contribution is positive.
    """
    contributors = np.full_like(ranked_items, NO_ITEM)
    for row, padded_items in enumerate(ranked_items):
        history, items = _get_history(batch, row)[0], padded_items[padded_items != NO_ITEM]
        if len(history) and len(items):
            contributions = compute_contributions(batch, row, items)
            top_items = history[contributions.argmax(axis=0)]
            is_positive = contributions.max(axis=0) > 0
            contributors[row, : len(items)] = np.where(is_positive, top_items, NO_ITEM)
    return contributors


def build_contribution_function(scorer: Scorer, fitted: csr_array) -> ContributionFunction:
    match scorer:
        case Ensemble():
            return _build_ensemble_function(scorer, fitted)
        case scorers.Embeddings():
            fold_in = scorer.build_fold_in(fitted)
            return lambda batch, row, items: fold_in.compute_contributions(
                *_get_history(batch, row), items
            )
        case scorers.GraphFilter():
            return _build_linear_function(_build_filter_weight_function(scorer, fitted))
        case scorers.DenseWeights(weights):
            return _build_linear_function(lambda rows, columns: weights[np.ix_(rows, columns)])
        case scorers.SparseWeights(weights):
            return _build_linear_function(lambda rows, columns: weights[rows][:, columns].toarray())
    return _build_linear_function(lambda rows, columns: np.zeros((len(rows), len(columns))))


def _get_history(batch: QueryBatch, row: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the item indices and the counts of one query's history."""
    entries = slice(*batch.history.indptr[row : row + 2])
    return batch.history.indices[entries], batch.history.data[entries]


def _build_linear_function(compute_weights: _WeightFunction) -> ContributionFunction:
    def compute_contributions(batch: QueryBatch, row: int, items: np.ndarray) -> np.ndarray:
        history, counts = _get_history(batch, row)
        return counts[:, None] * compute_weights(history, items)

    return compute_contributions


def _build_ensemble_function(ensemble: Ensemble, fitted: csr_array) -> ContributionFunction:
    member_functions = [build_contribution_function(member, fitted) for member in ensemble.parts]

    def compute_contributions(batch: QueryBatch, row: int, items: np.ndarray) -> np.ndarray:
        assert batch.member_scales is not None
        members = zip(member_functions, batch.member_scales[ensemble], strict=True)
        terms = [scales[row] * function(batch, row, items) for function, scales in members]
        return np.sum(terms, axis=0)

    return compute_contributions


def _build_filter_weight_function(
    scorer: scorers.GraphFilter, fitted: csr_array
) -> _WeightFunction:
    """W = D^-β [c₁P + c₂P² + … + α V Vᵀ] D^β."""
    degree_scales = scorers.compute_degree_power(fitted, axis=0, power=scorer.beta)
    operator, vectors = scorers.ItemOperator(fitted), scorer.vectors

    def compute_weights(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        block = scorer.alpha * vectors[rows] @ vectors[columns].T
        powers = islice(operator.iterate_power_blocks(rows, columns), len(scorer.coefficients))
        for coefficient, power in zip(scorer.coefficients, powers, strict=True):
            block += coefficient * power
        return block * degree_scales[columns] / degree_scales[rows, None]

    return compute_weights
