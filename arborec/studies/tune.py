"""Hyperparameter search on validation, with the same budget for each method."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from urllib.parse import quote

import yaml
from pydantic import Field
from pytorch_lightning import Callback, Trainer
from scipy.sparse import csr_array
lazy import optuna
lazy import sqlalchemy
lazy from optuna.trial import TrialState

from arborec.callbacks.progress import ProgressReport
from arborec.config.provenance import strip_provenance
from arborec.config.registry import compute_code_fingerprint
from arborec.config.run import RunConfig
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings
from arborec.datamodules.split import Split
from arborec.errors import ArborecError, require_extra
from arborec.files import lock_directory, normalize_path, require_empty_directory
from arborec.kernels.memory import keep_freed_memory
from arborec.settings import Config, PathOption, Settings, Within, get_section, parse_option_group
from arborec.studies.method_grid import (
    expand_methods,
    is_data_option,
    read_study_options,
    slugify_label,
)
from arborec.training.build import resolve_config
from arborec.training.devices import Devices, silence_lightning
from arborec.training.interrupts import handle_interrupts
from arborec.training.memory import translate_memory_errors
from arborec.training.request import collect_flags, find_changed_options
from arborec.training.run_directory import RunDirectory
from arborec.training.stages import Stages

log = logging.getLogger("arborec")

_DATABASE_FILE = "trials.db"
# Trials are compared at each tenth of their epochs, from this one on.
_FIRST_TENTH_TO_PRUNE = 3
_STARTUP_TRIAL_COUNT = 6


class TuneSettings(Settings):
    out: PathOption = "runs/tune"
    """the output directory of the trials and the best configs"""
    trials: int = Field(default=30, ge=1)
    """trials per method; the first uses the recipe's values"""
    minutes: float | None = Field(default=None, gt=0)
    """time limit per method, after which no trial starts"""
    seeds: tuple[int] = (0,)
    """the seed of the search and of every trial"""


@dataclass(frozen=True)
class TuneResult:
    config: Path
    monitor: str
    score: float
    untuned_score: float | None


def tune(data: Any = None, **flags: Any) -> dict[str, TuneResult]:
    """Write each method's best config. Keywords are the flags of `arborec tune`."""
    require_extra("optuna", "tune", "tuning")
    # Without provenance, the options that a run's config derived are searched.
    options = strip_provenance(read_study_options(flags))
    settings = parse_option_group(TuneSettings, options)
    shared_flags, source = collect_flags(
        data, {k: v for k, v in options.items() if k not in TuneSettings.model_fields}
    )
    methods, directory = expand_methods(shared_flags), RunDirectory(normalize_path(settings.out))
    with handle_interrupts() as hint, lock_directory(directory.path):
        hint.text = "To continue after the last whole trial, run the same command."
        if not (directory.path / _DATABASE_FILE).exists():
            require_empty_directory(directory.path, "it has no trials.db, so choose another --out")
        data_settings = DataSettings.parse(get_section(shared_flags, "data"), "data.")
        data_flags = {k: v for k, v in shared_flags.items() if is_data_option(k)}
        try:
            data_without_test = _load_tuning_data(source, data_settings, directory)
            searches = {
                label: _HyperparameterSearch(typed_flags, data_without_test, settings)
                for label, typed_flags in methods.items()
            }
            return _run_searches(searches, directory, data_flags)
        except (sqlalchemy.exc.DBAPIError, optuna.exceptions.StorageInternalError) as error:
            cause = getattr(error.__cause__, "orig", None) or getattr(error, "orig", error)
            raise ArborecError(
                f"{directory.path / _DATABASE_FILE} cannot be read or written ({cause}); "
                "check the disk, or choose another --out"
            ) from None


def _get_storage_url(directory: RunDirectory) -> str:
    return f"sqlite:///{quote(str(directory.path.resolve() / _DATABASE_FILE))}"


