"""`arborec data` on a CSV file with text ids: read, filter and split."""

from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import (
    call_in_subprocess,
    measure_cli,
    print_table_header,
    print_table_row,
)
from benchmarks.synthetic import write_csv

FILTERS = ["--data.min_rating", "2", "--data.core", "5"]


def benchmark_loading(flags: Namespace, work_directory: Path) -> None:
    print_table_header("Loading", "Rows", "File (MB)", "Split", "s", "Peak (GB)")
    for row_count in (1_000_000, 10_000_000):
        call_in_subprocess(write_csv, path := work_directory / "ratings.csv", row_count, 10, 50)
        for split in ("random", "user_time"):
            measurement = measure_cli("data", path, "--json", *FILTERS, "--data.split", split)
            megabytes = path.stat().st_size // 10**6
            print_table_row(
                f"{row_count:,}",
                megabytes,
                split,
                f"{measurement.seconds:.1f}",
                f"{measurement.gigabytes:.2f}",
            )
