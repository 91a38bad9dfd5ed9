"""Training a part within a time, from the graph's spectrum or from an earlier fit."""

import gc
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from arborec.baselines.device import TorchBackend
from arborec.baselines.search import Validator
from arborec.baselines.spectrum import compute_leading_eigenvectors
from arborec.callbacks.checkpoints import PeriodicCheckpoint
from arborec.callbacks.divergence import StopOnDivergence
from arborec.config.run import RunConfig
from arborec.datamodules.split import Split
from arborec.serving.scorers import normalize_interactions
from arborec.studies.auto.clock import Clock
from arborec.studies.auto.parts import Part, Store
from arborec.studies.auto.plan import REFIT_SHARE, Trained
from arborec.training.build import build_module_and_data
from arborec.training.devices import Devices

log = logging.getLogger("arborec")

_MILESTONES = 8
_CHECKPOINT_SECONDS = 60


class Pace(Callback):
    """Ends a fit after `epochs` or `seconds`, whichever comes first, with its rate decayed.

    Progress runs from 0 to 1 by the faster of the two, and the learning rate falls linearly to
    zero over its last `decay`. At each milestone a `validator` scores the model, and the best
    weights are kept.
    """

    def __init__(
        self,
        title: str,
        clock: Clock,
        epochs: float,
        seconds: float,
        decay: float,
        validator: Validator | None = None,
    ) -> None:
        self.title, self.clock, self.validator = title, clock, validator
        self.epochs, self.deadline, self.decay = epochs, monotonic() + seconds, decay
        self.progress = self.trained_seconds = self._validation_seconds = 0.0
        self.best: dict[str, Any] = {"score": -math.inf}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._resumed_at, self._started, self._mark = self.progress, 0.0, monotonic()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        for group in trainer.optimizers[0].param_groups:
            rate = group.setdefault("initial_lr", group["lr"])
            group["lr"] = rate * min((1 - self.progress) / self.decay, 1)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        now, before = monotonic(), self.progress
        self._started = self._started or now  # the first step compiles loops, and sets no pace
        self.trained_seconds += now - self._mark
        epochs = trainer.global_step / trainer.num_training_batches
        of_time = 1.0
        if now + (now - self._mark) < self.deadline:  # there is time for another step
            of_time = (now - self._started) / (self.deadline - self._started)
        by_time = 1 - (1 - self._resumed_at) * (1 - of_time)
        self.progress = min(max(epochs / self.epochs, by_time), 1)
        if int(_MILESTONES * self.progress) > int(_MILESTONES * before):
            self._reach_milestone(module, epochs)
        trainer.should_stop |= self.progress == 1
        self._mark = monotonic()

    def _reach_milestone(self, module: Any, epochs: float) -> None:
        line = f"{self.clock}   {self.title} {self.progress:4.0%}, epoch {epochs:.0f}"
        # Where validating would take a quarter of the time, only the last milestone follows.
        is_costly = 4 * _MILESTONES * self._validation_seconds > self.deadline - self._started
        if self.progress < 1 and (is_costly or not self.validator):
            log.info("%s", line)
            return
        started = monotonic()
        score = (
            self.validator.compute_metric(module.model.build_score_function())
            if self.validator
            else 0.0
        )
        self._validation_seconds = monotonic() - started
        if score >= self.best["score"]:
            weights = {name: w.to("cpu", copy=True) for name, w in module.state_dict().items()}
            self.best = {"score": score, "weights": weights, "epochs": epochs}
            self.best |= {"seconds": self.trained_seconds, "progress": self.progress}
        log.info("%s", f"{line}, valid {score:.4f}" if self.validator else line)

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("progress", "trained_seconds", "best")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Trainings:
    """The fits of trained parts. Each goes on from its checkpoint, if a stopped run left one."""

    split: Split
    devices: Devices
    clock: Clock
    store: Store

    def first(
        self, candidate: Trained, config: RunConfig, seconds: float, validator: Validator
    ) -> Part:
        """Fit on train, and keep the milestone that is best on validation."""
        pace = Pace(candidate.name, self.clock, config.training.epochs, seconds, 0.5, validator)
        module, data = build_module_and_data(config, self.split)
        if candidate.spectral_start:
            start_from_spectrum(module.model, validator.backend)
        part = self._fit("train", config, module, data, pace)
        if pace.best["progress"] == 1:
            part.missed_epochs = pace.epochs - part.epochs
        return part

    def again(self, part: Part, fit: str, fit_on: tuple[str, ...], seconds: float) -> Part:
        """Continue on more rows, at a learning rate that starts lower and decays throughout.

        Time that the other stages did not need makes up for epochs that the first fit missed.
        """
        config = RunConfig.parse(part.options)
        epochs = max(REFIT_SHARE * part.epochs, part.missed_epochs)
        pace = Pace(part.name, self.clock, epochs, seconds, decay=1.5)
        module, data = build_module_and_data(config, self.split, fit_on)
        continue_from(part, module.model)
        refitted = self._fit(fit, config, module, data, pace)
        return replace(refitted, epochs=part.epochs, refit_seconds=part.refit_seconds)

    def _fit(self, fit: str, config: RunConfig, module: Any, data: Any, pace: Pace) -> Part:
        checkpoint = self.store.checkpoint(fit, pace.title)
        callbacks = [StopOnDivergence(), pace, PeriodicCheckpoint(checkpoint, _CHECKPOINT_SECONDS)]
        trainer = self.devices.create_trainer(
            callbacks, limit_val_batches=0, default_root_dir=checkpoint.parent
        )
        gc.collect()  # a finished Trainer holds its model and optimiser in cycles
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if checkpoint.exists() else None)
        module.load_state_dict(pace.best["weights"])
        return Part(
            pace.title,
            config.to_flags(),
            module.saved_model().scorer,
            export_state(module.model.state_dict()),
            users=data.graph.users,
            epochs=pace.best["epochs"],
            refit_seconds=REFIT_SHARE * pace.best["seconds"],
        )


