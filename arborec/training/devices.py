"""The processes and devices of a run, and Trainers that use them."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import environments
from lightning_fabric.strategies.launchers import subprocess_script
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelSummary, ProgressBar
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from arborec.callbacks.checkpoints import SafeCheckpointIO
from arborec.errors import ArborecError
from arborec.strategy import ShardedStrategy

# Geometry and the optimiser need float32 weights at least, and float16 overflows on sums.
_PRECISIONS = ("32", "32-true", "bf16-mixed", "64", "64-true")
_LAUNCHED_VARIABLE = "ARBOREC_LAUNCHED"


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Silence Lightning's banners, and its warnings about custom data loaders."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning 2.6 still calls it
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def get_default_accelerator() -> str:
    """Lightning's `auto` would also pick Apple's MPS, which has no float64."""
    return "cuda" if torch.cuda.is_available() else "cpu"


class _ExplicitCheckpointConnector(_CheckpointConnector):
    """Resumes from `ckpt_path` only.

    Under SLURM, Lightning would parse `default_root_dir` as a URL, and load any `hpc_ckpt` in it.
    """

    _hpc_resume_path = None


class Devices:
    """The rank and world size of one run, independent of earlier runs in this process."""

    def __init__(
        self, device_count: int = 1, trainer_options: dict[str, Any] | None = None
    ) -> None:
        self.options: dict[str, Any] = {
            "accelerator": get_default_accelerator(),
            "devices": device_count,
            "num_nodes": 1,
            **(trainer_options or {}),
        }
        if str(self.options.get("precision", 32)) not in _PRECISIONS:
            raise ArborecError(
                f"--trainer.precision {self.options['precision']} is not supported; "
                "use 32-true, bf16-mixed or 64-true"
            )
        if self.options["accelerator"] == "mps":
            raise ArborecError(
                "--trainer.accelerator mps is not supported, as MPS has no float64; use cpu"
            )
        self.world_size = device_count * self.options["num_nodes"]
        if self.world_size > 1 and hasattr(sys, "ps1"):
            raise ArborecError(
                f"{self.world_size} devices need a script for each process to run; in a notebook "
                f"use one device, or run the command: !arborec train --devices {device_count}"
            )
        self._fabric: Fabric | None = None
        trainer = self.create_trainer()  # checks the options
        self.device: torch.device = trainer.strategy.root_device
        self.rank: int = trainer.global_rank

    @property
    def is_redundant_process(self) -> bool:
        """Whether this process repeats a one-device run only because it runs the same script."""
        return (
            self.world_size == 1
            and _LAUNCHED_VARIABLE in os.environ
            and os.environ["LOCAL_RANK"] != "0"
        )

    def launch_processes(self) -> None:
        """Start or join the other ranks, so that they can agree on a directory before any fit."""
        if self.world_size > 1:
            environment = self._get_cluster_environment()
            if environment and not environment.creates_processes_externally:
                os.environ[_LAUNCHED_VARIABLE] = "1"
            device_options = {
                name: self.options[name] for name in ("accelerator", "devices", "num_nodes")
            }
            self._fabric = Fabric(strategy="ddp", plugins=environment, **device_options)
            self._fabric.launch()
            # The launcher logs which rank exited, before it terminates the others.
            logging.getLogger(subprocess_script.__name__).setLevel(logging.INFO)
            self.rank = self._fabric.global_rank
        rank_zero_only.rank = self.rank  # type: ignore[attr-defined]

    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's `value`. The other ranks block until it arrives."""
        return self._fabric.broadcast(value) if self._fabric else value

    @staticmethod
    def is_connection_error(error: RuntimeError) -> bool:
        """gloo reports a disconnected peer as a plain RuntimeError, from its transport."""
        return isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error)

    def join_processes(self) -> None:
        """Join the process group's threads: one that outlives Python aborts the process."""
        if self._fabric:
            self._fabric.barrier()
            gc.collect()  # finished Trainers hold the group in reference cycles

    def create_trainer(self, callbacks: Sequence[Callback] = (), **options: Any) -> Trainer:
        def has_callback(callback_type: type) -> bool:
            return any(isinstance(callback, callback_type) for callback in callbacks)

        defaults: dict[str, Any] = {
            "strategy": ShardedStrategy() if self.world_size > 1 else "auto",
            "logger": False,
            "enable_checkpointing": has_callback(Checkpoint),
            "enable_model_summary": has_callback(ModelSummary),
            "enable_progress_bar": has_callback(ProgressBar),
            "num_sanity_val_steps": 0,
            "use_distributed_sampler": False,
            "inference_mode": False,
            "max_epochs": -1,
        }
        try:
            plugins: list[Any] = [
                SafeCheckpointIO(),
                *filter(None, [self._get_cluster_environment()]),
            ]
            arguments = defaults | self.options | options
            trainer = Trainer(callbacks=list(callbacks), plugins=plugins, **arguments)
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise ArborecError(
                f"Lightning refuses the --devices or --trainer options: {error}"
            ) from None
        trainer._checkpoint_connector = _ExplicitCheckpointConnector(trainer)
        return trainer

    def _get_cluster_environment(self) -> environments.ClusterEnvironment | None:
        """Return the cluster environment, or `None` to let Lightning detect the launcher."""
        slurm = environments.SLURMEnvironment
        if self.world_size > 1 and environments.TorchElasticEnvironment.detect():
            return None
        task_count = int(os.environ["SLURM_NTASKS"]) if slurm.detect() else 1
        if task_count > 1 and task_count == self.world_size:
            environment = slurm(auto_requeue=False)  # the run requeues by its own checkpoint
            environment.validate_settings(self.options["devices"], self.options["num_nodes"])
            return environment
        if task_count > 1 and not torch.distributed.is_initialized():
            raise ArborecError(
                f"SLURM started {task_count} tasks, and this run has {self.world_size} device(s); "
                "start one task for each device, or set --devices and --trainer.num_nodes to match"
            )
        launchers = environments.LSFEnvironment, environments.MPIEnvironment
        if self.world_size > 1 and any(launcher.detect() for launcher in launchers):
            return None
        return environments.LightningEnvironment()
