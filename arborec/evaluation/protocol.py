"""Full ranking: every known item, for every known user who has held-out items.

Scoring a saved model must not wait for PyTorch, so only the functions that need it import it.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.sparse import csr_array
lazy import torch

from arborec.evaluation.metrics import EvaluationResult, MetricAccumulator
from arborec.evaluation.topk import NO_ITEM, Scores, rank_top_k
from arborec.threads import get_query_batch_size, map_in_threads, split_into_batches
lazy from arborec import distributed
lazy from arborec.evaluation import device_topk
lazy from arborec.kernels import full_precision, linear, take

# Maps user indices to their scores, (users, items), for the leading items that the model knows.
ScoreFunction = Callable[[np.ndarray], Scores]

_METRIC_BATCH_SIZE = 2048
_CPU_BLOCK_SCORES = 1 << 22
_GPU_BLOCK_SCORES = 1 << 26


class HeldOut:
    """The held-out targets, the mask of seen items, and the model's training interactions."""

    def __init__(self, targets: csr_array, seen: csr_array, fitted: csr_array) -> None:
        """A pair in `seen` is masked and is not a target. A target of an unknown item is a miss."""
        self.seen_mask, self.fitted = seen.astype(bool), fitted
        self.targets = targets.astype(bool) > self.seen_mask
        self.users = np.flatnonzero(np.diff(self.targets.indptr)[: fitted.shape[0]])

    def evaluate_ranking(
        self,
        score_function: ScoreFunction,
        cutoffs: Sequence[int],
        metrics: Sequence[str] = (),
        device: torch.device | str = "cpu",
    ) -> EvaluationResult:
        """Rank in blocks of bounded size. Each process ranks its own shard of the users."""
        local_users = self.users[distributed.get_local_rows(len(self.users))]
        items, k = self.fitted.shape[1], max(cutoffs)
        top_items: Iterable[np.ndarray]
        if torch.device(device).type == "cpu":
            user_batches, rank_users = (
                split_into_batches(local_users, _METRIC_BATCH_SIZE),
                self._build_top_k_function(score_function, k),
            )
            # The scores of a block stay in cache.
            block_size = 64 * max(_CPU_BLOCK_SCORES // items // 64, 2)
            top_items = (
                np.concatenate(list(map(rank_users, split_into_batches(batch, block_size))))
                for batch in user_batches
            )
        else:
            user_batches = split_into_batches(
                local_users, min(max(_GPU_BLOCK_SCORES // items, 64), 16384)
            )
            top_items = device_topk.iter_top_items(score_function, user_batches, self.seen_mask, k)
        accumulator = self._accumulate_metrics(user_batches, top_items, cutoffs, metrics)
        if distributed.get_rank_and_world_size()[1] > 1:
            for sums in accumulator.sums:
                total = torch.from_numpy(sums).to(device)  # NCCL adds up only tensors on a GPU
                torch.distributed.all_reduce(total)
                sums[:] = total.cpu().numpy()
        return accumulator.compute_result()

    def evaluate_numpy_ranking(
        self, score_function: ScoreFunction, cutoffs: Sequence[int], metrics: Sequence[str] = ()
    ) -> EvaluationResult:
        """`evaluate_ranking` for NumPy scores, in one process with several threads."""
        user_batches = split_into_batches(self.users, get_query_batch_size(self.fitted.shape[1]))
        top_items = map_in_threads(
            self._build_top_k_function(score_function, max(cutoffs)), user_batches
        )
        return self._accumulate_metrics(user_batches, top_items, cutoffs, metrics).compute_result()

    def find_hits(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return which of the recommended `items`, (users, ranks), are targets."""
        rows = np.repeat(np.arange(len(users)), items.shape[1])
        return self.targets[users][rows, items.ravel()].reshape(items.shape) & (items != NO_ITEM)

    def _build_top_k_function(
        self, score_function: ScoreFunction, k: int
    ) -> Callable[[np.ndarray], np.ndarray]:
        return lambda users: rank_top_k(score_function(users), users, self.seen_mask, k).items

    def _accumulate_metrics(
        self,
        user_batches: list[np.ndarray],
        top_items: Iterable[np.ndarray],
        cutoffs: Sequence[int],
        metrics: Sequence[str],
    ) -> MetricAccumulator:
        accumulator = MetricAccumulator(len(self.users), self.fitted.sum(axis=0), cutoffs, metrics)
        counts = np.diff(self.targets.indptr)
        for users, items in zip(user_batches, top_items, strict=True):
            user_indices = np.searchsorted(self.users, users)
            accumulator.add_batch(user_indices, items, self.find_hits(users, items), counts[users])
        return accumulator


def build_dot_score_function(users: torch.Tensor, items: torch.Tensor) -> ScoreFunction:
    @full_precision(users)
    def compute_scores(rows: np.ndarray) -> torch.Tensor:
        # A CPU would repack all items for each block, were they the product's second operand.
        queries = take(users, rows)
        return linear(items, queries).T if queries.is_cpu else linear(queries, items)

    return compute_scores
