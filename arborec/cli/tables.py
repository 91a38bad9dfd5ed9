"""Results on standard output."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from arborec.terminal import PipeSafeConsole


def print_scores(columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print a table with a row per metric, and a column per key of `columns`."""
    table = Table("metric", *columns, box=box.SIMPLE_HEAD, show_edge=False)
    for metric in next(iter(columns.values())):
        table.add_row(metric, *(f"{scores[metric]:.4f}" for scores in columns.values()))
    PipeSafeConsole().print(table)


def print_run(metrics: Mapping[str, Any], monitor: str) -> None:
    """Print a run's validation and test scores, and the popularity baseline's test scores."""
    columns = {"valid": "valid", "test": "test", "test, popularity": "popularity"}
    print_scores({title: metrics[key] for title, key in columns.items()})
    if metrics["test"][monitor] < metrics["popularity"][monitor] - 1e-9:
        print(f"On {monitor}, this model is behind recommending the most popular items.")
    if "new_users" in metrics:
        print_new_users(**metrics["new_users"])


def print_new_users(users: int, scores: dict[str, float], popularity: dict[str, float]) -> None:
    print(f"\n{users:,} new users, each scored from the first part of their history:")
    print_scores({"model": scores, "popularity": popularity})


def print_groups(groups: Sequence[Mapping[str, Any]]) -> None:
    table = Table("by", "group", "size", f"recall@{groups[0]['k']}", box=box.SIMPLE_HEAD)
    for group in groups:
        table.add_row(group["by"], group["group"], f"{group['size']:,}", f"{group['recall']:.4f}")
    PipeSafeConsole().print(table)
