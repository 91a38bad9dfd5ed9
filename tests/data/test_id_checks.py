"""Ids that stand for several users or items."""

import re

import pyarrow as pa
import pytest
from samples import get_pairs, load_with_options, write_file

from arborec.errors import ArborecError

REGULAR_ROWS = [(str(user), f"i{(user + n) % 10}") for user in range(1, 13) for n in range(5)]


def make_table(extra_rows):
    users, items = zip(*REGULAR_ROWS, *extra_rows, strict=True)
    return pa.table({"customer_id": users, "sku": items})


def make_user_rows(user, row_count):
    return [(user, f"i{n % 10}") for n in range(row_count)]


@pytest.mark.parametrize(
    ("extra_rows", "condition"),
    [
        (make_user_rows("0", 20), "customer_id!=0"),
        (make_user_rows("Guest", 20), "customer_id!=Guest"),
        (make_user_rows("till-3", 60), "customer_id!=till-3"),
        (make_user_rows("None", 1), "customer_id!=None"),
        ([("1", "nan")], "sku!=nan"),
        ([(str(1 + n % 12), "unknown") for n in range(24)], "sku!=unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_placeholder_id_is_rejected_with_advice_that_works(extra_rows, condition):
    table = make_table(extra_rows)
    with pytest.raises(ArborecError, match=re.escape(f"--data.where '{condition}'")):
        load_with_options(table)
    assert get_pairs(load_with_options(table, where=condition)) == sorted(REGULAR_ROWS)
    assert get_pairs(load_with_options(table, allow="placeholder_ids")) == sorted(
        {*REGULAR_ROWS, *extra_rows}
    )


def test_advice_for_a_placeholder_numbers_an_unnamed_column(tmp_path):
    rows = [*REGULAR_ROWS, *make_user_rows("0", 60)]
    path = write_file(tmp_path / "a.csv", "".join(f"{user},{item}\n" for user, item in rows))
    with pytest.raises(ArborecError, match="'1!=0'"):
        load_with_options(path)
    assert get_pairs(load_with_options(path, where="1!=0")) == sorted(REGULAR_ROWS)


@pytest.mark.parametrize("user", ["0", "NA", "Nan", "1e+05"])
def test_unusual_id_with_an_ordinary_row_count_is_accepted(user):
    assert user in load_with_options(make_table(make_user_rows(user, 8))).user_ids.to_pylist()


def test_user_zero_with_few_of_all_rows_is_rejected_only_at_ten_times_next_user():
    ordinary_rows = [(f"u{user}", f"i{item}") for user in range(500) for item in range(6)]
    active, guests = (make_table([*ordinary_rows, *make_user_rows("0", n)]) for n in (30, 100))
    assert "0" in load_with_options(active).user_ids.to_pylist()
    with pytest.raises(ArborecError, match="customer_id!=0"):
        load_with_options(guests)


@pytest.mark.parametrize("item", ["9.78014E+12", "4,00638E+12", "1E+15", "1.23457e+06"])
def test_rounded_id_is_rejected_unless_allowed(item):
    table = make_table([("1", item)])
    with pytest.raises(ArborecError, match=f"{re.escape(item)}.*--data.allow rounded_ids"):
        load_with_options(table)
    assert item in load_with_options(table, allow="rounded_ids").item_ids.to_pylist()
