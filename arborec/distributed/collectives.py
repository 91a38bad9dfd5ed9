"""Collectives between the ranks, with their backward passes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from arborec.distributed.partition import (
    get_local_rows,
    get_rank_and_world_size,
    is_row_partitioned,
    partition_rows,
)

# Up to this world size, an all-to-all exchange is faster than gloo's ring all-reduce.
_ALL_TO_ALL_MAX_WORLD_SIZE = 4


class ColumnLayout:
    """The column sharding of a matrix: rank r holds `widths[k][r]` columns of block k.

    An embedding table is one block, and concatenated layers are one block each.
    """

    def __init__(self, mesh: DeviceMesh, widths: tuple[tuple[int, ...], ...]) -> None:
        self.mesh, self.widths = mesh, widths
        self.rank, self.world_size = mesh.get_local_rank(), mesh.size()
        ends = np.cumsum(widths).reshape(len(widths), -1).tolist()
        self.spans = [
            [slice(end[r] - block[r], end[r]) for block, end in zip(widths, ends, strict=True)]
            for r in range(self.world_size)
        ]
        """`spans[r][k]` is the column slice of rank r in block k."""
        self.local_widths: list[int] = np.sum(widths, axis=0).tolist()
        self.width = sum(self.local_widths)

    @classmethod
    def from_width(cls, mesh: DeviceMesh, width: int) -> ColumnLayout:
        return cls(
            mesh, (tuple(span.stop - span.start for span in partition_rows(width, mesh.size())),)
        )

    def slice_columns(self, full: Tensor, rank: int | None = None) -> Tensor:
        """Return the columns of `full` that `rank` holds, by default the local rank."""
        blocks = [full[..., span] for span in self.spans[self.rank if rank is None else rank]]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)

    def join_shards(self, shards: list[Tensor]) -> Tensor:
        """Return the full matrix, given each rank's columns."""
        by_rank = zip(shards, zip(*self.widths, strict=True), strict=True)
        blocks = zip(*(shard.split(widths, dim=-1) for shard, widths in by_rank), strict=True)
        return torch.cat([shard for block in blocks for shard in block], dim=-1)


class TrafficCounter:
    """The bytes that this rank has sent to the others, for the benchmarks."""

    sent_bytes = 0


def all_reduce(x: Tensor) -> Tensor:
    """Return the sum over the ranks."""
    return _AllReduce.apply(x)


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Return rank 0's `tensor`, detached. Outside `distribute_rows`, return the local one.

    Every rank must pass the same shape and dtype, on the run's device: NCCL rejects CPU tensors.
    """
    if get_rank_and_world_size()[1] == 1:
        return tensor.detach()
    buffer = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(buffer, src=0)
    return buffer


def broadcast_object[T](value: T) -> T:
    """Return rank 0's picklable `value`. Outside `distribute_rows`, return the local one."""
    values = [value]
    if get_rank_and_world_size()[1] > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]


def gather_row_values(row_count: int, compute_values: Callable[[slice], Tensor]) -> Tensor:
    """Evaluate each rank's slice of the rows, and return all values: (row_count,)."""
    if get_rank_and_world_size()[1] == 1 or is_row_partitioned():
        return compute_values(slice(0, row_count))
    row_slice = get_local_rows(row_count)
    return all_reduce(
        F.pad(compute_values(row_slice), (row_slice.start, row_count - row_slice.stop))
    )


def all_gather(local: Tensor, layout: ColumnLayout) -> Tensor:
    """Gather (..., local width) shards into the full (..., width) tensor."""
    rows = local.reshape(local.shape[:-1].numel(), local.shape[-1])
    return _AllGather.apply(rows, layout).reshape(*local.shape[:-1], layout.width)


def reshard_to_rows(local: Tensor, layout: ColumnLayout) -> Tensor:
    """Reshard from (rows, local width) to (local rows, width)."""
    return _ToRows.apply(local, layout)


def reshard_to_columns(local_rows: Tensor, layout: ColumnLayout, row_count: int) -> Tensor:
    """Reshard from (local rows, width) to (`row_count`, local width)."""
    return _ToColumns.apply(local_rows, layout, row_count)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        world_size = dist.get_world_size()
        if x.is_cpu and world_size <= _ALL_TO_ALL_MAX_WORLD_SIZE:
            first, second, *others = _all_to_all([x] * world_size, [x.shape] * world_size)
            return sum(others, first + second)
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        TrafficCounter.sent_bytes += 2 * total.nbytes * (world_size - 1) // world_size
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_reduce(grad)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: ColumnLayout) -> Tensor:
        ctx.layout, shapes = layout, [(len(local), width) for width in layout.local_widths]
        return layout.join_shards(_all_to_all([local] * layout.world_size, shapes))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        shards = [layout.slice_columns(grad, rank) for rank in range(layout.world_size)]
        first, *others = _all_to_all(shards, [shards[layout.rank].shape] * layout.world_size)
        return sum(others, first), None


class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: ColumnLayout) -> Tensor:
        ctx.layout, ctx.row_count = layout, len(local)
        shards = [local[row_slice] for row_slice in partition_rows(len(local), layout.world_size)]
        shapes = [(len(shards[layout.rank]), width) for width in layout.local_widths]
        return layout.join_shards(_all_to_all(shards, shapes))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reshard_to_columns(grad, ctx.layout, ctx.row_count), None


class _ToColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, layout: ColumnLayout, row_count: int) -> Tensor:
        ctx.layout = layout
        local = local_rows.new_empty(row_count, layout.local_widths[layout.rank])
        shards = [layout.slice_columns(local_rows, rank) for rank in range(layout.world_size)]
        targets = [local[row_slice] for row_slice in partition_rows(row_count, layout.world_size)]
        _exchange_shards(shards, targets)
        targets[layout.rank].copy_(shards[layout.rank])
        return local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return reshard_to_rows(grad, ctx.layout), None, None


def _all_to_all(shards: list[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Send `shards[r]` to rank r, and receive a tensor of `shapes[r]`. No local copy is made."""
    local = shards[rank := dist.get_rank()]
    targets = [local if r == rank else local.new_empty(shape) for r, shape in enumerate(shapes)]
    _exchange_shards(shards, targets)
    return targets


def _exchange_shards(shards: list[Tensor], targets: list[Tensor]) -> None:
    """Send `shards[r]` to each other rank r, and receive into `targets[r]`.

    Point to point, as `all_to_all_single` would need both lists copied into one buffer each.
    """
    peers = [r for r in range(len(shards)) if r != dist.get_rank()]
    transfers = [dist.P2POp(dist.irecv, targets[r], r) for r in peers if targets[r].numel()]
    for r in peers:
        if shards[r].numel():
            transfers.append(dist.P2POp(dist.isend, shards[r].contiguous(), r))
            TrafficCounter.sent_bytes += shards[r].nbytes
    for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
        transfer.wait()
