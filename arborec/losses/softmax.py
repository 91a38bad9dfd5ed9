"""Sampled softmax (Wu et al., 2022): https://arxiv.org/abs/2201.02327"""

from typing import Annotated, Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from arborec import distributed
from arborec.geometry import Cosine, Geometry
from arborec.graph import Batch, NodeEmbeddings
from arborec.kernels import find_distinct, take
from arborec.losses.base import Loss


class Softmax(Loss):
    """softplus(logsumexp_j s_uj/T − s_ui/T), over negatives j that the whole batch shares.

    Args:
        geometry: gives the score s. A dot product becomes a cosine, for ranking as well.
        temperature: T.
        negatives: how many negatives to share; at most one for each triple.
        source: `uniform` takes the batch's negatives, and `batch` its positives.

    Example:
        >>> from arborec.graph import Graph, NodeSubset
        >>> nodes = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])  # a user and two items
        >>> output = NodeEmbeddings(nodes, NodeSubset(Graph([[1, 0]])))
        >>> batch = Batch(*torch.tensor([[0], [1], [2]]))
        >>> Softmax(Geometry(), temperature=0.5)(output, batch)
        tensor(0.1269)
    """

    def __init__(
        self,
        geometry: Geometry,
        *,
        temperature: Annotated[float, Field(gt=0, description="T, which divides scores")] = 0.15,
        negatives: Annotated[int, Field(ge=1, description="shared; at most a batch")] = 1024,
        source: Annotated[
            Literal["uniform", "batch"],
            Field(description="draw negatives uniformly, or from the batch's positives"),
        ] = "uniform",
    ) -> None:
        super().__init__(geometry if geometry.curved else Cosine())
        self.temperature, self.negatives, self.source = temperature, negatives, source

    def per_triple(self, points: NodeEmbeddings, batch: Batch, part: slice) -> Tensor:
        candidates = batch.negatives if self.source == "uniform" else batch.positives
        shared = candidates[: self.negatives]
        user_count = points.rows.graph.users
        distinct = find_distinct(batch.users[part], user_count, points.values.dtype).indices
        queries, keys = points[distinct], points[shared]
        negative = distributed.gather_row_values(
            len(distinct),
            lambda rows: self.geometry.compute_logsumexp(queries[rows], keys, self.temperature),
        )
        users, positives = map(points.locate_nodes, batch[part].sides[:2])
        positive = self.geometry.score_pairs(points.values, users, positives)
        by_user = negative.new_zeros(user_count).index_copy(0, distinct, negative)
        return F.softplus(take(by_user, batch.users[part]) - positive / self.temperature)
