"""FKAN-GCF (Xu et al., 2025), following its reference implementation.

https://arxiv.org/abs/2406.01034
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.ngcf import NGCF
from arborec.backbones.options import Dim, Dropout, LayerInit, Layers, Reg
from arborec.graph import Graph, NodeSubset
from arborec.kernels import linear, random

RankingSource = Annotated[
    Literal["output", "table"],
    Field(description="rank with Z, or with E⁰ as in the reference implementation"),
]


class FourierLayer(nn.Module):
    """With S = ÂE: unit(Dropout(LeakyReLU(E + S + φ(S ⊙ E)))), φ a learnt Fourier series."""

    def __init__(self, dim: int, grid: int, dropout: float, start: LayerInit = "random") -> None:
        super().__init__()
        self.grid, self.dropout = grid, dropout
        self.coefficients = nn.Parameter(torch.randn(dim, 2 * grid * dim) / (dim * grid) ** 0.5)
        if start == "identity":
            nn.init.zeros_(self.coefficients)

    def forward(self, own: Tensor, neighbours: Tensor) -> Tensor:
        x = neighbours * own
        frequencies = range(1, self.grid + 1)
        features = [basis(k * x) for basis in (torch.cos, torch.sin) for k in frequencies]
        pre_activation = own + neighbours + linear(torch.cat(features, dim=1), self.coefficients)
        return random.apply_activation(pre_activation, self.dropout if self.training else 0.0)


class FKAN(NGCF):
    """NGCF with a `FourierLayer` instead of its two weight matrices. Z is (nodes, (L + 1) · dim).

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the number of layers.
        grid: the number of frequencies in each Fourier series.
        dropout: the dropout probability of each layer.
        reg: the weight of the regulariser.
        rank_with: `output` ranks with Z, and `table` with E⁰, as in the reference implementation.
        start: `random` initialises the Fourier coefficients randomly, and `identity` to 0.

    Example:
        >>> users, items = FKAN(torch.eye(3, 5), dim=8, layers=2)()
        >>> users.shape, items.shape
        (torch.Size([3, 24]), torch.Size([5, 24]))
    """

    space = NGCF.space | {"layers": [1, 2], "grid": [1, 2, 4, 8]}

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        layers: Layers = 2,
        grid: Annotated[int, Field(ge=1, le=64, description="number of Fourier frequencies")] = 1,
        dropout: Dropout = 0.1,
        reg: Reg = 1.0,
        rank_with: RankingSource = "output",
        start: LayerInit = "random",
    ) -> None:
        super().__init__(graph, dim=dim, layers=layers, reg=reg)
        self.layers = nn.ModuleList(FourierLayer(dim, grid, dropout, start) for _ in range(layers))
        self.rank_with = rank_with

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        if self.rank_with == "table" and not self.training:
            return layers[0]
        return super().pool(layers, rows)
