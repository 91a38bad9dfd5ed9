"""One optimizer for Euclidean and hyperbolic parameters, for Lightning's automatic optimization."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from arborec.geometry.lorentz import MAX_RADIUS, compute_time_coordinate
from arborec.kernels import compute_row_dots

MOMENTUM = 0.95


class Optimizer(torch.optim.Optimizer):
    """Fused Adam, and Riemannian SGD for the groups marked `hyperboloid`.

    A hyperbolic model with an objective's heads needs both, and Lightning steps only one optimiser
    by itself. So this calls the function behind `torch.optim.Adam`, and not that class.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float = 0.0):
        defaults = {"hyperboloid": False, "max_move": None}
        super().__init__(groups, defaults | {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            update = self._apply_riemannian_sgd if group["hyperboloid"] else self._apply_adam
            parameters = [p for p in group["params"] if p.grad is not None]
            if parameters:
                update(parameters, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Adam's `count` is saved in its parameter's dtype, to which loading would cast it."""
        saved = super().state_dict()
        saved["state"] = {
            index: state | {"count": state["count"].to(state["mean"])}
            if "count" in state
            else state
            for index, state in saved["state"].items()
        }
        return saved

    def _apply_adam(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[p] for p in parameters]
        for p, state in zip(parameters, states, strict=True):
            if not state:
                state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
                state["count"] = p.new_zeros(())
            # Loading casts the count to the parameter's dtype; fused Adam needs float32.
            state["count"] = state["count"].float()
        adam(
            parameters,
            [p.grad for p in parameters],
            [state["mean"] for state in states],
            [state["square"] for state in states],
            [],
            [state["count"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _apply_riemannian_sgd(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for p in parameters:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            rates = group["lr"], group["weight_decay"], group["max_move"]
            # A column-sharded table provides a wrapper that reduces along its full rows.
            as_matrix = getattr(p, "as_matrix", lambda tensor: tensor)
            x, grad, momentum = map(as_matrix, (p, p.grad, self.state[p]["momentum"]))
            apply_riemannian_step(x, grad, momentum, *rates)


def apply_riemannian_step(
    x: Tensor,
    grad: Tensor,
    momentum: Tensor,
    lr: float,
    decay: float,
    max_move: float | None = None,
) -> None:
    """One step of SGD with momentum on the hyperboloid, in place.

    Points and tangent vectors are stored without their time coordinate, which follows from the
    rest: a tangent b at x has b₀ = x̄·b̄ / x₀. Scalars per row are in float64, as they cancel.
    """

    def compute_dots(a: Tensor, b: Tensor) -> Tensor:
        return compute_row_dots(a, b).double()

    x0 = compute_time_coordinate(x).double()
    # The gradient with decay on all coordinates, projected on the tangent space at x.
    along_x = compute_dots(x, grad) + decay * 2 * x0.square()
    momentum.mul_(MOMENTUM).add_(grad).addcmul_(x, along_x.to(x.dtype))
    # Move along the geodesic from x in the direction −b.
    b0 = compute_dots(x, momentum) / x0
    length = (compute_dots(momentum, momentum) - b0.square()).clamp_min(0)  # ⟨b, b⟩
    if max_move is not None:
        kept = (max_move / (lr * length.sqrt())).clamp_max(1)
        momentum.mul_(kept.to(x.dtype))
        length *= kept.square()
    arc = (lr**2 * length).clamp_min(1e-7).sqrt()
    distance = arc.clamp_max(MAX_RADIUS)
    cosh, stride = distance.cosh(), -lr * distance.sinh() / arc
    moved = (x * cosh.to(x.dtype)).addcmul_(momentum, stride.to(x.dtype))
    # Parallel transport of b to x′, where ⟨x′, b⟩ = stride·⟨b, b⟩ and ⟨x, x′⟩ = −cosh.
    momentum.addcmul_(x.add_(moved), (stride * length / (1 + cosh)).to(x.dtype))
    x.copy_(moved)
