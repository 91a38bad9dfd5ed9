"""Path handling, signals and logger failures in `train`, `auto`, `compare` and `tune`."""

import json
import signal
import time
from pathlib import Path

import pytest

import arborec
from arborec.errors import Interrupted
from arborec.training.interrupts import handle_interrupts
from tests.run_helpers import format_flags
from tests.runs.test_resuming import ActionAtStep
from tests.wandb_files import read_records

MF_OPTIONS = {"backbone": "mf", "backbone.dim": 4, "epochs": 1}
OPTIONS_BY_COMMAND = {
    "train": {"baseline": "popularity"},
    "auto": {"minutes": 0.001},
    "compare": {"baselines": "popularity"},
    "tune": MF_OPTIONS | {"trials": 1},
}


@pytest.fixture(autouse=True)
def _use_temporary_directories(tmp_path, monkeypatch):
    for name in ("home", "cwd"):
        (tmp_path / name).mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "cwd")


def send_sigterm(*_, **__):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("function", OPTIONS_BY_COMMAND)
def test_entry_point_expands_home_and_accepts_url_characters(function, clicks_csv, tmp_path):
    name = "why?%20#a::b::c"
    (tmp_path / "home/flags.yaml").write_text("k: [5]")
    getattr(arborec, function)(
        clicks_csv, config="~/flags.yaml", out=f"~/{name}", **OPTIONS_BY_COMMAND[function]
    )
    if function in ("train", "auto"):
        assert getattr(arborec, function)(resume=f"~/{name}").folder == tmp_path / "home" / name
    assert {path.name for path in (tmp_path / "home").iterdir()} - {".cache"} == {
        "flags.yaml",
        name,
    }
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["a::b::c", "file:x$HOME"])
def test_train_resumes_and_logs_in_directory_named_like_url(clicks_csv, name):
    options = MF_OPTIONS | {"batch_size": 300, "logger": "tensorboard"}
    with pytest.raises(Interrupted):
        arborec.train(clicks_csv, out=name, callbacks=[ActionAtStep(2)], **options)
    assert arborec.train(resume=name).metrics["epochs"] == 1
    assert [path.name for path in Path().iterdir()] == [name]
    assert list(Path(name, "logs/tensorboard").glob("events.*"))


@pytest.mark.parametrize(
    ("name", "target", "hint"),
    [
        ("train", "training.run.load_run_split", "run the same command again"),
        ("train", "training.run.side_scores", "arborec train --resume a"),
        ("train", "module.ArborecModule.test_step", "arborec train --resume a"),
        ("auto", "studies.auto.run.load_run_split", "run the same command again"),
        ("auto", "studies.auto.stages.choose_weights", "arborec auto --resume a"),
    ],
)
def test_sigterm_outside_fit_logs_how_to_continue(
    run_cli, clicks_csv, monkeypatch, name, target, hint
):
    monkeypatch.setattr(f"arborec.{target}", send_sigterm)
    flags = format_flags(MF_OPTIONS if name == "train" else OPTIONS_BY_COMMAND[name])
    status, _, stderr = run_cli(name, "--data", clicks_csv, "--out", "a", *flags)
    assert status == 143 and hint in stderr and stderr.count("Stopped.") == 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_in_finalizer_is_delivered_again():
    finalized_class = type("Finalized", (), {"__del__": send_sigterm})
    with pytest.raises(Interrupted), handle_interrupts():
        finalized_class()
        for _ in range(500):
            time.sleep(0.01)


@pytest.mark.parametrize("name", ["train", "compare"])
def test_invalid_wandb_project_is_rejected_before_writing(run_cli, clicks_csv, name):
    flags = "--logger", "wandb", "--wandb.project", "team/project"
    status, _, stderr = run_cli(name, "--data", clicks_csv, "--out", "a", *flags)
    assert status == 2 and "--wandb.project" in stderr and not Path("a").exists()


def test_wandb_upload_failure_keeps_results(clicks_csv, monkeypatch, caplog):
    def raise_permission_error(*_, **__):
        raise PermissionError("staging")

    monkeypatch.setattr("wandb.Table", raise_permission_error)
    run = arborec.train(clicks_csv, logger="wandb", **MF_OPTIONS)
    assert json.loads((run.folder / "metrics.json").read_text()) == run.metrics
    assert (run.folder / "model").is_dir() and "uploading them failed" in caplog.text


def test_wandb_artifact_name_is_truncated(clicks_csv):
    data = clicks_csv.copy(Path(f"{'a' * 130}.csv"))
    run = arborec.train(data, baseline="popularity", logger="wandb", wandb={"artifact": True})
    (file,) = run.folder.glob("logs/wandb/offline-run-*/*.wandb")
    assert [len(artifact.name) for artifact in read_records(file, "artifact")] == [128]
