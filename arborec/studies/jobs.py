"""Executes runs sequentially, or in one process per device. A failed run does not stop the rest."""

import logging
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from arborec.datamodules.datamodule import IN_MEMORY
from arborec.errors import ArborecError, Interrupted
from arborec.settings import Config
from arborec.training.run import train
from arborec.training.run_directory import GROUP_SCORES_FILE, RunDirectory

log = logging.getLogger("arborec")


@dataclass(frozen=True)
class Job:
    directory: Path
    flags: Config
    source: Any

    @property
    def has_begun(self) -> bool:
        return RunDirectory(self.directory).has_begun

    @property
    def is_finished(self) -> bool:
        """A run with a damaged result is resumed, which writes its results again."""
        run = RunDirectory(self.directory)
        return bool(
            run.read_metrics() and run.read_json(GROUP_SCORES_FILE) and run.read_user_scores()
        )


def run_jobs(jobs: list[Job], device_count: int) -> None:
    if device_count > 1 and jobs:
        _run_in_parallel(jobs, device_count)
    else:
        _run_sequentially(jobs)


def _log_job_start(job: Job, job_number: int, job_count: int) -> None:
    log.info("Run %d of %d: %s", job_number, job_count, job.directory.name)


def _run_sequentially(jobs: list[Job]) -> None:
    for job_number, job in enumerate(jobs, 1):
        _log_job_start(job, job_number, len(jobs))
        flags = {key: value for key, value in job.flags.items() if key != "data"}
        wandb_flags: Config = {"wandb.join": False}  # Each run needs its own W&B run.
        try:
            if job.has_begun:
                train(job.source, resume=job.directory.absolute(), **wandb_flags)
            else:
                train(job.source, out=job.directory.absolute(), **flags | wandb_flags)
        except Interrupted, KeyboardInterrupt:
            log.warning("To continue the whole comparison, run the same command again.")
            raise
        except Exception as error:
            is_user_error = isinstance(error, ArborecError | OSError)
            log.error("%s failed: %s", job.directory.name, error, exc_info=not is_user_error)


def _run_in_parallel(jobs: list[Job], device_count: int) -> None:
    if jobs[0].flags["data"] == IN_MEMORY:
        raise ArborecError(
            f"--devices {device_count} needs the data in a file; pass a path, or use devices=1"
        )
    idle_environments, pending_jobs = (
        _build_worker_environments(device_count, jobs[0].flags.get("trainer.accelerator")),
        list(jobs),
    )
    workers: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    with TemporaryDirectory() as temporary_directory:
        try:
            while pending_jobs or workers:
                while pending_jobs and idle_environments:
                    job, environment = pending_jobs.pop(0), idle_environments.pop()
                    _log_job_start(job, len(jobs) - len(pending_jobs), len(jobs))
                    workers[_start_worker(job, environment, Path(temporary_directory))] = (
                        job,
                        environment,
                    )
                time.sleep(0.1)
                for process in [p for p in workers if p.poll() is not None]:
                    job, environment = workers.pop(process)
                    idle_environments.append(environment)
                    process.communicate()  # Closes its stdin pipe.
                    if process.returncode:
                        log.error(
                            "%s failed with exit status %d; see its error above.",
                            job.directory.name,
                            process.returncode,
                        )
        finally:
            for process in workers:
                process.terminate()  # The worker saves a checkpoint on SIGTERM.
            for process in workers:
                process.wait()


def _build_worker_environments(device_count: int, accelerator: str | None) -> list[dict[str, str]]:
    """Return each worker's environment variables: one GPU, and an equal number of threads."""
    thread_variables = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // device_count, 1))}
    if accelerator == "cpu" or not (gpu_count := torch.cuda.device_count()):
        return [thread_variables] * device_count
    if device_count > gpu_count:
        raise ArborecError(
            f"--devices {device_count}: there are {gpu_count} GPUs; "
            f"pass at most --devices {gpu_count}"
        )
    visible_gpus = os.environ.get(
        "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))
    ).split(",")
    return [thread_variables | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible_gpus[:device_count]]


def _start_worker(
    job: Job, environment: dict[str, str], temporary_directory: Path
) -> subprocess.Popen[bytes]:
    config_path = temporary_directory / f"{job.directory.name}.yaml"
    config_path.write_text(yaml.safe_dump(job.flags))
    arguments = (
        [f"--resume={job.directory.absolute()}"]
        if job.has_begun
        else [f"--config={config_path}", f"--out={job.directory.absolute()}"]
    )
    command = [sys.executable, "-m", "arborec.cli.worker", *arguments]
    # Several progress bars would overwrite each other, so rich is told that there is no terminal.
    variables = os.environ | environment | {"TTY_COMPATIBLE": "0"}
    return subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
