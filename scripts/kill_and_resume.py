"""Kill training at random times, resume it, and compare the result with an uninterrupted run's.

python scripts/kill_and_resume.py [flags of `arborec train`]
"""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

KILL_COUNT = 20
DEFAULT_FLAGS = "--backbone ntcf --ssl simgcl --backbone.dim 16 --ssl.rows 128 --epochs 30 --refit"


def start_training(out: Path) -> subprocess.Popen:
    flags = ["--out", out, "--checkpoint_seconds", "0", *(sys.argv[1:] or DEFAULT_FLAGS.split())]
    arguments = ["--resume", out] if (out / "config.yaml").exists() else flags
    command = [sys.executable, "-m", "arborec", "train", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    process.stderr.readline()  # Wait until the data is loaded.
    return process


def read_result(out: Path) -> tuple[dict, bytes]:
    metrics = json.loads((out / "metrics.json").read_text())
    return metrics | {"seconds": None}, next(out.glob("model/*.safetensors")).read_bytes()


def main(temporary_directory: Path) -> None:
    process, started = start_training(temporary_directory / "uninterrupted"), time.perf_counter()
    process.communicate()
    duration, expected = (
        time.perf_counter() - started,
        read_result(temporary_directory / "uninterrupted"),
    )
    kill_count = run_count = 0
    while kill_count < KILL_COUNT:
        out = temporary_directory / f"killed-{run_count}"
        while True:
            process, kill_signal = (
                start_training(out),
                random.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]),
            )
            try:
                process.wait(random.uniform(0, duration / 3) if kill_count < KILL_COUNT else None)
            except subprocess.TimeoutExpired:
                process.send_signal(kill_signal)
                kill_count += 1
                print(f"kill {kill_count}: {kill_signal.name}", flush=True)
            stderr = process.communicate()[1].decode()
            if process.returncode == 0:
                break
            if process.returncode not in (-kill_signal, 128 + kill_signal):
                sys.exit(stderr)
        if read_result(out) != expected:
            sys.exit(f"after {kill_count} kills, {out} differs from the uninterrupted run")
        run_count += 1
    print(f"{kill_count} kills over {run_count} run(s): metrics and weights are unchanged")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
