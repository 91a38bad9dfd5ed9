import gc
import json
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer
from torch.testing import assert_close

import arborec
from arborec.backbones import LightGCN
from arborec.config.run import RunConfig
from arborec.datamodules.published import Grocery
from arborec.graph import Graph
from arborec.losses import BPR
from arborec.model import Model
from arborec.module import ArborecModule
from arborec.schedule import LRSchedule
from arborec.ssl import SimGCL
from arborec.testing import generate_planted_graph
from arborec.training.diagnostics import dirichlet_energy
from tests.graphs import make_random_graph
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


def test_train_script_accepts_sweep_flags_and_logs_only_progress(clicks_csv, tmp_path):
    sweep = yaml.safe_load((REPOSITORY_ROOT / "experiments/ntcf_sweep.yaml").read_text())
    point = {name: p.get("value") or p["values"][0] for name, p in sweep["parameters"].items()}
    point |= {"refit": True, "backbone.max_depth": None, "k": [10, 20], "metrics": ["map"]}
    point |= SMALL_RUN_OPTIONS | {
        "data": clicks_csv,
        "logger": "csv",
        "ssl": "simgcl",
        "anneal": False,
    }
    out, err = wait_for_exit(
        start_python(REPOSITORY_ROOT / sweep["program"], *format_flags(point), cwd=tmp_path)
    )
    assert [line.split()[0] for line in err.splitlines()] == ["120", "train", "refit"]
    assert "recall@20" in out and "runs/ntcf-simgcl-clicks" in out

    run_directory = tmp_path / "runs/ntcf-simgcl-clicks"
    config = yaml.safe_load((run_directory / "config.yaml").read_text())
    assert {key: config[key] for key in point} == point | {"data": str(clicks_csv)}
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert {"users", "items", "train", "valid", "test"} <= metrics["data"].keys()
    assert all(metrics["seconds"][name] > 0 for name in ("step", "fit", "test", "total"))
    assert {"loss/bpr", "loss/simgcl", "loss/penalty"} <= read_epoch_rows(run_directory)[0].keys()
    assert sweep["metric"]["name"].removeprefix("best/") in metrics["valid"]


def test_run_config_repeats_run_in_new_directory(train_small_model):
    first = train_small_model(ssl="simgcl")
    repeated = arborec.train(config=first.folder / "config.yaml")
    assert repeated.folder == Path(f"{first.folder}-2")
    assert drop_timings(repeated.metrics) == drop_timings(first.metrics)
    assert train_small_model(ssl="simgcl", seed=1).metrics["test"] != first.metrics["test"]
    assert first.metrics["fingerprint"] == repeated.metrics["fingerprint"]


def test_flags_override_config_file_which_overrides_recipe(train_small_model):
    Path("c.yaml").write_text("recipe: paper\nlr: 1e-4\nbackbone: {name: hrcf, dim: 8}\nseed: 4")
    config = train_small_model(config="c.yaml", seed=5).config
    names = "backbone.reg", "loss.margin", "lr", "backbone.dim", "seed"
    assert [config[name] for name in names] == [25, 0.15, 1e-4, 8, 5]


def test_train_tests_best_epoch_and_keeps_monitor_when_k_changes(train_small_model, run_cli):
    run = train_small_model(
        backbone="mf", lr=1.0, k=[3], epochs=12, anneal=False, patience=2, min_epochs=1
    )
    scores = [row["valid/ndcg@20"] for row in read_epoch_rows(run.folder)]
    assert run.metrics["best_epoch"] == np.argmax(scores) + 1 == len(scores) - 3
    repeated = json.loads(run_cli("evaluate", run.folder, "-k", 3, 20, "--json")[1])
    assert repeated == {split_name: run.metrics[split_name] for split_name in ("valid", "test")}


def test_early_stopping_starts_lr_decay_and_refit_replays_schedule(train_small_model):
    run = train_small_model(backbone="mf", lr=1.0, epochs=100, patience=3, min_epochs=8, refit=True)
    learning_rates = [row["lr"] for row in read_epoch_rows(run.folder)]
    constant_epochs = learning_rates.count(1.0)
    assert (
        8 <= constant_epochs < 50 and len(learning_rates) == constant_epochs + constant_epochs // 2
    )
    assert learning_rates == [
        LRSchedule(constant_epochs, len(learning_rates)).get_lr_factor(epoch + 1)
        for epoch in range(len(learning_rates))
    ]
    replayed = pd.read_csv(run.folder / "logs/refit.csv")["lr"].tolist()
    assert replayed == pytest.approx(learning_rates[: run.metrics["best_epoch"]])


def test_train_weights_and_best_epoch_do_not_depend_on_test_rows(
    train_small_model, clicks_csv, run_cli
):
    run_cli("data", clicks_csv, "--out", "split")
    before = train_small_model(data="split", ssl="simgcl", refit=True)
    Path("split/test.tsv").write_text("user\titem\nstranger\ti5\nu5\tnovelty\nu6\ti7\n")
    after = train_small_model(data="split", ssl="simgcl", refit=True)
    for name in ("best", "refit"):
        weights = [load_checkpoint(run.folder, name)["state_dict"] for run in (before, after)]
        assert_close(*weights, rtol=0, atol=0)
    assert before.metrics["best_epoch"] == after.metrics["best_epoch"]
    assert after.metrics["test"]["recall@50"] <= 0.5
    counts = after.metrics["data"]
    assert (counts["users_not_in_train"], counts["items_not_in_train"]) == (1, 1)


