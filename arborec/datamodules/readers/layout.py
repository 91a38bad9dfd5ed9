"""Inferring a text file's separator, header and columns from its first lines."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers.cells import NUMBER, format_printable
from arborec.datamodules.readers.columns import (
    SAMPLE_ROWS,
    build_column_error,
    find_candidate_columns,
    find_columns,
)
from arborec.datamodules.readers.lists import ID_SEQUENCE
from arborec.datamodules.readers.values import NoRowsError

log = logging.getLogger("arborec")

# In order of precedence. A later one is more often inside a value, as the comma is in `1;2;4,5`.
_SEPARATORS = ("\t", ";", "::", "|", ",", " ")
MAX_TITLE_ROWS = 30
_AMBIGUOUS_LAYOUT = (
    "the line layout is ambiguous; pass --data.layout table for one interaction per line, "
    "adjacency for a user and their items, or counted for an item count and the items"
)


class Row(NamedTuple):
    """A parsed row, which spans the lines `start_line:end_line`, indexed from 0."""

    cells: list[str]
    start_line: int
    end_line: int


class TableLayout(NamedTuple):
    """The layout of a text with one interaction per row. `columns` maps roles to indices."""

    separator: str
    skipped_lines: int
    header: list[str]
    columns: dict[str, int]


def infer_layout(source: str, head: str, settings: DataSettings) -> TableLayout | None:
    """Return the layout of the table that starts with `head`, or None for an adjacency list."""
    if settings.layout in ("adjacency", "counted"):
        return None
    samples = {separator: _parse_sample(head, separator) for separator in _SEPARATORS}
    if header_match := _find_header(samples, settings):
        separator, header_index = header_match
        rows, has_header = samples[separator][header_index:], True
        if header_index:
            line_number = rows[0].end_line
            log.info("%s: skipping the lines above the header on line %d.", source, line_number)
    else:
        separator = next((s for s, rows in samples.items() if _get_modal_width(rows) > 1), " ")
        if separator == "\t" and _mixes_tabs_and_spaces(samples[separator], settings):
            separator = " "
        rows = [row for row in samples[separator] if not re.match("# |sep=", row.cells[0] + " ")]
        if not rows:
            raise NoRowsError(f"{source} is empty; pass a file with interactions")
        if separator == " " and settings.layout is None and _is_adjacency(source, rows, settings):
            return None
        has_header = _has_header(source, rows, settings)
    cells = [row.cells for row in rows]
    if has_header:
        header, cells, skipped_lines = cells[0], cells[1:], rows[0].end_line
    else:
        header, skipped_lines = [""] * _get_modal_width(rows), rows[0].start_line
        settings = _assign_positional_columns(source, rows, settings)
    columns = find_columns(source, header, cells, settings)
    # Without a header, the user column may contain several fields too.
    for role in ("item",) if has_header else ("user", "item"):
        ids = [row[columns[role]] for row in cells if len(row) == len(header)]
        if settings.layout is None and _are_id_sequences(ids):
            problem = f"the {role} cells look like lists, so {_AMBIGUOUS_LAYOUT}"
            raise build_column_error(source, problem, cells)
    return TableLayout(separator, skipped_lines, header, columns)


def has_id_header(head: str, settings: DataSettings) -> bool:
    """Whether the comma-separated `head` has a header with a user or an item column."""
    return _find_header({",": _parse_sample(head, ",")}, settings) is not None


def _are_id_sequences(cells: Sequence[str]) -> bool:
    """Whether most cells contain several ids or numbers, such as `10 9 4.5`."""
    match_count = sum(bool(re.fullmatch(ID_SEQUENCE, cell.replace(".", ""))) for cell in cells)
    return match_count > len(cells) / 2


def _mixes_tabs_and_spaces(rows: Sequence[Row], settings: DataSettings) -> bool:
    """Whether spaces separate the id columns of tab-separated `rows`, as in `10 9 5<tab>10`."""
    # A tab followed by several ids could also start an adjacency list.
    indices = (0, 1) if settings.layout == "table" else (0,)
    columns = ([row.cells[index] for row in rows if row.cells[index:]] for index in indices)
    return any(_are_id_sequences([c if " " in c else "" for c in column]) for column in columns)


def _parse_sample(head: str, separator: str) -> list[Row]:
    """Return up to `SAMPLE_ROWS` non-blank rows from the start of `head`."""
    if separator == "::":
        head, separator = head.replace("\t", " ").replace("::", "\t"), "\t"
    elif separator == " ":
        head = head.replace("\t", " ")
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(head))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start_line = [], 0
    for cells in islice(reader, 10 * SAMPLE_ROWS):
        if any(cell.strip() for cell in cells):
            rows.append(Row([cell.strip() for cell in cells], start_line, reader.line_num))
        start_line = reader.line_num
    return rows[:SAMPLE_ROWS]


def _get_modal_width(rows: Sequence[Row]) -> int:
    """Return the most frequent cell count, and the largest one in a tie."""
    row_counts = Counter(len(row.cells) for row in rows)
    return max(row_counts, key=lambda width: (row_counts[width], width), default=0)


def _find_header(samples: dict[str, list[Row]], settings: DataSettings) -> tuple[str, int] | None:
    """Return the separator and the row index that best match the names of the id columns.

    Rows are scored because a title above the header can contain such names too.
    """
    if settings.header is False:
        return None
    positional = {role: None for role in ("user", "item") if _is_position(getattr(settings, role))}
    settings = settings.model_copy(update=positional)
    best_match, best_score = None, (0, False)
    for separator, rows in samples.items():
        width = _get_modal_width(rows)
        # Every sentence contains spaces, so they separate only if nothing else does.
        is_space = separator == " "
        if is_space and best_match:
            break
        indices = [index for index, row in enumerate(rows) if sum(map(bool, row.cells)) > 1]
        for index in indices[:MAX_TITLE_ROWS]:
            cells = rows[index].cells
            role_count = sum(
                bool(find_candidate_columns(role, cells, settings)) for role in ("user", "item")
            )
            has_width = len(cells) == width
            # After the first row, a single matching name may be a value, such as the item `book`.
            is_header = role_count == 2 or (role_count == 1 and index == indices[0] and width > 1)
            is_prose = is_space and (not has_width or cells[0] == "#")
            if is_header and not is_prose and (role_count, has_width) > best_score:
                best_match, best_score = (separator, index), (role_count, has_width)
                if best_score == (2, True):  # No later row can score higher.
                    return best_match
    return best_match


def _is_adjacency(source: str, rows: list[Row], settings: DataSettings) -> bool:
    """Whether `rows` have one line per user, rather than a fixed width with ratings or times."""
    if settings.user or settings.item or settings.header is not None:
        return False
    width = _get_modal_width(rows)
    modal_count = sum(len(row.cells) == width for row in rows)
    all_have_digits = all(re.search(r"\d", cell) for row in rows for cell in row.cells)
    if width == 2 and modal_count == len(rows) and not all_have_digits:
        return False
    has_fixed_width, roles = modal_count >= 0.9 * len(rows), _infer_column_roles(rows).values()
    has_unique_users = len({row.cells[0] for row in rows}) >= 0.9 * len(rows)
    # In a few short lists, small item ids are indistinguishable from ratings.
    has_enough_rows = len(rows) >= 20 or not has_unique_users
    if all_have_digits and has_fixed_width and roles and all(roles) and has_enough_rows:
        return False
    # At a fixed width, pairs give the same result in both layouts, and tables have few columns.
    has_list_width = width == 2 or (has_unique_users and width > 4 and not any(roles))
    if all_have_digits and (has_list_width if has_fixed_width else has_unique_users):
        log.info("%s: reading each line as a user and their items.", source)
        return True
    raise build_column_error(source, _AMBIGUOUS_LAYOUT, [row.cells for row in rows])


def _has_header(source: str, rows: list[Row], settings: DataSettings) -> bool:
    """Decide for a first row with no recognized name: it is data if it resembles later rows."""
    if settings.header is not None:
        return settings.header
    first_row, *later_rows = ([re.sub(r"\d+", "0", cell) for cell in row.cells] for row in rows)
    resembles_data = any(
        first_cell and first_cell == cell
        for row in later_rows or [["0"] * 2]
        for first_cell, cell in zip(first_row, row, strict=False)
    )
    # pandas names unnamed columns 0, 1, 2, and leaves the name of its index empty.
    if rows[0].cells[:3] == ["", "0", "1"]:
        return True
    if resembles_data and rows[0].cells[:3] != ["0", "1", "2"]:
        return False
    if any(name and not _is_position(name) for name in (settings.user, settings.item)):
        return True
    problem = (
        "the first row has no recognized column name; name the columns with --data.user and "
        "--data.item, or state whether that row is a header with --data.header true or false"
    )
    raise build_column_error(source, problem, [row.cells for row in rows])


def _assign_positional_columns(
    source: str, rows: list[Row], settings: DataSettings
) -> DataSettings:
    """Assign unnamed columns as user, item, rating and time, if their values fit those roles."""
    if settings.user and settings.item:
        return settings
    # A column that --data.where refers to by position needs no role.
    filter_positions = {condition.column.lstrip("#") for condition in settings.conditions}
    roles = {
        position: role
        for position, role in _infer_column_roles(rows).items()
        if role or str(position) not in filter_positions
    }
    positions = {role: str(position) for position, role in roles.items()}
    if settings.user or settings.item or "" in positions or len(positions) < len(roles):
        problem = (
            "the columns have no names; pass their positions with --data.user, --data.item and, "
            "if present, --data.rating and --data.time"
        )
        raise build_column_error(source, problem, [row.cells for row in rows])
    positions = {"user": "1", "item": "2"} | positions
    positions = {role: getattr(settings, role) or position for role, position in positions.items()}
    first_row = {str(n): format_printable(cell, 30) for n, cell in enumerate(rows[0].cells, 1)}
    log.info(
        "%s has no header; its first row is read as %s. "
        "If that is wrong, pass the column positions with --data.user and --data.item.",
        source,
        ", ".join(f"{role} {first_row[n]}" for role, n in positions.items() if n in first_row),
    )
    return settings.model_copy(update=positions)


def _is_position(column: str | None) -> bool:
    return (column or "").lstrip("#").isdigit()


def _infer_column_roles(rows: list[Row]) -> dict[int, str]:
    """Return the role of each non-empty column after the first two, by position from 1."""
    width = _get_modal_width(rows)
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    return {
        position: _infer_role(column)
        for position, column in enumerate(columns, 1)
        if position > 2 and any(column)
    }


def _infer_role(column: Sequence[str]) -> str:
    """Return `rating` or `time` if most cells are of that type, and an empty string otherwise."""
    numbers = (float(cell.replace(",", ".")) for cell in column if re.match(NUMBER, cell))
    if sum(abs(number) <= 10 for number in numbers) > len(column) / 2:
        return "rating"
    time_count = sum(bool(re.match(r"\d{9,}(\.\d+)?$|\d+([-/.])\w+\2\d+", c)) for c in column)
    return "time" if time_count > len(column) / 2 else ""
