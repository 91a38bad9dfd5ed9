from itertools import count
from pathlib import Path

import optuna
import pytest
import yaml

import arborec
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.studies.tune import TuneSettings, _HyperparameterSearch
from tests.run_helpers import SMALL_RUN_OPTIONS, format_flags


@pytest.fixture
def run_tune(run_cli, clicks_csv):
    return lambda *flags: run_cli(
        "tune", *format_flags(SMALL_RUN_OPTIONS | {"data": clicks_csv, "out": "s"}), *flags
    )


def load_trials(label, out="s"):
    return optuna.load_study(
        study_name=label, storage=f"sqlite:///{Path(out).resolve()}/trials.db"
    ).trials


def test_tune_resumes_with_equal_budgets_and_writes_usable_configs(run_tune, run_cli):
    flags = "--backbones", "mf", "lightgcn", "--backbone.layers", 2, "--trials"
    run_tune(*flags, 2)
    status, _, err = run_tune(*flags, 4)
    assert (status, err.count(", trial ")) == (0, 4)
    assert len(load_trials("mf")) == len(load_trials("lightgcn")) == 4
    assert all("backbone.layers" not in trial.params for trial in load_trials("lightgcn"))
    assert len({trial.params.get("lr") for trial in load_trials("mf")}) == 4

    assert yaml.safe_load(Path("s/lightgcn.yaml").read_text())["backbone.layers"] == 2
    best = max(trial.value for trial in load_trials("lightgcn"))
    assert arborec.train(config="s/lightgcn.yaml").metrics["valid"]["ndcg@20"] == best
    for name in ("compare", "mf"):
        status, _, err = run_cli("compare", "--config", f"s/{name}.yaml", "--out", name)
        assert status == 0, err
    assert "difference from mf" in Path("compare/table.md").read_text()
    assert "other data or flags" in run_tune(*flags, 5, "--epochs", 2)[2]


def test_tune_logs_progress_of_long_trial(run_tune, monkeypatch):
    monkeypatch.setattr("arborec.callbacks.progress.monotonic", count(1, 11).__next__)
    assert (
        "trial 1 of 1  epoch 1/2" in run_tune("--backbones", "mf", "--trials", 1, "--epochs", 2)[2]
    )


def test_tune_scores_do_not_depend_on_test_rows(run_tune, run_cli, clicks_csv):
    run_cli("data", clicks_csv, "--out", "split")
    run_tune("--backbones", "mf", "--data", "split", "--trials", 3)
    Path("split/test.tsv").write_text("user\titem\nu5\tnovelty\n")
    run_tune("--backbones", "mf", "--data", "split", "--trials", 3, "--out", "again")
    assert [t.value for t in load_trials("mf")] == [t.value for t in load_trials("mf", "again")]


def test_tune_prunes_low_scoring_trials(run_tune):
    run_tune("--backbones", "mf", "--trials", 14, "--epochs", 10)
    states = [trial.state for trial in load_trials("mf")]
    assert optuna.trial.TrialState.PRUNED in states
    assert yaml.safe_load(Path("s/mf.yaml").read_text())["backbone"] == "mf"


@pytest.mark.parametrize(
    "typed_flags",
    [{"backbone": name} for name in BUILT_IN_CLASSES["backbone"]]
    + [{"ssl": name} for name in BUILT_IN_CLASSES["ssl"]]
    + [{"baseline": "neumf"}, {"baseline": "ultragcn"}, {"loss": "softmax"}],
    ids=str,
)
def test_search_space_values_are_valid_options(typed_flags, clicks_csv):
    search = _HyperparameterSearch(typed_flags, InteractionDataModule(clicks_csv), TuneSettings())
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    options = {
        key: search._suggest_value(trial, key, values)
        for key, values in search.get_search_space().items()
    }
    assert "lr" in options and options.items() <= search._resolve_config(options).to_flags().items()


def test_compare_reads_tuned_data_files_as_one_data_set(clicks_csv, tmp_path):
    header, *rows = clicks_csv.read_text().splitlines(keepends=True)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for index, path in enumerate(paths):
        path.write_text("".join([header, *rows[index::2]]))
    arborec.tune(paths, backbones=["mf"], trials=1, epochs=1, out=tmp_path / "search")
    config = tmp_path / "search/compare.yaml"
    (row,) = arborec.compare(config=config, baselines=[], out=tmp_path / "table").rows
    counts = row.metrics[0]["data"]
    assert counts["train"] + counts["valid"] + counts["test"] == len(rows)
