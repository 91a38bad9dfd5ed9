"""SGL (Wu et al., 2021), with edge dropout: https://arxiv.org/abs/2010.10783"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from arborec.backbones import Backbone, View
from arborec.graph import Batch
from arborec.losses import in_batch_info_nce
from arborec.ssl.base import ContrastedRows, Objective, Temperature, Weight
from arborec.ssl.edges import EdgeDropout

EdgeDropoutRate = Annotated[
    float, Field(ge=0, lt=1, description="edge dropout probability of each view")
]


class SGL(Objective):
    """Contrasts two views, each propagated over a subgraph with independent edge dropout.

    The edges are resampled every epoch. The term is the mean InfoNCE between the views' outputs
    over the batch's distinct users, plus the same over its distinct positives. Negatives are
    in-batch, whereas the paper uses all nodes.

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        dropout: the edge dropout probability of each view.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = SGL(encoder)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['sgl']
    """

    needs_layers = True
    published = frozendict({"yelp2018": {"batch_size": 2048}})
    tuned_options = frozendict(
        {
            "default": {"weight": 0.02},
            "unit_layers": {"weight": 0.02},
            "curved": {"weight": 0.01, "temperature": 1.0},
        }
    )
    space = Objective.space | {"dropout": [0.1, 0.2, 0.3]}

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 0.1,
        temperature: Temperature = 0.2,
        dropout: EdgeDropoutRate = 0.1,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.temperature, self.rows = weight, temperature, rows
        self.first, self.second = (EdgeDropout(backbone, dropout) for _ in range(2))

    def start_epoch(self, epoch: int) -> None:
        self.first.resample_edges()
        self.second.resample_edges()

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        rows = self.select_pooling_nodes(batch.users, batch.positives)
        first_view, second_view = (
            self.compute_contrast_output(
                self.backbone.propagate_subset(rows, operators=edges.operators)
            )
            for edges in (self.first, self.second)
        )
        return {"sgl": in_batch_info_nce(first_view, second_view, batch, self.temperature)}
