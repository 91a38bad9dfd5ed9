"""The items that have been most popular lately (Ji et al., SIGIR 2020, call it RecentPop).

https://doi.org/10.1145/3397271.3401233
"""

from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field

from arborec.baselines.closed_form import ClosedForm, SearchResult
from arborec.baselines.search import Validator
from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.datamodules.split import Split
from arborec.datamodules.times import LATEST_DATE, is_date
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.serving.scorers import ItemScores

Days = Annotated[
    float | None, Field(gt=0, description="window in days; None lets validation choose")
]

_SECONDS_PER_DAY = 86_400
_DAYS_GRID = [1.0, 2.0, 4.0, 7.0, 14.0, 30.0, 60.0, 120.0, 365.0, 1000.0]


class Recent(ClosedForm):
    """s_ui = the number of users who interacted with item i in the last `days` of the fitted rows.

    Popularity over all time breaks ties.
    """

    default_options = frozendict({"days": 30.0})
    interaction_counts: InteractionCounts | None = None

    def __init__(self, graph: Graph, *, days: Days = None) -> None:
        super().__init__(graph, days=days)

    @classmethod
    def from_split(cls, split: Split, fit_on: tuple[str, ...], **options: Any) -> Self:
        recent = super().from_split(split, fit_on, **options)
        recent.interaction_counts = split.count_interactions(*fit_on)
        recent._get_item_times()  # rejects data without dates before a run starts
        return recent

    def fit(self, device: torch.device | str = "cpu") -> ItemScores:
        return self._build_scorer(self.options["days"])

    def search_options(self, validator: Validator) -> SearchResult:
        """Evaluate every window, as the score need not be unimodal in `days`."""

        def run_trial(days: float) -> SearchResult:
            scorer = self._build_scorer(days)
            score_function = scorer.build_score_function(self.graph.interactions, validator.backend)
            return SearchResult({"days": days}, scorer, validator.compute_metric(score_function))

        windows = [self.overrides["days"]] if "days" in self.overrides else _DAYS_GRID
        return max(map(run_trial, windows), key=lambda result: result.score)

    def _build_scorer(self, days: float) -> ItemScores:
        (items, times), item_count = self._get_item_times(), self.graph.items
        recent_items = items[times > times.max() - days * _SECONDS_PER_DAY]
        degree = self.graph.degree[self.graph.users :]
        recent_counts = np.bincount(recent_items, minlength=item_count)[:item_count]
        scores = recent_counts + degree / (degree.max() + 1)
        return ItemScores(scores.astype(np.float32))

    def _get_item_times(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the item index and the latest timestamp of each fitted pair: (pairs,) each."""
        if self.interaction_counts is None or self.interaction_counts.last_times is None:
            raise ArborecError(
                "--baseline recent needs the time of every row; name its column with --data.time, "
                "and pass --data.split global_time to see why a time cannot be parsed"
            )
        times = self.interaction_counts.last_times
        if not is_date(median := np.nanmedian(times)):
            raise ArborecError(
                f"--baseline recent needs dates, and the median of --data.time is {median:g}; "
                "name a column of dates or Unix timestamps"
            )
        is_valid = times <= LATEST_DATE  # not NaN, and not a mistyped year
        return self.interaction_counts.counts.indices[is_valid], times[is_valid]
