import copy

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch.testing import assert_close

import arborec
from arborec.datamodules.batches import TripleLoader
from arborec.evaluation.topk import rank_top_k
from tests.graphs import (
    PAIRS,
    build_small_model,
    compute_gradients,
    make_random_batch,
    make_random_graph,
)
from tests.run_helpers import (
    REPOSITORY_ROOT,
    SMALL_RUN_OPTIONS,
    format_flags,
    read_epoch_rows,
    start_python,
    wait_for_exit,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("backbone", "ssl"), PAIRS)
def test_step_on_gpu_matches_cpu_terms_and_gradients(backbone, ssl):
    graph = make_random_graph(0)
    on_cpu = build_small_model(
        graph, backbone, ssl, {"ssl.eps": 0} if "simgcl" in ssl else {}
    ).eval()
    results = []
    for model in (copy.deepcopy(on_cpu).cuda(), on_cpu):
        terms = model(make_random_batch(graph, 8))
        results.append((terms, compute_gradients(sum(terms.values()), model)))
    assert_close(*results, check_device=False)


@pytest.mark.parametrize(("backbone", "ssl"), PAIRS)
def test_step_does_not_synchronize_with_host(backbone, ssl):
    graph = make_random_graph(0)
    model = build_small_model(graph, backbone, ssl).float().cuda()
    optimizer = model.optimizer(1e-3)
    try:
        for seed, mode in enumerate(["default", "error"]):  # the first step moves the graph
            torch.cuda.set_sync_debug_mode(mode)
            loss = sum(model(make_random_batch(graph, 8, seed)).values())
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("backbone", "ssl"), [("ntcf", "simgcl"), ("hrcf", "recdcl")])
def test_train_on_gpu_reaches_recall_threshold(train_small_model, backbone, ssl, precision):
    trainer = {"accelerator": "cuda", "precision": precision}
    run = train_small_model(backbone=backbone, ssl=ssl, epochs=30, trainer=trainer)
    assert run.metrics["test"]["recall@20"] > 0.5
    assert len(run.recommender.recommend("007")) == 10


def fit_module(clicks, flags, callbacks=(), trainer_options=None, **attributes):
    """Return the module after three epochs, each with a shorter last batch."""
    module, data = arborec.build(clicks, batch_size=300, seed=0, **flags)
    vars(module).update({"cuda_graphs": True} | attributes)
    trainer = Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=3,
        limit_val_batches=0,
        callbacks=list(callbacks),
        barebones=True,
        **trainer_options or {},
    )
    trainer.fit(module, data)
    return module


@pytest.fixture
def replays(monkeypatch):
    replay, graphs = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(g), replay(g)))
    return graphs


