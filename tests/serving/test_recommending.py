import csv
import io
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import faiss
import numpy as np
import pandas as pd
import pytest
import pytrec_eval

import arborec
from arborec import Recommender
from arborec.datamodules.load import load_split
from arborec.errors import ArborecError
from tests.data.samples import get_pairs
from tests.run_helpers import SMALL_RUN_OPTIONS, start_python, wait_for_exit

OPTIONS_BY_GEOMETRY = {
    "dot": {"backbone": "ntcf"},
    "cosine": {"backbone": "lightgcn", "loss": "softmax"},
    "lorentz": {"backbone": "hrcf", "backbone.layers": 2},
}


@pytest.fixture(scope="module", params=OPTIONS_BY_GEOMETRY)
def run(request, clicks_csv, tmp_path_factory):
    flags = (
        SMALL_RUN_OPTIONS
        | {"epochs": 25, "validate_every": 25}
        | OPTIONS_BY_GEOMETRY[request.param]
    )
    run = arborec.train(clicks_csv, out=tmp_path_factory.mktemp("run"), **flags)
    assert run.recommender.model.scorer.geometry == request.param
    return run


def group_items_by_query(table, key="user"):
    return table.to_pandas().groupby(key, sort=False)["item"].agg(list).to_dict()


def get_planted_group(item):
    return {"=1+1": 0, 'a,"b"': 1}[item] if item[0] != "i" else int(item[1:]) % 6


def test_recommendations_reproduce_test_metrics_under_trec_eval(run, clicks_csv, run_cli):
    run_cli("recommend", run.folder, "--all", "--exclude", "fitted", "-k", 20, "--out", "a.parquet")
    relevance, ranking = {}, {}
    for user, item in get_pairs(load_split(clicks_csv), "test"):
        relevance.setdefault(user, {})[item] = 1
    for row in pd.read_parquet("a.parquet").itertuples():
        ranking.setdefault(row.user, {})[row.item] = -float(row.rank)
    measures = {"recall@20": "recall_20", "ndcg@20": "ndcg_cut_20", "ndcg@10": "ndcg_cut_10"}
    expected = pytrec_eval.RelevanceEvaluator(relevance, set(measures.values())).evaluate(ranking)
    for name, measure in measures.items():
        assert np.mean([s[measure] for s in expected.values()]) == pytest.approx(
            run.metrics["test"][name]
        )


def test_multithreaded_recommendations_match_single_user_queries(run):
    recommender = run.recommender
    users = np.random.default_rng(0).choice(recommender.model.users["id"].to_pylist(), 40_000)
    with patch("arborec.threads._SCORES_PER_JOB", 1):
        batched = recommender.recommend(users, k=1)
    expected = {user: recommender.recommend(user, k=1)["item"][0].as_py() for user in set(users)}
    assert batched["user"].to_pylist() == list(users)
    assert batched["item"].to_pylist() == [expected[user] for user in users]


def test_faiss_search_over_export_matches_recommendations(run, run_cli):
    run_cli("export", run.folder, "--out", "vectors")
    ids, items = json.loads(Path("vectors/ids.json").read_text()), np.load("vectors/items.npy")
    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    scores, neighbour_indices = index.search(np.load("vectors/users.npy"), 6)
    actual = group_items_by_query(run.recommender.recommend(k=5, exclude="none"))
    # Rounding errors can reorder nearly equal scores.
    is_unambiguous = -np.diff(scores).max(axis=1) > 1e-6 * np.abs(scores).max(axis=1)
    assert list(actual) == ids["users"] and is_unambiguous.mean() > 0.9
    is_equal = np.array(list(actual.values())) == np.array(ids["items"])[neighbour_indices[:, :5]]
    assert is_equal[is_unambiguous].all()
    assert "already exists" in run_cli("export", run.folder, "--out", "vectors")[2]


def test_recommend_excludes_seen_items_without_padding(run, clicks_csv):
    all_pairs = get_pairs(load_split(clicks_csv))
    catalogue = {item for _, item in all_pairs}
    for user, items in group_items_by_query(
        run.recommender.recommend(["007", 7, "NA"], k=1000)
    ).items():
        assert sorted(items) == sorted(catalogue - {i for u, i in all_pairs if u == user})


def test_allow_and_deny_filter_recommendations(run, caplog):
    recommend = run.recommender.recommend
    first, second, third = recommend("u9", 3)["item"].to_pylist()
    assert group_items_by_query(recommend("u9", 2, deny=first)) == {"u9": [second, third]}
    assert group_items_by_query(
        recommend("u9", allow=[third, first, second, "gone"], deny=[second])
    ) == {"u9": [first, third]}
    assert "unknown item 'gone'" in caplog.text
    assert len(recommend("u9", allow=[])) == len(recommend([])) == 0


