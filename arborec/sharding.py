"""Shards a model across devices from the outside, so that no method has sharding code."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from arborec.backbones import Backbone
from arborec.distributed.collectives import ColumnLayout, all_gather, all_reduce
from arborec.distributed.columns import ColumnShardedTensor
from arborec.distributed.row_sharding import wrap_row_sharded
from arborec.kernels.memory import release_freed_memory
from arborec.model import Model

_ROW_FUNCTIONS = ("message", "layer")
_GATHER_CHUNK_SIZE = 1 << 22


def get_unshardable_reason(model: nn.Module, device_count: int) -> str | None:
    """Return why `model` cannot be sharded across that many devices, or `None` if it can."""
    if not isinstance(model, Model):
        return "it has no backbone"
    backbone = model.backbone
    if not backbone.layerwise or type(backbone).propagate_subset is not Backbone.propagate_subset:
        return "it has a propagation of its own"
    if backbone.all_rows and not backbone.linear:
        return "its layers may read other nodes' rows"
    if backbone.dim < device_count:
        return "its embeddings have fewer columns than there are devices"
    return None


class ModelShards:
    """Shards the embedding table by columns, until `unshard_model` is called.

    Its gradient, its optimiser state and the layers are sharded likewise. The other parameters
    are small, and are replicated. Every rank must make the same calls.
    """

    def __init__(self, model: Model, mesh: DeviceMesh) -> None:
        self.model, backbone = model, model.backbone
        self.embedding_table, self.layout = (
            backbone.table,
            ColumnLayout.from_width(mesh, backbone.dim),
        )
        self.embedding_table.data, self.embedding_table.grad = (
            self.slice_local(self.embedding_table.data),
            None,
        )
        release_freed_memory()
        # Instance attributes shadow the parameter and the methods.
        overrides: dict[str, Any] = {
            "table": ColumnShardedTensor(self.embedding_table, self.layout)
        }
        for name in _ROW_FUNCTIONS:
            is_inherited = getattr(type(backbone), name) is getattr(Backbone, name)
            if not (backbone.linear or is_inherited):
                overrides[name] = wrap_row_sharded(getattr(backbone, name), mesh)
        if not backbone.linear and type(backbone).initial is Backbone.initial:
            # A fresh view for each propagation, which can cache the rows that it receives.
            overrides["initial"] = lambda: ColumnShardedTensor(
                self.embedding_table.view_as(self.embedding_table), self.layout
            )
        vars(backbone).update(overrides)
        self._overridden_names = list(overrides)
        vars(self.embedding_table)["as_matrix"] = lambda local: ColumnShardedTensor(
            local, self.layout
        )

    def unshard_model(self) -> None:
        """Restore the full, unsharded model on every rank."""
        self.embedding_table.data, self.embedding_table.grad = (
            self.gather_full(self.embedding_table.data),
            None,
        )
        for name in self._overridden_names:
            del vars(self.model.backbone)[name]
        del vars(self.embedding_table)["as_matrix"]

    def slice_local(self, full: Tensor) -> Tensor:
        """Return this rank's columns of a (nodes, dim) tensor."""
        return self.layout.slice_columns(full).clone(memory_format=torch.contiguous_format)

    def gather_full(self, local: Tensor) -> Tensor:
        """Gather the (nodes, dim) tensor on the host, through the device, one block at a time."""
        release_freed_memory()
        block_size = max(_GATHER_CHUNK_SIZE // self.layout.width, 1)
        full = torch.empty(len(local), self.layout.width, dtype=local.dtype)
        for source, target in zip(
            local.detach().split(block_size), full.split(block_size), strict=True
        ):
            target.copy_(all_gather(source.to(self.embedding_table.device), self.layout))
        return full

    @property
    def replicated_parameters(self) -> list[nn.Parameter]:
        return [
            w for w in self.model.parameters() if w is not self.embedding_table and w.requires_grad
        ]

    def sum_gradients(self) -> None:
        """All-reduce the replicated parameters' gradients. The table's is already complete."""
        if grads := [w.grad for w in self.replicated_parameters if w.grad is not None]:
            sums = all_reduce(torch.cat([grad.flatten() for grad in grads]))
            for grad, total in zip(grads, sums.split([g.numel() for g in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def clip_gradient_norm(self, max_norm: float) -> None:
        """`clip_grad_norm_`, with the norm of the full table's gradient."""
        squared_norm = all_reduce(self.embedding_table.grad.square().sum())  # type: ignore[union-attr]
        squared_norm += sum(
            w.grad.square().sum() for w in self.replicated_parameters if w.grad is not None
        )
        nn.utils.clip_grads_with_norm_(self.model.parameters(), max_norm, squared_norm.sqrt())
