"""Methods x seeds x data sets. A restart skips the runs that finished and resumes the others."""

import json
import logging
from typing import Any

from pydantic import Field
lazy import wandb

from arborec.config.registry import compute_code_fingerprint
from arborec.config.run import RunConfig, get_data_label
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.load import get_source_paths, load_split
from arborec.datamodules.options import DataSettings
from arborec.errors import ArborecError
from arborec.files import lock_directory, normalize_path, require_empty_directory
from arborec.settings import Config, PathOption, Settings, get_section, parse_option_group
from arborec.studies.formats import format_csv, format_markdown
from arborec.studies.jobs import Job, run_jobs
from arborec.studies.latex import format_latex
from arborec.studies.method_grid import (
    expand_methods,
    match_bare_backbones,
    read_study_options,
    slugify_label,
)
from arborec.studies.table import AGAINST_BARE, Table
from arborec.training.build import load_run_split
from arborec.training.interrupts import handle_interrupts
from arborec.training.loggers import check_logger_options, open_wandb_run, warn_on_upload_error
from arborec.training.request import check_unchanged, collect_flags
from arborec.training.run_directory import INDEX_FILE, RunDirectory

log = logging.getLogger("arborec")

_DEFAULT_BASELINES = ("popularity", "itemknn", "chebycf")
_TABLE_FORMATTERS = {"csv": format_csv, "md": format_markdown, "tex": format_latex}


class CompareSettings(Settings):
    out: PathOption = "runs/compare"
    """the output directory of the runs and the table"""
    seeds: tuple[int, ...] = Field(default=(0,), min_length=1)
    """seeds of each method"""
    against: str | None = None
    """the row that the others are tested against, or `bare`: its own backbone [the first]"""
    devices: int = Field(default=1, ge=1)
    """parallel runs, each on one GPU or an equal number of cores"""


def compare(data: Any = None, **flags: Any) -> Table:
    """Train every method and write their table. Keywords are the flags of `arborec compare`.

    As in `train`, a component in a list may be a name, a class, or a dict with its options.
    """
    options = read_study_options(
        flags if data is None else flags | {"data": data}, _DEFAULT_BASELINES
    )
    settings = parse_option_group(CompareSettings, options)
    # A list names several data sets. A string with a path on each line names the files of one.
    is_list = isinstance(options.get("data"), list | tuple)
    shared_flags, source = collect_flags(
        None, {k: v for k, v in options.items() if k not in CompareSettings.model_fields}
    )
    directory = RunDirectory(normalize_path(settings.out))
    methods = expand_methods(shared_flags, _DEFAULT_BASELINES)
    against = settings.against or next(iter(methods))
    if against not in (*methods, AGAINST_BARE):
        raise ArborecError(
            f"--against {against}: must be {AGAINST_BARE} or one of {', '.join(methods)}"
        )
    for method in methods.values():
        check_logger_options(RunConfig.parse(method))
    with handle_interrupts(), lock_directory(directory.path):
        if is_list and len(data_sets := get_source_paths(source)) > 1:
            _compare_on_data_sets(data_sets, shared_flags, settings, against, directory)
        else:
            _compare_on_data_set(source, methods, settings, against, directory)
        table = _write_table(directory)
        with warn_on_upload_error(directory):
            _log_table(table, RunConfig.parse(next(iter(methods.values()))), directory)
    return table


def _compare_on_data_sets(
    data_sets: list[Any],
    shared_flags: Config,
    settings: CompareSettings,
    against: str,
    directory: RunDirectory,
) -> None:
    """Run one comparison per data set, in a subdirectory named after it."""
    sources = {get_data_label(source): source for source in data_sets}
    directory_names = {label: slugify_label(label) for label in sources}
    if len({name.casefold() for name in directory_names.values()}) < len(data_sets):
        raise ArborecError(
            f"--data {' '.join(data_sets)}: two data sets have the same name; rename one"
        )
    _check_output_directory(directory, "data")
    for source in data_sets:  # Validate every data set before training on the first.
        load_split(source, DataSettings.parse(get_section(shared_flags, "data"), "data."))
    directory.write_text(INDEX_FILE, json.dumps({"data": directory_names}, indent=2) + "\n")
    for label, source in sources.items():
        methods = expand_methods(shared_flags | {"data": source}, _DEFAULT_BASELINES)
        subdirectory = RunDirectory(directory.path / directory_names[label])
        with lock_directory(subdirectory.path):
            _compare_on_data_set(source, methods, settings, against, subdirectory)
            if any(subdirectory.path.glob("*/metrics.json")):
                _write_table(subdirectory)


def _compare_on_data_set(
    source: Any,
    methods: dict[str, Config],
    settings: CompareSettings,
    against: str,
    directory: RunDirectory,
) -> None:
    seeds = list(dict.fromkeys(settings.seeds))
    jobs = {
        label: [
            Job(
                directory.path / f"{slugify_label(label)}-seed{seed}",
                flags | {"seed": seed},
                source,
            )
            for seed in (seeds if RunConfig.parse(flags).needs_training else seeds[:1])
        ]
        for label, flags in methods.items()
    }
    runs = {label: [job.directory.name for job in group] for label, group in jobs.items()}
    index: Config = {"against": against, "runs": runs}
    if against not in methods:
        index["bare"] = match_bare_backbones(methods)
    _check_output_directory(directory, "runs")
    all_jobs = [job for group in jobs.values() for job in group]
    first_config = RunConfig.parse(all_jobs[0].flags)
    split = load_run_split(source, first_config, RunDirectory(all_jobs[0].directory))
    _check_existing_runs(all_jobs, InteractionDataModule(split))
    directory.write_text(INDEX_FILE, json.dumps(index, indent=2) + "\n")

    pending = [job for job in all_jobs if not job.is_finished]
    log.info("%d of %d runs to do.", len(pending), len(all_jobs))
    run_jobs(pending, settings.devices)


def _check_output_directory(directory: RunDirectory, index_key: str) -> None:
    """Require an empty directory, or a comparison whose index has `index_key`: `runs` or `data`."""
    if index_key not in (directory.read_json(INDEX_FILE, dict) or {}):
        require_empty_directory(
            directory.path, "it is not a comparison of this type, so choose another --out"
        )


def _write_table(directory: RunDirectory) -> Table:
    table = Table.from_directory(directory.path)
    for suffix, format_table in _TABLE_FORMATTERS.items():
        directory.write_text(f"table.{suffix}", format_table(table))
    return table


def _check_existing_runs(jobs: list[Job], data: InteractionDataModule) -> None:
    """Require each existing run to have the requested data, options and component code."""
    for job in jobs:
        config, directory = RunConfig.parse(job.flags), RunDirectory(job.directory)
        if not job.has_begun:
            continue
        directory.check_data(data.split)
        try:
            check_unchanged(directory.read_config(), config.apply_recipe(data.graph).to_flags())
            if directory.has_other_code(compute_code_fingerprint(list(config.components.values()))):
                raise ArborecError(
                    "the code of your own components has changed since this run began"
                )
        except ArborecError as error:
            raise ArborecError(
                f"{job.directory}: {error}; for a new comparison, choose another --out"
            ) from None


def _log_table(table: Table, config: RunConfig, directory: RunDirectory) -> None:
    if config.running.logger != "wandb":
        return
    data_flags = config.source.to_flags() | config.data.to_flags("data.")
    options = config.wandb.model_copy(update={"name": None})
    with open_wandb_run(
        options, data_flags, directory, f"{directory.path.name}-table", "tables"
    ) as run:
        header, *rows = table.to_records()
        run.log({"comparison": wandb.Table(columns=list(header), data=rows)})
