"""Format a comparison table as plain text, Markdown or CSV. Labels are escaped in each format."""

import csv
import io
import re

import pyarrow as pa

from arborec.spreadsheet import escape_formulas
from arborec.studies.table import AGAINST_BARE, SIGNIFICANCE_LEVEL, Row, Table

_SIGNIFICANCE_MARKS = {1: "*", 0: "", -1: "†"}


def format_cells(table: Table) -> list[list[str]]:
    """Return the header and one row per method, as display strings."""

    def format_score(row: Row, column: str) -> str:
        mean, std = row.compute_mean(column), row.compute_std(column)
        if mean is None:
            return "-"
        text = f"{mean:.4f}" + ("" if std is None else f" ± {std:.4f}")
        return text + _SIGNIFICANCE_MARKS[row.significance_signs.get(column, 0)]

    return [["method", "seeds", *map(replace_unprintable, table.columns), "fit (s)"]] + [
        [
            replace_unprintable(row.label),
            str(row.seed_count),
            *(format_score(row, column) for column in table.columns),
            f"{row.mean_fit_seconds:.1f}",
        ]
        for row in table.rows
    ]


def format_caption(table: Table) -> str:
    text = "Test scores: mean ± standard deviation over seeds."
    if any(row.p_values for row in table.rows):
        reference = (
            "a row's bare backbone"
            if table.against == AGAINST_BARE
            else replace_unprintable(table.against)
        )
        text += (
            f" A difference from {reference} at p < {SIGNIFICANCE_LEVEL} is marked * if better "
            "and † if worse (paired t-test over users, Holm's correction within each column)."
        )
    return text


def format_text(table: Table) -> str:
    return "\n".join(
        ["  ".join(row).rstrip() for row in _pad_columns(format_cells(table))]
        + ["", format_caption(table)]
    )


def format_markdown(table: Table) -> str:
    def escape_markdown(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)

    header, *rows = _pad_columns(
        [[escape_markdown(cell) for cell in row] for row in format_cells(table)]
    )
    separator = ["-" * len(cell) for cell in header]
    lines = [f"| {' | '.join(row)} |" for row in (header, separator, *rows)]
    return "\n".join([*lines, "", escape_markdown(format_caption(table)), ""])


def format_csv(table: Table) -> str:
    header, *rows = table.to_records()
    labels = escape_formulas(pa.array([row[0] for row in rows])).to_pylist()
    header = escape_formulas(pa.array(header)).to_pylist()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(
        [header, *([label, *row[1:]] for label, row in zip(labels, rows, strict=True))]
    )
    return text.getvalue()


def replace_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _pad_columns(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
