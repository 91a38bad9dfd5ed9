"""The result types of a propagation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from arborec.graph import NodeEmbeddings, NodeSubset

# Maps a layer (rows, dim) to that layer plus an offset that has no gradient.
Noise = Callable[[Tensor], Tensor]


class LayerStack(NamedTuple):
    """The layers of one propagation, and the intermediate results that another can reuse."""

    layers: list[Tensor]
    """E⁰..Eᴸ, each (rows, dim)."""
    rows: NodeSubset
    """The nodes that `layers` holds."""
    table: Tensor
    """E⁰ of every node: (nodes, dim)."""
    messages: list[Tensor]
    """Each layer's input to the operator: (nodes, dim). Empty unless `rows` is all nodes."""
    first_product: Tensor | None = None
    """The operator times the first message, which is the same with and without noise."""


@dataclass(frozen=True)
class View:
    """The output Z and the layers of one propagation, indexed by node.

    `view.output[batch.users]` is (B, width), and `view.layers[1][batch.users]` is (B, dim).
    """

    source: LayerStack
    output: NodeEmbeddings

    @property
    def layers(self) -> list[NodeEmbeddings]:
        return [NodeEmbeddings(layer, self.source.rows) for layer in self.source.layers]