@torch.no_grad()
def start_from_spectrum(model: Any, backend: TorchBackend) -> None:
    """Give each node its unit row of UΣ or VΣ, where Q = UΣVᵀ. That saves most of the training.

    The leading pair, which only holds the degrees, is left out. So are nodes with nothing in the
    other pairs, and columns beyond the graph's rank: they keep their random start.
    """
    backbone, interactions = model.backbone, model.backbone.graph.interactions
    items = compute_leading_eigenvectors(interactions, backbone.dim + 1, backend)[:, 1:]
    users = normalize_interactions(interactions) @ items
    rows = torch.from_numpy(np.concatenate([users, items * np.linalg.norm(users, axis=0)]))
    lengths, table = rows.norm(dim=1, keepdim=True), backbone.table[:, : rows.shape[1]]
    table.copy_(torch.where(lengths > 1e-6, rows / lengths, table))


def export_state(state_dict: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return a model's parameters and dense buffers, for `Part.parameters`."""
    return {
        name: tensor.cpu().numpy()
        for name, tensor in state_dict.items()
        if torch.is_tensor(tensor) and tensor.layout == torch.strided
    }


def get_embedding_table(part: Part, model: Any) -> np.ndarray:
    """Return the entry of `part.parameters` for the embedding table of `model`: (nodes, dim)."""
    table = model.backbone.table
    return next(part.parameters[name] for name, p in model.named_parameters() if p is table)


@torch.no_grad()
def continue_from(part: Part, model: Any) -> None:
    """Copy a part's parameters and buffers into a model whose new nodes come last by side.

    A module lists the buffers that it derives from the graph in `graph_buffers`. Those keep the
    values that were built for the new graph.
    """
    graph, old_node_count = model.backbone.graph, len(get_embedding_table(part, model))
    graph_buffers = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in getattr(module, "graph_buffers", ())
    }
    for name, tensor in model.state_dict().items():
        if name in graph_buffers or name not in part.parameters:
            continue
        old_tensor = torch.tensor(part.parameters[name])
        if (old_tensor.shape[:1], tensor.shape[:1]) == ((old_node_count,), (graph.nodes,)):
            old_sides = old_tensor.tensor_split([part.users])
            for old, new in zip(old_sides, tensor.tensor_split([graph.users]), strict=True):
                new[: len(old)] = old[: len(new)]
        elif old_tensor.shape == tensor.shape:
            tensor.copy_(old_tensor)
