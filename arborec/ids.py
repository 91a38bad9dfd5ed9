"""Normalize values to ids, by the same rule in training and in queries.

An id is text with whitespace stripped, so `007`, `7` and `NA` are three ids. An integer gives its
digits in any dtype: 18, 18.0 and the text `18.0` are all `18`, because one missing value makes
pandas write an entire column as floats.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from decimal import ROUND_DOWN, Context, Decimal
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arborec.errors import ArborecError

# 64-bit offsets, because the ids of one column can exceed 2 GiB of text.
ID_TYPE = pa.large_string()
# What databases, pandas and spreadsheets write for a missing value.
_MISSING_VALUES = ("", r"\N", "NULL", "<NA>", "#N/A")
_INTEGRAL_FLOAT = re.compile(r"^(0|-?[1-9][0-9]*)\.0+$")

# Scientific notation that has lost digits. R's 1e+05 is exact; a spreadsheet starts at 1E+11.
ROUNDED_ID_PATTERN = r"^\d([.,]\d+[Ee]\+\d+|[Ee]\+0?(1[1-9]|[2-9]\d))$"
# A number or a boolean, also with the quoting that makes a spreadsheet keep it as text.
_CONVERTIBLE_CELL = (
    r"(?i)^('|=\")?(true|false|[+-]?(\d+\.?\d*|\.\d+|\d{1,3}(,\d{3})+)(e[+-]?\d{1,3})?)\"?$"
)
# A spreadsheet keeps 15 significant digits, and replaces the rest with zeros.
_CELL_PRECISION = Context(prec=15, rounding=ROUND_DOWN)


class InvalidIdError(ArborecError):
    """The value at index `row` cannot be an id."""

    def __init__(self, row: int, value: Any, problem: str) -> None:
        super().__init__(f"the id {value!r:.80} {problem}")
        self.row, self.problem = row, problem


def convert_to_ids(values: Any) -> pa.Array:
    """Convert one value, or a list, set, array, tensor, Series or Arrow column, to ids.

    A missing value gives null. A boolean or a float too large to be exact raises `InvalidIdError`.
    """
    column = _to_arrow_array(values)
    if column is None:
        return pa.array(_normalize_values(_to_list(values)), ID_TYPE)
    if pa.types.is_integer(column.type):
        return column.cast(ID_TYPE)
    if column.type == ID_TYPE:
        return _normalize_strings(column)
    # Other types are converted in Python, once per distinct value.
    encoded = column.dictionary_encode()
    try:
        return pa.array(_normalize_values(_to_list(encoded.dictionary)), ID_TYPE).take(
            encoded.indices
        )
    except InvalidIdError as error:
        error.row = pc.index(encoded.indices, error.row).as_py()
        raise


def find_altered_ids(known_ids: pa.Array, new_ids: pa.Array) -> list[tuple[str, str]]:
    """Return the (known, new) pairs of ids that differ only in number format or text encoding.

    An id that both arrays contain is in no pair, so data may have both `007` and `7`.
    """
    known_ids, new_ids = convert_to_ids(known_ids).drop_null(), convert_to_ids(new_ids).drop_null()
    unknown_ids = new_ids.filter(pc.invert(pc.is_in(new_ids, known_ids)))
    if not (unknown_by_value := _group_by_cell_value(unknown_ids)):
        return []
    absent_ids = known_ids.filter(pc.invert(pc.is_in(known_ids, new_ids)))
    return [
        (known_id, new_id)
        for value, group in _group_by_cell_value(absent_ids).items()
        for known_id, new_id in product(group, unknown_by_value.get(value, ()))
        # Two long numbers can share 15 digits by chance, unless one has only zeros after them.
        if not isinstance(value, Decimal) or value in map(_parse_cell_value, (known_id, new_id))
    ]


def normalize_unicode(text: str) -> str:
    """Return a key that is equal for `é`, for `e` with a combining accent, and for `Ã©`."""
    with suppress(UnicodeError):
        text = text.encode("windows-1252").decode()
    return unicodedata.normalize("NFC", text)


def _group_by_cell_value(ids: pa.Array) -> dict[Decimal | str, list[str]]:
    """Group numbers by the value that a spreadsheet keeps, and non-ASCII ids by their text."""
    groups: dict[Decimal | str, list[str]] = defaultdict(list)
    for text in ids.filter(pc.invert(pc.string_is_ascii(ids))).to_pylist():
        groups[normalize_unicode(text)].append(text)
    for text in ids.filter(pc.match_substring_regex(ids, _CONVERTIBLE_CELL)).to_pylist():
        value = _parse_cell_value(text)
        groups[_CELL_PRECISION.plus(value) if isinstance(value, Decimal) else value].append(text)
    return groups


def _parse_cell_value(text: str) -> Decimal | str:
    text = text.strip("'=\"").lower()
    return text if text in ("true", "false") else Decimal(text.replace(",", ""))


class IdIndex:
    """Maps ids to their indices in a model."""

    def __init__(self, ids: pa.Array | pa.ChunkedArray) -> None:
        self._ids = ids
        self._index_by_id = {text: index for index, text in enumerate(ids.to_pylist())}

    def find_indices(self, values: Any) -> np.ndarray:
        """Return each value's index, or -1. Accepts the same inputs as `convert_to_ids`.

        A saved model may hold ids such as `12.0`, even beside `12`. An exact match therefore
        takes precedence over a match of the normalized ids.
        """
        values = _to_list(values)
        indices = []
        for value, text in zip(values, _normalize_values(values), strict=True):
            index = self._index_by_id.get(str(value).strip(), self._index_by_id.get(text))
            indices.append(self._index_by_normalized_id.get(text, -1) if index is None else index)
        return np.array(indices, np.int64)

    @cached_property
    def _index_by_normalized_id(self) -> dict[str | None, int]:
        ids = convert_to_ids(self._ids)
        indices = pc.indices_nonzero(pc.not_equal(ids, self._ids))
        return dict(zip(ids.take(indices).to_pylist(), indices.to_pylist(), strict=True))


def _normalize_values(values: list[Any]) -> list[str | None]:
    return [_normalize_value(row, value) for row, value in enumerate(values)]


def _normalize_value(row: int, value: Any) -> str | None:
    if not isinstance(value, str):
        value = _format_id(row, value)
    text = value.strip()
    if text in _MISSING_VALUES:
        return None
    return match[1] if (match := _INTEGRAL_FLOAT.match(text)) else text


def _normalize_strings(text: pa.Array) -> pa.Array:
    """Vectorized `_normalize_value`."""
    text = pc.utf8_trim_whitespace(text)
    # Cheap checks of the raw bytes and of the lengths skip the slow steps for most columns.
    if ord(".") in np.frombuffer(text.buffers()[2] or b"", np.uint8):
        text = pc.replace_substring_regex(text, _INTEGRAL_FLOAT.pattern, r"\1")
    if not pc.any(pc.less_equal(pc.binary_length(text), max(map(len, _MISSING_VALUES)))).as_py():
        return text
    is_missing = pc.is_in(text, pa.array(_MISSING_VALUES))
    return pc.if_else(is_missing, None, text) if pc.any(is_missing).as_py() else text


def _format_id(row: int, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        raise InvalidIdError(row, value, "is a boolean; pass ids, not a mask")
    if isinstance(value, float | np.floating):
        if abs(value) >= 2 ** (np.finfo(type(value)).nmant + 1):
            raise InvalidIdError(
                row, value, "has lost digits as a float; store ids as text or integers"
            )
        return "" if value != value else str(int(value) if value == int(value) else value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise InvalidIdError(row, value, "is not text in UTF-8; store ids as text") from None
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, Iterable):
        raise InvalidIdError(row, value, "holds more than one value; use one id per row")
    return "" if value is None else str(value)


def _to_arrow_array(values: Any) -> pa.Array | None:
    """Return an Arrow array if `values` is a column of one scalar type, and otherwise None."""
    if (hasattr(values, "iloc") or isinstance(values, np.ndarray)) and values.ndim == 1:
        try:
            values = pa.array(values, from_pandas=True)
        except pa.ArrowException, OverflowError:
            return None
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        return None
    is_dictionary = pa.types.is_dictionary(values.type)
    value_type = values.type.value_type if is_dictionary else values.type
    if pa.types.is_nested(value_type) or isinstance(value_type, pa.BaseExtensionType):
        return None
    if value_type in (pa.string(), pa.string_view()):
        value_type = ID_TYPE
    elif value_type == pa.binary():
        value_type = pa.large_binary()
    # The offsets must be 64-bit before values are decoded or chunks are concatenated.
    if is_dictionary:
        values = values.cast(pa.dictionary(values.type.index_type, value_type))
    values = values.cast(value_type)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _to_list(values: Any) -> list[Any]:
    """Return a list of scalars. Floats keep their NumPy dtype, which determines their precision."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        is_float = pa.types.is_floating(values.type)
        return list(values.to_numpy(zero_copy_only=False)) if is_float else values.to_pylist()
    if hasattr(values, "columns"):
        raise ArborecError(
            f"ids must be one column, not a {type(values).__name__}; select its id column"
        )
    values = _unwrap_value(values)
    if hasattr(values, "iloc") and values.dtype.kind == "f":
        values = values.to_numpy()
    if isinstance(values, np.ndarray):
        values = values.ravel()
    is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return [_unwrap_value(value) for value in values] if is_collection else [values]


def _unwrap_value(value: Any) -> Any:
    """Convert a tensor to NumPy, and an Arrow scalar or a 0-d array to a scalar."""
    if isinstance(value, pa.Scalar):
        return _to_list(pa.repeat(value, 1))[0]
    if hasattr(value, "detach"):
        try:
            value = value.detach().cpu().numpy()
        except TypeError:
            raise ArborecError(f"a tensor of {value.dtype} cannot hold ids; use integers") from None
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value
