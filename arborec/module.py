"""The LightningModule that trains, evaluates and predicts with any model."""

import inspect
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from arborec import checkpoints, distributed
from arborec.datamodules.batches import SeededBatch
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.evaluation.protocol import EvaluationResult, HeldOut
from arborec.graph import Graph
from arborec.kernels import random
from arborec.kernels.dense import disable_emulated_precision
from arborec.kernels.memory import keep_freed_memory
from arborec.model import Model, Trainable
from arborec.schedule import LinearDecay, LRSchedule
from arborec.serving.recommender import Recommender
from arborec.serving.scorers import Embeddings
from arborec.serving.store import SavedModel
from arborec.step import StepRunner


class ArborecModule(LightningModule):
    """Wraps a model for any Lightning Trainer. `arborec.build` creates one with default settings.

    Each epoch logs `loss` and its terms, such as `loss/bpr`, as means over the steps. Evaluation
    logs `valid/ndcg@20`, `test/recall@20` and so on.

    Args:
        model: a `Model(objective, loss)`, or a trainable baseline.
        cutoffs: the K of each metric.
        metrics: metrics besides recall and NDCG.
        lr: the learning rate of the embedding table.
        weight_decay: the optimiser's weight decay.
        dense_lr: the learning rate of all other parameters; `None` uses `lr`.
        max_move: the maximum distance that a hyperbolic embedding moves in one step.
        anneal: decay the learning rates linearly over the second half of the Trainer's epochs.
        list_length: the number of items that `Trainer.predict` recommends to each user.
        compile_step: trace the forward and backward passes with `torch.compile`, on one device.
        cuda_graphs: on one GPU, replay a built-in model's passes as a CUDA graph (untested).

    Example:
        >>> import arborec
        >>> module, data = arborec.build("grocery", backbone="lightgcn")
        >>> module([0, 1]).shape
        torch.Size([2, 3857])
    """

    evaluation_result: EvaluationResult
    """The latest evaluation's result, including per-user metrics."""

    def __init__(
        self,
        model: Trainable,
        cutoffs: Sequence[int] = (10, 20, 50),
        metrics: Sequence[str] = (),
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        dense_lr: float | None = None,
        max_move: float | None = None,
        anneal: bool = False,
        list_length: int = 10,
        compile_step: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.compile_step, self.cuda_graphs = model, compile_step, cuda_graphs
        self._step_runner: StepRunner | None = None
        hyperparameters = {
            "lr": lr,
            "weight_decay": weight_decay,
            "dense_lr": dense_lr,
            "max_move": max_move,
            "cutoffs": list(cutoffs),
            "metrics": list(metrics),
            "list_length": list_length,
            "anneal": anneal,
        }
        self.save_hyperparameters(checkpoints.get_model_flags(model) | hyperparameters)
        self.lr_schedule: LRSchedule | None = None
        """With `anneal`, overrides the schedule derived from the Trainer's epoch count."""
        self.log_prefix = ""
        """Prepended to each logged name, to distinguish several fits in one logger."""
        self.split: Split | None = None
        """The ids and interactions; set by `attach_split`, or from the Trainer's DataModule."""
        self.fit_on: tuple[str, ...] = ("train",)
        self.term_names: list[str] = []
        self.epoch_terms: list[Tensor] = []
        """The loss terms of each step of this epoch. They stay on the device until it ends."""
        self.epoch_losses: dict[str, float] = {}
        """The mean loss terms that the last completed epoch logged."""
        self._started_epoch: int | None = None
        self._packed_data: dict[str, Any] | None = None

    @property
    def lr(self) -> float:
        return self.hparams["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self.hparams["lr"] = float(value)  # The Tuner's NumPy scalar would break `weights_only`

    def attach_split(self, split: Split, fit_on: tuple[str, ...] = ("train",)) -> None:
        """Attach the ids and interactions that checkpoints and recommendations require."""
        self.split, self.fit_on, self._packed_data = split, fit_on, None

    def forward(self, users: Any) -> Tensor:
        """Return the scores for the user indices `users`: (users, items), without a gradient."""
        return self.model.build_score_function()(torch.as_tensor(users).cpu().numpy())

    def saved_model(self) -> SavedModel:
        """Return the model that a run saves in `model/`. Its `write` method stores it."""
        if not isinstance(self.model, Model):
            raise ArborecError(
                f"model={type(self.model).__name__} has no model to recommend from; "
                "train a backbone, or call the module on user indices to get scores"
            )
        users, items = (tensor.float().cpu().numpy() for tensor in self.model.compute_embeddings())
        embeddings = Embeddings(self.model.loss.geometry.name, users, items)
        split = self.split or checkpoints.build_split_from_graph(self.model.backbone.graph)
        return SavedModel.from_split(split, self.fit_on, embeddings)

    def recommender(self) -> Recommender:
        """Return a `Recommender` for the current weights, which uses the data's original ids."""
        return Recommender(self.saved_model())

    # Training

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "mps":
            raise ArborecError("Apple's MPS has no float64; pass accelerator='cpu' to the Trainer")
        datamodule = getattr(self.trainer, "datamodule", None)
        if isinstance(datamodule, InteractionDataModule):
            data_shape = datamodule.graph.interactions.shape
            if self._graph and (model_shape := self._graph.interactions.shape) != data_shape:
                raise ArborecError(
                    f"the model has {model_shape} users and items, and the datamodule has "
                    f"{data_shape}; build the model from datamodule.graph"
                )
            if self.split is None:
                self.attach_split(datamodule.split, datamodule.fit_on)
        self._step_runner = None
        keep_freed_memory()

    def configure_optimizers(self) -> Any:
        names = "lr", "weight_decay", "dense_lr", "max_move"
        optimizer = self.model.optimizer(**{name: self.hparams[name] for name in names})
        if not self.hparams["anneal"]:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": LinearDecay(optimizer, LRSchedule(1, 1))}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        shards = getattr(self.trainer.strategy, "shards", None)
        if shards and gradient_clip_val and gradient_clip_algorithm != "value":
            shards.clip_gradient_norm(gradient_clip_val)
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_train_epoch_start(self) -> None:
        self.epoch_terms, self._started_epoch = [], self.current_epoch
        self.apply_lr_schedule(self.current_epoch)

    def apply_lr_schedule(self, completed_epochs: int) -> None:
        """Set the next epoch's learning rates, unless the Tuner has replaced the scheduler."""
        if isinstance(scheduler := self.lr_schedulers(), LinearDecay):
            scheduler.set_schedule(self.lr_schedule or self._derive_lr_schedule(), completed_epochs)

    def _derive_lr_schedule(self) -> LRSchedule:
        step_count = self.trainer.estimated_stepping_batches
        if not 0 < step_count < math.inf:  # Without a step limit, the learning rate is constant.
            return LRSchedule(1, 1)
        steps_per_epoch = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        return LRSchedule.from_epoch_count(math.ceil(step_count / math.ceil(steps_per_epoch)))

    def on_train_batch_start(self, step: SeededBatch, batch_index: int) -> None:
        if batch_index == 0:
            # Lightning skips `on_train_epoch_start` when resuming from an epoch's last step.
            if self._started_epoch != self.current_epoch:
                ArborecModule.on_train_epoch_start(self)
            random.seed_generators(step.seed + 1, self.device)
            with self._distribute_rows():
                self.model.start_epoch(self.current_epoch)

    def training_step(self, step: SeededBatch) -> Tensor:
        random.seed_generators(step.seed, self.device)
        with self._distribute_rows(), disable_emulated_precision(self.device):
            loss, term_names, terms = self._get_step_runner()(step.batch)
        if not self.term_names:  # Terms restored from a checkpoint are on the host.
            self.epoch_terms = [restored.to(terms.device) for restored in self.epoch_terms]
        self.term_names = term_names
        self.epoch_terms.append(terms)
        return loss

    def _get_step_runner(self) -> StepRunner:
        if self._step_runner is None or self._step_runner.model is not self.model:
            _, world_size = distributed.get_rank_and_world_size()
            is_distributed = world_size > 1
            if self.compile_step and is_distributed:
                raise ArborecError(
                    f"compile_step=True needs devices=1, got world size {world_size}; "
                    "use one device, or pass compile_step=False"
                )
            # An overridden `training_step` may run several forward passes per backward pass.
            overrides_training_step = type(self).training_step is not ArborecModule.training_step
            cuda_graphs = self.cuda_graphs and not is_distributed and not overrides_training_step
            self._step_runner = StepRunner(self.model, self.compile_step, cuda_graphs)
        return self._step_runner

    def on_train_end(self) -> None:
        self._step_runner = None  # Frees the CUDA graphs' memory.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_step_runner": None}

    def on_train_batch_end(self, *_: Any) -> None:
        # Log here, as most callbacks' `on_train_epoch_end` runs before the module's.
        if self.trainer.is_last_batch:
            self._log_losses()

    def on_train_epoch_end(self) -> None:
        if self.epoch_terms:  # The Trainer stopped mid-epoch.
            self._log_losses()

    def _log_losses(self) -> None:
        local_terms = torch.stack(self.epoch_terms).to(self.device)  # (steps, terms)
        means = self.trainer.strategy.reduce(local_terms).mean(dim=0).tolist()
        terms = {f"loss/{name}": mean for name, mean in zip(self.term_names, means, strict=True)}
        self.epoch_terms, self.epoch_losses = [], {"loss": sum(means)} | terms
        self.log_epoch(self.epoch_losses, prog_bar="loss")

    def log_epoch(self, values: dict[str, float], prog_bar: str = "") -> None:
        """Log `values` in float64. They must already be reduced, and equal on every rank."""
        for name, value in values.items():
            self.log(
                self.log_prefix + name,
                # Lightning reduces a tensor on its own device, and NCCL rejects CPU tensors.
                torch.tensor(value, dtype=torch.float64, device=self.device),
                prog_bar=name == prog_bar,
                on_step=False,
                on_epoch=True,
                batch_size=1,
                reduce_fx="max",
                sync_dist=self.trainer.world_size > 1,
            )

    # Evaluation and prediction

    def validation_step(self, held_out: HeldOut) -> None:
        self._evaluate_split("valid", held_out)

    def test_step(self, held_out: HeldOut) -> None:
        self._evaluate_split("test", held_out)

    def _evaluate_split(self, split_name: str, held_out: HeldOut) -> None:
        compute_scores, cutoffs = self.model.build_score_function(), self.hparams["cutoffs"]
        with self._distribute_rows():
            self.evaluation_result = held_out.evaluate_ranking(
                compute_scores, cutoffs, self.hparams["metrics"], self.device
            )
        metrics = self.evaluation_result.scores
        if not compute_scores(held_out.users[:1]).isfinite().all():  # The ranking is undefined.
            metrics.update(dict.fromkeys(metrics, math.nan))
        progress_bar_metric = f"{split_name}/ndcg@{20 if 20 in cutoffs else cutoffs[0]}"
        self.log_epoch(
            {f"{split_name}/{name}": value for name, value in metrics.items()}, progress_bar_metric
        )

    def on_predict_start(self) -> None:
        self._recommender = self.recommender()

    def predict_step(self, users: Any) -> pa.Table:
        """Recommend for the user indices `users`. Returns `user, rank, item, score`, with ids."""
        indices = np.asarray(torch.as_tensor(users).cpu())
        ids = self._recommender.model.users["id"].take(indices)
        return self._recommender.recommend(ids, self.hparams["list_length"])

    def _distribute_rows(self) -> AbstractContextManager[None]:
        trainer = self._trainer
        return distributed.distribute_rows(
            *(trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        )

    # Checkpoints

    @property
    def _graph(self) -> Graph | None:
        return getattr(getattr(self.model, "backbone", self.model), "graph", None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.split is None and self._graph:
            self.attach_split(checkpoints.build_split_from_graph(self._graph))
        if self.split is not None and self._packed_data is None:
            self._packed_data = checkpoints.pack_data(self.split, self.fit_on, self._graph)
        self.lr = self.hparams["lr"]  # The setter converts it to a Python float.
        checkpoint["hyper_parameters"] = dict(self.hparams)
        checkpoint["arborec_format"] = checkpoints.FORMAT_VERSION
        checkpoint["arborec"] = {"data": self._packed_data, "terms": self.epoch_terms}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.term_names, self.epoch_terms = [], checkpoints.get_unlogged_terms(checkpoint)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        strict: bool = True,
        weights_only: bool | None = True,
        **overrides: Any,
    ) -> Self:
        """Restore the module, with its components, graph, ids and weights, from a checkpoint.

        `overrides` replace saved hyperparameters. Pass `model=` if a component cannot be imported.
        Only tensors and primitive values are loaded, regardless of `weights_only`.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path, map_location or "cpu")
        if "arborec" not in checkpoint and "model" not in overrides:
            checkpoint = checkpoints.migrate_format_1(checkpoint, checkpoint_path)
        hyperparameters = checkpoint.get("hyper_parameters", {})
        packed_data = checkpoint.get("arborec", {}).get("data")
        if packed_data:
            split, fit_on, graph = checkpoints.unpack_data(packed_data)
        if "model" not in overrides:
            overrides["model"] = checkpoints.rebuild_model(hyperparameters, graph, checkpoint_path)
        parameter_names = cls._get_constructor_parameters()
        module = cls(
            **{name: hyperparameters[name] for name in hyperparameters if name in parameter_names}
            | overrides
        )
        if packed_data:
            module.attach_split(split, fit_on)
        weights = [
            tensor for tensor in checkpoint["state_dict"].values() if tensor.is_floating_point()
        ]
        module.to(weights[0].device, weights[0].dtype)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict)
        return module

    @classmethod
    def _get_constructor_parameters(cls) -> set[str]:
        """Return the constructor's parameter names, including those passed via `**kwargs`."""
        signature = inspect.getfullargspec(cls.__init__)
        inherited = inspect.getfullargspec(ArborecModule.__init__).args if signature.varkw else []
        return {*signature.args, *signature.kwonlyargs, *inherited}
