"""JSON Lines files and JSON arrays."""

import io
import json
from collections.abc import Iterator
from itertools import batched
from typing import Any

import pyarrow as pa

from arborec.datamodules.limits import MAX_ROW_BYTES, ROW_LIMIT_DESCRIPTION, check_load_memory
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.columns import SAMPLE_ROWS, find_columns
from arborec.datamodules.readers.encoding import decode_strictly, read_utf8
from arborec.datamodules.readers.events import UNUSED_ROLES
from arborec.datamodules.readers.files import InputFile
from arborec.datamodules.readers.values import NoRowsError, SourceTable, convert_cells
from arborec.errors import ArborecError

_BATCH_SIZE = 20_000
# An array is parsed at once into Python objects, which are several times larger than their text.
_ARRAY_MEMORY_FACTOR = 4
_EXPECTED_STRUCTURE = "expected one JSON object per line, or one array of objects"
# Numbers stay text, so that 7 and "7" are one id and a long id keeps its digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

type Record = tuple[str, Any]
"""A JSON value's location in its file, such as `line 3`, and the value."""


def read_json(file: InputFile, settings: DataSettings) -> SourceTable:
    tables: list[pa.Table] = []
    labels: dict[str, str] = {}
    row_count = byte_count = 0
    for records, progress in iter_json_batches(file, settings.encoding):
        for location, value in records:
            if not isinstance(value, dict):
                raise ArborecError(f"{file}, {location}: {_EXPECTED_STRUCTURE}")
        labels = labels or _find_keys(file, records, settings)
        columns = {
            role: extract_column(file, records, key, skip_nested=role.startswith(UNUSED_ROLES))
            for role, key in labels.items()
        }
        tables.append(pa.table({**columns, "location": [location for location, _ in records]}))
        row_count, byte_count = row_count + len(records), byte_count + tables[-1].nbytes
        check_load_memory(str(file), row_count / progress, byte_count / progress)
    if not tables:
        raise NoRowsError(f"{file} is empty; pass a file with interactions")
    cells = pa.concat_tables(tables)
    return convert_cells(
        str(file), cells, labels, settings, lambda row: str(cells["location"][row])
    )


def _find_keys(file: InputFile, records: list[Record], settings: DataSettings) -> dict[str, str]:
    """Return the object key of each role."""
    keys = list(dict.fromkeys(key for _, value in records for key in value))
    sample = [[value.get(key, "") for key in keys] for _, value in records[:SAMPLE_ROWS]]
    columns = find_columns(str(file), keys, sample, settings)
    return {role: keys[index] for role, index in columns.items()}


def iter_json_batches(
    file: InputFile, encoding: str | None = None
) -> Iterator[tuple[list[Record], float]]:
    """Yield batches of records, each with the fraction of the file that has been read.

    Lines are streamed, as most of a file is often review text that is never used.
    """
    with file.open_stream() as (stream, get_progress):
        lines = io.TextIOWrapper(stream, encoding or "utf-8")
        batch: list[Record] = []
        batch_length = 0
        try:
            for line_number, line in enumerate(iter(lambda: lines.readline(MAX_ROW_BYTES), ""), 1):
                if not (text := line.removeprefix("\ufeff").strip()):
                    continue
                if text.startswith("[") and not batch_length:
                    yield from _iter_array_batches(file, encoding)
                    return
                if len(line) == MAX_ROW_BYTES:
                    raise ArborecError(
                        f"{file}, line {line_number} exceeds {ROW_LIMIT_DESCRIPTION}; "
                        f"{_EXPECTED_STRUCTURE}"
                    )
                if len(batch) == _BATCH_SIZE or batch_length > MAX_ROW_BYTES:
                    yield batch, get_progress()
                    batch, batch_length = [], 0
                batch.append((f"line {line_number}", _parse_json(file, text, line_number)))
                batch_length += len(line)
        except UnicodeError:
            # The stream decodes in blocks, so only a second pass can locate the invalid byte.
            decode_strictly(file, file.read_bytes(), lines.encoding)
            raise
    if batch:
        yield batch, 1.0


def _iter_array_batches(
    file: InputFile, encoding: str | None
) -> Iterator[tuple[list[Record], float]]:
    text = read_utf8(file, encoding, _ARRAY_MEMORY_FACTOR)
    check_load_memory(str(file), _ARRAY_MEMORY_FACTOR * text.count(b"{"), len(text))
    values = _parse_json(file, text.decode(), 1)
    for batch in batched(enumerate(values, 1), _BATCH_SIZE):  # noqa: B911
        yield [(f"element {position}", value) for position, value in batch], 1.0


def _parse_json(file: InputFile, text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line_number = first_line + error.lineno - 1
        raise ArborecError(f"{file}, line {line_number}: {_EXPECTED_STRUCTURE}") from None


def extract_column(
    file: InputFile, records: list[Record], key: str, skip_nested: bool = False
) -> pa.Array:
    """Return the value of `key` in each object as text, or null where it is missing.

    A list or an object raises `ArborecError`, or gives null if `skip_nested` is set.
    """
    cells = []
    for location, value in records:
        cell = value.get(key)
        if isinstance(cell, list | dict):
            if not skip_nested:
                raise ArborecError(
                    f"{file}, {location}: {key!r} holds more than one value; "
                    "write one object for each element of that list"
                )
            cell = None
        cells.append(cell if cell is None else str(cell).encode(errors="backslashreplace"))
    return pa.array(cells, pa.string())
