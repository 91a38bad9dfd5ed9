"""Sampling with tensor operations only, for an epoch that never leaves the GPU.

The draws are SplitMix64's, in integer arithmetic. PyTorch's generators give other values on each
type of GPU, and every process of a run needs the same triples.
"""

import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.kernels.transfers import to_device

_STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING_ROUNDS = (30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1)


def draw_integers(seed: int, count: int, device: torch.device) -> Tensor:
    """Return `count` uniform 63-bit integers. Their remainders have a bias below 2⁻³²."""
    state = torch.arange(count, device=device).mul_(_STRIDE).add_(seed)
    for shift, multiplier in _MIXING_ROUNDS:
        state ^= (state >> shift).bitwise_and_((1 << 64 - shift) - 1)  # an unsigned shift
        state *= multiplier
    return state.bitwise_and_((1 << 63) - 1)


class DeviceInteractions:
    """A users x items CSR matrix on a device, for looking up seen and unseen items."""

    def __init__(self, matrix: csr_array, device: torch.device) -> None:
        like = torch.empty(0, device=device)
        self.item_count = matrix.shape[1]
        self.row_starts = to_device(matrix.indptr, like).long()
        self.items = to_device(matrix.indices, like)
        self.degree = self.row_starts.diff()
        self.users = torch.repeat_interleave(self.degree, output_size=matrix.nnz)
        # An item minus its position in the row is the number of unseen items before it. With the
        # user's offset these keys are sorted, so one search covers all rows.
        positions = torch.arange(matrix.nnz, device=device) - self.row_starts[self.users]
        self._keys = self.users * self.item_count + self.items - positions

    def find_unseen(self, users: Tensor, nth: Tensor) -> Tensor:
        """Return, for each user, the nth item that their row lacks."""
        entries_before = torch.searchsorted(self._keys, users * self.item_count + nth, right=True)
        return nth + entries_before - self.row_starts[users]
