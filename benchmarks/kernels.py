"""What each hand-written kernel gains: a step with it, and with its plain PyTorch form instead."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

lazy import torch

from benchmarks.measuring import call_in_subprocess, print_table_header, print_table_row
from benchmarks.sensitivity import PAPER_OPTIONS
from benchmarks.training_loop import build_step_function, load_graph, measure_milliseconds
lazy from arborec.kernels import dense, mixing, pairs, products, random, rows
lazy from arborec.kernels.logsumexp import _TotalLogSumExp

_REPEAT_COUNT = 3


def benchmark_kernels(flags: Namespace, scratch: Path) -> None:
    columns = "Kernel", "Step", "With it (ms)", "Plain (ms)", "Gain"
    print_table_header(f"Hand-written kernels on {Path(flags.data).name}", *columns)
    call_in_subprocess(_print_kernel_rows, flags.data)


def _print_kernel_rows(data: str) -> None:
    def disable_kernels(module: Any) -> Any:
        return partial(
            patch.object, module, "compiled", SimpleNamespace(is_available=lambda x: False)
        )

    def replace_with(owner: Any, name: str, plain: Any) -> Any:
        return partial(patch.object, owner, name, plain)

    def sum_logsumexp(queries: Any, keys: Any, weights: Any, key_mask: None) -> Any:
        return (queries @ keys.T).logsumexp(dim=1) @ weights

    lightgcn, recipe = PAPER_OPTIONS | {"backbone": "lightgcn"}, {"backbone": "lightgcn"}
    simgcl = lightgcn | {"ssl": "simgcl"}
    lightgcnpp = PAPER_OPTIONS | {"backbone": "lightgcnpp"}
    cases = [
        (
            "Sparse product",
            lightgcn,
            replace_with(products, "build_streamed_product", products.build_csr_product),
        ),
        ("Scores of pairs", recipe, disable_kernels(pairs)),
        ("NGCF's layer", {"backbone": "ntcf", "ssl": "simgcl"}, disable_kernels(mixing)),
        (
            "Dense product",
            {"backbone": "ngcf", "ssl": "recdcl"},
            replace_with(dense, "_should_use_convolution", lambda *_: False),
        ),
        ("Activation", PAPER_OPTIONS | {"backbone": "fkan"}, disable_kernels(random)),
        ("Noise", simgcl, disable_kernels(random)),
        ("Log-sum-exp", simgcl, replace_with(_TotalLogSumExp, "apply", sum_logsumexp)),
        (
            "Normalising rows",
            lightgcnpp,
            replace_with(rows._Unit, "apply", torch.nn.functional.normalize),
        ),
        ("Rows' inner products", PAPER_OPTIONS | {"backbone": "hrcf"}, disable_kernels(rows)),
    ]
    graph = load_graph(data)
    for name, flags, plain_form in cases:
        torch.manual_seed(0)
        kernel_step, plain = build_step_function(graph, flags), build_step_function(graph, flags)
        timings = [
            (measure_milliseconds(kernel_step, 3), measure_milliseconds(plain, 3, plain_form()))
            for _ in range(_REPEAT_COUNT)
        ]
        with_it, without = map(min, zip(*timings, strict=True))
        method = " + ".join(flags[kind] for kind in ("backbone", "ssl") if kind in flags)
        method += "" if "recipe" in flags else ", default recipe"
        print_table_row(
            name, method, f"{with_it:.0f}", f"{without:.0f}", f"{1 - with_it / without:.0%}"
        )
