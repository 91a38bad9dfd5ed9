"""Neural Tree Collaborative Filtering: NGCF with a per-node propagation depth.

Xu et al., 2026: https://arxiv.org/abs/2608.10297
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.ngcf import NGCF, NGCFLayer, get_layer_recipe
from arborec.backbones.options import Dim, Dropout, InitialBias, LayerInit, Layers, Reg
from arborec.backbones.pooling import sum_layers
from arborec.backbones.rates import is_noisy, is_tiny
from arborec.curvature import DEFAULT_TAU, compute_curvature, compute_depth_shift
from arborec.graph import Graph, NodeSubset, as_graph
from arborec.kernels import take
from arborec.settings import Config

Tau = Annotated[
    float, Field(ge=0, allow_inf_nan=True, description="curvature threshold for a depth change")
]
MaxDepth = Annotated[
    PositiveInt | Literal["layers"] | None,
    Field(description="maximum node depth; `layers` matches the reference implementation"),
]
Pooling = Annotated[
    Literal["concat", "mean"],
    Field(description="concatenate all layers, or average up to each node's depth"),
]
LayerType = Annotated[
    Literal["ngcf", "light"],
    Field(description="the paper's layer, or LightGCN's parameter-free layer"),
]


class NTCF(Backbone):
    """Hub nodes propagate for `layers` + 1 layers, and peripheral nodes for `layers` − 1.

    A node's curvature is κ = (m − deg) / (m + deg), with m its neighbours' mean degree. Its depth
    is L + 1 if κ < −tau, L − 1 if κ > tau, and otherwise L. Beyond its depth a node is reset to E⁰,
    which its neighbours then aggregate (the paper's eq. 5, applied by `Backbone`). The regulariser
    uses the norms of the batch's rows of E⁰.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the depth of a node whose curvature is near zero.
        tau: the curvature threshold beyond which a node's depth changes.
        max_depth: the maximum node depth; `layers` sets it to L.
        pooling: `concat` outputs (nodes, (maximum depth + 1) · dim), and `mean` (nodes, dim).
        layer: `ngcf` is the paper's layer, and `light` is LightGCN's parameter-free layer.
        dropout: the dropout probability of each layer.
        reg: the weight of the regulariser.
        initial_bias: the initial value of each entry of an NGCF layer's b₁.
        start: `random` initialises an NGCF layer's W₁ and W₂ randomly, and `identity` to I and 0.

    Example:
        >>> star = NTCF(torch.ones(1, 4), dim=8, layers=3)  # one user with four items
        >>> star.depth.tolist(), star.width
        ([4, 2, 2, 2, 2], 40)
    """

    regulariser = "embedding_norms"
    published = frozendict(
        {
            "kindle": {"lr": 5e-4},
            "yelp": {"lr": 5e-4, "min_epochs": 42},
        }
    )
    space = NGCF.space | {
        "tau": [0.05, 0.1, 0.2, 0.4],
        "pooling": ["concat", "mean"],
        "max_depth": [None, "layers"],
    }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        layers: Layers = 3,
        tau: Tau = DEFAULT_TAU,
        max_depth: MaxDepth = None,
        pooling: Pooling = "concat",
        layer: LayerType = "ngcf",
        dropout: Dropout = 0.2,
        reg: Reg = 1e-4,
        initial_bias: InitialBias = 0.0,
        start: LayerInit = "random",
    ) -> None:
        graph = as_graph(graph)
        depth_shift = compute_depth_shift(compute_curvature(graph.interactions), tau)  # eq. 2
        depth_limit = layers if max_depth == "layers" else max_depth
        super().__init__(graph, dim, np.clip(layers + depth_shift, 1, depth_limit), reg)  # eq. 3
        self.pooling = pooling
        self.linear = layer == "light"
        self.unit_layers = not self.linear
        ngcf_layer_count = 0 if self.linear else self.num_layers
        self.layers = nn.ModuleList(
            NGCFLayer(dim, dropout, initial_bias, start) for _ in range(ngcf_layer_count)
        )

    def initialise(self, table: Tensor) -> None:
        nn.init.xavier_normal_(table)

    def layer(self, number: int, own: Tensor, neighbours: Tensor) -> Tensor:
        return neighbours if self.linear else self.layers[number - 1](own, neighbours)  # eq. 4

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        if self.pooling == "concat":
            return super().pool(layers, rows)
        # Eq. 6: each node averages only the layers up to its depth.
        depth = take(self.operators.depth.on(self.table), rows.nodes)
        weights = [(depth >= index) / (depth + 1) for index in range(len(layers))]
        return sum_layers([weight * layer for weight, layer in zip(weights, layers, strict=True)])

    def recipe(self, run: Config) -> Config:
        dropout = {"dropout": 0.6} if is_noisy(self.graph) and not is_tiny(self.graph) else {}
        return super().recipe(run) | get_layer_recipe(self.graph) | dropout
