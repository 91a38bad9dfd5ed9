"""Latent relational metric learning (Tay et al., WWW 2018): https://arxiv.org/abs/1707.05176"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.options import Dim
from arborec.baselines.metric import Margin, MetricLearning
from arborec.evaluation.protocol import ScoreFunction
from arborec.graph import Batch, Graph
from arborec.kernels import full_precision, linear, take
from arborec.settings import Config, Within

_CPU_BLOCK_SCORES = 1 << 20
_GPU_BLOCK_SCORES = 1 << 26


class LRML(MetricLearning):
    """[margin + ‖u + t − i‖² − ‖u + t − j‖²]₊, with t = softmax(K (u ⊙ i))ᵀ M.

    The keys K and the memory M are (slots, dim). As in the paper, the negative j uses the
    positive's translation t in training, and ranking computes t for each item.

    Args:
        graph: the training interactions.
        dim: the embedding dimension.
        margin: the margin of the hinge loss.
        slots: the number of memory slots. Ranking time is proportional to it.

    Example:
        >>> compute_scores = LRML(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "margin": [0.2, 0.5, 1.0], "slots": [5, 10, 20]})

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Use a low `dense_lr`, and validate on a sample of users.

        At a high learning rate the memory leaks the positive through t, and ranking collapses.
        Ranking computes attention for every pair, so full validation is slow.
        """
        return super().recipe(graph) | {"dense_lr": 1e-4, "valid_users": 2000}

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        margin: Margin = 1.0,
        slots: Annotated[int, Field(ge=1, le=1024, description="number of memory slots")] = 5,
    ) -> None:
        super().__init__(graph, dim)
        self.margin = margin
        self.keys, self.memory = (nn.Parameter(0.01 * torch.randn(slots, dim)) for _ in range(2))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        users, positives, negatives = batch.to_numpy()
        positive_distances, negative_distances = self.compute_distances(
            (users, positives), (users, negatives)
        )
        products = take(self.table, users) * take(self.table, positives)
        attention = (self.keys @ products.T).softmax(dim=0)  # (slots, triples)
        projections = linear(self.table, self.memory)
        # The terms with t cancel, except for 2 t · (j − i).
        differences = take(projections, negatives) - take(projections, positives)
        shift = 2 * (attention.T * differences).sum(dim=1)
        return {
            "hinge": (self.margin + positive_distances - negative_distances + shift).relu().mean()
        }

    @torch.no_grad()
    def build_score_function(self) -> ScoreFunction:
        """Use ‖u + t − i‖² = ‖u − i‖² + a · (M Mᵀ a + 2 M u − 2 M i), for the attention a."""
        compute_base_scores = super().build_score_function()
        table, keys = self.table.detach(), self.keys.detach()
        items, slot_count = table[self.graph.users :], len(keys)
        with full_precision(table):
            gram, projections = self.memory @ self.memory.T, 2 * linear(table, self.memory)
        item_projections = projections[self.graph.users :].T.contiguous()  # (slots, items)
        max_block_scores = _CPU_BLOCK_SCORES if table.is_cpu else _GPU_BLOCK_SCORES
        block_size = max(max_block_scores // (slot_count * len(items)), 1)

        @full_precision(table)
        def compute_scores(users: np.ndarray) -> Tensor:
            scores = compute_base_scores(users).contiguous()
            blocks = (
                x.split(block_size) for x in (scores, take(table, users), take(projections, users))
            )
            for block, user_embeddings, user_projections in zip(*blocks, strict=True):
                logits = (user_embeddings[:, None] * keys).flatten(0, 1) @ items.T
                attention = logits.view(len(block), slot_count, -1).softmax(dim=1)
                terms = (gram @ attention).add_(user_projections[:, :, None]).sub_(item_projections)
                block -= terms.mul_(attention).sum(dim=1)
            return scores

        return compute_scores
