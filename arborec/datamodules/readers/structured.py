"""Sources with typed columns: Parquet, Feather, ORC, DataFrames and sparse matrices."""

import io
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
lazy from pyarrow import orc
lazy from pyarrow.parquet import ParquetFile

from arborec.datamodules.limits import check_load_memory
from arborec.datamodules.options import IGNORE, DataSettings
from arborec.datamodules.readers.columns import SAMPLE_ROWS, find_columns
from arborec.datamodules.readers.files import InputFile
from arborec.datamodules.readers.formats import get_format
from arborec.datamodules.readers.values import NoRowsError, SourceTable, convert_cells
from arborec.errors import ArborecError
from arborec.ids import convert_to_ids

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read_parquet(file: InputFile, settings: DataSettings) -> SourceTable:
    """Read only the columns that have a role, after checking their decoded size."""
    with file.open_seekable() as stream:
        parquet = ParquetFile(stream)
        header, row_count = parquet.schema_arrow.names, parquet.metadata.num_rows
        _check_row_count(str(file), row_count)
        sample = next(parquet.iter_batches(SAMPLE_ROWS))
        indices = find_columns(str(file), header, _to_rows(sample), settings)
        labels = {role: header[index] for role, index in indices.items()}
        names, id_names = set(labels.values()), {labels["user"], labels["item"]}
        for name in names:
            row_bytes = sample[name].nbytes / len(sample)
            check_load_memory(f"{file}, column {name!r}", text_bytes=row_bytes * row_count)
        # A long text that repeats is stored once, and stays so until its total size is known.
        text_names = [name for name in names - id_names if sample[name].type in _TEXT_TYPES]
        table = ParquetFile(stream, read_dictionary=text_names).read(list(names))
    columns = {role: table[label] for role, label in labels.items()}
    return _interpret_columns(str(file), columns, labels, settings)


def read_columnar(file: InputFile, settings: DataSettings) -> SourceTable:
    return _read_arrow_table(str(file), load_arrow_table(file), settings)


def load_arrow_table(file: InputFile) -> pa.Table:
    """Return all columns of a Feather, ORC or Parquet file."""
    format_name = get_format(file)
    with file.open_seekable() as stream:
        if format_name == "feather":
            return pa.ipc.open_file(stream).read_all()
        return (orc.ORCFile(stream) if format_name == "orc" else ParquetFile(stream)).read()


def read_frame(frame: Any, settings: DataSettings) -> SourceTable:
    """Read a pandas or Polars frame, or any other object that converts to an Arrow table."""
    source = "the DataFrame"
    if not hasattr(frame, "iloc"):
        table = pa.table(frame.collect() if is_lazy_frame(frame) else frame)
        return _read_arrow_table(source, table, settings)
    _check_row_count(source, len(frame))
    # A named index level counts as a column, after the others so that their positions stay.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [column for _, column in frame.items()]
    series += [frame.index.get_level_values(name).to_series() for name in levels]
    header = [str(name) for name in (*frame.columns, *levels)]
    sample = zip(*(column.iloc[:SAMPLE_ROWS].to_numpy(object) for column in series), strict=True)
    indices = find_columns(source, header, list(sample), settings)
    columns = {role: _convert_series(series[index], role) for role, index in indices.items()}
    labels = {role: header[index] for role, index in indices.items()}
    return _interpret_columns(source, columns, labels, settings)


def is_lazy_frame(source: Any) -> bool:
    return hasattr(source, "collect_schema") and hasattr(source, "collect")


def _convert_series(series: Any, role: str) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError:
        # An object column may mix numbers and text, which Arrow rejects.
        if role in ("user", "item"):
            return convert_to_ids(series)
        return pa.array(series.astype("string"), from_pandas=True)


def _read_arrow_table(source: str, table: pa.Table, settings: DataSettings) -> SourceTable:
    _check_row_count(source, len(table))
    indices = find_columns(source, table.column_names, _to_rows(table[:SAMPLE_ROWS]), settings)
    columns = {role: table[index] for role, index in indices.items()}
    labels = {role: table.column_names[index] for role, index in indices.items()}
    return _interpret_columns(source, columns, labels, settings)


def _check_row_count(source: str, row_count: int) -> None:
    if not row_count:
        raise NoRowsError(f"{source} has no rows; pass a table with interactions")
    check_load_memory(source, row_count)


def _to_rows(table: pa.Table | pa.RecordBatch) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _interpret_columns(
    source: str, columns: Mapping[str, Any], labels: Mapping[str, str], settings: DataSettings
) -> SourceTable:
    table = pa.table(columns)
    decoded = {
        role: _decode_column(f"{source}, column {labels[role]!r}", table[role]) for role in columns
    }
    return convert_cells(source, pa.table(decoded), labels, settings)


def _decode_column(source: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert dictionary and string-view columns, which most Arrow functions do not accept."""
    if not pa.types.is_dictionary(column.type):
        return column.cast(pa.large_string()) if column.type == pa.string_view() else column
    if column.type.value_type not in _TEXT_TYPES:
        return column.cast(column.type.value_type)
    chunks = [(chunk.dictionary.cast(pa.large_string()), chunk.indices) for chunk in column.chunks]
    sizes = (pc.sum(pc.binary_length(values).take(indices)) for values, indices in chunks)
    check_load_memory(source, text_bytes=sum(size.as_py() or 0 for size in sizes))
    return pa.chunked_array([values.take(indices) for values, indices in chunks], pa.large_string())


def read_npz(file: InputFile, settings: DataSettings) -> SourceTable:
    try:
        matrix = scipy.sparse.load_npz(io.BytesIO(file.read_bytes()))
    except ValueError, KeyError, TypeError:
        raise ArborecError(
            f"{file} is not a matrix in SciPy's sparse format; save it with scipy.sparse.save_npz"
        ) from None
    return read_matrix(matrix, settings, str(file))


def reject_pickle(file: InputFile, settings: DataSettings) -> NoReturn:
    raise ArborecError(
        f"{file} is a pickle, and opening one can run code. If you trust it, load it in Python "
        "and save it with scipy.sparse.save_npz, or with to_parquet if it is a DataFrame"
    )


def read_matrix(matrix: Any, settings: DataSettings, source: str = "the matrix") -> SourceTable:
    """Read a users × items matrix of ratings. The ids are the row and column indices."""
    if matrix.ndim != 2:
        raise ArborecError(f"{source} has shape {matrix.shape}; pass a users × items matrix")
    if settings.is_split_by_time or settings.where:
        raise ArborecError(
            f"{source} has no times for --data.split {settings.protocol} and no columns for "
            "--data.where; omit those options, or pass a table"
        )
    check_load_memory(source, matrix.nnz)
    entries = matrix.tocoo()
    cells = pa.table({"user": entries.row, "item": entries.col, "rating": entries.data})
    # A pivot table stores NaN where a user has no interaction with an item.
    if (is_missing := np.isnan(entries.data)).any():
        cells = cells.filter(~is_missing)
    labels = {"user": "row", "item": "column", "rating": "value"}
    if settings.rating == IGNORE and settings.min_rating is None:
        # A stored zero is the same entry as an absent one.
        cells = cells.filter(cells["rating"].to_numpy() != 0)
        del labels["rating"]

    def locate_entry(index: int) -> str:
        return f"entry ({cells['user'][index]}, {cells['item'][index]})"

    return convert_cells(source, cells, labels, settings, locate_entry)
