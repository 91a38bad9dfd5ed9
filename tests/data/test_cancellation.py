"""Returns and later low ratings cancel earlier rows."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
from samples import get_pairs, load_with_options

from arborec.datamodules.load import load_split
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.datamodules.split import Split

# One pair per split, for a validation that starts at 100 and a test that starts at 200.
BASE_ROWS = [("v", "a", 1, 5), ("v", "b", 101, 5), ("v", "c", 201, 5), ("u", "a", 2, 5)]
DATES = {"valid_from": "100", "test_from": "200"}


def make_log(rows, column="quantity"):
    return pd.DataFrame(rows, columns=["user", "item", "time", column])


def count_rows(split, *split_names):
    counts = split.count_interactions(*split_names).counts.tocoo()
    users, items = split.user_ids.take(counts.row), split.item_ids.take(counts.col)
    entries = zip(users.to_pylist(), items.to_pylist(), counts.data, strict=True)
    return {(user, item): count for user, item, count in entries}


@pytest.mark.parametrize(
    ("column", "min_rating", "values", "expected_count"),
    [
        ("quantity", None, [1, -1], 0),
        ("quantity", None, [0.1, 0.2, -0.3], 0),
        ("quantity", None, [3, -1], 1),
        ("quantity", None, [-1, 1], 1),
        ("quantity", None, [1, 1, -1], 1),
        ("quantity", None, [1, -5, 1], 1),
        ("rating", 4, [5, 5, 1], 0),
        ("rating", 4, [5, 1, 4], 1),
        ("rating", None, [5, 0], 0),
        ("clicked", None, [1, 0], 1),
        ("clicked", 1, [1, 0], 1),
    ],
)
def test_later_rows_cancel_earlier_rows(column, min_rating, values, expected_count):
    rows = [("u", "x", 10 + index, value) for index, value in enumerate(values)]
    split = load_with_options(make_log(BASE_ROWS + rows[::-1], column), min_rating=min_rating)
    assert count_rows(split, *SPLIT_NAMES).get(("u", "x"), 0) == expected_count
    assert (("u", "x") in get_pairs(split)) == (expected_count > 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("protocol", ["random", "user_time", "global_time"])
@pytest.mark.parametrize("keep_repeats", [False, True])
def test_row_counts_match_reference_stack_of_purchases(seed, protocol, keep_repeats):
    random = np.random.default_rng(seed)
    users, items = random.integers(9, size=(2, 300)).astype(str)
    log = make_log(zip(users, items, range(300), random.choice([-2, -1, 1, 2], 300), strict=True))
    stacks = defaultdict(list)
    for user, item, time, quantity in log.itertuples(index=False):
        stacks[user, item] += [time] * quantity
        del stacks[user, item][max(len(stacks[user, item]) + min(quantity, 0), 0) :]
    expected = Counter(pair for pair, times in stacks.items() for _ in set(times))
    split = load_with_options(
        log.sample(frac=1, random_state=0), split=protocol, keep_repeats=keep_repeats
    )
    assert count_rows(split, *SPLIT_NAMES) == expected
    assert count_rows(Split.from_arrays(split.to_arrays()), *SPLIT_NAMES) == expected


@pytest.mark.parametrize(
    ("purchase_time", "return_time", "expected_splits"),
    [(10, 10, []), (10, 110, ["train"]), (110, 210, ["valid"]), (210, 220, [])],
)
def test_return_cancels_only_rows_of_its_own_split(purchase_time, return_time, expected_splits):
    rows = [("u", "c", purchase_time, 1), ("u", "c", return_time, -1)]
    split = load_with_options(make_log(BASE_ROWS + rows), **DATES)
    assert [name for name in SPLIT_NAMES if ("u", "c") in get_pairs(split, name)] == expected_splits
    assert (("u", "c") in get_pairs(split, "dropped")) == (not expected_splits)
    assert ("u", "c") not in count_rows(split, *SPLIT_NAMES)


def test_return_in_test_file_leaves_train_file_unchanged(tmp_path):
    files = {
        "train": [("u", "a", 1, 1), ("u", "b", 2, 1), ("u", "b", 3, -1)],
        "valid": [("u", "c", 4, 1)],
        "test": [("u", "d", 5, 1), ("u", "a", 6, -1)],
    }
    for name, rows in files.items():
        make_log(rows).drop(columns="time").to_csv(tmp_path / f"{name}.csv", index=False)
    assert get_pairs(load_with_options(tmp_path), "train") == [("u", "a")]


def test_load_split_keeps_cancelled_rows_for_fingerprint_of_run_that_kept_them():
    purchases = [*BASE_ROWS, ("u", "b", 10, 1)]
    log, stored = (
        make_log([*purchases, ("u", "b", 11, -1)]),
        load_with_options(make_log(purchases)).fingerprint,
    )
    current = load_with_options(log).fingerprint
    assert current != stored
    for fingerprint in (stored, current):
        assert load_split(log, DataSettings(), fingerprint).fingerprint == fingerprint
