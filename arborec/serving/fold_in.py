"""Query embeddings for cold-start users and for items."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

_MAX_SAMPLED_USERS = 20_000
_RELATIVE_RIDGE_PENALTY = 0.01


def compute_item_queries(
    item_embeddings: np.ndarray, geometry: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return queries (item_count, dim) and scales (item_count,).

    The similarity of items i and j is `queries[i] @ item_embeddings[j] * scales[j]`.
    """
    if geometry == "lorentz":
        queries = np.concatenate([-item_embeddings[:, :1], item_embeddings[:, 1:]], axis=1)
        return queries, np.ones_like(item_embeddings[:, 0])
    scales = 1 / np.maximum(np.linalg.norm(item_embeddings, axis=1), 1e-12)
    return item_embeddings * scales[:, None], scales


class RidgeFoldIn:
    """A linear map from the mean item embedding of a history to a user embedding.

    It is fitted by ridge regression on the trained users, so it suits every backbone and geometry.
    """

    def __init__(
        self, user_embeddings: np.ndarray, item_embeddings: np.ndarray, fitted: csr_array
    ) -> None:
        self.item_embeddings = item_embeddings
        sample = slice(None, None, len(user_embeddings) // _MAX_SAMPLED_USERS + 1)
        inputs, targets = self._pool_histories(fitted[sample]), user_embeddings[sample]
        self.input_mean, self.target_mean = inputs.mean(axis=0), targets.mean(axis=0)
        centered = (inputs - self.input_mean).astype(np.float64)
        gram = centered.T @ centered
        ridge = np.eye(len(gram)) * (_RELATIVE_RIDGE_PENALTY * gram.diagonal().mean() + 1e-30)
        self.weights = np.linalg.solve(gram + ridge, centered.T @ (targets - self.target_mean))

    def embed_histories(self, histories: csr_array) -> np.ndarray:
        """Map (batch_size, item_count) to user embeddings (batch_size, dim)."""
        return self.target_mean + (self._pool_histories(histories) - self.input_mean) @ self.weights

    def compute_contributions(
        self, history: np.ndarray, counts: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return each history item's term in the scores of `items`: (len(history), len(items))."""
        directions = self.weights @ self.item_embeddings[items].T
        return (self.item_embeddings[history] - self.input_mean) @ directions / len(history)

    def _pool_histories(self, histories: csr_array) -> np.ndarray:
        """Return the mean embedding of each history's distinct items: (batch_size, dim)."""
        binary = histories.sign()
        return (binary @ self.item_embeddings) / np.maximum(binary.sum(axis=1), 1)[:, None]


class LeastSquaresFoldIn:
    """WRMF's fold-in: x = (YᵀY + λI + Σ_h α r_h y_h y_hᵀ)⁻¹ Σ_h (1 + α r_h) y_h."""

    def __init__(self, item_embeddings: np.ndarray, alpha: float, l2: float) -> None:
        self.item_embeddings, self.alpha = item_embeddings, alpha
        gram = (item_embeddings.T @ item_embeddings).astype(np.float64)
        self.gram = gram + l2 * np.eye(len(gram))

    def embed_histories(self, histories: csr_array) -> np.ndarray:
        """Map (batch_size, item_count) to user embeddings (batch_size, dim)."""
        embeddings = np.empty((histories.shape[0], self.item_embeddings.shape[1]))
        for row, (start, end) in enumerate(pairwise(histories.indptr)):
            history, counts = histories.indices[start:end], histories.data[start:end]
            system, terms = self._build_normal_equations(history, counts)
            embeddings[row] = np.linalg.solve(system, terms.sum(axis=0))
        return embeddings

    def compute_contributions(
        self, history: np.ndarray, counts: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return each history item's term in the scores of `items`: (len(history), len(items))."""
        system, terms = self._build_normal_equations(history, counts)
        return terms @ np.linalg.solve(system, self.item_embeddings[items].T)

    def _build_normal_equations(
        self, history: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix (dim, dim) and the right-hand side's terms (len(history), dim)."""
        embeddings, confidence = self.item_embeddings[history], self.alpha * counts[:, None]
        return self.gram + embeddings.T @ (confidence * embeddings), (1 + confidence) * embeddings
