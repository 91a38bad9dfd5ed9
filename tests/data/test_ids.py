"""Id normalization and lookup."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arborec.errors import ArborecError
from arborec.ids import ID_TYPE, IdIndex, convert_to_ids, find_altered_ids

REPRESENTATIONS_OF_18 = [
    18,
    18.0,
    "18",
    " 18.0 ",
    b"18",
    Decimal("18.00"),
    np.float32(18),
    np.uint8(18),
]
REPRESENTATIONS_OF_18 += [torch.tensor(18), torch.tensor(18.0), np.array(18), pa.scalar(18.0)]
COLUMN_FACTORIES = [
    list,
    set,
    iter,
    np.array,
    pd.Series,
    pd.Index,
    pd.Categorical,
    pa.array,
    torch.tensor,
]


@pytest.mark.parametrize("value", REPRESENTATIONS_OF_18, ids=repr)
def test_convert_to_ids_gives_one_id_for_an_integer_of_any_dtype(value):
    for values in (value, [value]):
        assert convert_to_ids(values).to_pylist() == ["18"]
        assert IdIndex(pa.array(["7", "18"])).find_indices(values).tolist() == [1]


@pytest.mark.parametrize("column", COLUMN_FACTORIES)
@pytest.mark.parametrize("number", [18, 18.0])
def test_convert_to_ids_gives_the_same_ids_for_every_container(column, number):
    assert convert_to_ids(column([number])).to_pylist() == ["18"]
    assert IdIndex(pa.chunked_array([["7"], ["18"]])).find_indices(column([number])).tolist() == [1]
    assert convert_to_ids(column([])).to_pylist() == []


def test_convert_to_ids_preserves_text_and_maps_missing_values_to_null():
    texts = ["007", "7", "NA", "007.0", "1.5", "1.50", "1e3", "null"]
    missing_values = [None, np.nan, pd.NA, " ", r"\N"]
    for column in (list, pd.Series):
        assert convert_to_ids(column(texts + missing_values)).to_pylist() == texts + [None] * 5
        assert convert_to_ids(column([2**70, "a", 1.5])).to_pylist() == [str(2**70), "a", "1.5"]
        assert convert_to_ids(column([datetime.date(2020, 1, 2)])).to_pylist() == ["2020-01-02"]
    large = pd.Series([2**60 + 1, None], dtype="Int64")
    assert convert_to_ids(large).to_pylist() == [str(2**60 + 1), None]
    assert IdIndex(convert_to_ids(2**60 + 1)).find_indices(large).tolist() == [0, -1]


@given(st.lists(st.text("01.- \t\xa0\\NULa\n", max_size=5)) | st.lists(st.floats(-1e15, 1e15)))
def test_convert_to_ids_vectorized_path_matches_scalar_path(values):
    ids = convert_to_ids(values)
    assert convert_to_ids(pa.array(values)) == ids
    assert convert_to_ids(ids) == ids


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (2.0**53, "lost digits"),
        (torch.tensor([2.0**24]), "lost digits"),
        (pa.array([2.0**24], pa.float32()), "lost digits"),
        (np.inf, "lost digits"),
        (np.array([True, False]), "not a mask"),
        (b"\xff", "UTF-8"),
        ([[1, 2]], "more than one value"),
        (pd.DataFrame({"a": [1]}), "one column"),
    ],
)
def test_convert_to_ids_and_id_index_reject_invalid_ids(values, message):
    for convert in (convert_to_ids, IdIndex(pa.array(["1"])).find_indices):
        with pytest.raises(ArborecError, match=message):
            convert(values)


def test_id_index_finds_ids_stored_as_float_text():
    index = IdIndex(pa.chunked_array([["12.0", "13", "13.0", r"\N"]]))
    assert index.find_indices([12, "12.0", 12.0, 13, "13.0", r"\N", 14, None]).tolist() == [
        *(0, 0, 0, 1, 2, 3, -1, -1)
    ]


@pytest.mark.parametrize("text_type", [pa.string(), pa.string_view(), pa.binary()])
def test_convert_to_ids_gives_64_bit_offsets(text_type):
    column = pa.chunked_array([["a"], ["b", "a"]]).cast(text_type)
    for values in (column, column.dictionary_encode()):
        assert convert_to_ids(values) == pa.array(["a", "b", "a"], ID_TYPE)


@pytest.mark.parametrize(
    ("original", "altered"),
    [
        ("018", "18"),
        ("+4915", "4915"),
        ("1.50", "1.5"),
        ("1e3", "1000"),
        ("1234", "1,234"),
        ("'007", "7"),
        ("1234567890123456789", "1234567890123450000"),
        ("true", "TRUE"),
        ("café", "cafe\u0301"),
        ("café", "cafÃ©"),
    ],
)
def test_find_altered_ids_pairs_ids_in_either_direction(original, altered):
    for known_id, new_id in ((original, altered), (altered, original)):
        known_ids = pa.array(["a", "5", known_id])
        assert find_altered_ids(known_ids, pa.array(["5", "6", new_id])) == [(known_id, new_id)]
        assert find_altered_ids(known_ids, pa.array([known_id, new_id])) == []


def test_find_altered_ids_ignores_distinct_ids():
    known_ids = pa.array(["i018", "180", "1234567890123456789"])
    assert find_altered_ids(known_ids, pa.array(["i18", "18", "1234567890123456788"])) == []
