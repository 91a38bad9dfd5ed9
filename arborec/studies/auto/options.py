"""The options of `arborec auto`: its own, and those of `arborec train` that apply to it."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field

from arborec.config.options import MethodSettings, ScoringSettings
from arborec.config.provenance import strip_provenance
from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.settings import Config, Settings, parse_option_group

_OF_THE_RUN = (
    "data",
    "seed",
    "refit",
    "final",
    "monitor",
    "devices",
    "trainer",
    *ScoringSettings.model_fields,
)
_OF_THE_TRAINED_PART = (
    *MethodSettings.model_fields,
    *("epochs", "batch_size", "sampler", "lr", "dense_lr", "weight_decay", "max_move"),
)
# What a resumed run may change. The data's fingerprint is checked in place of its path.
_FREE_ON_RESUME = ("data", "final", "minutes", "trainer.accelerator")


class Auto(Settings):
    minutes: float = Field(default=10.0, gt=0)
    """time limit, from loading the data to saving the model"""
    monitor: str = "ndcg@20"
    """validation metric that chooses settings and weights, such as recall@20"""
    seed: int = 0
    """seed of the trained members"""
    refit: bool = False
    """before testing, fit the selected members on train plus validation"""
    final: bool = False
    """after testing, fit them on all the data and save that model"""
    wrmf: bool = False
    """also try WRMF as a member, which can help a large, sparse catalogue when time is short"""


@dataclass(frozen=True)
class AutoConfig:
    own: Auto
    run: RunConfig
    """As for `train`. Its method means something only where `fixed` names one."""
    fixed: Config
    """The flags of the trained part that the user chose, or none."""

    @classmethod
    def parse(cls, flags: Config) -> Self:
        flags = strip_provenance(flags)
        for key in flags:
            if _head(key) not in (*Auto.model_fields, *_OF_THE_RUN, *_OF_THE_TRAINED_PART):
                raise ArborecError(f"auto has no option --{key}; see `arborec auto --help`")
        own = parse_option_group(Auto, flags)
        fixed = {key: value for key, value in flags.items() if _head(key) in _OF_THE_TRAINED_PART}
        fixed = {"backbone": "lightgcn"} | fixed if fixed else {}
        shared = {key: value for key, value in flags.items() if _head(key) in _OF_THE_RUN}
        run = RunConfig.parse(shared | fixed | {"monitor": own.monitor})
        for key in ("devices", "trainer.num_nodes"):
            if (count := run.to_flags().get(key, 1)) != 1:
                raise ArborecError(f"--{key} {count}: auto runs on one device; omit --{key}")
        return cls(own, run, {key: run.to_flags()[key] for key in fixed})

    @property
    def scoring(self) -> ScoringSettings:
        return self.run.scoring.include_monitor(self.own.monitor)

    def to_flags(self) -> Config:
        """The flags that would repeat this run."""
        shared = {
            key: value for key, value in self.run.to_flags().items() if _head(key) in _OF_THE_RUN
        }
        return self.own.to_flags() | self.fixed | shared

    def check_continues(self, saved: Config) -> None:
        saved, wanted = (
            self.parse(saved).to_flags(),
            self.to_flags(),
        )  # an older run lacks newer options
        for key in sorted((saved.keys() | wanted.keys()) - set(_FREE_ON_RESUME)):
            if wanted.get(key) != saved.get(key):
                raise ArborecError(
                    f"--{key} cannot change once a run has begun; it is {saved.get(key)}. "
                    f"Omit --{key}, or start a new run"
                )


def _head(key: str) -> str:
    """`backbone` for `backbone.dim`."""
    return key.partition(".")[0]
