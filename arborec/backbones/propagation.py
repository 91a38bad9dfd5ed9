"""Optimised equivalents of `Backbone.propagate_all`, which the tests compare them with.

A step needs the last layer only for the batch's nodes, and layer l only for nodes of depth ≥ l. A
noisy propagation can also reuse intermediate results of the clean one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from arborec.backbones.view import LayerStack, Noise
from arborec.graph import Graph, NodeEmbeddings, NodeSubset, Normalisation
from arborec.kernels import (
    Constant,
    Index,
    SparseOperator,
    compiled,
    spmm,
    straight_through,
    take,
    to_device_index,
)
from arborec.kernels.sparse import Operator

# From this many embedding table elements, a noisy pass uses activation checkpointing.
_RECOMPUTE_THRESHOLD = 1 << 25


class LayerOperator(NamedTuple):
    """The operator's rows for the `nodes` whose depth reaches one layer (`None`: all nodes)."""

    operator: SparseOperator
    nodes: Constant | None


class Operators(NamedTuple):
    """A backbone's normalised adjacency for one edge set. Costs several training steps to build."""

    full: SparseOperator
    """(nodes, nodes)."""
    by_layer: list[LayerOperator]
    depth: Constant
    """Each node's depth: (nodes, 1)."""
    scales: list[Constant]
    """The `Normalisation`'s left, right and loop, each (nodes, 1)."""


class Backbone(Protocol):
    """The interface of `base.Backbone` that propagation uses. Avoids an import cycle."""

    graph: Graph
    operators: Operators
    depth: np.ndarray
    num_layers: int
    linear: bool
    layerwise: bool

    def normalisation(self, graph: Graph) -> Normalisation: ...
    def initial(self) -> Tensor: ...
    def message(self, number: int, own: Tensor) -> Tensor: ...
    def layer(self, number: int, own: Tensor, neighbours: Tensor) -> Tensor: ...
    def propagate_all(
        self, table: Tensor, operator: SparseOperator, noise: Noise | None = None
    ) -> LayerStack: ...


def build_operators(backbone: Backbone, graph: Graph) -> Operators:
    normalisation = backbone.normalisation(graph)
    full_operator, by_layer = graph.build_operator(normalisation), []
    for layer_index in range(1, backbone.num_layers + 1):
        nodes = np.flatnonzero(backbone.depth >= layer_index)
        if len(nodes) == graph.nodes:
            by_layer.append(LayerOperator(full_operator, None))
        else:
            by_layer.append(LayerOperator(full_operator.select_rows(nodes), Constant(nodes)))
    depth, *scales = (Constant(x[:, None].astype(float)) for x in (backbone.depth, *normalisation))
    return Operators(full_operator, by_layer, depth, scales)


def propagate_rows(
    backbone: Backbone,
    operators: Operators,
    rows: NodeSubset,
    noise: Noise | None = None,
    clean: LayerStack | None = None,
) -> LayerStack:
    """Compute E⁰..Eᴸ on `rows`, reusing E⁰ and the first product of `clean` (same edges)."""
    table = backbone.initial() if clean is None else clean.table
    if not backbone.layerwise:
        full_stack = backbone.propagate_all(table, operators.full, noise)
        subset_layers = [take(layer, rows.nodes) for layer in full_stack.layers]
        return full_stack._replace(layers=subset_layers, rows=rows)

    layers, messages, previous, first_product = [], [], table, None
    for layer_index, (operator, active_nodes) in enumerate(operators.by_layer, 1):
        nodes = None if active_nodes is None else active_nodes.on(table)
        is_last = layer_index == backbone.num_layers  # The last layer is needed only on `rows`.
        # Both `layer_input` (on the computed nodes) and `subset_layer` (on `rows`) slice Eˡ⁻¹.
        if (
            layer_index == 1
            and clean is not None
            and clean.first_product is not None
            and not is_last
        ):
            neighbours, layer_input = clean.first_product, take(table, nodes)
            subset_layer = NodeEmbeddings(clean.layers[0], clean.rows).select_subset(rows)
            messages += clean.messages[:1]
        else:
            message = backbone.message(layer_index, previous)
            if is_last and nodes is None and rows.nodes is not None:
                sliced_operator = operator.select_rows_for_step(rows.nodes, table)
                neighbours, layer_input = _multiply_and_select_rows(
                    sliced_operator, message, previous, rows.nodes
                )
                subset_layer = layer_input
            else:
                neighbours, layer_input, subset_layer = _multiply_and_select_rows(
                    operator, message, previous, nodes, rows.nodes
                )
            if rows.nodes is None:  # For a subset, storing messages would retain full layers.
                messages.append(message)
        if layer_index == 1:
            first_product = neighbours
        layers.append(subset_layer)
        previous = backbone.layer(layer_index, layer_input, neighbours)
        if noise is not None:
            previous = noise(previous)
        if nodes is not None and is_last:
            previous = _fill_with_initial(previous, nodes, layers[0], rows)
        elif nodes is not None:
            previous = _fill_with_initial(previous, nodes, table, NodeSubset(backbone.graph))
    layers.append(previous if backbone.num_layers else take(table, rows.nodes))
    return LayerStack(layers, rows, table, messages if rows.nodes is None else [], first_product)


