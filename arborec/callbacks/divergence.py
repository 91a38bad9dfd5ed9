"""Stops a run on a non-finite loss, weight or score, before it is saved."""

import math
from typing import Any, NoReturn

import torch
from pytorch_lightning import Callback, Trainer

from arborec.errors import ArborecError


class StopOnDivergence(Callback):
    """Checks once per epoch and before each checkpoint, so no step synchronizes the device."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.is_last_batch:
            self._check_finite(trainer, module)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: Any) -> None:
        if module.epoch_terms:
            self._check_finite(trainer, module)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if any(map(math.isnan, module.evaluation_result.scores.values())):
            _raise_divergence_error(trainer, "the validation scores are no longer finite")

    def _check_finite(self, trainer: Trainer, module: Any) -> None:
        # NCCL rejects CPU tensors, which a resume restores and the end of a fit leaves.
        device = trainer.strategy.root_device
        terms = torch.stack(module.epoch_terms).to(device)  # (steps, terms)
        terms = trainer.strategy.reduce(terms)
        for step_index, term_index in (~terms.isfinite()).nonzero().tolist():
            name, value = module.term_names[term_index], float(terms[step_index, term_index])
            _raise_divergence_error(trainer, f"the loss term {name!r} became {value}")
        weight_sums = torch.stack([weight.detach().sum() for weight in module.parameters()]).to(
            device
        )
        if not trainer.strategy.reduce(weight_sums).isfinite().all():  # so that all ranks stop
            _raise_divergence_error(trainer, "the weights are no longer finite")


def _raise_divergence_error(trainer: Trainer, cause: str) -> NoReturn:
    raise ArborecError(
        f"{cause} in epoch {trainer.current_epoch + 1}. That epoch was not saved, and "
        "earlier checkpoints are kept. Reduce --lr or --ssl.weight"
    )
