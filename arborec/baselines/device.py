"""Scorers on a PyTorch device."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.evaluation.protocol import EvaluationResult, HeldOut
from arborec.kernels import SparseOperator, full_precision, linear
from arborec.serving.backend import Backend
from arborec.serving.scorers import Scorer

# A block has several temporaries of its size, and cuSPARSE may copy an operand.
_BLOCK_MEMORY_FRACTION = 1 / 8
_MAX_BLOCK_BYTES = 1 << 30


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on a GPU, its own cache included."""
    module = torch.get_device_module(device)
    cached_bytes = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + cached_bytes


class TorchBackend(Backend):
    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def full_precision(self) -> AbstractContextManager[Any]:
        """Return a context in which dense products use float32, not TF32 or autocast."""
        return full_precision(torch.empty(0, device=self.device))

    def get_block_size(self, row_length: int, max_size: int) -> int:
        """Return how many float32 rows to process at once: on a GPU, as many as its memory fits."""
        if self.device.type == "cpu":
            return max_size
        block_bytes = min(_BLOCK_MEMORY_FRACTION * get_free_memory(self.device), _MAX_BLOCK_BYTES)
        return max(min(int(block_bytes / (4 * row_length)), max_size), 1)

    def split_batch(self, query_count: int, node_count: int) -> list[slice]:
        size = self.get_block_size(node_count, max_size=max(query_count, 1))
        return [slice(start, start + size) for start in range(0, query_count, size)]

    def to_array(self, values: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # "not writable": scorers only read it
            return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def to_dense(self, matrix: csr_array) -> Tensor:
        """Return `matrix` as a dense tensor. Only its nonzero entries are transferred."""
        entries, result = matrix.tocoo(), torch.zeros(matrix.shape, device=self.device)
        indices = tuple(index.astype(np.int64) for index in entries.coords)
        result[indices] = self.to_array(entries.data)
        return result

    def compute_inner_products(self, a: Tensor, b: Tensor) -> Tensor:
        with full_precision(a):
            return linear(a, b)

    def build_left_product(self, matrix: csr_array) -> Callable[[Tensor], Tensor]:
        operator = SparseOperator(matrix)
        return lambda x: (
            operator.multiply_dense(x) if x.shape[1] else x.new_zeros(matrix.shape[0], 0)
        )

    def build_right_product(self, matrix: csr_array) -> Callable[[csr_array], Tensor]:
        if self.device.type == "cpu":  # a sparse-sparse product is far faster there
            multiply_on_host = super().build_right_product(matrix)
            return lambda x: self.to_array(multiply_on_host(x))
        multiply_transposed = self.build_left_product(matrix.T.tocsr())
        return lambda x: multiply_transposed(self.to_dense(x.T)).T.contiguous()


def evaluate_scorer(
    scorer: Scorer,
    held_out: HeldOut,
    cutoffs: Sequence[int],
    metrics: Sequence[str] = (),
    device: torch.device | str = "cpu",
) -> EvaluationResult:
    """Compute the metrics that a run reports. On a CPU this runs the serving code."""
    if torch.device(device).type == "cpu":
        return held_out.evaluate_numpy_ranking(
            scorer.build_score_function(held_out.fitted), cutoffs, metrics
        )
    score_function = scorer.build_score_function(held_out.fitted, TorchBackend(device))
    return held_out.evaluate_ranking(score_function, cutoffs, metrics, device)
