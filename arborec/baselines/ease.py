"""EASE (Steck, WWW 2019), with the degree normalisation of DAN (Park et al., SIGIR 2025).

https://arxiv.org/abs/1905.03375 and https://doi.org/10.1145/3726302.3730116
"""

import math
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import diags_array
from torch import Tensor

from arborec.baselines.closed_form import ClosedForm, SearchResult
from arborec.baselines.device import TorchBackend
from arborec.baselines.neighbours import iter_gram_blocks
from arborec.baselines.search import Validator
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.kernels import to_device
from arborec.serving.scorers import DenseWeights, compute_degree_power
from arborec.settings import Config

L2 = Annotated[
    float | None,
    Field(gt=0, description="λ; None searches all options; set alone, it gives plain EASE"),
]
DegreeL2 = Annotated[float | None, Field(ge=0, description="p, the penalty per unit of degree")]
UserPower = Annotated[float | None, Field(ge=0, le=1, description="b, which damps active users")]
ItemPower = Annotated[float | None, Field(ge=-1, le=1, description="a, which damps popular items")]

_STECK_OPTIONS: Config = {"item_power": 0.0, "degree_l2": 0.0, "user_power": 0.0}
_GRIDS: dict[str, list[Any]] = {
    "item_power": [-0.3, -0.2, -0.1, 0.0, 0.1, 0.2, 0.3, 0.4, 0.5],
    "l2": [1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0, 10000.0],
    "degree_l2": [0.0, 0.3, 1.0, 3.0, 10.0, 30.0],
    "user_power": [0.0, 0.25, 0.5, 0.75, 1.0],
}
_SEARCH_START: Config = {"item_power": 0.0, "l2": 100.0, "degree_l2": 1.0, "user_power": 0.5}
_MIN_SEARCH_ITEMS = 4000


class _SingularMatrixError(ArborecError):
    pass


class EASE(ClosedForm):
    """s = r · W, with C = (Rᵀ D_u^-b R + λI + p D_i)⁻¹ and W_ij = −d_i^a (C_ij / C_jj) d_j^-a.

    r is (items,), and W is a dense (items, items) with a zero diagonal. With a = b = p = 0 this is
    Steck's model. A λ has its usual meaning only there, so giving λ makes those default to 0.
    """

    default_options = frozendict({"l2": 300.0} | _STECK_OPTIONS)

    def __init__(
        self,
        graph: Graph,
        *,
        l2: L2 = None,
        degree_l2: DegreeL2 = None,
        user_power: UserPower = None,
        item_power: ItemPower = None,
    ) -> None:
        super().__init__(
            graph, l2=l2, degree_l2=degree_l2, user_power=user_power, item_power=item_power
        )

    @classmethod
    def estimate_memory(cls, graph: Graph) -> int:
        return super().estimate_memory(graph) + 3 * 4 * graph.items**2

    def fit(self, device: torch.device | str = "cpu") -> DenseWeights:
        weights = _Solver(self.graph, device).compute_weights(**self.options)
        return DenseWeights(weights.cpu().numpy())

    def search_options(self, validator: Validator) -> SearchResult:
        """Each trial of λ, p or b inverts a matrix, so a large catalogue's popular half is used.

        That is 8 times cheaper. Only a, which needs no new inverse, is then searched on all items.
        """
        if "l2" in self.overrides:
            return super().search_options(validator)
        grids = {name: grid for name, grid in _GRIDS.items() if name not in self.overrides}
        point, device = _SEARCH_START | self.overrides, validator.backend.device
        if (subset_size := max(self.graph.items // 2, _MIN_SEARCH_ITEMS)) < self.graph.items:
            by_degree = np.argsort(-self.graph.degree[self.graph.users :], kind="stable")
            solver = _Solver(self.graph, device, np.sort(by_degree[:subset_size]))
            point = validator.run_coordinate_search(
                partial(self._score_point, validator, solver), grids, point
            )
            grids = {name: grid for name, grid in grids.items() if name == "item_power"}
        solver = _Solver(self.graph, device)
        point = validator.run_coordinate_search(
            partial(self._score_point, validator, solver), grids, point
        )
        options = self._rescale_penalties(point)
        scorer = DenseWeights(solver.compute_weights(**options).cpu().numpy())
        return SearchResult(options, scorer, self._score_point(validator, solver, point))

    def _score_point(self, validator: Validator, solver: _Solver, point: Config) -> float:
        try:
            solver.compute_weights(**self._rescale_penalties(point))
        except _SingularMatrixError:
            return -math.inf
        return validator.compute_metric(solver.compute_scores)

    def _rescale_penalties(self, point: Config) -> Config:
        """Scale the grids' penalties, which assume b = 0, as b scales RᵀR. This decouples b."""
        degree = np.maximum(self.graph.degree[: self.graph.users], 1)
        gram_scale = np.average(degree ** -point["user_power"], weights=degree)
        penalties = {name: float(f"{point[name] * gram_scale:.3g}") for name in ("l2", "degree_l2")}
        return point | penalties | self.overrides


class _Solver:
    """Caches the latest W, because a change of `item_power` needs no new inverse."""

    def __init__(
        self, graph: Graph, device: torch.device | str, items: np.ndarray | None = None
    ) -> None:
        """`items` restricts W to those indices. The users keep their degrees in all of `graph`."""
        self.graph, self.items, self.backend = graph, items, TorchBackend(device)
        self.matrix = graph.interactions if items is None else graph.interactions[:, items]
        self._weights: Tensor | None = None
        self._cache_key: tuple[float, ...] = ()
        self._item_power = 0.0

    def compute_weights(
        self, l2: float, degree_l2: float, user_power: float, item_power: float
    ) -> Tensor:
        """Return W: (items, items). The next call may overwrite it."""
        if self._weights is None or self._cache_key != (l2, degree_l2, user_power):
            self._weights = None  # frees it before the next allocation
            self._cache_key, self._item_power = (l2, degree_l2, user_power), 0.0
            with self.backend.full_precision():
                self._weights = self._solve_weights(*self._cache_key)
        scale = self.backend.to_array(
            compute_degree_power(self.matrix, 0, item_power - self._item_power)
        )
        self._item_power = item_power
        return self._weights.mul_(scale[:, None]).div_(scale)

    def compute_scores(self, users: np.ndarray) -> Tensor:
        """Return (users, all items) under the latest W, with −∞ outside `items`."""
        assert self._weights is not None
        scores = self.backend.build_left_product(self.matrix[users])(self._weights)
        if self.items is None:
            return scores
        all_scores = scores.new_full((len(users), self.graph.items), -math.inf)
        return all_scores.index_copy_(1, to_device(self.items, scores), scores)

    def _solve_weights(self, l2: float, degree_l2: float, user_power: float) -> Tensor:
        user_scale = compute_degree_power(self.graph.interactions, 1, -user_power)
        damped_matrix = diags_array(user_scale) @ self.matrix
        matrix = torch.empty((self.matrix.shape[1],) * 2, device=self.backend.device)
        for start, block in iter_gram_blocks(self.matrix, damped_matrix, self.backend):
            matrix[start : start + len(block)] = block
        matrix.diagonal().add_(l2 + degree_l2 * self.backend.to_array(self.matrix.sum(axis=0)))
        matrix, error_code = torch.linalg.cholesky_ex(matrix)
        if error_code:
            raise _SingularMatrixError(
                f"--baseline.l2 {l2}: RᵀR + λI is singular in float32; increase it"
            )
        matrix = torch.cholesky_inverse(matrix)
        return matrix.div_(-matrix.diagonal()).fill_diagonal_(0).contiguous()
