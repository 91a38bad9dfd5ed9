"""Step time, traffic and memory of two processes against one, with one core per process."""

import json
import os
import resource
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import mkdtemp

lazy from pytorch_lightning import Callback

from benchmarks.measuring import (
    call_in_subprocess,
    get_peak_gigabytes,
    measure_command,
    print_table_header,
    print_table_row,
)
from benchmarks.synthetic import write_csv
lazy import arborec
lazy from arborec.distributed.collectives import TrafficCounter

METHODS = ["lightgcn", "lightgcn+simgcl", "hrcf", "ngcf", "ntcf+simgcl"]


def benchmark_device_steps(flags: Namespace, work_directory: Path) -> None:
    columns = "Method", "One (ms)", "Two (ms)", "Ratio", "Sent by each (MB)"
    print_table_header(f"Devices on {Path(flags.data).name}: a step", *columns)
    for method in flags.divided or METHODS:
        (one, _), (two, _) = (
            _measure_run(work_directory, flags.data, method, n, epochs=5) for n in (1, 2)
        )
        times = (f"{1000 * run['step']:.0f}" for run in (one, two))
        print_table_row(
            method, *times, f"{one['step'] / two['step']:.2f}x", f"{two['sent'] / 1e6:.1f}"
        )


def benchmark_device_memory(flags: Namespace, work_directory: Path) -> None:
    row_count = flags.millions[-1] * 10**6
    call_in_subprocess(
        write_csv, path := work_directory / "ratings", row_count, 12, 60, flags.test_rows
    )
    import_gigabytes = measure_command(
        sys.executable, "-c", "import arborec.training.run"
    ).gigabytes
    title = f"Devices on {row_count:,} interactions: a process's peak above the imports"
    print_table_header(title, "Method", "Until", "One (GB)", "Two (GB)", "Share")
    for method in flags.divided or METHODS:
        runs = [_measure_run(work_directory, path, method, n, 1, steps=2) for n in (1, 2)]
        peaks = {"the end of training": [run["peak"] for run, _ in runs]}
        peaks["the end of the command"] = [peak for _, peak in runs]
        for stage, stage_peaks in peaks.items():
            one, two = (peak - import_gigabytes for peak in stage_peaks)
            print_table_row(method, stage, f"{one:.2f}", f"{two:.2f}", f"{two / one:.0%}")


def _measure_run(
    work_directory, data, method, process_count, epochs, steps=1.0
) -> tuple[dict[str, float], float]:
    """Return rank 0's measurements and peak GB. It writes the outputs, so its peak is highest."""
    backbone, _, ssl = method.partition("+")
    options = {"data": str(data), "backbone": backbone, "ssl": ssl or "none", "epochs": epochs}
    options |= {"devices": process_count, "out": mkdtemp(dir=work_directory), "valid_users": 500}
    options |= {"validate_every": epochs, "trainer": {"limit_train_batches": steps}}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    measurement = measure_command(
        sys.executable, "-m", "benchmarks.devices", json.dumps(options), env=environment
    )
    return json.loads(Path(options["out"], "measured.json").read_text()), measurement.gigabytes


def _train_and_measure(options: dict) -> None:
    class ResourceMonitor(Callback):
        def on_train_batch_start(self, *_):
            self.sent_before_step = TrafficCounter.sent_bytes

        def on_train_batch_end(self, *_):
            self.sent = TrafficCounter.sent_bytes - self.sent_before_step

        def on_train_end(self, *_):
            self.peak = get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF))

    run = arborec.train(callbacks=[monitor := ResourceMonitor()], **options)
    if run.rank == 0:
        measured = {
            "step": run.metrics["seconds"]["step"],
            "sent": monitor.sent,
            "peak": monitor.peak,
        }
        (run.folder / "measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    _train_and_measure(json.loads(sys.argv[1]))
