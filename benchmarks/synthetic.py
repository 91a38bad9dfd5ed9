"""Seeded interactions with power-law degrees."""

from pathlib import Path

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.csv


def write_csv(
    path: Path, row_count: int, rows_per_user: int, rows_per_item: int, test_row_count: int = 0
) -> None:
    """Write shuffled ratings with text ids. The id of rank r is sampled in proportion to 1/√r.

    With `test_row_count`, `path` becomes a directory with a fixed split.
    """
    random = np.random.default_rng(0)

    def sample_ids(prefix: str, count: int) -> pa.Array:
        distinct = pa.array([f"{prefix}{n:012X}" for n in random.integers(16**12, size=count)])
        return distinct.take((count * random.random(row_count) ** 2).astype(int))

    columns = {
        "user_id": sample_ids("U", row_count // rows_per_user),
        "item_id": sample_ids("I", row_count // rows_per_item),
        "rating": random.integers(1, 6, row_count),
        "timestamp": random.integers(1_500_000_000, 1_700_000_000, row_count),
    }
    files = {path: pa.table(columns)}
    if test_row_count:
        path.mkdir(exist_ok=True)
        files = {
            path / "test.csv": files[path][:test_row_count],
            path / "train.csv": files[path][test_row_count:],
        }
    for file, table in files.items():
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(quoting_style="none"))
