"""LightGCN++ (Lee et al., 2024): https://dl.acm.org/doi/10.1145/3640457.3688176"""

from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.options import NO_EARLY_STOPPING, Dim, Layers, Reg
from arborec.backbones.pooling import sum_layers
from arborec.graph import Graph, NodeSubset, Normalisation
from arborec.kernels import unit
from arborec.settings import Config

Alpha = Annotated[float, Field(ge=0, le=1, description="exponent of the target node's degree")]
Beta = Annotated[float, Field(ge=-1, le=1, description="exponent of the source node's degree")]
Gamma = Annotated[float, Field(ge=0, le=1, description="weight of E⁰ in the output")]

_PUBLISHED: Config = {"batch_size": 2048, "epochs": 1000, **NO_EARLY_STOPPING}


class LightGCNpp(Backbone):
    """Eˡ = D^-α A D^-β unit(Eˡ⁻¹) and Z = γE⁰ + (1 − γ) mean(E¹..Eᴸ), of shape (nodes, dim).

    In LightGCN a neighbour's contribution grows with its norm, and therefore with its degree. Here
    every message has unit norm, so β alone controls that contribution.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the number of layers.
        alpha: α. Lower values give high-degree nodes larger layer norms.
        beta: β. Lower values give high-degree neighbours more weight.
        gamma: γ, the weight of E⁰ in the output.
        reg: the weight of the L2 regulariser on the batch's rows of E⁰.

    Example:
        >>> users, items = LightGCNpp(torch.eye(3, 5), dim=8)()
        >>> users.shape, items.shape
        (torch.Size([3, 8]), torch.Size([5, 8]))
    """

    published = frozendict(
        {
            "gowalla": _PUBLISHED,
            "ml-1m": _PUBLISHED | {"alpha": 0.5, "beta": 0.0, "gamma": 0.0},
        }
    )
    space = Backbone.space | {
        "alpha": [0.4, 0.5, 0.6, 0.7],
        "beta": [-0.1, 0.0, 0.1, 0.2],
        "gamma": [0.0, 0.1, 0.2],
    }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        layers: Layers = 2,
        alpha: Alpha = 0.6,
        beta: Beta = -0.1,
        gamma: Gamma = 0.2,
        reg: Reg = 1e-4,
    ) -> None:
        # Set first, because the base constructor calls `normalisation`.
        self.alpha, self.beta, self.gamma = alpha, beta, gamma
        super().__init__(graph, dim, layers, reg)

    def initialise(self, table: Tensor) -> None:
        nn.init.normal_(table, std=0.1)

    def normalisation(self, graph: Graph) -> Normalisation:
        degree = np.maximum(graph.degree, 1)
        return Normalisation(degree**-self.alpha, degree**-self.beta, np.zeros(graph.nodes))

    def message(self, number: int, own: Tensor) -> Tensor:
        return unit(own)

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        propagated = sum_layers(layers[1:]) * ((1 - self.gamma) / self.num_layers)
        return propagated.add_(layers[0], alpha=self.gamma)

    def recipe(self, run: Config) -> Config:
        """Use one layer if the mean degree is high, where a second layer oversmooths."""
        is_high_degree = self.graph.degree.mean() > 100
        return super().recipe(run) | ({"layers": 1} if is_high_degree else {})
