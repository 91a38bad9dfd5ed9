"""Ids in queries, item filters, exclusions and output files."""

import pickle
import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import arborec
from arborec import Recommender
from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings
from arborec.errors import ArborecError
from arborec.files import hold_write_lock
from arborec.serving.scorers import DenseWeights, ItemScores
from arborec.serving.store import SavedModel


@pytest.fixture(scope="module")
def ratings():
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((40, 30)) < 0.6)
    return pd.DataFrame({"user": users, "item": items, "rating": rng.integers(1, 6, len(users))})


@pytest.fixture(scope="module")
def run(ratings, tmp_path_factory):
    flags = {"data.min_rating": 3, "baseline": "itemknn", "final": True}
    return arborec.train(ratings, out=tmp_path_factory.mktemp("run"), **flags)


def test_recommend_excludes_low_rated_items(run, ratings):
    actual = run.recommender.recommend(k=30).to_pandas().astype({"user": int, "item": int})
    assert len(actual) == 40 * 30 - len(ratings)
    assert actual.merge(ratings, on=["user", "item"]).empty


@pytest.mark.parametrize(
    "convert_id",
    [float, str, "{}.0".format, np.float32, torch.tensor, lambda n: pd.Series([n], dtype=float)],
)
def test_id_type_does_not_change_results(run, convert_id):
    recommender, top_item = run.recommender, int(run.recommender.recommend(7)["item"][0].as_py())
    for run_query in (
        lambda convert: recommender.recommend(convert(7), deny=convert(top_item)),
        lambda convert: recommender.recommend(7, allow=convert(top_item)),
        lambda convert: recommender.for_history(convert(top_item)),
        lambda convert: recommender.similar(convert(top_item)),
    ):
        assert run_query(convert_id).equals(run_query(int))
    assert (
        str(top_item) not in recommender.recommend(7, deny=convert_id(top_item))["item"].to_pylist()
    )


def test_allow_accepts_generator(run, caplog):
    actual = run.recommender.recommend(7, exclude="none", allow=(item for item in (3, "gone")))
    assert actual["item"].to_pylist() == ["3"] and "unknown item 'gone'" in caplog.text


@pytest.mark.parametrize(
    ("name", "read_file"),
    [
        ("a.CSV", pd.read_csv),
        ("a.csv.gz", pd.read_csv),
        ("a.tsv", pd.read_table),
        ("a.json", pd.read_json),
        ("a.jsonl.gz", lambda name: pd.read_json(name, lines=True)),
        ("a.parquet", pd.read_parquet),
    ],
)
def test_output_format_follows_file_suffix(run, run_cli, name, read_file):
    assert run_cli("recommend", run.folder, "--all", "--out", name)[0] == 0
    expected = run.recommender.recommend().to_pandas()
    pd.testing.assert_frame_equal(read_file(name).astype(float), expected.astype(float))


@pytest.mark.parametrize("name", ["a.xlsx", "a.gz", "a.parquet.gz", "a"])
def test_unknown_output_suffix_error_lists_valid_suffixes(run, run_cli, name):
    status, _, message = run_cli("recommend", run.folder, "--all", "--out", name)
    assert status == 2 and ".jsonl" in message and not list(Path().iterdir())


def test_recommend_fails_when_output_is_locked(run, run_cli):
    with hold_write_lock(Path("a.csv")):
        status, _, message = run_cli("recommend", run.folder, "--all", "--out", "a.csv")
    assert status == 2 and "being written" in message and not Path("a.csv").exists()


def test_long_request_logs_progress(run, run_cli, monkeypatch):
    assert run_cli("recommend", run.folder, "--all")[2] == ""
    monkeypatch.setattr("arborec.serving.recommender.get_query_batch_size", lambda items: 10)
    monkeypatch.setattr("arborec.serving.progress.monotonic", count(0, 30).__next__)
    log_lines = run_cli("recommend", run.folder, "--all")[2].splitlines()
    assert (len(log_lines), log_lines[0]) == (3, "10 of 40 lists, 1:30 left")


def build_recommender(split, scorers, name="itemknn"):
    return Recommender(SavedModel.from_split(split, ("train",), scorers[name]))


@pytest.fixture
def model_directory(split, scorers, tmp_path):
    build_recommender(split, scorers).model.write(tmp_path / "run/model")
    return tmp_path / "run"


