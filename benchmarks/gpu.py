"""Runs the CUDA tests, then times each method beside plain PyTorch and PyG's LightGCN.

It needs a checkout with the test tools installed. Without a GPU, it times the CPU.
"""

import argparse
import logging
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from scipy.sparse import csr_array

import arborec
from arborec.datamodules.load import load_split
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.graph import Graph
from benchmarks.measuring import print_table_header, print_table_row
from benchmarks.peers import plain_torch
from benchmarks.steps import METHODS

_CLASS_NAMES = {name: name.replace(" + ", "") for name in METHODS}
PLAIN_FORMS = {name: form for name, form in _CLASS_NAMES.items() if hasattr(plain_torch, form)}
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_UP = 10 if ON_GPU else 2
# `compile_step` and `cuda_graphs` of the module.
MODES = {"eager": (False, False), "graph": (False, True), "compile": (True, True)}
WHOLE_RUNS = (
    {"backbone": "lightgcn"},
    {"backbone": "lightgcn", "ssl": "xsimgcl"},
    {"backbone": "ntcf", "ssl": "simgcl"},
    {"baseline": "chebycf"},
)
SHAPES = {"synthetic": (29_858, 40_981, 1_027_370), "tiny": (200, 300, 4000)}


def read_synchronized_clock() -> float:
    """The time, once the device has done all that it was given."""
    if ON_GPU:
        torch.cuda.synchronize()
    return perf_counter()


class Timer(Callback):
    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.warm_up:
            self.start = read_synchronized_clock()
        elif trainer.global_step == trainer.max_steps:
            self.seconds = read_synchronized_clock() - self.start


def time_arborec_step(module: Any, data: Any, steps: int) -> float:
    """Return the milliseconds of a step under Lightning, sampling included."""
    warm_up = max(WARM_UP, len(data.train_dataloader()) + 1 if ON_GPU else 0)  # both batch sizes
    trainer = Trainer(
        accelerator=DEVICE,
        devices=1,
        max_steps=warm_up + steps,
        callbacks=[timer := Timer(warm_up)],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, data)
    return 1000 * timer.seconds / steps


def time_plain_step(name: str, graph: Graph, batch_size: int, steps: int) -> float:
    step = plain_torch.build_step_function(name, graph, batch_size, DEVICE)
    for _ in range(WARM_UP):
        step()
    start = read_synchronized_clock()
    losses = [step() for _ in range(steps)]
    seconds = read_synchronized_clock() - start
    if not torch.stack(losses).isfinite().all():
        sys.exit(f"the plain form {name} diverged")
    return 1000 * seconds / steps


def generate_interactions(users: int, items: int, rows: int) -> csr_array:
    """The user and the item of rank r are drawn in proportion to 1/√r."""
    draws = np.random.default_rng(0).random((2, rows)) ** 2
    pairs = (draws * [[users], [items]]).astype(int)
    return csr_array((np.ones(rows, bool), tuple(pairs)), (users, items))


def load_data(name: str | None) -> tuple[str, Split]:
    if name is None:
        try:
            return load_data("gowalla")
        except ArborecError as error:
            print(f"Timing a synthetic graph of Gowalla's size, because: {error}")
            name = "synthetic"
    return Path(name).name, load_split(
        generate_interactions(*SHAPES[name]) if name in SHAPES else name
    )


def compare_steps(
    name: str, split: Split, arguments: argparse.Namespace, default_batch: bool
) -> None:
    """Both sides take the same batch, and the papers' settings otherwise."""
    graph = Graph(split.merge_splits("train"))
    machine = torch.cuda.get_device_name() if ON_GPU else "a CPU (no GPU was found)"
    title = f"{name} ({graph.interactions.nnz:,} edges) on {machine}, PyTorch {torch.__version__}"
    modes = {mode: MODES[mode] for mode in arguments.modes}
    columns = "Method", "Batch", "Plain PyTorch", *(c for mode in modes for c in (mode, "Ratio"))
    print_table_header(f"Milliseconds a step: {title}", *columns)
    for method in arguments.methods:
        flags = {"batch_size": 4096} | METHODS[method].flags
        if default_batch and flags.get("ssl", "none") != "none":
            continue  # the plain form would contrast every triple, where our default takes 1,024
        if default_batch:
            del flags["batch_size"]
            flags["batch_size"] = arborec.build(split, **flags)[1].batch_size
        # A batch that is larger than the graph would give the plain form more triples than us.
        batch_size = flags["batch_size"] = min(flags["batch_size"], graph.interactions.nnz)
        times = []
        for compile_step, cuda_graphs in modes.values():
            torch.compiler.reset()
            module, data = arborec.build(split, recipe="paper", **flags)
            module.compile_step, module.cuda_graphs = compile_step, cuda_graphs
            times.append(time_arborec_step(module, data, arguments.steps))
        peers = {method: PLAIN_FORMS[method]}
        if method == "LightGCN" and find_spec("torch_geometric"):
            peers["LightGCN, against PyG's"] = "PyGLightGCN"
        for label, peer in peers.items():
            plain = time_plain_step(peer, graph, batch_size, arguments.steps)
            cells = (cell for time in times for cell in (f"{time:.2f}", f"{plain / time:.1f}x"))
            print_table_row(label, f"{batch_size:,}", f"{plain:.2f}", *cells)


def time_whole_runs(name: str, split: Split) -> None:
    """`arborec.train` with the default recipe, from a loaded split to the saved model."""
    print_table_header(f"Whole runs on {name}", "Flags", "Epochs", "Seconds", "Test recall@20")
    for flags in WHOLE_RUNS:
        with TemporaryDirectory() as directory:
            start = read_synchronized_clock()
            metrics = arborec.train(split, out=directory, **flags).metrics
            label = " ".join(f"--{flag} {value}" for flag, value in flags.items())
            recall = metrics["test"]["recall@20"]
            print_table_row(
                label,
                str(metrics["epochs"]),
                f"{read_synchronized_clock() - start:.1f}",
                f"{recall:.4f}",
            )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    about_data = "as in `arborec train`, or synthetic, or tiny [gowalla, failing that synthetic]"
    parser.add_argument("--data", help=about_data)
    parser.add_argument("--methods", nargs="+", choices=PLAIN_FORMS, default=list(PLAIN_FORMS))
    parser.add_argument("--steps", type=int, default=300 if ON_GPU else 5, help="[%(default)s]")
    parser.add_argument("--no_tests", action="store_true", help="skip the CUDA tests")
    default_modes = ["eager", "graph"] if ON_GPU else ["eager"]
    parser.add_argument("--modes", nargs="+", choices=MODES, default=default_modes)
    tables = ["steps", "default_batch", "runs"]
    parser.add_argument(
        "--tables", nargs="+", choices=tables, default=tables if ON_GPU else ["steps"]
    )
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error("--steps must be at least 1")
    status, outcome = 0, "not run"
    if ON_GPU and not flags.no_tests:
        tests = [sys.executable, "-m", "pytest", "-n0", "-q", "tests/runs/test_cuda.py"]
        status = subprocess.run(tests, cwd=Path(__file__).parent.parent, check=False).returncode
        outcome = "FAILED" if status else "passed"
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        name, split = load_data(flags.data)
        for table in flags.tables:
            if table == "runs":
                time_whole_runs(name, split)
            else:
                compare_steps(name, split, flags, default_batch=table == "default_batch")
    print(f"\nCUDA tests: {outcome}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
