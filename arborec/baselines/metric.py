"""Base class of the metric-learning baselines: embeddings in the unit ball, and a hinge loss."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from arborec.baselines.base import Baseline, derive_batch_size
from arborec.evaluation.protocol import ScoreFunction, build_dot_score_function
from arborec.graph import Graph
from arborec.kernels import Index, compute_pair_dots, compute_row_dots, compute_squared_norms, take
from arborec.model import Trainable
from arborec.optim import Optimizer
from arborec.settings import Config

Margin = Annotated[float, Field(gt=0, description="margin of the hinge loss")]


class MetricLearning(Trainable, Baseline):
    """One embedding per node. The score is the negative squared distance, −d(u, i).

    The papers initialise randomly, whereas these embeddings are initialised by popularity. The
    model's optimiser projects them into the unit ball after each step; with another optimiser, call
    `constrain`. Every rank computes the full batch.
    """

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Lower the learning rate on small graphs, which overfit within a few epochs."""
        return {
            "batch_size": derive_batch_size(graph, step_count=8),
            "lr": float(f"{min(4e-5 * graph.nodes**0.5, 0.02):.2g}"),
            "epochs": 40,
            "patience": 12,
            "validate_every": 4,
        }

    def __init__(self, graph: Graph, dim: int) -> None:
        super().__init__()
        self.graph = graph
        self.table = nn.Parameter(_initialise_embeddings(graph, dim))

    def optimizer(
        self,
        lr: float,
        weight_decay: float = 0.0,
        dense_lr: float | None = None,
        max_move: float | None = None,
    ) -> Optimizer:
        """Use `lr` for the embedding table, and `dense_lr` (default: `lr`) for other parameters."""
        dense_parameters = [weight for weight in self.parameters() if weight is not self.table]
        param_groups: list[Config] = [
            {"params": [self.table]},
            {"params": dense_parameters, "lr": dense_lr or lr},
        ]
        optimizer = Optimizer(param_groups, lr, weight_decay)
        optimizer.register_step_post_hook(lambda *_: self.constrain())
        return optimizer

    @torch.no_grad()
    def constrain(self) -> None:
        """Project the embeddings into the unit ball, in place."""
        self.table.mul_(compute_row_dots(self.table, self.table).clamp_min_(1).rsqrt_())

    def compute_distances(self, *pairs: tuple[Index, Index]) -> tuple[Tensor, ...]:
        """Return ‖a − b‖² for each (a, b) in `pairs`, where a and b are arrays of nodes.

        The square is expanded into dot products, and each node is paired with itself for its norm.
        No row is gathered, and the backward pass is one sparse product.
        """
        nodes = np.arange(self.graph.nodes)
        a, b = (np.concatenate(node_lists) for node_lists in zip(*pairs, strict=True))
        indices = np.concatenate([nodes, a]), np.concatenate([nodes, b])
        squared_norms, dots = compute_pair_dots(self.table, self.table, *indices).split(
            [len(nodes), len(a)]
        )
        return (take(squared_norms, a) + take(squared_norms, b) - 2 * dots).split(
            [len(a) for a, _ in pairs]
        )

    def compute_distance_factors(self) -> tuple[Tensor, Tensor]:
        """Return user and item factors whose inner product is d(u, i)."""
        squared_norms = compute_squared_norms(self.table)[:, None]
        ones, item_offset = torch.ones_like(squared_norms), self.graph.users
        users = torch.cat([-2 * self.table, squared_norms, ones], dim=1)[:item_offset]
        return users, torch.cat([self.table, ones, squared_norms], dim=1)[item_offset:]

    @torch.no_grad()
    def build_score_function(self) -> ScoreFunction:
        users, items = self.compute_distance_factors()
        return build_dot_score_function(-users, items)


def _initialise_embeddings(graph: Graph, dim: int) -> Tensor:
    """Initialise users at one end of the first axis, and items along it by decreasing degree.

    A hinge loss with uniform negatives rarely compares two popular items, so it orders them slowly.
    The fourth root spreads them out.
    """
    log_degree = np.log1p(graph.degree[graph.users :])
    rarity = (log_degree.max() - log_degree) / (np.ptp(log_degree) or 1)
    table = 0.01 * torch.randn(graph.nodes, dim) / dim**0.5
    table[:, 0] += torch.from_numpy(0.8 - 1.6 * np.pad(rarity**0.25, (graph.users, 0)))
    return table
