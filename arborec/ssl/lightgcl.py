"""LightGCL (Cai et al., 2023), following its reference implementation.

https://arxiv.org/abs/2302.08191
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from arborec import distributed
from arborec.backbones import Backbone, View
from arborec.backbones.options import NO_EARLY_STOPPING
from arborec.backbones.propagation import propagate_with_adjacency
from arborec.backbones.rates import compute_data_scarcity, round_significant
from arborec.graph import Batch, Graph, NodeEmbeddings
from arborec.kernels import compute_squared_norms, find_distinct, sum_logsumexp, unit
from arborec.settings import Config
from arborec.ssl.base import (
    CONTRASTED_ROWS,
    MIN_CONTRAST_FRACTION,
    ContrastedRows,
    KeyCount,
    Objective,
    Temperature,
    Weight,
    compute_contrast_fraction,
)

Rank = Annotated[int, Field(ge=1, le=1024, description="rank of the truncated SVD")]
Decay = Annotated[float, Field(ge=0, description="weight of the ‖E⁰‖² regulariser")]
_PUBLISHED: Config = {"backbone.layers": 2, "epochs": 100, **NO_EARLY_STOPPING}


def factorize_adjacency(graph: Graph, rank: int) -> tuple[Tensor, Tensor]:
    """Return the factors of D^½ Â_q D^½: (users, rank) and (items, rank).

    Â_q is Â with its user-item block replaced by a randomised SVD.
    """
    operator = graph.build_operator(graph.get_symmetric_normalisation())
    block = operator.matrix[: graph.users, graph.users :]
    basis = np.random.default_rng(int(torch.randint(1 << 62, ()))).normal(size=(graph.items, rank))
    for matrix in (block, block.T, block, block.T, block):  # two power iterations
        basis = np.linalg.qr(matrix @ basis).Q
    sqrt_degree = np.sqrt(graph.degree)[:, None]
    users, items = (
        sqrt_degree[: graph.users] * basis,
        sqrt_degree[graph.users :] * (block.T @ basis),
    )
    return torch.from_numpy(users).float(), torch.from_numpy(items).float()


class LightGCL(Objective):
    """Contrasts the main view with a view over a low-rank approximation of the graph.

    That view, G, pools layers that aggregate the main view's messages with a truncated SVD of Â.
    The term is the mean of logsumexp_w(G_v · Z_w / T) − G_v · Z_v / T over the batch's users v,
    with w over all users, plus the same over its items.

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        rank: the rank of the SVD.
        decay: the weight of the ‖E⁰‖² regulariser, used if the backbone's `regulariser` is `None`.
        keys: the number of sampled nodes w besides the anchors; `None` uses all of their type.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = LightGCL(encoder, rank=2)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['lightgcl']
    """

    needs_layers = True
    all_rows = True
    pooling = "sum"
    published = frozendict(
        {
            "yelp": _PUBLISHED,
            "gowalla": _PUBLISHED | {"decay": 0.0},
        }
    )
    tuned_options = frozendict(
        {
            "default": {"weight": 0.03, "temperature": 0.5},
            "unit_layers": {"weight": 0.02},
            "curved": {"weight": 0.01, "temperature": 1.0},
        }
    )
    graph_buffers = ("user_factor", "item_factor")
    """Buffers derived from the graph. A warm start rebuilds them instead of loading them."""
    user_factor: Tensor
    item_factor: Tensor

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 0.2,
        temperature: Temperature = 0.2,
        rank: Rank = 5,
        decay: Decay = 1e-7,
        keys: KeyCount = None,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.temperature, self.decay = weight, temperature, decay
        self.keys, self.rows = keys, rows
        # The reference code clamps dot products to ±5, a range that suits only its sum pooling.
        self.use_cosine = backbone.pooling is not None
        user_factor, item_factor = factorize_adjacency(backbone.graph, rank)
        self.register_buffer("user_factor", user_factor)
        self.register_buffer("item_factor", item_factor)

    def penalty(self, view: View, batch: Batch) -> Tensor:
        if self.backbone.regulariser is not None:
            return super().penalty(view, batch)
        return self.decay * compute_squared_norms(view.source.table).sum()

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        graph, rows = self.backbone.graph, self.select_pooling_nodes(*batch.sides)
        layers = propagate_with_adjacency(
            self.backbone, view.source, rows, self._multiply_adjacency
        )
        svd_output = NodeEmbeddings(self.pool(layers, rows), rows)
        items = torch.cat([batch.positives, batch.negatives])
        user_loss = self._compute_contrastive_loss(
            svd_output, view.output, batch.users, 0, graph.users
        )
        item_loss = self._compute_contrastive_loss(
            svd_output, view.output, items, graph.users, graph.nodes
        )
        return {"lightgcl": user_loss + item_loss}

    def recipe(self, run: Config) -> Config:
        recipe, graph = super().recipe(run) | {"keys": CONTRASTED_ROWS}, self.backbone.graph
        if self.backbone.pooling is not None:
            return recipe
        # Sum pooling of L + 1 layers yields scores (L + 1)² times those of mean pooling.
        recipe["weight_decay"] = round_significant(
            (self.backbone.num_layers + 1) ** 2 * run["weight_decay"]
        )
        if (
            compute_data_scarcity(graph) == 1
            and compute_contrast_fraction(graph) <= MIN_CONTRAST_FRACTION
        ):
            recipe |= {"lr": 0.008, "temperature": 1.0, "decay": 1e-5}  # Reduces overfitting.
        return recipe

    def _multiply_adjacency(self, x: Tensor) -> Tensor:
        """Multiply the low-rank adjacency by `x`: (nodes, dim)."""
        users, items = x.split([len(self.user_factor), len(self.item_factor)])
        user_messages = self.user_factor @ (self.item_factor.T @ items)
        item_messages = self.item_factor @ (self.user_factor.T @ users)
        return torch.cat([user_messages, item_messages]).to(x.dtype)

    def _compute_contrastive_loss(
        self,
        svd_output: NodeEmbeddings,
        main_output: NodeEmbeddings,
        anchors: Tensor,
        start: int,
        stop: int,
    ) -> Tensor:
        """Return the mean over anchors v of logsumexp_w(G_v · Z_w / T) − G_v · Z_v / T.

        v and w are nodes in [`start`, `stop`): both users, or both items.
        """
        dtype = main_output.values.dtype
        nodes, counts, _ = find_distinct(anchors, stop, dtype)
        if self.keys is not None and self.keys < stop - start:
            # Include the anchors in the keys, as the loss is otherwise unbounded below.
            sampled = torch.randint(start, stop, (self.keys,), device=anchors.device)
            key_nodes, _, key_mask = find_distinct(torch.cat([anchors, sampled]), stop, dtype)
        else:
            key_nodes, key_mask = torch.arange(start, stop, device=anchors.device), None
        queries, positives, keys = svd_output[nodes], main_output[nodes], main_output[key_nodes]
        if self.use_cosine:
            queries, positives, keys = unit(queries), unit(positives), unit(keys)
        queries = queries / self.temperature
        positive_logits = (queries * positives).sum(dim=1)
        if not self.use_cosine:
            positive_logits = positive_logits.clamp(-5, 5)
        weights = counts / len(anchors)
        log_partition = distributed.total(
            len(nodes),
            lambda row_slice: sum_logsumexp(queries[row_slice], keys, weights[row_slice], key_mask),
        )
        return log_partition - (positive_logits * weights).sum()
