from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import arborec
from arborec.errors import Interrupted
from tests.run_helpers import (
    REPOSITORY_ROOT,
    SMALL_RUN_OPTIONS,
    format_flags,
    read_epoch_rows,
    start_python,
    wait_for_exit,
)
from tests.runs.test_resuming import ActionAtStep
from tests.wandb_files import decode_items, read_history, read_records


def test_wandb_logs_config_metrics_charts_and_model(train_small_model):
    run = train_small_model(backbone="hrcf", ssl="nlgcl", logger="wandb", wandb={"artifact": True})
    (file,) = run.folder.glob("logs/wandb/offline-run-*/*.wandb")
    run_record = read_records(file, "run")[0]
    assert (run_record.display_name, run_record.run_group) == (
        "hrcf-nlgcl-clicks-seed0",
        "hrcf-nlgcl-clicks",
    )
    assert run.config.items() <= decode_items(run_record.config.update).items()
    rows = read_history(file)
    validations, trainings = ([r for r in rows if name in r] for name in ("valid/ndcg@20", "loss"))
    for csv_row, valid, train in zip(
        read_epoch_rows(run.folder), validations, trainings, strict=True
    ):
        wandb_row = valid | train
        assert valid["epoch"] == train["epoch"]
        assert csv_row.items() <= wandb_row.items() and wandb_row["triples_per_second"] > 0
    last_values = {key: value for row in rows for key, value in row.items()}
    assert last_values["test/recall@20"] == run.metrics["test"]["recall@20"]
    assert last_values["best/ndcg@20"] == run.metrics["valid"]["ndcg@20"]
    for chart in ("curvature", "depth", "dirichlet_energy", "radius"):
        assert any(key.startswith(f"diagnostics/{chart}") for key in last_values)
    (model,) = (artifact for artifact in read_records(file, "artifact") if artifact.type == "model")
    assert "model.json" in [entry.path for entry in model.manifest.contents]


def test_wandb_id_is_kept_on_resume_and_differs_between_runs(train_small_model):
    with pytest.raises(Interrupted):
        train_small_model(logger="wandb", out="a", callbacks=[ActionAtStep(12)])
    arborec.train(resume="a")
    train_small_model(logger="wandb", out="b", epochs=1)
    ids = [
        {file.name for file in Path(run).glob("logs/wandb/offline-run-*/*.wandb")} for run in "ab"
    ]
    assert len(ids[0]) == len(ids[1]) == 1 and ids[0] != ids[1]


def test_wandb_logs_offline_with_sync_command_without_login(clicks_csv, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    flags = format_flags(SMALL_RUN_OPTIONS | {"data": clicks_csv, "logger": "wandb", "out": "a"})
    _, err = wait_for_exit(start_python(REPOSITORY_ROOT / "train.py", *flags, cwd=tmp_path))
    (offline_directory,) = tmp_path.glob("a/logs/wandb/offline-run-*")
    assert f"wandb sync {offline_directory.relative_to(tmp_path)}" in err.replace(
        f"{tmp_path}/", ""
    )


def test_wandb_is_not_started_by_default(train_small_model, monkeypatch):
    monkeypatch.delattr("wandb.init")
    monkeypatch.delattr("wandb.setup")
    assert [file.name for file in (train_small_model().folder / "logs").iterdir()] == [
        "metrics.csv"
    ]


def test_tensorboard_logs_loss_of_each_epoch(train_small_model):
    run = train_small_model(logger="tensorboard")
    events = EventAccumulator(str(run.folder / "logs/tensorboard")).Reload()
    expected = [row["loss/bpr"] for row in read_epoch_rows(run.folder)]
    assert [event.value for event in events.Scalars("loss/bpr")] == pytest.approx(expected)
