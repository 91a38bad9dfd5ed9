"""`torch.compile` with a guard for buffers that a step reads and then overwrites."""

from typing import Any

import torch
from torch import fx, nn
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils.checkpoint import CheckpointPolicy

from arborec.errors import ArborecError


class SaveMutatedBufferReads(CustomGraphPass):
    """Forbids the backward pass to recompute a read of a buffer that the forward pass mutates.

    PyTorch 2.16 would read the new values there, which gives RecDCL wrong gradients.
    """

    def __call__(self, graph: fx.Graph) -> None:
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        aliases: list[Any] = [write.args[0] for write in writes]
        while aliases:
            for reader in aliases.pop().users:
                if getattr(reader.target, "is_view", False):
                    aliases.append(reader)
                elif reader not in writes:
                    reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def compile_module(module: nn.Module) -> Any:
    """Compile for static shapes; an epoch has only two batch sizes."""
    if next(module.parameters()).is_cpu:
        try:
            get_cpp_compiler()
        except RuntimeError:
            raise ArborecError(
                "--compile needs a C++ compiler on a CPU; install one, set CXX, or omit --compile"
            ) from None
    # Earlier fits in this process would count towards the limit on recompilations.
    torch._dynamo.reset_code(type(module).forward.__code__)
    options: dict[str, Any] = {"joint_custom_post_pass": SaveMutatedBufferReads()}
    return torch.compile(module, dynamic=False, options=options)
