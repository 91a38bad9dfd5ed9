"""Time the Python API on graphs of unusual shapes, for which no code was tuned."""

import logging
from argparse import Namespace
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from time import perf_counter
from typing import Any

lazy import numpy as np
lazy import pandas as pd

from benchmarks.measuring import call_in_subprocess, print_table_header, print_table_row
lazy import arborec

# (user count, item count, row count, extra rows of the first user)
SHAPES = {
    "Tiny": (50, 40, 600, 0),
    "Even": (15_000, 10_000, 300_000, 0),
    "Tall": (60_000, 200, 300_000, 0),
    "Wide": (1_000, 100_000, 300_000, 0),
    "Dense": (1_000, 600, 300_000, 0),
    "One huge user": (10_000, 60_000, 200_000, 100_000),
}
_NTCF_SIMGCL = {"backbone": "ntcf", "ssl": "simgcl", "epochs": 2}
RUNS = {
    "LightGCN, 10 epochs": {"backbone": "lightgcn", "epochs": 10},
    "The same with K = 1,000": {"backbone": "lightgcn", "epochs": 10, "k": [20, 1000]},
    "NTCF + SimGCL, 2 epochs": _NTCF_SIMGCL,
    "The same with `bf16-mixed`": _NTCF_SIMGCL | {"trainer": {"precision": "bf16-mixed"}},
    "HRCF, 2 epochs": {"backbone": "hrcf", "epochs": 2},
    "`itemknn`": {"baseline": "itemknn"},
    "`chebycf`": {"baseline": "chebycf"},
}


def benchmark_shapes(flags: Namespace, work_directory: Path) -> None:
    print_table_header("Seconds by the data's shape", "", *SHAPES)
    call_in_subprocess(_print_rows, work_directory)


def _print_rows(work_directory: Path) -> None:
    logging.disable(logging.WARNING)
    with redirect_stderr(StringIO()):
        _time_operations(_generate_interactions(*SHAPES["Tiny"]), work_directory / "warm-up")
        columns = [
            _time_operations(_generate_interactions(*shape), work_directory / name)
            for name, shape in SHAPES.items()
        ]
    for job in columns[0]:
        print_table_row(job, *(f"{column[job]:.1f}" for column in columns))


def _generate_interactions(
    user_count: int, item_count: int, row_count: int, extra_row_count: int
) -> Any:
    random = np.random.default_rng(0)
    base_pairs = random.random((row_count, 2)) ** 2 * [user_count, item_count]
    extra_pairs = random.random((extra_row_count, 2)) * [0, item_count]
    pairs = random.permutation(np.concatenate([base_pairs, extra_pairs])).astype(int)
    return pd.DataFrame(pairs, columns=["user_id", "item_id"])


def _time_operations(frame: Any, directory: Path) -> dict[str, float]:
    seconds = {}

    def time_call(name: str, function: Any, *arguments: Any, **options: Any) -> Any:
        start = perf_counter()
        result = function(*arguments, **options)
        seconds[name] = perf_counter() - start
        return result

    old, new = frame[len(frame) // 20 :], frame[: len(frame) // 20]
    old = {"name": old, "allow": "placeholder_ids"}  # the huge user looks like a guest id
    first, *_ = (
        time_call(name, arborec.train, old, out=directory / str(index), **options)
        for index, (name, options) in enumerate(RUNS.items())
    )
    time_call("`update` of LightGCN by 5%", arborec.update, first, new, out=directory / "updated")
    recommender = first.recommender
    time_call("`recommend` for all", recommender.recommend)
    time_call("The same with reasons", recommender.recommend, explain=True)
    time_call("The same with K = 1,000, without reasons", recommender.recommend, k=1000)
    time_call("`similar` for all", recommender.similar)
    return seconds
