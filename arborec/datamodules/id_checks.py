"""Reject ids that stand for several users or items, which would be trained as one."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.errors import ArborecError
from arborec.ids import ROUNDED_ID_PATTERN

# What Python, JavaScript and spreadsheets write for a missing value or a failed formula.
_MISSING_VALUE_ID = r"^(nan|NaN|NAN|NaT|None|undefined|\(null\)|#(REF!|VALUE!|NAME\?))$"
# These can be real ids, so they are rejected only if they have far more rows than any other.
_PLACEHOLDER_ID = r"(?i)^(-1|-|\?|n/?a|null|none|nil|\(not set\)|unknown|guest|anon(ymous)?)$"
_SENTINEL_NUMBER = r"^([0-]+|9{4,})$"
# Minimum ratio of an id's row count to that of the most frequent ordinary id.
_PLACEHOLDER_RATIO, _SENTINEL_RATIO, _ANY_USER_RATIO = 1.5, 3, 10
_MIN_ROW_COUNT, _MIN_ID_COUNT = 20, 5
_MIN_SENTINEL_FRACTION, _MIN_DOMINANT_FRACTION = 0.05, 0.25


def check_ids(
    interactions: Interactions, labels: Mapping[str, str], settings: DataSettings
) -> None:
    """Check the rows that `--data.where` selected. `labels` has the column name of each role."""
    for role, ids, indices in (
        ("user", interactions.user_ids, interactions.user),
        ("item", interactions.item_ids, interactions.item),
    ):
        row_counts = np.bincount(indices, minlength=len(ids))
        if not row_counts.all():
            ids, row_counts = ids.filter(row_counts > 0), row_counts[row_counts > 0]
        patterns = ROUNDED_ID_PATTERN, _MISSING_VALUE_ID, _PLACEHOLDER_ID, _SENTINEL_NUMBER
        # One pass over all ids, as the separate patterns then see only a few.
        is_special = _match_ids(ids, "|".join(f"(?:{pattern})" for pattern in patterns))
        special_ids, special_counts = ids.filter(is_special), row_counts[is_special]
        column = format_printable(labels[role])

        if (
            "rounded_ids" not in settings.allow
            and (mask := _match_ids(special_ids, ROUNDED_ID_PATTERN)).any()
        ):
            raise ArborecError(
                f"column {column!r}: {special_counts[mask].sum():,} row(s) have {role} ids such as "
                f"'{special_ids.filter(mask)[0]}', which a spreadsheet has rounded, merging "
                f"different {role}s; export the column as text, or pass --data.allow rounded_ids"
            )
        if "placeholder_ids" in settings.allow:
            continue
        is_shared = np.zeros(len(ids), bool)
        is_shared[is_special] = _match_ids(special_ids, _MISSING_VALUE_ID)
        ordinary_counts = row_counts[~is_special]
        if len(ordinary_counts) >= _MIN_ID_COUNT:
            ratios = np.where(_match_ids(special_ids, _PLACEHOLDER_ID), _PLACEHOLDER_RATIO, np.inf)
            if role == "user":
                # Where users are numbered by activity, user 0 leads with a small fraction of rows.
                is_frequent = special_counts >= _MIN_SENTINEL_FRACTION * len(indices)
                sentinel_ratios = np.where(is_frequent, _SENTINEL_RATIO, _ANY_USER_RATIO)
                ratios = np.where(
                    _match_ids(special_ids, _SENTINEL_NUMBER), sentinel_ratios, ratios
                )
            thresholds = np.maximum(ratios * ordinary_counts.max(), _MIN_ROW_COUNT)
            is_shared[is_special] |= special_counts >= thresholds
            # In the few rows of an update, one large order may well dominate.
            if role == "user" and not settings.resolved_options:
                is_shared[row_counts.argmax()] |= _has_dominant_id(row_counts)
        if is_shared.any():
            index = int(np.argmax(row_counts * is_shared))
            value = format_printable(ids[index].as_py())
            # The label of an unnamed column is `column N`, and --data.where takes N.
            condition = re.sub(r"^column (?=\d+$)", "", column) + f"!={value}"
            where = f"{settings.where};{condition}" if settings.where else condition
            raise ArborecError(
                f"column {column!r}: the {role} '{value}' has {row_counts[index]:,} of "
                f"{len(indices):,} rows, and appears to be a placeholder for unknown {role}s; "
                f"drop its rows with --data.where '{where}', "
                "or keep them with --data.allow placeholder_ids"
            )


def _has_dominant_id(row_counts: np.ndarray) -> bool:
    second_largest, largest = np.partition(row_counts, -2)[-2:]
    threshold = max(_ANY_USER_RATIO * second_largest, _MIN_DOMINANT_FRACTION * row_counts.sum())
    return bool(largest >= max(threshold, _MIN_ROW_COUNT))


def _match_ids(ids: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(ids, pattern), bool)
