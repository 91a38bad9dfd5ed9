"""Runs of each released format still open. `scripts/write_released_runs.py` wrote them."""

import json
import shutil
from pathlib import Path

import pytest

import arborec
from arborec import ArborecModule, Recommender, checkpoints
from tests.run_helpers import load_checkpoint, read_epoch_rows


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda f: f.name
)
def _copy_released_runs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("name", ["ntcf", "hrcf"])
def test_saved_model_returns_released_recommendations_and_metrics(name, run_cli, tmp_path):
    directory = tmp_path / "copy"
    recommender = Recommender.load(directory / name)
    tables = {
        "recommend": recommender.recommend(k=3),
        "for_history": recommender.for_history(["1.0", "2.0"], k=3),
        "similar": recommender.similar("1.0", k=3),
    }
    actual = {query: table["item"].to_pylist() for query, table in tables.items()}
    assert actual == read_json(directory / "lists.json")[name]
    scores = json.loads(run_cli("evaluate", directory / name, "--json")[1])
    assert scores["test"] == pytest.approx(read_json(directory / name / "metrics.json")["test"])
    assert run_cli("report", directory / name)[0] == 0


@pytest.mark.parametrize(("name", "file"), [("ntcf", "best"), ("hrcf", "final")])
def test_checkpoint_loads_without_data_and_returns_released_recommendations(name, file):
    Path("clicks.csv").unlink()
    module = ArborecModule.load_from_checkpoint(f"{name}/checkpoints/{file}.ckpt")
    actual = module.recommender().recommend(k=3)["item"].to_pylist()
    assert actual == read_json("lists.json")[name]["recommend"]


def test_run_resumed_within_epoch_matches_uninterrupted_run():
    run = arborec.train(resume="stopped")
    assert run.metrics["test"] == pytest.approx(read_json("ntcf/metrics.json")["test"])
    for actual, expected in zip(read_epoch_rows("stopped"), read_epoch_rows("ntcf"), strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert load_checkpoint("stopped", "best")["arborec_format"] == checkpoints.FORMAT_VERSION


def test_finished_run_resumes_with_final_fit():
    expected = read_json("ntcf/metrics.json")
    run = arborec.train(resume="ntcf", final=True)
    assert run.metrics["test"] == pytest.approx(expected["test"])
    assert run.recommender.model.fitted_on == ("train", "valid", "test")


def test_update_adds_rows_to_a_trained_run():
    Path("new.csv").write_text("user,item\n000,new\nnew,1\n")
    run = arborec.update("ntcf", "new.csv", out="next")
    assert run.metrics["added"] == {"rows": 2, "users": 1, "items": 1, "held": 0}
    assert len(run.recommender.recommend("new", k=3)) == 3


def test_released_config_reproduces_test_metrics():
    run = arborec.train(config="ntcf/config.yaml")
    assert run.metrics["test"] == pytest.approx(read_json("ntcf/metrics.json")["test"])
    assert arborec.train(config="ease/config.yaml").metrics["test"]["recall@20"] > 0
