"""The peak memory of a GPU's step, traced on the meta device, which allocates nothing."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arborec.graph import Batch
from arborec.model import Model


class MemoryTracker(TorchDispatchMode):
    """Tracks the bytes of the tensors that operations return, until they are freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._storages: set[int] = set()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        inputs = {x.untyped_storage()._cdata for x in list_dense_tensors((args, kwargs))}
        for storage in (x.untyped_storage() for x in list_dense_tensors(result)):
            if storage._cdata not in inputs and storage._cdata not in self._storages:
                self._storages.add(storage._cdata)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _release(self, key: int, byte_count: int) -> None:
        self._storages.discard(key)
        self.live_bytes -= byte_count


def list_dense_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def trace_step_bytes(model: Model, batch_size: int) -> int | None:
    """Return the peak of a step's temporaries and gradients, in float32.

    It is `None` for a component that reads tensor values, which the meta device does not have.
    """
    tensors = {name: buffer.to("meta") for name, buffer in model.named_buffers()}
    tensors |= {n: nn.Parameter(w.to("meta"), w.requires_grad) for n, w in model.named_parameters()}
    batch = Batch(*torch.empty(3, batch_size, dtype=torch.long, device="meta"))
    try:
        with _reparametrize_module(model, tensors), MemoryTracker() as tracker:
            torch.stack(list(model(batch).values())).sum().backward()
    except RuntimeError, TypeError:
        return None
    return tracker.peak_bytes
