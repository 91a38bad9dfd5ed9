"""Streaming writers for recommendations. The file's suffix selects the format."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
lazy import gzip
lazy import shutil

import pyarrow as pa
import pyarrow.compute as pc
lazy from pyarrow.parquet import ParquetWriter

from arborec.errors import ArborecError
from arborec.files import create_new_file, hold_write_lock, require_new_file, write_atomically
from arborec.serving.model_directory import HEADER_FILE
from arborec.spreadsheet import escape_formulas, quote_cells

WriteFunction = Callable[[Iterator[pa.Table], Any], None]
"""Writes tables with the same schema to a binary stream."""

# The directory of a run or a comparison has one of these files.
_RUN_MARKERS = ("split.fingerprint", "comparison.json", f"model/{HEADER_FILE}")
# The entries of such a directory that are, or contain, files in an output format.
_RUN_FILES = ("metrics.json", "test_by_group.json", "update.json", "comparison.json", "table.csv")
_RUN_ENTRIES = (*_RUN_FILES, "checkpoints", "diagnostics", "export", "logs")


def write_file(tables: Iterator[pa.Table], path: Path, replace: bool) -> None:
    """Write `tables` atomically. `path` is validated before the first table is computed."""
    if _belongs_to_run(path.resolve()):
        raise ArborecError(f"--out {path} is one of a run's own files; choose another path")
    if not (is_replacing := replace and path.is_file()):
        require_new_file(path)
    write_tables, open_output = (
        _get_write_function(path),
        _replace_file if is_replacing else create_new_file,
    )
    with open_output(path) as temporary_path, temporary_path.open("wb") as stream:
        write_tables(tables, stream)


def _belongs_to_run(path: Path) -> bool:
    if path.name.lower() == HEADER_FILE and path.exists() and any(path.parent.glob("*.arrow")):
        return True  # A model directory can be copied out of its run.
    return any(
        entry.name.lower() in _RUN_ENTRIES
        and any((entry.parent / marker).exists() for marker in _RUN_MARKERS)
        for entry in (path, path.parent)
    )


@contextmanager
def _replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, and inherits its permissions."""
    path = path.resolve()  # Replace a symbolic link's target, not the link.
    with hold_write_lock(path), write_atomically(path) as temporary_path:
        yield temporary_path
        shutil.copymode(path, temporary_path)


def _get_write_function(path: Path) -> WriteFunction:
    for suffix, write_tables in _WRITERS_BY_SUFFIX.items():
        if path.name.lower().endswith(suffix):
            return write_tables
    raise ArborecError(f"--out {path}: the file name must end in {SUFFIX_HELP}")


def write_csv(tables: Iterator[pa.Table], stream: Any, separator: str = ",") -> None:
    has_warned = False
    for table_index, table in enumerate(tables):
        cells = []
        for column in table.columns:
            texts = column.combine_chunks().cast(pa.string())
            if column.type in (pa.string(), pa.large_string()):
                escaped = escape_formulas(texts, warn=not has_warned)
                has_warned |= escaped is not texts
                texts = quote_cells(escaped, separators=",;\t")
            cells.append(texts)
        lines = pc.binary_join_element_wise(*cells, separator, null_handling="replace").to_pylist()
        header = [] if table_index else [separator.join(table.column_names)]
        stream.write("\n".join([*header, *lines, ""]).encode())
    stream.flush()


def _write_jsonl(tables: Iterator[pa.Table], stream: Any) -> None:
    stream.writelines(record + b"\n" for record in _encode_json_records(tables))


def _write_json(tables: Iterator[pa.Table], stream: Any) -> None:
    records = enumerate(_encode_json_records(tables))
    stream.write(b"[")
    stream.writelines((b",\n" if index else b"\n") + record for index, record in records)
    stream.write(b"\n]\n")


def _encode_json_records(tables: Iterator[pa.Table]) -> Iterator[bytes]:
    return (json.dumps(row).encode() for table in tables for row in table.to_pylist())


def _write_parquet(tables: Iterator[pa.Table], stream: Any) -> None:
    first_table = next(tables)
    with ParquetWriter(stream, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _write_gzip(write_tables: WriteFunction, tables: Iterator[pa.Table], stream: Any) -> None:
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0) as gzip_stream:
        write_tables(tables, gzip_stream)


_TEXT_WRITERS: dict[str, WriteFunction] = {
    ".csv": write_csv,
    ".tsv": partial(write_csv, separator="\t"),
    ".json": _write_json,
    ".jsonl": _write_jsonl,
}
_WRITERS_BY_SUFFIX: dict[str, WriteFunction] = {
    **_TEXT_WRITERS,
    **{f"{suffix}.gz": partial(_write_gzip, writer) for suffix, writer in _TEXT_WRITERS.items()},
    ".parquet": _write_parquet,
}
SUFFIX_HELP = f".parquet, or {', '.join(_TEXT_WRITERS)} with or without .gz"
