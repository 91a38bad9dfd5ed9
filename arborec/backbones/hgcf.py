"""HGCF (Sun et al., 2021): https://dl.acm.org/doi/10.1145/3442381.3450101"""

from torch import Tensor

from arborec.backbones.base import Backbone
from arborec.backbones.options import NO_EARLY_STOPPING, HyperbolicDim, Layers
from arborec.backbones.rates import HYPERBOLIC_BATCH_SIZE
from arborec.geometry.lorentz import Lorentz, exp_map_origin, log_map_origin
from arborec.graph import Graph, Normalisation
from arborec.settings import Config, Within


def build_published_config(layers: int, lr: float, weight_decay: float, margin: float) -> Config:
    """Return the training settings of the HGCF and HRCF papers, given the four tuned values."""
    tuned = {"layers": layers, "lr": lr, "weight_decay": weight_decay, "loss.margin": margin}
    fixed = {"batch_size": HYPERBOLIC_BATCH_SIZE, "epochs": 500, "dense_lr": 1e-3}
    return tuned | fixed | NO_EARLY_STOPPING


class HGCF(Backbone):
    """Embeddings on the hyperboloid, aggregated in the tangent space at its origin.

    E⁰ = log₀(points), Eˡ = (D + I)⁻¹(A + I) Eˡ⁻¹ and Z = E¹ + ... + Eᴸ. The embedding table holds
    the points' spatial coordinates, and Z holds tangent vectors: both are (nodes, dim − 1). Weight
    decay is the only regulariser.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension, including the time coordinate.
        layers: L, the number of layers.

    Example:
        >>> encoder = HGCF(torch.eye(3, 5), dim=8)
        >>> users, items = encoder()
        >>> users.shape, encoder.geometry.points(users).shape
        (torch.Size([3, 7]), torch.Size([3, 8]))
    """

    geometry = Lorentz()
    loss = "margin"
    pooling = "sum_from_layer_1"
    regulariser = "none"
    linear = True
    published = frozendict(
        {
            "amazon-cd": build_published_config(layers=3, lr=1e-3, weight_decay=5e-3, margin=0.1),
            "amazon-book": build_published_config(layers=3, lr=1e-3, weight_decay=5e-4, margin=0.1),
            "yelp2020": build_published_config(layers=3, lr=1e-3, weight_decay=1e-3, margin=0.2),
        }
    )
    space = frozendict(
        {
            "lr": Within(3),
            "weight_decay": Within(10),
            "layers": [2, 3, 5, 7, 10],
            "reg": Within(3),
        }
    )

    def __init__(self, graph: Graph, *, dim: HyperbolicDim = 50, layers: Layers = 3) -> None:
        super().__init__(graph, dim - 1, layers)

    def initialise(self, table: Tensor) -> None:
        table.copy_(exp_map_origin(table.uniform_(-0.1, 0.1)))

    def normalisation(self, graph: Graph) -> Normalisation:
        return graph.get_self_loop_normalisation()

    def initial(self) -> Tensor:
        return log_map_origin(self.table)
