"""Interaction counts and last times of each split, and splitting at a date."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from arborec.datamodules.options import SPLIT_NAMES
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from tests.data.samples import load_with_options

DAY, NEW_YEAR = 86_400, 1_704_067_200


def orders(row_count=600):
    """Return a log with many repeats and ties, over the first 60 days of 2024."""
    user, item, day = np.random.RandomState(0).randint([15, 40, 60], size=(row_count, 3)).T
    return pa.table({"user": user, "item": item, "time": NEW_YEAR + DAY * day})


def get_counts_and_times(split, *split_names):
    counts, times = split.count_interactions(*split_names)
    pairs = zip(*counts.nonzero(), counts.data, times, strict=True)
    return {
        (int(str(split.user_ids[u])), int(str(split.item_ids[i]))): (n, t) for u, i, n, t in pairs
    }


def compute_reference_counts(table, start=0, end=np.inf):
    rows = sorted(
        row for row in zip(*table.to_pydict().values(), strict=True) if start <= row[2] < end
    )
    counts = Counter(row[:2] for row in rows)
    return {row[:2]: (counts[row[:2]], row[2]) for row in rows}


@pytest.mark.parametrize("keep_repeats", [False, True])
@pytest.mark.parametrize("protocol", ["random", "user_time", "leave_last", "global_time"])
def test_split_counts_every_row_once(protocol, keep_repeats):
    split = load_with_options(orders(), split=protocol, keep_repeats=keep_repeats)
    assert get_counts_and_times(
        Split.from_arrays(split.to_arrays()), *SPLIT_NAMES
    ) == compute_reference_counts(orders())


def test_date_split_counts_and_reports_each_period():
    split = load_with_options(orders(), valid_from="2024-02-01", test_from="2024-02-15")
    boundaries = [0, NEW_YEAR + 31 * DAY, NEW_YEAR + 45 * DAY, np.inf]
    for split_name, start, end in zip(SPLIT_NAMES, boundaries, boundaries[1:], strict=False):
        assert get_counts_and_times(split, split_name) == compute_reference_counts(
            orders(), start, end
        )
    assert split.format_summary()[-3:] == [
        "Train runs from 2024-01-01 to 2024-01-31",
        "Valid runs from 2024-02-01 to 2024-02-14",
        "Test runs from 2024-02-15 to 2024-02-29",
    ]


def test_user_time_split_puts_train_rows_before_held_out_rows():
    split = load_with_options(orders(), split="user_time")
    train, later = (
        get_counts_and_times(split, "train"),
        get_counts_and_times(split, "valid", "test"),
    )
    for (user, _), (_, time) in train.items():
        assert all(time <= other for (u, _), (_, other) in later.items() if u == user)


@pytest.mark.parametrize("invalid_time", [None, "soon"])
def test_random_split_ignores_times_and_keeps_valid_ones(invalid_time):
    table = orders()
    corrupted = table.set_column(
        2, "time", [[*map(str, table["time"].to_pylist()[1:]), invalid_time]]
    )
    splits = [
        load_with_options(source) for source in (table, corrupted, table.drop_columns("time"))
    ]
    assert len({split.fingerprint for split in splits}) == 1
    assert [split.count_interactions("train").last_times is None for split in splits] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "time", ["2024-01-13", "13/01/2024", "20240113", "1705104000", "1705104000000"]
)
def test_load_split_converts_each_date_format_to_unix_seconds(time):
    split = load_with_options(pa.table({"user": [1], "item": [2], "date": [time]}))
    assert split.count_interactions("train").last_times.tolist() == [NEW_YEAR + 12 * DAY]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_from": "2025-01-01"}, "leaves test empty: the data runs from 2024-01-01 to"),
        ({"test_from": "2023-01-01"}, "leaves train empty"),
        ({"test_from": "1/2/2024"}, "write a date such as"),
        ({"valid_from": "2024-02-01"}, "needs a later --data.test_from"),
        ({"test_from": "2024-02-01", "split": "random"}, "does not apply"),
    ],
)
def test_load_split_rejects_invalid_split_dates(options, message):
    with pytest.raises(ArborecError, match=message):
        load_with_options(orders(), **options)
