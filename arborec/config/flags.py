"""Reading and merging options, as one flat mapping keyed by flag name."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from arborec.config import registry
from arborec.config.migration import infer_provenance
from arborec.config.options import MethodSettings
from arborec.config.provenance import PROVENANCE, Command, Provenance, is_derivable
from arborec.config.run import RunConfig
from arborec.config.yaml_file import read_yaml
from arborec.errors import ArborecError
from arborec.settings import Config, build_settings_class, get_section

log = logging.getLogger("arborec")

# The options that take both a name and nested options, such as `backbone` and `backbone.dim`.
_NAMED_OPTIONS = (*registry.BASE_CLASSES, "data")


def flatten_options(options: Mapping[str, Any]) -> Config:
    """Flatten nested options: `{"ssl": {"name": SGL, "x": 8}}` to `{"ssl": "sgl", "ssl.x": 8}`."""
    flat: Config = {}
    for key, value in options.items():
        if isinstance(value, Mapping) and "." not in str(key):
            for nested_key, nested_value in value.items():
                flat[
                    key if key in _NAMED_OPTIONS and nested_key == "name" else f"{key}.{nested_key}"
                ] = nested_value
        else:
            flat[str(key)] = value
    return {
        k: registry.get_component_name(v) if isinstance(v, type) else v for k, v in flat.items()
    }


def read_flags(path: Path, is_run_config: bool = False) -> Config:
    """Read every option of a YAML file, with its `provenance` if a run wrote it."""
    options = read_yaml(path)
    if not (options and isinstance(options, dict)):
        raise ArborecError(
            f"{path} is empty or damaged: it must have one `flag: value` per line; "
            "restore it, or pass another file"
        )
    flags = flatten_options(options)
    try:
        provenance = Provenance.from_flags(flags) or infer_provenance(flags)
    except ArborecError as error:
        raise ArborecError(
            f"{path} has a damaged `{PROVENANCE}` section ({error}); restore it, or delete it"
        ) from None
    is_in_run = path.with_name("split.fingerprint").exists()
    if provenance is None and (is_run_config or (is_in_run and path.name == "config.yaml")):
        raise ArborecError(
            f"{path} is damaged: it lacks `{PROVENANCE}` and options that every run writes; "
            "restore it, or move it out of the run directory and pass it as --config"
        )
    if is_run_config or is_in_run:
        registry.reject_code_in_directory(path.parent, flags)
    return flags | (provenance.to_prefixed_flags() if provenance else {})


def read_typed_flags(path: Path, command: Command) -> Config:
    """Read a config for `command`, without its derived values. An edited value counts as typed."""
    flags = read_flags(path)
    if (provenance := Provenance.from_flags(flags)) is None:
        return flags
    if provenance.command != command:
        raise ArborecError(
            f"{path} is from a run of `arborec {provenance.command}`; use it with that command"
        )
    derived = provenance.derived
    return {k: v for k, v in flags.items() if k not in derived or derived[k] != v}


def apply_overrides(file_flags: Config, overrides: Config) -> Config:
    """Merge flags over a config file's. `--baseline` and `--backbone` replace each other."""
    replaced = set(MethodSettings.model_fields) if "baseline" in overrides else set()
    if overrides.keys() & MethodSettings.model_fields.keys():
        replaced.add("baseline")
    flags = {key: value for key, value in file_flags.items() if key not in replaced} | overrides
    method = {key: value for key, value in flags.items() if key in registry.BASE_CLASSES}
    return drop_unsupported_options(flags, file_flags, overrides, [method])


def drop_unsupported_options(
    flags: Config, file_flags: Config, overrides: Config, methods: Iterable[Config]
) -> Config:
    """Drop the file's options that none of the `methods` has, if its components were replaced."""
    component_keys = overrides.keys() & {*registry.BASE_CLASSES, "backbones", "baselines"}
    is_replaced = any(overrides[key] != file_flags.get(key) for key in component_keys)
    # A run's components may also have been replaced by editing its file.
    keys = file_flags if is_replaced else file_flags.get(f"{PROVENANCE}.typed", ())
    inherited = [key for key in keys if is_derivable(key) and key in flags and key not in overrides]
    if not inherited:
        return flags
    supported = {key for method in methods for key in RunConfig.parse(method).to_flags()}
    if dropped := [key for key in inherited if key not in supported]:
        options = ", ".join(f"--{key} {flags[key]}" for key in dropped)
        log.warning("Dropped from --config, as the new components lack them: %s.", options)
    return {key: value for key, value in flags.items() if key not in dropped}


def drop_unused_sweep_options(flags: Config) -> Config:
    """Drop other built-in components' options in a W&B sweep, and for `--ssl none`."""
    in_sweep, unused = "WANDB_SWEEP_ID" in os.environ, []
    for component_type, classes in registry.BUILT_IN_CLASSES.items():
        if flags.get(component_type) and (
            in_sweep or (component_type, flags[component_type]) == ("ssl", "none")
        ):
            supported = build_settings_class(
                registry.find_component_class(component_type, str(flags[component_type]))
            ).model_fields.keys()
            built_in = {
                name for cls in classes.values() for name in build_settings_class(cls).model_fields
            }
            foreign = built_in - supported
            unused += [
                f"{component_type}.{name}"
                for name in get_section(flags, component_type)
                if name in foreign
            ]
    if unused:
        log.warning("Ignored --%s, which the selected components do not have.", ", --".join(unused))
    return {key: value for key, value in flags.items() if key not in unused}
