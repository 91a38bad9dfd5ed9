"""UltraGCN (Mao et al., 2021), with the loss weights of its reference implementation.

https://arxiv.org/abs/2110.15114
"""

import math
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.options import Dim, Reg
from arborec.baselines.base import Baseline, derive_batch_size, find_nearest_items
from arborec.evaluation.protocol import ScoreFunction, build_dot_score_function
from arborec.graph import Batch, Graph
from arborec.kernels import compute_pair_dots, compute_squared_norms, take, to_device
from arborec.model import Trainable
from arborec.settings import Config, Within

_NEIGHBOUR_COUNT = 10


class UltraGCN(Trainable, Baseline):
    """Embeddings without propagation, whose loss weights approximate infinitely many layers.

    With β_ui = √(deg_u + 1) / (deg_u √(deg_i + 1)), the loss sums (floor + β) · softplus(−s) over
    the positives, the mean of (floor + β) · softplus(s) over the negatives, and ω · softplus(−s)
    over each positive's ten nearest items, where ω is the same weight on the item-item graph.

    This differs from the reference code in two ways, both for speed. First, that code samples
    negatives per pair, whereas here the batch's users form groups that each share a sample. This
    has the same expectation, needs only dense products, and still uses every item as a negative in
    every step. Second, the scores are initialised at −log(1 + ρ), near their equilibrium under the
    negative term. From the reference code's initial 0, reaching it takes thousands of steps.

    Args:
        graph: the training interactions.
        dim: the embedding dimension.
        negatives: the number of negatives shared by a group of users.
        rho: ρ, the weight of the negative term.
        floor: the minimum weight of a pair.
        item_weight: the weight of the item-item term.
        reg: the weight of the L2 regulariser on the full embedding table.

    Example:
        >>> compute_scores = UltraGCN(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "rho": Within(5), "item_weight": Within(10)})

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Weight the item-item term by sparsity: it helps only if items have few users."""
        users_per_item = graph.interactions.nnz / graph.items
        return {
            "batch_size": derive_batch_size(graph, step_count=8),
            "lr": 0.05,
            "epochs": 40,
            "patience": 12,
            "validate_every": 4,
            "negatives": 128,
            "rho": 15.0,
            "item_weight": float(f"{min(20 / users_per_item, 1) ** 2:.2g}"),
            "reg": 4e-3,
        }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        negatives: Annotated[int, Field(ge=1, description="negatives per user group")] = 512,
        rho: Annotated[float, Field(ge=0, description="weight of the negative term")] = 200.0,
        floor: Annotated[float, Field(ge=0, description="minimum weight of a pair")] = 1e-7,
        item_weight: Annotated[float, Field(ge=0, description="weight of the item term")] = 1e-3,
        reg: Reg = 1e-4,
    ) -> None:
        super().__init__()
        self.graph, self.negatives, self.rho = graph, negatives, rho
        self.floor, self.item_weight, self.reg = floor, item_weight, reg
        table, offset = 0.01 * torch.randn(graph.nodes, dim), math.sqrt(math.log1p(rho))
        table[: graph.users, 0] += offset
        table[graph.users :, 0] -= offset
        self.table = nn.Parameter(table)
        self.user_scale, self.item_scale = _compute_degree_scales(graph.degree)
        co_degree = graph.interactions.T @ graph.degree[: graph.users]
        self.omega = find_nearest_items(
            graph, *_compute_degree_scales(co_degree), _NEIGHBOUR_COUNT, include_self=True
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss terms, summed over the batch. Every rank computes the full batch."""
        table, item_offset = self.table, self.graph.users
        batch_users, positives, _ = batch.to_numpy()
        beta = self.user_scale[batch_users] * self.item_scale[positives]
        neighbours = self.omega[positives - item_offset]
        users = np.concatenate([batch_users, batch_users.repeat(np.diff(neighbours.indptr))])
        items = np.concatenate([positives, neighbours.indices + item_offset])
        weights = to_device(np.concatenate([self.floor + beta, neighbours.data]), table)
        pair_losses = weights * F.softplus(-compute_pair_dots(table, table, users, items))
        positive_losses, neighbour_losses = pair_losses.split([len(batch), neighbours.nnz])
        negative_loss = self._compute_negative_loss(*np.unique(batch_users, return_counts=True))
        return {
            "positives": positive_losses.sum(),
            "negatives": self.rho * negative_loss,
            "items": self.item_weight * neighbour_losses.sum(),
            "penalty": self.reg * compute_squared_norms(table).sum() / 2,
        }

    def _compute_negative_loss(self, users: np.ndarray, triple_counts: np.ndarray) -> Tensor:
        """Sum each user's mean loss over their group's negatives, weighted by `triple_counts`."""
        group_negative_count = min(self.negatives, self.graph.items)
        group_count = min(-(-self.graph.items // group_negative_count), len(users))
        shuffled_items = self.graph.users + torch.randperm(self.graph.items).numpy()
        negatives = np.resize(shuffled_items, (group_count, group_negative_count))
        padding = 0, -len(users) % group_count  # Zero-weight rows pad the last group.
        users, triple_counts = (
            np.pad(array, padding).reshape(group_count, -1) for array in (users, triple_counts)
        )
        rows = take(self.table, np.concatenate([users.ravel(), negatives.ravel()]))
        user_embeddings, item_embeddings = (
            block.unflatten(0, (group_count, -1))
            for block in rows.split([users.size, negatives.size])
        )
        pair_losses = F.softplus(user_embeddings @ item_embeddings.mT)  # (groups, users, negatives)
        # floor + β has rank two, so the full weight matrix is never materialised.
        left = np.stack(
            [triple_counts * self.floor, triple_counts * self.user_scale[users]], axis=2
        )
        right = np.stack([np.ones(negatives.shape), self.item_scale[negatives]], axis=2)
        weighted_losses = pair_losses @ to_device(right, pair_losses) * to_device(left, pair_losses)
        return weighted_losses.sum() / group_negative_count

    def build_score_function(self) -> ScoreFunction:
        return build_dot_score_function(*self.table.detach().tensor_split([self.graph.users]))


def _compute_degree_scales(degree: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two factors of √(d_a + 1) / (d_a √(d_b + 1))."""
    return np.sqrt(degree + 1) / np.maximum(degree, 1), 1 / np.sqrt(degree + 1)
