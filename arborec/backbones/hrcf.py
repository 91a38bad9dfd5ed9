"""HRCF (Yang et al., 2022): https://arxiv.org/abs/2204.08176"""

from torch import Tensor

from arborec.backbones.hgcf import HGCF, build_published_config
from arborec.backbones.options import HyperbolicDim, Layers, Reg
from arborec.backbones.view import View
from arborec.graph import Batch, Graph, NodeSubset
from arborec.kernels import compute_squared_norms


class HRCF(HGCF):
    """HGCF with a zero-centred output, and a regulariser that increases the items' norms.

    Z = ΣEˡ minus its mean over all nodes, of shape (nodes, dim − 1). The regularisation term is reg
    / √(mean over all items of ‖Z‖²).

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension, including the time coordinate.
        layers: L, the number of layers.
        reg: the weight of the regulariser.

    Example:
        >>> output = torch.cat(HRCF(torch.eye(3, 5), dim=8)())
        >>> output.shape, bool(output.mean(dim=0).norm() < 1e-6)
        (torch.Size([8, 7]), True)
    """

    all_rows = True
    published = frozendict(
        {
            "amazon-cd": build_published_config(
                layers=7, lr=1.5e-3, weight_decay=5e-3, margin=0.15
            ),
            "amazon-book": build_published_config(layers=7, lr=2e-3, weight_decay=5e-4, margin=0.2),
            "yelp2020": build_published_config(layers=3, lr=2e-3, weight_decay=5e-4, margin=0.15),
        }
    )

    def __init__(
        self, graph: Graph, *, dim: HyperbolicDim = 50, layers: Layers = 7, reg: Reg = 25.0
    ) -> None:
        super().__init__(graph, dim=dim, layers=layers)
        self.reg = reg

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        output = super().pool(layers, rows)
        return output - output.mean(dim=0)

    def penalty(self, view: View, batch: Batch) -> Tensor:
        mean_squared_norm = compute_squared_norms(view.output.values)[self.graph.users :].mean()
        return self.reg / (mean_squared_norm + 1e-6).sqrt()
