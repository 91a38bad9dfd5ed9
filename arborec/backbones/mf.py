"""Matrix factorisation (Rendle et al., 2009): https://arxiv.org/abs/1205.2618"""

from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.options import Dim, Reg
from arborec.backbones.rates import derive_prior_decay, is_tiny
from arborec.graph import Graph
from arborec.settings import Config


class MF(Backbone):
    """A backbone without propagation: Z = E⁰, of shape (nodes, dim).

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        reg: the weight of the L2 regulariser on the batch's embeddings.

    Example:
        >>> users, items = MF(torch.eye(3, 5), dim=8)()
        >>> users.shape, items.shape
        (torch.Size([3, 8]), torch.Size([5, 8]))
    """

    linear = True

    def __init__(self, graph: Graph, *, dim: Dim = 64, reg: Reg = 0.0) -> None:
        super().__init__(graph, dim, 0, reg)

    def initialise(self, table: Tensor) -> None:
        nn.init.xavier_normal_(table)

    def recipe(self, run: Config) -> Config:
        """Use more weight decay than LightGCN, as no layer averaging shrinks the embeddings."""
        recipe = super().recipe(run)
        if not is_tiny(self.graph):
            recipe["weight_decay"] = derive_prior_decay(self.graph, 0.85)
        return recipe
