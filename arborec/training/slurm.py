"""Requeueing under SLURM. The job runs its command again, and that finds its own run."""

import logging
import os
import subprocess

log = logging.getLogger("arborec")


def job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_restarted() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue() -> None:
    try:
        subprocess.run(["scontrol", "requeue", str(job_id())], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("SLURM did not requeue the job: %s", error)
