"""Adding new rows to a split, with and without the run's stored history."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import get_pairs, load_with_options
from test_cancellation import count_rows

from arborec.datamodules.extend import extend_split, reconstruct_history
from arborec.datamodules.history import HISTORY_FILE, read_history, write_history
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.errors import ArborecError

START, DAY = 1_700_000_000, 86_400


@pytest.fixture
def log():
    """Twelve users and eight items, with repeated pairs and one row per day."""
    users, items = np.random.default_rng(0).integers([[12], [8]], size=(2, 120))
    columns = {"user": [f"u{n}" for n in users], "item": [f"i{n}" for n in items]}
    return pd.DataFrame(columns | {"time": START + DAY * np.arange(120)})


@pytest.fixture(params=["stored history", "no history"])
def load_run(request, tmp_path):
    def load_and_store(source, **options):
        split = load_with_options(source, **options)
        if request.param == "stored history":
            write_history(split.history, tmp_path)
        history = read_history(tmp_path) or reconstruct_history(split, options.get("where"))
        return replace(split, history=history)

    return load_and_store


def add_rows(split, source, **options):
    return extend_split(split, source, DataSettings.parse(options))


def make_rows(*rows, columns=()):
    """Each row has a user, an item, a day and a value for each of `columns`."""
    frame = pd.DataFrame(rows, columns=["user", "item", "time", *columns])
    return frame.assign(time=START + DAY * frame.time)


def count_pairs(frame):
    return frame.groupby(["user", "item"]).size().to_dict()


def test_backfilled_rows_are_added_once(load_run, log):
    backfill = log[:15].assign(time=log.time - 500 * DAY)
    split, added = add_rows(load_run(log), backfill)
    assert (added["rows"], added["held"]) == (15, 0)
    assert count_rows(split, *SPLIT_NAMES) == count_pairs(pd.concat([log, backfill]))
    with pytest.raises(ArborecError, match="added before"):
        add_rows(split, backfill)


def test_overlapping_files_count_each_row_once(load_run, log, tmp_path):
    log = pd.concat([log, log[-1:]])  # Equal rows within one file are repeats.
    log[20:100].to_csv(tmp_path / "a.csv", index=False)
    log[90:].to_csv(tmp_path / "b.csv", index=False)
    split, added = add_rows(load_run(log[:80]), [tmp_path / "a.csv", tmp_path / "b.csv"])
    assert (added["rows"], added["held"]) == (41, 70)
    assert count_rows(split, *SPLIT_NAMES) == count_pairs(log)


def test_backfilled_row_within_overlapping_export_is_added(log):
    export = pd.concat([log[60:], log[70:75].assign(time=log.time - 1)])
    assert add_rows(load_with_options(log), export).added["rows"] == 5


def test_new_return_cancels_old_purchase_and_hides_item(load_run, log):
    log = pd.concat([log, make_rows(("u0", "new", 130))]).assign(quantity=1)
    split, added = add_rows(load_run(log), make_rows(("u0", "new", 140, -1), columns=["quantity"]))
    assert added["rows"] == 0
    assert get_pairs(split, "dropped") == [("u0", "new")]
    assert count_rows(split, *SPLIT_NAMES) == count_pairs(log[:-1])


def test_new_low_rating_cancels_old_rating_without_times(load_run, log):
    log = log.drop(columns="time").assign(rating=5)
    split, _ = add_rows(load_run(log, min_rating=4), log[:1].assign(rating=1), min_rating=4)
    assert get_pairs(split, "dropped") == [(log.user[0], log.item[0])]


def test_low_rating_of_filtered_user_hides_item_after_later_update(log):
    ratings = make_rows(("ann", "i0", 130, 1), columns=["rating"])
    split = load_with_options(pd.concat([log.assign(rating=5), ratings]), min_rating=4)
    for day, user, item, rating in [
        (140, "bob", "i2", 1),
        (141, "ann", "i1", 5),
        (142, "bob", "i1", 5),
    ]:
        rows = make_rows((user, item, day, rating), columns=["rating"])
        split, _ = add_rows(split, rows, min_rating=4)
    assert get_pairs(split, "dropped") == [("ann", "i0"), ("bob", "i2")]


def test_rows_outside_core_are_restored_when_their_user_or_item_returns(log):
    old_rows = make_rows(("ann", "i0", 130), ("bob", "i0", 130), ("u0", "rare", 130))
    new_rows = make_rows(("ann", "i1", 140), ("u1", "rare", 140))
    split, _ = add_rows(load_with_options(pd.concat([log, old_rows]), core=3), new_rows, core=3)
    expected = pd.concat([log, old_rows, new_rows]).query("user != 'bob'")
    assert count_rows(split, *SPLIT_NAMES) == count_pairs(expected)


def test_rows_outside_where_hide_no_item(load_run, log):
    log = log.assign(event=np.where(log.index % 3, "purchase", "view"))
    old = load_run(log[:80], where="event=purchase")
    split, _ = add_rows(old, log[80:], where="event=purchase")
    assert (old.dropped.nnz, split.dropped.nnz) == (0, 0)


@pytest.mark.parametrize("options", [{}, {"name": "name"}])
def test_customer_names_never_become_item_names(load_run, log, options):
    new_rows = make_rows(("u0", "new", 140, "Ann"), ("u1", "i1", 140, "Bob"), columns=["name"])
    titled = load_run(log.assign(title="Title " + log.item))
    names = add_rows(titled, new_rows).split.item_names.to_pylist()
    assert not {"Ann", "Bob"} & set(names)
    unnamed = load_run(log.assign(name="Person " + log.user), **options)
    assert add_rows(unnamed, new_rows).split.item_names is None


def test_new_item_takes_its_name_from_run_name_column(load_run, log):
    rows = pd.concat([log, make_rows(("u0", "new", 140), ("u1", "i1", 140))])
    rows = rows.assign(title="Title " + rows.item)
    split, _ = add_rows(load_run(rows[:-2]), rows[-2:])
    assert split.item_names.to_pylist() == [f"Title {item}" for item in split.item_ids]


def test_implausible_stored_time_does_not_block_update(log):
    old = load_with_options(log[:100])
    old.counts_by_split["train"].last_times[0] = pd.Timestamp("2204-01-01").timestamp()
    split, added = add_rows(replace(old, history=reconstruct_history(old, None)), log[100:])
    assert added["rows"] == 20
    assert np.nanmax(split.count_interactions(*SPLIT_NAMES).last_times) == log.time.max()


@pytest.mark.parametrize("node_type", ["user", "item"])
def test_ids_without_their_leading_zeros_raise_error(log, node_type):
    digits = log[node_type].str[1:]
    old = load_with_options(
        log.assign(**{node_type: digits.where(digits > "4", "0" + digits)})[:100]
    )
    new_rows = log.assign(**{node_type: digits})[100:]
    with pytest.raises(ArborecError, match=rf"{node_type} '0(\d+)' where the new rows have '\1'"):
        add_rows(old, new_rows)
    assert add_rows(old, new_rows, allow="altered_ids").added[f"{node_type}s"] > 0


def test_ambiguous_dates_are_read_in_run_date_order(log):
    log.loc[119, "time"] = pd.Timestamp("2024-07-01").timestamp()
    dated = log.assign(time=pd.to_datetime(log.time, unit="s").dt.strftime("%d/%m/%Y"))
    split, _ = add_rows(load_with_options(dated[:119]), dated[119:])
    assert split.count_interactions(*SPLIT_NAMES).last_times.max() == log.time[119]


@pytest.mark.parametrize("time", [None, pd.Timestamp("2204-01-01").timestamp()])
def test_overlap_is_detected_when_one_old_row_has_no_usable_time(load_run, log, time):
    old_rows = log[:100].assign(time=log.time.where(log.index != 60, time))
    split, added = add_rows(load_run(old_rows), log[50:])
    assert (added["rows"], added["held"]) == (20, 50)
    assert count_rows(split, *SPLIT_NAMES) == count_pairs(log)


@pytest.mark.parametrize("size", [0, 100])
def test_truncated_history_raises_error_that_names_file(log, tmp_path, size):
    write_history(load_with_options(log).history, tmp_path)
    path = tmp_path / HISTORY_FILE
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ArborecError, match=HISTORY_FILE):
        read_history(tmp_path)
