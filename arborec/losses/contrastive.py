"""InfoNCE (van den Oord et al., 2018): https://arxiv.org/abs/1807.03748"""

from torch import Tensor

from arborec import distributed
from arborec.graph import Batch, NodeEmbeddings
from arborec.kernels import find_distinct, sum_logsumexp, unit


def info_nce(
    anchors: Tensor,
    keys: Tensor,
    temperature: float,
    weights: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Return Σ_b [logsumexp_c cos(anchor_b, key_c)/T − cos(anchor_b, key_b)/T] over anchors b.

    Args:
        anchors: (B, width).
        keys: (K, width), K ≥ B. Row b is anchor b's positive, and the other rows its negatives.
        temperature: T, the softmax temperature.
        weights: a constant weight for each anchor's term: (B,).
        key_mask: 1 for a valid key and 0 for padding: (K,).

    Example:
        >>> info_nce(torch.eye(2), torch.eye(2), temperature=0.5)
        tensor(0.2539)
    """
    keys = unit(keys)
    anchor_weights = anchors.new_ones(len(anchors)) if weights is None else weights

    def compute_slice_loss(row_slice: slice) -> Tensor:
        queries = unit(anchors[row_slice]) / temperature
        positive_logits = (
            (queries * keys[row_slice]).sum(dim=1).mul(anchor_weights[row_slice]).sum()
        )
        return sum_logsumexp(queries, keys, anchor_weights[row_slice], key_mask) - positive_logits

    return distributed.total(len(anchors), compute_slice_loss)


def in_batch_info_nce(
    first_view: NodeEmbeddings, second_view: NodeEmbeddings, batch: Batch, temperature: float
) -> Tensor:
    """Return the mean InfoNCE over the distinct users, plus that over the distinct positives."""
    graph, terms = first_view.rows.graph, []
    for batch_nodes in (batch.users, batch.positives):
        nodes, _, mask = find_distinct(batch_nodes, graph.nodes, first_view.values.dtype)
        summed_loss = info_nce(first_view[nodes], second_view[nodes], temperature, mask, mask)
        terms.append(summed_loss / (len(nodes) if mask is None else mask.sum()))
    return terms[0] + terms[1]
