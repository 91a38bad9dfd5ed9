"""The validated settings of one run."""

import ast
import contextlib
import difflib
import inspect
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import Trainer

from arborec.config import recipes
from arborec.config.options import (
    BaselineSettings,
    MethodSettings,
    RunSettings,
    ScoringSettings,
    SourceSettings,
    TrainingSettings,
    ValidationSettings,
    WandBSettings,
)
from arborec.config.provenance import Provenance, strip_provenance
from arborec.config.registry import Component
from arborec.datamodules.options import DataSettings
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.model import Model, Trainable
from arborec.settings import Config, Settings, get_section, parse_option_group

# Trainer arguments that the run sets itself, or that would conflict with its schedule.
_RESERVED_TRAINER_ARGUMENTS = {
    "devices": "--devices",
    "logger": "--logger",
    "default_root_dir": "--out",
    "check_val_every_n_epoch": "--validate_every",
    "val_check_interval": "--validate_every",
    "limit_val_batches": "--validate_every",
    "num_sanity_val_steps": "--validate_every",
    "enable_checkpointing": "--checkpoint_seconds",
    **dict.fromkeys(
        ("max_epochs", "max_steps", "max_time", "fast_dev_run", "overfit_batches", "barebones"),
        "--epochs",
    ),
    **dict.fromkeys(("min_epochs", "min_steps"), "--min_epochs"),
    **dict.fromkeys(("callbacks", "plugins", "limit_test_batches"), "a Trainer of your own"),
}


@dataclass(frozen=True)
class RunConfig:
    """A run's settings, parsed from flags and convertible to the flags that repeat the run."""

    method: MethodSettings | BaselineSettings
    components: dict[str, Component]
    """The backbone, the objective (`ssl`) and the loss; or the baseline alone."""
    source: SourceSettings
    data: DataSettings
    training: TrainingSettings
    validation: ValidationSettings
    scoring: ScoringSettings
    running: RunSettings
    wandb: WandBSettings
    trainer: dict[str, Any]
    """Arguments of Lightning's Trainer."""
    typed_flags: Config
    """The flags that the user set. No recipe overrides them."""
    provenance: Provenance | None
    """That of the run whose config the flags came from. After `apply_recipe`, this run's."""

    @classmethod
    def parse(cls, flags: Config, recipe: Config | None = None) -> Self:
        """Validate `flags`, which override `recipe`, which overrides the defaults."""
        provenance, flags = Provenance.from_flags(flags), strip_provenance(flags)
        values = (recipe or {}) | flags
        method, components = _parse_method(values)
        config = cls(
            method,
            components,
            source=parse_option_group(SourceSettings, values),
            data=DataSettings.parse(get_section(values, "data"), "data."),
            training=parse_option_group(TrainingSettings, values),
            validation=parse_option_group(ValidationSettings, values),
            scoring=parse_option_group(ScoringSettings, values),
            running=parse_option_group(RunSettings, values),
            wandb=WandBSettings.parse(get_section(values, "wandb"), "wandb."),
            trainer={
                k: _parse_trainer_argument(k, v) for k, v in get_section(values, "trainer").items()
            },
            typed_flags=flags,
            provenance=provenance,
        )
        known_flags = config.to_flags()
        for key in sorted(flags.keys() - known_flags.keys()):
            close_matches = difflib.get_close_matches(key, known_flags, n=1)
            hint = (
                f"did you mean --{close_matches[0]}?"
                if close_matches
                else "see `arborec train --help`"
            )
            raise ArborecError(f"unknown option --{key}; {hint}")
        if config.running.compile:
            if "baseline" in components:
                raise ArborecError(
                    f"--compile does not apply to --baseline {values['baseline']}; omit --compile"
                )
            if config.running.devices > 1 or config.trainer.get("num_nodes", 1) != 1:
                raise ArborecError(
                    f"--compile needs one device, and this run has --devices "
                    f"{config.running.devices} on {config.trainer.get('num_nodes', 1)} node(s); "
                    "omit --compile, or use one device"
                )
        return config

    def get_option_groups(self) -> list[tuple[str, Settings]]:
        """Return each option group that applies to this run, with its flag prefix."""
        return [
            ("", self.method),
            *(
                (f"{component_type}.", component.options)
                for component_type, component in self.components.items()
            ),
            ("", self.source),
            ("data.", self.data),
            *([("", self.training)] if self.needs_training else []),
            *(("", group) for group in (self.validation, self.scoring, self.running)),
            ("wandb.", self.wandb),
        ]

    def to_flags(self) -> Config:
        flags = {
            k: v
            for prefix, group in self.get_option_groups()
            for k, v in group.to_flags(prefix).items()
        }
        return flags | {f"trainer.{name}": value for name, value in self.trainer.items()}

    def apply_recipe(self, graph: Graph) -> Self:
        """Fill in the options that the user left unset, from a matching config or the recipe."""
        if self.provenance and self.provenance.applies_to(self.typed_flags, graph):
            derived = self.provenance.derived
        else:
            derived = self._derive_options(graph)
        config = self.parse(self.typed_flags, derived)
        provenance = Provenance.from_options("train", config.to_flags(), self.typed_flags, graph)
        return replace(config, provenance=provenance)

    def _derive_options(self, graph: Graph) -> Config:
        flags = self.to_flags()
        for component_type, component in self.components.items():
            recipes.check_declared_keys(component_type, component.cls, flags)
        if "baseline" in self.components:
            baseline, is_default = self.components["baseline"].cls, self.source.recipe == "default"
            recipes.check_recipe_keys("baseline", baseline, graph, flags)
            recipe = recipes.derive_baseline_recipe(baseline, graph) if is_default else {}
        elif self.source.recipe == "paper":
            classes = self.components["backbone"].cls, self.components["ssl"].cls
            recipe = recipes.get_paper_recipe(*classes, self.data_label)
            if flags["loss"] is not None:
                recipe.pop("ssl.alone", None)
        else:
            typed_flags, model = (
                {key: flags[key] for key in self.typed_flags},
                self.build_model(graph),
            )
            recipe = recipes.derive_default_recipe(model, typed_flags)
            if recipe.keys() - flags.keys():
                for component_type, component in recipes.get_components(model).items():
                    recipes.check_recipe_keys(
                        component_type,
                        component,
                        get_section(typed_flags, component_type) | recipe,
                        flags,
                    )
        return {key: value for key, value in recipe.items() if key in flags}

    def build_model(self, graph: Graph) -> Any:
        """Build the model or baseline. Its weights depend only on these settings and `graph`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.running.seed)
            if isinstance(self.method, BaselineSettings):
                return self.components["baseline"].build(graph)
            backbone = self.components["backbone"].build(graph)
            objective = self.components["ssl"].build(backbone)
            if objective.replaces_loss and self.method.loss is not None:
                raise ArborecError(
                    f"--loss {self.method.loss} would not be used, as --ssl {self.method.ssl} "
                    "replaces the main loss; omit --loss"
                )
            return Model(objective, self.components["loss"].build(backbone.geometry))

    @property
    def needs_training(self) -> bool:
        return "baseline" not in self.components or issubclass(
            self.components["baseline"].cls, Trainable
        )

    @property
    def data_label(self) -> str:
        return get_data_label(self.source.data)

    @property
    def name(self) -> str:
        """The default run name, such as `ntcf-simgcl-grocery`."""
        return f"{format_method_name(self.method.to_flags())}-{self.data_label}"


def get_data_label(source: str) -> str:
    """Return the data set's name: `amazon-cd` for `amazon-cd` or `data/amazon-cd.csv.gz`."""
    return Path(source).name.partition(".")[0]


