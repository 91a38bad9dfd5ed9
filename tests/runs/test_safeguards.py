"""Guards against wrong results, lost work and concurrent writers."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import arborec
from arborec import memory
from arborec.errors import ArborecError, Interrupted
from arborec.files import create_new_file, lock_directory, write_atomically
from arborec.training import memory as estimate
from arborec.training.devices import Devices
from tests.run_helpers import (
    REPOSITORY_ROOT,
    SMALL_RUN_OPTIONS,
    drop_timings,
    format_flags,
    start_python,
    wait_for_exit,
)
from tests.runs.test_resuming import ActionAtStep, assert_same_run


@pytest.mark.parametrize("backbone", ["ntcf", "lightgcn"])
def test_train_raises_error_and_saves_no_model_on_score_overflow(train_small_model, backbone):
    with pytest.raises(ArborecError, match="no longer finite"):
        train_small_model(backbone=backbone, lr=1e30, epochs=1, batch_size=100_000, out="a")
    assert not Path("a/model").exists() and not Path("a/metrics.json").exists()


def test_second_writer_fails_with_process_id_of_first(train_small_model, run_cli, clicks_csv):
    train_small_model(out="a", epochs=1)
    data = "--data", clicks_csv
    second_writers = {
        "a": ["train", "--resume", "a"],
        "b": ["train", *data, "--out", "b"],
        "c": ["compare", *data, "--out", "c"],
        "d": ["tune", *data, "--out", "d"],
    }
    for target, arguments in second_writers.items():
        with lock_directory(Path(target)):
            status, _, err = run_cli(*arguments)
        assert status == 2 and f"{target} is being written by process {os.getpid()}" in err
    with create_new_file(Path("page.html")) as temporary_path:
        temporary_path.write_text("first")
        assert "is being written" in run_cli("report", "a", "--out", "page.html")[2]
    assert sorted(path.name for path in Path().iterdir()) == ["a", "page.html"]


def test_concurrent_atomic_writes_use_separate_temporary_files(tmp_path):
    with write_atomically(tmp_path / "a") as first:
        first.write_text("first")
        with write_atomically(tmp_path / "a") as second:
            second.write_text("second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_train_rejects_model_over_memory_limit_before_building(run_cli, monkeypatch, clicks_csv):
    monkeypatch.setattr(estimate, "get_host_memory_limit", lambda: 0.52e9)
    monkeypatch.setattr("arborec.config.run.RunConfig.build_model", None)
    large_model_flags = "--backbone.dim", 8192, "--trainer.precision", "64-true"
    status, _, err = run_cli("train", "--data", clicks_csv, *large_model_flags)
    assert status == 2 and "0.6 GB" in err and "--backbone.dim" in err
    assert not list(Path().iterdir())


def test_memory_estimate_includes_layers_and_extra_passes(train_small_model, monkeypatch):
    monkeypatch.setattr(estimate, "get_host_memory_limit", lambda: 0.505e9)
    train_small_model(backbone={"name": "lightgcn", "dim": 128}, epochs=1)
    with pytest.raises(ArborecError, match="GB"):
        train_small_model(backbone={"name": "ntcf", "dim": 128}, ssl="simgcl")


def test_host_memory_limit_is_minimum_of_ancestor_cgroups_and_rlimit(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("123456\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", tmp_path / "own")
    assert memory.get_host_memory_limit() == 123456
    monkeypatch.setattr("resource.getrlimit", lambda resource_id: (1000, -1))
    assert memory.get_host_memory_limit() == 1000


def test_train_reports_out_of_memory_as_arborec_error(train_small_model):
    with pytest.raises(ArborecError, match="ran out of memory"):
        train_small_model(callbacks=[ActionAtStep(2, lambda _: torch.empty(1 << 60))])


@pytest.mark.parametrize("name", ["untrusted.helper.Net", "untrusted.helper:Net"])
def test_code_in_run_directory_is_never_imported(train_small_model, run_cli, name):
    train_small_model(out="untrusted", epochs=1)
    Path("untrusted/helper.py").write_text("open('ran', 'w')")
    config = Path("untrusted/config.yaml")
    config.write_text(config.read_text().replace("backbone: ntcf", f"backbone: {name}"))
    for flags in (["--resume", "untrusted"], ["--config", config]):
        assert "never imports code" in run_cli("train", *flags)[2]
    saved = torch.load(path := "untrusted/checkpoints/best.ckpt")
    saved["hyper_parameters"]["backbone"] = name
    torch.save(saved, path)
    with pytest.raises(ArborecError, match="never imports code"):
        arborec.ArborecModule.load_from_checkpoint(path)
    assert not Path("ran").exists()


@pytest.fixture
def mock_slurm(monkeypatch, tmp_path):
    """Mock a SLURM job with one task, whose `scontrol` only records its arguments."""
    scontrol = tmp_path / "bin/scontrol"
    scontrol.parent.mkdir()
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/called"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{scontrol.parent}{os.pathsep}{os.environ['PATH']}")
    for name, value in dict(JOB_ID=41, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0).items():  # noqa: C408
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    return monkeypatch


@pytest.mark.parametrize("out", [{"out": "a"}, {}], ids=["named", "numbered"])
def test_requeued_slurm_job_resumes_only_its_own_run(train_small_model, mock_slurm, out):
    uninterrupted = train_small_model(out="straight")
    with pytest.raises(Interrupted):
        train_small_model(
            callbacks=[ActionAtStep(10, lambda _: signal.raise_signal(signal.SIGUSR1))], **out
        )
    assert Path("called").read_text() == "requeue 41\n" and not list(Path().rglob("hpc_*"))
    mock_slurm.setenv("SLURM_RESTART_COUNT", "1")
    resumed = train_small_model(callbacks=[steps := ActionAtStep(0)], **out)
    assert steps.remaining_steps == 10 - 24
    assert_same_run(uninterrupted, resumed)
    mock_slurm.setenv("SLURM_JOB_ID", "42")
    with pytest.raises(ArborecError, match="already exists"):
        train_small_model(out=resumed.folder)


def test_train_ignores_hpc_checkpoint_in_working_directory(train_small_model, mock_slurm):
    expected = train_small_model(seed=1)
    (train_small_model().folder / "checkpoints/last.ckpt").rename("hpc_ckpt_1.ckpt")
    assert drop_timings(train_small_model(seed=1).metrics) == drop_timings(expected.metrics)


def test_devices_reject_mismatched_slurm_task_count(mock_slurm):
    environment = Devices(2, {"accelerator": "cpu"}).create_trainer().strategy.cluster_environment
    assert environment.world_size() == 2 and not environment.creates_processes_externally
    mock_slurm.setenv("SLURM_NTASKS", "4")
    for devices in (1, 2):
        with pytest.raises(ArborecError, match=f"4 tasks, and this run has {devices}"):
            Devices(devices, {"accelerator": "cpu"})


def test_devices_reject_multiple_devices_in_notebook(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with pytest.raises(ArborecError, match="need a script"):
        Devices(2)


def test_train_finishes_after_output_pipes_close(clicks_csv, tmp_path):
    flags = format_flags(
        SMALL_RUN_OPTIONS | {"data": clicks_csv, "out": "a", "backbone": "mf", "refit": True}
    )
    process = start_python(REPOSITORY_ROOT / "train.py", *flags, cwd=tmp_path)
    process.stderr.readline()
    process.stderr.close()
    process.stdout.close()
    assert process.wait(100) == 0 and (tmp_path / "a/metrics.json").exists()


def test_resumed_run_total_seconds_include_earlier_processes(train_small_model):
    with pytest.raises(Interrupted):
        train_small_model(
            out="a", callbacks=[ActionAtStep(2, lambda _: time.sleep(1)), ActionAtStep(22)]
        )
    seconds = arborec.train(resume="a").metrics["seconds"]
    assert seconds["total"] > seconds["fit"] > 1


@pytest.mark.parametrize("flags", [{}, {"refit": True, "data.split": "random_80_20"}])
def test_train_reports_scores_of_popularity_baseline(train_small_model, run_cli, clicks_csv, flags):
    flags = flags | {"metrics": "map gini coverage popularity"}
    actual = train_small_model(**flags, epochs=1).metrics["popularity"]
    expected = arborec.train(clicks_csv, baseline="popularity", **flags).metrics["test"]
    assert actual == pytest.approx(expected)
    untrained = "--backbone", "mf", "--epochs", 1, "--lr", 1e-9, "--out", "a"
    out = run_cli("train", "--data", clicks_csv, *untrained)[1]
    assert f"{json.loads(Path('a/metrics.json').read_text())['popularity']['ndcg@10']:.4f}" in out


def test_sweep_ignores_options_of_other_components(train_small_model, monkeypatch):
    assert (
        "ssl.weight" not in train_small_model(ssl={"name": "none", "weight": 0.05}, epochs=1).config
    )
    with pytest.raises(ArborecError, match=r"--ssl\.eps"):
        train_small_model(ssl={"name": "nlgcl", "eps": 0.2})
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    run = train_small_model(
        ssl={"name": "nlgcl", "eps": 0.2, "weight": 1e-6}, epochs=1, monitor="MRR@10"
    )
    assert (run.config["ssl.weight"], run.config["monitor"]) == (1e-6, "mrr@10")


def test_single_device_run_after_distributed_run_uses_all_rows(
    train_small_model, clicks_csv, tmp_path
):
    flags = SMALL_RUN_OPTIONS | {
        "data": str(clicks_csv),
        "backbone": "mf",
        "trainer": {"accelerator": "cpu"},
    }
    lines = [f"arborec.train(devices={n}, out='on{n}', **{flags})" for n in (2, 1)]
    Path("both.py").write_text("\n".join(["import tests, arborec", *lines]))
    wait_for_exit(start_python("both.py"))
    after = json.loads(Path("on1/metrics.json").read_text())
    assert drop_timings(after) == drop_timings(train_small_model(**flags).metrics)
