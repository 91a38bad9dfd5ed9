"""Base class of the baselines that are fitted without gradient descent."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import torch

from arborec.baselines.base import Baseline
from arborec.baselines.device import TorchBackend, get_free_memory
from arborec.baselines.search import Validator
from arborec.datamodules.split import Split
from arborec.distributed.collectives import broadcast_object
from arborec.errors import ArborecError
from arborec.evaluation.protocol import HeldOut, ScoreFunction
from arborec.graph import Graph
from arborec.memory import get_host_memory_limit
from arborec.serving.scorers import Scorer
from arborec.settings import Config

_MAX_MEMORY_FRACTION = 0.8

Trial = tuple[float, Config]
"""A validation score, and the options that produced it."""


class SearchResult(NamedTuple):
    options: Config
    """Every constructor keyword, whether overridden or searched."""
    scorer: Scorer
    """Fitted with `options` on the graph of the search."""
    score: float
    """The monitored metric on the sampled validation users."""


class ClosedForm(Baseline):
    """The constructor does no fitting. `search_hyperparameters` selects the `None` options."""

    default_options: frozendict[str, Any] = frozendict()
    """The starting point of a search, and the value that `fit` uses for a `None` option."""

    def __init__(self, graph: Graph, **options: Any) -> None:
        self.graph = graph
        self.overrides = {name: value for name, value in options.items() if value is not None}
        self.options = {**self.default_options, **self.overrides}

    @classmethod
    def from_split(cls, split: Split, fit_on: tuple[str, ...], **options: Any) -> Self:
        """Build on the splits named in `fit_on`. Override this to read more than their graph."""
        return cls(Graph(split.merge_splits(*fit_on)), **options)

    @classmethod
    def estimate_memory(cls, graph: Graph) -> int:
        """Estimate the peak bytes of searching, fitting and saving."""
        return 64 * graph.interactions.nnz

    @classmethod
    def estimate_device_memory(cls, graph: Graph) -> int:
        """Estimate the bytes of that peak that a GPU would hold."""
        return cls.estimate_memory(graph)

    @classmethod
    def check_graph_size(cls, graph: Graph) -> None:
        limit = _MAX_MEMORY_FRACTION * get_host_memory_limit()
        if (peak_bytes := cls.estimate_memory(graph)) > limit:
            raise cls._build_memory_error(graph, peak_bytes, limit, "the host")

    @classmethod
    def check_device_memory(cls, graph: Graph, device: torch.device) -> None:
        if device.type != "cpu":
            limit = _MAX_MEMORY_FRACTION * get_free_memory(device)
            if (peak_bytes := cls.estimate_device_memory(graph)) > limit:
                remedy = "pass --trainer.accelerator cpu, "
                raise cls._build_memory_error(graph, peak_bytes, limit, str(device), remedy)

    @classmethod
    def _build_memory_error(
        cls, graph: Graph, peak_bytes: float, limit: float, location: str, remedy: str = ""
    ) -> ArborecError:
        return ArborecError(
            f"{cls.__name__} needs about {peak_bytes / 1e9:,.1f} GB of memory for {graph.items:,} "
            f"items, and the limit on {location} is {limit / 1e9:,.1f} GB; {remedy}choose another "
            "--baseline, or reduce the item count with --data.core"
        )

    def fit(self, device: torch.device | str = "cpu") -> Scorer:
        raise NotImplementedError

    def search_hyperparameters(
        self,
        valid: HeldOut,
        monitor: str = "ndcg@20",
        device: torch.device | str = "cpu",
        deadline: float | None = None,
    ) -> SearchResult:
        """Select the options that are `None`. No trial starts after `deadline` (`time.monotonic`).

        In a distributed run, rank 0 decides, as atomic additions can change a close comparison. The
        other ranks search too, without collectives: waiting could exceed the group's timeout.
        """
        self.check_device_memory(self.graph, torch.device(device))
        validator = Validator(valid, monitor, device, deadline)
        with validator.backend.full_precision():
            result = self.search_options(validator)
            options, score = broadcast_object((result.options, result.score))
            if options == result.options:
                return result._replace(score=score)
            del result  # frees its scorer before the next fit
            method = copy.copy(self)
            method.options = options
            return SearchResult(options, method.fit(device), score)

    def search_options(self, validator: Validator) -> SearchResult:
        """Run this rank's search. A method with options overrides it, to reuse work in trials."""
        scorer = self.fit(validator.backend.device)
        score_function = scorer.build_score_function(self.graph.interactions, validator.backend)
        return SearchResult(self.options, scorer, validator.compute_metric(score_function))

    def find_best_trial(
        self, validator: Validator, name: str, grid: list[Any], run_trial: Callable[[Any], Trial]
    ) -> Trial:
        """Search the option `name` along `grid`. If it is overridden, run only that value."""
        get_trial = cache(run_trial)
        grids = {} if name in self.overrides else {name: grid}
        point = validator.run_coordinate_search(
            lambda point: get_trial(point[name])[0], grids, self.options
        )
        return get_trial(point[name])

    def build_score_function(self) -> ScoreFunction:
        return self.fit().build_score_function(self.graph.interactions, TorchBackend())
