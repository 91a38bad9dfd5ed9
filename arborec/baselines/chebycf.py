"""A graph filter of ChebyCF's family (Kim et al., SIGIR 2025), as GF-CF and BSPM are.

https://arxiv.org/abs/2505.00552 and https://github.com/chanwoo0806/ChebyCF
"""

from functools import cache, partial
from itertools import islice
from operator import itemgetter
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from arborec.baselines.closed_form import ClosedForm, SearchResult, Trial
from arborec.baselines.device import TorchBackend
from arborec.baselines.search import Candidates, MixtureEvaluator, Validator
from arborec.baselines.spectrum import compute_leading_eigenvectors, get_basis_width
from arborec.graph import Graph
from arborec.kernels import compute_pair_dots, to_device
from arborec.serving.scorers import GraphFilter, ItemOperator, compute_degree_power

_SEARCH_HINT = "; None lets validation choose"
Beta = Annotated[
    float | None, Field(ge=-1, le=1, description=f"degree normalisation{_SEARCH_HINT}")
]
Rank = Annotated[int | None, Field(ge=1, description=f"singular vectors{_SEARCH_HINT}")]
Alpha = Annotated[
    float | None, Field(ge=0, description=f"weight of the low-rank term{_SEARCH_HINT}")
]
Square = Annotated[float | None, Field(description=f"weight of P²{_SEARCH_HINT}")]

