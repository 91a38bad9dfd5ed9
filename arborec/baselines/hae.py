"""The hyperbolic autoencoder of Mirvakhabova et al. (RecSys 2020).

https://arxiv.org/abs/2008.06716
"""

import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.backbones.options import Dim
from arborec.baselines.autoencoder import Autoencoder, Curvature, InputDropout
from arborec.baselines.base import derive_batch_size
from arborec.geometry.poincare import (
    compute_exp_map_factor,
    compute_mobius_factors,
    exp_map_origin,
    log_map_origin,
    mobius_add,
)
from arborec.graph import Graph
from arborec.kernels import full_precision
from arborec.settings import Config, Within


class HAE(Autoencoder):
    """‖s − r‖², with s = exp₀(V log₀(h)) ⊕ exp₀(b′) and h = exp₀(W r) ⊕ exp₀(b).

    These are two Möbius layers on exp₀(r), in a Poincaré ball. The reference code uses r itself as
    the point, which lies outside the ball for a long history. The squared error is that code's
    default loss. It is exact over all items but computed from VᵀV, so training never materialises
    s.

    Args:
        graph: the training interactions.
        dim: the dimension of h.
        curvature: c, the curvature of the ball.
        dropout: the dropout probability of the input interactions.

    Example:
        >>> compute_scores = HAE(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "curvature": Within(30), "dropout": [0.0, 0.3, 0.6]})

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Scale the learning rate with the initial weights, and use a high curvature.

        The ball is far smaller than the paper's. Latent codes then lie near its boundary for any
        history length, so long histories do not dominate the squared error.
        """
        return {
            "batch_size": derive_batch_size(graph, step_count=8),
            "sampler": "users",
            "lr": float(f"{0.14 / graph.items**0.5:.2g}"),
            "epochs": 40,
            "patience": 12,
            "validate_every": 4,
            "curvature": 10.0,
            "dropout": 0.5,
        }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        curvature: Curvature = 0.005,
        dropout: InputDropout = 0.0,
    ) -> None:
        super().__init__(graph, graph.interactions, dim, dim, dropout)
        self.curvature = curvature

    def compute_queries(self, encoded: Tensor) -> Tensor:
        return self._compute_queries_from_gram(encoded, self.decoder.T @ self.decoder)

    def compute_terms(self, encoded: Tensor, targets: csr_array) -> dict[str, Tensor]:
        with full_precision(encoded):  # The three sums nearly cancel.
            gram = self.decoder.T @ self.decoder
            queries = self._compute_queries_from_gram(encoded, gram)
            squared_norms = (queries @ gram * queries).sum(dim=1)
        errors = squared_norms - 2 * self.sum_target_scores(queries, targets)
        return {"squared_error": errors.mean() + float(targets.power(2).sum()) / len(errors)}

    def _compute_queries_from_gram(self, encoded: Tensor, gram: Tensor) -> Tensor:
        """Write s as a combination of V log₀(h) and b′, using `gram` = [V, b′]ᵀ [V, b′]."""
        c = self.curvature
        tangent = log_map_origin(
            mobius_add(exp_map_origin(encoded, c), exp_map_origin(self.bias, c), c), c
        )
        xx, xy = tangent @ gram[:-1, :-1], tangent @ gram[:-1, -1:]
        xx, yy = (xx * tangent).sum(dim=1, keepdim=True), gram[-1, -1]
        x_scale, y_scale = compute_exp_map_factor(xx, c), compute_exp_map_factor(yy, c)
        x_factor, y_factor = compute_mobius_factors(
            x_scale**2 * xx, x_scale * y_scale * xy, y_scale**2 * yy, c
        )
        return torch.cat([x_factor * x_scale * tangent, y_factor * y_scale], dim=1)
