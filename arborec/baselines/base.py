"""Base class of the baselines."""

import math

from arborec.baselines.neighbours import find_nearest_items
from arborec.evaluation.protocol import ScoreFunction
from arborec.graph import Graph
from arborec.settings import Config, Space

__all__ = ["Baseline", "derive_batch_size", "find_nearest_items"]


class Baseline:
    """A recommender built from a graph. A subclass is either a `ClosedForm` or a `Trainable`."""

    space: Space = frozendict()
    """The search space of `arborec tune`."""

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Return default hyperparameters. Only trainable baselines use them."""
        return {}

    @classmethod
    def check_graph_size(cls, graph: Graph) -> None:
        """Raise `ArborecError` if `graph` is too large for this baseline. Runs before fitting."""

    def build_score_function(self) -> ScoreFunction:
        raise NotImplementedError


def derive_batch_size(graph: Graph, step_count: float) -> int:
    """Return the batch size that gives `step_count` steps per epoch."""
    return math.ceil(graph.interactions.sum() / step_count)
