"""Ranking time, request latency and startup time, for LightGCN and for an ensemble."""

import statistics
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.csv
lazy import torch

from benchmarks.measuring import (
    call_in_subprocess,
    measure_cli,
    measure_command,
    measure_training,
    print_table_header,
    print_table_row,
)
from benchmarks.synthetic import write_csv
from benchmarks.training_loop import measure_milliseconds
lazy from arborec import Recommender
lazy from arborec.kernels import linear
lazy from arborec.kernels.memory import keep_freed_memory
lazy from arborec.serving.scorers import Embeddings, Ensemble, GraphFilter
lazy from arborec.serving.store import SavedModel

RECBOLE_RANKING = Path(__file__).parent / "peers/recbole_ranking.py"


def benchmark_serving(flags: Namespace, work_directory: Path) -> None:
    print_table_header(
        f"Ranking and recommending on {Path(flags.data).name}", "Job", "Time", "Peak (GB)"
    )
    run, seconds, _ = measure_training(
        work_directory, {"data": flags.data, "backbone": "lightgcn", "epochs": 3}
    )
    print_table_row(
        "The test of `train`: all items for all users, K up to 50", f"{seconds['test']:.2f} s", ""
    )
    product_seconds = call_in_subprocess(_time_score_product, run)
    print_table_row(
        "Its product alone",
        f"{product_seconds:.2f} s (the test takes {seconds['test'] / product_seconds:.2f}x)",
        "",
    )
    if flags.recbole:
        measure_cli("data", flags.data, "--out", split := work_directory / "split")
        measurement = measure_command(flags.recbole, RECBOLE_RANKING, split, cwd=work_directory)
        recbole_seconds = float(measurement.output.split()[-1])
        ratio = f"{recbole_seconds:.2f} s ({recbole_seconds / seconds['test']:.1f}x)"
        print_table_row("The same in RecBole", ratio, f"{measurement.gigabytes:.2f}")
    user = _print_latency_rows("One user", run)
    commands = {
        "recommend RUN --user ID": ["recommend", run, "--user", user],
        "recommend RUN --all -k 20": [
            "recommend",
            run,
            "--all",
            "-k",
            20,
            "--out",
            work_directory / "a.csv",
        ],
        "evaluate RUN": ["evaluate", run],
        "--help": ["--help"],
        "train --help": ["train", "--help"],
    }
    for name, arguments in commands.items():
        measurement = measure_cli(*arguments)
        print_table_row(
            f"`arborec {name}`", f"{measurement.seconds:.2f} s", f"{measurement.gigabytes:.2f}"
        )

    call_in_subprocess(_save_ensemble, run, ensemble := work_directory / "blend")
    megabytes = sum(file.stat().st_size for file in ensemble.iterdir()) / 1e6
    _print_latency_rows(f"A blend of {megabytes:.0f} MB: one user", ensemble)
    measurement = measure_cli(
        "recommend", ensemble, "--all", "-k", 20, "--out", work_directory / "b.csv"
    )
    print_table_row(
        "The same blend: `--all -k 20`",
        f"{measurement.seconds:.2f} s",
        f"{measurement.gigabytes:.2f}",
    )


def _time_score_product(run: Path) -> float:
    """Return the seconds for the (users, items) score product, at the fastest block size."""
    keep_freed_memory()
    scorer = Recommender.load(run).model.scorer
    users, items = torch.tensor(scorer.users), torch.tensor(scorer.items)

    def multiply_blocks(block_size: int) -> None:
        for block in users.split(block_size):
            linear(items, block)

    return (
        min(measure_milliseconds(partial(multiply_blocks, size), 1) for size in (128, 192)) / 1000
    )


def benchmark_nightly(flags: Namespace, work_directory: Path) -> None:
    """Time the nightly batch commands on --data, with a LightGCN model."""
    _print_nightly_table(flags.data, Path(flags.data).name, work_directory)


