"""Symmetric metric learning with adaptive margins (Li et al., AAAI 2020).

https://doi.org/10.1609/aaai.v34i04.5894
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.options import Dim
from arborec.baselines.metric import MetricLearning
from arborec.graph import Batch, Graph
from arborec.kernels import take
from arborec.settings import Config, Within


class SML(MetricLearning):
    """[d(u, i) − d(u, j) + m_u]₊ + λ [d(u, i) − d(i, j) + m_i]₊ − γ (m_u + m_i).

    d is the squared distance, and each node learns a margin m in [0, `margin`]. All three terms are
    means over the batch. The paper sums the hinges and averages the margins, so its γ = 10
    corresponds to `margin_weight` times its batch size.

    Args:
        graph: the training interactions.
        dim: the embedding dimension.
        item_weight: λ, the weight of the item-centric hinge loss.
        margin_weight: γ, the weight of the term that increases the margins.
        margin: the upper bound and initial value of the margins.

    Example:
        >>> compute_scores = SML(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict(
        {
            "lr": Within(5),
            "item_weight": Within(30),
            "margin_weight": Within(10),
        }
    )

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        return super().recipe(graph) | {"margin_weight": 0.3}

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        item_weight: Annotated[float, Field(ge=0, description="λ, item hinge weight")] = 0.01,
        margin_weight: Annotated[float, Field(ge=0, description="γ, margin term weight")] = 0.02,
        margin: Annotated[float, Field(gt=0, description="maximum learnt margin")] = 1.0,
    ) -> None:
        super().__init__(graph, dim)
        self.item_weight, self.margin_weight, self.margin = item_weight, margin_weight, margin
        self.margins = nn.Parameter(torch.full((graph.nodes,), float(margin)))

    @torch.no_grad()
    def constrain(self) -> None:
        super().constrain()
        self.margins.clamp_(0, self.margin)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        users, positives, negatives = batch.to_numpy()
        positive_distances, user_negative_distances, item_negative_distances = (
            self.compute_distances((users, positives), (users, negatives), (positives, negatives))
        )
        user_margins, item_margins = take(self.margins, users), take(self.margins, positives)
        user_hinges = (positive_distances - user_negative_distances + user_margins).relu()
        item_hinges = (positive_distances - item_negative_distances + item_margins).relu()
        return {
            "hinge": user_hinges.mean(),
            "item_hinge": self.item_weight * item_hinges.mean(),
            "margins": -self.margin_weight * (user_margins + item_margins).mean(),
        }
