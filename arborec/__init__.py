"""Graph collaborative filtering: any backbone with any self-supervised objective."""

from arborec import process

# Lazy, so that `arborec recommend` and `--help` start without PyTorch.
lazy from arborec.module import ArborecModule
lazy from arborec.serving.recommender import Recommender
lazy from arborec.strategy import ShardedStrategy
lazy from arborec.studies.auto import auto
lazy from arborec.studies.compare import compare
lazy from arborec.studies.report import report
lazy from arborec.studies.tune import tune
lazy from arborec.studies.update import update
lazy from arborec.training.build import build
lazy from arborec.training.run import train

process.configure_environment()

__version__ = "0.3.0"
__all__ = [
    "ArborecModule",
    "Recommender",
    "ShardedStrategy",
    "auto",
    "build",
    "compare",
    "report",
    "train",
    "tune",
    "update",
]
