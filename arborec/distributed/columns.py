"""A column-sharded matrix: each rank holds all rows of a slice of the columns.

A sparse product treats columns independently, so propagation needs no communication in this layout,
and a row sum needs only a small all-reduce. `ColumnShardedTensor` substitutes for a tensor through
PyTorch's `__torch_function__` protocol. An operation with a registered rule keeps the matrix
sharded. Any other operation all-gathers it, which is slower and gives the same result.

DTensor has no sparse product, and cannot concatenate layers along columns without resharding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from arborec.distributed import collectives
from arborec.distributed.collectives import ColumnLayout
from arborec.distributed.partition import require_all_rows

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
# Tensor attributes that are equal for a shard and for the full matrix.
_LOCAL_ATTRIBUTES = {
    "dtype",
    "device",
    "is_cpu",
    "is_cuda",
    "ndim",
    "dim",
    "requires_grad",
    "element_size",
}
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv")}


class ColumnShardedTensor:
    """A tensor (..., width), of which this rank holds the columns `local`, given by `layout`."""

    def __init__(
        self, local: Tensor, layout: ColumnLayout, local_rows: Tensor | None = None
    ) -> None:
        self.local, self.layout, self._local_rows = local, layout, local_rows

    def with_local(self, local: Tensor) -> ColumnShardedTensor:
        return self if local is self.local else ColumnShardedTensor(local, self.layout)

    def gather_full(self) -> Tensor:
        return collectives.all_gather(self.local, self.layout)

    def gather_local_rows(self) -> Tensor:
        """Return (local rows, width), cached because several views may read it."""
        if self.local.is_leaf or not torch.is_grad_enabled():  # A cache could become stale.
            return collectives.reshard_to_rows(self.local, self.layout)
        if self._local_rows is None:
            self._local_rows = collectives.reshard_to_rows(self.local, self.layout)
        return self._local_rows

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.local.shape[:-1], self.layout.width])

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _LOCAL_ATTRIBUTES or name.startswith("new_"):
            return getattr(self.local, name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(method := getattr(Tensor, name)):
            return partial(_dispatch_operation, name, method, self)
        return _dispatch_operation(name, lambda full: getattr(full, name), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch_operation(function.__name__, function, *args, **kwargs or {})


def _dispatch_operation(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    require_all_rows()
    in_place = name in _IN_PLACE_OPERATORS or name == "__setitem__" or name[-1] == "_" != name[-2]
    target = args[0] if in_place and isinstance(args[0], ColumnShardedTensor) else None
    if target is not None:
        target._local_rows = None
    rule = _RULES.get(name.strip("_"))
    if rule and (target is not None or not in_place) and "out" not in kwargs:
        result = rule(function, *args, **kwargs)
        if result is not NotImplemented:
            return result
    args, kwargs = tree_map_only(
        ColumnShardedTensor, ColumnShardedTensor.gather_full, (args, kwargs)
    )
    if target is None:
        return function(*args, **kwargs)
    function(updated := args[0].clone(), *args[1:], **kwargs)
    target.local.copy_(target.layout.slice_columns(updated))
    return target


def _build_operator_method(name: str) -> Callable[..., Any]:
    return lambda *args: _dispatch_operation(name, getattr(Tensor, name), *args)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _method_name in (f"__{_name}__", f"__r{_name}__"):
        setattr(ColumnShardedTensor, _method_name, _build_operator_method(_method_name))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem"):
    setattr(ColumnShardedTensor, f"__{_name}__", _build_operator_method(f"__{_name}__"))
for _method_name in _IN_PLACE_OPERATORS:
    setattr(ColumnShardedTensor, _method_name, _build_operator_method(_method_name))


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a sharding rule for the operations `names`.

    A rule receives the operation and its arguments, and returns `NotImplemented` to fall back to an
    all-gather.
    """

    def add_rule(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return add_rule


def _find_layout_reference(arguments: Any) -> ColumnShardedTensor | None:
    """Return the first sharded argument, or `None` if the arguments' layouts differ."""
    first, *others = (
        leaf for leaf in tree_leaves(arguments) if isinstance(leaf, ColumnShardedTensor)
    )
    return first if all(other.layout.widths == first.layout.widths for other in others) else None


@register_rule(
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "abs", "sign"),
    *("div", "truediv", "rtruediv", "rdiv", "itruediv", "pow", "square", "addcmul", "lerp"),
    *("where", "clamp", "relu", "leaky_relu", "tanh", "sigmoid", "lt", "le", "gt", "ge"),
    *("copy", "clone", "detach", "contiguous", "to", "float", "double", "zeros_like"),
)
def _apply_elementwise(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    first = _find_layout_reference((args, kwargs))
    if first is None or (function.__name__ == "where" and len(args) < 3):
        return NotImplemented

    def get_local_shard(x: Any) -> Tensor:
        if isinstance(x, ColumnShardedTensor):
            return x.local
        return first.layout.slice_columns(x) if x.shape[-1:] == first.shape[-1:] else x

    args, kwargs = tree_map_only((ColumnShardedTensor, Tensor), get_local_shard, (args, kwargs))
    return first.with_local(function(*args, **kwargs))


@register_rule("index_select", "index_copy", "index_add", "sum", "mean")
def _apply_along_dim_0(function: Any, x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dim != 0 or not isinstance(x, ColumnShardedTensor) or x.ndim != 2:
        return NotImplemented
    if len(args) == 2 and isinstance(args[1], ColumnShardedTensor | Tensor):  # (index, source)
        rows, values = args
        has_same_layout = (
            isinstance(values, ColumnShardedTensor) and values.layout.widths == x.layout.widths
        )
        args = (
            rows,
            values.local if has_same_layout else x.layout.slice_columns(_gather_if_sharded(values)),
        )
    return x.with_local(function(x.local, dim, *args, **kwargs))


@register_rule("getitem")
def _slice_rows(function: Any, x: Any, index: Any) -> Any:
    is_row_slice = isinstance(index, slice) and isinstance(x, ColumnShardedTensor) and x.ndim == 2
    return x.with_local(x.local[index]) if is_row_slice else NotImplemented


@register_rule("split")
def _split_rows(function: Any, x: ColumnShardedTensor, sizes: Any, dim: int = 0) -> Any:
    if dim != 0 or x.ndim != 2:
        return NotImplemented
    return tuple(map(x.with_local, x.local.split(sizes)))


@register_rule("matmul", "rmatmul")
def _multiply_from_left(function: Any, left: Any, right: Any) -> Any:
    if function.__name__ == "__rmatmul__":
        left, right = right, left
    if isinstance(left, ColumnShardedTensor) or right.ndim != 2:
        return NotImplemented
    return right.with_local(left @ right.local)


@register_rule("cat")
def _concatenate_shards(function: Any, tensors: Any, dim: int = 0) -> Any:
    first = next(x for x in tensors if isinstance(x, ColumnShardedTensor))
    if first.ndim != 2:
        return NotImplemented
    if dim == 0:
        all_sharded = all(isinstance(x, ColumnShardedTensor) for x in tensors)
        if not all_sharded or _find_layout_reference(tensors) is None:
            return NotImplemented
        return first.with_local(torch.cat([x.local for x in tensors]))
    blocks = [
        x if isinstance(x, ColumnShardedTensor) else shard_columns(x, first.layout.mesh)
        for x in tensors
    ]
    layout = ColumnLayout(first.layout.mesh, sum((block.layout.widths for block in blocks), ()))
    return ColumnShardedTensor(torch.cat([block.local for block in blocks], dim=1), layout)


def shard_columns(tensor: Tensor, mesh: Any) -> ColumnShardedTensor:
    """Return this rank's column shard of a replicated matrix."""
    layout = ColumnLayout.from_width(mesh, tensor.shape[-1])
    return ColumnShardedTensor(layout.slice_columns(tensor), layout)


def _gather_if_sharded(x: Any) -> Tensor:
    return x.gather_full() if isinstance(x, ColumnShardedTensor) else x


# Rules for `arborec.kernels`. Each runs the kernel on the local shard.


@register_rule("take")
def _take_rows(take: Any, table: ColumnShardedTensor, rows: Any) -> Any:
    """Handle `arborec.kernels.take` only, not `torch.take`, which has the same name."""
    if not hasattr(take, "__wrapped__"):
        return NotImplemented
    return table.with_local(take(table.local, rows))


@register_rule("gather_rows")
def _gather_rows(gather_rows: Any, table: ColumnShardedTensor, rows: Any) -> Tensor:
    return table.with_local(gather_rows(table.local, rows)).gather_full()


@register_rule("straight_through")
def _apply_straight_through(straight_through: Any, value: Any, source: Any) -> Any:
    is_sharded = isinstance(value, ColumnShardedTensor) and isinstance(source, ColumnShardedTensor)
    if not is_sharded or _find_layout_reference((value, source)) is None:
        return NotImplemented
    return value.with_local(straight_through(value.local, source.local))


@register_rule("spmm")
def _multiply_sparse(
    spmm: Any, operator: Any, x: ColumnShardedTensor, *row_sets: Any
) -> tuple[ColumnShardedTensor, ...]:
    return tuple(map(x.with_local, spmm(operator, x.local, *row_sets)))


@register_rule("compute_row_dots", "compute_pair_dots", "compute_squared_norms")
def _reduce_inner_products(kernel: Any, *args: Any) -> Any:
    first = _find_layout_reference(args)
    if first is None or any(isinstance(table, Tensor) for table in args[:2]):
        return NotImplemented
    return collectives.all_reduce(
        kernel(*tree_map_only(ColumnShardedTensor, lambda x: x.local, args))
    )


@register_rule("scale_by_norm")
def _scale_by_norm(
    scale_by_norm: Any, x: ColumnShardedTensor, compute_factor: Any
) -> ColumnShardedTensor:
    return x.with_local(scale_by_norm(x.local, compute_factor, collectives.all_reduce))


@register_rule("add_signed_noise")
def _add_signed_noise(add_signed_noise: Any, x: ColumnShardedTensor, length: float) -> Any:
    if len(x.layout.widths) > 1:
        return NotImplemented
    first_column = x.layout.spans[x.layout.rank][0].start
    return x.with_local(add_signed_noise(x.local, length, first_column, x.layout.width))