def _load_tuning_data(
    source: Any, settings: DataSettings, directory: RunDirectory
) -> InteractionDataModule:
    """Return the data without its test rows. A resumed search gets the split that it had."""
    fingerprint = None
    if (directory.path / _DATABASE_FILE).exists():
        for study in optuna.get_all_study_summaries(_get_storage_url(directory), False):
            if "subject" in study.user_attrs:
                fingerprint, _ = yaml.safe_load(study.user_attrs["subject"])
    split = source if isinstance(source, Split) else load_split(source, settings, fingerprint)
    return InteractionDataModule(replace(split, test=csr_array(split.test.shape)))


def _run_searches(
    searches: dict[str, _HyperparameterSearch], directory: RunDirectory, data_flags: Config
) -> dict[str, TuneResult]:
    keep_freed_memory()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    results, variants = {}, {}
    for label, search in searches.items():
        study = search.run_trials(label, _get_storage_url(directory))
        typed = {key: search.base_flags[key] for key in search.typed_flags}
        best = typed | study.best_trial.user_attrs["options"]
        path = directory.path / f"{slugify_label(label)}.yaml"
        directory.write_text(path.name, yaml.safe_dump(best, sort_keys=False))
        variants[label] = {k: v for k, v in best.items() if not is_data_option(k)}
        untuned_score = next(
            (t.value for t in study.trials if t.user_attrs.get("options") == {}), None
        )
        results[label] = TuneResult(
            path, search.untuned_config.validation.monitor, study.best_value, untuned_score
        )
    comparison = data_flags | {"against": next(iter(variants)), "variants": variants}
    directory.write_text("compare.yaml", yaml.safe_dump(comparison, sort_keys=False))
    return results


