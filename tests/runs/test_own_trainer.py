"""`ArborecModule` in a user's Trainer, and Lightning's callbacks and loggers in `train`."""

import runpy
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import torch
import wandb
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    RichProgressBar,
)
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from pytorch_lightning.tuner import Tuner
from torch.testing import assert_close

import arborec
from arborec import ArborecModule
from arborec.backbones import HRCF, LightGCN
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.losses import BPR, Margin
from arborec.model import Model
from arborec.ssl import Objective, SimGCL
from tests.run_helpers import drop_timings, read_epoch_rows
from tests.wandb_files import decode_items, read_history, read_records

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def build_module(clicks_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is restored after `seed_everything`
    flags = {"backbone": "lightgcn", "ssl": "simgcl", "batch_size": 300}
    return lambda **overrides: arborec.build(clicks_csv, **flags | overrides)


def create_trainer(max_epochs=4, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(max_epochs=max_epochs, accelerator="cpu", **quiet | options)


def fit_module(module, data, **options):
    create_trainer(**options).fit(module, datamodule=data)
    return module


class LRRecorder(Callback):
    def __init__(self):
        self.rates = []

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if batch_index == 0:
            self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def test_lightning_loggers_receive_loss_terms_metrics_and_hyperparameters(build_module):
    module, data = build_module()
    best = ModelCheckpoint(monitor="valid/ndcg@20", mode="max")
    callbacks = [best, EarlyStopping("loss", patience=9), LearningRateMonitor(), RichProgressBar()]
    loggers = [CSVLogger("csv"), TensorBoardLogger("board"), WandbLogger(save_dir=Path.cwd())]
    trainer = create_trainer(callbacks=callbacks, logger=loggers, enable_progress_bar=True)
    trainer.fit(module, datamodule=data)
    scores = trainer.test(datamodule=data, ckpt_path="best")[0]
    wandb.finish()

    table = pd.read_csv(Path(loggers[0].log_dir, "metrics.csv"))
    losses = table.filter(regex="^loss").dropna()
    assert list(losses) == ["loss", "loss/bpr", "loss/penalty", "loss/simgcl"] and len(losses) == 4
    assert losses.iloc[:, 1:].sum(axis=1).tolist() == pytest.approx(losses["loss"].tolist())
    assert table["valid/ndcg@20"].max() == pytest.approx(float(best.best_model_score))
    assert any(name.startswith("lr-") for name in table)
    (file,) = Path(loggers[2].experiment.dir).parent.glob("*.wandb")
    config = {
        k: v
        for record in read_records(file, "config")
        for k, v in decode_items(record.update).items()
    }
    expected = {"backbone": "lightgcn", "ssl.eps": 0.1, "lr": module.lr, "batch_size": 300}
    assert expected.items() <= config.items()
    assert read_history(file)[-1]["test/recall@20"] == pytest.approx(scores["test/recall@20"])


@pytest.mark.parametrize("length_options", [{"max_epochs": 6}, {"max_epochs": -1, "max_steps": 24}])
def test_learning_rate_decays_over_second_half_of_training(build_module, length_options):
    fit_module(*build_module(lr=0.4), callbacks=[recorder := LRRecorder()], **length_options)
    assert recorder.rates == pytest.approx([0.4, 0.4, 0.4, 0.3, 0.2, 0.1])


def test_train_and_user_trainer_produce_identical_weights(build_module, train_small_model):
    run = train_small_model(backbone="lightgcn", ssl="simgcl", patience=None)
    last = ArborecModule.load_from_checkpoint(run.folder / "checkpoints/last.ckpt")
    assert_close(
        fit_module(*build_module(), max_epochs=6).state_dict(), last.state_dict(), rtol=0, atol=0
    )
    best = ArborecModule.load_from_checkpoint(run.folder / "checkpoints/best.ckpt")
    assert best.recommender().recommend() == run.recommender.recommend()


@pytest.mark.parametrize(
    "flags",
    [
        {"backbone": "ntcf", "ssl": "lightgcl"},
        {"backbone": {"name": HRCF, "layers": 2}, "ssl": "recdcl"},
        {"loss": "softmax", "ssl": "none"},
    ],
    ids=["ntcf", "hrcf", "softmax"],
)
@pytest.mark.parametrize("weights_only", [False, True])
def test_load_from_checkpoint_needs_no_other_file(build_module, flags, weights_only):
    checkpoint_callback = ModelCheckpoint(save_weights_only=weights_only)
    module = fit_module(*build_module(**flags), max_epochs=1, callbacks=[checkpoint_callback])
    torch.load(checkpoint_callback.best_model_path, weights_only=True)
    loaded = ArborecModule.load_from_checkpoint(checkpoint_callback.best_model_path)
    assert loaded.recommender().recommend("007") == module.recommender().recommend("007")
    assert loaded.hparams["backbone.layers"] == module.hparams["backbone.layers"]
    assert ArborecModule.load_from_checkpoint(checkpoint_callback.best_model_path, lr=7.0).lr == 7


def test_load_from_checkpoint_restores_custom_options_and_graph(build_module, clicks_csv):
    class ScaledSimGCL(SimGCL):
        def __init__(self, backbone, scale=1.0, **options):
            super().__init__(backbone, **options)
            self.scale = scale

    data = InteractionDataModule(clicks_csv)
    weighted = LightGCN(Graph(2 * data.graph.interactions), dim=5, layers=2)
    model = Model(ScaledSimGCL(weighted, 3.0, eps=0.4), Margin(weighted.geometry, margin=0.7))
    trainer = create_trainer(1)
    trainer.fit(ArborecModule(model), data)
    trainer.save_checkpoint("a.ckpt")
    loaded = ArborecModule.load_from_checkpoint("a.ckpt").model
    assert (loaded.objective.scale, loaded.objective.eps, loaded.loss.margin) == (3, 0.4, 0.7)
    assert loaded.backbone.graph.interactions.max() == 2
    assert_close(loaded.compute_embeddings(), model.compute_embeddings())


def test_load_from_checkpoint_requires_model_when_an_option_is_an_object(build_module):
    class ObjectiveWithModuleOption(Objective):
        def __init__(self, backbone, shape: torch.nn.Module = torch.nn.ReLU()):  # noqa: B008
            super().__init__(backbone)

    data = build_module()[1]
    backbone = LightGCN(data.graph)
    model = Model(ObjectiveWithModuleOption(backbone, shape=torch.tanh), BPR(backbone.geometry))
    (trainer := create_trainer(1)).fit(ArborecModule(model), data)
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ArborecError, match=r"ssl\.shape.*model="):
        ArborecModule.load_from_checkpoint("a.ckpt")
    assert len(ArborecModule.load_from_checkpoint("a.ckpt", model=model).recommender().recommend(7))


@pytest.mark.parametrize("checkpoint_options", [{"every_n_epochs": 1}, {"every_n_train_steps": 5}])
def test_resume_in_user_trainer_is_bitwise_identical(build_module, checkpoint_options):
    checkpoint_callback = ModelCheckpoint("kept", "{step}", save_top_k=-1, **checkpoint_options)
    uninterrupted = fit_module(
        *build_module(backbone="ntcf"), max_epochs=6, callbacks=[checkpoint_callback]
    )
    step = 16 if "every_n_epochs" in checkpoint_options else 15
    module, data = build_module(backbone="ntcf")
    create_trainer(6).fit(module, datamodule=data, ckpt_path=f"kept/step={step}.ckpt")
    assert_close(module.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_seed_everything_determines_weights_batches_and_noise(build_module):
    def sample_random_state(global_seed, **flags):
        seed_everything(global_seed)
        module, data = build_module(**flags)
        step = next(iter(data.train_dataloader()))
        start = module.model.backbone.table[0].tolist()
        return start, step.batch.users.tolist(), step.batch.negatives.tolist(), step.seed

    assert sample_random_state(1) == sample_random_state(1) == sample_random_state(2, seed=1)
    assert all(
        first != second
        for first, second in zip(sample_random_state(1), sample_random_state(2), strict=True)
    )


def test_forward_and_predict_match_recommender(build_module):
    module, data = build_module()
    recommendations = pa.concat_tables(
        create_trainer().predict(fit_module(module, data), datamodule=data)
    )
    assert recommendations == module.recommender().recommend(k=10)
    (best,) = module.recommender().recommend(data.split.user_ids[3], 1, exclude="none").to_pylist()
    scores = module(torch.tensor([3]))[0]
    assert best["item"] == data.split.item_ids[int(scores.argmax())].as_py()


def test_fit_uses_learning_rate_found_by_tuner(build_module):
    module, data = build_module()
    trainer = create_trainer(
        callbacks=[recorder := LRRecorder(), checkpoint_callback := ModelCheckpoint()]
    )
    finder = Tuner(trainer).lr_find(module, datamodule=data, min_lr=1e-4, num_training=30)
    assert finder.results["lr"] == sorted(finder.results["lr"])
    trainer.fit(module, datamodule=data)
    assert recorder.rates[0] == module.lr == finder.suggestion() and len(recorder.rates) == 4
    assert ArborecModule.load_from_checkpoint(checkpoint_callback.best_model_path).lr == module.lr


def test_train_accepts_lightning_callbacks_and_loggers(train_small_model):
    early_stopping = EarlyStopping("valid/ndcg@20", mode="max", patience=1, min_delta=1)
    checkpoint_callback = ModelCheckpoint(monitor="valid/ndcg@20", mode="max")
    callbacks = [early_stopping, checkpoint_callback, LearningRateMonitor(), RichProgressBar()]
    flags = {"epochs": 30, "validate_every": 2, "refit": True}
    run = train_small_model(callbacks=callbacks, logger=(logger := CSVLogger("own")), **flags)
    assert run.metrics["epochs"] == len(read_epoch_rows(run.folder)) == 4
    assert any(name.startswith("lr-") for name in read_epoch_rows(run.folder)[0])
    assert float(checkpoint_callback.best_model_score) == run.metrics["valid"]["ndcg@20"]
    assert len(
        ArborecModule.load_from_checkpoint(checkpoint_callback.best_model_path)
        .recommender()
        .recommend(7)
    )
    names = set(pd.read_csv(Path(logger.log_dir, "metrics.csv")))
    assert {"loss/bpr", "refit/loss", "valid/ndcg@20", "test/recall@20"} <= names
    assert drop_timings(arborec.train(resume=run.folder).metrics) == drop_timings(run.metrics)


def test_train_completes_when_callback_stops_before_first_validation(train_small_model):
    class StopAfterFirstEpoch(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

    run = train_small_model(validate_every=5, callbacks=[StopAfterFirstEpoch()])
    assert run.metrics["best_epoch"] == run.metrics["epochs"] == 1


def test_train_logs_to_active_wandb_run_without_finishing_it(train_small_model):
    with wandb.init(dir=Path.cwd()) as open_run:
        run = train_small_model(logger="wandb", epochs=2)
        open_run.log({"afterwards": 1})
    (file,) = Path(open_run.dir).parent.glob("*.wandb")
    last = {key: value for row in read_history(file) for key, value in row.items()}
    assert last["test/recall@20"] == run.metrics["test"]["recall@20"] and "loss/bpr" in last
    assert last["afterwards"] == 1


def test_own_trainer_example_returns_ten_recommendations(build_module):
    namespace = runpy.run_module("examples.own_trainer", run_name="__main__")
    assert len(namespace["recommendations"]) == 10
