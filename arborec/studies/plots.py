"""Build the charts of a report from the logs and diagnostics in run directories."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from arborec.studies.drawing import Chart, ChartType, Series
from arborec.studies.method_grid import split_label
from arborec.studies.table import Row, find_common_metrics
from arborec.training.run_directory import GROUP_SCORES_FILE, RunDirectory

_METRICS_LOG = "logs/metrics.csv"
_DIAGNOSTICS: dict[str, tuple[str, str, str, ChartType]] = {
    "dirichlet_energy": ("Dirichlet energy", "layer", "energy", "log"),
    "depth": ("Propagation depth", "depth", "nodes", "bars"),
    "radius": ("Distance from the origin", "item_degree", "distance_from_origin", "dots"),
}


def build_varied_option_charts(rows: list[Row]) -> Iterator[Chart]:
    """Plot each method against the values of each `--vary` option, averaged over seeds."""
    by_option: dict[str, dict[str, dict[float, Row]]] = {}
    for row in rows:
        if parsed_label := split_label(row.label):
            method, option, value = parsed_label
            by_option.setdefault(option, {}).setdefault(method, {})[value] = row
    for option, by_method in by_option.items():
        lines = {
            method: (sorted(by_value), [by_value[value] for value in sorted(by_value)])
            for method, by_value in by_method.items()
        }
        metric = _select_recall_metric([row for _, line in lines.values() for row in line])
        recalls = {
            method: (xs, [row.compute_mean(metric) or 0.0 for row in line])
            for method, (xs, line) in lines.items()
        }
        yield Chart(f"Recall by {option}", recalls, option, metric, "lines")
        if option == "layers":
            energies = {
                method: (xs, list(map(_read_mean_energy, line, xs, strict=True)))
                for method, (xs, line) in lines.items()
            }
            yield Chart("Energy by layers", energies, "layers L", "energy of layer L", "log")


def build_learning_curves(rows: list[Row]) -> Iterator[Chart]:
    """Plot the first method's monitored metric for the first seed of each method."""
    monitor = RunDirectory(rows[0].run_directories[0]).read_config()["monitor"]
    for x_label, x_column in (("epoch", "epoch"), ("seconds", "seconds/elapsed")):
        if series := _read_series(rows, _METRICS_LOG, x_column, f"valid/{monitor}"):
            yield Chart(f"Validation by {x_label}", series, x_label, monitor, "lines")


def build_loss_curves(rows: list[Row]) -> Iterator[Chart]:
    """Plot each weighted loss term for the first seed of each method."""
    headers = (
        (RunDirectory(r.run_directories[0]).read_text(_METRICS_LOG) or "").splitlines()[:1]
        for r in rows
    )
    names = [name for header in headers for line in csv.reader(header) for name in line]
    for name in dict.fromkeys(name for name in names if name.startswith("loss/")):
        term = name.removeprefix("loss/")
        yield Chart(
            f"Loss term {term}",
            _read_series(rows, _METRICS_LOG, "epoch", name),
            "epoch",
            term,
            "lines",
        )


def build_group_recall_charts(rows: list[Row]) -> Iterator[Chart]:
    """Plot the test recall of each user group and item group, averaged over seeds."""
    recalls: dict[tuple[str, int], dict[str, dict[str, list[float]]]] = {}
    for row in rows:
        for directory in row.run_directories:
            for group in RunDirectory(directory).read_json(GROUP_SCORES_FILE) or []:
                by_group = recalls.setdefault((group["by"], group["k"]), {}).setdefault(
                    row.label, {}
                )
                by_group.setdefault(group["group"], []).append(group["recall"])
    for (by, k), by_row in recalls.items():
        series = {label: (list(g), [np.mean(v) for v in g.values()]) for label, g in by_row.items()}
        x_label = "NTCF depth" if "depth" in by else "interactions in train"
        yield Chart(f"Recall by {by}", series, x_label, f"recall@{k}", "bars")


def build_diagnostic_charts(rows: list[Row]) -> Iterator[Chart]:
    for name, (title, x, y, chart_type) in _DIAGNOSTICS.items():
        if series := _read_series(rows, f"diagnostics/{name}.csv", x, y):
            yield Chart(title, series, x.replace("_", " "), y.replace("_", " "), chart_type)
    if series := _read_series(rows, "diagnostics/curvature.csv", "curvature_from", "nodes"):
        graph_series = {"train graph": next(iter(series.values()))}
        yield Chart("Curvature of the graph", graph_series, "curvature", "nodes", "steps")


def _select_recall_metric(rows: list[Row]) -> str:
    common_metrics = find_common_metrics(rows)
    return "recall@20" if "recall@20" in common_metrics else common_metrics[0]


def _read_mean_energy(row: Row, layer: float) -> float:
    """Return the mean Dirichlet energy of `layer` over seeds, or NaN (not drawn) if absent."""
    file = "diagnostics/dirichlet_energy.csv"
    by_seed = (
        dict(_read_points(directory, file, "layer", "energy")) for directory in row.run_directories
    )
    return float(np.mean([energies.get(layer, np.nan) for energies in by_seed]))


def _read_series(rows: list[Row], file: str, x_column: str, y_column: str) -> Series:
    points_by_label = {
        row.label: _read_points(row.run_directories[0], file, x_column, y_column) for row in rows
    }
    return {
        label: ([x for x, _ in points], [y for _, y in points])
        for label, points in points_by_label.items()
        if points
    }


def _read_points(
    directory: Path, file: str, x_column: str, y_column: str
) -> list[tuple[float, float]]:
    lines = (RunDirectory(directory).read_text(file) or "").splitlines()
    return [
        (float(r[x_column]), float(r[y_column])) for r in csv.DictReader(lines) if r.get(y_column)
    ]
