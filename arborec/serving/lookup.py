"""Conversion of the ids in a request to a model's indices."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from arborec.errors import ArborecError
from arborec.ids import ROUNDED_ID_PATTERN, IdIndex, convert_to_ids, normalize_unicode

logger = logging.getLogger("arborec")

Ids = Any
"""One id, or a list, array, tensor or column of them. Ids are text, so 7 and 7.0 mean "7"."""

UNKNOWN_INDEX = -1
_MAX_IDS_IN_MESSAGE = 5
# Ids such as titles contain spaces, so punctuation alone is tried first.
_DELIMITER_PATTERNS = (re.compile(r"[,;|\t\r\n]"), re.compile(r"[,;|\s]"))
_ENCLOSING_CHARACTERS = " ='\"[](){}"


class IdLookup:
    """A model's user ids or item ids. Those that it was fitted on come first."""

    def __init__(self, node_type: str, ids: pa.ChunkedArray) -> None:
        self.node_type, self.ids = node_type, ids

    def find_indices(self, ids: Ids) -> np.ndarray:
        """Return the index of each id, or `UNKNOWN_INDEX`."""
        return self._index.find_indices(ids)

    def resolve_queries(
        self, ids: Ids, fitted_count: int, fallback: bool
    ) -> tuple[pa.Array, np.ndarray]:
        """Return the id and the index of each query. `ids=None` selects all valid ids.

        Without `fallback`, only the first `fitted_count` ids are valid.
        """
        if ids is None:
            count = len(self.ids) if fallback else fitted_count
            if skipped_count := len(self.ids) - count:
                logger.warning(
                    f"Skipped {skipped_count:,} {self.node_type}(s) that the model was not fitted "
                    "on. Pass --fallback to give them best-sellers, or train with --final."
                )
            return self.ids[:count], np.arange(count)
        indices = self.find_indices(ids := _materialize_ids(ids))
        if not (is_unknown := (indices == UNKNOWN_INDEX) | (indices >= fitted_count)).any():
            return self.ids.take(indices), indices
        if not fallback:
            advice = "pass their items as --history, or " if self.node_type == "user" else ""
            raise ArborecError(
                f"unknown {self.node_type} {format_ids(convert_to_ids(ids).filter(is_unknown))}; "
                f"{advice}get best-sellers with --fallback"
            )
        return convert_to_ids(ids).fill_null("").cast(self.ids.type), indices

    def build_count_matrix(self, id_lists: Sequence[Ids], parameter: str) -> csr_array:
        """Count the ids of each list: (len(id_lists), len(self.ids)), float32.

        An unknown id, such as a retired item, is skipped with a warning. One that is a misspelling
        of known ids is an error, because skipping it would disable the list.
        """
        indices, unknown_ids = [np.arange(0)], []
        for ids in map(_materialize_ids, id_lists):
            if isinstance(ids, Mapping):
                raise ArborecError(f"{parameter} is a dict; pass a list of {self.node_type} ids")
            is_unknown = (list_indices := self.find_indices(ids)) == UNKNOWN_INDEX
            indices.append(list_indices[~is_unknown])
            if is_unknown.any():
                unknown_ids.append(convert_to_ids(ids).filter(is_unknown))
        if unknown_ids:
            self._report_unknown_ids(pa.concat_arrays(unknown_ids).unique(), parameter)
        row_starts = np.cumsum([len(list_indices) for list_indices in indices])
        counts = csr_array(
            (np.ones(row_starts[-1], np.float32), np.concatenate(indices), row_starts),
            (len(id_lists), len(self.ids)),
        )
        counts.sum_duplicates()
        return counts

    def _report_unknown_ids(self, unknown_ids: pa.Array, parameter: str) -> None:
        for unknown_id in unknown_ids.drop_null().to_pylist():
            if re.match(ROUNDED_ID_PATTERN, unknown_id):
                raise ArborecError(
                    f"{parameter}: unknown {self.node_type} {unknown_id!r} is an id that a "
                    "spreadsheet has rounded; export the ids as text"
                )
            if intended_ids := self._find_intended_ids(unknown_id):
                raise ArborecError(
                    f"{parameter}: unknown {self.node_type} {unknown_id!r:.80} resembles "
                    f"{format_ids(pa.array(intended_ids))}; give each id as a separate value, "
                    "spelled as in the training data, or remove it"
                )
        logger.warning(
            f"Skipped in {parameter}: unknown {self.node_type} {format_ids(unknown_ids)}."
        )

    def _find_intended_ids(self, text: str) -> list[str]:
        """Return the known ids that `text` misspells or joins with delimiters."""
        ids_by_key = self._ids_by_spelling_key
        if (key := _get_spelling_key(text)) in ids_by_key:
            return [ids_by_key[key]]
        for pattern in _DELIMITER_PATTERNS:
            if delimiters := set(pattern.findall(text)):
                keys = list(filter(None, map(_get_spelling_key, pattern.split(text))))
                matches = [ids_by_key[key] for key in keys if key in ids_by_key]
                # Where ids contain delimiters, a retired one may contain a known one by chance.
                if matches and (len(matches) == len(keys) or delimiters - self._id_characters):
                    return matches
        return []

    @cached_property
    def _index(self) -> IdIndex:
        return IdIndex(self.ids)

    @cached_property
    def _ids_by_spelling_key(self) -> dict[str, str]:
        return {_get_spelling_key(text): text for text in self.ids.to_pylist()}

    @cached_property
    def _id_characters(self) -> set[str]:
        return set("".join(self.ids.to_pylist()))


def format_ids(ids: pa.Array) -> str:
    """Quote the first few ids for a message, and count the rest."""
    text = ", ".join(map(repr, ids[:_MAX_IDS_IN_MESSAGE].fill_null("").to_pylist()))
    omitted_count = len(ids) - _MAX_IDS_IN_MESSAGE
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _get_spelling_key(text: str) -> str:
    """Drop what shells and spreadsheets alter: quotes, brackets, case, zeros and encoding."""
    key = normalize_unicode(text).strip(_ENCLOSING_CHARACTERS).casefold()
    return (key.lstrip("0") or "0") if key.isdigit() else key


def _materialize_ids(ids: Ids) -> Ids:
    """Turn an iterator into a list, so that it can be read twice."""
    return list(ids) if isinstance(ids, Iterator) else ids
