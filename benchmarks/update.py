"""An update against a fresh fit: `python -m benchmarks.update DATA [METHOD ...] [--nights N]`.

The rows up to `--end` are split by time, and the last 10% are held out. A run is fitted on
the earliest 95% of the rest and updated with the latest 5%; a fresh run is fitted on all of it.
"""

import argparse
import logging
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

import arborec
from arborec.datamodules.load import load_split
from arborec.datamodules.options import SPLIT_NAMES
from arborec.training.run import Run

METHODS: dict[str, Callable[..., Run]] = {
    "lightgcn": lambda data, **run: arborec.train(data, backbone="lightgcn", ssl="none", **run),
    "simgcl": lambda data, **run: arborec.train(data, backbone="lightgcn", ssl="simgcl", **run),
    "ease": lambda data, **run: arborec.train(data, baseline="ease", **run),
    "auto": lambda data, **run: arborec.auto(data, **run),
}


def load_rows_by_time(source: str) -> pa.Table:
    split = load_split(source)
    counts, times = split.count_interactions(*SPLIT_NAMES)
    users, items = counts.nonzero()
    columns = {"user": split.user_ids.take(users), "item": split.item_ids.take(items)}
    return pa.table(columns | {"time": times}).sort_by("time")


def compute_recall(run: Run, known: pa.Table, later: pa.Table) -> float:
    """Return the mean Recall@20 of the users in `known`. Users unknown to `run` score 0."""
    targets: dict[str, set[str]] = {}
    users = set(known["user"].to_pylist())
    for row in later.to_pylist():
        if row["user"] in users:
            targets.setdefault(row["user"], set()).add(row["item"])
    served = targets.keys() & set(run.recommender.model.users["id"].to_pylist())
    recommendations = run.recommender.recommend(sorted(served), 20).to_pylist()
    contributions = (
        (row["item"] in targets[row["user"]]) / len(targets[row["user"]]) for row in recommendations
    )
    return sum(contributions) / len(targets)


def time_call(function: Callable[..., Run], *arguments: Any, **options: Any) -> tuple[Run, float]:
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("methods", nargs="*", default=["lightgcn"], help=", ".join(METHODS))
    parser.add_argument("--end", type=float, default=1.0, help="the fraction of the rows to use")
    parser.add_argument("--nights", type=int, default=1, help="updates to divide the 5%% between")
    parser.add_argument("--seeds", type=int, default=1)
    flags = parser.parse_args()
    logging.getLogger("arborec").setLevel(logging.ERROR)
    rows = load_rows_by_time(flags.data)
    rows = rows[: int(flags.end * len(rows))]
    known, later = rows[: int(0.9 * len(rows))], rows[int(0.9 * len(rows)) :]
    boundaries = (np.linspace(0.95, 1, flags.nights + 1) * len(known)).astype(int)
    print("method, seed: recall@20 of old, updated, fresh; CPU seconds of an update, a fresh fit")
    for name in flags.methods:
        for seed in range(flags.seeds):
            with TemporaryDirectory() as temporary_directory:
                fit, directory, options = (
                    METHODS[name],
                    Path(temporary_directory),
                    {"final": True, "seed": seed},
                )
                old = updated = fit(known[: boundaries[0]], out=directory / "old", **options)
                for start, end in pairwise(boundaries):
                    new, out = known[start:end], directory / str(end)
                    updated, update_seconds = time_call(arborec.update, updated, new, out=out)
                fresh, fit_seconds = time_call(fit, known, out=directory / "fresh", **options)
                scores = [compute_recall(run, known, later) for run in (old, updated, fresh)]
                print(
                    "{}, {}: {:.4f}, {:.4f}, {:.4f}".format(name, seed, *scores),
                    f"({scores[1] / scores[2]:.1%});",
                    f"{update_seconds:.2f}, {fit_seconds:.2f} ({update_seconds / fit_seconds:.0%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
