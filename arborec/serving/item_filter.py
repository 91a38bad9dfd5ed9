"""The `allow` and `deny` arguments of a request, as masks over the items."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from arborec.errors import ArborecError
from arborec.evaluation.topk import NO_ITEM, Ranking
from arborec.ids import IdIndex, convert_to_ids
from arborec.serving.lookup import UNKNOWN_INDEX, IdLookup, Ids, format_ids


class ItemFilter:
    """Each argument lists items for all queries, or is a dict from a query's id to its own items.

    A dict does not restrict a query that has no key in it.
    """

    def __init__(
        self, allow: Ids, deny: Ids, query_ids: pa.Array, queries: IdLookup, items: IdLookup
    ) -> None:
        self.blocked_for_all = np.zeros(len(items.ids), bool)
        self._per_query: list[tuple[csr_array, np.ndarray]] = []
        for parameter, ids in {"allow": allow, "deny": deny}.items():
            is_allow = parameter == "allow"
            if isinstance(ids, Mapping):
                listed, has_key = _build_query_matrix(ids, parameter, query_ids, queries, items)
                self._per_query.append((listed, has_key & is_allow))
            elif ids is not None:
                is_listed = items.build_count_matrix([ids], parameter).toarray()[0] > 0
                self.blocked_for_all |= is_listed ^ is_allow

    @property
    def varies_by_query(self) -> bool:
        return bool(self._per_query)

    def get_blocked_mask(self, query_indices: np.ndarray) -> np.ndarray:
        """Return a boolean mask of shape (len(query_indices), item_count)."""
        shape = len(query_indices), len(self.blocked_for_all)
        mask = np.broadcast_to(self.blocked_for_all, shape)
        for listed, is_inverted in self._per_query:
            mask = mask | (listed[query_indices].toarray() ^ is_inverted[query_indices, None])
        return mask

    def mask_scores(self, scores: np.ndarray, query_indices: np.ndarray) -> None:
        """Set blocked entries to −∞. `scores` is (len(query_indices), fitted_item_count)."""
        if self.varies_by_query or self.blocked_for_all.any():
            mask = self.get_blocked_mask(query_indices)[:, : scores.shape[1]]
            np.copyto(scores, -np.inf, where=mask)

    def filter_ranking(self, ranking: Ranking, query_indices: np.ndarray, k: int) -> Ranking:
        """Return the first `k` items of each row that are not blocked."""
        is_blocked = np.take_along_axis(self.get_blocked_mask(query_indices), ranking.items, 1)
        items = np.where(is_blocked, NO_ITEM, ranking.items)
        order = np.argsort(items == NO_ITEM, axis=1, kind="stable")[:, :k]
        return Ranking(*(np.take_along_axis(array, order, 1) for array in (items, ranking.scores)))


def _build_query_matrix(
    items_by_query: Mapping[Ids, Ids],
    parameter: str,
    query_ids: pa.Array,
    queries: IdLookup,
    items: IdLookup,
) -> tuple[csr_array, np.ndarray]:
    """Return each query's items, (query_count, item_count), and whether it has a key."""
    distinct_ids, keys = query_ids.unique(), list(items_by_query)
    id_index = IdIndex(distinct_ids)
    key_indices = id_index.find_indices(keys)
    is_requested = key_indices != UNKNOWN_INDEX
    if (
        not is_requested.any()
        and (queries.find_indices(keys) == UNKNOWN_INDEX).all()
        and (items.find_indices(keys) != UNKNOWN_INDEX).any()
    ):
        raise ArborecError(
            f"{parameter} is a dict with the item ids {format_ids(convert_to_ids(keys))} as keys; "
            "pass a list of items, or a dict from user id to items"
        )
    queries.build_count_matrix([list(compress(keys, ~is_requested))], f"the keys of {parameter}")
    listed = items.build_count_matrix(
        list(compress(items_by_query.values(), is_requested)), parameter
    )
    # Several keys can spell one id, as 7 and "7" do, and a request can repeat an id.
    key_count = listed.shape[0]
    keys_by_query = csr_array(
        (np.ones(key_count, np.float32), (key_indices[is_requested], np.arange(key_count))),
        (len(distinct_ids), key_count),
    )[id_index.find_indices(query_ids)]
    return (keys_by_query @ listed).astype(bool), np.diff(keys_by_query.indptr) > 0
