"""The configs of formats 1 and 2, which list every option and have no `provenance`."""

from typing import Any

from arborec.config.options import TrainingSettings, ValidationSettings
from arborec.config.provenance import Provenance, is_derivable
from arborec.config.recipes import get_paper_recipe
from arborec.config.registry import BASE_CLASSES, BUILT_IN_CLASSES
from arborec.config.run import get_data_label
from arborec.settings import Config, get_default_options

# fmt: off
_COMMON_KEYS = frozenset({
    "data", "data.min_rating", "data.core", "data.keep_repeats", "data.split", "data.seed",
    "data.user", "data.item", "data.rating", "data.time", "data.name", "data.time_format",
    "data.header", "data.layout", "data.encoding", "data.member", "data.sheet",
    "monitor", "k", "metrics", "seed", "refit", "final",
})
_AUTO_KEYS = _COMMON_KEYS | {"minutes", "wrmf"}
_BASELINE_KEYS = _COMMON_KEYS | {
    "baseline", "recipe", "valid_users", "devices", "logger", "checkpoint_seconds",
    "wandb.project", "wandb.name", "wandb.group", "wandb.artifact",
}
_BACKBONE_KEYS = _BASELINE_KEYS - {"baseline"} | {
    "backbone", "ssl", "loss", "epochs", "batch_size", "lr", "dense_lr", "weight_decay",
    "max_move", "sampler", "anneal", "patience", "min_epochs", "validate_every",
}

# What the default recipes of those formats set: options that they computed, and fixed values.
_COMPUTED_OPTIONS = frozenset({
    "batch_size", "lr", "dense_lr", "weight_decay", "sampler", "validate_every", "backbone.reg",
    "ssl.weight", "ssl.gamma", "ssl.clusters", "baseline.beta", "baseline.negatives",
    "baseline.rho", "baseline.item_weight", "baseline.reg", "baseline.margin_weight",
    "baseline.curvature", "baseline.dropout",
})
_FIXED_VALUES: frozendict[str, tuple[Any, ...]] = frozendict({
    "epochs": (150, 300, 600), "patience": (30, 90), "min_epochs": (1,), "anneal": (True,),
    "max_move": (None, 0.02), "monitor": ("ndcg@20",), "valid_users": (2000, 10_000),
    "backbone.dropout": (0.6,), "backbone.initial_bias": (3,), "backbone.start": ("identity",),
    "loss.margin": (0.5,), "ssl.rows": (1024,), "ssl.keys": (1024,), "ssl.spread_rows": (1024,),
    "ssl.iterations": (1,), "ssl.decay": (1e-5,), "ssl.eps": (0.02, 0.1, 0.4),
    "ssl.temperature": (0.1, 0.2, 0.5, 1),
})
# fmt: on


def infer_provenance(flags: Config) -> Provenance | None:
    """Return the provenance of a config that has every key of its format, and else `None`.

    An option counts as typed only if neither a default nor the recipe could have given its value.
    No component outside Arborec is imported.
    """
    if flags.keys() >= _AUTO_KEYS:
        return Provenance.from_options("auto", flags, typed=flags)
    if not (flags.keys() >= _BACKBONE_KEYS or flags.keys() >= _BASELINE_KEYS):
        return None
    classes = {key: BUILT_IN_CLASSES[key].get(str(flags.get(key)).lower()) for key in BASE_CLASSES}
    backbone: Any = classes["backbone"]
    if backbone and flags["loss"] is None:
        classes["loss"] = BUILT_IN_CLASSES["loss"].get(backbone.loss)
    defaults = {
        f"{component_type}.{name}": list(value) if isinstance(value, tuple) else value
        for component_type, cls in classes.items()
        for name, value in (get_default_options(cls) if cls else {}).items()
    }

    if flags["recipe"] == "paper":
        objective: Any = classes["ssl"] or BUILT_IN_CLASSES["ssl"]["none"]
        label = get_data_label(str(flags["data"]))
        recipe = get_paper_recipe(backbone, objective, label) if backbone else {}
        expected = (
            TrainingSettings().to_flags() | ValidationSettings().to_flags() | defaults | recipe
        )
        derived = {key for key, value in expected.items() if flags.get(key) == value}
    else:
        derived = {key for key, value in defaults.items() if flags.get(key) == value}
        derived |= {key for key, values in _FIXED_VALUES.items() if flags.get(key) in values}
        derived |= _COMPUTED_OPTIONS | ({"epochs", "patience"} if "baseline" in flags else set())
        layer_count = flags.get("backbone.layers")
        is_dense_simgcl = (layer_count, flags.get("ssl.eps")) == (2, 0.4)
        if is_dense_simgcl or (layer_count, flags.get("backbone")) == (1, "lightgcnpp"):
            derived.add("backbone.layers")
    # An option that its component lacks shows that the file was edited. It must stay an error.
    derived |= {
        key
        for key in filter(is_derivable, flags)
        if classes.get(key.partition(".")[0]) and key not in defaults
    }
    return Provenance.from_options("train", flags, typed=flags.keys() - derived)
