"""NCL (Lin et al., 2022): https://arxiv.org/abs/2202.06200"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from arborec import distributed
from arborec.backbones import Backbone, View
from arborec.distributed.collectives import broadcast_tensor
from arborec.graph import Batch
from arborec.kernels import find_distinct, gather_rows, linear, sum_logsumexp, take, unit
from arborec.settings import Config
from arborec.ssl.base import (
    CONTRASTED_ROWS,
    ContrastedRows,
    KeyCount,
    Objective,
    Temperature,
    Weight,
)

_POINT_CHUNK_SIZE = 4096


class NCL(Objective):
    """Contrasts a node's E⁰ with its E² and, after a warm-up, with its cluster centroid.

    `ncl_structure` is Σ InfoNCE(E²_v, E⁰_v), against the E⁰ of other nodes of v's type.
    `ncl_prototypes` is Σ InfoNCE(E⁰_v, its centroid), against the other centroids of its type. Both
    sum over the contrasted users and positives. k-means runs on E⁰ before each epoch. With a
    one-layer backbone, E¹ replaces E².

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        alpha: the weight of the items in `ncl_structure`.
        prototypes: the weight of `ncl_prototypes`.
        clusters: the number of clusters per node type.
        iterations: the k-means iterations per epoch, starting from the previous centroids.
        warmup: the number of epochs before clustering starts.
        keys: the number of sampled negatives besides the anchors; `None` uses all of their type.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = NCL(encoder, clusters=2, warmup=0)
        >>> objective.start_epoch(0)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['ncl_structure', 'ncl_prototypes']
    """

    needs_layers = True
    reduction = "sum"
    published = frozendict({"yelp2018": {"batch_size": 2048}})
    tuned_options = frozendict(
        {
            "default": {"weight": 2e-6, "temperature": 0.1},
            "unit_layers": {"weight": 2e-6, "temperature": 0.2},
            "curved": {"weight": 1e-6, "temperature": 0.2},
        }
    )
    centroids: Tensor
    cluster_of: Tensor

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 1e-6,
        temperature: Temperature = 0.05,
        alpha: Annotated[float, Field(ge=0, description="weight of the item term")] = 1.5,
        prototypes: Annotated[float, Field(ge=0, description="prototype term weight")] = 0.1,
        clusters: Annotated[int, Field(ge=1, description="clusters per node type")] = 2000,
        iterations: Annotated[int, Field(ge=1, description="k-means steps per epoch")] = 20,
        warmup: Annotated[int, Field(ge=0, description="epochs before clustering")] = 20,
        keys: KeyCount = None,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.temperature, self.keys, self.rows = weight, temperature, keys, rows
        self.alpha, self.prototypes = alpha, prototypes
        self.iterations, self.warmup = iterations, warmup
        graph = backbone.graph
        self.node_ranges = (0, graph.users), (graph.users, graph.nodes)
        clusters = min(clusters, graph.users, graph.items)
        # The centroids are zero during warm-up, which makes the prototype term constant.
        self.register_buffer("centroids", torch.zeros(2, clusters, backbone.dim))
        self.register_buffer("cluster_of", torch.zeros(graph.nodes, dtype=torch.long))

    @torch.no_grad()
    def start_epoch(self, epoch: int) -> None:
        is_initialized = bool(self.centroids.any())  # A warm start loads the centroids.
        if epoch < self.warmup and not is_initialized:
            return
        graph = self.backbone.graph
        tables = gather_rows(self.backbone.initial(), None).split([graph.users, graph.items])
        assignments = []
        for points, centroids in zip(tables, self.centroids, strict=True):
            if not is_initialized:
                centroids.copy_(take(points, torch.randperm(len(points))[: len(centroids)].numpy()))
            assignments.append(run_k_means(points, centroids, self.iterations))
        # A GPU's atomic additions round differently in each rank, so use rank 0's result.
        self.centroids.copy_(broadcast_tensor(self.centroids))
        self.cluster_of.copy_(broadcast_tensor(torch.cat(assignments)))

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        user_range, item_range = self.node_ranges
        user_structure = self._compute_structure_loss(view, batch.users, *user_range)
        item_structure = self._compute_structure_loss(view, batch.positives, *item_range)
        user_prototypes = self._compute_prototype_loss(view, batch.users, self.centroids[0])
        item_prototypes = self._compute_prototype_loss(view, batch.positives, self.centroids[1])
        return {
            "ncl_structure": user_structure + self.alpha * item_structure,
            "ncl_prototypes": self.prototypes * (user_prototypes + item_prototypes),
        }

    def recipe(self, run: Config) -> Config:
        """Use one k-means iteration per epoch and few clusters, as an epoch has few steps."""
        graph = self.backbone.graph
        clusters = min(max(graph.nodes // 200, 2), 256)
        return super().recipe(run) | {
            "keys": CONTRASTED_ROWS,
            "clusters": clusters,
            "iterations": 1,
        }

    def _compute_structure_loss(self, view: View, anchors: Tensor, start: int, stop: int) -> Tensor:
        """Return the summed InfoNCE. Negatives are other anchors and nodes in [start, stop)."""
        table, device = view.source.table, anchors.device
        if self.keys is not None and self.keys < stop - start:
            negatives = torch.randint(start, stop, (self.keys,), device=device)
        else:
            negatives = torch.arange(start, stop, device=device)
        nodes, counts, _ = find_distinct(anchors, stop, table.dtype)
        key_nodes, _, key_mask = find_distinct(torch.cat([anchors, negatives]), stop, table.dtype)
        layer_index = min(2, self.backbone.num_layers)
        # Mask anchors beyond their depth: their layer is E⁰, which aggregates no neighbour.
        weights = counts * (
            take(self.backbone.operators.depth.on(table), nodes)[:, 0] >= layer_index
        )
        queries = unit(view.layers[layer_index][nodes]) / self.temperature
        positives, keys = (unit(gather_rows(table, rows)) for rows in (nodes, key_nodes))
        log_partition = distributed.total(
            len(nodes),
            lambda row_slice: sum_logsumexp(queries[row_slice], keys, weights[row_slice], key_mask),
        )
        return log_partition - ((queries * positives).sum(dim=1) * weights).sum()

    def _compute_prototype_loss(self, view: View, anchors: Tensor, centroids: Tensor) -> Tensor:
        queries, keys = unit(view.layers[0][anchors]) / self.temperature, unit(centroids)
        positive_logits = (queries * keys.index_select(0, take(self.cluster_of, anchors))).sum()
        ones = queries.new_ones(len(queries))
        log_partition = distributed.total(
            len(queries), lambda row_slice: sum_logsumexp(queries[row_slice], keys, ones[row_slice])
        )
        return log_partition - positive_logits


def run_k_means(points: Tensor, centroids: Tensor, iterations: int) -> Tensor:
    """Run Lloyd's algorithm on `centroids` in place. Return the assignments: (points,)."""
    for _ in range(iterations):
        # The nearest centroid c maximises x·c − ‖c‖² / 2.
        offsets = -centroids.square().sum(dim=1) / 2
        chunks = points.split(_POINT_CHUNK_SIZE)
        nearest = torch.cat([linear(chunk, centroids, offsets).argmax(dim=1) for chunk in chunks])
        sums = torch.zeros_like(centroids).index_add_(0, nearest, points)
        counts = torch.zeros_like(offsets).index_add_(0, nearest, points.new_ones(len(points)))
        centroids.copy_(torch.where(counts[:, None] > 0, sums / counts[:, None], centroids))
    return nearest
