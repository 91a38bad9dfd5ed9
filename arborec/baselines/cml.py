"""Collaborative metric learning (Hsieh et al., WWW 2017), with its reference code's loss.

https://doi.org/10.1145/3038912.3052639
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from arborec.backbones.options import Dim
from arborec.baselines.metric import Margin, MetricLearning
from arborec.graph import Batch, Graph
from arborec.kernels import take
from arborec.kernels.sampling import draw_below, find_unseen
from arborec.settings import Config, Within


class CML(MetricLearning):
    """log(1 + rank) · [margin + d(u, i) − min_j d(u, j)]₊, with d(u, i) = ‖u − i‖².

    j ranges over negatives that are resampled in each step. The fraction of them that violate the
    margin, times the item count, estimates the rank of i. A user's triples in one batch share their
    negatives, whereas the reference code samples per triple. The paper's covariance regulariser and
    item features are not implemented.

    Args:
        graph: the training interactions.
        dim: the embedding dimension.
        margin: the margin of the hinge loss.
        negatives: the number of negatives sampled per user.

    Example:
        >>> compute_scores = CML(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "margin": [0.5, 1.0, 1.5, 1.9], "negatives": [5, 20]})

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        return super().recipe(graph) | {
            "lr": 0.01,
            "epochs": 100,
            "patience": 40,
            "validate_every": 10,
        }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        margin: Margin = 1.9,
        negatives: Annotated[int, Field(ge=1, description="negatives sampled per user")] = 10,
    ) -> None:
        super().__init__(graph, dim)
        self.margin, self.negatives = margin, negatives

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        batch_users, positives, _ = batch.to_numpy()
        table = self.table
        users, user_rows = np.unique(batch_users, return_inverse=True)
        negatives = self.sample_negatives(users)
        pairs = (batch_users, positives), (users.repeat(self.negatives), negatives.ravel())
        # Only the nearest negative has a gradient, but selecting it would synchronize a GPU.
        if table.is_cpu:
            with torch.no_grad():
                negative_distances = self.compute_distances(pairs[1])[0].view(negatives.shape)
            hardest_indices = negative_distances.numpy().argmin(axis=1)
            hardest_negatives = negatives[np.arange(len(users)), hardest_indices]
            positive_distances, min_distances = self.compute_distances(
                pairs[0], (users, hardest_negatives)
            )
        else:
            positive_distances, negative_distances = self.compute_distances(*pairs)
            negative_distances = negative_distances.view(negatives.shape)
            min_distances = negative_distances.amin(dim=1)
        thresholds = self.margin + positive_distances
        is_violation = take(negative_distances.detach(), user_rows) < thresholds[:, None]
        violation_rates = is_violation.mean(dim=1, dtype=table.dtype)
        hinges = (thresholds - take(min_distances, user_rows)).relu()
        return {"hinge": (hinges * (violation_rates * self.graph.items).log1p()).mean()}

    def sample_negatives(self, users: np.ndarray) -> np.ndarray:
        """Return the node indices of unseen items for each user: (users, negatives)."""
        seen, repeated_users = self.graph.interactions, users.repeat(self.negatives)
        generator = np.random.default_rng(int(torch.randint(1 << 62, ())))
        unseen_counts = self.graph.items - np.diff(seen.indptr)
        offsets = draw_below(unseen_counts[repeated_users], generator)
        items = find_unseen(seen.indptr, seen.indices, repeated_users, offsets)
        return self.graph.users + items.reshape(len(users), -1)
