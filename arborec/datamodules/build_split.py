"""From positive rows to a `Split`: cancel rows, merge repeats, keep the k-core, assign splits."""

import logging
from dataclasses import replace

import numpy as np

from arborec.datamodules import protocols
from arborec.datamodules.cancellation import find_cancelled, is_in_sorted
from arborec.datamodules.filters import InteractionFilter, compute_k_core_mask
from arborec.datamodules.history import concatenate_rows
from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.split import Split
from arborec.errors import ArborecError

log = logging.getLogger("arborec")

# Fewer ids than this may all be unknown by chance.
MIN_DISJOINT_IDS = 5
_CANCELLATION_STEP = "cancelled by a return or a later rating"


def build_split(
    row_filter: InteractionFilter,
    settings: DataSettings,
    core: int | None,
    is_cancelled: np.ndarray | None = None,
) -> Split:
    """`is_cancelled` is a mask over `row_filter.history.rows`. `None` cancels no row."""
    history, negatives = row_filter.history.rows, None
    if is_cancelled is not None and history.rating is not None and is_cancelled.any():
        if settings.is_split_by_time or history.part is not None:
            # A row cancels only rows of its own split, so the splits are assigned first.
            row_filter.rows, negatives = history[history.rating > 0], history[history.rating < 0]
        else:
            row_filter.apply_mask(_CANCELLATION_STEP, ~is_cancelled[history.rating > 0])
    unmerged_rows = row_filter.rows = row_filter.rows.sort_rows(settings.is_split_by_time)
    if not settings.keep_repeats:
        _merge_repeats(row_filter)
    keep_core(row_filter, core)

    rows, split_index = row_filter.rows, _get_split_indices(row_filter.rows, settings)
    counted, cancelled = replace(rows, part=split_index), None
    has_merged_rows = not settings.keep_repeats and not unmerged_rows.find_first_occurrences().all()
    if has_merged_rows:
        counted = protocols.assign_repeats(unmerged_rows, rows, split_index, settings)
    if negatives is not None:
        negatives = protocols.assign_repeats(negatives, rows, split_index, settings)
        counted, cancelled = _cancel_within_splits(row_filter, counted, negatives, settings)
        rows, split_index = row_filter.rows, np.asarray(row_filter.rows.part)
    needs_counts = has_merged_rows or cancelled or rows.time is not None
    split = replace(
        Split.from_rows(row_filter, split_index, counted if needs_counts else None, cancelled),
        has_ratings=row_filter.has_ratings,
        seen_are_candidates=settings.seen == "candidates",
        periods=_get_periods(rows.time, split_index) if settings.is_split_by_time else (),
    )
    if settings.keep_repeats:
        _warn_about_overlap(split)
    return split


def keep_core(row_filter: InteractionFilter, k: int | None) -> None:
    if k is not None:
        row_filter.apply_mask(f"outside --data.core {k}", compute_k_core_mask(row_filter.rows, k))


def _merge_repeats(row_filter: InteractionFilter) -> None:
    """Keep each pair's earliest row, and in a fixed split that of its earliest file."""
    is_first, split_index = row_filter.rows.find_first_occurrences(), row_filter.rows.part
    is_distinct = is_first
    if split_index is not None:
        is_distinct = is_first | (np.diff(split_index, prepend=0) != 0)
    row_filter.apply_mask("repeated pairs", is_distinct)
    if overlap_count := np.count_nonzero(is_distinct & ~is_first):
        row_filter.apply_mask("pairs of an earlier part", is_first[is_distinct])
        log.warning(
            f"The split files overlap: removed {overlap_count:,} held-out pair(s) that an earlier "
            "split also has, which changes the scores. Pass --data.keep_repeats to keep them."
        )


def _cancel_within_splits(
    row_filter: InteractionFilter,
    positives: Interactions,
    negatives: Interactions,
    settings: DataSettings,
) -> tuple[Interactions, Interactions]:
    """Return the positives that remain, and those of them that a later split's row cancels."""
    rows = concatenate_rows(positives, negatives)
    is_kept = ~find_cancelled(rows, within_split=True)[: len(positives)]
    cancelled = positives[is_kept & find_cancelled(rows)[: len(positives)]]
    positives = positives[is_kept]
    remaining = (
        positives if settings.keep_repeats else positives[positives.find_first_occurrences()]
    )
    is_dropped = ~is_in_sorted(row_filter.rows.compute_pair_keys(), remaining.compute_pair_keys())
    row_filter.replace_rows(_CANCELLATION_STEP, remaining, is_dropped)
    return positives, cancelled


def _get_split_indices(rows: Interactions, settings: DataSettings) -> np.ndarray:
    if rows.part is None:
        return protocols.assign_splits(rows, settings)
    for index in (protocols.TRAIN, protocols.TEST):
        if index not in rows.part:
            raise ArborecError(
                f"nothing is left of {SPLIT_NAMES[index]} once low ratings and the pairs of "
                "earlier splits are dropped; check that the files differ and hold positive rows"
            )
    _check_shared_ids(rows)
    if protocols.VALID in rows.part:
        return rows.part
    return protocols.assign_validation(rows, settings.seed)


def _get_periods(
    time: np.ndarray | None, split_index: np.ndarray
) -> tuple[tuple[float, float], ...]:
    """Return the first and last time of each split, or `()` if a split is empty."""
    assert time is not None
    times = [time[split_index == index] for index in range(len(SPLIT_NAMES))]
    return tuple((float(t.min()), float(t.max())) for t in times) if all(map(len, times)) else ()


def _check_shared_ids(rows: Interactions) -> None:
    """Files with different id formats would give scores of 0, with no other symptom."""
    node_types = {"user": (rows.user, rows.user_ids), "item": (rows.item, rows.item_ids)}
    for node_type, (node, ids) in node_types.items():
        is_present = np.zeros((len(SPLIT_NAMES), len(ids)), bool)
        is_present[rows.part, node] = True
        in_train = is_present[protocols.TRAIN]
        for split_name, in_split in zip(SPLIT_NAMES[1:], is_present[1:], strict=True):
            if in_split.sum() >= MIN_DISJOINT_IDS and not (in_split & in_train).any():
                train_id, other_id = (
                    format_printable(str(ids[m.argmax()])) for m in (in_train, in_split)
                )
                raise ArborecError(
                    f"no {node_type} of {split_name} is in train, so nothing could be scored: "
                    f"train has ids such as '{train_id}', and {split_name} has '{other_id}'; "
                    "use one id format in both files"
                )


def _warn_about_overlap(split: Split) -> None:
    test_overlap = split.test.multiply(split.train + split.valid).nnz
    valid_overlap = split.valid.multiply(split.train).nnz
    if test_overlap or valid_overlap:
        effect = (
            "They are targets, and no item is masked."
            if split.seen_are_candidates
            else "They are masked and are no targets; pass --data.seen candidates to score them."
        )
        log.warning(
            f"With --data.keep_repeats the splits overlap: {test_overlap:,} of {split.test.nnz:,} "
            f"test pairs and {valid_overlap:,} of {split.valid.nnz:,} validation pairs are also in "
            f"an earlier split. {effect}"
        )