def benchmark_nightly_at_scale(flags: Namespace, work_directory: Path) -> None:
    """Time the nightly commands on max(--millions) million rows: 50 per user, 200 per item."""
    millions = max(flags.millions)
    call_in_subprocess(
        write_csv, data := work_directory / "data", millions * 10**6, 50, 200, flags.test_rows
    )
    _print_nightly_table(data, f"{millions} million synthetic rows", work_directory)


def _print_nightly_table(data: Path | str, name: str, work_directory: Path) -> None:
    print_table_header(f"Nightly jobs on {name}", "Job", "Time", "Peak (GB)")
    run, _, _ = measure_training(
        work_directory, {"data": data, "backbone": "lightgcn", "epochs": 1}
    )
    user, item = call_in_subprocess(_write_new_rows, run, week := work_directory / "week.csv")
    out = "--out", work_directory / "lists.parquet", "--replace"
    commands = {
        "recommend RUN --user ID --explain": ["--user", user, "--explain"],
        "recommend RUN --user ID --history ITEM": ["--user", user, "--history", item],
        "recommend RUN --user ID --buy_again": ["--user", user, "--buy_again"],
        "recommend RUN --all": ["--all", *out],
        "recommend RUN --all --explain": ["--all", "--explain", *out],
        "recommend RUN --all --buy_again": ["--all", "--buy_again", *out],
        "recommend RUN --similar_all": ["--similar_all", *out],
        "update RUN FILE": [week, "--data.rating=ignore", "--out", work_directory / "updated"],
    }
    for command, arguments in commands.items():
        measurement = measure_cli(command.split()[0], run, *arguments)
        print_table_row(
            f"`arborec {command}`", f"{measurement.seconds:.2f} s", f"{measurement.gigabytes:.2f}"
        )
    _print_latency_rows("One user", run)


def _print_latency_rows(job: str, run: Path) -> str:
    """Print the request latency with and without `explain`, and return a known user id."""
    user, seconds = call_in_subprocess(_measure_request_latency, run, False)
    print_table_row(f"{job}, once loaded", f"{1000 * seconds:.2f} ms", "")
    print_table_row(
        "The same, explained",
        f"{1000 * call_in_subprocess(_measure_request_latency, run, True)[1]:.2f} ms",
        "",
    )
    return user


def _write_new_rows(run: Path, file: Path) -> tuple[str, str]:
    """Write 5% more rows to `file`, sampled by degree. Return one user id and one item id."""
    model, rng = SavedModel.read(run), np.random.default_rng(0)
    users, items = (rng.choice(side, len(side) // 20) for side in model.fitted.nonzero())
    rows = {"user_id": model.users["id"].take(users), "item_id": model.items["id"].take(items)}
    if model.counts_by_split and (times := model.counts_by_split["train"].last_times) is not None:
        rows["timestamp"] = np.full(len(users), int(times.max()) + 1)
    pyarrow.csv.write_csv(pa.table(rows), file)
    return rows["user_id"][0].as_py(), rows["item_id"][0].as_py()


def _measure_request_latency(run: Path, explain: bool) -> tuple[str, float]:
    recommender, seconds = Recommender.load(run), []
    users = recommender.model.users["id"][: recommender.model.fitted.shape[0]].to_pylist()
    for user in users[:: len(users) // 300 + 1]:
        start = time.perf_counter()
        recommender.recommend(user, explain=explain)
        seconds.append(time.perf_counter() - start)
    return users[0], statistics.median(seconds)


def _save_ensemble(run: Path, out: Path) -> None:
    """Save a rank-512 graph filter and two embedding tables of width 256, with random values."""
    model, rng = SavedModel.read(run), np.random.default_rng(0)
    user_count, item_count = model.fitted.shape
    members = [GraphFilter(0.4, [1.0], 0.2, rng.standard_normal((item_count, 512), np.float32))]
    for _ in range(2):
        embeddings = rng.standard_normal((user_count + item_count, 256), np.float32)
        members.append(Embeddings("dot", embeddings[:user_count], embeddings[user_count:]))
    replace(model, scorer=Ensemble(members, [0.5, 0.25, 0.25])).write(out)
