"""DirectAU (Wang et al., 2022): https://arxiv.org/abs/2206.12811"""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

from arborec import distributed
from arborec.backbones import Backbone, View
from arborec.backbones.rates import round_significant
from arborec.graph import Batch, NodeEmbeddings
from arborec.kernels import Index, compute_pair_dots, full_precision, logsumexp, unit
from arborec.settings import Config, Within
from arborec.ssl.base import CONTRASTED_ROWS, Objective, Weight, compute_contrast_fraction

UniformityRows = Annotated[
    int | None, Field(ge=2, description="triples per batch in the uniformity term; None uses all")
]


class DirectAU(Objective):
    """Aligns users with their items on the unit sphere, and spreads both uniformly over it.

    With x = unit(Z), `alignment` is the mean of ‖x_u − x_i‖² over the batch. `uniformity` is gamma
    times the mean, over its users and its positives, of log mean_{a≠b} exp(−2‖x_a − x_b‖²). They
    replace the main loss, and items are ranked by Z's dot products, as in the paper.

    A hyperbolic backbone keeps its main loss, because its distances depend on the norms that these
    terms ignore.

    Args:
        backbone: any backbone.
        weight: the weight of the self-supervised terms.
        gamma: the weight of the uniformity term.
        spread_rows: the number of triples per batch in the uniformity term; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.MF(torch.eye(3, 5), dim=8)
        >>> objective = DirectAU(encoder)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['alignment', 'uniformity']
    """

    published = frozendict({"yelp2018": {"batch_size": 2048}})
    space = frozendict({"gamma": Within(5)})

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 1.0,
        gamma: Annotated[float, Field(ge=0, description="uniformity weight")] = 2.0,
        spread_rows: UniformityRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.gamma, self.spread_rows = weight, gamma, spread_rows
        self.replaces_loss = not backbone.geometry.curved

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        normalised = NodeEmbeddings(unit(view.output.values), view.output.rows)
        cosines = compute_pair_dots(
            normalised.values,
            normalised.values,
            normalised.locate_nodes(batch.users),
            normalised.locate_nodes(batch.positives),
        )
        subsample = batch[: self.spread_rows]
        uniformity = (
            self._compute_uniformity(normalised, subsample.users)
            + self._compute_uniformity(normalised, subsample.positives)
        ) / 2
        return {"alignment": 2 - 2 * cosines.mean(), "uniformity": self.gamma * uniformity}

    def recipe(self, run: Config) -> Config:
        gamma = round_significant(compute_contrast_fraction(self.backbone.graph) ** 0.5)
        recipe: Config = {"spread_rows": CONTRASTED_ROWS, "gamma": gamma}
        return recipe if self.replaces_loss else recipe | {"weight": 0.01}

    @staticmethod
    def _compute_uniformity(normalised: NodeEmbeddings, nodes: Index) -> Tensor:
        """Return log mean_{a≠b} exp(−2‖x_a − x_b‖²), using −2‖a − b‖² = 4 a·b − 4 on the sphere."""
        points, node_count = normalised[nodes], len(nodes)
        if node_count < 2:  # An epoch's last batch may have a single triple.
            return 0 * points.sum()
        # The terms with a = b are subtracted below, and can dominate the sum.
        with full_precision(points):
            row_sums = distributed.gather_row_values(
                node_count, lambda row_slice: logsumexp(4 * points[row_slice], points)
            ).exp()
        diagonal = (4 * points.square().sum(dim=1)).exp()
        return (row_sums - diagonal).sum().log() - math.log(node_count * (node_count - 1)) - 4
