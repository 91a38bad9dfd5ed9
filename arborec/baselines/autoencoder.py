"""Base class of the autoencoders, which map a user's interactions to item scores."""

import math
from typing import Annotated

import torch
from pydantic import Field
from scipy.sparse import csr_array
from torch import Tensor, nn

from arborec.baselines.base import Baseline
from arborec.evaluation.protocol import ScoreFunction, build_dot_score_function
from arborec.graph import Batch, Graph
from arborec.kernels import SparseOperator, full_precision, spmm
from arborec.model import Trainable

Curvature = Annotated[float, Field(gt=0, description="curvature c; the ball's radius is 1 / √c")]
InputDropout = Annotated[float, Field(ge=0, lt=1, description="input dropout probability")]


class Autoencoder(Trainable, Baseline):
    """A linear encoder and a linear decoder. `inputs` is the encoder input: (users, items).

    The encoder is (items, width). The decoder is (items, dim + 1), with its bias in the last
    column, so every score is the inner product of a query with a decoder row.

    A step trains on the full histories of the users in the batch's first triples. It takes enough
    triples for one history per user per epoch; `--sampler users` samples them uniformly.
    """

    def __init__(
        self, graph: Graph, inputs: csr_array, width: int, dim: int, dropout: float
    ) -> None:
        super().__init__()
        self.graph, self.inputs, self.dropout = graph, SparseOperator(inputs), dropout
        self.encoder = nn.Parameter(nn.init.xavier_normal_(torch.empty(graph.items, width)))
        self.bias = nn.Parameter(torch.zeros(width))
        self.decoder = nn.Parameter(nn.init.xavier_normal_(torch.empty(graph.items, dim + 1)))
        self._users_per_triple = graph.users / graph.degree[: graph.users].sum()

    def compute_queries(self, encoded: Tensor) -> Tensor:
        """Map inputs · encoder, (users, width), to queries (users, dim + 1), without noise."""
        raise NotImplementedError

    def compute_terms(self, encoded: Tensor, targets: csr_array) -> dict[str, Tensor]:
        """Return the loss terms, averaged over the users. `targets` holds their rows of R."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        users = batch.to_numpy()[0][: math.ceil(len(batch) * self._users_per_triple)]
        inputs = self.inputs.matrix[users]
        if self.training and self.dropout:
            inputs.data *= (torch.rand(inputs.nnz).numpy() >= self.dropout) / (1 - self.dropout)
            inputs.eliminate_zeros()
        (encoded,) = spmm(SparseOperator(inputs), self.encoder)
        return self.compute_terms(encoded, self.graph.interactions[users])

    def sum_target_scores(self, queries: Tensor, targets: csr_array) -> Tensor:
        """Return Σ_i r_ui s_ui for each user: (users,)."""
        return (queries * spmm(SparseOperator(targets), self.decoder)[0]).sum(dim=1)

    @torch.no_grad()
    def build_score_function(self) -> ScoreFunction:
        with full_precision(self.encoder):
            queries = self.compute_queries(self.inputs.multiply_dense(self.encoder))
        return build_dot_score_function(queries, self.decoder.detach())
