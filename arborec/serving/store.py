"""A saved model: everything that serving needs, without pickle or PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import safetensors.numpy
from scipy.sparse import csr_array

from arborec.datamodules.interaction_counts import InteractionCounts
from arborec.errors import ArborecError
from arborec.files import normalize_path
from arborec.serving.model_directory import (
    HEADER_FILE,
    read_model_files,
    translate_header_errors,
    write_model_files,
)
from arborec.serving.packing import deserialize_table, pack_value, serialize_table, unpack_value
from arborec.serving.scorers import Embeddings, Scorer
lazy from arborec.datamodules.split import Split

SPLIT_BITS = {"train": 1, "valid": 2, "test": 4, "dropped": 8}
_SPLIT_NAMES = ("train", "valid", "test")


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A scorer, and the full split that it was fitted and tested on.

    Users and items beyond `fitted`'s last row and column occur only in held-out rows.
    """

    scorer: Scorer
    fitted_on: tuple[str, ...]
    users: pa.Table
    """Column `id`."""
    items: pa.Table
    """Column `id`, and `name` if the data had names."""
    interactions: csr_array
    """(users, items); an entry is the sum of the `SPLIT_BITS` of the splits that hold the pair."""
    repeats: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The CSR data of each split's matrix, if kept repeats make any entry greater than 1."""
    seen_are_candidates: bool = False
    """Whether the run's evaluation ranked a user's earlier items, instead of masking them."""
    counts_by_split: Mapping[str, InteractionCounts] | None = None
    periods: tuple[tuple[float, float], ...] = ()
    has_ratings: bool = False
    buy_again_rule: tuple[float, float] | None = None
    """These four fields are as in `Split`."""
    has_counts: bool = True
    """False for format 1, which has no counts, times, dropped pairs or held-out-only users."""

    @classmethod
    def from_split(cls, split: Split, fitted_on: tuple[str, ...], scorer: Scorer) -> Self:
        """`scorer` was fitted on `split.known(*fitted_on)`."""
        pack_value(scorer, "scorer", {})  # Raises if the scorer cannot be saved.
        matrices = {name: getattr(split, name) for name in _SPLIT_NAMES}
        first, *others = (
            getattr(split, name).astype(bool).astype(np.int8) * bit
            for name, bit in SPLIT_BITS.items()
        )
        names = {} if split.item_names is None else {"name": split.item_names}
        return cls(
            scorer,
            fitted_on,
            pa.table({"id": split.user_ids}),
            pa.table({"id": split.item_ids} | names),
            sum(others, first).sorted_indices(),
            {name: m.sorted_indices().data for name, m in matrices.items() if (m.data > 1).any()},
            split.seen_are_candidates,
            split.counts_by_split,
            split.periods,
            split.has_ratings,
            split.buy_again_rule,
        )

    def to_split(self) -> Split:
        """Return the run's split, without reading its data files."""
        has_names = "name" in self.items.column_names
        return Split(
            self.users["id"].combine_chunks(),
            self.items["id"].combine_chunks(),
            self.items["name"].combine_chunks() if has_names else None,
            train=self._get_split_matrix("train"),
            valid=self._get_split_matrix("valid"),
            test=self._get_split_matrix("test"),
            dropped=self.get_seen_matrix("dropped"),
            seen_are_candidates=self.seen_are_candidates,
            counts_by_split=self.counts_by_split,
            periods=self.periods,
            has_ratings=self.has_ratings,
            buy_again_rule=self.buy_again_rule,
        )

    def get_seen_matrix(self, *split_names: str) -> csr_array:
        """Return the pairs that are in any of `split_names`: (users, items), boolean."""
        matrix, bits = self.interactions, sum(SPLIT_BITS[name] for name in split_names)
        seen = csr_array(
            (matrix.data & bits > 0, matrix.indices, matrix.indptr), matrix.shape, copy=True
        )
        seen.eliminate_zeros()
        return seen

    @cached_property
    def fitted(self) -> csr_array:
        """The matrix that the scorer was fitted on: (fitted users, ranked items), float32."""
        if self.repeats:
            first, *others = map(self._get_split_matrix, self.fitted_on)
            fitted = sum(others, first)
        else:
            fitted = self.get_seen_matrix(*self.fitted_on).astype(np.float32)
        user_count = int(np.searchsorted(fitted.indptr, fitted.nnz))
        fitted.resize(user_count, int(fitted.indices.max()) + 1)
        return fitted

    @cached_property
    def is_fitted_on_counts(self) -> bool:
        """Whether the scorer was fitted on counts, and not only on 1s."""
        return bool(self.fitted.data.max() > 1)

    def check_has_counts(self) -> None:
        if not self.has_counts:
            raise ArborecError(
                "this model has format 1, which holds no counts and no times; "
                "train again for buy-again"
            )

    def _get_split_matrix(self, split_name: str) -> csr_array:
        matrix = self.get_seen_matrix(split_name).astype(np.float32)
        matrix.data[:] = self.repeats.get(split_name, 1)
        return matrix

    def write(self, directory: str | Path) -> None:
        """Write to a new directory, or atomically replace the model in an existing one."""
        arrays = {
            "seen_starts": self.interactions.indptr,
            "seen_items": self.interactions.indices,
            "seen_parts": self.interactions.data,
        }
        arrays |= {f"{name}.repeats": entries for name, entries in self.repeats.items()}
        counts = {}
        for name, (matrix, last_times) in (self.counts_by_split or {}).items():
            counts[name] = pack_value(matrix, f"{name}.counts", arrays)
            if last_times is not None:
                arrays[f"{name}.last_times"] = last_times
        metadata = {
            "fitted_on": self.fitted_on,
            "seen_are_candidates": self.seen_are_candidates,
            "scorer": pack_value(self.scorer, "scorer", arrays),
            "counts": counts,
            "periods": self.periods,
            "has_ratings": self.has_ratings,
            "buy_again_rule": self.buy_again_rule,
            "is_whole": self.has_counts,
        }
        packed = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        write_model_files(
            normalize_path(directory),
            metadata,
            [packed, serialize_table(self.users), serialize_table(self.items)],
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a model directory, or the `model/` of a run directory."""
        directory = path / "model" if (path / "model").is_dir() else path
        if not (directory / HEADER_FILE).is_file():
            reason = f"pass the directory of a finished run, which has model/{HEADER_FILE}"
            if directory == path and (path / "metrics.json").is_file():
                reason = "it has no model/, and trained baselines, such as neumf, save none"
            raise ArborecError(f"{path} holds no Arborec model: {reason}")
        header, (packed, *tables) = read_model_files(directory)
        arrays = safetensors.numpy.load(packed)
        users, items = map(deserialize_table, tables)
        with translate_header_errors(directory):
            seen = arrays["seen_parts"], arrays["seen_items"], arrays["seen_starts"]
            interactions = csr_array(seen, (len(users), len(items)))
            data = tuple(header["fitted_on"]), users, items, interactions
            if header["arborec_format"] == 1:
                vectors = arrays["user_vectors"], arrays["item_vectors"]
                return cls(Embeddings(header["geometry"], *vectors), *data, has_counts=False)
            repeats = {n: arrays[f"{n}.repeats"] for n in _SPLIT_NAMES if f"{n}.repeats" in arrays}
            counts_by_split = {
                name: InteractionCounts(
                    unpack_value(counts, arrays), arrays.get(f"{name}.last_times")
                )
                for name, counts in header["counts"].items()
            }
            return cls(
                unpack_value(header["scorer"], arrays),
                *data,
                repeats,
                header["seen_are_candidates"],
                counts_by_split or None,
                tuple(map(tuple, header["periods"])),
                header["has_ratings"],
                unpack_value(header.get("buy_again_rule"), arrays),
                header["is_whole"],
            )
