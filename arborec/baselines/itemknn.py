"""Item-based nearest neighbours (Deshpande and Karypis, TOIS 2004).

https://doi.org/10.1145/963770.963776
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import csr_array

from arborec.baselines.closed_form import ClosedForm, SearchResult, Trial
from arborec.baselines.neighbours import MAX_HISTORY_LENGTH, find_nearest_items
from arborec.baselines.search import Validator
from arborec.graph import Graph
from arborec.serving.scorers import SparseWeights

Neighbours = Annotated[
    int | None, Field(ge=1, description="neighbours per item; None lets validation choose")
]

_NEIGHBOURS_GRID = [25, 100, 400, 1600]


class ItemKNN(ClosedForm):
    """s = r · C, with C the cosines between R's columns, cut to each scored item's nearest.

    r is (items,), and C is a sparse (items, items) with a zero diagonal.
    """

    default_options = frozendict({"neighbours": 100})

    def __init__(self, graph: Graph, *, neighbours: Neighbours = None) -> None:
        super().__init__(graph, neighbours=neighbours)

    @classmethod
    def estimate_memory(cls, graph: Graph) -> int:
        return super().estimate_memory(graph) + 32 * _estimate_neighbour_count(graph)

    @classmethod
    def estimate_device_memory(cls, graph: Graph) -> int:
        """The host assembles C, and the device holds one CSR copy of it."""
        return super().estimate_memory(graph) + 12 * _estimate_neighbour_count(graph)

    def fit(self, device: torch.device | str = "cpu") -> SparseWeights:
        return SparseWeights(self._compute_cosines(self.options["neighbours"], device).T.tocsr())

    def search_options(self, validator: Validator) -> SearchResult:
        """Compute the cosines once, for the largest `neighbours`. Each trial truncates them."""
        max_neighbours = self.overrides.get("neighbours", _NEIGHBOURS_GRID[-1])
        cosines = self._compute_cosines(max_neighbours, validator.backend.device)

        def run_trial(neighbours: int) -> Trial:
            scorer = _truncate_neighbours(cosines, neighbours)
            score_function = scorer.build_score_function(self.graph.interactions, validator.backend)
            return validator.compute_metric(score_function), {"neighbours": neighbours}

        score, best_options = self.find_best_trial(
            validator, "neighbours", _NEIGHBOURS_GRID, run_trial
        )
        return SearchResult(best_options, _truncate_neighbours(cosines, **best_options), score)

    def _compute_cosines(self, neighbours: int, device: torch.device | str) -> csr_array:
        """Return (items, items). Row i stores item i's nearest neighbours in descending order."""
        scale = np.maximum(self.graph.interactions.power(2).sum(axis=0), 1) ** -0.5
        return find_nearest_items(
            self.graph, scale, scale, neighbours, include_self=False, device=device
        )


def _estimate_neighbour_count(graph: Graph) -> int:
    """Return an upper bound on the nonzero entries of C during the search."""
    lengths = np.minimum(np.diff(graph.interactions.indptr), MAX_HISTORY_LENGTH).astype(float)
    reachable_counts = graph.interactions.sign().T @ lengths  # (items,)
    return int(np.minimum(reachable_counts, min(_NEIGHBOURS_GRID[-1], graph.items)).sum())


def _truncate_neighbours(cosines: csr_array, neighbours: int) -> SparseWeights:
    row_offsets = cosines.indptr
    row_starts = np.repeat(row_offsets[:-1], np.diff(row_offsets))
    index_in_row = np.arange(cosines.nnz, dtype=row_offsets.dtype) - row_starts
    truncated = cosines.copy()
    truncated.data[index_in_row >= neighbours] = 0
    truncated.eliminate_zeros()
    return SparseWeights(truncated.T.tocsr())
