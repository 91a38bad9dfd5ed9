"""Helpers that start short runs and read their output files."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import torch

REPOSITORY_ROOT = Path(__file__).parent.parent
SMALL_RUN_OPTIONS = {"epochs": 6, "batch_size": 300, "validate_every": 1, "checkpoint_seconds": 0}


def format_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def start_python(*arguments, **options):
    """Start a single-threaded Python child process that can import the test modules."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes | options
    )


def wait_for_exit(process, expected_status=0):
    try:
        stdout, stderr = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == expected_status, stderr
    return stdout, stderr


def load_checkpoint(directory, name="last"):
    return torch.load(Path(directory, "checkpoints", f"{name}.ckpt"), weights_only=True)


def read_epoch_rows(directory):
    """Return the rows of the epoch log, without the timing columns."""
    with Path(directory, "logs/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{k: float(v) for k, v in row.items() if v and "second" not in k} for row in rows]


def drop_timings(metrics):
    return {key: value for key, value in metrics.items() if key != "seconds"}
