"""Recommendations from a saved model, by the data's ids. This module does not import PyTorch."""

from collections.abc import Iterator
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, eye_array

from arborec.errors import ArborecError
from arborec.evaluation.topk import rank_top_k
from arborec.files import normalize_path
from arborec.serving.explanations import (
    ContributionFunction,
    build_contribution_function,
    find_top_contributors,
)
from arborec.serving.item_filter import ItemFilter
from arborec.serving.lookup import UNKNOWN_INDEX, IdLookup, Ids
from arborec.serving.recommendations import RankFunction, Recommendations, Request
from arborec.serving.scorers import BatchScoreFunction, ItemScores, QueryBatch
from arborec.serving.store import SPLIT_BITS, SavedModel
from arborec.threads import get_query_batch_size
lazy from arborec.serving.buy_again import BuyAgainRanker, BuyAgainRule, select_rule

ExcludeMode = Literal["known", "fitted", "none"]

EXCLUDED_SPLITS = frozendict(known=tuple(SPLIT_BITS), fitted=("train", "valid"), none=())
NEW_USER_ID = "new"


class Recommender:
    """Each result is an Arrow table of `user, rank, item, score`, and `name` if items have names.

    The methods share these parameters:

    - `k`: items per query. A query gets fewer if fewer candidates remain.
    - `allow`, `deny`: item ids, or a dict from a query's id to its own item ids.
    - `exclude`: which of the user's items to mask; see `EXCLUDED_SPLITS`. The default is "known",
      or "none" for a run with `--data.seen candidates`.
    - `explain`: add the column `because`, the history item that contributes most to the score.
    - `fallback`: return best-sellers for an unknown id instead of raising, and add the column
      `source`.
    """

    def __init__(self, model: SavedModel) -> None:
        self.model = model
        self._users = IdLookup("user", model.users["id"])
        self._items = IdLookup("item", model.items["id"])
        self._exclusion_masks: dict[ExcludeMode, csr_array] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[SavedModel]]:
        """Pickle only the model. The caches hold closures, and are rebuilt on demand."""
        return type(self), (self.model,)

    @classmethod
    def load(cls, run: str | Path) -> Self:
        """Load from a run directory, or from a copy of its `model/` directory."""
        return cls(SavedModel.read(normalize_path(run)))

    def recommend(self, users: Ids = None, k: int = 10, **options: Any) -> pa.Table:
        """Return the top `k` items for `users`, or for all if `None`. See `stream` for options."""
        return pa.concat_tables(self.stream(users, k, **options))

    def stream(
        self,
        users: Ids = None,
        k: int = 10,
        *,
        history: Ids = None,
        exclude: ExcludeMode | None = None,
        allow: Ids = None,
        deny: Ids = None,
        explain: bool = False,
        fallback: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield `recommend`'s result in batches. `history` adds new items to a single user's."""
        exclude, fitted = self._resolve_exclude(exclude), self.model.fitted
        query_ids, user_indices = self._users.resolve_queries(users, fitted.shape[0], fallback)
        item_filter = ItemFilter(allow, deny, query_ids, self._users, self._items)
        batch = QueryBatch(_gather_rows(fitted, user_indices), user_indices)
        uses_model = (np.diff(batch.history.indptr) > 0) | (not fallback)
        excluded = _gather_rows(self._get_exclusion_mask(exclude), user_indices)
        if history is not None:
            if len(query_ids) != 1:
                raise ArborecError(
                    f"history applies to one user, but {len(query_ids):,} were given; "
                    "make one request per user"
                )
            new_items = self._items.build_count_matrix([history], "history")
            full_history = self._normalize_counts(batch.history + new_items[:, : fitted.shape[1]])
            if uses_model[0]:
                batch = QueryBatch(full_history, user_indices, has_new_items=True)
            else:
                batch = QueryBatch(full_history)
            uses_model |= full_history.nnz > 0
            excluded = excluded if exclude == "none" else excluded + new_items
        functions = self._build_rank_functions(batch, excluded, k, item_filter, explain, fallback)
        return self._stream_tables(Request("user", query_ids, uses_model, *functions, explain))

    def for_history(
        self,
        items: Ids,
        k: int = 10,
        *,
        exclude: ExcludeMode | None = None,
        allow: Ids = None,
        deny: Ids = None,
        explain: bool = False,
        fallback: bool = False,
    ) -> pa.Table:
        """Return the top `k` items for a cold-start user whose history is `items`."""
        exclude, query_ids = self._resolve_exclude(exclude), pa.array([NEW_USER_ID])
        item_filter = ItemFilter(allow, deny, query_ids, self._users, self._items)
        fitted_item_count = self.model.fitted.shape[1]
        history = self._items.build_count_matrix([items], "history")[:, :fitted_item_count]
        if not (history.nnz or fallback):
            raise ArborecError(
                "history has no item that the model knows; get best-sellers with --fallback"
            )
        excluded = csr_array(history.shape) if exclude == "none" else history
        batch, uses_model = QueryBatch(self._normalize_counts(history)), np.array([history.nnz > 0])
        functions = self._build_rank_functions(batch, excluded, k, item_filter, explain, fallback)
        request = Request("user", query_ids, uses_model, *functions, explain)
        return next(self._stream_tables(request))

    def similar(self, items: Ids = None, k: int = 10, **options: Any) -> pa.Table:
        """Return the `k` nearest neighbours of each of `items`, or of every item if `None`.

        Embeddings are compared by cosine similarity, or by distance if they are hyperbolic. Any
        other model scores a history of that one item. See `stream_similar` for options.
        """
        return pa.concat_tables(self.stream_similar(items, k, **options))

    def stream_similar(
        self,
        items: Ids = None,
        k: int = 10,
        *,
        allow: Ids = None,
        deny: Ids = None,
        fallback: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield `similar`'s result in batches."""
        fitted_item_count = self.model.fitted.shape[1]
        query_ids, item_indices = self._items.resolve_queries(items, fitted_item_count, fallback)
        item_filter = ItemFilter(allow, deny, query_ids, self._items, self._items)
        identity = eye_array(fitted_item_count, dtype=np.float32, format="csr")
        one_hot = _gather_rows(identity, item_indices)
        batch, uses_model = QueryBatch(one_hot, is_item_query=True), np.diff(one_hot.indptr) > 0
        functions = self._build_rank_functions(batch, one_hot, k, item_filter, False, fallback)
        return self._stream_tables(Request("like", query_ids, uses_model, *functions))

    def buy_again(self, users: Ids = None, k: int = 10, **options: Any) -> pa.Table:
        """Return each user's own items, in decreasing order of their repurchase score.

        The score counts the rows of all splits. See `stream_buy_again` for options.
        """
        return pa.concat_tables(self.stream_buy_again(users, k, **options))

    def stream_buy_again(
        self,
        users: Ids = None,
        k: int = 10,
        *,
        allow: Ids = None,
        deny: Ids = None,
        fallback: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield `buy_again`'s result in batches."""
        _validate_k(k)
        ranker, rule = self._buy_again_state
        user_count, item_count = len(self.model.users), len(self.model.items)
        query_ids, user_indices = self._users.resolve_queries(users, user_count, fallback)
        item_filter = ItemFilter(allow, deny, query_ids, self._users, self._items)
        candidate_count = item_count if item_filter.varies_by_query else k

        def rank_purchases(query_indices: np.ndarray) -> Recommendations:
            batch_users = user_indices[query_indices]
            candidates = ranker.rank_items(
                batch_users, rule, candidate_count, item_filter.blocked_for_all
            )
            ranking = item_filter.filter_ranking(candidates, query_indices, k)
            return Recommendations.from_ranking(query_indices, ranking)

        history, rank_best_sellers = _gather_rows(ranker.counts, user_indices), None
        if fallback:
            excluded = _gather_rows(self._get_exclusion_mask("known"), user_indices)
            rank_best_sellers = _build_rank_function(
                self._best_seller_score_function, QueryBatch(history), excluded, k, item_filter
            )
        has_purchases = np.diff(history.indptr) > 0
        request = Request("user", query_ids, has_purchases, rank_purchases, rank_best_sellers)
        return self._stream_tables(request)

    def _stream_tables(self, request: Request) -> Iterator[pa.Table]:
        return request.stream_tables(
            self.model.items, get_query_batch_size(self.model.fitted.shape[1])
        )

    def _build_rank_functions(
        self,
        batch: QueryBatch,
        excluded: csr_array,
        k: int,
        item_filter: ItemFilter,
        explain: bool,
        fallback: bool,
    ) -> tuple[RankFunction, RankFunction | None]:
        """Return the rank function of the model and, with `fallback`, that of best-sellers."""
        _validate_k(k)
        arguments = batch, excluded, k, item_filter
        compute_contributions = self._contribution_function if explain else None
        return (
            _build_rank_function(self._score_function, *arguments, compute_contributions),
            _build_rank_function(self._best_seller_score_function, *arguments)
            if fallback
            else None,
        )

    def _resolve_exclude(self, exclude: ExcludeMode | None) -> ExcludeMode:
        """By default, seen items are candidates exactly if they were in the run's test."""
        if exclude is None:
            return "none" if self.model.seen_are_candidates else "known"
        if exclude not in EXCLUDED_SPLITS:
            raise ArborecError(
                f"exclude must be one of {', '.join(EXCLUDED_SPLITS)}, not {exclude!r}"
            )
        return exclude

    def _get_exclusion_mask(self, exclude: ExcludeMode) -> csr_array:
        """Return a cached boolean matrix of shape (user_count, item_count)."""
        if exclude not in self._exclusion_masks:
            self._exclusion_masks[exclude] = self.model.get_seen_matrix(*EXCLUDED_SPLITS[exclude])
        return self._exclusion_masks[exclude]

    def _normalize_counts(self, history: csr_array) -> csr_array:
        """Binarize `history`, unless the model was fitted on repeat counts."""
        return history if self.model.is_fitted_on_counts else history.sign()

    @cached_property
    def _score_function(self) -> BatchScoreFunction:
        return self.model.scorer.build_batch_score_function(self.model.fitted)

    @cached_property
    def _contribution_function(self) -> ContributionFunction:
        return build_contribution_function(self.model.scorer, self.model.fitted)

    @cached_property
    def _best_seller_score_function(self) -> BatchScoreFunction:
        fitted = self.model.fitted
        return ItemScores(fitted.sum(axis=0)).build_batch_score_function(fitted)

    @cached_property
    def _buy_again_state(self) -> tuple[BuyAgainRanker, BuyAgainRule]:
        self.model.check_has_counts()
        split = self.model.to_split()
        return BuyAgainRanker(split.count_interactions("train", "valid", "test")), select_rule(
            split
        )


def _build_rank_function(
    compute_scores: BatchScoreFunction,
    all_queries: QueryBatch,
    excluded: csr_array,
    k: int,
    item_filter: ItemFilter,
    compute_contributions: ContributionFunction | None = None,
) -> RankFunction:
    """`all_queries` and `excluded` have one row per query of the request."""

    def rank_items(query_indices: np.ndarray) -> Recommendations:
        batch = all_queries.select_rows(query_indices)._replace(member_scales={})
        scores = compute_scores(batch)
        item_filter.mask_scores(scores, query_indices)
        ranking, because = rank_top_k(scores, query_indices, excluded, k), None
        if compute_contributions is not None:
            because = find_top_contributors(compute_contributions, batch, ranking.items)
        return Recommendations.from_ranking(query_indices, ranking, because)

    return rank_items


def _validate_k(k: int) -> None:
    if not isinstance(k, Integral) or k < 1:
        raise ArborecError(f"k must be an integer of at least 1, not {k!r}")


def _gather_rows(matrix: csr_array, row_indices: np.ndarray) -> csr_array:
    """Return `matrix[row_indices]`, with an empty row for an unknown or out-of-range index."""
    is_valid = (row_indices != UNKNOWN_INDEX) & (row_indices < matrix.shape[0])
    rows = matrix[row_indices[is_valid]]
    if is_valid.all():
        return rows
    indptr = rows.indptr[np.r_[0, np.cumsum(is_valid)]]
    return csr_array((rows.data, rows.indices, indptr), (len(row_indices), matrix.shape[1]))
