"""NeuMF (He et al., 2017), the NTCF paper's "NCF": https://arxiv.org/abs/1708.05031"""

from itertools import pairwise
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from arborec import distributed
from arborec.backbones.options import Dim, Dropout
from arborec.baselines.base import Baseline
from arborec.evaluation.protocol import ScoreFunction
from arborec.graph import Batch, Graph
from arborec.kernels import full_precision, linear, take
from arborec.model import Trainable
from arborec.settings import Config, Within

HiddenSizes = Annotated[
    tuple[Dim, ...], Field(min_length=1, description="widths of the MLP's layers")
]
_CPU_BLOCK_PAIRS = 1 << 15
_GPU_BLOCK_PAIRS = 1 << 20


class NeuMF(Trainable, Baseline):
    """s = w · [p_u ⊙ q_i; MLP([p′_u; q′_i])] + b, trained by binary cross-entropy.

    Args:
        graph: the training interactions.
        dim: the dimension of p, q, p′ and q′.
        hidden: the widths of the MLP's layers.
        dropout: the dropout probability of each MLP layer's input.

    Example:
        >>> compute_scores = NeuMF(Graph(np.eye(3, 5)), dim=8).eval().build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "dropout": [0.0, 0.1, 0.3]})

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        return {
            "batch_size": 4096,
            "lr": 2e-3,
            "epochs": 30,
            "patience": 4,
            # Ranking runs the MLP on every pair, which costs several epochs of training.
            "validate_every": 5,
            "valid_users": 2000,
        }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        hidden: HiddenSizes = (128, 64),
        dropout: Dropout = 0.1,
    ) -> None:
        super().__init__()
        self.graph, self.dim, self.dropout = graph, dim, dropout
        self.factors, self.features = (
            nn.Parameter(0.01 * torch.randn(graph.nodes, dim)) for _ in range(2)
        )
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([2 * dim, *hidden]))
        self.output = nn.Linear(dim + hidden[-1], 1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        def compute_slice_losses(batch_slice: slice) -> Tensor:
            users, positives, negatives = batch[batch_slice].to_numpy()
            positive_logits = self._score_pairs(users, positives)
            negative_logits = self._score_pairs(users, negatives)
            return (F.softplus(-positive_logits) + F.softplus(negative_logits)) / 2

        return {"bce": distributed.mean(len(batch), compute_slice_losses)}

    def _score_pairs(self, users: np.ndarray, items: np.ndarray) -> Tensor:
        hidden = torch.cat([take(self.features, users), take(self.features, items)], dim=1)
        product = take(self.factors, users) * take(self.factors, items)
        hidden = self._apply_mlp(hidden, self.layers)
        return self.output(torch.cat([product, hidden], dim=1))[:, 0]

    def _apply_mlp(self, x: Tensor, layers: nn.ModuleList) -> Tensor:
        for layer in layers:
            x = F.relu(linear(F.dropout(x, self.dropout, self.training), *layer.parameters()))
        return x

    def build_score_function(self) -> ScoreFunction:
        """Split the first layer into user and item terms, so only later layers run per pair."""
        item_offset, (weight, bias) = self.graph.users, self.layers[0].parameters()
        gmf_weight, mlp_weight = self.output.weight[0].tensor_split([self.dim])
        max_pairs = _CPU_BLOCK_PAIRS if weight.is_cpu else _GPU_BLOCK_PAIRS

        @torch.no_grad()
        @full_precision(weight)
        def compute_scores(users: np.ndarray) -> Tensor:
            user_terms = linear(take(self.features, users), weight[:, : self.dim], bias)
            item_terms = linear(self.features[item_offset:], weight[:, self.dim :])
            blocks = user_terms.split(max(max_pairs // len(item_terms), 1))
            activations = ((block[:, None] + item_terms).flatten(0, 1).relu_() for block in blocks)
            mlp_scores = [self._apply_mlp(x, self.layers[1:]) @ mlp_weight for x in activations]
            gmf_scores = linear(take(self.factors, users) * gmf_weight, self.factors[item_offset:])
            return gmf_scores + torch.cat(mlp_scores).view_as(gmf_scores) + self.output.bias

        return compute_scores
