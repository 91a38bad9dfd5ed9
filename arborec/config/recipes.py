"""Combines the recipes of a run's components. Each defines its own rule and published settings.

The default recipe's constants were chosen on validation; docs/training.md says on which data.
"""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from arborec.backbones import Backbone
from arborec.baselines import Baseline
from arborec.config.provenance import RECIPE_RUN_OPTIONS
from arborec.config.registry import BASE_CLASSES, BUILT_IN_CLASSES
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.model import Model
from arborec.settings import Config, build_settings_class, get_section
from arborec.ssl import Objective

_COMMON_OPTIONS: Config = {"anneal": True, "monitor": "ndcg@20", "valid_users": 10_000}


def derive_default_recipe(model: Model, typed_flags: Config) -> Config:
    """Derive a schedule from the graph's size, then apply each component's `recipe`.

    `typed_flags` are the user's options. Derived options that depend on one use its typed value.
    """
    interaction_count = int(model.backbone.graph.interactions.sum())
    # Each step propagates over the whole graph, so a bounded number keeps an epoch's cost linear.
    steps_per_epoch = (
        8 if model.backbone.geometry.curved else min(max(round(interaction_count / 40_000), 2), 8)
    )
    recipe = _COMMON_OPTIONS | {
        "batch_size": -(-interaction_count // steps_per_epoch),
        "epochs": 300,
        "patience": 30,
    }
    typed_run_options = {
        key: value for key, value in typed_flags.items() if key in RECIPE_RUN_OPTIONS
    }
    for component_type, component in get_components(model).items():
        recipe |= _add_prefix(
            component_type,
            component.recipe(get_section(typed_flags, component_type) | recipe | typed_run_options),
        )
    recipe |= typed_run_options
    steps_per_epoch = -(-interaction_count // recipe["batch_size"])
    return {
        "validate_every": _compute_validation_interval(model.backbone, steps_per_epoch)
    } | recipe


def get_components(model: Model) -> dict[str, Any]:
    """Return the components by type, in the order in which their recipes apply."""
    return {"backbone": model.backbone, "loss": model.loss, "ssl": model.objective}


def derive_baseline_recipe(baseline: type[Baseline], graph: Graph) -> Config:
    return _COMMON_OPTIONS | _add_prefix("baseline", baseline.recipe(graph))


def get_paper_recipe(
    backbone_class: type[Backbone], objective_class: type[Objective], data_name: str
) -> Config:
    """Take width, depth and optimizer from the backbone's paper, and `ssl.*` from the objective's.

    A backbone that leaves its pooling to the objective is the one that the objectives were
    published with, so there the objective's paper gives everything.
    """

    def select_published_options(published: Mapping[str, Config]) -> Config:
        return published.get(data_name, next(iter(published.values()), {}))

    objective_flags = _add_prefix(
        "ssl", select_published_options(objective_class.get_published_configs(backbone_class))
    )
    if backbone_class.pooling is None and objective_flags:
        return objective_flags
    ssl_flags = {key: value for key, value in objective_flags.items() if key.startswith("ssl.")}
    return _add_prefix("backbone", select_published_options(backbone_class.published)) | ssl_flags


def check_recipe_keys(
    component_type: str, component: Any, argument: Any, flags: Collection[str]
) -> None:
    """Reject a key that the component's own `recipe(argument)` adds, and that names no option."""
    cls: Any = component if isinstance(component, type) else type(component)
    if "recipe" in vars(cls) and cls not in BASE_CLASSES.values():
        keys = component.recipe(argument).keys() - super(cls, component).recipe(argument).keys()
        _check_keys(component_type, cls, "recipe", keys, flags)


def check_declared_keys(component_type: str, cls: type, flags: Collection[str]) -> None:
    """Reject an unknown option that the class adds to `tuned_options` or `published`."""

    def get_keys(owner: type, attribute: str) -> set[str]:
        return {key for options in getattr(owner, attribute, {}).values() for key in options}

    for attribute in vars(cls).keys() & {"tuned_options", "published"}:
        inherited = {key for base in cls.__bases__ for key in get_keys(base, attribute)}
        _check_keys(component_type, cls, attribute, get_keys(cls, attribute) - inherited, flags)


def _check_keys(
    component_type: str, cls: type, attribute: str, keys: Iterable[str], flags: Collection[str]
) -> None:
    """Another component's key, such as `backbone.layers`, need only exist in a built-in class."""
    for key in sorted(keys):
        (flag,) = _add_prefix(component_type, {key: None})
        owner_type, _, name = flag.partition(".")
        if flag in flags or flag in RECIPE_RUN_OPTIONS:
            continue
        other_classes = (
            BUILT_IN_CLASSES.get(owner_type, {}).values() if owner_type != component_type else ()
        )
        if not any(name in build_settings_class(other).model_fields for other in other_classes):
            keys_in_use = [each.removeprefix(f"{component_type}.") for each in flags]
            matches = difflib.get_close_matches(key, keys_in_use, n=1)
            raise ArborecError(
                f"{cls.__name__}.{attribute} sets {key!r}, and there is no option --{flag}; "
                + (f"did you mean {matches[0]!r}?" if matches else "correct or remove that key")
            )


def _add_prefix(component_type: str, settings: Config) -> Config:
    """Prefix each key with `component_type`, unless it has a prefix or is a run option."""
    return {
        name if name in RECIPE_RUN_OPTIONS or "." in name else f"{component_type}.{name}": value
        for name, value in settings.items()
    }


def _compute_validation_interval(backbone: Backbone, steps_per_epoch: int) -> int:
    """Return the epochs between validations that keep them under a fifth of the run time.

    Costs are estimated, in nanoseconds on two cores, as measuring them would not be reproducible.
    """
    graph = backbone.graph
    layer_cost = 0.15 * graph.interactions.nnz + (1 if backbone.linear else 5) * graph.nodes
    epoch_cost = steps_per_epoch * (1e6 + backbone.dim * backbone.num_layers * layer_cost)
    epoch_cost += 150 * graph.interactions.nnz
    user_count = min(graph.users, _COMMON_OPTIONS["valid_users"])
    validation_cost = 1e7 + user_count * (15_000 + graph.items * (0.3 + 0.007 * backbone.width))
    return math.ceil(5 * validation_cost / epoch_cost)
