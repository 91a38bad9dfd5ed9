"""Top-k selection on a GPU, with static shapes and no host synchronization."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.evaluation.masking import NO_ITEM, get_nonzero_indices
from arborec.kernels import to_device
from arborec.threads import split_into_batches

_USERS_PER_FETCH = 1 << 17


def iter_top_items(
    score_function: Callable[[np.ndarray], Tensor],
    user_batches: list[np.ndarray],
    seen_mask: csr_array,
    k: int,
) -> Iterator[np.ndarray]:
    """Yield each batch's top items, (users, ranks). Many batches share one copy to the host."""
    max_batch_size = max(map(len, user_batches), default=1)
    for chunk in split_into_batches(user_batches, max(_USERS_PER_FETCH // max_batch_size, 1)):
        top_items = [
            rank_top_k(torch.as_tensor(score_function(users)), seen_mask[users], k)[0]
            for users in chunk
        ]
        ends = np.cumsum([len(users) for users in chunk])
        yield from np.split(torch.cat(top_items).cpu().numpy(), ends[:-1])


@torch.no_grad()
def rank_top_k(scores: Tensor, seen_mask: csr_array, k: int) -> tuple[Tensor, Tensor]:
    """The k best columns of each row, without the entries of `seen_mask`, and their scores.

    Neighbouring columns form groups, and the k groups with the highest maxima hold the k best
    entries. Both sorts are stable and start in the order of columns, so ties go to the lower one.
    """
    row_count, width = scores.shape
    row, item = to_device(np.stack(get_nonzero_indices(seen_mask, width)), scores)
    scores.index_put_((row, item), scores.new_full((), -math.inf))
    group_size = max(math.isqrt(width // k), 1)
    grouped_width = width - width % group_size
    columns = torch.arange(width, device=scores.device)
    maxima = scores[:, :grouped_width].unflatten(1, (-1, group_size)).amax(dim=2)
    groups = maxima.argsort(dim=1, descending=True, stable=True)[:, :k].sort(dim=1).values
    members = (group_size * groups[:, :, None] + columns[:group_size]).flatten(1)
    candidates = torch.cat([members, columns[grouped_width:].expand(row_count, -1)], dim=1)
    values, order = scores.gather(1, candidates).sort(dim=1, descending=True, stable=True)
    values, best = values[:, :k], candidates.gather(1, order[:, :k])
    return best.masked_fill(~(values > -math.inf), NO_ITEM), values
