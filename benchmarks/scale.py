"""Time and memory of a default run by data size, and the time breakdown of a small run."""

import csv
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import (
    call_in_subprocess,
    measure_cli,
    measure_training,
    print_table_header,
    print_table_row,
)
from benchmarks.synthetic import write_csv
lazy from arborec import Recommender
lazy from arborec.config.run import RunConfig
lazy from arborec.datamodules.datamodule import InteractionDataModule
lazy from arborec.kernels.memory import keep_freed_memory
lazy from arborec.training.run_directory import RunDirectory


def benchmark_scale(flags: Namespace, work_directory: Path) -> None:
    print_table_header(
        "Scale",
        "Interactions",
        "Nodes",
        "Method",
        "Epoch (s)",
        "Test (s)",
        "Peak (GB)",
        "One list (s)",
        "Peak (GB)",
    )
    for millions in flags.millions:
        row_count = millions * 10**6
        call_in_subprocess(
            write_csv,
            path := work_directory / "ratings",
            row_count,
            *flags.rows_per,
            flags.test_rows,
        )
        method = {"backbone": flags.backbone, "ssl": flags.ssl}
        run, seconds, training = measure_training(
            work_directory, {"data": path, "epochs": 1} | method
        )
        (epoch,) = _read_epoch_metrics(run)
        recommending = measure_cli(
            "recommend", run, "--user", call_in_subprocess(_get_first_user_id, run)
        )
        print_table_row(
            f"{row_count:,}",
            f"{sum(row_count // degree for degree in flags.rows_per):,}",
            " + ".join(method.values()),
            f"{epoch['seconds/elapsed'] - epoch['seconds/valid']:.1f}",
            f"{seconds['test']:.1f}",
            f"{training.gigabytes:.1f}",
            f"{recommending.seconds:.1f}",
            f"{recommending.gigabytes:.1f}",
        )


def benchmark_tall_graph(flags: Namespace, work_directory: Path) -> None:
    print_table_header("NTCF on up to 500,000 users and 200 items", "Epoch (s)", "Peak (GB)")
    call_in_subprocess(
        write_csv, path := work_directory / "ratings", 2 * 10**6, 4, 10**4, flags.test_rows
    )
    run, _, training = measure_training(
        work_directory, {"data": path, "epochs": 2, "backbone": "ntcf"}
    )
    first_epoch = _read_epoch_metrics(run)[0]
    print_table_row(
        f"{first_epoch['seconds/elapsed'] - first_epoch.get('seconds/valid', 0):.1f}",
        f"{training.gigabytes:.2f}",
    )


def _get_first_user_id(run: Path) -> str:
    return Recommender.load(run).model.users["id"][0].as_py()


def benchmark_overhead(flags: Namespace, work_directory: Path) -> None:
    print_table_header(
        "A default run on grocery",
        "Method",
        "Command (s)",
        "Fit (s)",
        "Validation",
        "Lightning and logs",
    )
    for backbone, ssl in (("ntcf", "simgcl"), ("ntcf", "none"), ("lightgcn", "none")):
        run, seconds, training = measure_training(
            work_directory, {"backbone": backbone, "ssl": ssl}
        )
        epochs = _read_epoch_metrics(run)
        validation = sum(epoch.get("seconds/valid", 0) for epoch in epochs)
        loop_seconds = call_in_subprocess(_time_reference_loop, run, len(epochs))
        fractions = (
            f"{duration / seconds['fit']:.0%}"
            for duration in (validation, seconds["fit"] - validation - loop_seconds)
        )
        print_table_row(
            f"{backbone} + {ssl}", f"{training.seconds:.0f}", f"{seconds['fit']:.1f}", *fractions
        )


def _read_epoch_metrics(run: Path) -> list[dict[str, float]]:
    with (run / "logs/metrics.csv").open() as file:
        return [{k: float(v) for k, v in line.items() if v} for line in csv.DictReader(file)]


def _time_reference_loop(run: Path, epoch_count: int) -> float:
    """Return the seconds that the run's steps take in a loop without Lightning."""
    keep_freed_memory()
    config = RunConfig.parse(RunDirectory(run).read_config())
    data = InteractionDataModule(
        batch_size=config.training.batch_size, sampler=config.training.sampler
    )
    model, batches = config.build_model(data.graph), data.train_dataloader()
    optimizer = model.optimizer(**config.training.optimizer_options)
    start = time.perf_counter()
    for _ in range(epoch_count):
        for step in batches:
            optimizer.zero_grad()
            sum(model(step.batch).values()).backward()
            optimizer.step()
    return time.perf_counter() - start
