"""Regularisers on a batch's embeddings, counting duplicates. Every rank computes all rows."""

import torch
from torch import Tensor

from arborec.graph import NodeEmbeddings
from arborec.kernels import Index, compute_squared_norms


def _gather_squared_norms(embeddings: NodeEmbeddings, node_lists: tuple[Index, ...]) -> Tensor:
    """Return the squared norm of each node in `node_lists`: (lists, B)."""
    squared_norms = NodeEmbeddings(compute_squared_norms(embeddings.values), embeddings.rows)
    all_nodes = torch.cat([torch.as_tensor(nodes) for nodes in node_lists])
    return squared_norms[all_nodes].view(len(node_lists), -1)


def compute_norm_penalty(embeddings: NodeEmbeddings, *node_lists: Index) -> Tensor:
    """Return R1 = Σ ‖X[nodes]‖_F / B over `node_lists`. It scales as 1/√B."""
    squared_norms = _gather_squared_norms(embeddings, node_lists)
    return squared_norms.sum(dim=1).clamp_min(1e-24).sqrt().sum() / len(node_lists[0])


def compute_squared_penalty(embeddings: NodeEmbeddings, *node_lists: Index) -> Tensor:
    """Return R2 = Σ ‖X[nodes]‖²_F / 2B over `node_lists`. It does not depend on B."""
    return _gather_squared_norms(embeddings, node_lists).sum() / (2 * len(node_lists[0]))
