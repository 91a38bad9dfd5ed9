"""The learning rate schedule: constant, then a linear decay."""

from dataclasses import dataclass
from typing import Any, Self

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


@dataclass(frozen=True)
class LRSchedule:
    """Constant through epoch `flat_until`, then a linear decay towards 0 through `falls_until`.

    Epochs count from 1. The field names are keys in checkpoints.
    """

    flat_until: int
    falls_until: int

    @classmethod
    def from_epoch_count(cls, epoch_count: int, anneal: bool = True) -> Self:
        """Return a schedule that decays over the second half of training if `anneal` is set."""
        return cls(-(-epoch_count // 2) if anneal else epoch_count, epoch_count)

    def get_lr_factor(self, epoch: int) -> float:
        remaining_epochs = max(self.falls_until - epoch, 0) + 1
        return min(remaining_epochs / (self.falls_until - self.flat_until + 1), 1.0)


class LinearDecay(LRScheduler):
    """Applies a schedule that, unlike `LinearLR`'s, can be replaced during training."""

    def __init__(self, optimizer: Optimizer, schedule: LRSchedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [lr * self.schedule.get_lr_factor(self.last_epoch + 1) for lr in self.base_lrs]

    def set_schedule(self, schedule: LRSchedule, completed_epochs: int) -> None:
        """Replace the schedule, and set the learning rates for the next epoch."""
        self.schedule, self.last_epoch = schedule, completed_epochs
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        """Omit the schedule, because the Trainer that resumes may run for more epochs."""
        return {name: value for name, value in super().state_dict().items() if name != "schedule"}
