"""Weighted matrix factorisation (Hu, Koren and Volinsky, ICDM 2008), also known as iALS.

https://doi.org/10.1109/ICDM.2008.22, solved as in https://doi.org/10.1145/2043932.2043987
"""

import math
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from scipy.sparse import csr_array
from torch import Tensor

from arborec.backbones.options import Dim
from arborec.baselines.closed_form import ClosedForm, SearchResult
from arborec.baselines.search import Validator
from arborec.graph import Graph
from arborec.kernels import compute_pair_dots, compute_row_dots, full_precision, linear, to_device
from arborec.kernels.dense import matmul_transposed
from arborec.serving.scorers import Factors
from arborec.settings import Config

_SEARCH_HINT = "; None lets validation choose"
Alpha = Annotated[
    float | None, Field(ge=0, description=f"extra weight of an interaction{_SEARCH_HINT}")
]
L2 = Annotated[
    float | None, Field(gt=0, description=f"λ, the L2 regulariser's weight{_SEARCH_HINT}")
]
Sweeps = Annotated[int, Field(ge=1, description="alternating least squares iterations")]

_GRIDS: dict[str, list[Any]] = {
    "alpha": [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0],
    "l2": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0],
}
_CONJUGATE_GRADIENT_STEPS = 3


class WRMF(ClosedForm):
    """s_ui = x_u · y_i, minimising Σ_ui (1 + α r_ui) ([r_ui > 0] − s_ui)² + λ (‖X‖² + ‖Y‖²).

    The sum runs over all pairs. Alternating least squares solves for X and for Y in turn, each
    time by three steps of conjugate gradient from its previous value.

    Args:
        graph: the training interactions.
        dim: the dimension of x and y.
        alpha: α, the extra weight of an interaction.
        l2: λ, the weight of the L2 regulariser.
        sweeps: the number of alternating least squares iterations.

    Example:
        >>> WRMF(Graph(np.eye(3, 5)), dim=2).fit().items.shape
        (5, 2)
    """

    default_options = frozendict({"alpha": 16.0, "l2": 32.0})

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        alpha: Alpha = None,
        l2: L2 = None,
        sweeps: Sweeps = 12,
    ) -> None:
        super().__init__(graph, dim=dim, alpha=alpha, l2=l2, sweeps=sweeps)

    @classmethod
    def estimate_memory(cls, graph: Graph) -> int:
        """Eight embedding tables of the default `dim`."""
        return super().estimate_memory(graph) + 8 * 4 * 64 * graph.nodes

    def fit(self, device: torch.device | str = "cpu") -> Factors:
        return _fit_factors(self.graph, device, **self.options)

    def search_options(self, validator: Validator) -> SearchResult:
        best = None

        def score_point(point: Config) -> float:
            nonlocal best
            scorer = _fit_factors(self.graph, validator.backend.device, **point)
            score = validator.compute_metric(
                scorer.build_score_function(self.graph.interactions, validator.backend)
            )
            if best is None or score > best.score:
                best = SearchResult(point, scorer, score)
            return score

        grids = {name: grid for name, grid in _GRIDS.items() if name not in self.overrides}
        validator.run_coordinate_search(score_point, grids, self.options)
        return best or super().search_options(validator)  # no trial ran if all are overridden


def _fit_factors(
    graph: Graph, device: torch.device | str, dim: int, alpha: float, l2: float, sweeps: int
) -> Factors:
    initial_items = torch.randn(graph.items, dim, generator=torch.Generator().manual_seed(0))
    items = (initial_items / math.sqrt(dim)).to(device)
    users = items.new_zeros(graph.users, dim)
    user_solver, item_solver = (
        _LeastSquaresSolver(matrix, alpha, l2, items)
        for matrix in (graph.interactions, graph.interactions.T.tocsr())
    )
    with full_precision(items):
        for _ in range(sweeps):
            user_solver.update_embeddings(users, items)
            item_solver.update_embeddings(items, users)
        # End with the users, so that a user's embedding approximates their fold-in.
        user_solver.update_embeddings(users, items)
    return Factors("dot", users.cpu().numpy(), items.cpu().numpy(), alpha, l2)


class _LeastSquaresSolver:
    """(YᵀY + λI + Σ_i α r_i y_i y_iᵀ) x = Σ_{r_i > 0} (1 + α r_i) y_i, for each row r at once."""

    def __init__(self, matrix: csr_array, alpha: float, l2: float, like: Tensor) -> None:
        self.l2 = l2
        self.pairs = [to_device(index.astype(np.int64), like) for index in matrix.tocoo().coords]
        self.row_offsets, self.columns, self.extra_weights = (
            to_device(array, like) for array in (matrix.indptr, matrix.indices, alpha * matrix.data)
        )

    def update_embeddings(self, x: Tensor, y: Tensor) -> None:
        """Run conjugate gradient steps on x (rows, dim) in place, with y (columns, dim) fixed."""
        gram = matmul_transposed(y, y)
        gram.diagonal().add_(self.l2)

        def apply_system(v: Tensor, targets: Tensor | float = 0.0) -> Tensor:
            weights = self.extra_weights * compute_pair_dots(v, y, *self.pairs) - targets
            return linear(v, gram).add_(self._sum_weighted_rows(weights, y))

        residual = apply_system(x, 1 + self.extra_weights).neg_()
        direction, squared_norm = residual.clone(), compute_row_dots(residual, residual)
        for _ in range(_CONJUGATE_GRADIENT_STEPS):
            image = apply_system(direction)
            # The clamp avoids 0 / 0 in rows that have converged.
            step_size = squared_norm / compute_row_dots(direction, image).clamp_min_(1e-20)
            x.addcmul_(direction, step_size)
            residual.addcmul_(image, step_size, value=-1)
            squared_norm, previous_norm = compute_row_dots(residual, residual), squared_norm
            direction = torch.addcmul(
                residual, direction, squared_norm / previous_norm.clamp_min_(1e-20)
            )

    def _sum_weighted_rows(self, weights: Tensor, y: Tensor) -> Tensor:
        """Return Σ_i weight_i y_i for each row. `spmm` would need the weights on the host."""
        options: Config = {"mode": "sum", "include_last_offset": True}
        return F.embedding_bag(
            self.columns, y, self.row_offsets, per_sample_weights=weights, **options
        )
