"""The base class of main losses."""

import torch
from torch import Tensor, nn

from arborec import distributed
from arborec.geometry import Geometry
from arborec.graph import Batch, NodeEmbeddings
from arborec.settings import Config, Configurable, Space, Within


class Loss(Configurable, nn.Module):
    """A ranking loss: the mean of one value per triple of a batch.

    A subclass overrides `of_gap`, or `per_triple` if it needs more than the score difference. Its
    parameters train with `dense_lr`.

    Args:
        geometry: the backbone's geometry. `self.geometry` scores pairs in training and in ranking.

    Example:
        >>> class Exponential(Loss):
        ...     def of_gap(self, gap):
        ...         return gap.exp()
        >>> Exponential(Geometry()).name
        'exponential'
    """

    name = ""
    """The name under which the loss term is logged."""
    all_rows = False
    """Whether the loss reads nodes outside the batch."""
    space: Space = frozendict({"margin": Within(2), "temperature": Within(2)})
    """The search space of `arborec tune`. Options that the class lacks are ignored."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry

    def __init_subclass__(cls) -> None:
        """Default `name` to the lowercase class name, unless one is set or inherited."""
        super().__init_subclass__()
        cls.name = cls.name or cls.__name__.lower()

    def of_gap(self, gap: Tensor) -> Tensor:
        """Map `gap` = s(user, negative) − s(user, positive) to per-triple losses: (B,) to (B,)."""
        raise NotImplementedError(f"{type(self).__name__} must override `of_gap` or `per_triple`")

    def per_triple(self, points: NodeEmbeddings, batch: Batch, part: slice) -> Tensor:
        """Return one loss per triple of `batch[part]`, which is this rank's slice of the batch."""
        users, positives, negatives = map(points.locate_nodes, batch[part].sides)
        items = torch.cat([positives, negatives])
        scores = self.geometry.score_pairs(points.values, torch.cat([users, users]), items)
        positive_scores, negative_scores = scores.view(2, len(users))
        return self.of_gap(negative_scores - positive_scores)

    def recipe(self, run: Config) -> Config:
        """Return default hyperparameters. `run` holds those resolved so far, such as `lr`."""
        return {}

    def forward(self, output: NodeEmbeddings, batch: Batch) -> Tensor:
        """Return the scalar loss, given Z on the batch's nodes."""
        points = NodeEmbeddings(self.geometry.points(output.values), output.rows)
        return distributed.mean(
            len(batch), lambda batch_slice: self.per_triple(points, batch, batch_slice)
        )
