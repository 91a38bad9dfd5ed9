import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.run_helpers import (
    REPOSITORY_ROOT,
    SMALL_RUN_OPTIONS,
    format_flags,
    read_epoch_rows,
    start_python,
    wait_for_exit,
)
from tests.runs.on_two_processes import CASES, run_cases


def read_command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The results of one process and of ranks 0 and 1, then the two output directories."""
    single_directory = tmp_path_factory.mktemp("one")
    distributed_directory = tmp_path_factory.mktemp("two")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun_flags = (
        f"--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={port}".split()
    )
    script = "-m", "tests.runs.on_two_processes"
    nodes = [
        start_python(
            "-m",
            "torch.distributed.run",
            *torchrun_flags,
            f"--node-rank={rank}",
            *script,
            distributed_directory,
        )
        for rank in (0, 1)
    ]
    for node in nodes:
        wait_for_exit(node)
    return (
        run_cases(single_directory, node_count=1),
        *(torch.load(distributed_directory / f"rank{rank}.pt") for rank in (0, 1)),
        single_directory,
        distributed_directory,
    )


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_single_process_gradients_and_weights(results, case):
    expected, rank_0, rank_1, single_directory, distributed_directory = results
    assert rank_0[case, "is_sharded"] == (case not in ("impgcn-simgcl", "neumf", "ultragcn"))
    assert_close(rank_0[case]["gradients"], expected[case]["gradients"], rtol=1e-7, atol=1e-9)
    assert_close(rank_0[case], rank_1[case], rtol=0, atol=0)
    assert_close(rank_0[case]["weights"], expected[case]["weights"], rtol=1e-5, atol=1e-6)
    assert rank_0[case]["test"] == pytest.approx(expected[case]["test"])
    for actual_row, expected_row in zip(
        read_epoch_rows(distributed_directory / case),
        read_epoch_rows(single_directory / case),
        strict=True,
    ):
        assert actual_row == pytest.approx(expected_row)


def test_distributed_evaluation_handles_uneven_and_empty_partitions(results):
    expected, rank_0, rank_1, *_ = results
    assert rank_0["three users"]["recall@1"] == pytest.approx(1 / 3)
    for case in ("three users", "one user", "filter"):
        assert rank_0[case] == rank_1[case] == pytest.approx(expected[case])


def test_devices_flag_writes_one_directory_and_resumes_after_sigterm_and_sigkill(
    clicks_csv, tmp_path
):
    flags = SMALL_RUN_OPTIONS | {
        "data": clicks_csv,
        "backbone": "mf",
        "epochs": 30,
        "patience": None,
        "refit": True,
    }
    flags |= {"devices": 2, "trainer.accelerator": "cpu"}
    process = start_python(REPOSITORY_ROOT / "train.py", *format_flags(flags), cwd=tmp_path)
    run_directory = tmp_path / "runs/mf-clicks"
    while not (run_directory / "checkpoints/last.ckpt").exists() and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    assert wait_for_exit(process, expected_status=128 + signal.SIGTERM)[1].count("To continue") == 1
    stop_mtime = (run_directory / "checkpoints/last.ckpt").stat().st_mtime_ns
    process = start_python("-m", "arborec", "train", "--resume", run_directory, cwd=tmp_path)
    while (run_directory / "checkpoints/last.ckpt").stat().st_mtime_ns == stop_mtime:
        assert process.poll() is None
        time.sleep(0.01)
    child_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    # Multiprocessing's resource tracker is a child too.
    (rank_1_pid,) = (pid for pid in child_pids if b"--resume" in read_command_line(pid))
    os.kill(int(rank_1_pid), signal.SIGKILL)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode and "Traceback" not in stderr
    assert "another process of this run has ended" in stderr or "terminated with code -9" in stderr

    stdout, stderr = wait_for_exit(
        start_python(
            REPOSITORY_ROOT / "train.py", "--resume", run_directory, "--devices=1", cwd=tmp_path
        )
    )
    assert stdout.count("recall@20") == 1
    assert stderr.count("120 users") == 1
    assert {line.split()[0] for line in stderr.splitlines()} == {"120", "train", "refit"}
    assert list(run_directory.parent.iterdir()) == [run_directory]
    assert [row["epoch"] for row in read_epoch_rows(run_directory)] == list(range(1, 31))
    assert json.loads((run_directory / "metrics.json").read_text())["test"]["recall@20"] > 0.5
