"""Collaborative translational metric learning (Park et al., ICDM 2018).

https://arxiv.org/abs/1906.01637
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from arborec.backbones.options import Dim
from arborec.baselines.metric import Margin, MetricLearning
from arborec.graph import Batch, Graph, Normalisation
from arborec.kernels import compute_pair_dots, compute_squared_norms, spmm, take
from arborec.settings import Within

Weight = Annotated[float, Field(ge=0, description="weight of this regulariser")]


class TransCF(MetricLearning):
    """[margin + d(u, i) − d(u, j)]₊, with d(u, i) = ‖u + ū ⊙ ī − i‖².

    ū is the mean embedding of the user's items, and ī of the item's users. Two regularisers apply
    to each positive pair: d(u, i) itself, and ‖u − ū‖² + ‖i − ī‖².

    Args:
        graph: the training interactions.
        dim: the embedding dimension.
        margin: the margin of the hinge loss.
        distance_reg: the weight of d(u, i).
        neighbour_reg: the weight of the distances to the neighbourhood means.

    Example:
        >>> compute_scores = TransCF(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict(
        {
            "lr": Within(5),
            "distance_reg": [0.0, 0.01, 0.1],
            "neighbour_reg": [0.0, 0.01, 0.1],
        }
    )

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        margin: Margin = 1.0,
        distance_reg: Weight = 0.01,
        neighbour_reg: Weight = 0.01,
    ) -> None:
        super().__init__(graph, dim)
        self.margin, self.distance_reg, self.neighbour_reg = margin, distance_reg, neighbour_reg
        scale, ones = 1 / np.maximum(graph.degree, 1), np.ones(graph.nodes)
        self.mean_operator = graph.build_operator(Normalisation(scale, ones, 0 * ones))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Expand d as in `compute_distance_factors`, so that no row is gathered."""
        (means,) = spmm(self.mean_operator, self.table)
        table, squares, products = self.table, means.square(), self.table * means
        batch_users, positives, negatives = batch.to_numpy()
        users, items = np.tile(batch_users, 2), np.concatenate([positives, negatives])
        symmetric_pairs = np.concatenate([users, items]), np.concatenate([items, users])
        user_cross_terms, item_cross_terms = compute_pair_dots(
            products, means, *symmetric_pairs
        ).chunk(2)
        (base_distances,) = self.compute_distances((users, items))
        translation_norms = compute_pair_dots(squares, squares, users, items)
        distances = base_distances + translation_norms + 2 * (user_cross_terms - item_cross_terms)
        positive_distances, negative_distances = distances.chunk(2)
        mean_distances = compute_squared_norms(table - means)
        neighbour_terms = take(mean_distances, batch_users) + take(mean_distances, positives)
        return {
            "hinge": (self.margin + positive_distances - negative_distances).relu().mean(),
            "distance": self.distance_reg * positive_distances.mean(),
            "neighbours": self.neighbour_reg * neighbour_terms.mean(),
        }

    def compute_distance_factors(self) -> tuple[Tensor, Tensor]:
        """Factorise d(u, i) = ‖u − i‖² + ū² · ī² + 2 (u ⊙ ū) · ī − 2 ū · (i ⊙ ī)."""
        users, items = super().compute_distance_factors()
        u, i = self.table.tensor_split([self.graph.users])
        means = self.mean_operator.multiply_dense(self.table)
        u_mean, i_mean = means.tensor_split([self.graph.users])
        return (
            torch.cat([users, u_mean**2, 2 * u * u_mean, -2 * u_mean], dim=1),
            torch.cat([items, i_mean**2, i_mean, i * i_mean], dim=1),
        )
