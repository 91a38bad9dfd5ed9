"""Event and label columns, and `--data.where`."""

from itertools import cycle, islice

import pandas as pd
import pytest
from samples import get_pairs, load_with_options, write_file

from arborec.errors import ArborecError


@pytest.fixture(params=["frame", "csv", "parquet", "jsonl"])
def make_log(request, tmp_path):
    """Return a factory of logs of one user's items 0, 1, 2, ..., in each input format."""

    def write_log(**columns):
        frame, path = pd.DataFrame(columns), tmp_path / f"log.{request.param}"
        frame = frame.assign(user="u", item=frame.index)
        if request.param == "frame":
            return frame
        lines = {"orient": "records", "lines": True} if request.param == "jsonl" else {}
        getattr(frame, f"to_{request.param.rstrip('l')}")(path, **lines)
        return path

    return write_log


def load_item_ids(source, **options):
    return sorted(int(item) for _, item in get_pairs(load_with_options(source, **options)))


@pytest.mark.parametrize("name", ["is_click", "isClicked", "Quantity", "qty"])
def test_label_or_quantity_column_drops_non_positive_rows(make_log, name):
    split = load_with_options(make_log(**{name: [1, 0, -2, 3]}))
    assert get_pairs(split) == [("u", "0"), ("u", "3")]
    assert split.format_summary() == [f"Dropped 2 of 4 rows: {name} of 0 or less"]


@pytest.mark.parametrize("values", [[1, 0], [1.0, -1.0], [True, False], ["Y", "N"], [4, -2]])
def test_unrecognized_label_column_raises_until_a_flag_is_given(make_log, values):
    source = make_log(outcome=values)
    with pytest.raises(ArborecError, match=r"--data.rating 'outcome'"):
        load_with_options(source)
    assert (
        load_item_ids(source, rating="outcome")
        == load_item_ids(source, where=f"outcome={values[0]}")
        == [0]
    )
    assert load_item_ids(source, rating="ignore") == [0, 1]


def test_label_check_uses_all_rows(make_log):
    with pytest.raises(ArborecError, match=r"1 \(300\), 0 \(1\)"):
        load_with_options(make_log(y=[1] * 300 + [0]))
    assert len(load_item_ids(make_log(y=[1] * 300 + [0, 2]))) == 302
    assert load_item_ids(make_log(event=["purchase"] * 2, y=[1, 1])) == [0, 1]
    assert load_item_ids(make_log(rating=[5, 4], verified=[True, False])) == [0, 1]


@pytest.mark.parametrize(
    ("name", "event_types"),
    [("event", ["Kauf", "Storno"]), ("behavior_type", [4, 2]), ("was", ["Purchased", "page view"])],
)
def test_event_column_raises_with_counts_until_where_is_given(make_log, name, event_types):
    source = make_log(**{name: event_types + event_types[1:]})
    with pytest.raises(
        ArborecError, match=rf"(?i){event_types[1]} \(2\), {event_types[0]} \(1\).*data.where"
    ):
        load_with_options(source)
    assert load_item_ids(source, where=f"{name}={event_types[0]}") == [0]
    assert load_item_ids(source, where=f"{name}=*") == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "first_values", "late_values", "message"),
    [
        ("status", ["completed"], ["cancelled"], "several event types"),
        ("note", [None], ["ok", "refunded"], "several event types"),
        ("outcome", [None], [0, 1], "--data.rating 'outcome'"),
        ("points", range(250), [-3], "--data.rating 'points'"),
    ],
)
def test_guards_do_not_depend_on_row_order(make_log, name, first_values, late_values, message):
    values = [*islice(cycle(first_values), 250), *late_values * 3]
    for ordered_values in (values, values[::-1]):
        with pytest.raises(ArborecError, match=message):
            load_with_options(make_log(**{name: ordered_values}))


def test_unused_columns_without_events_are_accepted(make_log):
    cities = ["Mountain View", *["Oslo", "Lima"] * 150]
    assert (
        len(load_item_ids(make_log(city=cities, order=range(301), tags=[None] * 300 + [["a"]])))
        == 301
    )


def test_unreadable_quantity_is_not_called_a_rating(make_log):
    with pytest.raises(ArborecError, match="the quantity 'two' is not a number"):
        load_with_options(make_log(quantity=["1", "two"]))


def test_high_cardinality_event_column_raises_only_with_event_values(make_log):
    names = [f"show {n}" for n in range(30)]
    assert len(load_item_ids(make_log(event=names))) == 30
    with pytest.raises(ArborecError, match="several event types"):
        load_with_options(make_log(event=[*names, "view_item", "view_item"]))


def test_where_combines_conditions_and_skips_ratings_of_excluded_rows(make_log):
    source = make_log(
        event=["rate", "view", " Buy.", "rate", None],
        shop=[1, 1, 1, 2, 1],
        stars=[5, None, 2, 4, 3],
    )
    assert load_item_ids(source, where="event=rate,buy; shop=1") == [0, 2]
    assert load_item_ids(source, where="Event!=VIEW", min_rating=3) == [0, 3, 4]
    assert load_item_ids(source, where="stars=5,4;event=rate,byu", allow="unmatched_where") == [
        0,
        3,
    ]
    for where, message in (
        ("event", "COLUMN=A,B"),
        ("event=rate shop=1", "with ; between"),
        ("kind=rate", "one column 'kind'"),
        ("event=rate,byu", r"no row has event=byu; the column holds rate \(2\)"),
        ("event!=view,veiw", "no row has event=veiw.*--data.allow unmatched_where"),
        ("event=view;shop=2", "nothing is left"),
    ):
        with pytest.raises(ArborecError, match=message):
            load_with_options(source, where=where)


def test_where_accepts_a_column_number(tmp_path):
    path = write_file(tmp_path / "a.csv", "1,7,buy\n1,8,view\n2,8,buy\n")
    split = load_with_options(path, where="3=buy")
    assert (get_pairs(split), get_pairs(split, "dropped")) == ([("1", "7"), ("2", "8")], [])


@pytest.mark.parametrize(
    ("column", "value"), [("City", "Mountain View"), ("category", "golf cart")]
)
def test_descriptive_column_with_event_like_value_is_accepted(column, value, tmp_path):
    rows = [f"u{index},i{index % 7},{value if index % 2 else 'other'}\n" for index in range(60)]
    path = write_file(tmp_path / "a.csv", f"user,item,{column}\n" + "".join(rows))
    assert len(load_with_options(path).user_ids) == 60