def test_history_and_similar_queries_return_planted_group(run):
    history = ["i3", "i9", "i15", "i21"]
    items = run.recommender.for_history(history, k=6)["item"].to_pylist()
    assert {get_planted_group(item) for item in items} == {3} and not set(items) & set(history)
    similar = run.recommender.similar("i4", k=5).to_pydict()
    assert {get_planted_group(item) for item in similar["item"]} == {4} and "i4" not in similar[
        "item"
    ]
    assert all(score <= 1 for score in similar["score"])


def test_csv_output_preserves_ids_as_text(run, run_cli):
    Path("items.txt").write_text(
        'item_id\r\n=1+1\r\n\r\n"a,""b"""\r\n', encoding="utf-16", newline=""
    )
    flags = "--user", "007", "--exclude", "none", "--allow_file", "items.txt"
    status, out, _ = run_cli("recommend", run.folder, *flags)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert (status, list(rows[0])) == (0, ["user", "rank", "item", "score", "name"])
    actual = {(row["user"], row["item"], row["name"]) for row in rows}
    assert actual == {("007", "'=1+1", "Item 0"), ("007", 'a,"b"', "Item 1")}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--user 07", "unknown user '07'"),
        ("--similar nope", "unknown item 'nope'"),
        ("--history nope", "no item that the model knows"),
        ("--all -k 0", "at least 1"),
        ("--all --out .", "already exists"),
        ("--all --out no/a.csv", "does not exist"),
        ("--all --deny_file none.txt", "none.txt"),
        ("", "one of the arguments"),
    ],
)
def test_invalid_request_prints_error_and_no_output(run, run_cli, flags, message):
    status, out, err = run_cli("recommend", run.folder, *flags.split())
    assert (status, out) == (2, "")
    assert message in err


def test_recommend_needs_only_model_directory_and_no_slow_imports(
    train_small_model, clicks_csv, tmp_path
):
    shutil.copy(clicks_csv, "copy.csv")
    run = train_small_model(data="copy.csv")
    shutil.move(run.folder / "model", "model_copy")
    shutil.rmtree("runs")
    Path("copy.csv").unlink()
    code = """import sys; from arborec.cli import main; main()
assert not {"torch", "pandas", "pydantic", "numba", "filelock"} & set(sys.modules)"""
    out, _ = wait_for_exit(
        start_python("-c", code, "recommend", "model_copy", "--user", "007", "7", "NA", "-k", 1)
    )
    assert [line.split(",")[0] for line in out.splitlines()] == ["user", "007", "7", "NA"]


def test_load_error_names_truncated_or_foreign_file(run, tmp_path):
    for name in [file.name for file in (run.folder / "model").iterdir()]:
        copy = shutil.copytree(run.folder / "model", tmp_path / name)
        (copy / name).write_bytes((copy / name).read_bytes()[:-20])
        with pytest.raises(ArborecError, match=f"{name} is (damaged|missing, truncated)"):
            Recommender.load(copy)
    for header, message in (('{"arborec_format": 3}', "newer"), ("[]", "not Arborec's")):
        (copy / "model.json").write_text(header)
        with pytest.raises(ArborecError, match=message):
            Recommender.load(copy)
    with pytest.raises(ArborecError, match="holds no Arborec model"):
        Recommender.load(tmp_path)
    (tmp_path / "metrics.json").touch()
    with pytest.raises(ArborecError, match="trained baselines"):
        Recommender.load(tmp_path)


def test_final_fit_covers_all_rows_and_keeps_test_metrics(train_small_model, clicks_csv, run_cli):
    run_cli("data", clicks_csv, "--out", "split")
    with Path("split/test.tsv").open("a") as file:
        file.write("late\tnovelty\n")
    base_run, final_run = (
        train_small_model(data="split"),
        train_small_model(data="split", final=True),
    )
    assert len(pd.read_csv(final_run.folder / "logs/final.csv")) == final_run.metrics["best_epoch"]
    assert (
        "novelty"
        in final_run.recommender.recommend("late", 999, exclude="none")["item"].to_pylist()
    )
    assert "novelty" not in base_run.recommender.recommend("u9", 999)["item"].to_pylist()
    reevaluated = json.loads(run_cli("evaluate", final_run.folder, "--json")[1])
    assert reevaluated["test"] == final_run.metrics["test"] == base_run.metrics["test"]
    assert "fitted on its test rows" in run_cli("evaluate", final_run.folder / "model")[2]


def test_dataframe_and_file_give_equal_recommendations(train_small_model, clicks_csv):
    frame = pd.read_csv(clicks_csv, dtype=str, keep_default_na=False)
    from_frame, from_file = (
        train_small_model(data=source).recommender for source in (frame, clicks_csv)
    )
    assert from_frame.recommend("007").equals(from_file.recommend("007"))
