"""Edge dropout, for objectives that contrast views over subgraphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from arborec.backbones import Backbone
from arborec.backbones.propagation import Operators
from arborec.errors import ArborecError
from arborec.graph import Graph


class EdgeDropout(nn.Module):
    """Drops each edge with probability `rate`. The sample is fixed until `resample_edges`.

    The remaining edges are normalised by the subgraph's degrees. A checkpoint stores only the seed,
    from which a resumed run rebuilds the same edges.

    Args:
        backbone: the backbone that will propagate over the remaining edges.
        rate: the probability of dropping an edge.

    Example:
        >>> from arborec.backbones import LightGCN
        >>> from arborec.ssl import Objective
        >>> objective = Objective(LightGCN(np.ones((30, 40)), dim=8))
        >>> edges = EdgeDropout(objective.backbone, rate=0.5)
        >>> 500 < edges.build_graph().interactions.nnz < 700
        True
        >>> users = np.array([0, 7])
        >>> objective.view_over(edges, users).output[users].shape
        torch.Size([2, 8])
    """

    _operators: Operators | None

    def __init__(self, backbone: Backbone, rate: float) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise ArborecError(f"rate={rate} is not a valid dropout probability; use 0 <= rate < 1")
        self.rate, self._interactions = rate, backbone.graph.interactions
        # Storing the backbone itself would duplicate its weights in the state dict.
        self._build_operators = backbone.build_operators
        self.resample_edges()

    def resample_edges(self) -> None:
        """Sample new edges with PyTorch's generator. Call this from `Objective.start_epoch`."""
        self.set_extra_state(torch.randint(1 << 62, ()))

    def build_graph(self) -> Graph:
        """Return the subgraph of the remaining edges."""
        interactions = self._interactions.copy()
        interactions.data *= np.random.default_rng(self._seed).random(interactions.nnz) >= self.rate
        return Graph(interactions)

    @property
    def operators(self) -> Operators:
        """The backbone's operators for `build_graph()`, cached until the next sample."""
        if self._operators is None:
            self._operators = self._build_operators(self.build_graph())
        return self._operators

    # The seed is extra state, because reading a buffer would synchronize with the GPU in each step.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._seed)

    def set_extra_state(self, state: Any) -> None:
        self._seed = int(state)
        self._operators = None
