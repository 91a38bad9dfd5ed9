"""Measures community structure relative to a random graph, to set the default weight decay."""

from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array, diags_array

from arborec.graph import Graph

_MAX_PATHS = 10_000_000
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 64, 4096
_MIN_EXCESS = 0.1  # Smaller estimates are dominated by noise.
_EXCESS_CACHE: WeakKeyDictionary[Graph, float] = WeakKeyDictionary()


def get_excess_four_cycles(graph: Graph) -> float:
    """Return `compute_excess_four_cycles(graph)`, cached and clamped to a positive minimum."""
    if graph not in _EXCESS_CACHE:
        _EXCESS_CACHE[graph] = max(compute_excess_four_cycles(graph), _MIN_EXCESS)
    return _EXCESS_CACHE[graph]


def compute_excess_four_cycles(graph: Graph) -> float:
    """Return the graph's four-cycle weight, minus that of a random graph with the same degrees.

    A four-cycle is two users with two items in common, weighted by 1 / the product of the four
    degrees. The excess estimates Σσ⁴ over the singular values of D_u^-½ R D_i^-½ that are due to
    user preferences, not to popularity or noise. It is about n − 1 for n disjoint communities, and
    near 0 if all users have the same preferences. Large graphs use a seeded sample of nodes.
    """
    edges = graph.interactions.sign()
    # The smaller node set indexes the rows, which keeps the products small.
    edges = csr_array(edges.T) if graph.items < graph.users else edges
    row_degree = edges.sum(axis=1, dtype=np.float64)
    column_degree = edges.sum(axis=0, dtype=np.float64)
    column_scale = diags_array(1 / np.maximum(column_degree, 1), dtype=np.float32)
    scaled_transpose = (edges @ column_scale).T.tocsr()

    nodes, weights = _sample_nodes(row_degree, path_counts=edges @ column_degree)
    inverse_degree = 1 / np.maximum(row_degree, 1)
    # (sampled nodes, all nodes): Σ 1 / degree over their common neighbours.
    common_neighbours = edges[nodes] @ scaled_transpose
    closed_walks = common_neighbours.power(2) @ inverse_degree
    # Subtract the closed walks of length 4 that visit a node twice, as they are not cycles.
    squared = scaled_transpose.power(2)
    same_column_walks = edges[nodes] @ (squared @ inverse_degree)
    column_pairs = scaled_transpose.sum(axis=0) ** 2 - squared.sum(axis=0)
    same_row_walks = column_pairs[nodes] * inverse_degree[nodes]
    cycles = closed_walks - same_column_walks - same_row_walks
    cycle_weight = weights @ (cycles * inverse_degree[nodes])

    row_factor, column_factor = (
        1 - np.count_nonzero(degree) / edges.nnz for degree in (row_degree, column_degree)
    )
    return float(cycle_weight - (row_factor * column_factor) ** 2)


def _sample_nodes(degree: np.ndarray, path_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sampled nodes and importance weights, for an unbiased estimate of a sum over nodes.

    `path_counts` is each node's cost. Sampling is proportional to degree, because a node's
    four-cycle weight grows with it.
    """
    if path_counts.sum() <= _MAX_PATHS:
        return np.arange(len(degree)), np.ones(len(degree))
    probabilities = degree / degree.sum()
    mean_path_count = probabilities @ path_counts
    sample_size = int(np.clip(_MAX_PATHS / mean_path_count, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    samples = np.random.default_rng(0).choice(len(degree), sample_size, p=probabilities)
    nodes, repeats = np.unique(samples, return_counts=True)
    return nodes, repeats / (sample_size * probabilities[nodes])
