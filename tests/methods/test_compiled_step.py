"""`torch.compile` takes a step as one graph, with the numbers of the eager step."""

import copy
import os

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from arborec.errors import ArborecError
from arborec.kernels.inductor import SaveMutatedBufferReads
from arborec.step import StepRunner
from tests.graphs import build_small_model, compute_gradients, make_random_batch, make_random_graph

PAIRS = [("lightgcn", "lightgcl"), ("ntcf", "simgcl"), ("hrcf", "recdcl")]
# Every pair through Inductor takes eight minutes, so it runs only on request.
COMPILE_ALL = bool(os.environ.get("ARBOREC_COMPILE_ALL"))
if COMPILE_ALL:
    PAIRS = [
        (backbone, ssl)
        for backbone in ("lightgcn", "ngcf", "ntcf", "hrcf")
        for ssl in ("none", "simgcl", "lightgcl", "recdcl", "nlgcl")
    ]


@pytest.mark.parametrize(("backbone", "ssl"), PAIRS)
def test_compiled_step_is_one_graph_and_equals_eager_step(
    backbone, ssl, portable_kernels, monkeypatch
):
    """`aot_eager` traces both passes without generating code. Both keep the eager random stream."""
    torch.compiler.reset()
    compile_function = torch.compile

    def compile_full_graph(module, options, **arguments):
        inductor = {"options": options | {"fallback_random": True}}
        arguments |= inductor if COMPILE_ALL else {"backend": "aot_eager"}
        return compile_function(module, fullgraph=True, **arguments)

    monkeypatch.setattr("arborec.kernels.inductor.get_cpp_compiler", lambda: "c++")
    monkeypatch.setattr(torch, "compile", compile_full_graph)
    graph = make_random_graph(0)
    eager = build_small_model(graph, backbone, ssl, {"ssl.keys": 5} if ssl == "lightgcl" else {})
    runners = StepRunner(copy.deepcopy(eager), compile_step=True), StepRunner(eager)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        results = []
        for runner in runners:
            torch.manual_seed(seed)
            with torch.compiler.set_stance(stance):
                loss, _, terms = runner(make_random_batch(graph, 8, seed))
            results.append(
                (terms, compute_gradients(loss, runner.model), runner.model.state_dict())
            )
        assert_close(*results)


def test_compile_rejects_objective_that_resamples_edges():
    with pytest.raises(ArborecError, match="resamples its edges"):
        StepRunner(build_small_model(make_random_graph(0), "lightgcn", "sgl"), compile_step=True)


def test_graph_pass_saves_only_reads_of_mutated_buffer():
    def read_then_write(buffer, constant):
        result = buffer.t().sin() + constant.cos()
        buffer.copy_(result)
        return result

    graph = make_fx(read_then_write)(torch.ones(2, 2), torch.ones(2, 2)).graph
    SaveMutatedBufferReads()(graph)
    assert [node.name for node in graph.nodes if "recompute" in node.meta] == ["sin"]
