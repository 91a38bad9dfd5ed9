"""The Poincaré ball of curvature −c: the points with c‖x‖² < 1. Each row is a point.

Every operation scales and adds its arguments, by factors that depend on inner products alone. The
factors are functions of their own, for vectors that are too long to form.
"""

import torch
from torch import Tensor

# √c‖x‖ stays within these, where float32 still resolves tanh(r) / r and its inverse.
_NEAREST, _FARTHEST = 1e-7, 1 - 1e-5


def compute_exp_map_factor(squared_norm: Tensor, c: float) -> Tensor:
    """tanh(√c‖v‖) / (√c‖v‖)."""
    radius = _compute_radius(squared_norm, c)
    return radius.tanh().clamp_max(_FARTHEST) / radius


def exp_map_origin(tangent: Tensor, c: float) -> Tensor:
    """The point reached from the origin along v. Its distance from there is 2‖v‖."""
    return tangent * compute_exp_map_factor(_compute_dots(tangent, tangent), c)


def log_map_origin(points: Tensor, c: float) -> Tensor:
    """The inverse of `exp_map_origin`."""
    radius = _compute_radius(_compute_dots(points, points), c)
    return points * (radius.clamp_max(_FARTHEST).atanh() / radius)


def compute_mobius_factors(xx: Tensor, xy: Tensor, yy: Tensor, c: float) -> tuple[Tensor, Tensor]:
    """a and b in x ⊕ y = a x + b y, from ‖x‖², x · y and ‖y‖²."""
    shared = 1 + 2 * c * xy
    denominator = (shared + c**2 * xx * yy).clamp_min(_NEAREST)
    return (shared + c * yy) / denominator, (1 - c * xx) / denominator


def mobius_add(x: Tensor, y: Tensor, c: float) -> Tensor:
    """x ⊕ y: y, moved by the isometry that takes the origin to x."""
    x_factor, y_factor = compute_mobius_factors(
        _compute_dots(x, x), _compute_dots(x, y), _compute_dots(y, y), c
    )
    return x_factor * x + y_factor * y


def compute_log_volume(squared_distance: Tensor, dim: int, c: float) -> Tensor:
    """(dim − 1) log(sinh(√c r) / (√c r)): how the exponential map grows volume at distance r."""
    radius = _compute_radius(squared_distance, c)
    return (dim - 1) * (radius + (-torch.expm1(-2 * radius) / (2 * radius)).log())


def _compute_radius(squared_norm: Tensor, c: float) -> Tensor:
    return (c * squared_norm).clamp_min(_NEAREST**2).sqrt()


def _compute_dots(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(dim=-1, keepdim=True)
