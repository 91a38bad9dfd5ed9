"""The user-item graph, its normalised operators, and embeddings of node subsets.

Users come first in the node order: item `i` is node `users + i`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from arborec.errors import ArborecError
from arborec.kernels import Index, SparseOperator, compiled, gather_rows, take, to_device

MAX_ENTRIES = np.iinfo(np.int32).max
# Above this fraction of the nodes, computing all rows is faster than selecting a subset.
_MAX_SUBSET_FRACTION = 0.6


class Normalisation(NamedTuple):
    """The operator diag(left) · A · diag(right) + diag(loop), for an adjacency A."""

    left: np.ndarray
    right: np.ndarray
    loop: np.ndarray


class Graph:
    """A bipartite graph, from a (users, items) matrix of interaction counts.

    Example:
        >>> graph = Graph([[1, 1, 0], [0, 1, 0]])
        >>> graph.users, graph.items, graph.degree.tolist()
        (2, 3, [2.0, 1.0, 1.0, 2.0, 0.0])
    """

    def __init__(self, interactions: Any) -> None:
        self.interactions = sp.csr_array(interactions, dtype=np.float32, copy=True)
        self.interactions.sum_duplicates()
        self.interactions.eliminate_zeros()
        self.users, self.items = self.interactions.shape
        self.nodes = self.users + self.items
        if 2 * self.interactions.nnz + self.nodes > MAX_ENTRIES:
            raise ArborecError(
                f"a graph with {self.interactions.nnz:,} interactions and {self.nodes:,} nodes "
                f"exceeds 32-bit indices (2 · interactions + nodes > {MAX_ENTRIES:,}); "
                "filter the data, for example with --data.core"
            )
        degrees = [self.interactions.sum(axis=axis, dtype=np.float64) for axis in (1, 0)]
        self.degree: np.ndarray = np.concatenate(degrees)

    @classmethod
    def from_edge_index(cls, edge_index: Any, users: int, items: int) -> Self:
        """Build from (2, edges) user and item indices, each 0-based. Duplicates are merged."""
        pairs = tuple(torch.as_tensor(edge_index).cpu().numpy())
        return cls(sp.csr_array((np.ones(len(pairs[0]), bool), pairs), (users, items)))

    def get_symmetric_normalisation(self) -> Normalisation:
        """Return the scales of Â = D^-½ A D^-½. An isolated node's row is zero."""
        scale = np.where(self.degree > 0, self.degree, np.inf) ** -0.5
        return Normalisation(scale, scale, np.zeros(self.nodes))

    def get_self_loop_normalisation(self) -> Normalisation:
        """Return the scales of P = (D + I)⁻¹ (A + I)."""
        scale = 1 / (self.degree + 1)
        return Normalisation(scale, np.ones(self.nodes), scale)

    def build_operator(self, normalisation: Normalisation) -> SparseOperator:
        left, right, loop = normalisation
        matrix = self._build_adjacency()
        matrix.data *= np.repeat(left, np.diff(matrix.indptr))
        matrix.data *= right[matrix.indices]
        matrix.eliminate_zeros()
        if loop.any():
            matrix += sp.diags_array(loop)
        return SparseOperator(matrix, np.array_equal(left, right))

    def _build_adjacency(self) -> sp.csr_array:
        """Return [[0, R], [Rᵀ, 0]] with 32-bit indices, avoiding the copies of `sp.block_array`."""
        upper, lower = self.interactions, self.interactions.T.tocsr()
        row_offsets = np.concatenate([upper.indptr, upper.nnz + lower.indptr[1:]], dtype=np.int32)
        columns = np.concatenate([upper.indices + self.users, lower.indices], dtype=np.int32)
        values = np.concatenate([upper.data, lower.data], dtype=np.float64)
        return sp.csr_array((values, columns, row_offsets), (self.nodes, self.nodes))


def as_graph(graph: Any) -> Graph:
    return graph if isinstance(graph, Graph) else Graph(graph)


class NodeSubset:
    """The nodes that a step computes, in increasing order. `nodes` is `None` for all of them."""

    def __init__(self, graph: Graph, *node_lists: Index) -> None:
        """Select the union of `node_lists`.

        All nodes are selected if there is no list, if the union covers most nodes, or if the step
        needs static shapes, as on a GPU.
        """
        self.graph = graph
        self.nodes: np.ndarray | None = None
        tensors = (nodes for nodes in node_lists if isinstance(nodes, Tensor))
        if node_lists and all(map(compiled.is_available, tensors)):
            mask = np.zeros(graph.nodes, bool)
            for nodes in node_lists:
                mask[np.asarray(nodes)] = True
            self.nodes = None if mask.mean() > _MAX_SUBSET_FRACTION else np.flatnonzero(mask)

    def select_rows(self, node_values: np.ndarray) -> np.ndarray:
        """Return this subset's rows of `node_values`, which has one row per node."""
        return node_values if self.nodes is None else node_values[self.nodes]

    def locate_nodes(self, nodes: Index) -> Tensor:
        """Return each node's row index, which is out of range for a node outside the subset."""
        return torch.as_tensor(
            nodes if self.nodes is None else self._node_to_row[np.asarray(nodes)]
        )

    @cached_property
    def _node_to_row(self) -> np.ndarray:
        assert self.nodes is not None
        node_to_row = np.full(self.graph.nodes, self.graph.nodes)
        node_to_row[self.nodes] = np.arange(len(self.nodes))
        return node_to_row


@dataclass(frozen=True)
class NodeEmbeddings:
    """The embeddings of a node subset. `embeddings[nodes]` is (len(nodes), width)."""

    values: Tensor
    rows: NodeSubset

    def __getitem__(self, nodes: Index) -> Tensor:
        return gather_rows(self.values, self.locate_nodes(nodes))

    def locate_nodes(self, nodes: Index) -> Tensor:
        """Return each node's row index in `values`."""
        row_indices = self.rows.locate_nodes(nodes)
        if self.rows.nodes is not None and row_indices.numpy().max(initial=0) >= len(self.values):
            missing_node = np.asarray(nodes)[row_indices.numpy() >= len(self.values)][0]
            raise ArborecError(
                f"a backbone, objective or loss read node {missing_node}, which is outside the "
                "batch and was not computed; set `all_rows = True` on its class"
            )
        return row_indices

    def select_subset(self, rows: NodeSubset) -> Tensor:
        """Return the embeddings of `rows`, which must be a subset of `self.rows`."""
        if rows is self.rows or rows.nodes is None:
            return self.values
        return take(self.values, self.locate_nodes(rows.nodes))


class Batch:
    """Shuffled (user, positive item, negative item) triples.

    Each attribute is a tensor of node indices: (B,). This is not a dataclass, because Lightning
    would move one to the device, and the trained baselines read their batches on the host.
    """

    def __init__(self, users: Index, positives: Index, negatives: Index) -> None:
        self.users, self.positives, self.negatives = (
            torch.as_tensor(nodes) for nodes in (users, positives, negatives)
        )

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, batch_slice: slice) -> Batch:
        return Batch(
            self.users[batch_slice], self.positives[batch_slice], self.negatives[batch_slice]
        )

    @property
    def sides(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.users, self.positives, self.negatives

    def move_to(self, like: Tensor) -> Batch:
        """Return the batch on the device of `like`, without a host synchronization."""
        if self.users.device == like.device:
            return self
        return Batch(*to_device(torch.stack(self.sides), like))

    def to_numpy(self) -> tuple[np.ndarray, ...]:
        """Return the users, positives and negatives as arrays, without a copy on the CPU."""
        return tuple(nodes.numpy(force=True) for nodes in self.sides)
