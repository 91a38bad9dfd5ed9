"""Partitions a run's work between ranks. Methods use `mean`, `total` and `gather_row_values`.

Every rank receives the full batch and samples the same noise, so in-batch negatives and batch
statistics are complete on every rank. Each rank computes a local loss, and training minimises their
average. A term that every rank computes in full therefore needs no scaling, and `total` and `mean`
scale a rank's slice of the rows so that the average is the same.

`columns.py` shards a matrix by columns, and `arborec.sharding` applies that to a model.
"""

from arborec.distributed.collectives import gather_row_values
from arborec.distributed.partition import (
    distribute_rows,
    get_local_rows,
    get_rank_and_world_size,
    mean,
    total,
)

__all__ = [
    "distribute_rows",
    "gather_row_values",
    "get_local_rows",
    "get_rank_and_world_size",
    "mean",
    "total",
]
