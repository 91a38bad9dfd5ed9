"""Training triples. They depend only on the seed and the epoch index, so resuming is exact."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from arborec.errors import ArborecError
from arborec.graph import Batch
from arborec.kernels import Constant, compiled
from arborec.kernels.device_sampling import DeviceInteractions, draw_integers
from arborec.kernels.sampling import draw_below, find_unseen, shuffle_triples
from arborec.threads import split_into_batches

Sampler = Literal["interactions", "users"]
_TRIPLE_CHUNK_SIZE = 1 << 16


class SeededBatch(NamedTuple):
    batch: Batch
    seed: int
    """The seed of the step's noise and dropout, equal on every rank."""


class TripleLoader:
    """Yields shuffled (user, positive, negative) triples. Negatives are resampled every epoch.

    Negatives are uniform over the user's unseen items. The `interactions` sampler visits each
    interaction once per epoch. `users` samples as many triples, but picks users uniformly, which
    weights them as the metrics do. A GPU samples on the device, from the same distribution as a CPU
    but with a different random stream.
    """

    def __init__(
        self,
        train: csr_array,
        batch_size: int,
        seed: int,
        sampler: Sampler = "interactions",
        device: torch.device | str = "cpu",
    ) -> None:
        self.batch_size, self.seed, self.is_user_uniform = batch_size, seed, sampler == "users"
        self.epoch = self.position = 0
        self.device = torch.device(device)
        self._train, self._degree = train, np.diff(train.indptr)
        has_all_items = self._degree == train.shape[1]
        self._trainable_users = np.flatnonzero((self._degree > 0) & ~has_all_items)
        self._repeats: np.ndarray | None = None
        """The number of visits per epoch of each interaction; `None` if all are 1."""
        self._triples_per_user = self._degree
        if has_all_items.any() or (train.data != 1).any():
            is_skipped = np.repeat(has_all_items, self._degree)
            self._repeats = np.where(is_skipped, 0, train.data).astype(np.int32)
            self._triples_per_user = np.diff(np.append(0, self._repeats.cumsum())[train.indptr])
        self._triple_count = int(self._triples_per_user.sum())
        if not self._triple_count:
            raise ArborecError(
                f"every user has every item ({train.shape[0]:,} users, {train.shape[1]:,} items in "
                "train), so there is no negative to sample; check --data.user and --data.item"
            )
        if has_all_items.any():
            logging.getLogger("arborec").warning(
                "Skipped in training: %d user(s) who have every item (%d items), as no negative "
                "can be sampled for them. If this is unexpected, check --data.item.",
                has_all_items.sum(),
                train.shape[1],
            )

    def __len__(self) -> int:
        return -(-self._triple_count // self.batch_size)

    def __iter__(self) -> Iterator[SeededBatch]:
        rng = np.random.default_rng([self.seed, self.epoch])
        on_host = compiled.is_available(torch.empty(0, device=self.device))
        triples = self._sample_on_host(rng) if on_host else self._sample_on_device(rng)
        seeds = rng.integers(1 << 62, size=len(self))
        for index in range(self.position, len(self)):
            self.position = index + 1
            nodes = triples[:, index * self.batch_size : (index + 1) * self.batch_size]
            if on_host:
                nodes = nodes.to(torch.long, memory_format=torch.contiguous_format)
            yield SeededBatch(Batch(*nodes), int(seeds[index]))
        self.set_epoch(self.epoch + 1)

    def _sample_on_device(self, rng: np.random.Generator) -> Tensor:
        """Return an epoch's node indices: (3, triples)."""
        train, (user_count, item_count) = self._device_train, self._train.shape

        def sample_integers() -> Tensor:
            return draw_integers(int(rng.integers(1 << 62)), self._triple_count, self.device)

        if self.is_user_uniform:
            users = self._device_trainable_users.on(train.users)[
                sample_integers() % len(self._trainable_users)
            ]
            edges = train.row_starts[users] + sample_integers() % train.degree[users]
        else:
            edges = sample_integers().argsort(stable=True)
            if self._repeats is not None:
                edges = self._visited_edges.on(edges)[edges]
            users = train.users[edges]
        negatives = train.find_unseen(users, sample_integers() % (item_count - train.degree[users]))
        return torch.stack([users, train.items[edges].long() + user_count, negatives + user_count])

    @cached_property
    def _device_train(self) -> DeviceInteractions:
        return DeviceInteractions(self._train, self.device)

    @cached_property
    def _device_trainable_users(self) -> Constant:
        return Constant(self._trainable_users)

    @cached_property
    def _visited_edges(self) -> Constant:
        assert self._repeats is not None
        return Constant(np.repeat(np.arange(self._train.nnz), self._repeats))

    def _sample_on_host(self, rng: np.random.Generator) -> Tensor:
        """Return an epoch's node indices: (3, triples).

        Saved checkpoints resume with this sequence of random draws, so it must not change. The
        triples are generated sorted by user, which keeps the negative search in cache.
        """
        train = self._train
        triples = self._sample_positives(rng)
        for chunk in split_into_batches(triples, _TRIPLE_CHUNK_SIZE):
            users = chunk[:, 0].astype(np.intp)
            offsets = draw_below(
                train.shape[1] - self._degree[users], rng
            )  # No rejection sampling.
            chunk[:, 1] += train.shape[0]
            chunk[:, 2] = train.shape[0] + find_unseen(train.indptr, train.indices, users, offsets)
        shuffle_triples(triples, rng)
        return torch.from_numpy(triples).T

    def _sample_positives(self, rng: np.random.Generator) -> np.ndarray:
        """Return (triples, 3), sorted by user, with only the user and positive columns filled."""
        train, triples = self._train, np.empty((self._triple_count, 3), np.int32)
        if self.is_user_uniform:
            user_counts = np.bincount(
                rng.integers(len(self._trainable_users), size=self._triple_count)
            )
            triples[:, 0] = np.repeat(self._trainable_users[: len(user_counts)], user_counts)
            for chunk in split_into_batches(triples, _TRIPLE_CHUNK_SIZE):
                users = chunk[:, 0].astype(np.intp)
                edges = train.indptr[users] + draw_below(self._degree[users], rng)
                chunk[:, 1] = train.indices[edges]
        else:
            triples[:, 0] = np.repeat(
                np.arange(train.shape[0], dtype=np.int32), self._triples_per_user
            )
            items = train.indices
            triples[:, 1] = items if self._repeats is None else np.repeat(items, self._repeats)
        return triples

    @property
    def sampler(self) -> TripleLoader:
        """Lightning calls `set_epoch` on a loader's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "position": self.position, "seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.position = state["epoch"], state["position"]
        self.seed = state.get("seed", self.seed)  # Format 1 checkpoints have no seed.