@pytest.mark.parametrize(
    "flags",
    [{"backbone": backbone, "ssl": ssl} for backbone, ssl in PAIRS]
    + [{"backbone": backbone, "loss": "softmax"} for backbone in ("ngcf", "hrcf")]
    + [{"backbone": backbone, "ssl": "simgcl"} for backbone in ("impgcn", "fkan")],
    ids=lambda flags: "-".join(flags.values()),
)
def test_cuda_graph_trains_as_eager_steps_do(clicks_csv, flags, replays):
    flags = flags | ({"ssl.warmup": 1} if flags.get("ssl") == "ncl" else {})
    options = {"precision": "64-true", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    expected = fit_module(clicks_csv, flags, (), options, cuda_graphs=False)
    assert not replays
    actual = fit_module(clicks_csv, flags, (), options)
    assert len(set(replays)) == (0 if flags.get("ssl") == "sgl" else 2)
    assert_close(actual.epoch_losses, expected.epoch_losses, rtol=1e-6, atol=1e-9)
    assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


def test_cuda_graph_follows_option_that_callback_changes(clicks_csv, replays):
    def set_weight(trainer, module):
        module.model.objective.weight = 0.1 * trainer.current_epoch

    callbacks = [LambdaCallback(on_train_epoch_start=set_weight)]
    flags = {"backbone": "lightgcn", "ssl": "simgcl"}
    actual, expected = (
        fit_module(clicks_csv, flags, callbacks, cuda_graphs=on) for on in (True, False)
    )
    assert replays
    assert actual.epoch_losses == pytest.approx(expected.epoch_losses, rel=1e-3)


def test_cuda_graph_is_not_used_for_custom_component(clicks_csv, replays):
    module = fit_module(clicks_csv, {"backbone": "lightgcn", "ssl": "examples.own_parts.Alignment"})
    assert "loss/alignment" in module.epoch_losses
    assert not replays


@pytest.mark.parametrize(("backbone", "ssl"), [("lightgcn", "recdcl"), ("hrcf", "none")])
def test_compiled_step_trains_as_eager_steps_do(clicks_csv, backbone, ssl, replays):
    flags = {"backbone": backbone, "ssl": ssl}
    expected = fit_module(clicks_csv, flags, cuda_graphs=False)
    actual = fit_module(clicks_csv, flags, compile_step=True)
    assert replays
    assert actual.epoch_losses == pytest.approx(expected.epoch_losses, rel=1e-2)


@pytest.mark.parametrize("sampler", ["interactions", "users"])
def test_gpu_samples_same_triples_as_tensor_sampler_on_cpu(sampler, portable_kernels):
    train = make_random_graph(0).interactions
    on_gpu, on_cpu = (TripleLoader(train, 17, 0, sampler, device) for device in ("cuda", "cpu"))
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        assert actual.batch.users.is_cuda
        assert_close(actual.batch.sides, expected.batch.sides, check_device=False)


@pytest.mark.parametrize("backbone", ["hrcf", "ngcf"])
def test_scores_ignore_global_tf32_setting(backbone):
    graph = make_random_graph(0, users=256, items=512)
    model = build_small_model(graph, backbone, options={"backbone.dim": 64}).float().cuda()
    expected = model.build_score_function()(np.arange(256))
    torch.set_float32_matmul_precision("high")
    try:
        actual = model.build_score_function()(np.arange(256))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_top_k_on_gpu_matches_cpu_with_ties():
    hidden = make_random_graph(0, users=50, items=5003).interactions
    scores, users = torch.randint(-100, 2, hidden.shape).float(), np.arange(50)
    assert np.array_equal(
        rank_top_k(scores.cuda(), users, hidden, 50), rank_top_k(scores, users, hidden, 50)
    )


@pytest.mark.parametrize("baseline", ["ease", "itemknn", "chebycf", "neumf", "ultragcn"])
def test_baseline_recall_on_gpu_matches_cpu(clicks_csv, tmp_path, baseline):
    flags = {
        "neumf": SMALL_RUN_OPTIONS | {"baseline.dropout": 0},
        "ultragcn": SMALL_RUN_OPTIONS,
    }.get(baseline, {})
    runs = [
        arborec.train(
            clicks_csv,
            baseline=baseline,
            out=tmp_path / device,
            trainer={"accelerator": device},
            **flags,
        )
        for device in ("cuda", "cpu")
    ]
    on_gpu, on_cpu = (run.metrics["test"]["recall@20"] for run in runs)
    assert on_gpu == pytest.approx(on_cpu, abs=0.05)


@pytest.mark.parametrize(("backbone", "ssl"), [("ntcf", "simgcl"), ("hrcf", "recdcl")])
def test_deterministic_train_repeats_bit_for_bit(train_small_model, backbone, ssl):
    trainer = {"accelerator": "cuda", "deterministic": True}
    try:
        first, second = (
            train_small_model(backbone=backbone, ssl=ssl, trainer=trainer) for _ in range(2)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert read_epoch_rows(first.folder) == read_epoch_rows(second.folder)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_closed_form_finishes_on_two_gpus(clicks_csv, tmp_path):
    flags = "--baseline=ease", f"--data={clicks_csv}", "--devices=2"
    wait_for_exit(start_python(REPOSITORY_ROOT / "train.py", *flags, "--out=two", cwd=tmp_path))
    assert (tmp_path / "two/metrics.json").exists()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_losses_on_two_gpus_match_one_gpu(train_small_model, clicks_csv, tmp_path):
    flags = SMALL_RUN_OPTIONS | {"backbone": "hrcf", "ssl": "lightgcl", "data": clicks_csv}
    wait_for_exit(
        start_python(
            REPOSITORY_ROOT / "train.py",
            *format_flags(flags),
            "--devices=2",
            "--out=two",
            cwd=tmp_path,
        )
    )
    one, two = read_epoch_rows(train_small_model(**flags).folder), read_epoch_rows("two")
    assert [row["loss"] for row in two] == pytest.approx([row["loss"] for row in one], rel=1e-3)
