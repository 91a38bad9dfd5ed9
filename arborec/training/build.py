"""From a run's settings to its LightningModule and its DataModule."""

import logging
from pathlib import Path
from typing import Any

import torch

from arborec.config.options import RunSettings
from arborec.config.run import RunConfig
from arborec.datamodules.datamodule import InteractionDataModule, get_global_seed
from arborec.datamodules.load import load_split
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.module import ArborecModule
from arborec.settings import Config
from arborec.training.devices import get_default_accelerator
from arborec.training.memory import check_memory
from arborec.training.request import collect_flags
from arborec.training.run_directory import RunDirectory

log = logging.getLogger("arborec")

# Keywords of `train` whose work a Trainer of the user's own does.
_OF_THE_TRAINER = {"epochs", "patience", "min_epochs", "validate_every", *RunSettings.model_fields}


def build(
    data: Any = None, *, config: str | Path | None = None, **options: Any
) -> tuple[ArborecModule, InteractionDataModule]:
    """A module and its data, with the recipe applied, for a Trainer of your own.

    The keywords are those of `arborec.train`. Without `seed`, `seed_everything` decides the
    starting weights, the batches and the noise.

    Example:
        >>> import arborec
        >>> module, data = arborec.build("grocery", backbone="ntcf", ssl="simgcl")
        >>> module.hparams["ssl.rows"], module.lr, len(data.train_dataloader())
        (1024, 0.02, 2)
    """
    if unused := sorted(options.keys() & (_OF_THE_TRAINER - {"seed", "compile"} | {"trainer"})):
        log.warning("build() leaves %s to your Trainer.", ", ".join(unused))
    flags, source = collect_flags(data, options, config)
    run = RunConfig.parse({"seed": get_global_seed()} | flags)
    if not run.needs_training:
        raise ArborecError(f"{flags['baseline']} needs no training; use arborec.train for it")
    split = load_run_split(source, run)
    device = torch.device(get_default_accelerator())
    module, datamodule = build_module_and_data(
        resolve_config(run, Graph(split.merge_splits("train")), device), split
    )
    if "seed" not in flags:
        datamodule.batch_seed = None
    return module, datamodule


def load_run_split(source: Any, config: RunConfig, folder: RunDirectory | None = None) -> Split:
    """Load the split. A run that has begun gets its own, even if an older version made it."""
    if isinstance(source, Split):
        return source
    fingerprint = folder.find_fingerprint() if folder else None
    return load_split(source, config.data, fingerprint=fingerprint)


def resolve_config(config: RunConfig, graph: Graph, device: torch.device) -> RunConfig:
    """Apply the recipe, and refuse what cannot be built or would not fit in memory."""
    if config.needs_training:
        check_memory(config, graph, device)
    previous, config = config.provenance, config.apply_recipe(graph)
    if previous:
        _log_derived_changes(previous.derived, config)
    if "baseline" not in config.components:
        check_memory(config, graph, device, config.build_model(graph))
    elif config.needs_training and config.running.final:
        raise ArborecError(
            "--final saves a model to recommend from, and this baseline has none; omit --final"
        )
    else:
        config.components["baseline"].cls.check_graph_size(graph)
    return config


def _log_derived_changes(previous: Config, config: RunConfig) -> None:
    changes = [
        f"--{key} {previous[key]} -> {value}"
        for key, value in config.to_flags().items()
        if key not in config.typed_flags and previous.get(key, value) != value
    ]
    if changes:
        log.warning(
            "Derived again for this method and data, in place of the values in --config: %s. "
            "To fix a value, pass its flag.",
            ", ".join(changes),
        )


def build_module_and_data(
    config: RunConfig, split: Split, fit_on: tuple[str, ...] = ("train",)
) -> tuple[ArborecModule, InteractionDataModule]:
    """A fresh module and its data, to be fitted on the parts `fit_on`."""
    training, scoring = config.training, config.scoring.include_monitor(config.validation.monitor)
    data = InteractionDataModule(
        split,
        batch_size=training.batch_size,
        sampler=training.sampler,
        batch_seed=config.running.seed,
        fit_on=fit_on,
        valid_users=config.validation.valid_users,
    )
    about_data = {"data": config.source.data, "recipe": config.source.recipe}
    data.save_hyperparameters({**data.hparams, **about_data, **config.data.to_flags("data.")})
    module = ArborecModule(
        config.build_model(data.graph),
        cutoffs=list(dict.fromkeys(scoring.k)),
        metrics=scoring.metrics,
        anneal=training.anneal,
        compile_step=config.running.compile,
        **training.optimizer_options,
    )
    module.save_hyperparameters({**module.hparams, "seed": config.running.seed})
    module.attach_split(split, fit_on)
    return module, data
