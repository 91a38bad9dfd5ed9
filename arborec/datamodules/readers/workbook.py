"""Spreadsheets. A sheet is read as the table that saving it as CSV would give."""

import csv
import io
import re
import zipfile
from functools import reduce
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook

from arborec.datamodules.limits import check_load_memory
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.files import InputFile
from arborec.datamodules.readers.layout import MAX_TITLE_ROWS, has_id_header
from arborec.datamodules.readers.text import parse_text
from arborec.datamodules.readers.values import SourceTable
from arborec.errors import ArborecError, require_extra

# Calamine allocates every cell from A1 to a sheet's last row and column, even if it is empty.
MAX_EMPTY_CELLS = 20_000_000
_CELL_WITH_VALUE = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')


def read_workbook(file: InputFile, settings: DataSettings) -> SourceTable:
    sheet_name, rows = load_sheet(file, settings)
    return parse_text(f"{file}, sheet {sheet_name!r}", _format_csv(rows).encode(), settings)


def load_sheet(file: InputFile, settings: DataSettings) -> tuple[str, list[list[str]]]:
    """Return the name and rows of `settings.sheet`, or of the only sheet that has a table."""
    require_extra("python_calamine", "excel", f"reading {file}")
    try:
        with file.open_seekable() as stream:
            _check_sheet_sizes(file, stream)
            stream.seek(0)
            workbook = CalamineWorkbook.from_filelike(stream)
        sheets = {
            name: _read_rows(workbook.get_sheet_by_name(name, load_merged_cells=False))
            for name in workbook.sheet_names
            if settings.sheet in (None, name)
        }
    except CalamineError as error:
        raise OSError(error) from None
    nonempty = [name for name, rows in sheets.items() if rows]
    if sheets and not nonempty:
        return next(iter(sheets)), []
    with_header = [
        name
        for name in nonempty
        if has_id_header(_format_csv(sheets[name][:MAX_TITLE_ROWS]), settings)
    ]
    if len(candidates := with_header or nonempty) != 1:
        names = ", ".join(map(repr, workbook.sheet_names))
        raise ArborecError(
            f"{file} has the sheets {names}; select one that has rows with --data.sheet, "
            "or save it as CSV"
        )
    return candidates[0], sheets[candidates[0]]


def _check_sheet_sizes(file: InputFile, stream: Any) -> None:
    """Check the extent of each sheet in an xlsx file, which is a zip archive of XML documents."""
    if not zipfile.is_zipfile(stream):
        return
    with zipfile.ZipFile(stream) as archive:
        check_load_memory(str(file), text_bytes=sum(entry.file_size for entry in archive.filelist))
        for name in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                continue
            # The sheet's `dimension` element is optional, and includes cells with only a style.
            last_row, last_column, cell_count = b"0", b"A", 0
            for cell in _CELL_WITH_VALUE.finditer(archive.read(name)):
                column, last_row = cell.groups()
                if (len(column), column) > (len(last_column), last_column):
                    last_column = column
                cell_count += 1
            column_count = reduce(lambda total, letter: 26 * total + letter - 64, last_column, 0)
            if (empty_count := int(last_row) * column_count - cell_count) > MAX_EMPTY_CELLS:
                raise ArborecError(
                    f"{file}: a sheet extends to row {int(last_row)} and column "
                    f"{last_column.decode()}, and its {empty_count:,} empty cells exceed the limit "
                    f"of {MAX_EMPTY_CELLS:,}; delete the cells outside the table, or save it as CSV"
                )


def _read_rows(sheet: Any) -> list[list[str]]:
    return [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]


def _format_csv(rows: list[list[str]]) -> str:
    """Write one line per row, so that line numbers equal row numbers."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _format_cell(cell: Any) -> str:
    """Return the cell as one line of text. A sheet stores the id 7 as 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return " ".join(str(cell).splitlines())