def propagate_noisy(
    backbone: Backbone, clean: LayerStack, rows: NodeSubset, noise: Noise
) -> LayerStack:
    """Propagate with `noise` on a subset of `clean.rows`, reusing the results of `clean`."""
    if not backbone.linear:
        run_noisy_pass = partial(propagate_rows, backbone, backbone.operators, rows, noise, clean)
        table = clean.table
        if (
            isinstance(table, Tensor)
            and compiled.is_available(table)
            and table.numel() >= _RECOMPUTE_THRESHOLD
        ):
            return checkpoint(run_noisy_pass, use_reentrant=False)
        return run_noisy_pass()
    # Additive noise does not change a linear layer's gradient, so return the noisy value with the
    # clean layer's gradient (straight-through). This saves a backward pass through the graph.
    with torch.no_grad():
        noisy = propagate_rows(backbone, backbone.operators, rows, noise, clean)
    clean_layers = [NodeEmbeddings(layer, clean.rows).select_subset(rows) for layer in clean.layers]
    pairs = zip(noisy.layers, clean_layers, strict=True)
    return noisy._replace(layers=[straight_through(*pair) for pair in pairs])


def propagate_with_adjacency(
    backbone: Backbone,
    main: LayerStack,
    rows: NodeSubset,
    multiply_adjacency: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Compute E⁰..Eᴸ on `rows`, aggregating the messages of `main` with another adjacency.

    `main` must hold all nodes. `multiply_adjacency` multiplies (nodes, dim) by an unnormalised
    matrix, which is normalised here with the training graph's degrees.
    """
    left, right, loop = (scale.on(main.table) for scale in backbone.operators.scales)
    depth = backbone.operators.depth.on(main.table)
    left, loop, depth = (take(node_values, rows.nodes) for node_values in (left, loop, depth))
    layers = [take(main.table, rows.nodes)]
    for layer_index, (previous, message) in enumerate(
        zip(main.layers, main.messages, strict=False), 1
    ):
        layer_input = take(previous, rows.nodes)
        self_message = layer_input if message is previous else take(message, rows.nodes)
        neighbours = (
            left * take(multiply_adjacency(right * message), rows.nodes) + loop * self_message
        )
        layer = backbone.layer(layer_index, layer_input, neighbours)
        layers.append(torch.where(depth >= layer_index, layer, layers[0]))
    return layers


def _multiply_and_select_rows(
    operator: Operator, message: Tensor, layer: Tensor, *row_sets: Index | None
) -> tuple[Tensor, ...]:
    """Return operator · message, followed by `layer[rows]` for each of `row_sets`."""
    if message is layer:  # One fused backward pass then covers all outputs.
        return spmm(operator, layer, *row_sets)
    return spmm(operator, message)[0], *(take(layer, rows) for rows in row_sets)


def _fill_with_initial(
    computed: Tensor, nodes: Tensor, initial: Tensor, rows: NodeSubset
) -> Tensor:
    """Return a layer on `rows`: `computed` for the rows in `nodes`, and `initial` elsewhere."""
    row_indices = rows.locate_nodes(nodes if rows.nodes is None else nodes.cpu())
    if rows.nodes is not None:
        selected = np.flatnonzero(row_indices.numpy() < len(initial))
        row_indices, computed = take(row_indices, selected), take(computed, selected)
    return initial.index_copy(0, to_device_index(row_indices, initial), computed)
