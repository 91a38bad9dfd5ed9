"""Runs of `auto` and `update`, which exist from format 2 on, still serve, resume and update."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import arborec
from arborec import Recommender

DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("format_*/auto"))


@pytest.fixture(autouse=True, params=DIRECTORIES, ids=lambda directory: directory.name)
def _copy_released_runs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("name", ["auto", "updated", "updated_auto", "ease"])
def test_recommender_returns_released_recommendations(name):
    recommender = Recommender.load(name)
    history = ["1.0", "2.0"] if name == "ease" else ["i1", "i3"]
    tables = {
        "recommend": recommender.recommend(k=3),
        "for_history": recommender.for_history(history, k=3),
        "similar": recommender.similar(history[0], k=3),
    }
    actual = {query: table["item"].to_pylist() for query, table in tables.items()}
    assert actual == read_json("lists.json")[name]


def test_auto_resumes_to_released_metrics():
    expected = read_json("auto/metrics.json")
    Path("auto/metrics.json").unlink()
    actual = arborec.auto(resume="auto").metrics
    assert actual["test"] == pytest.approx(expected["test"])
    assert actual["parts"] == expected["parts"]


def test_update_of_auto_run_adds_same_rows_as_released_update():
    actual = arborec.update("auto", "week_1.csv", out="next").metrics
    expected = read_json("updated_auto/update.json")
    # Unlike the released update, this one drops a pair whose latest rating is a new, low one.
    rows = pd.concat([pd.read_csv("orders.csv"), pd.read_csv("week_1.csv").assign(is_new=True)])
    by_pair = rows.sort_values("date").groupby(["user", "item"])
    latest = by_pair[["rating", "is_new"]].last()
    is_cancelled = latest.is_new.notna() & (latest.rating == 1) & (by_pair.rating.max() > 1)
    expected["counts"]["train"] -= is_cancelled.sum()
    assert (actual["added"], actual["counts"]) == (expected["added"], expected["counts"])


@pytest.mark.parametrize("name", ["updated", "updated_auto"])
def test_update_of_updated_run_applies_stored_rating_filter(name):
    ratings = [line.split(",")[2] for line in Path("week_2.csv").read_text().splitlines()[1:]]
    run = arborec.update(name, "week_2.csv", out="next")
    assert run.metrics["added"]["rows"] == len(ratings) - ratings.count("1")
    assert len(run.recommender.recommend("u0", k=3)) == 3