def test_fallback_for_all_covers_users_and_items_that_are_only_held_out(caplog):
    rows = pd.DataFrame({"user": np.arange(100) // 5, "item": np.arange(100) % 7})
    rows = rows.assign(time=rows.index, item=rows["item"].where(rows.index < 99, 99))
    split = load_split(rows, DataSettings(split="global_time"))
    scorer = ItemScores(split.merge_splits("train").sum(axis=0))
    recommender = Recommender(SavedModel.from_split(split, ("train",), scorer))
    table = recommender.recommend(k=1, fallback=True).to_pandas()
    assert sorted(table.user.astype(int)) == list(range(20))
    assert list(table.source) == ["model"] * 16 + ["best-sellers"] * 4
    assert table.astype({"user": int, "item": int}).merge(rows, on=["user", "item"]).empty
    assert "99" in recommender.similar(k=1, fallback=True)["like"].to_pylist()
    assert len(recommender.recommend(k=1)) == 16 and "Skipped 4 user(s)" in caplog.text


def test_because_is_null_when_no_contribution_is_positive(split):
    item_ids = split.item_ids.to_pylist()
    weights = -np.ones((len(item_ids), len(item_ids)), np.float32)
    weights[0, 5] = 3
    recommender = build_recommender(split, {"dense": DenseWeights(weights)}, "dense")
    table = recommender.for_history(item_ids[:2], k=3, explain=True)
    assert table["because"].to_pylist() == [item_ids[0], None, None]


def test_default_exclude_follows_data_seen_setting(split, scorers, run_cli):
    recommender = build_recommender(replace(split, seen_are_candidates=True), scorers)
    assert recommender.recommend(k=90).equals(recommender.recommend(k=90, exclude="none"))
    assert len(recommender.recommend("u9", 90, history="i4")) == 90
    assert len(recommender.for_history("i4", 90)) == 90
    assert len(recommender.recommend("u9", 90, exclude="known")) < 90
    recommender.model.write(Path("model"))
    assert len(run_cli("recommend", "model", "--user", "u9", "-k", 90)[1].splitlines()) == 91


@pytest.mark.parametrize("parameter", ["allow", "deny", "history"])
@pytest.mark.parametrize(
    "value", ["i3,i4", "i3; i4", "i3 i4", "i3\nretired", '["i3"]', "['i3',", "'=1+1", "I3"]
)
def test_malformed_item_id_raises_error(split, scorers, parameter, value):
    with pytest.raises(ArborecError, match=f"{parameter}: unknown item .* resembles '(i3|=1)"):
        build_recommender(split, scorers).recommend("u9", **{parameter: ["i5", value]})


@pytest.mark.parametrize(
    ("value", "message"),
    [("018", "resembles '18'"), ('="18"', "resembles"), ("4.1E+12", "rounded")],
)
def test_deny_raises_error_on_id_altered_by_spreadsheet(run, value, message):
    with pytest.raises(ArborecError, match=message):
        run.recommender.recommend(7, deny=value)


def test_deny_skips_retired_items(split, scorers, caplog):
    recommender = build_recommender(split, scorers)
    table = recommender.recommend("u9", deny=["i999", "Retired, The", "i3,sequel", None])
    assert table.equals(recommender.recommend("u9")) and "'i999'" in caplog.text


@pytest.mark.parametrize("parameter", ["allow", "deny"])
@pytest.mark.parametrize("method", ["recommend", "buy_again", "similar"])
def test_dict_filter_applies_items_per_query(run, method, parameter):
    query = partial(getattr(run.recommender, method), k=3, fallback=True)
    items_by_query = {key: query(key)["item"].to_pylist()[:2] for key in (7, 8, "unknown")}
    query_ids = ["8", 9, "unknown", 7.0, 8]
    expected = pa.concat_tables(
        query(key, **{parameter: items_by_query.get(key)}) for key in (8, 9, "unknown", 7, 8)
    )
    actual = query(query_ids, **{parameter: items_by_query | {10: [1], "retired": [2]}})
    assert actual.equals(expected) and not actual.equals(query(query_ids))
    assert query(query_ids, **{parameter: {}}).equals(query(query_ids))


def test_dict_is_refused_as_history_or_with_item_keys(split, scorers):
    recommender = build_recommender(split, scorers)
    with pytest.raises(ArborecError, match="history is a dict; pass a list of item ids"):
        recommender.recommend("u9", history={"u9": ["i3"]})
    with pytest.raises(ArborecError, match="item ids 'i3' as keys"):
        recommender.recommend("u9", deny={"i3": "sold out"})


@pytest.mark.parametrize("name", ["embeddings", "blend", "wrmf"])
def test_recommender_is_picklable_after_queries(split, scorers, name):
    def run_queries(recommender):
        table = recommender.recommend(["u9", "unknown"], explain=True, fallback=True)
        return table, recommender.similar("i3"), recommender.buy_again("u9")

    recommender = build_recommender(split, scorers, name)
    expected = run_queries(recommender)
    assert run_queries(pickle.loads(pickle.dumps(recommender))) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--all --allow_file empty.txt",
        "--all --allow retired",
        "--all --allow i3 --deny i3",
        "--all --buy_again --allow retired",
        "--similar_all --allow retired",
        "--user_file empty.txt",
    ],
)
def test_empty_batch_result_fails_and_keeps_previous_file(model_directory, run_cli, flags):
    Path("empty.txt").touch()
    Path("a.csv").write_text("previous")
    for output_flags in ([], ["--out", "a.csv", "--replace"]):
        status, output, errors = run_cli(
            "recommend", model_directory, *flags.split(), *output_flags
        )
        assert (status, output) == (2, "") and "no recommendations" in errors
    assert Path("a.csv").read_text() == "previous"


