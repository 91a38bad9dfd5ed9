"""What a user asked for: keywords over a config file, or over the run that they resume."""

from pathlib import Path
from typing import Any

from arborec.config.flags import (
    apply_overrides,
    drop_unused_sweep_options,
    flatten_options,
    read_typed_flags,
)
from arborec.config.options import RunSettings, SourceSettings
from arborec.config.provenance import Command, Provenance
from arborec.config.run import RunConfig
from arborec.datamodules.catalogue import CATALOGUE
from arborec.datamodules.datamodule import IN_MEMORY
from arborec.datamodules.load import get_source_paths
from arborec.datamodules.options import DataSettings
from arborec.errors import ArborecError
from arborec.files import normalize_path
from arborec.settings import Config, parse_option_group
from arborec.training.run_directory import RunDirectory

# What a resumed run may change, as none of it changes the fits that have begun.
_FREE_ON_RESUME = {
    "data",
    "devices",
    "final",
    "logger",
    "checkpoint_seconds",
    "compile",
    "trainer.accelerator",
    "trainer.num_nodes",
}
_OF_THE_DATA_ALONE = DataSettings.model_fields.keys() - RunSettings.model_fields.keys()


def collect_flags(
    data: Any,
    options: Config,
    config: str | Path | None = None,
    resume: RunDirectory | None = None,
    command: Command = "train",
) -> tuple[Config, Any]:
    """The flags, and the data's source."""
    for name in sorted(options.keys() & _OF_THE_DATA_ALONE):
        raise ArborecError(
            f"{name} is an option of the data: --data.{name} as a flag, and in Python "
            f"data={{'name': SOURCE, '{name}': {options[name]!r}}}"
        )
    flags = flatten_options(options if data is None else options | {"data": data})
    source = flags.get("data")
    in_memory = source is not None and not get_source_paths(source)
    if source is not None:
        flags["data"] = IN_MEMORY if in_memory else _anchored(source)
    if resume is None:
        file_flags = read_typed_flags(normalize_path(config), command) if config else {}
        given = drop_unused_sweep_options(apply_overrides(file_flags, flags))
    else:
        saved = resume.read_config()
        given = read_typed_flags(resume.find_config(), command) | flags
        provenance = Provenance.from_flags(given)
        assert provenance is not None
        given |= provenance.pin_derived().to_prefixed_flags()
        if command == "train":
            check_unchanged(saved, RunConfig.parse(given, provenance.derived).to_flags())
    if in_memory:
        return given, source
    if given.get("data") == IN_MEMORY:
        raise ArborecError("that run's data was passed in memory; pass the same data again")
    if "data.train" in given:  # the split's files are named from here
        given.setdefault("data", ".")
    if get_source_paths(given.get("data")):  # a config file may list several
        given["data"] = _anchored(given["data"])
    given["data"] = _anchored(parse_option_group(SourceSettings, given).data)
    return given, given["data"]


def get_run_directory(config: Any, out: Any, resume: Any) -> RunDirectory | None:
    """Return the directory that `--out` or `--resume` names, if either does."""
    if resume and (config or out):
        raise ArborecError("--resume continues a run as it is, so it takes no --config or --out")
    return RunDirectory(normalize_path(resume or out)) if resume or out else None


def find_changed_options(saved: Config, wanted: Config) -> Config:
    """The saved values of the options that shape a fit and that `wanted` sets otherwise."""
    saved = RunConfig.parse(saved).to_flags()  # an older run lacks the newer options
    keys = sorted(key for key in saved.keys() | wanted.keys() if _shapes_a_fit(key))
    return {key: saved.get(key) for key in keys if wanted.get(key) != saved.get(key)}


def _shapes_a_fit(flag: str) -> bool:
    """How the data is read may change, as the split's fingerprint vouches for the result."""
    is_free = flag in _FREE_ON_RESUME or flag.startswith(("wandb.", "data."))
    return flag == "data.seen" or not is_free


def check_unchanged(saved: Config, wanted: Config) -> None:
    for key, value in find_changed_options(saved, wanted).items():
        raise ArborecError(
            f"--{key} cannot change once a run has begun; it is {value}. "
            f"Omit --{key}, or start a new run"
        )


def _anchored(source: Any) -> str:
    """Each path in full, so that the config works from any folder. Several have a line each."""
    return "\n".join(map(_in_full, get_source_paths(source)))


def _in_full(source: str | Path) -> str:
    path = normalize_path(source)
    is_name = isinstance(source, str) and (source in CATALOGUE or not source or not path.exists())
    return str(source if is_name else path.resolve())
