"""SimGCL (Yu et al., 2022): https://arxiv.org/abs/2112.08679"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from arborec.backbones import Backbone, View
from arborec.backbones.propagation import propagate_noisy
from arborec.backbones.rates import compute_data_scarcity, is_large, round_significant
from arborec.graph import Batch
from arborec.kernels import random
from arborec.losses import in_batch_info_nce
from arborec.settings import Config
from arborec.ssl.base import (
    MIN_CONTRAST_FRACTION,
    ContrastedRows,
    Objective,
    Temperature,
    Weight,
    compute_contrast_fraction,
)

Eps = Annotated[float, Field(ge=0, description="L2 norm of the noise added to each layer")]


class SimGCL(Objective):
    """Contrasts two views whose layers are perturbed with independent noise.

    Each view adds eps · sign(Eˡ) ⊙ unit(U) after each layer, with U sampled uniformly. The term is
    the mean InfoNCE between their outputs over the batch's distinct users, plus the same over its
    distinct positives.

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        eps: the L2 norm of the noise added to each row of each layer.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = SimGCL(encoder, eps=0.2)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['simgcl']
    """

    needs_layers = True
    pooling = "mean_from_layer_1"
    regulariser = "positive_output_norms"
    published = frozendict(
        {
            "yelp2018": {"batch_size": 2048},
            "amazon-book": {"batch_size": 2048, "weight": 2.0},
        }
    )
    tuned_options = frozendict(
        {
            "default": {"weight": 0.08},
            "unit_layers": {"weight": 0.02},
            "curved": {"weight": 0.01, "temperature": 1.0},
        }
    )

    large_dense_recipe: frozendict[str, Any] = frozendict(
        {
            "temperature": 0.1,
            "weight": 0.05,
            "eps": 0.4,
            "backbone.layers": 2,
            "lr": 0.05,
            "epochs": 150,
            "patience": 30,
        }
    )
    """Defaults for large dense graphs, whose oversmoothed embeddings need a low temperature."""

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 0.5,
        temperature: Temperature = 0.2,
        eps: Eps = 0.1,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.temperature, self.eps, self.rows = weight, temperature, eps, rows

    def add_noise(self, layer: Tensor) -> Tensor:
        """Return E + eps · sign(E) ⊙ unit(U), with U sampled uniformly in each call."""
        return random.add_signed_noise(layer, self.eps)

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        rows = self.select_pooling_nodes(batch.users, batch.positives)
        first_view, second_view = (
            self.compute_contrast_output(
                propagate_noisy(self.backbone, view.source, rows, self.add_noise)
            )
            for _ in range(2)
        )
        return {"simgcl": in_batch_info_nce(first_view, second_view, batch, self.temperature)}

    def recipe(self, run: Config) -> Config:
        if self.backbone.pooling is not None:
            return super().recipe(run)
        graph = self.backbone.graph
        contrast_fraction = compute_contrast_fraction(graph)
        if is_large(graph) and contrast_fraction <= MIN_CONTRAST_FRACTION:
            return self.build_scaled_recipe(run, 1) | self.large_dense_recipe
        # Pooling without E⁰ lowers the output norm, which needs a higher learning rate and less
        # weight decay. On a large dense graph, only the contrastive term prevents oversmoothing.
        scarcity = compute_data_scarcity(graph)
        return self.build_scaled_recipe(run, max(contrast_fraction, 1 - scarcity)) | {
            "lr": round_significant(min(run["lr"] / scarcity, 0.1)),
            "weight_decay": round_significant(0.4 * run["weight_decay"]),
        }