def format_method_name(flags: Config) -> str:
    """Return the component names joined by hyphens, such as `ntcf-simgcl`."""
    names = (
        flags.get(component_type) or "none"
        for component_type in ("baseline", "backbone", "ssl", "loss")
    )
    return "-".join(re.split(r"[.:]", name)[-1].lower() for name in names if name != "none")


def _parse_method(flags: Config) -> tuple[MethodSettings | BaselineSettings, dict[str, Component]]:
    def parse_component(component_type: str, name: str) -> Component:
        return Component.parse(component_type, name, get_section(flags, component_type))

    if "baseline" in flags:
        if conflicts := [
            component_type
            for component_type in MethodSettings.model_fields
            if component_type in flags
        ]:
            raise ArborecError(
                f"--baseline {flags['baseline']} is a complete method, "
                f"so it takes no --{conflicts[0]}; "
                "omit one of them"
            )
        baseline_settings = parse_option_group(BaselineSettings, flags)
        return baseline_settings, {
            "baseline": parse_component("baseline", baseline_settings.baseline)
        }
    method = parse_option_group(MethodSettings, flags)
    backbone, objective = (
        parse_component("backbone", method.backbone),
        parse_component("ssl", method.ssl),
    )
    loss = parse_component("loss", method.loss or backbone.cls.loss)
    return method, {"backbone": backbone, "ssl": objective, "loss": loss}


def _parse_trainer_argument(name: str, value: Any) -> Any:
    if name in _RESERVED_TRAINER_ARGUMENTS:
        raise ArborecError(
            f"--trainer.{name} is not available; use {_RESERVED_TRAINER_ARGUMENTS[name]}"
        )
    if name not in inspect.signature(Trainer).parameters:
        raise ArborecError(
            f"--trainer.{name} is not an argument of Lightning's Trainer; check its name"
        )
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    if name == "limit_train_batches" and value == 0:
        raise ArborecError(
            "--trainer.limit_train_batches 0 leaves nothing to train on; pass a positive value"
        )
    return value
