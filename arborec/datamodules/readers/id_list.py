"""Files of user or item ids, such as deny lists."""

import csv
import logging
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.readers.columns import find_candidate_columns
from arborec.datamodules.readers.encoding import read_utf8
from arborec.datamodules.readers.files import InputFile, translate_read_errors
from arborec.datamodules.readers.formats import get_format
from arborec.datamodules.readers.json_records import extract_column, iter_json_batches
from arborec.datamodules.readers.layout import MAX_TITLE_ROWS
from arborec.datamodules.readers.structured import load_arrow_table
from arborec.datamodules.readers.workbook import load_sheet
from arborec.errors import ArborecError
from arborec.ids import convert_to_ids
from arborec.spreadsheet import unescape_formulas

log = logging.getLogger("arborec")

# JSON under another suffix. An id such as `[REC]` does not match.
_JSON_START = r"""\s*(\[\s*["'{]|\{\s*["']|\[[\d,\s]*\]\s*$)"""
_COLUMN_ADVICE = "several columns need a header with exactly one name such as user_id or item_id"


def read_ids(path: Path) -> list[str]:
    """Read one id per line, a JSON array of ids, or the id column of a table in any format."""
    with translate_read_errors(path):
        ids = _read_id_file(InputFile.from_path(path, str(path)))
    if not ids:
        log.warning("%s holds no ids; write one id per line.", path)
    return ids


def _read_id_file(file: InputFile) -> list[str]:
    match get_format(file):
        case "json":
            return _read_json_ids(file)
        case "parquet" | "feather" | "orc":
            table = load_arrow_table(file)
            column = table[_select_id_column(file, table.column_names)]
            return convert_to_ids(column.to_pylist()).drop_null().to_pylist()
        case "workbook":
            return _extract_ids(file, list(enumerate(load_sheet(file, DataSettings())[1], 1)))
    text = read_utf8(file).decode()
    if re.match(_JSON_START, text):
        return _read_json_ids(file)
    return _extract_ids(file, _parse_rows(file, text))


def _read_json_ids(file: InputFile) -> list[str]:
    records = [
        (location, value if isinstance(value, dict) else {"id": value})
        for batch, _ in iter_json_batches(file)
        for location, value in batch
    ]
    if not records:
        return []
    keys = list(dict.fromkeys(key for _, value in records for key in value))
    column = extract_column(file, records, keys[_select_id_column(file, keys)])
    return convert_to_ids(column).drop_null().to_pylist()


def _find_id_columns(header: Sequence[str]) -> list[int]:
    settings = DataSettings()
    return [
        index
        for role in ("user", "item")
        for index in find_candidate_columns(role, header, settings)
    ]


def _select_id_column(file: InputFile, header: Sequence[str]) -> int:
    indices = [0] if len(header) == 1 else _find_id_columns(header)
    if len(indices) != 1:
        raise ArborecError(
            f"{file} has the columns {format_printable(str(header))}; {_COLUMN_ADVICE}"
        )
    return indices[0]


def _parse_rows(file: InputFile, text: str) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of each row."""
    lines = [
        "" if line.startswith(("```", "sep=")) else line.strip(" ") for line in text.split("\n")
    ]
    nonempty = [line for line in lines if line]
    # A separator that only a few lines contain is part of their ids.
    separators = (s for s in "\t;" if sum(s in line for line in nonempty) > len(nonempty) / 2)
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=next(separators, ","), strict=True
    )
    try:
        return [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise ArborecError(
            f"{file}, line {reader.line_num}: {error}; correct the quotes on that line"
        ) from None


def _extract_ids(file: InputFile, numbered_rows: list[tuple[int, list[str]]]) -> list[str]:
    """Skip empty rows, the header and any title, and remove the escapes of Arborec's CSV output."""
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in numbered_rows)
    rows = {line: cells for line, cells in stripped if any(cells)}
    header_line, column_index = _find_header(rows)
    if header_line:
        name = format_printable(rows[header_line][column_index])
        log.info("%s: the ids start below the header '%s'.", file, name)
    column_count = len(rows.get(header_line, [""]))
    ids: list[str] = []
    for line_number, cells in rows.items():
        if line_number > header_line:
            if any(cells[column_count:]):
                raise ArborecError(
                    f"{file}, line {line_number}: expected one id, found {len(cells)} cells; "
                    + _COLUMN_ADVICE
                )
            ids += filter(None, cells[column_index : column_index + 1])
    return unescape_formulas(pa.array(ids, pa.string())).to_pylist()


def _find_header(rows: dict[int, list[str]]) -> tuple[int, int]:
    """Return the header's line number, or 0 if there is none, and the index of the id column.

    Only a title of several words can precede a header, because a single word is an id.
    """
    for row_index, (line_number, cells) in enumerate(islice(rows.items(), MAX_TITLE_ROWS)):
        indices = _find_id_columns(cells)
        # After the first row, `book` is more likely an id than a column name.
        if len(indices) == 1 and (row_index == 0 or cells[indices[0]].lower().endswith("id")):
            return line_number, indices[0]
        if len(" ".join(cells).split()) == 1:
            break
    return 0, 0
