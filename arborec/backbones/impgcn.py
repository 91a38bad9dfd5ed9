"""IMP-GCN (Liu et al., 2021), following its reference implementation.

https://arxiv.org/abs/2102.10044
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.options import Dim, Layers, Reg
from arborec.backbones.view import LayerStack, Noise
from arborec.graph import Graph, NodeSubset
from arborec.kernels import SparseOperator, linear, random, spmm

_GROUPING_DROPOUT = 0.4


class IMPGCN(Backbone):
    """LightGCN whose higher layers propagate within user groups. Â_c has group c's edges only.

    E¹ = ÂE⁰ and X_c = E⁰. Then, for each layer: S_c = Â_c X_c, X_c += S_c and Eˡ = Â Σ_c S_c. Z =
    mean(E⁰..Eᴸ), of shape (nodes, dim).

    Noise added to a layer propagates through the next S_c: a user's noise is added to their group,
    and an item's is split evenly between the groups.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        layers: L, the number of layers.
        groups: the number of user groups.
        reg: the weight of the regulariser.

    Example:
        >>> users, items = IMPGCN(torch.eye(3, 5), dim=8, groups=2)()
        >>> users.shape, items.shape
        (torch.Size([3, 8]), torch.Size([5, 8]))
    """

    layerwise = False  # Each layer depends on the group states, not on the previous layer.
    space = Backbone.space | {"layers": [3, 4, 6], "groups": [2, 3, 4]}

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        layers: Layers = 6,
        groups: Annotated[int, Field(ge=1, le=64, description="number of user groups")] = 3,
        reg: Reg = 1e-4,
    ) -> None:
        super().__init__(graph, dim, layers, reg)
        self.groups = groups
        shapes = (dim, dim), (1, dim), (groups, dim), (1, groups)
        # argmax has no gradient, so the grouping network keeps its initial weights.
        self.grouping = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(shape)) for shape in shapes
        )
        self.grouping.requires_grad_(False)

    def propagate_all(
        self, table: Tensor, operator: SparseOperator, noise: Noise | None = None
    ) -> LayerStack:
        (layer,) = spmm(operator, table)
        group_mask = self._compute_group_mask(table + layer)
        states = table[:, None].expand(-1, self.groups, -1)  # X: (nodes, groups, dim)
        layers, messages = [table], [table]
        for layer_index in range(1, self.num_layers + 1):
            layers.append(layer if noise is None else noise(layer))
            if layer_index == self.num_layers:
                break
            update = _propagate_within_groups(operator, group_mask, states)
            if noise is not None:
                group_fractions = group_mask / group_mask.sum(dim=1, keepdim=True)
                update = update.addcmul(group_fractions, (layers[-1] - layer).detach()[:, None])
            states = states + update
            messages.append(update.sum(dim=1))
            (layer,) = spmm(operator, messages[-1])
        return LayerStack(layers, NodeSubset(self.graph), table, messages)

    @torch.no_grad()
    def _compute_group_mask(self, features: Tensor) -> Tensor:
        """Return a 0/1 mask: (nodes, groups, 1). A user is in one group, and an item in all."""
        w1, b1, w2, b2 = self.grouping
        hidden = F.leaky_relu(linear(features[: self.graph.users], w1, b1[0]), 0.2)
        if self.training:
            hidden *= (random.sample_uniform(hidden) >= _GROUPING_DROPOUT) / (1 - _GROUPING_DROPOUT)
        user_mask = F.one_hot(linear(hidden, w2, b2[0]).argmax(dim=1), self.groups).to(features)
        return torch.cat([user_mask, user_mask.new_ones(self.graph.items, self.groups)])[:, :, None]


def _propagate_within_groups(
    operator: SparseOperator, group_mask: Tensor, states: Tensor
) -> Tensor:
    """Compute Â_c X_c for all groups in one product, masking other users on both sides of Â."""
    return group_mask * spmm(operator, (group_mask * states).flatten(1))[0].view(states.shape)
