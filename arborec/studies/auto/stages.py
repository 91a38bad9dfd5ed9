"""The stages of a run: fit the parts, weigh them, refit if asked, test once, save the model.

Each finished step leaves a file, so starting and resuming are alike.
"""

import json
import logging
from dataclasses import replace
from time import monotonic
from typing import Annotated, Any, TypedDict

from pydantic import Field

from arborec.baselines.device import evaluate_scorer
from arborec.baselines.search import MAX_VALIDATION_USERS, Validator
from arborec.config import registry as registry
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.split import SPLIT_NAMES, Split
from arborec.errors import ArborecError
from arborec.evaluation.protocol import EvaluationResult, HeldOut
from arborec.graph import Graph
from arborec.serving.scorers import Scorer
from arborec.serving.store import SavedModel
from arborec.studies.auto.blending import Weights, build_ensemble, choose_weights
from arborec.studies.auto.clock import Clock
from arborec.studies.auto.options import AutoConfig
from arborec.studies.auto.parts import Part, Store
from arborec.studies.auto.selection import Selection
from arborec.studies.auto.training import Trainings
from arborec.training.devices import Devices
from arborec.training.results import Result, side_scores
from arborec.training.run_directory import RunDirectory

log = logging.getLogger("arborec")

Metrics = dict[str, Any]

_CHOSEN, _TESTED = "checkpoints/chosen.json", "checkpoints/tested.json"
_CAUTION = 1.3  # a refit takes all the time that it is given, so what follows needs a margin
# Each fit by its name, with the rows that it is fitted on.
FITS = {"train": SPLIT_NAMES[:1], "refit": SPLIT_NAMES[:2], "final": SPLIT_NAMES}


class _Member(TypedDict):
    valid: float
    weight: float


class _Seconds(TypedDict):
    fit: float


class _Chosen(TypedDict):
    parts: Annotated[dict[str, _Member], Field(min_length=1)]
    valid: dict[str, float]
    seconds: _Seconds


class _Tested(TypedDict):
    test: dict[str, float]
    popularity: dict[str, float]
    seconds: _Seconds


_STAGE_SCHEMAS = frozendict({_CHOSEN: _Chosen, _TESTED: _Tested})


