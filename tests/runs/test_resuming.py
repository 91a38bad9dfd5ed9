import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from torch.testing import assert_close

import arborec
from arborec.errors import ArborecError, Interrupted
from tests.run_helpers import (
    REPOSITORY_ROOT,
    SMALL_RUN_OPTIONS,
    drop_timings,
    format_flags,
    load_checkpoint,
    read_epoch_rows,
    start_python,
    wait_for_exit,
)

STEPS_PER_EPOCH = 4


class ActionAtStep(Callback):
    """Calls `action` before the given step of a run, counted from 1 across all of its fits."""

    def __init__(self, step, action=lambda module: signal.raise_signal(signal.SIGTERM)):
        self.remaining_steps, self.action = step, action

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.remaining_steps -= 1
        if self.remaining_steps == 0:
            self.action(module)


def assert_same_run(expected, actual):
    assert drop_timings(expected.metrics) == drop_timings(actual.metrics)
    assert read_epoch_rows(expected.folder) == read_epoch_rows(actual.folder)
    for file in (expected.folder / "checkpoints").glob("*.ckpt"):
        expected_checkpoint, actual_checkpoint = (
            load_checkpoint(run.folder, file.stem) for run in (expected, actual)
        )
        assert_close(
            expected_checkpoint["state_dict"], actual_checkpoint["state_dict"], rtol=0, atol=0
        )
    models = [
        {f.name: f.read_bytes() for f in run.folder.glob("model/*")} for run in (expected, actual)
    ]
    assert models[0] and models[0] == models[1]


@pytest.mark.parametrize(("backbone", "ssl"), [("ntcf", "simgcl"), ("hrcf", "recdcl")])
@pytest.mark.parametrize("step", [3 * STEPS_PER_EPOCH, 10, 6 * STEPS_PER_EPOCH, 26])
def test_resumed_run_is_bitwise_identical(train_small_model, backbone, ssl, step):
    """The signal arrives after three epochs, within one, after the last, and within the refit."""
    flags = {"backbone": backbone, "ssl": ssl, "refit": True}
    uninterrupted = train_small_model(**flags)
    assert load_checkpoint(uninterrupted.folder)["global_step"] == 6 * STEPS_PER_EPOCH
    with pytest.raises(Interrupted):
        train_small_model(**flags, out="stopped", callbacks=[ActionAtStep(step)])
    assert not Path("stopped/metrics.json").exists()
    torch.manual_seed(99)
    assert_same_run(uninterrupted, arborec.train(resume="stopped"))


@pytest.mark.parametrize("anneal", [False, True])
def test_early_stopping_state_survives_repeated_interruptions(train_small_model, anneal):
    flags = {"backbone": "mf", "lr": 1.0, "epochs": 40, "patience": 3, "min_epochs": 1}
    flags |= {"anneal": anneal, "validate_every": 2}
    uninterrupted = train_small_model(**flags)
    assert uninterrupted.metrics["epochs"] < 40
    with pytest.raises(Interrupted):
        train_small_model(**flags, out="stopped", callbacks=[ActionAtStep(3)])
    while True:
        try:
            resumed = arborec.train(resume="stopped", callbacks=[ActionAtStep(5)])
            break
        except Interrupted:
            continue
    assert_same_run(uninterrupted, resumed)


@pytest.mark.parametrize("out", ["lgcn::v2", "a::b::c", "data:1", "httpd"])
def test_output_directory_is_not_parsed_as_url(train_small_model, monkeypatch, out):
    # Under SLURM, Lightning also searches its root directory for checkpoints.
    monkeypatch.setenv("SLURM_NTASKS", "1")
    with pytest.raises(Interrupted):
        train_small_model(
            backbone="mf", epochs=2, out=out, callbacks=[ActionAtStep(STEPS_PER_EPOCH)]
        )
    arborec.train(resume=out)
    assert [row["epoch"] for row in read_epoch_rows(out)] == [1, 2]
    assert [path.name for path in Path.cwd().iterdir()] == [out]


def test_sigint_saves_checkpoint_prints_resume_command_and_exits_130(clicks_csv, tmp_path):
    flags = SMALL_RUN_OPTIONS | {
        "data": clicks_csv,
        "epochs": 10**5,
        "patience": None,
        "out": "my run",
    }
    process = start_python(REPOSITORY_ROOT / "train.py", *format_flags(flags), cwd=tmp_path)
    while not (tmp_path / "my run/checkpoints/last.ckpt").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    _, stderr = wait_for_exit(process, expected_status=130)
    assert stderr.endswith("Stopped. To continue: arborec train --resume 'my run'\n")
    assert load_checkpoint(tmp_path / "my run")["arborec_format"] == 2


def test_failed_checkpoint_write_preserves_previous_checkpoint(train_small_model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(module):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(OSError, match="too large"):
            train_small_model(out="a", callbacks=[ActionAtStep(9, limit_file_size)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.name for file in Path("a/checkpoints").iterdir()] == ["last.ckpt"]
    assert load_checkpoint("a")["global_step"] == 8
    assert_same_run(train_small_model(), arborec.train(resume="a"))


def test_non_finite_loss_raises_with_term_name_and_is_not_saved(train_small_model):
    def inject_inf_loss(module):
        module.model.objective.weight = float("inf")

    with pytest.raises(ArborecError, match="'simgcl' became inf in epoch 3"):
        train_small_model(ssl="simgcl", out="a", callbacks=[ActionAtStep(10, inject_inf_loss)])
    saved = load_checkpoint("a")
    assert saved["global_step"] == 8
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())
    assert not Path("a/model").exists()


def test_resume_rejects_changed_options_changed_data_and_invalid_checkpoints(
    train_small_model, clicks_csv
):
    Path("own.csv").write_bytes(clicks_csv.read_bytes())
    train_small_model(data="own.csv", out="a", epochs=1)
    with pytest.raises(ArborecError, match="already exists"):
        train_small_model(out="a")
    with pytest.raises(ArborecError, match="--lr cannot change"):
        arborec.train(resume="a", lr=0.5)
    for content, message in (
        (b"PK", "damaged"),
        ({"arborec_format": 3}, "newer"),
        (ActionAtStep, "damaged"),
    ):
        path = Path("a/checkpoints/last.ckpt")
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(ArborecError, match=message):
            arborec.train(resume="a")
    Path("own.csv").write_bytes(clicks_csv.read_bytes() + b"late,i3,Item 3\n")
    with pytest.raises(ArborecError, match="data has changed"):
        arborec.train(resume="a")
