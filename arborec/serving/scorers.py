"""The scorers of saved models.

A scorer is a frozen dataclass of arrays and scalars. Its fields are stored under their names.
R is the (user_count, item_count) matrix that it was fitted on, and r is a row of R or any other
history.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from arborec.evaluation.topk import mask_scores, select_top_values
from arborec.serving.backend import NUMPY_BACKEND, Array, Backend
from arborec.serving.fold_in import LeastSquaresFoldIn, RidgeFoldIn, compute_item_queries

_STD_TOP_K = 100


class QueryBatch(NamedTuple):
    """The input of a scorer, with one row per query."""

    history: csr_array
    """(batch_size, item_count), float32. A fitted user's history is their row of R."""
    users: np.ndarray | None = None
    """(batch_size,): indices of fitted users, or `None` for cold-start users."""
    is_item_query: bool = False
    """Each history is one item, and the scores are similarities to that item."""
    has_new_items: bool = False
    """The histories of `users` have items beyond their rows of R."""
    member_scales: dict[Ensemble, list[np.ndarray]] | None = None
    """If not `None`, an ensemble stores here the scale of each member: (batch_size,)."""

    def select_rows(self, rows: np.ndarray) -> QueryBatch:
        users = None if self.users is None else self.users[rows]
        return self._replace(history=self.history[rows], users=users)


BatchScoreFunction = Callable[[QueryBatch], Array]
"""Returns a new float32 array (batch_size, item_count), which the caller may overwrite."""


class Scorer:
    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        """Precompute the state that all queries share. `fitted` is R."""
        raise NotImplementedError

    def build_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> Callable[[np.ndarray], Array]:
        """Return a function from the indices of fitted users to their scores."""
        compute_scores = self.build_batch_score_function(fitted, backend)
        return lambda users: compute_scores(QueryBatch(fitted[users], users))


@dataclass(frozen=True, eq=False)
class Embeddings(Scorer):
    """The score is the inner product of `users` (user_count, dim) and `items` (item_count, dim)."""

    geometry: str
    users: np.ndarray
    items: np.ndarray

    def build_fold_in(self, fitted: csr_array) -> RidgeFoldIn | LeastSquaresFoldIn:
        """Return the map from a history to a user embedding."""
        return RidgeFoldIn(self.users, self.items, fitted)

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        score_items = backend.build_inner_product(self.items)
        get_fold_in = cache(lambda: self.build_fold_in(fitted))
        get_item_queries = cache(lambda: compute_item_queries(self.items, self.geometry))

        def compute_scores(batch: QueryBatch) -> Array:
            if batch.is_item_query:
                embeddings, scales = get_item_queries()
                scores = score_items(backend.to_array(embeddings[batch.history.indices]))
                return scores * backend.to_array(scales)
            if batch.users is None:
                return score_items(backend.to_array(get_fold_in().embed_histories(batch.history)))
            embeddings = self.users[batch.users]
            if batch.has_new_items:  # Shift the trained embedding by the change in its fold-in.
                before, after = map(
                    get_fold_in().embed_histories, (fitted[batch.users], batch.history)
                )
                embeddings = embeddings + (after - before)
            return score_items(backend.to_array(embeddings))

        return compute_scores


@dataclass(frozen=True, eq=False)
class Factors(Embeddings):
    """WRMF's embeddings, with the α and λ of its least-squares fold-in."""

    alpha: float
    l2: float

    def build_fold_in(self, fitted: csr_array) -> LeastSquaresFoldIn:
        return LeastSquaresFoldIn(self.items, self.alpha, self.l2)


@dataclass(frozen=True, eq=False)
class ItemScores(Scorer):
    """The same scores for every query: (item_count,)."""

    scores: np.ndarray

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        row = backend.to_array(self.scores)[None]
        return lambda batch: row[[0] * batch.history.shape[0]]


@dataclass(frozen=True, eq=False)
class SparseWeights(Scorer):
    """s = r · W, for a sparse W of shape (item_count, item_count)."""

    weights: csr_array

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        multiply_by_weights = backend.build_right_product(self.weights)
        return lambda batch: multiply_by_weights(batch.history)


@dataclass(frozen=True, eq=False)
class DenseWeights(Scorer):
    """s = r · W, for a dense W of shape (item_count, item_count)."""

    weights: np.ndarray

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        weights = backend.to_array(self.weights)
        return lambda batch: backend.build_left_product(batch.history)(weights)


@dataclass(frozen=True, eq=False)
class GraphFilter(Scorer):
    """s = r · D^-β [c₁P + c₂P² + … + α V Vᵀ] D^β, with D the item degrees and P = QᵀQ.

    Q is `normalize_interactions(R)`.
    """

    beta: float
    coefficients: Sequence[float]
    """c₁, c₂, …"""
    alpha: float
    vectors: np.ndarray
    """V: (item_count, rank)."""

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        degree_scales = compute_degree_power(fitted, axis=0, power=self.beta)
        input_scaling = diags_array(1 / degree_scales, format="csr")
        output_scales, vectors = backend.to_array(degree_scales), backend.to_array(self.vectors)
        project_to_items = backend.build_inner_product(self.vectors)
        operator = ItemOperator(fitted, backend)

        def compute_scores(batch: QueryBatch) -> Array:
            signal = batch.history @ input_scaling
            scores = project_to_items(self.alpha * backend.build_left_product(signal)(vectors))
            if self.coefficients:
                operator.add_polynomial(scores, signal, self.coefficients)
            scores *= output_scales
            return scores

        return compute_scores


