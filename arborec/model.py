"""Combines a backbone, an objective and a main loss into an `nn.Module`, without Lightning."""

import torch
from torch import Tensor, nn

from arborec.backbones import Backbone, View
from arborec.evaluation.protocol import ScoreFunction, build_dot_score_function
from arborec.graph import Batch, NodeEmbeddings, NodeSubset
from arborec.kernels import full_precision, gather_rows
from arborec.losses import Loss
from arborec.losses.reduction import Reduction, scale_term
from arborec.optim import Optimizer
from arborec.settings import Configurable
from arborec.ssl import Objective


class Trainable(Configurable, nn.Module):
    """Base class of `ArborecModule`'s models. `forward` returns weighted loss terms by name."""

    reads_batch_on_host = True
    """Whether a step indexes SciPy or NumPy arrays, so that triples must be sampled on the host."""

    def start_epoch(self, epoch: int) -> None:
        """Called before the first step of each epoch. `epoch` is 0-based."""

    def build_score_function(self) -> ScoreFunction:
        """Return a function that maps user indices to scores: (users, items)."""
        raise NotImplementedError

    def optimizer(
        self,
        lr: float,
        weight_decay: float = 0.0,
        dense_lr: float | None = None,
        max_move: float | None = None,
    ) -> Optimizer:
        return Optimizer([{"params": list(self.parameters())}], lr, weight_decay)


class Model(Trainable):
    """Propagates once per batch, and passes the resulting view to the loss and the objective.

    Args:
        objective: holds the backbone. `Objective(backbone)` adds no self-supervision.
        loss: the main loss.

    Example:
        >>> from arborec.backbones import LightGCN
        >>> from arborec.losses import BPR
        >>> encoder = LightGCN(torch.eye(3, 5), dim=8)
        >>> model = Model(Objective(encoder), BPR(encoder.geometry))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(model(batch))
        ['bpr', 'penalty']
        >>> [embeddings.shape for embeddings in model.compute_embeddings()]
        [torch.Size([3, 8]), torch.Size([5, 8])]
    """

    reads_batch_on_host = False

    def __init__(self, objective: Objective, loss: Loss) -> None:
        super().__init__()
        self.objective, self.loss = objective, loss

    @property
    def backbone(self) -> Backbone:
        return self.objective.backbone

    def start_epoch(self, epoch: int) -> None:
        self.objective.start_epoch(epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted loss terms of `batch` by name. Training minimises their sum."""
        objective, backbone, loss = self.objective, self.backbone, self.loss
        batch = batch.move_to(backbone.table)
        loss_rows = NodeSubset(backbone.graph, *(() if loss.all_rows else batch.sides))
        rows = NodeSubset(backbone.graph) if objective.all_rows or backbone.all_rows else loss_rows
        view = objective.build_view(backbone.propagate_subset(rows, objective.noise()))

        terms: dict[str, tuple[Tensor, Reduction]] = {
            name: (objective.weight * term, objective.reduction)
            for name, term in objective.terms(view, batch[: objective.rows]).items()
        }
        if not objective.replaces_loss:
            main_loss = loss(NodeEmbeddings(view.output.select_subset(loss_rows), loss_rows), batch)
            penalty = objective.penalty(view, batch)
            terms = {loss.name: (main_loss, "mean"), **terms, "penalty": (penalty, "global")}
        return {
            name: scale_term(term, reduction, backbone.geometry, len(batch))
            for name, (term, reduction) in terms.items()
        }

    @torch.no_grad()
    def compute_eval_view(self) -> View:
        """Return all nodes' layers and output, in full precision and without dropout or noise."""
        was_training = self.training
        self.eval()
        with full_precision(self.backbone.table):
            stack = self.backbone.propagate_subset(NodeSubset(self.backbone.graph))
            view = self.objective.build_view(stack)
        self.train(was_training)
        return view

    @torch.no_grad()
    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return user and item embeddings whose inner products give the model's ranking."""
        graph, geometry = self.backbone.graph, self.loss.geometry
        with full_precision(self.backbone.table):
            points = gather_rows(geometry.points(self.compute_eval_view().output.values), None)
        return geometry.compute_queries(points[: graph.users]), points[graph.users :]

    def build_score_function(self) -> ScoreFunction:
        return build_dot_score_function(*self.compute_embeddings())

    def optimizer(
        self,
        lr: float,
        weight_decay: float = 0.0,
        dense_lr: float | None = None,
        max_move: float | None = None,
    ) -> Optimizer:
        """Use `lr` for the embedding table, and `dense_lr` (default: `lr`) for other parameters."""
        table = dict(self.backbone.named_parameters(recurse=False))["table"]
        is_curved = self.backbone.geometry.curved
        dense_parameters = [
            parameter
            for parameter in self.parameters()
            if parameter is not table and parameter.requires_grad
        ]
        param_groups = [
            {"params": [table], "hyperboloid": is_curved, "max_move": max_move},
            {
                "params": dense_parameters,
                "lr": dense_lr or lr,
                "weight_decay": 0.0 if is_curved else weight_decay,
            },
        ]
        return Optimizer(param_groups, lr, weight_decay)
