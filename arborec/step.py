"""Running a model's forward and backward passes: eagerly, compiled, or as a CUDA graph.

The optimizer stays outside, so Lightning's schedules, clipping and accumulation work as usual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from arborec.errors import ArborecError
from arborec.graph import Batch
from arborec.model import Model, Trainable
from arborec.ssl import EdgeDropout
lazy from arborec.kernels.inductor import compile_module

Forward = Callable[[Batch], dict[str, Tensor]]
# An epoch has two batch sizes. More graphs mean that a callback keeps changing the model.
_MAX_CAPTURES = 6
_SCALAR_TYPES = (bool, int, float, str, type(None))


class StepOutput(NamedTuple):
    loss: Tensor
    """The sum of the terms, for `backward`."""
    term_names: list[str]
    terms: Tensor
    """(terms,), with no gradient."""


class StepRunner:
    """Runs one fit's steps.

    Args:
        model: the model, on its final device and in its final precision.
        compile_step: trace both passes with `torch.compile`.
        cuda_graphs: replay both passes as one CUDA graph, where that is known to be safe.
    """

    def __init__(
        self, model: Trainable, compile_step: bool = False, cuda_graphs: bool = False
    ) -> None:
        if compile_step and not _has_constant_operators(model):
            raise ArborecError(
                "--compile (compile_step=True) needs a constant graph, and this objective "
                "resamples its edges in each epoch; omit it"
            )
        self.model, self._is_warm = model, not compile_step
        self._forward: Forward = compile_module(model) if compile_step else model
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._cuda_graphs = cuda_graphs and is_capturable(model)
        self._captures: dict[tuple[Any, ...], _CapturedStep] = {}

    def __call__(self, batch: Batch) -> StepOutput:
        if not self._is_warm:  # uploads the constants, which a compiled step cannot do
            with torch.no_grad():
                _run_without_side_effects(self.model, lambda: self.model(batch))
            self._is_warm = True
        if self._cuda_graphs and (captured := self._get_capture(batch)):
            return captured.replay(batch)
        terms = self._forward(batch)
        values = torch.stack(list(terms.values()))
        return StepOutput(values.sum(), list(terms), values.detach())

    def _get_capture(self, batch: Batch) -> _CapturedStep | None:
        """A graph holds Python values as constants, so any change to one needs a new graph."""
        key: list[Any] = [len(batch), torch.backends.cuda.matmul.fp32_precision]
        key += [(weight.data_ptr(), weight.requires_grad) for weight in self._parameters]
        for module in self._modules:
            if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
                return None
            key += [value for value in vars(module).values() if isinstance(value, _SCALAR_TYPES)]
            key += [buffer.data_ptr() for buffer in module._buffers.values() if buffer is not None]
        if (captured := self._captures.get(tuple(key))) is None:
            if len(self._captures) == _MAX_CAPTURES:
                self._cuda_graphs, self._captures = False, {}
                return None
            # Steps never overlap, so their graphs can share one memory pool.
            pool = next((other.graph.pool() for other in self._captures.values()), None)
            captured = _CapturedStep(self.model, self._forward, batch, pool)
            self._captures[tuple(key)] = captured
        return captured


def is_capturable(model: Trainable) -> bool:
    """Return whether a replay is sure to compute what an eager step would.

    A replay runs no Python, so it would silently freeze a user's own host-side logic.
    """
    if not isinstance(model, Model) or not model.backbone.table.is_cuda:
        return False
    is_float16 = (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.half
    )
    if is_float16 or torch.are_deterministic_algorithms_enabled():
        return False  # float16 needs loss scaling, and deterministic kernels synchronize
    return _has_constant_operators(model) and all(
        type(component).__module__.startswith(("arborec.", "torch.nn."))
        and not any(callable(value) for value in vars(component).values())
        for component in (*model.modules(), model.loss.geometry)
    )


def _has_constant_operators(model: nn.Module) -> bool:
    return not any(isinstance(module, EdgeDropout) for module in model.modules())


def _run_without_side_effects(model: nn.Module, function: Callable[[], object]) -> None:
    """Call `function` with copies of the buffers, and restore the random state."""
    device = next(model.parameters()).device
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices), _reparametrize_module(model, buffers):
        function()


class _CapturedStep:
    """Both passes for one batch size, as a CUDA graph."""

    def __init__(self, model: nn.Module, forward: Forward, batch: Batch, pool: Any) -> None:
        self._parameters = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._device = next(model.parameters()).device
        self._triples = torch.stack(batch.sides).to(self._device)
        self.graph = torch.cuda.CUDAGraph()
        stream, main_stream = (
            torch.cuda.Stream(self._device),
            torch.cuda.current_stream(self._device),
        )
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):  # libraries allocate their workspaces on first use
            _run_without_side_effects(model, lambda: self._run_passes(model, forward))
        with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
            self._term_names, self._terms, self._grads = self._run_passes(model, forward)

    def _run_passes(
        self, model: nn.Module, forward: Forward
    ) -> tuple[list[str], Tensor, tuple[Tensor | None, ...]]:
        # New leaves on the same memory: the parameters' autograd nodes belong to another stream.
        leaves = {name: nn.Parameter(weight.detach()) for name, weight in self._parameters.items()}
        with _reparametrize_module(model, dict(leaves)):
            terms = forward(Batch(*self._triples))
            values = torch.stack(list(terms.values()))
            with torch.autocast("cuda", enabled=False):
                grads = torch.autograd.grad(values.sum(), list(leaves.values()), allow_unused=True)
        return list(terms), values.detach(), grads

    def replay(self, batch: Batch) -> StepOutput:
        torch.stack(batch.move_to(self._triples).sides, out=self._triples)
        self.graph.replay()
        terms = self._terms.clone()  # the next replay overwrites the graph's outputs
        loss = _AttachGradients.apply(terms, self._grads, *self._parameters.values())
        return StepOutput(loss, self._term_names, terms)


class _AttachGradients(torch.autograd.Function):
    """The sum of the terms, whose gradients the graph has computed already."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, grads: tuple[Tensor | None, ...], *_: Tensor) -> Tensor:
        ctx.grads = grads
        return terms.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled = iter(torch._foreach_mul([grad for grad in ctx.grads if grad is not None], scale))
        return None, None, *(None if grad is None else next(scaled) for grad in ctx.grads)
