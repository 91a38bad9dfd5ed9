"""Expands a study's options into its methods, each with a label and its flags."""

import itertools
import re
from typing import Any

from arborec.config.flags import drop_unsupported_options, flatten_options, read_typed_flags
from arborec.config.provenance import PROVENANCE
from arborec.config.run import RunConfig, format_method_name
from arborec.errors import ArborecError
from arborec.files import normalize_path
from arborec.settings import Config, Settings, get_section, parse_option_group, split_list_value


class MethodGrid(Settings):
    backbones: tuple[Any, ...] = ()
    """backbones, each with every objective [ntcf]"""
    ssl: tuple[Any, ...] = ("none",)
    """objectives"""
    baselines: tuple[Any, ...] | None = None
    """popularity, recent, itemknn, ease, chebycf, wrmf, neumf, ultragcn, cml, transcf, lrml, sml,
    vaecf, hae, hvae, or none [popularity itemknn chebycf]"""


def read_study_options(flags: Config, default_baselines: tuple[str, ...] = ()) -> Config:
    """Merge `flags` over their `config` file. A config of `train` is a study of one method."""
    for plural, name in (("backbones", "backbone"), ("baselines", "baseline")):
        if isinstance(flags.get(plural), type | dict):
            flags = {name if key == plural else key: value for key, value in flags.items()}
    flags = flatten_options(flags)
    path = flags.pop("config", None)
    file_flags = read_typed_flags(normalize_path(path), "train") if path else {}
    options = file_flags | flags
    for name, plural in (("backbone", "backbones"), ("baseline", "baselines"), ("seed", "seeds")):
        if name in options:
            value = options.pop(name)
            options[plural] = [value] if name in flags else options.get(plural, [value])
    methods = _list_methods(options, default_baselines).values()
    components = (_get_shared_loss(options, method) | method for method in methods)
    return drop_unsupported_options(options, file_flags, flags, components)


def _list_methods(options: Config, default_baselines: tuple[str, ...]) -> dict[str, Config]:
    """Return each method's own flags by label, before shared and varied options are added."""
    grid = parse_option_group(MethodGrid, options)
    variants = {
        label: _parse_variant(label, method_flags)
        for label, method_flags in get_section(options, "variants").items()
    }
    backbones = grid.backbones or (() if variants or grid.baselines else ("ntcf",))
    baselines = default_baselines if grid.baselines is None else grid.baselines
    grid_methods = [flatten_options({"backbone": b, "ssl": s}) for b in backbones for s in grid.ssl]
    grid_methods += [flatten_options({"baseline": name}) for name in baselines if name != "none"]
    return _label_methods(grid_methods) | variants


def _get_shared_loss(options: Config, method: Config) -> Config:
    return {"loss": options["loss"]} if "loss" in options and "baseline" not in method else {}


def expand_methods(options: Config, default_baselines: tuple[str, ...] = ()) -> dict[str, Config]:
    """Return each method's flags by label. `vary.X` expands to one method per value."""
    varied = get_section(options, "vary")
    shared = {
        key: value
        for key, value in options.items()
        if key not in MethodGrid.model_fields and not key.startswith(("vary.", "variants."))
    }
    pass_through = {key for key in shared if key.startswith(("trainer.", f"{PROVENANCE}."))}
    methods, used_keys = {}, set[str]()
    for label, method_flags in _list_methods(options, default_baselines).items():
        supported_keys = (
            RunConfig.parse(_get_shared_loss(shared, method_flags) | method_flags).to_flags().keys()
            | pass_through
        )
        used_keys |= supported_keys
        if "baseline" in method_flags:
            supported_keys.discard("compile")
        base = {key: value for key, value in shared.items() if key in supported_keys} | method_flags
        axes = {
            key: split_list_value(values) for key, values in varied.items() if key in supported_keys
        }
        for values in itertools.product(*axes.values()):
            point = flatten_options(dict(zip(axes, values, strict=True)))
            suffix = _format_options({f"vary.{key}": value for key, value in point.items()})
            RunConfig.parse(base | point)
            methods[label + suffix] = base | point
    if not methods:
        raise ArborecError("there is no method to run; pass --backbones or --baselines")
    if unused := sorted((shared.keys() | varied.keys()) - used_keys):
        raise ArborecError(
            f"none of these methods has the option --{unused[0]}; correct or omit it"
        )
    for key in filter(is_data_option, varied):
        raise ArborecError(f"--vary.{key}: a study has one split; run one study for each value")
    if len({slugify_label(label).casefold() for label in methods}) < len(methods):
        raise ArborecError(
            f"two of the labels {list(methods)} differ too little to get distinct directory names; "
            "rename a variant"
        )
    return methods


def _label_methods(methods: list[Config]) -> dict[str, Config]:
    """Key each method by its short name; on a collision by import paths, then also by options."""
    distinct = [flags for index, flags in enumerate(methods) if flags not in methods[:index]]
    labels = [format_method_name(flags) for flags in distinct]

    def resolve_collisions(long_labels: list[str]) -> list[str]:
        pairs = zip(labels, long_labels, strict=True)
        return [short if labels.count(short) == 1 else long for short, long in pairs]

    labels = resolve_collisions([_format_import_paths(flags) for flags in distinct])
    labels = resolve_collisions(
        [_format_import_paths(flags) + _format_options(flags) for flags in distinct]
    )
    return dict(zip(labels, distinct, strict=True))


def _format_import_paths(flags: Config) -> str:
    return "-".join(name for key, name in flags.items() if "." not in key and name != "none")


def _format_options(flags: Config) -> str:
    return "".join(f" {k.rpartition('.')[2]}={value}" for k, value in flags.items() if "." in k)


def match_bare_backbones(methods: dict[str, Config]) -> dict[str, str]:
    """Map the label of each method with an objective to that of the same method without one."""

    def remove_objective(flags: Config) -> Config:
        return {key: value for key, value in flags.items() if key.partition(".")[0] != "ssl"}

    bare = {label: f for label, f in methods.items() if f.get("ssl", "none") == "none"}
    bare_labels = {
        label: bare_label
        for label, flags in methods.items()
        for bare_label in bare
        if label not in bare and remove_objective(flags) == remove_objective(bare[bare_label])
    }
    if not bare_labels:
        raise ArborecError(
            "--against bare needs a backbone both with an objective and with none; "
            "add `none` and an objective to --ssl"
        )
    return bare_labels


def split_label(label: str) -> tuple[str, str, float] | None:
    """Return the method, the last varied option and its value, or `None` if that is no number."""
    match = re.fullmatch(r"(.+) (\w+)=(\d*\.?\d+(e[-+]?\d+)?)", label)
    return (match[1], match[2], float(match[3])) if match else None


def slugify_label(label: str) -> str:
    """Convert `label` to a file name."""
    return re.sub(r"[^\w.=+-]+", "-", label).strip(".-")[:100] or "method"


def _parse_variant(label: str, method_flags: Any) -> Config:
    if not isinstance(method_flags, dict):
        raise ArborecError(
            f"the variant {label!r} must hold `flag: value` lines, not {method_flags!r}"
        )
    flags = flatten_options(method_flags)
    for key in filter(is_data_option, flags):
        raise ArborecError(
            f"a study has one split, so the variant {label!r} cannot set {key}; "
            "move it to the top level"
        )
    return flags


def is_data_option(key: str) -> bool:
    return key.partition(".")[0] == "data"
