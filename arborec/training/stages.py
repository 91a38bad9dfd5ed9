"""The stages of a trained run: choose the length, refit if asked, test once, save the model."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from pytorch_lightning.loggers import Logger

from arborec.callbacks.best_epoch import BestEpochTracker
from arborec.callbacks.checkpoints import PeriodicCheckpoint
from arborec.callbacks.divergence import StopOnDivergence
from arborec.callbacks.history import EpochCSVLogger, History
from arborec.callbacks.progress import ProgressReport
from arborec.config.run import RunConfig
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.split import SPLIT_NAMES, Split
from arborec.kernels.memory import release_freed_memory
from arborec.model import Model
from arborec.module import ArborecModule
from arborec.schedule import LRSchedule
from arborec.serving.store import SavedModel
from arborec.training.build import build_module_and_data
from arborec.training.devices import Devices
from arborec.training.diagnostics import write_diagnostics
from arborec.training.results import Result
from arborec.training.run_directory import RunDirectory

# Each fit by its checkpoint's name, with the parts that it trains on.
FITS = {"last": SPLIT_NAMES[:1], "refit": SPLIT_NAMES[:2], "final": SPLIT_NAMES}
# With fewer interactions, a collection takes longer than the memory is worth.
_WORTH_COLLECTING = 20_000


class Trained(NamedTuple):
    module: ArborecModule
    data: InteractionDataModule
    history: History
    trainer: Trainer


@dataclass
class Stages:
    """Each fit continues from its checkpoint if it has one, so starting and resuming are alike."""

    config: RunConfig
    split: Split
    folder: RunDirectory
    devices: Devices
    loggers: Sequence[Logger] = ()
    callbacks: Sequence[Callback] = ()
    show_progress: bool = True
    resumed_seconds: float = 0.0
    """The time that earlier processes spent on these fits."""

    def run(self) -> Result:
        tested, selection = self.select()
        best, plan, running = selection.best, selection.schedule, self.config.running
        choices = {"epochs": selection.last_epoch, "best_epoch": best.epoch}
        del selection  # Lightning gives each callback the module's `log`, and so the module
        facts = {
            "epoch": best.epoch - 1,
            "best_epoch": best.epoch,
            "config": self.config.to_flags(),
        }
        path = self.folder.path / "checkpoints/best.ckpt"
        tested.trainer.save_checkpoint(path, weights_only=True, storage_options=facts)
        if running.refit:
            del tested  # to free its memory first
            tested = self._replay("refit", plan, best.epoch)

        test_seconds = self._test(tested)
        seconds = {
            "step": tested.history.step_seconds,
            "fit": tested.history.rows[-1]["seconds/elapsed"],
            "test": test_seconds,
        }
        held_out, outcome = tested.data.build_held_out("test"), tested.module.evaluation_result
        saved = self._to_serve(tested)
        del tested
        if running.final:
            self._write(saved, "tested_model")
            del saved
            saved = self._to_serve(self._replay("final", plan, best.epoch))
        self._write(saved, "model")
        return Result(choices, best.scores, held_out, outcome, seconds)

    def select(self) -> tuple[Trained, BestEpochTracker]:
        """The first fit, holding its best epoch's weights. It reads nothing of test."""
        selection = BestEpochTracker(self.config.validation.monitor, self.config.training)
        self._free_earlier_fits()
        module, data = build_module_and_data(self.config, self.split)
        every = self.config.training.validate_every
        callbacks = [selection, *self.callbacks]
        trained = self._fit("last", module, data, callbacks, check_val_every_n_epoch=every)
        if not selection.best.epoch:  # a callback stopped the fit before its first validation
            self._trainer([]).validate(module, datamodule=data, verbose=False)
            selection.update_best(selection.last_epoch, module)
        module.load_state_dict(selection.best.weights)
        selection.best.weights = {}  # the module has them now
        return trained, selection

    def _replay(self, name: str, plan: LRSchedule, epochs: int) -> Trained:
        """Train afresh on more parts, by the chosen schedule and up to the chosen epoch."""
        self._free_earlier_fits()
        module, data = build_module_and_data(self.config, self.split, FITS[name])
        module.lr_schedule, module.log_prefix = plan, f"{name}/"
        length = {"max_epochs": epochs, "limit_val_batches": 0}
        return self._fit(name, module, data, self._unmonitored_callbacks, **length)

    @property
    def _unmonitored_callbacks(self) -> list[Callback]:
        """The user's callbacks, without those that watch a validation which no longer runs."""
        return [c for c in self.callbacks if not isinstance(c, EarlyStopping | Checkpoint)]

    def _fit(
        self,
        name: str,
        module: ArborecModule,
        data: InteractionDataModule,
        callbacks: list[Callback],
        **options: Any,
    ) -> Trained:
        is_first_fit = name == "last"
        file = self.folder.path / "logs" / f"{'metrics' if is_first_fit else name}.csv"
        table = EpochCSVLogger(file, module.log_prefix)
        history, path = History(table), self.folder.path / "checkpoints" / f"{name}.ckpt"
        callbacks = [StopOnDivergence(), history, *callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if self.show_progress and self.devices.rank == 0 and not has_bar:
            title = "train" if is_first_fit else name
            callbacks.append(ProgressReport(title, history, self.config.validation.monitor))
        callbacks.append(PeriodicCheckpoint(path, self.config.running.checkpoint_seconds))
        for holder in (module, data):  # the loggers have the run's whole config already
            holder.save_hyperparameters({}, logger=False)
        trainer = self._trainer(callbacks, logger=[table, *self.loggers], **options)
        resume = self.devices.broadcast_object(path.exists())
        trainer.fit(module, datamodule=data, ckpt_path=path if resume else None)
        for optimizer in trainer.optimizers:  # the checkpoint has its state, which is large
            optimizer.state.clear()
            optimizer.zero_grad()
        release_freed_memory()
        self.resumed_seconds += history.resumed_seconds
        return Trained(module, data, history, trainer)

    def _test(self, trained: Trained) -> float:
        timer, module = Timer(), trained.module
        module.log_prefix = ""
        trainer = self._trainer([timer, *self._unmonitored_callbacks])
        trainer.test(module, datamodule=trained.data, verbose=False)
        if self.devices.rank == 0 and isinstance(module.model, Model):
            release_freed_memory()
            write_diagnostics(module.model, self.folder.path / "diagnostics")
        return timer.time_elapsed("test")

    def _trainer(self, callbacks: list[Callback], **options: Any) -> Trainer:
        return self.devices.create_trainer(callbacks, default_root_dir=self.folder.path, **options)

    def _free_earlier_fits(self) -> None:
        """A finished Trainer holds its model and optimiser in reference cycles."""
        if self.split.train.nnz > _WORTH_COLLECTING:
            gc.collect()

    def _to_serve(self, trained: Trained) -> SavedModel | None:
        if self.devices.rank != 0 or not isinstance(trained.module.model, Model):
            return None
        release_freed_memory()
        return trained.module.saved_model()

    def _write(self, saved: SavedModel | None, name: str) -> None:
        if saved is not None:
            self._free_earlier_fits()  # writing copies the vectors twice
            release_freed_memory()
            saved.write(self.folder.path / name)
