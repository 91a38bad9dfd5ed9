"""Properties of the filters and splits, on seeded random data."""

from collections import Counter
from dataclasses import replace
from typing import get_args

import numpy as np
import pyarrow as pa
import pytest
from samples import format_csv, get_pairs, load_with_options, write_file

from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings, SplitProtocol
from arborec.datamodules.split import SPLIT_NAMES, Split

parametrize_seed = pytest.mark.parametrize("seed", range(6))
parametrize_protocol = pytest.mark.parametrize("protocol", get_args(SplitProtocol))


def generate_rows(seed, row_count=400):
    """Return long-tailed (user, item, time) rows, with repeated pairs and equal times."""
    random = np.random.default_rng(seed)
    user, item = ((size * random.random(row_count) ** 3).astype(int) for size in (50, 90))
    time = random.integers(60, size=row_count).tolist()
    return [(f"u{u}", f"i{i}", t) for u, i, t in zip(user, item, time, strict=True)]


def make_table(rows):
    return pa.table(dict(zip(["user", "item", "time"], zip(*rows, strict=True), strict=False)))


def compute_reference_core(edges, k):
    while True:
        degree = Counter(node for edge in edges for node in edge)
        kept = [edge for edge in edges if all(degree[node] >= k for node in edge)]
        if kept == edges:
            return sorted(kept)
        edges = kept


@parametrize_seed
@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_k_core_matches_reference_implementation(seed, k):
    rows = generate_rows(seed)
    edges = [row[:2] for row in rows]
    assert get_pairs(load_with_options(make_table(rows), core=k)) == compute_reference_core(
        list(set(edges)), k
    )
    assert get_pairs(
        load_with_options(make_table(rows), core=k, keep_repeats=True)
    ) == compute_reference_core(edges, k)


def test_k_core_removes_long_chain_of_low_degree_nodes():
    cycle = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")]
    chain = [("a", "i0")] + [(f"u{n}", f"i{n + step}") for n in range(300) for step in (0, 1)]
    assert get_pairs(load_with_options(make_table(cycle + chain), core=2)) == cycle


@parametrize_seed
@parametrize_protocol
def test_splits_are_disjoint_complete_and_indexed_in_order(seed, protocol):
    rows = generate_rows(seed)
    split = load_with_options(make_table(rows), split=protocol)
    assert get_pairs(split) == sorted({row[:2] for row in rows})
    for last in (1, 2, 3):
        known, seen = split.merge_splits(*SPLIT_NAMES[:last]), get_pairs(split, *SPLIT_NAMES[:last])
        assert known.nnz == len(seen)
        assert known.shape == tuple(len(set(ids)) for ids in zip(*seen, strict=True))
        assert known.dtype == np.float32 and known.has_canonical_format
    counts = split.get_sizes()
    missing_counts = (counts["users_not_in_train"], counts["items_not_in_train"])
    assert tuple(np.add(split.merge_splits("train").shape, missing_counts)) == split.train.shape


@parametrize_seed
@parametrize_protocol
@pytest.mark.parametrize("keep_repeats", [False, True])
def test_split_is_independent_of_row_order(seed, protocol, keep_repeats):
    rows = make_table(generate_rows(seed))
    shuffled = rows.take(np.random.default_rng(seed).permutation(len(rows)))
    expected, actual = (
        load_with_options(r, split=protocol, keep_repeats=keep_repeats) for r in (rows, shuffled)
    )
    assert expected.fingerprint == actual.fingerprint
    assert all(
        get_pairs(expected, split_name) == get_pairs(actual, split_name)
        for split_name in SPLIT_NAMES
    )


@pytest.mark.parametrize(
    ("protocol", "sizes"),
    [
        ("random", [(1, 0, 0), (1, 0, 1), (1, 1, 1), (17, 1, 1), (16, 2, 2), (29, 3, 3)]),
        ("user_time", [(1, 0, 0), (1, 0, 1), (1, 1, 1), (17, 1, 1), (16, 2, 2), (29, 3, 3)]),
        ("leave_last", [(1, 0, 0), (1, 0, 1), (1, 1, 1), (17, 1, 1), (18, 1, 1), (33, 1, 1)]),
        ("random_80_20", [(1, 0, 0), (1, 0, 1), (1, 1, 1), (14, 1, 4), (15, 1, 4), (26, 2, 7)]),
    ],
)
def test_protocol_gives_expected_split_sizes_per_user(protocol, sizes):
    rows = [(user, item, item) for user, size in enumerate(sizes) for item in range(sum(size))]
    split = load_with_options(make_table(rows), split=protocol)
    assert list(zip(*(getattr(split, p).sum(axis=1) for p in SPLIT_NAMES), strict=True)) == sizes