@dataclass(frozen=True, eq=False)
class Ensemble(Scorer):
    """An ensemble: the weighted sum of its members' scores, each over its `compute_score_std`."""

    parts: Sequence[Scorer]
    """The members."""
    weights: Sequence[float]

    def build_batch_score_function(
        self, fitted: csr_array, backend: Backend = NUMPY_BACKEND
    ) -> BatchScoreFunction:
        member_functions = [
            member.build_batch_score_function(fitted, backend) for member in self.parts
        ]

        def compute_scores(batch: QueryBatch) -> Array:
            total, scales = None, []
            for compute_member_scores, weight in zip(member_functions, self.weights, strict=True):
                scores = compute_member_scores(batch)
                scales.append(weight / compute_score_std(scores, batch.history))
                scores *= backend.to_array(scales[-1])[:, None]
                total = scores if total is None else iadd(total, scores)
            if batch.member_scales is not None:
                batch.member_scales[self] = scales
            return total

        return compute_scores


def compute_score_std(scores: Array, history: csr_array) -> np.ndarray:
    """Return the standard deviation of each row's top 100 scores outside `history`: (batch_size,).

    Only `history` is masked, so the result depends on no held-out item and on no item filter.
    It is infinite if those scores are all tied, so that the row gets a weight of 0.
    """
    history_entries, history_scores = mask_scores(scores, history)
    top_scores = select_top_values(scores, _STD_TOP_K).astype(np.float64)
    scores[history_entries] = history_scores
    is_candidate = top_scores > -np.inf
    is_candidate[:, -1] = True  # Avoids an empty row if the history has every item.
    top_scores[np.isinf(top_scores)] = 0
    std = top_scores.std(axis=1, where=is_candidate)
    std[std <= 1e-6 * abs(top_scores[:, -1])] = np.inf
    return std


def compute_degree_power(matrix: csr_array, axis: int, power: float) -> np.ndarray:
    """Return max(degree, 1) ** power for each item (`axis=0`) or each user (`axis=1`)."""
    return (np.maximum(matrix.sum(axis=axis, dtype=np.float64), 1) ** power).astype(np.float32)


def normalize_interactions(fitted: csr_array) -> csr_array:
    """Return Q = D_u^-½ R D_i^-½."""
    item_scaling, user_scaling = (
        diags_array(compute_degree_power(fitted, axis, -0.5)) for axis in (0, 1)
    )
    return (user_scaling @ fitted @ item_scaling).tocsr().sorted_indices()


class ItemOperator:
    """P = QᵀQ, of shape (item_count, item_count), applied as two sparse products."""

    def __init__(self, fitted: csr_array, backend: Backend = NUMPY_BACKEND) -> None:
        matrix = normalize_interactions(fitted)
        transposed = matrix.T.tocsr()
        self._to_users, self._to_items = map(backend.build_left_product, (matrix, transposed))
        self._rows_to_users = backend.build_right_product(transposed)
        self._matrix, self._transposed, self._backend = matrix, transposed, backend

    def multiply_dense(self, x: Array) -> Array:
        """Return P · x, for `x` of shape (item_count, n)."""
        return self._to_items(self._to_users(x))

    def iterate_powers(self, rows: csr_array) -> Iterator[Array]:
        """Yield P · rowsᵀ, P² · rowsᵀ, …, each of shape (item_count, row_count)."""
        power = self._to_items(self._rows_to_users(rows).T)
        while True:
            yield power
            power = self.multiply_dense(power)

    def iterate_power_blocks(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the block [rows, columns] of P, P², … in NumPy, reading only adjacent users."""
        left, right = self._transposed[rows], self._transposed[columns]
        user_signal = right.T.toarray(order="C")  # (user_count, len(columns))
        yield left @ user_signal
        row_users, column_users = (np.flatnonzero(np.bincount(m.indices)) for m in (left, right))
        power = self._matrix[column_users].T @ user_signal[column_users]
        while True:
            user_signal[row_users] = self._matrix[row_users] @ power  # `left` reads no other row.
            yield left @ user_signal
            power = self.multiply_dense(power)

    def add_polynomial(self, scores: Array, rows: csr_array, coefficients: Sequence[float]) -> None:
        """Add rows · (c₁P + c₂P² + …) to `scores`, by Horner's rule."""
        *lower_coefficients, leading_coefficient = coefficients
        for batch_slice in self._backend.split_batch(len(scores), sum(self._matrix.shape)):
            user_signal = self._backend.transpose_matrix(self._rows_to_users(rows[batch_slice]))
            total = leading_coefficient * user_signal
            for coefficient in reversed(lower_coefficients):
                total = self._to_users(self._to_items(total))
                total += user_signal if coefficient == 1 else coefficient * user_signal
            self._backend.add_transposed(scores[batch_slice], self._to_items(total))