def test_custom_components_accept_flags_and_resume(train_small_model):
    components = {"backbone": "examples.own_parts.Residual", "ssl": "examples.own_parts:Alignment"}
    run = train_small_model(**components, **{"backbone.keep": "0.4"})
    assert run.config["backbone.keep"] == 0.4
    assert "loss/alignment" in read_epoch_rows(run.folder)[0]
    assert drop_timings(arborec.train(resume=run.folder).metrics) == drop_timings(run.metrics)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
@pytest.mark.parametrize(
    ("backbone", "ssl"), [("ntcf", "simgcl"), ("hrcf", "recdcl"), ("ngcf", "lightgcl")]
)
def test_train_reduces_loss_in_each_precision(
    train_small_model, monkeypatch, backbone, ssl, precision
):
    monkeypatch.setattr("arborec.kernels.dense._EMULATES_BFLOAT16", False)
    run = train_small_model(backbone=backbone, ssl=ssl, epochs=3, trainer={"precision": precision})
    losses = [row["loss"] for row in read_epoch_rows(run.folder)]
    assert losses[-1] < losses[0]


def test_bf16_mixed_falls_back_to_float32_without_cpu_support(train_small_model, monkeypatch):
    monkeypatch.setattr("arborec.kernels.dense._EMULATES_BFLOAT16", True)
    runs = (
        train_small_model(epochs=1, trainer={"precision": precision})
        for precision in (32, "bf16-mixed")
    )
    full, mixed = (read_epoch_rows(run.folder)[0]["loss"] for run in runs)
    assert mixed == full


@pytest.mark.filterwarnings("ignore")
def test_components_train_in_custom_trainer(tmp_path):
    data = Grocery(batch_size=20_000)
    backbone = LightGCN(data.graph, dim=8)
    module = ArborecModule(Model(SimGCL(backbone, rows=64), BPR(backbone.geometry)), lr=0.01)
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(module, data)
    assert trainer.test(module, data)[0]["test/recall@50"] > 0


def test_train_writes_diagnostics_tables(train_small_model):
    run_directory = train_small_model(backbone={"name": "hrcf", "layers": 3}).folder / "diagnostics"
    tables = {file.stem: pd.read_csv(file) for file in run_directory.iterdir()}
    assert tables["curvature"]["nodes"].sum() == tables["depth"]["nodes"].sum() == 210
    assert tables["dirichlet_energy"]["energy"].is_monotonic_decreasing
    assert tables["radius"]["items"].sum() == 90

    graph = make_random_graph(0)
    layer, (users, items) = torch.randn(graph.nodes, 3).numpy(), graph.interactions.nonzero()
    expected = np.square(layer[users] - layer[graph.users + items]).sum()
    assert dirichlet_energy(graph, layer) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone ntfc", "must be one of fkan, hgcf"),
        ("--ssl nothing.Here", "cannot be imported"),
        ("--ssl pathlib.Path", "subclass of Objective"),
        ("--backbone.layers 0", "greater than or equal to 1"),
        ("--backbone lightgcn --backbone.tau 1", "valid here: --backbone.dim"),
        ("--epoch 3", "did you mean --epochs"),
        ("--lr nan", "finite"),
        ("--k 0", "greater than or equal to 1"),
        ("--backbone mf --ssl simgcl", "has none"),
        ("--baseline ease --ssl simgcl", "takes no --ssl"),
        ("--compile --devices 2", "--compile needs one device"),
        ("--compile --baseline ease", "omit --compile"),
        ("--trainer.max_epochs 3", "use --epochs"),
        ("--trainer.accelerator abacus", "Lightning refuses"),
        ("--trainer.precision 16-mixed", "bf16-mixed"),
        ("--config missing.yaml", "missing.yaml"),
        ("--resume .", "not a run directory"),
        ("clicks.csv", "expected a flag"),
    ],
)
def test_train_rejects_invalid_flags_in_one_line_without_writing(run_cli, flags, message):
    status, out, err = run_cli("train", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().iterdir())


def test_train_help_lists_options_of_selected_components(run_cli):
    out = run_cli("train", "--backbone", "hrcf", "--ssl", "nlgcl", "--help")[1]
    assert all(flag in out for flag in ("--ssl.alpha", "--loss.margin", "--data.core", "--resume"))
    assert "--backbone.tau" not in out


@pytest.mark.parametrize(
    "file", sorted(REPOSITORY_ROOT.glob("experiments/best_*")), ids=lambda f: f.stem
)
def test_shipped_best_configs_train_with_their_learning_rate(file, clicks_csv, tmp_path):
    run = arborec.train(clicks_csv, config=file, epochs=1, out=tmp_path / "run")
    assert run.config["lr"] == yaml.safe_load(file.read_text())["lr"]


def test_recipe_increases_weight_decay_for_concatenated_linear_layers():
    light, graph = {"backbone": "ntcf", "backbone.layer": "light"}, Graph(generate_planted_graph())
    concat_decay, mean_decay = (
        RunConfig.parse(light | {"backbone.pooling": pooling})
        .apply_recipe(graph)
        .training.weight_decay
        for pooling in ("concat", "mean")
    )
    assert concat_decay == pytest.approx(10 * mean_decay)


def test_train_frees_each_module_before_next_fit(train_small_model):
    modules, live_module_counts = weakref.WeakSet(), []

    class ModuleCounter(Callback):
        def on_train_start(self, trainer, module):
            modules.add(module)
            gc.collect()
            live_module_counts.append(len(modules))

    train_small_model(epochs=1, refit=True, final=True, callbacks=[ModuleCounter()])
    assert live_module_counts == [1, 1, 1]
