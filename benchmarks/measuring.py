"""Measure the wall time and peak memory of subprocesses, and print Markdown tables."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float
    output: str


def measure_command(*command: Any, **options: Any) -> Measurement:
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([str(word) for word in command], **pipes | options) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed with wait status {status}:\n{output}")
    return Measurement(time.perf_counter() - start, get_peak_gigabytes(usage), output)


def get_peak_gigabytes(usage: Any) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_cli(*arguments: Any) -> Measurement:
    return measure_command(sys.executable, "-m", "arborec", *arguments)


def measure_training(
    work_directory: Path, flags: dict[str, Any]
) -> tuple[Path, dict[str, float], Measurement]:
    """Run `arborec train`. Return the run directory, its `seconds` metrics and the measurement."""
    out = Path(mkdtemp(dir=work_directory))
    measurement = measure_cli(
        "train", f"--out={out}", *(f"--{name}={value}" for name, value in flags.items())
    )
    return out, json.loads((out / "metrics.json").read_text())["seconds"], measurement


def call_in_subprocess(function: Any, *arguments: Any) -> Any:
    """Call `function` in a subprocess, as later children inherit this process's peak memory."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def print_table_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_table_row(*columns)
    print_table_row(*["---"] * len(columns))


def print_table_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