_BETA_GRID = [-0.2, -0.1, 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
_RANK_GRID = [4, 8, 16, 32, 64, 128, 256, 512]
_ALPHA_GRID = [0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 4.0]
_SQUARE_GRID = [-1.0, -0.5, 0.0, 0.5, 1.0, 2.0]
# P² triples the sparse work of a query, so it must improve the validation score by this factor.
_SQUARE_GAIN_THRESHOLD = 1.01
# Candidates are selected at multiples of this β, and each serves the three nearest grid values.
_CANDIDATE_BETA_STEP = 0.3


class ChebyCF(ClosedForm):
    """s = r · D_i^-β [P + cP² + α V Vᵀ] D_i^β, with Q = D_u^-½ R D_i^-½ and P = QᵀQ.

    r is (items,), and V is (items, rank): Q's leading right singular vectors. The paper's
    polynomial has order 8 and lies close to P. Ours is quadratic, so validation can choose it.
    """

    default_options = frozendict({"beta": 0.3, "rank": 256, "alpha": 0.3, "square": 0.0})

    def __init__(
        self,
        graph: Graph,
        *,
        beta: Beta = None,
        rank: Rank = None,
        alpha: Alpha = None,
        square: Square = None,
    ) -> None:
        super().__init__(graph, beta=beta, rank=rank, alpha=alpha, square=square)

    @classmethod
    def estimate_memory(cls, graph: Graph) -> int:
        """The eigensolver holds five (items, width) bases and one (users, width) product."""
        width = get_basis_width(_RANK_GRID[-1], graph.items)
        return super().estimate_memory(graph) + 4 * width * (5 * graph.items + graph.users)

    def fit(self, device: torch.device | str = "cpu") -> GraphFilter:
        matrix, backend = self.graph.interactions, TorchBackend(device)
        vectors = compute_leading_eigenvectors(matrix, self.options["rank"], backend)
        return _build_filter(vectors, **self.options)

    def search_options(self, validator: Validator) -> SearchResult:
        """One decomposition serves every rank, and for a fixed β the score is linear in c and α."""
        ranks = [self.overrides["rank"]] if "rank" in self.overrides else _RANK_GRID
        vectors = compute_leading_eigenvectors(
            self.graph.interactions, ranks[-1], validator.backend
        )
        ranks = sorted({min(rank, vectors.shape[1]) for rank in ranks})
        get_evaluator = cache(_FilterTerms(self.graph, validator, vectors, ranks).build_evaluator)
        find_best = partial(self.find_best_trial, validator)

        @cache
        def run_trial(beta: float, rank: int, square: float, alpha: float) -> Trial:
            weights = [1, square, *(alpha * (end <= rank) for end in ranks)]
            score = float(get_evaluator(beta)(weights).mean()) / _get_gain_threshold(square)
            return score, {"beta": beta, "rank": rank, "alpha": alpha, "square": square}

        # P² and V Vᵀ both act on the top of the spectrum, so each c gets its own α.
        def search_alpha(beta: float, rank: int, square: float) -> Trial:
            return find_best("alpha", _ALPHA_GRID, partial(run_trial, beta, rank, square))

        def search_at_beta(beta: float) -> Trial:
            searches = (partial(search_alpha, beta, rank) for rank in ranks)
            trials = (find_best("square", _SQUARE_GRID, search) for search in searches)
            return max(trials, key=itemgetter(0))

        # The best rank and c depend little on β, so they stay fixed while β is searched.
        _, options = search_at_beta(self.options["beta"])
        search = partial(search_alpha, rank=options["rank"], square=options["square"])
        trial = find_best("beta", _BETA_GRID, search)
        score, options = max(trial, search_at_beta(trial[1]["beta"]), key=itemgetter(0))
        score *= _get_gain_threshold(options["square"])
        return SearchResult(options | self.overrides, _build_filter(vectors, **options), score)


class _FilterTerms:
    """The terms of the score: P, P², and the band of V's columns that each rank adds."""

    def __init__(
        self, graph: Graph, validator: Validator, vectors: np.ndarray, ranks: list[int]
    ) -> None:
        self.matrix, self.validator, self.backend = graph.interactions, validator, validator.backend
        self.operator = ItemOperator(self.matrix, self.backend)
        self.basis = self.backend.to_array(vectors)  # (items, rank)
        self.band_widths = np.diff([0, *ranks]).tolist()
        self.bands = [band.contiguous() for band in self.basis.split(self.band_widths, dim=1)]
        self.block_size = self.backend.get_block_size(graph.nodes, 64)
        self._candidates: dict[float, Candidates] = {}

    def build_evaluator(self, beta: float) -> MixtureEvaluator:
        """Compute the terms for the candidates only, which neighbouring values of β share."""
        nearest_beta = _CANDIDATE_BETA_STEP * round(beta / _CANDIDATE_BETA_STEP)
        if nearest_beta not in self._candidates:
            self._candidates[nearest_beta] = self._select_candidates(nearest_beta)
        candidates = self._candidates[nearest_beta]
        signals, item_scale = self._scale_items(beta)
        signals = signals[self.validator.users[candidates.rows]]
        items = np.maximum(candidates.items, 0)
        terms = self.basis.new_empty(2 + len(self.bands), *items.shape)
        for start in range(0, len(items), self.block_size):
            # The last block overlaps the previous one: each new width compiles a CPU kernel.
            stop = min(start + self.block_size, len(items))
            rows = slice(max(stop - self.block_size, 0), stop)
            terms[:, rows] = self._compute_terms(signals[rows], items[rows])
        terms *= self.backend.to_array(item_scale[items])
        return self.validator.build_reranker(candidates, terms)

    def _scale_items(self, beta: float) -> tuple[csr_array, np.ndarray]:
        """Return R · D_i^-β, and the diagonal of D_i^β."""
        item_scale = compute_degree_power(self.matrix, axis=0, power=beta)
        return self.matrix @ diags_array(1 / item_scale, format="csr"), item_scale

    def _select_candidates(self, beta: float) -> Candidates:
        """Rank by P and the bands, under typical weights that decrease with the rank."""
        signals, item_scale = self._scale_items(beta)
        alphas = np.repeat(np.linspace(0.5, 0.1, len(self.bands)), self.band_widths)
        device_alphas, device_scale = map(self.backend.to_array, (alphas, item_scale[:, None]))

        def compute_scores(users: np.ndarray) -> Tensor:
            signal = signals[users]
            latent = self.backend.build_left_product(signal)(self.basis).mul_(device_alphas)
            scores = self.backend.compute_inner_products(self.basis, latent)  # (items, users)
            return (
                scores.add_(next(self.operator.iterate_powers(signal)))
                .mul_(device_scale)
                .T.contiguous()
            )

        return self.validator.select_candidates(compute_scores, self.block_size)

    def _compute_terms(self, signal: csr_array, items: np.ndarray) -> Tensor:
        """Return (terms, users, candidates) for `signal` (users, all items), without D_i^β."""
        indices = np.repeat(np.arange(len(items)), items.shape[1]), items.ravel()
        user_index, item_index = pairs = [to_device(index, self.basis) for index in indices]
        terms = [
            power[item_index, user_index]
            for power in islice(self.operator.iterate_powers(signal), 2)
        ]
        latents = self.backend.build_left_product(signal)(self.basis).split(self.band_widths, dim=1)
        terms += [
            compute_pair_dots(*tables, *pairs) for tables in zip(latents, self.bands, strict=True)
        ]
        return torch.stack(terms).unflatten(1, items.shape)


def _get_gain_threshold(square: float) -> float:
    return _SQUARE_GAIN_THRESHOLD if square else 1.0


def _build_filter(
    vectors: np.ndarray, beta: float, rank: int, alpha: float, square: float
) -> GraphFilter:
    leading_vectors = np.ascontiguousarray(vectors[:, : rank if alpha else 0])
    return GraphFilter(beta, (1.0, square) if square else (1.0,), alpha, leading_vectors)
