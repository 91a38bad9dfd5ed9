"""Base class of the graph encoders, with the reference implementation of propagation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from arborec.backbones import rates
from arborec.backbones.pooling import POOLINGS, REGULARISERS
from arborec.backbones.propagation import Operators, build_operators, propagate_rows
from arborec.backbones.view import LayerStack, Noise, View
from arborec.geometry import Geometry
from arborec.graph import Batch, Graph, NodeSubset, Normalisation, as_graph
from arborec.kernels import SparseOperator, spmm, to_device
from arborec.settings import Config, Configurable, Space, Within


class Backbone(Configurable, nn.Module):
    """Eˡ = layer(Eˡ⁻¹, operator · message(Eˡ⁻¹)), and Z = pool(E⁰..Eᴸ).

    The defaults implement LightGCN. A subclass overrides the equations that differ and sets the
    class attributes below. Objectives and recipes read those attributes, never the subclass's type.

    Args:
        graph: a `Graph`, or a (users, items) interaction matrix.
        dim: the embedding dimension.
        depth: the number of layers: an integer, or an array of shape (nodes,). In layers beyond its
            depth, a node's embedding is E⁰.
        reg: the weight of the regulariser.

    Example:
        >>> class Damped(Backbone):
        ...     def layer(self, number, own, neighbours):
        ...         return neighbours / number
        >>> users, items = Damped(np.eye(3, 5), dim=8, depth=2)()
        >>> users.shape, items.shape
        (torch.Size([3, 8]), torch.Size([5, 8]))
    """

    geometry = Geometry()
    """Maps a user's and an item's output embeddings to a score."""
    loss = "bpr"
    """The name of the main loss in the backbone's paper."""
    pooling: str | None = "mean"
    """A key of `POOLINGS`. `None` defers to the objective, and falls back to `mean`."""
    regulariser: str | None = "embedding_squares"
    """A key of `REGULARISERS`. `None` defers to the objective, and falls back to this default."""
    linear = False
    """Whether the layers are fixed linear maps of E⁰, so noisy views can share a backward pass."""
    unit_layers = False
    """Whether each row of E¹..Eᴸ has unit L2 norm."""
    all_rows = False
    """Whether `pool` or `penalty` reads nodes outside the batch."""
    layerwise = True
    """Whether `message` and `layer` define propagation. If not, override `propagate_all`."""
    published: frozendict[str, Config] = frozendict()
    """The paper's non-default settings per data set. Other data sets use the first entry."""
    space: Space = frozendict(
        {
            "lr": Within(5),
            "weight_decay": Within(10),
            "layers": [1, 2, 3, 4],
            "reg": Within(30),
        }
    )
    """The search space of `arborec tune`. Options that the class lacks are ignored."""

    def __init__(self, graph: Any, dim: int, depth: int | np.ndarray, reg: float = 0.0) -> None:
        super().__init__()
        self.graph = as_graph(graph)
        self.dim, self.reg = dim, reg
        self.depth = np.broadcast_to(depth, self.graph.nodes)
        self.num_layers = int(self.depth.max())
        self.table = nn.Parameter(torch.empty(self.graph.nodes, dim))
        for embeddings in self.table.data.split([self.graph.users, self.graph.items]):
            self.initialise(embeddings)
        self.operators = self.build_operators(self.graph)

    # Hooks for subclasses.

    def initialise(self, table: Tensor) -> None:
        """Initialise `table` in place. Called once for the users and once for the items."""
        nn.init.xavier_uniform_(table)

    def normalisation(self, graph: Graph) -> Normalisation:
        """Return the diagonal scales that turn the adjacency into the propagation operator."""
        return graph.get_symmetric_normalisation()

    def initial(self) -> Tensor:
        """Return E⁰: (nodes, dim)."""
        return self.table

    def message(self, number: int, own: Tensor) -> Tensor:
        """Return the messages of layer `number`, given `own` = Eˡ⁻¹. Both are (rows, dim)."""
        return own

    def layer(self, number: int, own: Tensor, neighbours: Tensor) -> Tensor:
        """Return Eˡ for l = `number` (1-based), given `own` = Eˡ⁻¹ and the aggregated messages.

        All tensors are (rows, dim). A step may pass only a subset of the nodes, so each row must be
        computed independently.
        """
        return neighbours

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        """Pool E⁰..Eᴸ, each (rows, dim), into Z: (rows, width)."""
        return POOLINGS[self.pooling or "mean"](layers)

    def penalty(self, view: View, batch: Batch) -> Tensor:
        """Return the regularisation term, a scalar that is already multiplied by `reg`."""
        return self.reg * REGULARISERS[self.regulariser or "embedding_squares"](view, batch)

    def recipe(self, run: Config) -> Config:
        """Return default hyperparameters. `run` holds those resolved so far, e.g. `batch_size`."""
        if self.geometry.curved:
            return rates.derive_hyperbolic_recipe(self.graph, run["batch_size"])
        if self.unit_layers:
            mean_reset_count = np.mean(self.num_layers - self.depth) if self.concatenates else 0
            return rates.derive_unit_layer_recipe(
                self.graph, copy_count=1 + float(mean_reset_count)
            )
        recipe = rates.derive_unnormalised_recipe(self.graph, self.concatenates)
        if self.linear and rates.is_tiny(self.graph):
            decay = rates.derive_tiny_data_decay(self.graph, self._propagate_column)
            recipe["weight_decay"] = max(recipe["weight_decay"], decay)
        return recipe

    # Propagation.

    def propagate_all(
        self, table: Tensor, operator: SparseOperator, noise: Noise | None = None
    ) -> LayerStack:
        """Compute every layer of every node from E⁰: the reference for `propagate_subset`."""
        layers, messages = [table], []
        for layer_index in range(1, self.num_layers + 1):
            messages.append(self.message(layer_index, layers[-1]))
            (neighbours,) = spmm(operator, messages[-1])
            layer = self.layer(layer_index, layers[-1], neighbours)
            if noise is not None:
                layer = noise(layer)
            is_within_depth = self.operators.depth.on(table) >= layer_index
            layers.append(torch.where(is_within_depth, layer, table))
        return LayerStack(layers, NodeSubset(self.graph), table, messages)

    def propagate_subset(
        self, rows: NodeSubset, noise: Noise | None = None, operators: Operators | None = None
    ) -> LayerStack:
        """Compute E⁰..Eᴸ on `rows`. `noise` perturbs each layer; `operators` replaces the edges."""
        return propagate_rows(self, operators or self.operators, rows, noise)

    def build_operators(self, graph: Any) -> Operators:
        """Build the `operators` of `propagate_subset` for another graph with the same nodes."""
        return build_operators(self, as_graph(graph))

    def forward(self, noise: Noise | None = None, graph: Any = None) -> tuple[Tensor, Tensor]:
        """Return Z as (users, width) and (items, width). `graph` replaces the training edges."""
        rows = NodeSubset(self.graph)
        operators = None if graph is None else self.build_operators(graph)
        output = self.pool(self.propagate_subset(rows, noise, operators).layers, rows)
        return output[: self.graph.users], output[self.graph.users :]

    # Properties derived by calling `pool`, so they also hold when a subclass overrides it.

    @property
    def width(self) -> int:
        """The number of columns of Z."""
        return self._pool_dummy_node()[1].shape[1]

    @property
    def concatenates(self) -> bool:
        """Whether Z is the concatenation of E⁰..Eᴸ, with L ≥ 1."""
        layers, output = self._pool_dummy_node()
        return len(layers) > 1 and torch.equal(output, torch.cat(layers, dim=1))

    @torch.no_grad()
    def _propagate_column(self, column: np.ndarray) -> np.ndarray:
        """Return Z (nodes, width) for an E⁰ that is zero except for its first column, `column`."""
        table = torch.zeros_like(self.table)
        table[:, 0] = to_device(column, table)
        stack = self.propagate_all(table, self.operators.full)
        return self.pool(stack.layers, stack.rows).cpu().numpy()

    def _pool_dummy_node(self) -> tuple[list[Tensor], Tensor]:
        layers = [self.table.new_full((1, self.dim), index) for index in range(self.num_layers + 1)]
        return layers, self.pool(layers, NodeSubset(self.graph, np.zeros(1, np.int64)))
