"""A custom backbone and objective. Each keyword with a default becomes a flag.

arborec train --backbone examples.own_parts.Residual --backbone.keep 0.3 --ssl simgcl
arborec train --backbone hrcf --ssl examples.own_parts.Alignment --ssl.weight 0.05
"""

from torch import Tensor

from arborec.backbones import Backbone, View
from arborec.graph import Batch, Graph
from arborec.kernels import unit
from arborec.ssl import Objective


class Residual(Backbone):
    """LightGCN with a residual connection: each layer keeps the fraction `keep` of its input."""

    linear = True

    def __init__(self, graph: Graph, *, dim: int = 64, layers: int = 3, keep: float = 0.2) -> None:
        super().__init__(graph, dim, layers, reg=1e-4)
        self.keep = keep

    def layer(self, number: int, own: Tensor, neighbours: Tensor) -> Tensor:
        return self.keep * own + (1 - self.keep) * neighbours


class Alignment(Objective):
    """Minimizes the squared distance between normalized user and positive item embeddings."""

    def __init__(self, backbone: Backbone, *, weight: float = 0.1, rows: int | None = None) -> None:
        super().__init__(backbone)
        self.weight, self.rows = weight, rows

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        users, items = unit(view.output[batch.users]), unit(view.output[batch.positives])
        return {"alignment": (users - items).square().sum(dim=1).mean()}
