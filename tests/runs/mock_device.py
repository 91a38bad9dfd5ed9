"""A mock device backed by CPU tensors, which counts where CUDA would fail or synchronize.

Importing this registers it with PyTorch permanently, so only a child process may. Branches on
`is_cuda` are not reached, and nothing here measures the speed or accuracy of CUDA's kernels.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)  # its thread for the device can abort an exit
DEVICE = torch.device("mock", 0)
aten = torch.ops.aten
_INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_event_counts = Counter()


class MockDeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=DEVICE, **layout
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_operation(operation, args, kwargs or {})

    def __getitem__(self, index):
        """PyTorch would convert a list to a tensor on the device, bypassing Python's dispatch."""
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)

    def __setitem__(self, index, value):
        """CUDA copies a scalar from the host, unless it can fill a slice with it."""
        if isinstance(value, int | float):
            indices = index if isinstance(index, tuple) else (index,)
            is_basic_index = all(isinstance(component, int | slice) for component in indices)
            _event_counts["waits"] += not (is_basic_index and self.cpu_tensor[index].ndim)
        super().__setitem__(index, value)


def _is_on_host(x):
    return isinstance(x, torch.Tensor) and not isinstance(x, MockDeviceTensor)


def _count_copy(to_device, non_blocking):
    _event_counts["uploads" if to_device else "downloads"] += 1
    _event_counts["waits"] += not (to_device and non_blocking)


def _count_events(operation, args, kwargs, ends_on_device):
    packet = operation.overloadpacket
    if packet is aten._to_copy:
        if ends_on_device == _is_on_host(args[0]):
            _count_copy(ends_on_device, kwargs.get("non_blocking"))
    elif packet is aten.copy_:
        if _is_on_host(args[0]) != _is_on_host(args[1]):
            _count_copy(_is_on_host(args[1]), any(args[2:]))
    elif packet in _INDEXING_OPERATIONS:
        if _is_on_host(args[0]) or any(_is_on_host(x) and x.ndim for x in args[2:3]):
            _event_counts[f"mix in {packet}"] += 1
        for index in filter(torch.is_tensor, args[1]):
            _event_counts["waits"] += index.dtype == torch.bool
            if _is_on_host(index):
                _count_copy(True, False)
    elif any(_is_on_host(x) and x.ndim for x in tree_leaves((args, kwargs))):
        _event_counts[f"mix in {packet}"] += 1
    else:
        _event_counts["waits"] += bool(_SYNCHRONIZING_TAGS & set(operation.tags))


def _run_operation(operation, args, kwargs):
    reads_device = any(isinstance(x, MockDeviceTensor) for x in tree_leaves((args, kwargs)))
    target = kwargs.get("device")
    ends_on_device = reads_device if target is None else target.type == DEVICE.type
    if not (reads_device or ends_on_device):
        return operation(*args, **kwargs)
    _count_events(operation, args, kwargs, ends_on_device)
    cpu_args, cpu_kwargs = tree_map_only(MockDeviceTensor, lambda x: x.cpu_tensor, (args, kwargs))
    result = operation(*cpu_args, **cpu_kwargs | ({"device": "cpu"} if target else {}))
    if not ends_on_device or result is None:
        return result
    result = tree_map_only(torch.Tensor, MockDeviceTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result)


class _MockDeviceMode(TorchDispatchMode):
    """Also intercepts factory functions, which have no device tensor among their inputs."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run_operation(operation, args, kwargs or {})


@contextmanager
def record_device_events():
    """Use the device, and count its `uploads`, `downloads`, `waits` and each `mix` error.

    A mix is not raised, as an exception in a backward pass on such a device aborts the process.
    """
    counts = Counter()
    _event_counts.clear()
    with _MockDeviceMode():
        yield counts
    counts.update(+_event_counts)


def _create_csr_tensor(*arguments):
    """PyTorch has no sparse layout for such a device, so the matrix is stored dense."""
    if any(map(_is_on_host, arguments)) != all(map(_is_on_host, arguments[:3])):
        _event_counts["mix in sparse_csr_tensor"] += 1
    matrix = _original_csr_tensor(
        *tree_map_only(MockDeviceTensor, lambda x: x.cpu_tensor, arguments)
    )
    return matrix if _is_on_host(arguments[0]) else MockDeviceTensor(matrix.to_dense())


def _wrap_constructor(constructor):
    """Wrap a constructor that would bypass Python's dispatch when given a device."""

    def create_tensor(data, dtype=None, device=None, **options):
        tensor = constructor(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    return create_tensor


_original_csr_tensor, torch.sparse_csr_tensor = torch.sparse_csr_tensor, _create_csr_tensor
torch.tensor, torch.as_tensor = map(_wrap_constructor, (torch.tensor, torch.as_tensor))
