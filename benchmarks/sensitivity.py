"""Step time by backbone-objective pair, embedding width, depth and CPU contention."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

lazy import torch

from benchmarks.measuring import call_in_subprocess, print_table_header, print_table_row
from benchmarks.steps import METHODS
from benchmarks.training_loop import build_step_function, load_graph, measure_milliseconds
lazy from arborec.kernels import products
lazy from arborec.kernels.memory import keep_freed_memory

BACKBONES = ["lightgcn", "lightgcnpp", "ngcf", "ntcf", "hrcf"]
OBJECTIVES = ["none", "simgcl", "xsimgcl", "lightgcl", "recdcl", "nlgcl", "sgl", "ncl", "directau"]
WIDTHS = [8, 16, 31, 32, 49, 63, 64, 128, 256, 512]
DEPTHS = [1, 2, 3, 4, 6, 8]
PAPER_OPTIONS = {"recipe": "paper", "batch_size": 4096}


def benchmark_pairs(flags: Namespace, work_directory: Path) -> None:
    print_table_header(
        f"Milliseconds with the default recipe on {Path(flags.data).name}", "", *OBJECTIVES
    )
    call_in_subprocess(_print_pair_rows, flags.data)


def benchmark_widths(flags: Namespace, work_directory: Path) -> None:
    print_table_header(f"Milliseconds by width on {Path(flags.data).name}", "", *map(str, WIDTHS))
    call_in_subprocess(_print_product_rows, flags.data)
    call_in_subprocess(_print_step_rows, flags.data, "backbone.dim", WIDTHS)


def benchmark_depths(flags: Namespace, work_directory: Path) -> None:
    print_table_header(f"Milliseconds by layers on {Path(flags.data).name}", "", *map(str, DEPTHS))
    call_in_subprocess(_print_step_rows, flags.data, "backbone.layers", DEPTHS)


def benchmark_cpu_contention(flags: Namespace, work_directory: Path) -> None:
    print_table_header(
        "A step beside one busy process", "Method", "Quiet (ms)", "Beside it (ms)", "Ratio"
    )
    call_in_subprocess(_print_contention_rows, flags.data)


def _print_pair_rows(data: str) -> None:
    graph = load_graph(data)
    for backbone in BACKBONES:
        steps = (
            build_step_function(graph, {"backbone": backbone, "ssl": ssl}) for ssl in OBJECTIVES
        )
        print_table_row(
            f"`{backbone}`", *(f"{measure_milliseconds(step, 3):.0f}" for step in steps)
        )


def _print_product_rows(data: str) -> None:
    keep_freed_memory()
    graph = load_graph(data)
    matrix = graph.build_operator(graph.get_symmetric_normalisation()).matrix
    kernels = {
        "A product": products.select_product,
        "By `embedding_bag`": products.build_bag_product,
    }
    times: dict[str, list[str]] = {name: [] for name in kernels}
    for width in WIDTHS:
        embeddings = torch.randn(graph.nodes, width)
        for name, kernel in kernels.items():
            times[name].append(
                f"{measure_milliseconds(partial(kernel(matrix, embeddings), embeddings), 15):.1f}"
            )
    for name, cells in times.items():
        print_table_row(name, *cells)


def _print_step_rows(data: str, option: str, values: list[int]) -> None:
    graph = load_graph(data)
    for backbone in BACKBONES:
        options = PAPER_OPTIONS | {"backbone": backbone, "backbone.dim": 64, "backbone.layers": 3}
        cells = []
        for value in values:
            # The hyperboloid's time coordinate counts in its width, but is not stored.
            extra_dim = backbone == "hrcf" and option == "backbone.dim"
            step = build_step_function(graph, options | {option: value + extra_dim})
            cells.append(f"{measure_milliseconds(step, 5 if value <= 64 else 2):.0f}")
        print_table_row(f"`{backbone}`", *cells)


def _print_contention_rows(data: str) -> None:
    graph = load_graph(data)
    for name in ("LightGCN", "NGCF", "SimGCL"):
        step = build_step_function(graph, PAPER_OPTIONS | METHODS[name].flags)
        idle_ms, contended_ms = (
            measure_milliseconds(step, 20),
            measure_milliseconds(step, 20, _run_busy_process()),
        )
        print_table_row(
            name, f"{idle_ms:.0f}", f"{contended_ms:.0f}", f"{contended_ms / idle_ms:.2f}x"
        )


@contextmanager
def _run_busy_process() -> Iterator[Any]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
