"""XSimGCL (Yu et al., 2023): https://arxiv.org/abs/2209.02544"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from arborec.backbones import Backbone
from arborec.backbones.pooling import average_layers
from arborec.backbones.view import Noise, View
from arborec.errors import ArborecError
from arborec.graph import Batch, NodeEmbeddings
from arborec.losses import in_batch_info_nce
from arborec.ssl.base import ContrastedRows, Temperature, Weight
from arborec.ssl.simgcl import Eps, SimGCL


class XSimGCL(SimGCL):
    """Uses one noisy view for the main loss, and contrasts its output with one of its layers.

    The noise and the InfoNCE term are SimGCL's. If Z is wider than a layer, mean(E¹..Eᴸ) replaces
    it in that term.

    Args:
        backbone: any backbone with at least one propagation layer.
        weight: the weight of the self-supervised terms.
        temperature: T, the softmax temperature.
        eps: the L2 norm of the noise added to each row of each layer.
        layer: the index of the layer that is contrasted with the output.
        rows: the number of triples contrasted per batch; `None` uses all.

    Example:
        >>> from arborec import backbones, graph
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = XSimGCL(encoder, layer=2)
        >>> view = objective.build_view(encoder.propagate_subset(graph.NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['xsimgcl']
    """

    published = frozendict({"yelp2018": {"batch_size": 2048}})
    tuned_options = frozendict(
        {
            "default": {"weight": 0.05},
            "unit_layers": {"weight": 0.01, "eps": 0.1},
            "curved": {"weight": 0.005, "temperature": 1.0, "eps": 0.02},
        }
    )

    def __init__(
        self,
        backbone: Backbone,
        *,
        weight: Weight = 0.2,
        temperature: Temperature = 0.15,
        eps: Eps = 0.2,
        layer: Annotated[int, Field(ge=0, description="index of the contrasted layer")] = 1,
        rows: ContrastedRows = None,
    ) -> None:
        super().__init__(backbone, weight=weight, temperature=temperature, eps=eps, rows=rows)
        if layer > backbone.num_layers:
            raise ArborecError(
                f"--ssl.layer {layer}: must be from 0 to {backbone.num_layers}, the backbone's "
                "layer count; lower it, or raise --backbone.layers"
            )
        self.layer = layer

    def noise(self) -> Noise:
        return self.add_noise

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        output = view.output
        if output.values.shape[1] != self.backbone.dim:  # Z is wider than a layer.
            output = NodeEmbeddings(average_layers(view.source.layers[1:]), output.rows)
        layer = view.layers[self.layer]
        return {"xsimgcl": in_batch_info_nce(output, layer, batch, self.temperature)}
