"""Directories written by `arborec data --out`, whose format is recorded and not inferred."""

import json

import pyarrow as pa
import pyarrow.csv

from arborec.datamodules.export import FORMAT_SUFFIXES, IDS_FILENAME, MARKER_FILENAME
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.datamodules.readers.encoding import read_utf8
from arborec.datamodules.readers.files import InputFile, translate_read_errors
from arborec.datamodules.readers.lists import parse_adjacency_lists
from arborec.datamodules.readers.values import SourceTable, convert_cells
from arborec.errors import ArborecError
from arborec.ids import ID_TYPE
from arborec.spreadsheet import unescape_formulas

_COLUMNS = {"user": "user", "item": "item"}


def read_exported(files: list[InputFile], settings: DataSettings) -> dict[str, SourceTable]:
    """Return each split with its original ids, or an empty dict if `files` are not an export."""
    files_by_name = {file.base_name: file for file in files}
    if MARKER_FILENAME not in files_by_name or settings.member or settings.split_files:
        return {}
    for option in ("min_rating", "where"):
        if (value := getattr(settings, option)) not in (None, ""):
            raise ArborecError(
                f"--data.{option} {value} does not apply to an exported split, which has only "
                "user and item columns; omit it"
            )
    try:
        file_format = json.loads(files_by_name[MARKER_FILENAME].read_bytes())["format"]
        is_adjacency = file_format == "adjacency"
        ids = json.loads(files_by_name[IDS_FILENAME].read_bytes()) if is_adjacency else None
        readings = {}
        for split_name in SPLIT_NAMES:
            if file := files_by_name.get(split_name + FORMAT_SUFFIXES[file_format]):
                with translate_read_errors(file):
                    readings[split_name] = (
                        _read_adjacency(file, ids, settings) if ids else _read_tsv(file, settings)
                    )
        return readings
    except ValueError, LookupError, TypeError:
        raise ArborecError(
            f"the exported split does not match the format recorded in {MARKER_FILENAME}; "
            "delete that file to read the split like any other directory"
        ) from None


def _read_tsv(file: InputFile, settings: DataSettings) -> SourceTable:
    table = pyarrow.csv.read_csv(
        pa.py_buffer(file.read_bytes()),
        parse_options=pyarrow.csv.ParseOptions(delimiter="\t", newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(_COLUMNS, pa.string())
        ),
    )
    if table.column_names != list(_COLUMNS):
        raise ValueError(f"{file} has the columns {table.column_names}; expected {list(_COLUMNS)}")
    cells = pa.table({role: unescape_formulas(table[role]) for role in _COLUMNS})
    return convert_cells(str(file), cells, _COLUMNS, settings)


def _read_adjacency(
    file: InputFile, ids: dict[str, list[str]], settings: DataSettings
) -> SourceTable:
    """Read lists of indices, and replace each index with its entry in `ids`."""
    reading = parse_adjacency_lists(str(file), read_utf8(file), settings)
    table = reading.table
    for column_index, role in enumerate(_COLUMNS):
        original_ids = pa.array(ids[f"{role}s"], ID_TYPE).take(table[role].cast(pa.int64()))
        table = table.set_column(column_index, role, original_ids)
    return reading._replace(table=table)
