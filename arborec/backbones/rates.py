"""Default learning rates and regularisation, from graph statistics and backbone attributes.

The constants were tuned on validation data; docs/training.md lists the data sets.
"""

from collections.abc import Callable

import numpy as np

from arborec.backbones.structure import get_excess_four_cycles
from arborec.graph import Graph
from arborec.settings import Config

# The hyperbolic papers' batch size. They apply weight decay once per step, with a summed loss.
HYPERBOLIC_BATCH_SIZE = 10_000


def compute_data_scarcity(graph: Graph) -> float:
    """Return 1 for up to 150,000 interactions, and a value inversely proportional above that."""
    return min(150_000 / graph.interactions.nnz, 1)


def is_large(graph: Graph) -> bool:
    return compute_data_scarcity(graph) < 1 / 3


def is_tiny(graph: Graph) -> bool:
    """Return whether the graph is too small to learn much more than item popularity."""
    return graph.interactions.nnz < min(50_000, 4.5 * graph.nodes)


def derive_tiny_data_decay(
    graph: Graph, compute_output: Callable[[np.ndarray], np.ndarray]
) -> float:
    """Return 90% of the largest weight decay at which a model still learns popularity.

    Near E⁰ = 0, the BPR loss falls by half of the mean score difference, and weight decay adds
    decay · ‖E⁰‖² / 2. Both are quadratic, so each direction in E⁰ either grows or decays to zero.
    This finds the threshold for the direction of popular items and their users. Weaker directions,
    which on tiny graphs are mostly noise, then decay.

    `compute_output` maps one column of E⁰, of shape (nodes,), to Z: (nodes, width).
    """
    items = graph.degree[graph.users :] - graph.degree[graph.users :].mean()
    directions = [
        vector / (np.linalg.norm(vector) or 1) for vector in (graph.interactions @ items, items)
    ]
    users, items = np.split(compute_output(np.concatenate(directions)), [graph.users])
    score_difference = np.sum(users * (graph.interactions @ (items - items.mean(axis=0))))
    return round_significant(0.9 * score_difference / (2 * graph.interactions.sum()))


def round_significant(value: float) -> float:
    """Round to two significant digits, the precision of these heuristics."""
    return float(f"{value:.2g}")


def compute_signal_per_node(graph: Graph) -> float:
    """Return the interactions per node times the excess four-cycle weight of the graph."""
    return get_excess_four_cycles(graph) * graph.interactions.nnz / graph.nodes


def is_noisy(graph: Graph) -> bool:
    return compute_signal_per_node(graph) < 3.5


def derive_unnormalised_recipe(graph: Graph, is_concatenated: bool) -> Config:
    """Return the defaults for backbones whose layers are not L2-normalised.

    Weight decay helps when the signal per node is low, and otherwise reduces recall by about 10%.
    """
    scarcity = compute_data_scarcity(graph)
    # The second term covers low-degree nodes, which overfit at any signal level.
    precision = (
        0.62 / max(compute_signal_per_node(graph), 1) + (2 * scarcity / graph.degree.mean()) ** 2
    )
    decay = round_significant(precision / graph.interactions.nnz)
    return {
        "epochs": 600 if is_large(graph) else 300,
        # On large graphs, validation noise exceeds the improvement per epoch.
        "patience": 90 if is_large(graph) else 30,
        "lr": 0.03,
        "dense_lr": 1e-3,
        # Concatenation yields much larger scores than mean pooling, so E⁰ needs more decay.
        "weight_decay": round_significant(10 * decay) if is_concatenated else decay,
        "reg": round_significant(min(max(2.5e-3 * scarcity**2, 1e-4), 1e-3)),
        "sampler": "users" if is_large(graph) else "interactions",
    }


def derive_prior_decay(graph: Graph, factor: float = 1.0) -> float:
    """Return the weight decay for embeddings whose dot product enters the score unscaled.

    For a loss summed over the interactions, it is the precision of a Gaussian prior, which should
    decrease as the excess four-cycle weight grows. Far above 5, a model learns only popularity.
    """
    precision = min(1.65 * factor / get_excess_four_cycles(graph) ** 0.4, 5)
    return round_significant(precision / graph.interactions.nnz)


def derive_unit_layer_recipe(graph: Graph, copy_count: float = 1.0) -> Config:
    """Return the defaults for L2-normalised layers, where only weight decay bounds E⁰.

    `copy_count` is the mean number of times that Z contains a node's E⁰.
    """
    if is_tiny(graph):
        decay = derive_tiny_data_decay(graph, lambda column: column[:, None])
        return {"lr": 0.02, "dense_lr": 3e-4, "weight_decay": decay}
    decay = derive_prior_decay(graph, copy_count**0.75)
    if is_noisy(graph):  # Low-degree users carry little signal here, so do not oversample them.
        return {"lr": 0.02, "dense_lr": 5e-4, "weight_decay": decay}
    return {"lr": 0.03, "dense_lr": 1e-4, "weight_decay": decay, "sampler": "users"}


def derive_hyperbolic_recipe(graph: Graph, batch_size: int) -> Config:
    """Return the defaults for Riemannian SGD.

    The loss is a sum, so a node's gradient grows with its number of triples per batch.
    """
    return {
        "lr": round_significant(min(0.008 * graph.nodes / batch_size, 0.01)),
        "dense_lr": 1e-3,
        "weight_decay": round_significant(5e-3 * batch_size / HYPERBOLIC_BATCH_SIZE),
        # While every triple violates the margin, momentum would make the points diverge.
        "max_move": 0.02,
    }
