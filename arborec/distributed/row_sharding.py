"""Runs a backbone's `layer` or `message`, which need full rows, on column-sharded tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from arborec.distributed import collectives
from arborec.distributed.collectives import ColumnLayout
from arborec.distributed.columns import ColumnShardedTensor
from arborec.distributed.partition import partition_rows
from arborec.kernels import random


def wrap_row_sharded(function: Callable[..., Tensor], mesh: Any) -> Callable[..., Any]:
    """Wrap `function(layer_index, *matrices)` so that each rank applies it to its row slice.

    One all-to-all reshards the matrices from columns to rows, and another reshards the result back
    to columns for the next sparse product.
    """

    def apply_to_local_rows(layer_index: int, *matrices: Any) -> ColumnShardedTensor:
        row_count = len(matrices[0])
        row_slice = partition_rows(row_count, mesh.size())[mesh.get_local_rank()]
        inputs = [
            x.gather_local_rows() if isinstance(x, ColumnShardedTensor) else x[row_slice]
            for x in matrices
        ]
        with random.use_row_offset(row_slice.start), _FullTensorRandomMode(row_slice, row_count):
            result = function(layer_index, *inputs)
        layout = ColumnLayout.from_width(mesh, result.shape[1])
        return ColumnShardedTensor(
            collectives.reshard_to_columns(result, layout, row_count), layout, local_rows=result
        )

    return apply_to_local_rows


class _FullTensorRandomMode(TorchFunctionMode):
    """Gives a row slice the dropout and noise that those rows would get on a single rank."""

    def __init__(self, row_slice: slice, row_count: int) -> None:
        super().__init__()
        self.row_slice, self.row_count = row_slice, row_count

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_random_op = function in (torch.rand_like, torch.randn_like, F.dropout) and bool(args)
        if not is_random_op or args[0].shape[:1] != (self.row_slice.stop - self.row_slice.start,):
            return function(*args, **kwargs)
        x, *other_args = args
        samples = function(x.new_ones(self.row_count, *x.shape[1:]), *other_args, **kwargs)[
            self.row_slice
        ]
        return x * samples if function is F.dropout else samples
