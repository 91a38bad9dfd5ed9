"""Property-based tests of splitting, export and ranking."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from samples import get_pairs, load_with_options

from arborec.datamodules.export import write_split
from arborec.datamodules.options import SPLIT_NAMES
from arborec.evaluation.topk import rank_top_k
from arborec.ids import convert_to_ids
from arborec.spreadsheet import escape_formulas, unescape_formulas

SPECIAL_TEXT = st.text("'=@+-\"\t\r\n\\ ,;:#.01aé\0\ufeff", min_size=1, max_size=4) | st.text(
    max_size=3
)
IDS = (SPECIAL_TEXT | st.sampled_from(["user", "item", "NA", "007"])).filter(
    lambda text: convert_to_ids(text).null_count == 0
)
EDGES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7), st.integers(0, 5)), max_size=60)
# One user with three items fills all three splits.
MINIMAL_ROWS = [(0, 0, 0), (0, 1, 0), (0, 2, 0)]


def make_table(rows):
    return pa.table(dict(zip(["user", "item", "time"], zip(*rows, strict=True), strict=False)))


@pytest.mark.parametrize("export_format", ["tsv", "adjacency"])
@given(rows=st.lists(st.tuples(IDS, IDS), max_size=12), keep_repeats=st.booleans())
@example(rows=[("=1", "a\rb"), ("'=1", "a\nb"), ("user", "item"), ("@", "1 2")], keep_repeats=False)
def test_export_round_trips_any_ids(export_format, rows, keep_repeats):
    rows = [*rows, *(("u", item) for item in "abc")]
    split = load_with_options(make_table(rows), keep_repeats=keep_repeats)
    with tempfile.TemporaryDirectory() as directory:
        write_split(split, Path(directory, "out"), export_format)
        reloaded = load_with_options(Path(directory, "out"), keep_repeats=keep_repeats)
    assert reloaded.fingerprint == split.fingerprint


@given(st.lists(SPECIAL_TEXT))
def test_cell_escaping_blocks_formulas_and_round_trips(texts):
    cells = escape_formulas(pa.array(texts, pa.string()))
    assert unescape_formulas(cells).to_pylist() == texts
    assert not any(cell.startswith(("=", "@")) for cell in cells.to_pylist())


@given(EDGES, st.sampled_from(["random", "random_80_20", "user_time", "leave_last"]), st.booleans())
def test_split_assigns_every_row_once_and_keeps_each_user_in_train(rows, protocol, keep_repeats):
    rows = rows + MINIMAL_ROWS
    split = load_with_options(make_table(rows), split=protocol, keep_repeats=keep_repeats)
    edges = [(str(user), str(item)) for user, item, _ in rows]
    assert Counter(get_pairs(split)) == Counter(edges if keep_repeats else set(edges))
    assert split.get_sizes()["users_not_in_train"] == 0
    assert (
        load_with_options(
            make_table(rows[::-1]), split=protocol, keep_repeats=keep_repeats
        ).fingerprint
        == split.fingerprint
    )


@pytest.mark.parametrize("keep_repeats", [False, True])
@pytest.mark.parametrize("seen", ["hidden", "candidates"])
@given(
    rows=EDGES,
    split_name=st.sampled_from(SPLIT_NAMES[1:]),
    seed_source=st.randoms(use_true_random=False),
)
def test_ranking_is_independent_of_held_out_rows(keep_repeats, seen, rows, split_name, seed_source):
    split = load_with_options(make_table(rows + MINIMAL_ROWS), keep_repeats=keep_repeats, seen=seen)
    fitted = split.merge_splits("train")
    rng = np.random.default_rng(seed_source.getrandbits(32))
    scores = rng.integers(3, size=fitted.shape).astype(np.float32)
    random_rows = type(fitted)(rng.integers(2, size=split.test.shape).astype(np.float32))
    changed = replace(
        split, **dict.fromkeys(SPLIT_NAMES[SPLIT_NAMES.index(split_name) :], random_rows)
    )

    users = np.arange(len(scores))
    original, perturbed = (s.build_held_out(split_name, fitted) for s in (split, changed))
    top_items, perturbed_top_items = (
        rank_top_k(scores.copy(), users, h.seen_mask, 8).items for h in (original, perturbed)
    )
    assert np.array_equal(top_items, perturbed_top_items)

    earlier = split.train + split.valid if split_name == "test" else split.train
    hidden = (earlier.toarray() > 0) & (seen == "hidden")
    for user in users:
        candidates = np.flatnonzero(~hidden[user, : fitted.shape[1]])
        assert sorted(item for item in top_items[user] if item >= 0) == candidates.tolist()
    assert np.array_equal(perturbed.targets.toarray(), (random_rows.toarray() > 0) & ~hidden)
