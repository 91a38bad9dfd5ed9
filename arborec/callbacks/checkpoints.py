"""Atomic checkpoints, saved periodically and when a signal stops training."""

import os
import signal
import threading
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from arborec.checkpoints import read_checkpoint
from arborec.errors import Interrupted
from arborec.files import write_atomically

# Polling the other ranks for a signal synchronizes the GPU with the host.
_SIGNAL_POLL_INTERVAL = 16


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and reads tensors and plain values only."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """`storage_options` holds extra entries for the checkpoint."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as stream:
            try:
                torch.save(checkpoint | (storage_options or {}), stream)
            except RuntimeError as error:  # PyTorch reports a full disk as an internal error
                raise (error.__context__ or error) from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class PeriodicCheckpoint(Checkpoint):
    """Saves at an epoch's end every `interval_seconds`, after the last epoch, and on a signal.

    One file holds all state, the best weights included, so it is always consistent.
    """

    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = path, interval_seconds
        self._next_save_time = -1.0
        self._signal_number, self._saved_for_signal = 0, False
        self._previous_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning polls the other ranks for SIGTERM in every step, which synchronizes the GPU.
        # The handlers below replace Lightning's, and `_save_if_requested` polls less often.
        vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
        if threading.current_thread() is threading.main_thread():
            # SLURM can send SIGUSR1 ahead of a job's time limit.
            slurm_signals = [signal.SIGUSR1] if "SLURM_JOB_ID" in os.environ else []
            for signal_number in (signal.SIGINT, signal.SIGTERM, *slurm_signals):
                self._previous_handlers[signal_number] = signal.signal(
                    signal_number, self._record_signal
                )

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, step: Any, batch_index: int
    ) -> None:
        gradients_applied = (batch_index + 1) % trainer.accumulate_grad_batches == 0
        should_poll = trainer.world_size == 1 or (batch_index + 1) % _SIGNAL_POLL_INTERVAL == 0
        if gradients_applied and should_poll and batch_index + 1 < trainer.num_training_batches:
            self._save_if_requested(trainer, is_due=False)
            if self._saved_for_signal:
                raise Interrupted(self._signal_number)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs or trainer.should_stop
        self._save_if_requested(
            trainer, is_due=is_last_epoch or monotonic() >= self._next_save_time
        )
        # Raising here would skip this epoch's logging, so `on_train_end` raises.
        trainer.should_stop |= self._saved_for_signal

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._restore_handlers()
        if self._signal_number:
            raise Interrupted(self._signal_number)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._restore_handlers()

    def _save_if_requested(self, trainer: Trainer, is_due: bool) -> None:
        signal_number = self._signal_number
        if trainer.world_size > 1:  # the ranks' signals and clocks can differ
            requests = torch.tensor([signal_number, is_due], device=trainer.strategy.root_device)
            signal_number, is_due = trainer.strategy.reduce(requests, reduce_op="max").tolist()
        if is_due or signal_number:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._next_save_time = monotonic() + self.interval_seconds
        if signal_number:
            self._signal_number, self._saved_for_signal = signal_number, True

    def _record_signal(self, signal_number: int, frame: Any) -> None:
        self._signal_number = signal_number

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())
