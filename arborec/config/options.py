"""The options of a run that do not belong to a component or to the data set."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator

from arborec.settings import Settings

Cutoff = Annotated[int, Field(ge=1, le=100_000)]
MetricName = Literal[
    "recall", "ndcg", "precision", "hit", "mrr", "map", "coverage", "gini", "popularity"
]


class MethodSettings(Settings):
    backbone: str = "ntcf"
    """ntcf, ngcf, lightgcn, lightgcnpp, hgcf, hrcf, mf, impgcn, fkan, or a class's import path"""
    ssl: str = "none"
    """none, simgcl, xsimgcl, lightgcl, recdcl, nlgcl, sgl, ncl, directau, or an import path"""
    loss: str | None = None
    """bpr, margin, softmax, or a class's import path [the backbone's own]"""


class BaselineSettings(Settings):
    baseline: str
    """instead of a backbone: popularity, recent, itemknn, ease, chebycf, wrmf, neumf, ultragcn,
    cml, transcf, lrml, sml, vaecf, hae or hvae"""


class SourceSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    data: str = "grocery"
    """a catalogue name, a file, or a directory with train.*, test.* and optionally valid.*"""
    recipe: Literal["default", "paper"] = "default"
    """settings that converge fast on data of this size, or the published ones"""


class TrainingSettings(Settings):
    """Recipes override these defaults, which are the papers' common protocol."""

    epochs: int = Field(default=500, ge=1)
    """maximum number of epochs"""
    batch_size: int = Field(default=4096, ge=1)
    """triples per step, over all devices"""
    lr: float = Field(default=1e-3, gt=0)
    """learning rate"""
    dense_lr: float | None = Field(default=None, gt=0)
    """learning rate of layer weights and heads; None is --lr"""
    weight_decay: float = Field(default=0.0, ge=0)
    """the optimiser's weight decay"""
    max_move: float | None = Field(default=None, gt=0)
    """maximum distance that a hyperbolic point moves in one step; None is no limit"""
    sampler: Literal["interactions", "users"] = "interactions"
    """what an epoch samples uniformly"""
    anneal: bool = False
    """decay the learning rate to zero over the second half, or on early stopping"""
    patience: int | None = Field(default=10, ge=0)
    """epochs without improvement before early stopping; None runs every epoch"""
    min_epochs: int = Field(default=1, ge=1)
    """minimum number of epochs before early stopping"""
    validate_every: int = Field(default=1, ge=1)
    """epochs between validations"""

    @property
    def optimizer_options(self) -> dict[str, Any]:
        """The keyword arguments of a model's `optimizer`."""
        return self.model_dump(include={"lr", "weight_decay", "dense_lr", "max_move"})


class ValidationSettings(Settings):
    monitor: str = "ndcg@10"
    """validation metric that selects the epoch, such as recall@20"""
    valid_users: int | None = Field(default=None, ge=1)
    """validate on a fixed sample of this many users; None is all"""

    @field_validator("monitor")
    @classmethod
    def _check_monitor(cls, monitor: str) -> str:
        if not re.fullmatch(r"(recall|ndcg|precision|hit|mrr|map)@[1-9]\d{0,4}", monitor.lower()):
            raise ValueError(
                "must be recall, ndcg, precision, hit, mrr or map with a cut-off, such as ndcg@20"
            )
        return monitor.lower()


class ScoringSettings(Settings):
    k: tuple[Cutoff, ...] = Field(default=(10, 20, 50), min_length=1)
    """cut-offs of the metrics"""
    metrics: tuple[MetricName, ...] = ()
    """besides recall and NDCG: precision, hit, mrr, map, coverage, gini, popularity"""

    def include_monitor(self, monitor: str) -> Self:
        """Return a copy that also has the metric and cut-off of `monitor`, such as `mrr@5`."""
        name, _, k = monitor.partition("@")
        return self.model_copy(update={"k": (*self.k, int(k)), "metrics": (*self.metrics, name)})


class RunSettings(Settings):
    seed: int = Field(default=0, ge=0, lt=2**32)
    """seed of the weights, batches and noise"""
    refit: bool = False
    """before testing, train again on train plus validation for the selected epochs"""
    final: bool = False
    """after testing, train again on all the data and save that model"""
    devices: int = Field(default=1, ge=1)
    """GPUs per machine, or processes where there is no GPU"""
    logger: Literal["csv", "tensorboard", "wandb"] = "csv"
    """where to log besides logs/metrics.csv"""
    checkpoint_seconds: float = Field(default=30.0, ge=0)
    """minimum number of seconds between checkpoints"""
    compile: bool = False
    """compile each step's forward and backward passes with torch.compile; one device only"""


class WandBSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    project: str | None = None
    """W&B project [WANDB_PROJECT, or arborec]"""
    name: str | None = None
    """run name [backbone-ssl-data-seed]"""
    group: str | None = None
    """group of runs [backbone-ssl-data]"""
    artifact: bool = False
    """log model/ as an artifact"""
    join: bool = True
    """log into the W&B run that this process has open, if it has one"""
