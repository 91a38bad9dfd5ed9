"""NTCF's per-node curvature, and the shift in propagation depth derived from it."""

import numpy as np
from scipy.sparse import csr_array

DEFAULT_TAU = 0.1


def compute_curvature(interactions: csr_array) -> np.ndarray:
    """Return κ = (m − deg) / (m + deg), with m the mean degree of a node's neighbours.

    The shape is (users + items,). Hubs are negative, peripheral nodes positive, isolated nodes 0.
    """
    matrix = interactions.astype(np.float64)
    user_degree, item_degree = matrix.sum(axis=1), matrix.sum(axis=0)
    degree = np.concatenate([user_degree, item_degree])
    neighbour_degree = np.concatenate([matrix @ item_degree, matrix.T @ user_degree]) / np.maximum(
        degree, 1
    )
    return (neighbour_degree - degree) / (neighbour_degree + degree + 1e-8)


def compute_depth_shift(curvatures: np.ndarray, tau: float = DEFAULT_TAU) -> np.ndarray:
    """Return each node's depth shift Δ: +1 where κ < −τ, −1 where κ > τ, otherwise 0."""
    return (curvatures < -tau).astype(np.int64) - (curvatures > tau)
