"""Benchmark Arborec's commands against other libraries, and print Markdown tables."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.devices import benchmark_device_memory, benchmark_device_steps
from benchmarks.floors import benchmark_lower_bounds
from benchmarks.kernels import benchmark_kernels
from benchmarks.loading import benchmark_loading
from benchmarks.scale import benchmark_overhead, benchmark_scale, benchmark_tall_graph
from benchmarks.sensitivity import (
    benchmark_cpu_contention,
    benchmark_depths,
    benchmark_pairs,
    benchmark_widths,
)
from benchmarks.serving import benchmark_nightly, benchmark_nightly_at_scale, benchmark_serving
from benchmarks.shapes import benchmark_shapes
from benchmarks.steps import METHODS, benchmark_steps
from benchmarks.torch_reference import benchmark_torch_reference

SECTIONS = {
    "steps": benchmark_steps,
    "pairs": benchmark_pairs,
    "floors": benchmark_lower_bounds,
    "widths": benchmark_widths,
    "depths": benchmark_depths,
    "shapes": benchmark_shapes,
    "neighbour": benchmark_cpu_contention,
    "kernels": benchmark_kernels,
    "serving": benchmark_serving,
    "nightly": benchmark_nightly,
    "nightly_at_scale": benchmark_nightly_at_scale,
    "loading": benchmark_loading,
    "overhead": benchmark_overhead,
    "scale": benchmark_scale,
    "tall": benchmark_tall_graph,
    "devices": benchmark_device_steps,
    "devices_memory": benchmark_device_memory,
    "plain": benchmark_torch_reference,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
parser.add_argument("--data", default="gowalla", help="as in `arborec train` [%(default)s]")
parser.add_argument("--methods", nargs="+", choices=METHODS, help="for steps [all]")
parser.add_argument(
    "--train",
    action="append",
    metavar="FLAGS",
    help="for floors, such as '--backbone lightgcn --ssl sgl'; repeat it for more [the baselines]",
)
parser.add_argument("--divided", nargs="+", help="for devices, such as ntcf+simgcl [five methods]")
parser.add_argument("--warprec", metavar="PYTHON", help="an interpreter with warprec[graph]")
parser.add_argument("--recbole", metavar="PYTHON", help="an interpreter with recbole")
parser.add_argument("--millions", nargs="+", type=int, default=[1, 3, 10], help="for scale")
parser.add_argument("--test_rows", type=int, default=10_000, help="for scale; 0 tests every user")
parser.add_argument(
    "--rows_per",
    nargs=2,
    type=int,
    default=[12, 60],
    metavar=("USER", "ITEM"),
    help="for scale %(default)s",
)
parser.add_argument("--backbone", default="ntcf", help="for scale [%(default)s]")
parser.add_argument("--ssl", default="simgcl", help="for scale [%(default)s]")

if __name__ == "__main__":
    flags = parser.parse_args()
    for name in flags.only:
        with TemporaryDirectory() as work_directory:
            SECTIONS[name](flags, Path(work_directory))