class _HyperparameterSearch:
    def __init__(
        self, typed_flags: Config, data: InteractionDataModule, settings: TuneSettings
    ) -> None:
        if not RunConfig.parse(typed_flags).needs_training:
            raise ArborecError(
                f"--baselines {typed_flags['baseline']} chooses its options on validation "
                "in every run; omit it from tune, and pass it to train or compare"
            )
        self.typed_flags, self.data, self.settings = typed_flags, data, settings
        requested_config = RunConfig.parse(typed_flags)
        if requested_config.running.devices != 1:
            raise ArborecError(
                f"--devices {requested_config.running.devices}: a trial uses one device; "
                "omit --devices, and tune each method in its own process"
            )
        with silence_lightning():
            self.devices = Devices(1, requested_config.trainer)
        self.untuned_config = self._resolve_config({})
        self.base_flags = self.untuned_config.to_flags()

    def get_search_space(self) -> dict[str, list[Any] | Within]:
        """Return the components' search spaces by flag name, without the typed flags."""
        space = {}
        for component_type, component in self.untuned_config.components.items():
            for name, values in component.cls.space.items():
                key = (
                    f"{component_type}.{name}"
                    if f"{component_type}.{name}" in self.base_flags
                    else name
                )
                if key in self.base_flags and key not in self.typed_flags:
                    space[key] = values
        return {k: v for k, v in space.items() if self.base_flags[k] or not isinstance(v, Within)}

    def run_trials(self, label: str, storage: str) -> optuna.Study:
        pruner = optuna.pruners.MedianPruner(_STARTUP_TRIAL_COUNT, _FIRST_TENTH_TO_PRUNE)
        study = optuna.create_study(
            storage=storage,
            pruner=pruner,
            study_name=label,
            direction="maximize",
            load_if_exists=True,
        )
        self._check_study_unchanged(study)
        for interrupted_trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(interrupted_trial.number, state=TrialState.FAIL)
        while True:
            trial_seconds = [
                t.user_attrs["seconds"] for t in study.trials if "seconds" in t.user_attrs
            ]
            if len(trial_seconds) >= self.settings.trials or sum(trial_seconds) / 60 >= (
                self.settings.minutes or 1e9
            ):
                break
            # Seeded per trial, so that a resumed search does not draw its first trials again.
            seed = (self.base_flags["seed"] * 100_003 + len(trial_seconds)) % 2**32
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_STARTUP_TRIAL_COUNT, seed=seed
            )
            title = f"trial {len(trial_seconds) + 1} of {self.settings.trials}"
            log.info(
                "%s, %s: %s",
                label,
                title,
                self._run_trial(study, title, is_untuned=not trial_seconds),
            )
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise ArborecError(
                f"every trial of {label} failed; fix the errors above, and choose another --out"
            )
        return study

    def _check_study_unchanged(self, study: optuna.Study) -> None:
        """Require the same data, flags and component code as the study's earlier trials had."""
        signature = yaml.safe_dump([self.data.split.fingerprint, self.base_flags])
        code = compute_code_fingerprint(list(self.untuned_config.components.values()))
        fingerprint, flags = yaml.safe_load(study.user_attrs.get("subject", signature))
        if fingerprint != self.data.split.fingerprint or find_changed_options(
            flags | {"data": self.base_flags["data"]}, self.base_flags
        ):
            cause = "on other data or flags"
        elif study.user_attrs.get("code", code) != code:
            cause = "with other code in your own components"
        else:
            study.set_user_attr("subject", signature)
            study.set_user_attr("code", code)
            return
        raise ArborecError(f"{study.study_name} was tuned here {cause}; choose another --out")

    def _run_trial(self, study: optuna.Study, title: str, is_untuned: bool) -> str:
        trial, start_time = study.ask(), perf_counter()
        options = (
            {}
            if is_untuned
            else {k: self._suggest_value(trial, k, v) for k, v in self.get_search_space().items()}
        )
        trial.set_user_attr("options", options)
        score, state = None, TrialState.COMPLETE
        try:
            with translate_memory_errors():
                score = self._fit_and_validate(self._resolve_config(options), trial, title)
            summary = f"{self.base_flags['monitor']} {score:.4f}"
        except optuna.TrialPruned:
            state, summary = TrialState.PRUNED, "pruned"
        except ArborecError as error:
            state, summary = TrialState.FAIL, f"failed ({error})"
        trial.set_user_attr("seconds", perf_counter() - start_time)
        study.tell(trial, score, state)
        return f"{summary} with {', '.join(f'{k} {v}' for k, v in options.items()) or 'the recipe'}"

    def _suggest_value(self, trial: optuna.Trial, key: str, values: list[Any] | Within) -> Any:
        if not isinstance(values, Within):
            return trial.suggest_categorical(key, values)
        centre = self.base_flags[key]
        value = trial.suggest_float(key, centre / values.factor, centre * values.factor, log=True)
        return float(f"{value:.3g}")

    def _resolve_config(self, options: Config) -> RunConfig:
        requested_config = RunConfig.parse(
            self.typed_flags | options | {"seed": self.settings.seeds[0]}
        )
        return resolve_config(requested_config, self.data.graph, self.devices.device)

    def _fit_and_validate(self, config: RunConfig, trial: optuna.Trial, title: str) -> float:
        with silence_lightning(), TemporaryDirectory() as temporary_directory:
            directory = RunDirectory(Path(temporary_directory))
            callbacks = [_PruningCallback(trial, config), ProgressReport(title, transient=True)]
            stages = Stages(
                config, self.data.split, directory, self.devices, [], callbacks, show_progress=False
            )
            return stages.select()[1].best.score


class _PruningCallback(Callback):
    def __init__(self, trial: optuna.Trial, config: RunConfig) -> None:
        self.trial, self.config, self.tenths = trial, config, 0

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        tenths = 10 * (trainer.current_epoch + 1) // self.config.training.epochs
        if self.tenths < tenths < 10:
            self.tenths = tenths
            self.trial.report(
                module.evaluation_result.scores[self.config.validation.monitor], tenths
            )
            if self.trial.should_prune():
                raise optuna.TrialPruned
