"""RecDCL (Zhang et al., 2024), following its reference implementation.

https://arxiv.org/abs/2401.15635
"""

from collections.abc import Mapping
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones import Backbone, View
from arborec.errors import ArborecError
from arborec.graph import Batch
from arborec.kernels import full_precision, linear, unit
from arborec.settings import Config, Within
from arborec.ssl.base import ContrastedRows, Objective, Weight

_PUBLISHED: Config = {
    "backbone.layers": 2,
    "backbone.dim": 2048,
    "batch_size": 256,
    "monitor": "ndcg@20",
    "alone": True,
}


def standardise_columns(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None
) -> Tensor:
    """Apply batch normalisation without running statistics. Accepts a batch of one row."""
    return torch.batch_norm(x, scale, shift, None, None, True, 0.0, 1e-5, False)


class Projector(nn.Module):
    """(linear, batch norm, ReLU) twice, then linear and standardised columns."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            nn.init.xavier_normal_(torch.empty(width, width)) for _ in range(3)
        )
        self.scales = nn.Parameter(torch.ones(2, width))
        self.shifts = nn.Parameter(torch.zeros(2, width))

    def forward(self, x: Tensor) -> Tensor:
        for index in range(2):
            x = linear(x, self.weights[index])
            x = F.relu(standardise_columns(x, self.scales[index], self.shifts[index]))
        return standardise_columns(linear(x, self.weights[2]))


class RecDCL(Objective):
    """Combines feature-wise and batch-wise contrastive terms between users and their items.

    U and V are the projected outputs of the batch's users and positives, each (B, width). `uibt`
    pulls UᵀV / B towards the identity, and `uuii` decorrelates the features of U and of V. `bcl`
    makes users and items predict each other's output, interpolated with that node's previous
    output.

    Args:
        backbone: any backbone.
        weight: the weight of the self-supervised terms.
        alpha: the weight of `uuii`.
        beta: the weight of `bcl`.
        momentum: the weight of the previous output in a `bcl` target.
        alone: whether to replace the main loss and the regulariser, as in the paper.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = RecDCL(encoder)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['uibt', 'uuii', 'bcl']
    """

    history: Tensor
    published = frozendict(
        {
            "yelp": _PUBLISHED | {"weight_decay": 1e-6},
            "amazon-beauty": _PUBLISHED | {"weight_decay": 1e-7, "beta": 5.0, "momentum": 0.1},
        }
    )
    tuned_options = frozendict(
        {
            "default": {"weight": 1e-3},
            "unit_layers": {"weight": 2e-3},
            "curved": {"weight": 5e-4},
        }
    )
    space = frozendict({"weight": Within(10), "beta": Within(10), "momentum": [0.1, 0.3, 0.5]})

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 1.0,
        alpha: Annotated[float, Field(ge=0, description="weight of the UUII term")] = 0.2,
        beta: Annotated[float, Field(ge=0, description="weight of the BCL term")] = 10.0,
        momentum: Annotated[float, Field(ge=0, le=1, description="BCL target momentum")] = 0.3,
        alone: Annotated[bool, Field(description="replace the main loss, as published")] = False,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        if alone and backbone.geometry.curved:
            raise ArborecError(
                "--ssl.alone: RecDCL ignores the norms that hyperbolic distances depend on, "
                f"so it cannot replace the main loss of {type(backbone).__name__}; "
                "omit --ssl.alone, or choose a Euclidean backbone"
            )
        self.weight, self.alpha, self.beta, self.momentum = weight, alpha, beta, momentum
        self.replaces_loss, self.rows = alone, rows
        self.projector = Projector(backbone.width)
        self.predictor = nn.Linear(backbone.width, backbone.width)
        self.register_buffer("history", torch.randn(backbone.graph.nodes, backbone.width))

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        users, items = view.output[batch.users], view.output[batch.positives]
        with full_precision(users):  # Fourth powers of batch sums need float32.
            projected_users, projected_items = (
                self.projector(unit(users)),
                self.projector(unit(items)),
            )
            return {
                "uibt": self._compute_redundancy_loss(projected_users, projected_items),
                "uuii": self.alpha
                * (
                    self._compute_uniformity_loss(projected_users)
                    + self._compute_uniformity_loss(projected_items)
                )
                / 2,
                "bcl": self.beta * self._compute_bootstrap_loss(users, items, batch),
            }

    def recipe(self, run: Config) -> Config:
        recipe = super().recipe(run)
        if self.replaces_loss:  # The tuned weight assumes that there is a main loss.
            recipe.pop("weight", None)
        return recipe

    @classmethod
    def get_published_configs(cls, backbone: type[Backbone]) -> Mapping[str, Config]:
        if not backbone.geometry.curved:
            return cls.published
        return {
            dataset_name: settings | {"alone": False}
            for dataset_name, settings in cls.published.items()
        }

    @staticmethod
    def _compute_redundancy_loss(u: Tensor, v: Tensor) -> Tensor:
        """Return [Σ (C_aa − 1)² + 0.01 Σ_{a≠b} C_ab²] / F, with C = UᵀV / B."""
        correlation = linear(u.T, v.T) / len(u)
        diagonal = correlation.diagonal()
        off_diagonal = correlation.square().sum() - diagonal.square().sum()
        return ((diagonal - 1).square().sum() + 0.01 * off_diagonal) / len(diagonal)

    @staticmethod
    def _compute_uniformity_loss(w: Tensor) -> Tensor:
        """Return ln mean (WᵀW + 1e-7)⁴. The batch size only shifts it, by 4 ln B."""
        return (linear(w.T, w.T) + 1e-7).square().square().mean().log()

    def _compute_bootstrap_loss(self, users: Tensor, items: Tensor, batch: Batch) -> Tensor:
        """Return the negative mean cosine between each prediction and its partner's target."""
        outputs = torch.cat([users, items])
        nodes = torch.cat([batch.users, batch.positives])
        with torch.no_grad():
            targets = outputs.lerp(self.history.index_select(0, nodes), self.momentum)
            self.history.index_copy_(0, nodes, outputs)
        predictions = linear(outputs, self.predictor.weight, self.predictor.bias)
        return -(unit(predictions) * unit(targets).roll(len(users), dims=0)).sum(dim=1).mean()
