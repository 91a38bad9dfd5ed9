"""The hyperbolic variational autoencoder of Mirvakhabova et al. (RecSys 2020).

https://arxiv.org/abs/2008.06716
"""

from typing import Any

import torch
from torch import Tensor

from arborec.baselines.autoencoder import Curvature
from arborec.baselines.vaecf import VAECF
from arborec.geometry.poincare import compute_log_volume, exp_map_origin, log_map_origin, mobius_add
from arborec.graph import Graph
from arborec.settings import Within


class HVAE(VAECF):
    """`VAECF` with z in the Poincaré ball, sampled from a wrapped normal distribution.

    z = exp₀(μ / 2) ⊕ exp₀(v / 2) with v ~ N(0, σ²), so z is at distance ‖v‖ from the mean. The
    prior is the wrapped N(0, I) at the origin. Their KL divergence has no closed form, and is
    estimated at the sampled z. The decoder takes z's coordinates. Unlike the reference code,
    neither the encoder nor the decoder has a hidden layer.

    Args:
        graph: the training interactions.
        curvature: c, the curvature of the ball.
        dim: the dimension of z.
        dropout: the dropout probability of the input interactions.
        beta: the final weight of the KL term.
        warmup: the number of epochs over which that weight rises from 0.

    Example:
        >>> compute_scores = HVAE(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = VAECF.space | {"curvature": Within(10)}

    def __init__(self, graph: Graph, *, curvature: Curvature = 0.005, **options: Any) -> None:
        super().__init__(graph, **options)
        self.curvature = curvature

    def compute_latent_mean(self, mean: Tensor) -> Tensor:
        return exp_map_origin(mean / 2, self.curvature)

    def sample_latent(self, mean: Tensor, log_variance: Tensor) -> tuple[Tensor, Tensor]:
        c, dim, noise = self.curvature, mean.shape[1], torch.randn_like(mean)
        tangent = (log_variance / 2).exp() * noise
        latent = mobius_add(self.compute_latent_mean(mean), exp_map_origin(tangent / 2, c), c)
        # Squared distances of z, and its log densities without their common constant.
        squared_mean_distance, squared_origin_distance = (
            v.square().sum(dim=1) for v in (tangent, 2 * log_map_origin(latent, c))
        )
        log_volume = compute_log_volume(squared_mean_distance, dim, c)
        log_posterior = -(noise**2 + log_variance).sum(dim=1) / 2 - log_volume
        log_prior = -squared_origin_distance / 2 - compute_log_volume(
            squared_origin_distance, dim, c
        )
        return latent, log_posterior - log_prior
