"""The base class of self-supervised objectives."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from arborec.backbones.base import Backbone
from arborec.backbones.pooling import POOLINGS, REGULARISERS
from arborec.backbones.rates import is_tiny, round_significant
from arborec.backbones.view import LayerStack, Noise, View
from arborec.errors import ArborecError
from arborec.graph import Batch, Graph, NodeEmbeddings, NodeSubset
from arborec.kernels import Index
from arborec.losses.reduction import Reduction, compute_weight_factor
from arborec.settings import Config, Configurable, Space, Within
from arborec.ssl.edges import EdgeDropout

Weight = Annotated[float, Field(ge=0, description="weight of the self-supervised terms")]
Temperature = Annotated[float, Field(gt=0, description="softmax temperature T")]
ContrastedRows = Annotated[
    int | None, Field(ge=2, description="triples contrasted per batch; None uses all")
]
KeyCount = Annotated[
    int | None, Field(ge=1, description="negatives sampled per node type; None uses all")
]

# The default number of contrasted triples. The cost of a contrastive term is quadratic in it.
CONTRASTED_ROWS = 1024
MIN_CONTRAST_FRACTION = 0.1
_SPARSE_DENSITY = 6e-4


def compute_contrast_fraction(graph: Graph) -> float:
    """Return the factor on an objective's weight: 1 on sparse data, down to 0.1 on dense data.

    A contrastive term pushes popular items apart, which hurts more as density grows. Tiny graphs
    get 0.01, because little besides popularity can be learnt from them.
    """
    if is_tiny(graph):
        return 0.01
    density = graph.interactions.nnz / (graph.users * graph.items)
    return min(max(_SPARSE_DENSITY / density, MIN_CONTRAST_FRACTION), 1)


class Objective(Configurable, nn.Module):
    """Adds loss terms to a backbone's training. This base class adds none.

    A subclass overrides `terms`, and may replace the pooling, the regulariser or the main loss.

    Args:
        backbone: any backbone. An objective uses only the `Backbone` interface.

    Example:
        >>> from arborec import backbones
        >>> class Shrink(Objective):
        ...     def terms(self, view, batch):
        ...         return {"shrink": view.output[batch.users].square().sum(dim=1).mean()}
        >>> encoder = backbones.LightGCN(torch.eye(3, 5), dim=8)
        >>> objective = Shrink(encoder)
        >>> view = objective.build_view(encoder.propagate_subset(NodeSubset(encoder.graph)))
        >>> batch = Batch(torch.tensor([0, 1]), torch.tensor([3, 4]), torch.tensor([6, 7]))
        >>> list(objective.terms(view, batch))
        ['shrink']
    """

    needs_layers = False
    """Whether the backbone must have at least one propagation layer."""
    all_rows = False
    """Whether `terms` reads nodes outside the batch."""
    replaces_loss = False
    """Whether the terms replace the main loss and the regulariser."""
    reduction: Reduction = "mean"
    """How each term is reduced: a `mean` or a `sum` over the triples, or `global`."""
    pooling: str | None = None
    """The pooling in the objective's paper. Used if the backbone's `pooling` is `None`."""
    regulariser: str | None = None
    """The regulariser in the objective's paper. Used if the backbone's `regulariser` is `None`."""
    weight = 1.0
    """Multiplies every term."""
    rows: int | None = None
    """`terms` receives only the first `rows` triples of the shuffled batch; `None` is all."""
    published: frozendict[str, Config] = frozendict()
    """The paper's non-default settings per data set. Other data sets use the first entry."""
    tuned_options: frozendict[str, Config] = frozendict()
    """The default recipe's options, tuned on sparse data with `CONTRASTED_ROWS` triples.

    The keys are `default`, and optionally `unit_layers` and `curved` for backbones with those
    attributes. Curved backbones need a higher temperature: a margin loss has no gradient once the
    margin is met, so nothing would counteract the contrastive term's repulsion of neighbours.
    """
    space: Space = frozendict({"weight": Within(10), "temperature": Within(2), "eps": Within(3)})
    """The search space of `arborec tune`. Options that the class lacks are ignored."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        if self.needs_layers and backbone.num_layers == 0:
            raise ArborecError(
                f"objective {type(self).__name__} contrasts propagated layers, and backbone "
                f"{type(backbone).__name__} has none; pass a graph backbone, such as "
                "--backbone lightgcn"
            )
        self.backbone = backbone
        self._is_concatenated = backbone.concatenates

    # Hooks for subclasses.

    def terms(self, view: View, batch: Batch) -> dict[str, Tensor]:
        """Return scalar loss terms by name, not yet multiplied by `weight`."""
        return {}

    def start_epoch(self, epoch: int) -> None:
        """Called before the first step of each epoch. `epoch` is 0-based.

        A run that resumes mid-epoch does not call it again, so store its results in buffers.
        """

    def noise(self) -> Noise | None:
        """Return the function that perturbs each layer of the main view in training, if any."""
        return None

    def pool(self, layers: list[Tensor], rows: NodeSubset) -> Tensor:
        """Pool E⁰..Eᴸ, each (rows, dim), into Z: (rows, width)."""
        if self.pooling and self.backbone.pooling is None:
            return POOLINGS[self.pooling](layers)
        return self.backbone.pool(layers, rows)

    def penalty(self, view: View, batch: Batch) -> Tensor:
        if self.regulariser and self.backbone.regulariser is None:
            return self.backbone.reg * REGULARISERS[self.regulariser](view, batch)
        return self.backbone.penalty(view, batch)

    def recipe(self, run: Config) -> Config:
        """Return default hyperparameters.

        `run` holds those resolved so far, such as `batch_size` and the backbone's `lr`, and the
        user's overrides of this objective's options.
        """
        return self.build_scaled_recipe(run, compute_contrast_fraction(self.backbone.graph))

    @classmethod
    def get_published_configs(cls, backbone: type[Backbone]) -> Mapping[str, Config]:
        """Return `published`, without the settings that do not apply to `backbone`."""
        return cls.published

    # Helpers for subclasses.

    def build_view(self, source: LayerStack) -> View:
        """Pool the layers of `source`, and return them with the output."""
        return View(source, NodeEmbeddings(self.pool(source.layers, source.rows), source.rows))

    def view_over(self, edges: EdgeDropout, *node_lists: Index) -> View:
        """Propagate over the edges that `edges` keeps, and return a view of `node_lists`."""
        rows = self.select_pooling_nodes(*node_lists)
        return self.build_view(self.backbone.propagate_subset(rows, operators=edges.operators))

    def compute_contrast_output(self, source: LayerStack) -> NodeEmbeddings:
        """Return Z without a concatenated E⁰, which is equal in all views and reveals the match."""
        if self._is_concatenated:
            return NodeEmbeddings(torch.cat(source.layers[1:], dim=1), source.rows)
        return self.build_view(source).output

    def select_pooling_nodes(self, *node_lists: Index) -> NodeSubset:
        """Return the nodes that must be computed to pool the output of `node_lists`."""
        return NodeSubset(self.backbone.graph, *(() if self.backbone.all_rows else node_lists))

    def build_scaled_recipe(self, run: Config, weight_fraction: float) -> Config:
        """Return the backbone's `tuned_options`, with `weight` scaled by `weight_fraction`."""
        backbone_type = "unit_layers" if self.backbone.unit_layers else "default"
        backbone_type = "curved" if self.backbone.geometry.curved else backbone_type
        options = self.tuned_options.get(backbone_type, self.tuned_options.get("default", {}))
        recipe = {"rows": CONTRASTED_ROWS} | options
        if "weight" in recipe:
            row_count = min(run.get("rows", recipe["rows"]) or run["batch_size"], run["batch_size"])
            factor = compute_weight_factor(self.reduction, row_count, CONTRASTED_ROWS)
            recipe["weight"] = round_significant(recipe["weight"] * weight_fraction * factor)
        return recipe