@parametrize_seed
@pytest.mark.parametrize("protocol", ["user_time", "leave_last", "global_time"])
def test_time_protocol_orders_splits_chronologically(seed, protocol):
    rows = generate_rows(seed)
    first = {row[:2]: row[2] for row in sorted(rows, reverse=True)}
    split = load_with_options(make_table(rows), split=protocol)
    events = [
        (pair, n)
        for n, split_name in enumerate(SPLIT_NAMES)
        for pair in get_pairs(split, split_name)
    ]
    if protocol == "global_time":
        assert len({(first[pair], n) for pair, n in events}) == len(set(first.values()))
        assert 0.8 <= split.train.nnz / len(first) < 0.85
    get_group = (lambda pair: "") if protocol == "global_time" else (lambda pair: pair[0])
    by_time = sorted((get_group(pair), first[pair], n) for pair, n in events)
    assert by_time == sorted(by_time, key=lambda event: (event[0], event[2]))


def test_random_protocol_holds_out_rows_uniformly():
    split = load_with_options(
        make_table([(user, item) for user in range(2000) for item in range(10)])
    )
    assert np.all(np.abs(split.test.sum(axis=0) - 200) < 50)


def test_fingerprint_depends_on_seed_and_ids_and_is_stable_across_config_round_trip():
    rows = generate_rows(0)
    settings = DataSettings(seed=1, core=2)
    split = load_split(make_table(rows), settings)
    restored = load_split(make_table(rows), DataSettings.parse(settings.to_flags()))
    assert restored.fingerprint == split.fingerprint
    assert load_with_options(make_table(rows), seed=2, core=2).fingerprint != split.fingerprint
    renamed = [(user.upper(), item) for user, item, _ in rows]
    assert load_split(make_table(renamed), settings).fingerprint != split.fingerprint


def test_keep_repeats_counts_rows_and_warns_about_overlap(caplog):
    split = load_with_options(make_table([("u", "i")] * 10), keep_repeats=True)
    assert [getattr(split, split_name)[0, 0] for split_name in SPLIT_NAMES] == [8, 1, 1]
    assert split.get_sizes()["train"] == 8 and split.get_sizes()["test_pairs_in_train"] == 1
    assert "1 of 1 test pairs" in caplog.text


def write_fixed_split(directory, **rows_by_split):
    for name, rows in rows_by_split.items():
        write_file(
            directory / f"{name}.csv", format_csv([("user", "item"), *(row[:2] for row in rows)])
        )
    return directory


@parametrize_seed
def test_fixed_split_train_and_valid_are_independent_of_test_rows(tmp_path, seed):
    train = generate_rows(seed)
    expected = load_with_options(
        write_fixed_split(tmp_path / "a", train=train, test=[("u0", "new")])
    )
    actual = load_with_options(
        write_fixed_split(tmp_path / "b", train=train, test=[("0", "0"), *generate_rows(99)])
    )
    for split_name in ("train", "valid"):
        assert get_pairs(expected, split_name) == get_pairs(actual, split_name)
        assert np.array_equal(
            expected.merge_splits(split_name).toarray(), actual.merge_splits(split_name).toarray()
        )
    sizes = Counter(user for user, _ in {row[:2] for row in train})
    expected_sizes = {user: max(size // 10, 1) for user, size in sizes.items() if size > 1}
    assert Counter(user for user, _ in get_pairs(expected, "valid")) == expected_sizes


def test_fixed_split_removes_overlap_with_warning(tmp_path, caplog):
    a, b, c = ("u", "a"), ("u", "b"), ("u", "c")
    split = load_with_options(
        write_fixed_split(tmp_path, train=[a, a], valid=[a, b], test=[a, b, c, c])
    )
    assert [get_pairs(split, split_name) for split_name in SPLIT_NAMES] == [[a], [b], [c]]
    assert [step.dropped for step in split.steps] == [0, 2, 3]
    assert "overlap: removed 3" in caplog.text


RATED_TABLE = pa.table(
    {
        "user": ["u", "u", "u", "u", "v", "v", "w"],
        "item": ["a", "b", "c", "a", "b", "c", "a"],
        "rating": [5, 1, 0, 2, 4, 4, 1],
        "title": ["Tea", None, "Jam", "Tea", None, "Jam", "Tea"],
    }
)


def test_dropped_matrix_holds_filtered_pairs_that_are_in_no_split():
    split = load_with_options(RATED_TABLE, min_rating=3)
    assert get_pairs(split, "dropped") == [("u", "b"), ("u", "c")]
    assert split.format_summary() == [
        "Dropped 1 of 7 rows: rating of 0 or less",
        "Dropped 3 of 6 rows: below --data.min_rating 3",
    ]


def test_split_round_trips_through_numeric_arrays():
    split = load_with_options(RATED_TABLE, min_rating=3, seen="candidates")
    arrays = split.to_arrays()
    assert all(array.dtype.kind in "biuf" for array in arrays.values())
    restored = Split.from_arrays(arrays)
    for name in ("fingerprint", "item_names", "sources", "steps", "seen_are_candidates"):
        assert getattr(restored, name) == getattr(split, name)
    assert get_pairs(restored, "dropped") == get_pairs(split, "dropped")


def test_has_fingerprint_accepts_ids_stored_as_floats():
    split = load_with_options(make_table([("9.0", "a"), ("10.0", "a")]))
    stored = replace(split, user_ids=pa.array(["9.0", "10.0"])).fingerprint
    assert stored != split.fingerprint and split.has_fingerprint(stored)
    assert not load_with_options(make_table([("9", "a"), ("11", "a")])).has_fingerprint(stored)
