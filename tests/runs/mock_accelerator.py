"""The mock device as Lightning's `cuda` accelerator, with collectives that follow NCCL's rules.

Importing this patches PyTorch and Lightning permanently, so only a child process may import it.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import lightning_fabric.accelerators
import pytorch_lightning.accelerators
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from arborec.training import devices
from tests.runs.mock_device import DEVICE, MockDeviceTensor, record_device_events

NCCL_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
POINT_TO_POINT_OPERATIONS = {"send", "recv_"}

device_state = SimpleNamespace(free_bytes=1 << 34, is_current=False, is_in_batch=False)


class MockAccelerator(pytorch_lightning.accelerators.CPUAccelerator):
    def setup_device(self, device):
        device_state.is_current = True

    @staticmethod
    def get_parallel_devices(device_count):
        return [DEVICE] * device_count


class NcclChecker(TorchDispatchMode):
    """Raises on a collective that NCCL rejects, and runs any other on gloo."""

    def __init__(self):
        super().__init__()
        self.calls = []
        """(operation, dtype, element count) of each tensor, for comparison between the ranks."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace != "c10d":
            return operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if name in POINT_TO_POINT_OPERATIONS and not device_state.is_in_batch:
            raise RuntimeError(f"NCCL can deadlock in {name} outside batch_isend_irecv")
        for tensor in filter(torch.is_tensor, tree_leaves(args)):
            if name != "barrier":  # NCCL ignores its placeholder tensor
                check_nccl_tensor(name, tensor)
            self.calls.append((name, str(tensor.dtype), tensor.numel()))
        return operation(
            *tree_map_only(MockDeviceTensor, lambda tensor: tensor.cpu_tensor, args), **kwargs or {}
        )


def check_nccl_tensor(operation_name, tensor):
    if not isinstance(tensor, MockDeviceTensor):
        raise RuntimeError(f"NCCL rejects a CPU tensor in {operation_name}")
    if not tensor.is_contiguous():
        raise RuntimeError(f"NCCL rejects a non-contiguous tensor in {operation_name}")
    if tensor.dtype not in NCCL_DTYPES:
        raise RuntimeError(f"NCCL rejects {tensor.dtype} in {operation_name}")


@contextmanager
def use_mock_accelerator():
    """Yield a record of the collectives (`calls`) and of the device events (`counts`)."""
    with record_device_events() as counts, NcclChecker() as checker:
        yield SimpleNamespace(calls=checker.calls, counts=counts)


def _batch_isend_irecv(operations):
    device_state.is_in_batch = True
    try:
        return [operation.op(operation.tensor, operation.peer) for operation in operations]
    finally:
        device_state.is_in_batch = False


def _broadcast_object_list(objects, src=0, group=None):
    """NCCL sends objects through the current device, which is GPU 0 until a rank sets its own."""
    if not device_state.is_current:
        raise RuntimeError("NCCL rejects an object broadcast before the rank has set its device")
    _gloo_broadcast_object_list(objects, src, group, device=DEVICE)


def _init_process_group(*args, device_id=None, **kwargs):
    _gloo_init_process_group(*args, **kwargs)  # gloo cannot bind to the mock device


def _set_parameter_data(parameter, data):
    """Keep the parameter's identity and attributes when its device changes, as CUDA does."""
    replacement = nn.Parameter(data.detach(), parameter.requires_grad)
    for name in ("cpu_tensor", "_is_param"):
        vars(parameter).pop(name, None)
    vars(parameter).update(vars(replacement))
    parameter.__class__, replacement.__class__ = type(replacement), type(parameter)
    torch._C._swap_tensor_impl(parameter, replacement)


@torch.no_grad()
def _convert_module(module, convert, recurse=True):
    """`Module._apply`, which would replace the parameters as it moves them to the mock device."""
    for child in module.children():
        child._apply(convert)
    for parameter in (value for value in module._parameters.values() if value is not None):
        gradient, converted = parameter.grad, convert(parameter)
        if converted is not parameter:
            parameter.data = converted
            parameter.grad = None if gradient is None else convert(gradient)
    module._buffers.update(tree_map_only(torch.Tensor, convert, dict(module._buffers)))
    return module


_gloo_broadcast_object_list = dist.broadcast_object_list
_gloo_init_process_group = dist.init_process_group
dist.batch_isend_irecv = _batch_isend_irecv
dist.broadcast_object_list = _broadcast_object_list
dist.init_process_group = _init_process_group

nn.Module._apply = _convert_module
nn.Parameter.data = MockDeviceTensor.data = property(torch.Tensor.detach, _set_parameter_data)
MockDeviceTensor.tolist = lambda tensor: tensor.cpu().tolist()
MockDeviceTensor.__reduce_ex__ = lambda tensor, protocol: (
    tensor.detach().cpu().__reduce_ex__(protocol)
)
_device_module = torch.get_device_module(DEVICE)
_device_module.mem_get_info = lambda device: (device_state.free_bytes, 1 << 40)
_device_module.memory_reserved = _device_module.memory_allocated = lambda device: 0

for _registry in (
    pytorch_lightning.accelerators.AcceleratorRegistry,
    lightning_fabric.accelerators.ACCELERATOR_REGISTRY,
):
    _registry.register("cuda", MockAccelerator, override=True)
DDPStrategy.determine_ddp_device_ids = lambda strategy: None  # else it opens a CUDA stream
devices.get_default_accelerator = lambda: "cuda"
