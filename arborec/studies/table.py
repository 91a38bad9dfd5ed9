"""Test scores by method: mean and standard deviation over seeds, and paired tests over users."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from arborec.errors import ArborecError
from arborec.evaluation.significance import apply_holm_correction, compute_paired_p_value
from arborec.training.run_directory import INDEX_FILE, USER_SCORES_FILE, RunDirectory

SIGNIFICANCE_LEVEL = 0.05
AGAINST_BARE = "bare"
"""The value of `against` that tests each row against its backbone without an objective."""

_NO_FINISHED_RUN = (
    "{path} contains no finished run (no metrics.json); "
    "pass the --out directory of a finished run or comparison"
)


@dataclass
class Row:
    """The finished runs of one method."""

    label: str
    run_directories: list[Path]
    metrics: list[dict[str, Any]]
    """The content of each run's metrics.json."""
    p_values: dict[str, float] = field(default_factory=dict)
    significance_signs: dict[str, int] = field(default_factory=dict)
    """By column: 1 if significantly better than the reference row, -1 if worse, otherwise 0."""

    def get_scores(self, column: str) -> list[float]:
        return [run["test"][column] for run in self.metrics if column in run["test"]]

    def compute_mean(self, column: str) -> float | None:
        """Return the mean over seeds, or `None` without a finished run on the column's data set."""
        return float(np.mean(scores)) if (scores := self.get_scores(column)) else None

    def compute_std(self, column: str) -> float | None:
        return float(np.std(scores, ddof=1)) if len(scores := self.get_scores(column)) > 1 else None

    @property
    def seed_count(self) -> int:
        return min(len(self.get_scores(column)) for run in self.metrics for column in run["test"])

    @property
    def mean_fit_seconds(self) -> float:
        return float(np.mean([run["seconds"]["fit"] for run in self.metrics]))

    def load_user_scores(self) -> dict[str, np.ndarray]:
        """Return each metric's per-user scores, of shape (users,), averaged over seeds."""
        runs: list[Any] = [RunDirectory(path).read_user_scores() for path in self.run_directories]
        if None in runs:
            raise ArborecError(
                f"{self.run_directories[runs.index(None)] / USER_SCORES_FILE} is missing or "
                "damaged; rerun the `arborec compare` command to regenerate it"
            )
        return {name: np.mean([run[name] for run in runs], axis=0, dtype=float) for name in runs[0]}


def find_common_metrics(rows: list[Row]) -> list[str]:
    test_scores = [run["test"] for row in rows for run in row.metrics]
    return [name for name in test_scores[0] if all(name in test for test in test_scores)]


@dataclass
class Table:
    rows: list[Row]
    columns: list[str]
    """Metrics, such as `ndcg@20`; across data sets, such as `grocery ndcg@20`."""
    against: str
    unfinished: list[str]
    by_data: dict[str, Table] = field(default_factory=dict)
    """In a comparison across data sets, the table of each data set."""

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Load the comparison at `path`. A single run's directory gives a table with one row."""
        rows, unfinished = [], []
        try:
            text = RunDirectory(path).read_text(INDEX_FILE)
            name = path.resolve().name
            index: Any = json.loads(text) if text else {"against": name, "runs": {name: ["."]}}
            if "data" in index:
                return cls._from_data_sets(
                    {name: path / directory for name, directory in index["data"].items()}
                )
            for label, names in index["runs"].items():
                runs = {path / name: RunDirectory(path / name).read_metrics() for name in names}
                unfinished += [run.name for run, metrics in runs.items() if metrics is None]
                if finished := {run: metrics for run, metrics in runs.items() if metrics}:
                    rows.append(Row(label, list(finished), list(finished.values())))
            fingerprints = {run["fingerprint"] for row in rows for run in row.metrics}
        except ValueError, KeyError, TypeError, AttributeError:
            raise ArborecError(
                f"{path} has a damaged {INDEX_FILE} or metrics.json; "
                "rerun the command that wrote it, with a new --out"
            ) from None
        if not rows:
            raise ArborecError(_NO_FINISHED_RUN.format(path=path))
        if len(fingerprints) > 1:
            raise ArborecError(
                f"the runs in {path} used different splits (fingerprints "
                f"{', '.join(sorted(map(str, fingerprints)))}), so their scores are not "
                "comparable; rerun `arborec compare` with a new --out"
            )
        table = cls(rows, find_common_metrics(rows), index["against"], unfinished)
        table._run_significance_tests(
            index.get("bare", dict.fromkeys(index["runs"], index["against"]))
        )
        return table

    @classmethod
    def _from_data_sets(cls, directories: dict[str, Path]) -> Self:
        """Join the tables in `directories`, keyed by data set name, column-wise."""
        tables: dict[str, Table] = {}
        rows: dict[str, Row] = {}
        unfinished, columns = [], []
        for data, directory in directories.items():
            if not any(directory.glob("*/metrics.json")):
                unfinished.append(directory.name)
                continue
            table = tables[data] = cls.from_directory(directory)
            unfinished += [f"{directory.name}/{run}" for run in table.unfinished]
            columns += [f"{data} {column}" for column in table.columns]
            for data_row in table.rows:
                row = rows.setdefault(data_row.label, Row(data_row.label, [], []))
                row.run_directories += data_row.run_directories
                row.metrics += [
                    run | {"test": _prefix_keys(data, run["test"])} for run in data_row.metrics
                ]
                row.p_values |= _prefix_keys(data, data_row.p_values)
                row.significance_signs |= _prefix_keys(data, data_row.significance_signs)
        if not tables:
            raise ArborecError(_NO_FINISHED_RUN.format(path=directory.parent))
        return cls(list(rows.values()), columns, table.against, unfinished, tables)

    def to_records(self) -> list[list[Any]]:
        """Return the header and one row of unformatted values per method."""
        names = [name + suffix for name in self.columns for suffix in ("", " sd", " p")]
        records: list[list[Any]] = [["method", "seeds", *names, "fit seconds"]]
        for row in self.rows:
            statistics = row.compute_mean, row.compute_std, row.p_values.get
            cells = [statistic(column) for column in self.columns for statistic in statistics]
            records.append([row.label, row.seed_count, *cells, row.mean_fit_seconds])
        return records

    def _run_significance_tests(self, references: dict[str, str]) -> None:
        """Test each row against its row in `references`, with Holm's correction per column."""
        by_label = {row.label: row for row in self.rows}
        pairs = [
            (by_label[label], by_label[reference])
            for label, reference in references.items()
            if label != reference and {label, reference} <= by_label.keys()
        ]
        scores = {row.label: row.load_user_scores() for row in self.rows} if pairs else {}
        if len({len(values) for metrics in scores.values() for values in metrics.values()}) != 1:
            return  # Only some runs were refitted, so the rows cover different users.
        for name in scores[pairs[0][1].label].keys() & set(self.columns):
            samples = [
                (scores[row.label][name], scores[reference.label][name]) for row, reference in pairs
            ]
            adjusted = apply_holm_correction(
                np.array([compute_paired_p_value(*sample) for sample in samples])
            )
            for (row, _), sample, p_value in zip(pairs, samples, adjusted.tolist(), strict=True):
                sign = int(np.sign(np.mean(np.subtract(*sample))))
                row.p_values[name] = p_value
                row.significance_signs[name] = sign if p_value < SIGNIFICANCE_LEVEL else 0


def _prefix_keys(prefix: str, by_metric: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix} {metric}": value for metric, value in by_metric.items()}
