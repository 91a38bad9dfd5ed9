"""Quoting of CSV cells, and escaping of those that a spreadsheet would evaluate as formulas."""

import logging

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PREFIX_PATTERN = r"'*[=@+\-\t\r]"


def quote_cells(cells: pa.Array, separators: str) -> pa.Array:
    """Quote only the cells that need it. Arrow's CSV writer quotes all strings or none."""
    needs_quotes = pc.match_substring_regex(cells, rf'["\r\n{separators}]')
    if not pc.any(needs_quotes).as_py():
        return cells
    quote, empty = pa.scalar('"', cells.type), pa.scalar("", cells.type)
    quoted = pc.binary_join_element_wise(
        quote, pc.replace_substring(cells, '"', '""'), quote, empty
    )
    return pc.if_else(needs_quotes, quoted, cells)


def escape_formulas(texts: pa.Array, warn: bool = True) -> pa.Array:
    """Prefix each formula-like text with an apostrophe. Signed integers need no escaping.

    Text that looks escaped already gets another apostrophe, so that the mapping is invertible.
    Returns `texts` itself if nothing needs escaping.
    """
    is_formula = pc.match_substring_regex(texts, f"^{_FORMULA_PREFIX_PATTERN}")
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, r"^[+-]\d+$"))
    if not pc.any(is_formula).as_py():
        return texts
    if warn:
        logging.getLogger("arborec").warning(
            "Values such as %r are written with a leading apostrophe, so that a spreadsheet does "
            "not evaluate them as formulas; strip it when you read the file with another program.",
            texts.filter(is_formula)[0].as_py(),
        )
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def unescape_formulas(cells: pa.Array) -> pa.Array:
    """Invert `escape_formulas`."""
    return pc.replace_substring_regex(cells, f"^'({_FORMULA_PREFIX_PATTERN})", r"\1")
