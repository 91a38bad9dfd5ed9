"""Registries of the poolings and regularisers that backbones and objectives select by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from arborec.backbones.view import View
from arborec.graph import Batch
from arborec.losses import compute_norm_penalty, compute_squared_penalty


def sum_layers(layers: list[Tensor]) -> Tensor:
    """Sum tensors of equal shape, with a single allocation."""
    result = layers[0] + layers[1] if len(layers) > 1 else layers[0]
    for layer in layers[2:]:
        result += layer
    return result


def average_layers(layers: list[Tensor]) -> Tensor:
    """Average tensors of equal shape. The result never aliases an input."""
    return sum_layers(layers).div_(len(layers)) if len(layers) > 1 else layers[0].clone()


# Each function maps E⁰..Eᴸ, each (rows, dim), to Z.
POOLINGS: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "mean": average_layers,
    "sum": sum_layers,
    "concat": lambda layers: torch.cat(layers, dim=1),
    "mean_from_layer_1": lambda layers: average_layers(layers[1:]),
    "sum_from_layer_1": lambda layers: sum_layers(layers[1:]),
}

# Each function returns a scalar, which the caller multiplies by the backbone's `reg`.
REGULARISERS: dict[str, Callable[[View, Batch], Tensor]] = {
    "embedding_squares": lambda view, batch: compute_squared_penalty(view.layers[0], *batch.sides),
    "embedding_norms": lambda view, batch: compute_norm_penalty(view.layers[0], *batch.sides),
    "output_norms": lambda view, batch: compute_norm_penalty(view.output, *batch.sides),
    "positive_output_norms": lambda view, batch: compute_norm_penalty(
        view.output, *batch.sides[:2]
    ),
    "none": lambda view, batch: view.source.table.new_zeros(()),
}
