"""LightGCN (He et al., 2020): https://arxiv.org/abs/2002.02126"""

from arborec.backbones.base import Backbone
from arborec.backbones.options import NO_EARLY_STOPPING, Dim, Layers, Reg
from arborec.graph import Graph


class LightGCN(Backbone):
    """Eˡ = Â Eˡ⁻¹ and Z = mean(E⁰..Eᴸ), of shape (nodes, dim).

    The regulariser is the sum of the squared norms of the batch's rows of E⁰.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the number of layers.
        reg: the weight of the regulariser.

    Example:
        >>> users, items = LightGCN(torch.eye(3, 5), dim=8)()
        >>> users.shape, items.shape
        (torch.Size([3, 8]), torch.Size([5, 8]))
    """

    linear = True
    # Each objective's paper uses this backbone with its own pooling and regulariser.
    pooling = None
    regulariser = None
    published = frozendict({"gowalla": {"batch_size": 2048, "epochs": 1000, **NO_EARLY_STOPPING}})

    def __init__(self, graph: Graph, *, dim: Dim = 64, layers: Layers = 3, reg: Reg = 1e-4) -> None:
        super().__init__(graph, dim, layers, reg)
