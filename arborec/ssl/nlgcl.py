"""NLGCL (Xu et al., 2025), following its reference implementation.

https://arxiv.org/abs/2507.07522
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from arborec.backbones import Backbone, View
from arborec.backbones.pooling import sum_layers
from arborec.graph import Batch
from arborec.kernels import Index, take
from arborec.losses import info_nce
from arborec.ssl.base import ContrastedRows, Objective, Temperature, Weight


class NLGCL(Objective):
    """Contrasts a node's layer l with layer l − 1 of its neighbour in the triple.

    The terms are alpha · Σ InfoNCE(Eˡ_i, Eˡ⁻¹_u) and (1 − alpha) · Σ InfoNCE(Eˡ_u, Eˡ⁻¹_i). Both
    are sums over l and over the contrasted triples, so they grow with `rows`.

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        alpha: the weight of the user term; the item term gets 1 − alpha.
        groups: the number of layer pairs to contrast, starting from (E¹, E⁰).
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = NLGCL(encoder)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['nlgcl_users', 'nlgcl_items']
    """

    needs_layers = True
    reduction = "sum"
    regulariser = "embedding_norms"
    published = frozendict(
        {
            "kindle": {"backbone.layers": 2, "lr": 5e-4, "min_epochs": 32},
            "yelp": {"backbone.layers": 2, "lr": 5e-4, "min_epochs": 42},
        }
    )
    tuned_options = frozendict(
        {
            "default": {"weight": 2e-6, "temperature": 0.1},
            "unit_layers": {"weight": 5e-6, "temperature": 0.2},
            "curved": {"weight": 1e-6, "temperature": 0.2},
        }
    )

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 5e-5,
        temperature: Temperature = 0.1,
        alpha: Annotated[float, Field(ge=0, le=1, description="weight of the user term")] = 0.6,
        groups: Annotated[int, Field(ge=1, description="pairs of layers to contrast")] = 2,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone)
        self.weight, self.temperature, self.alpha, self.rows = weight, temperature, alpha, rows
        self.groups = min(groups, backbone.num_layers)

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        user_loss = self._compute_contrastive_loss(view, batch.positives, batch.users)
        item_loss = self._compute_contrastive_loss(view, batch.users, batch.positives)
        return {"nlgcl_users": self.alpha * user_loss, "nlgcl_items": (1 - self.alpha) * item_loss}

    def _compute_contrastive_loss(self, view: View, anchors: Index, keys: Index) -> Tensor:
        terms, depth = [], take(self.backbone.operators.depth.on(view.source.table), anchors)[:, 0]
        for layer_index in range(1, self.groups + 1):
            anchor_embeddings = view.layers[layer_index][anchors]
            key_embeddings = view.layers[layer_index - 1][keys]
            # Mask anchors beyond their depth: their layer is E⁰, which aggregates no neighbour.
            anchor_mask = (depth >= layer_index).to(anchor_embeddings.dtype)
            terms.append(info_nce(anchor_embeddings, key_embeddings, self.temperature, anchor_mask))
        return sum_layers(terms)
