"""Fitting each part that suits the data, for as long as time and memory allow.

Nothing here reads test: even its cost is estimated from the number of users in train.
"""

import logging
from collections.abc import Iterator
from time import monotonic

from arborec.baselines.device import evaluate_scorer
from arborec.baselines.search import Validator
from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.studies.auto import plan
from arborec.studies.auto.clock import Speeds
from arborec.studies.auto.options import AutoConfig
from arborec.studies.auto.parts import Part, Store
from arborec.studies.auto.training import Trainings
from arborec.training.memory import (
    estimate_host_bytes,
    estimate_model_bytes,
    translate_memory_errors,
)

log = logging.getLogger("arborec")


class Selection:
    def __init__(
        self,
        config: AutoConfig,
        graph: Graph,
        validator: Validator,
        trainings: Trainings,
        store: Store,
    ) -> None:
        self.config, self.graph, self.validator = config, graph, validator
        self.trainings, self.clock, self.store = trainings, trainings.clock, store
        self.refits = config.own.refit + config.own.final
        self.parts: list[Part] = []
        self.skipped: dict[str, str] = {}
        """The reason, by the part's name."""

    def fit_parts(self) -> list[Part]:
        for candidate in self._candidates():
            if self.store.has("train", candidate.name):
                part = self.store.read("train", candidate.name)
                self.clock.charge(part.seconds)
            else:
                try:
                    with translate_memory_errors():
                        part = self._fit(candidate)
                except ArborecError as reason:
                    if self.config.fixed and isinstance(candidate, plan.Trained):
                        raise ArborecError(
                            f"{candidate.name}, which the flags request, was not trained: {reason}"
                        ) from None
                    self.skipped[candidate.name] = str(reason)
                    log.warning("%s Skipped %s: %s.", self.clock, candidate.name, reason)
                    continue
                self.store.write("train", part)
            log.info(f"{self.clock} {part.name}: valid {self.config.own.monitor} {part.valid:.4f}")
            self.parts.append(part)
        return self.parts

    def _candidates(self) -> Iterator[plan.Solved | plan.Trained]:
        """The trained models are planned late, for the time that the closed forms have left."""
        speeds = Speeds.measure(self.graph, self.validator.backend.device)
        yield from plan.closed_forms(self.graph, speeds, self.config.own.wrmf)
        seconds = self._free_seconds / (1 + self.refits * plan.REFIT_SHARE)
        yield from plan.trained_models(self.graph, speeds, seconds, self.config.fixed)

    @property
    def _free_seconds(self) -> float:
        """What is left once every part so far can still be weighed, refitted and tested."""
        owed = (
            self._scoring_seconds(part.seconds_per_user) + self.refits * part.refit_seconds
            for part in self.parts
        )
        return self.clock.left - sum(owed)

    def _scoring_seconds(self, per_user: float) -> float:
        """For choosing the weights, for the blend's validation score, and for the test."""
        return per_user * (2 * len(self.validator.users) + self.graph.users)

    def _fit(self, candidate: plan.Solved | plan.Trained) -> Part:
        started = monotonic()
        validating = candidate.seconds_per_user * len(self.validator.users)
        free = self._free_seconds - validating - self._scoring_seconds(candidate.seconds_per_user)
        # The fit itself, and then its refits, must both be paid for.
        free /= 1 + self.refits * candidate.refit_share
        if self.parts and free < candidate.least_seconds:  # the first always runs
            raise ArborecError(
                f"no time is left within --minutes {self.config.own.minutes:g}; raise --minutes"
            )
        seconds = max(candidate.share * free, candidate.least_seconds)
        if isinstance(candidate, plan.Solved):
            part = self._solve(candidate, seconds)
        else:
            part = self._train(candidate, seconds)
        self._validate(part)
        part.seconds = monotonic() - started
        return part

    def _solve(self, candidate: plan.Solved, seconds: float) -> Part:
        if self.parts:
            self._require_room(candidate.method.estimate_memory(self.graph))
        log.info("%s Solving %s", self.clock, candidate.name)
        started, valid = monotonic(), self.validator.valid
        options, scorer, _ = candidate.method(self.graph, **candidate.flags).search_hyperparameters(
            valid, self.config.own.monitor, self.validator.backend.device, started + seconds
        )
        # A refit is one of the search's trials.
        refit = min(monotonic() - started, candidate.refit_share * candidate.least_seconds)
        return Part(candidate.name, options, scorer, refit_seconds=refit)

    def _train(self, candidate: plan.Trained, seconds: float) -> Part:
        config = RunConfig.parse(candidate.flags | {"seed": self.config.own.seed})
        self._require_room(estimate_model_bytes(config, self.graph))  # before building it takes any
        config = config.apply_recipe(self.graph)
        self._require_room(estimate_model_bytes(config, self.graph, config.build_model(self.graph)))
        log.info("%s Training %s, for at most %.0f s", self.clock, candidate.name, seconds)
        return self.trainings.first(candidate, config, seconds, self.validator)

    def _require_room(self, own: float) -> None:
        # The parts so far stay in memory, and saving a blend copies them.
        needed = own + estimate_host_bytes(self.graph) + 2 * sum(part.bytes for part in self.parts)
        if needed > (allowed := plan.memory_allowance(self.graph)):
            raise ArborecError(
                f"estimated peak memory ({needed / 1e9:,.1f} GB) exceeds the limit "
                f"({allowed / 1e9:,.1f} GB); reduce the data with --data.core"
            )

    def _validate(self, part: Part) -> None:
        """As it would be served, which also tells how long its share of the test will take."""
        scoring, monitor = self.config.scoring, self.config.own.monitor
        valid, device, started = self.validator.valid, self.validator.backend.device, monotonic()
        outcome = evaluate_scorer(part.scorer, valid, scoring.k, scoring.metrics, device)
        part.valid, part.valid_by_user = outcome.scores[monitor], outcome.user_scores[monitor]
        part.seconds_per_user = (monotonic() - started) / len(valid.users)
