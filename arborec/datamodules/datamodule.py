"""The LightningDataModule that serves a `Split`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pytorch_lightning import LightningDataModule

from arborec.datamodules.batches import Sampler, TripleLoader
from arborec.datamodules.load import get_source_paths, load_split
from arborec.datamodules.options import DataSettings
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.evaluation.protocol import HeldOut
from arborec.graph import Graph
from arborec.threads import split_into_batches

IN_MEMORY = "in-memory"
"""The data name recorded for a DataFrame or a matrix."""
_PREDICT_BATCH_SIZE = 4096


def get_global_seed() -> int:
    """Return the seed of Lightning's `seed_everything`, which every rank inherits, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class InteractionDataModule(LightningDataModule):
    """Loads interactions, and provides the training batches and the held-out splits.

    Args:
        source: a catalogue name, paths, a DataFrame, a SciPy matrix or a `Split`.
        batch_size: the global batch size, independent of the number of devices.
        sampler: whether triples are sampled uniformly over `interactions` or over `users`.
        batch_seed: the seed of the batches, negatives and noise; `None` uses `seed_everything`'s.
        fit_on: the names of the splits that form the graph and the training batches.
        valid_users: the size of a fixed sample of validation users; `None` uses all.
        **options: the `--data.X` options.
    """

    default_source: ClassVar[str] = "grocery"

    def __init__(
        self,
        source: Any = None,
        *,
        batch_size: int = 4096,
        sampler: Sampler = "interactions",
        batch_seed: int | None = None,
        fit_on: tuple[str, ...] = ("train",),
        valid_users: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.source = self.default_source if source is None else source
        self.settings = DataSettings.parse(options, "data.")
        self.batch_size, self.sampler, self.batch_seed = batch_size, sampler, batch_seed
        self.fit_on, self.valid_users = fit_on, valid_users
        data_name = "\n".join(map(str, get_source_paths(self.source))) or IN_MEMORY
        loader_options = {"batch_size": batch_size, "sampler": sampler, "valid_users": valid_users}
        self.save_hyperparameters(
            {"data": data_name} | self.settings.to_flags("data.") | loader_options
        )

    @cached_property
    def split(self) -> Split:
        if isinstance(self.source, Split):
            return self.source
        return load_split(self.source, self.settings)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.split.merge_splits(*self.fit_on))

    def build_held_out(self, split_name: str) -> HeldOut:
        """Return a split's targets. `valid` masks train items; `test` masks train and valid."""
        held_out = self.split.build_held_out(split_name, self.graph.interactions)
        if not len(held_out.users):
            raise ArborecError(
                f"no user in train has a new {split_name} item, so there is nothing to score; "
                "a per-user split needs users with at least 3 interactions, "
                "and repeats are scored only with --data.seen candidates"
            )
        if split_name == "valid" and self.valid_users:
            sampled_users = np.random.RandomState(0).permutation(held_out.users)[: self.valid_users]
            held_out.users = np.sort(sampled_users)
        return held_out

    def train_dataloader(self) -> TripleLoader:
        seed = get_global_seed() if self.batch_seed is None else self.batch_seed
        model = getattr(self.trainer and self.trainer.lightning_module, "model", None)
        on_host = getattr(model, "reads_batch_on_host", True)
        device = "cpu" if on_host or not self.trainer else self.trainer.strategy.root_device
        return TripleLoader(self.graph.interactions, self.batch_size, seed, self.sampler, device)

    def val_dataloader(self) -> Iterable[HeldOut]:
        """Return one batch. Every rank scores its own slice of the users, without padding."""
        return _ListLoader([self.build_held_out("valid")])

    def test_dataloader(self) -> Iterable[HeldOut]:
        return _ListLoader([self.build_held_out("test")])

    def predict_dataloader(self) -> Iterable[np.ndarray]:
        """Return batches of user indices, from this rank's shard of the users."""
        trainer = self.trainer
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        users = np.array_split(np.arange(self.graph.users), world_size)[rank]
        return _ListLoader(split_into_batches(users, _PREDICT_BATCH_SIZE))


@dataclass(frozen=True)
class _ListLoader:
    """Precomputed batches. Lightning would interpret a plain list as several dataloaders."""

    batches: list[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)
