"""NGCF (Wang et al., 2019), as implemented in RecBole-GNN, which NTCF builds on.

https://arxiv.org/abs/1905.08108
"""

import torch
from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.options import Dim, Dropout, InitialBias, LayerInit, Layers, Reg
from arborec.backbones.rates import is_tiny
from arborec.graph import Graph
from arborec.kernels import mix_and_activate
from arborec.settings import Config, Within


class NGCFLayer(nn.Module):
    """With S = ÂE: unit(Dropout(LeakyReLU((S + E) W₁ + b₁ + (S ⊙ E) W₂ + b₂)))."""

    def __init__(
        self, dim: int, dropout: float, initial_bias: float = 0.0, start: LayerInit = "random"
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.w1, self.w2 = (
            nn.Parameter(nn.init.xavier_normal_(torch.empty(dim, dim))) for _ in range(2)
        )
        if start == "identity":
            nn.init.eye_(self.w1)
            nn.init.zeros_(self.w2)
        self.b1 = nn.Parameter(torch.full((dim,), float(initial_bias)))
        self.b2 = nn.Parameter(torch.zeros(dim))

    def forward(self, own: Tensor, neighbours: Tensor) -> Tensor:
        weight, bias = torch.cat([self.w1, self.w2]), self.b1 + self.b2
        return mix_and_activate(neighbours, own, weight, bias, self.dropout * self.training)


def get_layer_recipe(graph: Graph) -> Config:
    """Return the default initialisation of the layer weights.

    Randomly initialised layers take most of a run to recover, so the default is the identity. On
    tiny graphs the layers memorise each node's few neighbours at any weight decay. A large bias
    makes their output nearly constant at first, so that E⁰ determines the ranking.
    """
    return {"initial_bias": 3.0} if is_tiny(graph) else {"start": "identity"}


class NGCF(Backbone):
    """Eˡ = NGCFLayer(Eˡ⁻¹, Â Eˡ⁻¹) and Z = concat(E⁰..Eᴸ), of shape (nodes, (L + 1) · dim).

    The regulariser uses the norms of the batch's rows of Z. The defaults are the paper's settings.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the number of layers.
        dropout: the dropout probability of each layer.
        reg: the weight of the regulariser.
        initial_bias: the initial value of each entry of b₁.
        start: `random` initialises W₁ and W₂ randomly, and `identity` to I and 0.

    Example:
        >>> users, items = NGCF(torch.eye(3, 5), dim=8, layers=2)()
        >>> users.shape, items.shape
        (torch.Size([3, 24]), torch.Size([5, 24]))
    """

    pooling = "concat"
    regulariser = "output_norms"
    unit_layers = True
    space = Backbone.space | {
        "dense_lr": Within(10),
        "dropout": [0.0, 0.1, 0.2, 0.3, 0.5],
    }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        layers: Layers = 3,
        dropout: Dropout = 0.1,
        reg: Reg = 1e-5,
        initial_bias: InitialBias = 0.0,
        start: LayerInit = "random",
    ) -> None:
        super().__init__(graph, dim, layers, reg)
        self.layers = nn.ModuleList(
            NGCFLayer(dim, dropout, initial_bias, start) for _ in range(layers)
        )

    def initialise(self, table: Tensor) -> None:
        nn.init.xavier_normal_(table)

    def layer(self, number: int, own: Tensor, neighbours: Tensor) -> Tensor:
        return self.layers[number - 1](own, neighbours)

    def recipe(self, run: Config) -> Config:
        return super().recipe(run) | get_layer_recipe(self.graph)