def test_single_query_may_print_no_rows(model_directory, run_cli):
    status, output, _ = run_cli("recommend", model_directory, "--user", "u9", "--allow", "retired")
    assert (status, output) == (0, "user,rank,item,score,name\n")


def test_replace_refuses_run_files_and_input_files(run, run_cli):
    shutil.copytree(run.folder, "run")
    shutil.copytree("run/model", "copied_model")
    Path("link.json").symlink_to("run/metrics.json")
    Path("deny.csv").write_text("3\n")
    flags = "recommend", run.folder, "--all", "--deny_file", "deny.csv", "--replace", "--out"
    paths = [path for path in Path().rglob("*") if path.suffix in (".json", ".csv")]
    assert len(paths) >= 7
    for path in paths:
        content = path.read_bytes()
        status, _, errors = run_cli(*flags, path)
        assert (status, path.read_bytes()) == (2, content) and "choose another path" in errors
    for path in ("run/own.csv", "run/model/own.json", "metrics.json") * 2:
        assert run_cli(*flags, path)[0] == 0


def test_ids_may_start_with_a_dash(split, scorers, run_cli):
    user_ids = pa.array(["-Xq10", "-kq3", "-7", "--Yb", *split.user_ids.to_pylist()[4:]])
    build_recommender(replace(split, user_ids=user_ids), scorers).model.write(Path("model"))
    output = run_cli("recommend", "model", "--user", "-Xq10", "u9", "-kq3", "-7", "-k1")[1]
    assert [line.split(",")[0] for line in output.splitlines()[1:]] == [
        "'-Xq10",
        "u9",
        "'-kq3",
        "-7",
    ]
    assert "write --user=--Yb" in run_cli("recommend", "model", "--user", "--Yb")[2]
    assert run_cli("recommend", "model", "--user=--Yb")[0] == 0
    assert run_cli("recommend", "model", "--all", "--deny", "i3", "-n", "5")[0] == 2


@pytest.mark.parametrize("name", ["why?", "t%20x", "a::b", "s3:#[1]*"])
def test_paths_expand_home_and_are_not_urls(split, scorers, run_cli, monkeypatch, name):
    monkeypatch.setenv("HOME", str(home := Path("home").resolve()))
    build_recommender(split, scorers, "embeddings").model.write(home / name / "model")
    (home / name / f"{name}.txt").write_text("u9\n")
    directory = f"~/{name}"
    flags = "--user_file", f"{directory}/{name}.txt", "--out", f"{directory}/{name}.parquet"
    assert run_cli("recommend", directory, *flags)[0] == 0
    actual = pq.read_table(pa.BufferReader((home / name / f"{name}.parquet").read_bytes()))
    assert actual.equals(Recommender.load(directory).recommend("u9"))
    assert run_cli("evaluate", directory)[0] == 0
    assert run_cli("export", directory, "--out", f"{directory}/vectors")[0] == 0
    assert (home / name / "vectors/ids.json").is_file()
    assert list(Path().iterdir()) == [Path("home")]


@pytest.mark.parametrize("value", ["cafe\u0301", "cafÃ©"])
def test_deny_raises_error_on_id_in_other_encoding(value, tmp_path):
    table = pa.table({"user": [1, 1, 1, 2, 2, 2], "item": ["café", "a", "b", "a", "b", "c"]})
    recommender = arborec.train(table, baseline="popularity", out=tmp_path / "a").recommender
    with pytest.raises(ArborecError, match="resembles 'café'"):
        recommender.recommend(1, deny=value)
