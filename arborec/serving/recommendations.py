"""Batched ranking of a request, and its conversion from indices to tables of ids."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from arborec.evaluation.topk import NO_ITEM, Ranking
from arborec.serving.progress import ProgressLogger
from arborec.threads import map_in_threads, split_into_batches

_SOURCE_LABELS = pa.array(["best-sellers", "model"])


class Recommendations(NamedTuple):
    """Parallel arrays with one entry per recommended item of each query."""

    query_index: np.ndarray
    """The query's index in the request."""
    rank: np.ndarray
    item: np.ndarray
    score: np.ndarray
    because: np.ndarray
    """The history item with the largest contribution to `score`, or `NO_ITEM`."""

    @classmethod
    def from_ranking(
        cls, query_indices: np.ndarray, ranking: Ranking, because: np.ndarray | None = None
    ) -> Self:
        """Flatten arrays of shape (len(query_indices), k), without their `NO_ITEM` padding."""
        entries = rows, columns = np.nonzero(ranking.items != NO_ITEM)
        because = np.full(len(rows), NO_ITEM) if because is None else because[entries]
        items, scores = ranking.items[entries], ranking.scores[entries]
        return cls(query_indices[rows], columns + 1, items, scores, because)

    @classmethod
    def merge_batches(cls, batches: list[Self]) -> Self:
        """Concatenate `batches`, sorted by `query_index`."""
        if len(batches) == 1:
            return batches[0]
        if not batches:
            empty_ranking = Ranking(np.zeros((0, 0), int), np.zeros((0, 0), np.float32))
            return cls.from_ranking(np.arange(0), empty_ranking)
        columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        return cls(*(column[order] for column in columns))


RankFunction = Callable[[np.ndarray], Recommendations]
"""Ranks items for the queries at the given indices of a request."""


class Request(NamedTuple):
    """The queries of one call, and the functions that rank items for them."""

    query_column: str
    """The name of the first output column, which holds `query_ids`."""
    query_ids: pa.Array | pa.ChunkedArray
    uses_model: np.ndarray
    """(query_count,): true for `rank_with_model`, false for `rank_with_fallback`."""
    rank_with_model: RankFunction
    rank_with_fallback: RankFunction | None
    explain: bool = False

    def stream_tables(self, item_table: pa.Table, batch_size: int) -> Iterator[pa.Table]:
        """Lazily yield one table per `batch_size` queries, and at least one table."""
        query_indices = np.arange(len(self.query_ids))
        progress = ProgressLogger(len(query_indices))

        def process_batch(batch_indices: np.ndarray) -> pa.Table:
            recommendations = self._rank_batch(batch_indices)
            progress.add_completed(len(batch_indices))
            return self._build_table(recommendations, item_table)

        return map_in_threads(
            process_batch, split_into_batches(query_indices, batch_size) or [query_indices]
        )

    def _rank_batch(self, query_indices: np.ndarray) -> Recommendations:
        uses_model = self.uses_model[query_indices]
        groups = (
            (self.rank_with_model, query_indices[uses_model]),
            (self.rank_with_fallback, query_indices[~uses_model]),
        )
        return Recommendations.merge_batches(
            [rank_items(indices) for rank_items, indices in groups if rank_items and len(indices)]
        )

    def _build_table(self, recommendations: Recommendations, item_table: pa.Table) -> pa.Table:
        query_index, rank, item_index, score, because = recommendations
        items = item_table.take(item_index)
        columns = {self.query_column: self.query_ids.take(query_index), "rank": rank}
        columns |= {"item": items["id"], "score": score}
        columns |= {name: items[name] for name in items.column_names[1:]}
        if self.explain:
            columns["because"] = item_table["id"].take(pa.array(because, mask=because == NO_ITEM))
        if self.rank_with_fallback:
            columns["source"] = _SOURCE_LABELS.take(self.uses_model[query_index].astype(np.int8))
        return pa.table(columns)
