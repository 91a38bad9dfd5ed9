"""Partitions the rows of a loss, or the users of an evaluation, between the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_RANK_AND_WORLD_SIZE = ContextVar("rank_and_world_size", default=(0, 1))
_IS_ROW_PARTITIONED = ContextVar("is_row_partitioned", default=False)


@contextmanager
def distribute_rows(rank: int, world_size: int) -> Iterator[None]:
    """Partition rows between a run's ranks. Outside this context, each rank processes all rows.

    The default process group cannot supply the world size, as it outlives the run that created it.
    """
    token = _RANK_AND_WORLD_SIZE.set((rank, world_size))
    try:
        yield
    finally:
        _RANK_AND_WORLD_SIZE.reset(token)


def get_rank_and_world_size() -> tuple[int, int]:
    # `torch.compile` cannot trace a ContextVar, and is used on one device only.
    return (0, 1) if torch.compiler.is_compiling() else _RANK_AND_WORLD_SIZE.get()


def partition_rows(row_count: int, world_size: int) -> list[slice]:
    """Return one slice per rank. Some are empty if there are fewer rows than ranks."""
    return [
        slice(row_count * rank // world_size, row_count * (rank + 1) // world_size)
        for rank in range(world_size)
    ]


def get_local_rows(row_count: int) -> slice:
    """Return this rank's slice of the rows."""
    rank, world_size = get_rank_and_world_size()
    return partition_rows(row_count, world_size)[rank]


def total(count: int, values_of: Callable[[slice], Tensor]) -> Tensor:
    """Sum over `count` rows. Each rank evaluates its slice, scaled by the world size."""
    if get_rank_and_world_size()[1] == 1:
        values = values_of(slice(0, count))
        return values.sum() if values.ndim else values
    token = _IS_ROW_PARTITIONED.set(True)
    try:
        return values_of(get_local_rows(count)).sum() * get_rank_and_world_size()[1]
    except _AllRowsRequired:
        pass
    finally:
        _IS_ROW_PARTITIONED.reset(token)
    return values_of(slice(0, count)).sum()


def mean(count: int, values_of: Callable[[slice], Tensor]) -> Tensor:
    """Average over `count` rows. Each rank evaluates its slice, scaled by the world size."""
    if get_rank_and_world_size()[1] > 1:
        return total(count, values_of) / count
    values = values_of(slice(0, count))
    return values.mean() if values.numel() == count else values.sum() / count


class _AllRowsRequired(Exception):
    pass


def require_all_rows() -> None:
    """Restart an enclosing `total`, with all rows on every rank.

    Work on a column-sharded tensor is already partitioned, and each rank must supply its columns
    of every row.
    """
    if is_row_partitioned():
        raise _AllRowsRequired


def is_row_partitioned() -> bool:
    """Return whether the ranks are currently processing different rows."""
    return _IS_ROW_PARTITIONED.get()
