"""Delimited tables in text files."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from arborec.datamodules.limits import MAX_ROW_BYTES, ROW_LIMIT_DESCRIPTION, check_load_memory
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.encoding import read_utf8
from arborec.datamodules.readers.files import InputFile
from arborec.datamodules.readers.layout import TableLayout, infer_layout
from arborec.datamodules.readers.lists import parse_adjacency_lists
from arborec.datamodules.readers.values import NoRowsError, SourceTable, convert_cells
from arborec.errors import ArborecError

# The layout is inferred from this many bytes, extended to the end of a line.
_SAMPLE_BYTES = 120_000
_MAX_SAMPLE_BYTES = 1 << 20
_QUOTING_ADVICE = 'enclose that cell in quotes and write each quote inside it as ""'


def read_text(file: InputFile, settings: DataSettings) -> SourceTable:
    return parse_text(str(file), read_utf8(file, settings.encoding), settings)


def parse_text(source: str, text: bytes, settings: DataSettings) -> SourceTable:
    """Parse UTF-8 `text` as a delimited table or as adjacency lists."""
    # The limit is global to the process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    sample_end = text.find(b"\n", _SAMPLE_BYTES, _MAX_SAMPLE_BYTES) + 1 or _MAX_SAMPLE_BYTES
    layout = infer_layout(source, text[:sample_end].decode(errors="ignore"), settings)
    if layout is None:
        return parse_adjacency_lists(source, text, settings)
    return _TableParser(source, text, layout).parse_table(settings)


class _TableParser:
    """Parses with Arrow. It reports no line numbers, so the slower `csv` module locates errors."""

    def __init__(self, source: str, text: bytes, layout: TableLayout) -> None:
        self.line_count = text.count(b"\n") + (not text.endswith(b"\n"))
        check_load_memory(source, self.line_count, len(text))
        self.source, self.layout, self.column_count = source, layout, len(layout.header)
        self.text, self.separator = _normalize_separators(text, layout.separator)
        self.has_quotes = b'"' in self.text

    def parse_table(self, settings: DataSettings) -> SourceTable:
        header, columns = self.layout.header, self.layout.columns
        cells = self._read_cells()
        if self.has_quotes and self.layout.skipped_lines + len(cells) < self.line_count:
            self._check_multiline_cells(cells)
        if any(header):
            matches = (pc.equal(cells[role], header[columns[role]]) for role in ("user", "item"))
            if (row_index := pc.index(pc.and_(*matches), True).as_py()) >= 0:
                location = self._locate_row(row_index)
                raise ArborecError(f"{self.source}, {location}: repeated header; remove that line")
        labels = {role: header[index] or f"column {index + 1}" for role, index in columns.items()}
        return convert_cells(self.source, cells, labels, settings, self._locate_row)

    def _read_cells(self) -> pa.Table:
        """Return the columns of the layout as text, named by role."""
        offset = sum(map(len, islice(io.BytesIO(self.text), self.layout.skipped_lines)))
        body = pa.py_buffer(self.text)[offset:]
        if not body.size:
            raise NoRowsError(
                f"{self.source} has a header but no rows; pass a file with interactions"
            )
        try:
            return self._read_csv(body)
        except pa.ArrowInvalid:
            max(self._iter_rows(), default=None)  # Raises at a malformed row.
        try:
            # A row must fit in one block, and the default size parses in parallel better.
            return self._read_csv(body, block_size=MAX_ROW_BYTES)
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
            raise ArborecError(
                f"{self.source} has a row that exceeds {ROW_LIMIT_DESCRIPTION}; remove it"
            ) from None

    def _read_csv(self, body: pa.Buffer, block_size: int | None = None) -> pa.Table:
        names = [str(index) for index in range(self.column_count)]
        requested = [names[index] for index in self.layout.columns.values()]
        table = pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=self.has_quotes,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f" \t{self.separator}") else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=list(set(requested)),
                column_types=dict.fromkeys(requested, pa.string()),
            ),
        )
        return table.select(requested).rename_columns(list(self.layout.columns))

    def _iter_rows(self, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """Yield each row's first line number, last line number and cells."""
        skipped_lines = self.layout.skipped_lines
        lines = islice(io.TextIOWrapper(io.BytesIO(self.text), "utf-8"), skipped_lines, None)
        reader = csv.reader(lines, delimiter=self.separator, strict=strict)
        line_number = skipped_lines + 1
        try:
            for cells in reader:
                if len(cells) == self.column_count:
                    yield line_number, skipped_lines + reader.line_num, cells
                elif any(cell.strip() for cell in cells):
                    raise ArborecError(
                        f"{self.source}, line {line_number}: expected {self.column_count} cells, "
                        f"found {len(cells)}; correct the extra or missing "
                        f"{self.layout.separator!r} or quote"
                        + (", or pass --data.layout adjacency" if self.separator.isspace() else "")
                    )
                line_number = skipped_lines + reader.line_num + 1
        except csv.Error as error:
            problem = f"a quote is not closed properly; {_QUOTING_ADVICE}"
            if "limit" in str(error):
                problem = f"a cell exceeds {ROW_LIMIT_DESCRIPTION}; shorten it, or close its quote"
            raise ArborecError(f"{self.source}, line {line_number}: {problem}") from None

    def _locate_row(self, row_index: int) -> str:
        return f"line {next(islice(self._iter_rows(), row_index, None))[0]}"

    def _check_multiline_cells(self, table: pa.Table) -> None:
        """Raise if an unescaped quote has merged rows into one cell, which Arrow accepts.

        That is so if most lines of a multiline row are complete rows. Free text contains commas,
        so with any separator but a tab, one of those lines must also have an id from `table`.
        """

        @cache
        def get_ids(role: str) -> set[str]:
            return set(pc.unique(table[role]).to_pylist())

        for first_line, last_line, cells in self._iter_rows(strict=True):
            if first_line == last_line:
                continue
            lines = filter(None, self.separator.join(cells).split("\n"))
            rows = [line.split(self.separator) for line in lines]
            complete_rows = [row for row in rows[1:] if len(row) == self.column_count]
            if not complete_rows or 2 * len(complete_rows) < len(rows):
                continue
            if self.separator == "\t" or any(
                row[self.layout.columns[role]] in get_ids(role)
                for role in ("user", "item")
                for row in complete_rows
            ):
                raise ArborecError(
                    f"{self.source}, line {first_line}: a quote opens here and closes on line "
                    f"{last_line}, which merges {len(rows):,} rows into one; {_QUOTING_ADVICE}"
                )


def _normalize_separators(text: bytes, separator: str) -> tuple[bytes, str]:
    """Return `text` as Arrow requires it: a one-byte separator, and no padding before quotes."""
    if separator == "::":
        return text.replace(b"::", b"\x1f"), "\x1f"
    if separator == " ":
        text = text.replace(b"\t", b" ")
        if any(gap in text for gap in (b"  ", b" \n", b"\n ")) or b" " in (text[:1], text[-1:]):
            text = re.sub(rb'(?m)("[^"\n]*")|^ +| +(?= |$)', rb"\1", text)
    elif f'{separator} "'.encode() in text:
        text = re.sub(rf'("[^"]*")|(?<=[{separator}]) +(?=")'.encode(), rb"\1", text)
    return text, separator
