"""Selects the best epoch and the training length, by validation alone."""

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor

from arborec.config.options import TrainingSettings
from arborec.schedule import LRSchedule


@dataclass
class BestEpoch:
    epoch: int = 0
    score: float = -math.inf
    scores: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


class BestEpochTracker(Callback):
    """Keeps the best epoch's weights, and shortens training when validation stops improving.

    A tie counts as an improvement. Most of the gain comes while the learning rate decays. So with
    `anneal`, exceeding `patience` starts that decay early, where `EarlyStopping` would stop. The
    best weights are stored in the checkpoint, so the two are always consistent.
    """

    @property
    def state_key(self) -> str:
        return "Selection"  # the key in stored checkpoints

    def __init__(self, monitor: str, training: TrainingSettings) -> None:
        self.monitor, self.training = monitor, training
        self.schedule, self.last_epoch = (
            LRSchedule.from_epoch_count(training.epochs, training.anneal),
            training.epochs,
        )
        self.best = BestEpoch()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        module.lr_schedule, trainer.fit_loop.max_epochs = self.schedule, self.last_epoch

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_last_epoch = trainer.current_epoch + 1 == self.last_epoch or trainer.should_stop
        trainer.check_val_every_n_epoch = 1 if is_last_epoch else self.training.validate_every

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        epoch, training = trainer.current_epoch + 1, self.training
        self.update_best(epoch, module)
        has_plateaued = (
            training.patience is not None and epoch - self.best.epoch > training.patience
        )
        if has_plateaued and training.min_epochs <= epoch < self.schedule.flat_until:
            self.last_epoch = epoch + (epoch // 2 if training.anneal else 0)
            self.schedule = LRSchedule(epoch, self.last_epoch)
            self.on_fit_start(trainer, module)
            module.apply_lr_schedule(epoch)

    def update_best(self, epoch: int, module: Any) -> None:
        """Copy the module's weights if its latest validation score is the best so far."""
        scores = module.evaluation_result.scores
        if scores[self.monitor] >= self.best.score:
            state = module.trainer.strategy.lightning_module_state_dict()  # gathers the shards
            weights = {name: _copy_to_host(value) for name, value in state.items()}
            self.best = BestEpoch(epoch, scores[self.monitor], scores, weights)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.should_stop:  # another callback ends the fit, and a resume must not continue it
            self.last_epoch = min(trainer.current_epoch + 1, self.last_epoch)
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": asdict(self.schedule),
            "best": vars(self.best),
            "last_epoch": self.last_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule, self.best = LRSchedule(**state["plan"]), BestEpoch(**state["best"])
        self.last_epoch = state.get("last_epoch", self.schedule.falls_until)  # format 1 has none


def _copy_to_host(state: Any) -> Any:
    return state.to("cpu", copy=True) if isinstance(state, Tensor) else copy.deepcopy(state)
