"""The hyperboloid of curvature −1: points x = (x₀, x̄) with ⟨x, x⟩ = ‖x̄‖² − x₀² = −1.

x₀ always follows from x̄, so a point cannot leave the surface.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from arborec.geometry.euclidean import Geometry
from arborec.kernels import (
    Index,
    compute_pair_dots,
    compute_squared_norms,
    full_precision,
    linear,
    scale_by_norm,
)

MAX_RADIUS = 15.0
MAX_SQUARED_DISTANCE = 50.0
_CPU_BLOCK_SCORES = 1 << 19
_GPU_BLOCK_SCORES = 1 << 24


def exp_map_origin(tangent: Tensor) -> Tensor:
    """x̄ = sinh(‖v‖) v / ‖v‖: the point reached from the origin along v."""
    return scale_by_norm(tangent, lambda norm: norm.clamp_max(MAX_RADIUS).sinh() / norm)


def log_map_origin(spatial: Tensor) -> Tensor:
    """v = arcosh(x₀) x̄ / ‖x̄‖, through arcosh(x₀) = arsinh(‖x̄‖), which is exact at the origin."""
    return scale_by_norm(spatial, lambda norm: norm.asinh() / norm)


def compute_time_coordinate(spatial: Tensor) -> Tensor:
    """x₀ = √(1 + ‖x̄‖²), as a column."""
    return (1 + compute_squared_norms(spatial)).sqrt()[:, None]


def compute_squared_distance(inner: Tensor) -> Tensor:
    """min(arcosh(−⟨x, y⟩)², 50). Float32 is too coarse near 1, where arcosh is steep."""
    distance = (-inner.double()).clamp_min(1 + 1e-7).acosh()
    return distance.square().clamp_max(MAX_SQUARED_DISTANCE).to(inner.dtype)


class Lorentz(Geometry):
    """Outputs are tangent vectors at the origin, and the score is minus the squared distance."""

    name = "lorentz"
    curved = True

    def points(self, output: Tensor) -> Tensor:
        spatial = exp_map_origin(output)
        return torch.cat([compute_time_coordinate(spatial), spatial], dim=1)

    def compute_queries(self, points: Tensor) -> Tensor:
        signs = points.new_ones(points.shape[1])
        signs[:1].neg_()  # assigning a scalar would synchronize with a GPU
        return points * signs

    def score_pairs(self, points: Tensor, users: Index, items: Index) -> Tensor:
        return -compute_squared_distance(
            compute_pair_dots(self.compute_queries(points), points, users, items)
        )

    def compute_logsumexp(self, users: Tensor, items: Tensor, temperature: float) -> Tensor:
        def compute_block(queries: Tensor) -> Tensor:
            with full_precision(queries):
                return (compute_squared_distance(linear(queries, items)) / -temperature).logsumexp(
                    dim=1
                )

        budget = _CPU_BLOCK_SCORES if items.is_cpu else _GPU_BLOCK_SCORES
        blocks = self.compute_queries(users).split(max(budget // len(items), 1))
        recomputed = partial(
            checkpoint, compute_block, use_reentrant=False, preserve_rng_state=False
        )
        return torch.cat([recomputed(block) for block in blocks])
