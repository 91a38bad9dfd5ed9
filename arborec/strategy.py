"""The Lightning strategy that shards a model across devices."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from arborec.sharding import ModelShards, get_unshardable_reason

_BROADCAST_CHUNK_SIZE = 1 << 24  # elements


class ShardedStrategy(DDPStrategy):
    """Shards the embedding table, its optimiser state and the layers across the devices.

    `Trainer(devices=4, strategy=ShardedStrategy())` trains an `ArborecModule` to the same result
    as one device, up to rounding. Checkpoints hold the full model, so any number of devices can
    resume them, and the module is unsharded once a Trainer call returns. A model that
    cannot be sharded is replicated on every device, as under DDP. Keywords are `DDPStrategy`'s.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.shards: ModelShards | None = None
        self._is_fitting = self._has_failed = False

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        self._is_fitting, self._has_failed = trainer.state.fn == "fit", False
        reason = get_unshardable_reason(module.model, self.world_size)
        if self.world_size > 1 and reason is None:
            self._broadcast_weights()
            world_group: Any = torch.distributed.group.WORLD
            mesh = DeviceMesh.from_group(world_group, self.root_device.type)
            self.shards = ModelShards(
                module.model, mesh
            )  # before the move, as the full table may not fit
        elif self.world_size > 1 and self.is_global_zero and self._is_fitting:
            message = (
                "The model is replicated on each of %d devices, as it cannot be sharded: %s. "
                "Expect no memory saving from --devices."
            )
            logging.getLogger("arborec").warning(message, self.world_size, reason)
        # Outside training, Lightning would copy rank 0's columns over the others'.
        module._ddp_params_and_buffers_to_ignore = [self._table_name] if self.shards else []
        super().setup(trainer)

    def _broadcast_weights(self) -> None:
        """Copy rank 0's weights, as DDP does, in case the ranks were seeded differently."""
        module: Any = self.lightning_module
        for tensor in (*module.parameters(), *module.buffers()):
            rows = torch.atleast_1d(tensor.detach())
            for block in rows.chunk(rows.numel() // _BROADCAST_CHUNK_SIZE + 1):
                on_device = block.to(self.root_device).contiguous()  # as NCCL requires
                torch.distributed.broadcast(on_device, src=0)
                block.copy_(on_device)

    def configure_ddp(self) -> None:
        if self.shards is None:
            super().configure_ddp()
            ddp_model: Any = self.model
            ddp_model.broadcast_buffers = False  # every rank computes the same buffers

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.shards is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        # Training minimises the average of the ranks' losses. Accumulated gradients are already
        # all-reduced, and must not be counted once per rank.
        for weight in self.shards.replicated_parameters:
            if weight.grad is not None:
                weight.grad /= self.world_size
        super().backward(closure_loss / self.world_size, optimizer, *args, **kwargs)
        self.shards.sum_gradients()
        return closure_loss

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        if self.shards:
            state[self._table_name] = self.shards.gather_full(self.shards.embedding_table)
        return state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        state = dict(checkpoint["state_dict"])
        if self.shards:
            state[self._table_name] = self.shards.slice_local(state[self._table_name])
        super().load_model_state_dict({"state_dict": state}, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = super().optimizer_state(optimizer)
        return self._convert_table_state(state, self.shards.gather_full) if self.shards else state

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if self.shards:
            states = [self._convert_table_state(state, self.shards.slice_local) for state in states]
        super().load_optimizer_state_dict({"optimizer_states": states})

    def _convert_table_state(self, state_dict: dict[str, Any], convert: Any) -> dict[str, Any]:
        """Return `state_dict` with `convert` applied to the embedding table's optimiser state."""
        assert self.shards
        weights = [w for group in self.optimizers[0].param_groups for w in group["params"]]
        state = dict(state_dict["state"])
        for index in state:
            if weights[index] is self.shards.embedding_table:
                state[index] = _convert_matrices(state[index], convert)
        return state_dict | {"state": state}

    @property
    def _table_name(self) -> str:
        module: Any = self.lightning_module
        assert self.shards
        return next(
            name for name, w in module.named_parameters() if w is self.shards.embedding_table
        )

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True  # the other ranks may never reach another collective
        super().on_exception(exception)

    def teardown(self) -> None:
        if self.shards and not self._has_failed:
            # A checkpoint may still be saved. Outside a fit, the state is not sharded.
            for optimizer in self.optimizers if self._is_fitting else ():
                state = optimizer.state.get(self.shards.embedding_table, {})
                state.update(_convert_matrices(state, self.shards.gather_full))
            self.shards.unshard_model()
        self.shards = None
        super().teardown()


def _convert_matrices(state: dict[str, Any], convert: Any) -> dict[str, Any]:
    """Apply `convert` to the (nodes, dim) tensors in one parameter's optimiser state."""
    return {k: convert(v) if torch.is_tensor(v) and v.ndim == 2 else v for k, v in state.items()}
