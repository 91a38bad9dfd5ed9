"""Hyperparameter search on a sample of validation users. It issues no collective."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from arborec.baselines.device import TorchBackend
from arborec.evaluation.metrics import compute_user_metric
from arborec.evaluation.protocol import HeldOut, ScoreFunction
from arborec.evaluation.topk import NO_ITEM, rank_top_k
from arborec.settings import Config
from arborec.threads import split_into_batches

MAX_VALIDATION_USERS = 10_000
_CANDIDATE_COUNT = 200
_MAX_BLOCK_SCORES = 1 << 24
_LOG_INTERVAL_SECONDS = 10

MixtureEvaluator = Callable[[Sequence[float]], np.ndarray]
"""Maps one weight per term to the metric of that weighted sum for each user: (users,)."""


class Candidates(NamedTuple):
    """The top items of the sampled users who have a target among them. The others score 0."""

    rows: np.ndarray
    """Indices into `Validator.users`."""
    items: np.ndarray
    """(rows, candidates), padded with `NO_ITEM`."""
    hits: np.ndarray
    """(rows, candidates): which of them are targets."""


class Validator:
    """Computes the `monitor` metric, such as `ndcg@20`, on a bounded sample of validation users.

    After `deadline` (`time.monotonic`), a search returns its best point so far.
    """

    def __init__(
        self,
        valid: HeldOut,
        monitor: str,
        device: torch.device | str = "cpu",
        deadline: float | None = None,
    ) -> None:
        self.valid, self.backend = valid, TorchBackend(device)
        self.deadline = math.inf if deadline is None else deadline
        self.metric, _, cutoff = monitor.partition("@")
        self.k = int(cutoff)
        self.users = np.sort(
            np.random.RandomState(0).permutation(valid.users)[:MAX_VALIDATION_USERS]
        )
        self._target_counts = np.diff(valid.targets.indptr)[self.users]
        self._block_size = 256 if 256 * valid.fitted.shape[1] < _MAX_BLOCK_SCORES else 64
        self._last_log_time = time.monotonic()

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def compute_metric(self, score_function: ScoreFunction) -> float:
        """Return the metric's mean over the sampled users."""
        top_items = [
            rank_top_k(score_function(users), users, self.valid.seen_mask, self.k).items
            for users in split_into_batches(self.users, self._block_size)
        ]
        return float(self._compute_user_metric(self._find_hits(top_items)).mean())

    def build_mixture_evaluator(
        self, score_functions: Sequence[ScoreFunction], reference_weights: Sequence[float]
    ) -> MixtureEvaluator:
        """Return an evaluator with one term per function, each of which is called once per user.

        The sum weighted by `reference_weights` selects the candidates, so no weight should be 0.
        """
        item_blocks, term_blocks = [], []
        for users in split_into_batches(self.users, self._block_size):
            terms = [score_function(users) for score_function in score_functions]
            total = terms[0] * reference_weights[0]
            for term, weight in zip(terms[1:], reference_weights[1:], strict=True):
                total.add_(term, alpha=weight)
            item_blocks.append(self._rank_candidates(total, users))
            items = torch.from_numpy(item_blocks[-1]).to(total.device).clamp_min(0)
            term_blocks.append(torch.stack([term.gather(1, items) for term in terms]))
        candidates = self._drop_users_without_hits(item_blocks)
        rows = torch.from_numpy(candidates.rows).to(self.backend.device)
        return self.build_reranker(candidates, torch.cat(term_blocks, dim=1)[:, rows])

    def select_candidates(self, score_function: ScoreFunction, block_size: int) -> Candidates:
        user_batches = split_into_batches(self.users, block_size)
        item_blocks = [
            self._rank_candidates(score_function(users), users) for users in user_batches
        ]
        return self._drop_users_without_hits(item_blocks)

    def build_reranker(self, candidates: Candidates, terms: Tensor) -> MixtureEvaluator:
        """Return an evaluator that ranks only `candidates`. `terms`: (terms, rows, candidates)."""
        padding = self.backend.to_array(np.where(candidates.items == NO_ITEM, -np.inf, 0))
        k = min(self.k, padding.shape[1])

        def evaluate_mixture(weights: Sequence[float]) -> np.ndarray:
            total = padding.clone()
            for term, weight in zip(terms, weights, strict=True):
                if weight:
                    total.add_(term, alpha=weight)
            top_indices = total.topk(k).indices.cpu().numpy()
            hits = np.zeros((len(self.users), k), bool)
            hits[candidates.rows] = np.take_along_axis(candidates.hits, top_indices, axis=1)
            return self._compute_user_metric(hits)

        return evaluate_mixture

    def run_coordinate_search(
        self,
        objective: Callable[[Config], float],
        grids: Mapping[str, Sequence[Any]],
        start: Config,
    ) -> Config:
        """Coordinate search: step along each option's grid while `objective` increases.

        No point is evaluated twice. An option without a grid keeps its value from `start`.
        """
        scores: dict[tuple[Any, ...], float] = {}

        def get_score(point: Config) -> float:
            if (key := tuple(point.values())) not in scores:
                scores[key] = -math.inf if scores and self.is_past_deadline else objective(point)
                self._log_progress(point)
            return scores[key]

        best, previous_best = start, None
        while best != previous_best:
            previous_best = best
            for name, grid in grids.items():
                for step in (1, -1):
                    while 0 <= (index := grid.index(best[name]) + step) < len(grid):
                        if get_score(best) >= get_score(point := best | {name: grid[index]}):
                            break
                        best = point
        return best

    def _log_progress(self, point: Config) -> None:
        """Searches nest, so neither the total trial count nor the best score is known here."""
        if time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            options = ", ".join(f"{name} {value}" for name, value in point.items())
            logging.getLogger("arborec").info("Searching on validation, now at %s", options)
            self._last_log_time = time.monotonic()

    def _rank_candidates(self, scores: Tensor, users: np.ndarray) -> np.ndarray:
        return rank_top_k(
            scores, users, self.valid.seen_mask, max(_CANDIDATE_COUNT, 2 * self.k)
        ).items

    def _drop_users_without_hits(self, item_blocks: list[np.ndarray]) -> Candidates:
        hits = self._find_hits(item_blocks)
        rows = np.flatnonzero(hits.any(axis=1))
        return Candidates(rows, np.concatenate(item_blocks)[rows], hits[rows])

    def _find_hits(self, item_blocks: list[np.ndarray]) -> np.ndarray:
        return self.valid.find_hits(self.users, np.concatenate(item_blocks))

    def _compute_user_metric(self, hits: np.ndarray) -> np.ndarray:
        return compute_user_metric(self.metric, hits, self._target_counts, self.k)
