"""Exporting a split for other toolkits."""

import json
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from arborec.datamodules.options import SPLIT_NAMES
from arborec.datamodules.split import Split
from arborec.files import stage_directory
from arborec.spreadsheet import escape_formulas, quote_cells

# Records the format, so that reading the directory restores the original ids.
MARKER_FILENAME = "arborec-split.json"
IDS_FILENAME = "ids.json"
FORMAT_SUFFIXES = frozendict(tsv=".tsv", adjacency=".txt")


def write_split(split: Split, directory: Path, file_format: str = "tsv") -> None:
    """Write one file per split into a new or empty `directory`, once all are complete."""
    with stage_directory(directory) as temporary_directory:
        _WRITERS[file_format](split, temporary_directory)
        (temporary_directory / MARKER_FILENAME).write_text(
            json.dumps({"format": file_format}) + "\n"
        )


def _write_tsv(split: Split, directory: Path) -> None:
    """Write one row per interaction, with the original ids."""
    user_cells, item_cells = (
        quote_cells(escape_formulas(ids), separators="\t").to_numpy(False)
        for ids in (split.user_ids, split.item_ids)
    )
    for split_name in SPLIT_NAMES:
        users, items = _expand_pairs(getattr(split, split_name))
        with (directory / f"{split_name}.tsv").open("w", encoding="utf-8", newline="") as file:
            file.write("user\titem\n")
            file.writelines(user_cells[users] + "\t" + item_cells[items] + "\n")


def _write_adjacency(split: Split, directory: Path) -> None:
    """Write one line of indices per user, in LightGCN's format, and the ids to `ids.json`."""
    for split_name in SPLIT_NAMES:
        users, items = _expand_pairs(getattr(split, split_name))
        user_indices, starts = np.unique(users, return_index=True)
        with (directory / f"{split_name}.txt").open("w") as file:
            for user, user_items in zip(user_indices, np.split(items, starts)[1:], strict=True):
                file.write(" ".join(map(str, [user, *user_items.tolist()])) + "\n")
    ids = {"users": split.user_ids.to_pylist(), "items": split.item_ids.to_pylist()}
    (directory / IDS_FILENAME).write_text(json.dumps(ids))


def _expand_pairs(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    entries = matrix.tocoo()
    repeat_counts = entries.data.astype(np.int64)
    return entries.row.repeat(repeat_counts), entries.col.repeat(repeat_counts)


_WRITERS = frozendict(tsv=_write_tsv, adjacency=_write_adjacency)