class Stages:
    def __init__(
        self, config: AutoConfig, split: Split, folder: RunDirectory, clock: Clock, devices: Devices
    ) -> None:
        self.config, self.split, self.folder, self.clock = config, split, folder, clock
        self.store = Store(folder.path / "checkpoints")
        self.device, self.trainings = devices.device, Trainings(split, devices, clock, self.store)

    def run(self) -> Metrics:
        own = self.config.own
        chosen, tested_metrics = self._read_stage(_CHOSEN), self._read_stage(_TESTED)
        if chosen is None and (tested_metrics or self.folder.read_metrics()):
            # A second selection could differ, and would replace the run's results and model.
            raise ArborecError(
                f"{self.folder.path / _CHOSEN} is missing or damaged, and the run's results depend "
                f"on it; restore it, or start a new run with --config {self.folder.find_config()}"
            )
        if chosen and not tested_metrics:
            self.clock.charge(chosen["seconds"]["fit"])
        metrics = chosen or self._write_stage(_CHOSEN, self._choose())
        weights = {name: p["weight"] for name, p in metrics["parts"].items() if p["weight"]}
        for name in metrics["parts"].keys() - weights.keys():
            self.store.discard("train", name)
        tested = "refit" if own.refit else "train"
        metrics |= tested_metrics or self._write_stage(_TESTED, self._test(weights, tested))
        if own.final:
            self._keep_tested_model()
            parts = self._refitted(weights, "final", after=tested, reserve=0)
            self._save(build_ensemble(parts, weights), "final")
        return metrics

    def _read_stage(self, file: str) -> Metrics | None:
        """Return a finished stage's results, or `None` if its file is missing or damaged."""
        return self.folder.read_json(file, _STAGE_SCHEMAS[file])

    def _write_stage(self, file: str, metrics: Metrics) -> Metrics:
        self.folder.write_text(file, json.dumps(metrics, indent=2) + "\n")
        return metrics

    def _choose(self) -> Metrics:
        data = InteractionDataModule(self.split, valid_users=MAX_VALIDATION_USERS)
        validator = Validator(data.build_held_out("valid"), self.config.own.monitor, self.device)
        selection = Selection(self.config, data.graph, validator, self.trainings, self.store)
        parts = selection.fit_parts()
        log.info("%s Choosing the weights", self.clock)
        weights = choose_weights(parts, validator)
        chosen = [part for part in parts if part.name in weights]
        return {
            "parts": {p.name: p.summary() | {"weight": weights.get(p.name, 0.0)} for p in parts},
            "skipped": selection.skipped,
            "valid": self._score(build_ensemble(chosen, weights), validator.valid).scores,
            "seconds": {"fit": self.clock.used},
        }

    def _test(self, weights: Weights, fit: str) -> Metrics:
        parts = [self.store.read("train", name) for name in weights]
        if fit == "refit":
            testing = sum(part.seconds_per_user for part in parts) * self.split.train.shape[0]
            final = self.config.own.final * sum(part.refit_seconds for part in parts)
            del parts  # to free their memory first
            parts = self._refitted(
                weights, fit, after="train", reserve=_CAUTION * (testing + final)
            )
        log.info("%s Testing", self.clock)
        scorer, fitted, started = build_ensemble(parts, weights), self.clock.used, monotonic()
        held_out = InteractionDataModule(self.split, fit_on=FITS[fit]).build_held_out("test")
        outcome = self._score(scorer, held_out)
        seconds = {"fit": fitted, "test": monotonic() - started}
        Result({}, {}, held_out, outcome, seconds).write_details(self.folder)
        self._save(scorer, fit)
        beside = side_scores(self.folder, held_out, self.config.scoring)
        return {"test": outcome.scores, **beside, "seconds": seconds}

    def _refitted(self, weights: Weights, fit: str, after: str, reserve: float) -> list[Part]:
        """The chosen parts, on more rows. `reserve` seconds are left for the stages that follow.

        Closed forms are solved afresh with their chosen settings. Trained parts then continue
        from the fit `after`, and share the time that is left.
        """
        waiting, parts = [self.store.read(after, name) for name in weights], []
        while waiting:
            owed = sum(part.refit_seconds for part in waiting)
            earlier = waiting.pop(0)
            if self.store.has(fit, earlier.name):
                part = self.store.read(fit, earlier.name)
            else:
                log.info("%s Fitting %s on %s", self.clock, earlier.name, " + ".join(FITS[fit]))
                if earlier.is_trained:
                    seconds = (self.clock.left - reserve) * earlier.refit_seconds / owed
                    part = self.trainings.again(earlier, fit, FITS[fit], seconds)
                else:
                    part = self._solve_again(earlier, fit)
                self.store.write(fit, part)
            parts.append(part)
        return parts

    def _solve_again(self, part: Part, fit: str) -> Part:
        method, graph = (
            registry.find_component_class("baseline", part.name),
            Graph(self.split.merge_splits(*FITS[fit])),
        )
        return replace(part, scorer=method(graph, **part.options).fit(self.device))

    def _score(self, scorer: Scorer, held_out: HeldOut) -> EvaluationResult:
        scoring = self.config.scoring
        return evaluate_scorer(scorer, held_out, scoring.k, scoring.metrics, self.device)

    def _save(self, scorer: Scorer, fit: str) -> None:
        SavedModel.from_split(self.split, FITS[fit], scorer).write(self.folder.path / "model")

    def _keep_tested_model(self) -> None:
        """Copied and not moved, so that the run has a `model/` at every moment."""
        if not (tested := self.folder.path / "tested_model").exists():
            SavedModel.read(self.folder.path).write(tested)
