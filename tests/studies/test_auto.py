import logging
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, identity

import arborec
from arborec.baselines import EASE, ChebyCF
from arborec.baselines.search import Validator
from arborec.config.run import RunConfig
from arborec.errors import ArborecError, Interrupted
from arborec.evaluation.protocol import HeldOut
from arborec.files import lock_directory
from arborec.graph import Graph
from arborec.serving.scorers import Embeddings
from arborec.serving.store import SavedModel
from arborec.studies.auto import blending, plan, stages, training
from arborec.studies.auto.clock import Clock, Speeds
from arborec.studies.auto.parts import Part, Store
from arborec.testing import generate_planted_graph

SMALL_MODEL_OPTIONS = {"backbone": {"name": "lightgcn", "dim": 8}, "epochs": 4, "k": 10}


def write_split(directory, shift=0):
    """Write a fixed split. `shift` changes only the test items."""
    directory.mkdir()
    users, items = generate_planted_graph().nonzero()
    split_ids = np.random.default_rng(0).choice(3, len(users), p=[0.6, 0.2, 0.2])
    for index, name in enumerate(("train", "valid", "test")):
        pairs = zip(
            users[split_ids == index], items[split_ids == index] + shift * index // 2, strict=True
        )
        (directory / f"{name}.csv").write_text(
            "user,item\n" + "".join(f"{u},{i}\n" for u, i in pairs)
        )
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("auto") / "data", shift=0)


@pytest.fixture(scope="module")
def ensemble_run(data):
    """A refitted run in which every member is given the same weight."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "choose_weights", lambda members, _: {p.name: 0.2 for p in members})
        return arborec.auto(
            data, out=data.with_name("ensemble"), refit=True, wrmf=True, **SMALL_MODEL_OPTIONS
        )


@pytest.fixture(scope="module")
def reference_run(data):
    return arborec.auto(data, out=data.with_name("reference"), **SMALL_MODEL_OPTIONS)


def get_selection(run):
    members = run.metrics["parts"]
    return {name: member | {"seconds": 0} for name, member in members.items()}, run.metrics["valid"]


def test_auto_recommendations_reproduce_test_scores(ensemble_run, data):
    assert len(SavedModel.read(ensemble_run.folder).scorer.parts) == 6
    targets = {}
    for line in (data / "test.csv").read_text().split()[1:]:
        targets.setdefault(line.split(",")[0], set()).add(line.split(",")[1])
    recommendations = ensemble_run.recommender.recommend(
        list(targets), 10, exclude="fitted"
    ).to_pylist()
    hits = [
        1 / len(targets[row["user"]])
        for row in recommendations
        if row["item"] in targets[row["user"]]
    ]
    assert sum(hits) / len(targets) == pytest.approx(ensemble_run.metrics["test"]["recall@10"])
    assert (
        ensemble_run.metrics["test"]["recall@10"]
        > 3 * ensemble_run.metrics["popularity"]["recall@10"]
    )


def test_auto_selection_does_not_depend_on_test_rows(reference_run, tmp_path):
    other = arborec.auto(
        write_split(tmp_path / "data", shift=1), out=tmp_path / "run", **SMALL_MODEL_OPTIONS
    )
    assert get_selection(other) == get_selection(reference_run)
    assert other.metrics["test"] != reference_run.metrics["test"]


def test_auto_resumes_without_refitting_finished_members(
    reference_run, data, tmp_path, monkeypatch
):
    def stop_halfway(self, trainer, *_):
        if self.progress >= 0.5:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(training.Pace, "on_train_epoch_end", stop_halfway)
        arborec.auto(data, out=tmp_path, **SMALL_MODEL_OPTIONS)
    monkeypatch.setattr(ChebyCF, "search_options", None)
    resumed = arborec.auto(resume=tmp_path)
    assert get_selection(resumed) == get_selection(reference_run)
    assert resumed.metrics["test"] == reference_run.metrics["test"]


def test_finished_auto_run_supports_final_evaluate_and_report(ensemble_run, run_cli, tmp_path):
    run = shutil.copytree(ensemble_run.folder, tmp_path / "run")
    status, out, _ = run_cli("auto", "--resume", run, "--final")
    recall = f"{ensemble_run.metrics['test']['recall@10']:.4f}"
    assert status == 0 and "chebycf" in out and "0.20" in out and recall in out
    assert SavedModel.read(run).fitted_on == ("train", "valid", "test")
    assert SavedModel.read(run / "tested_model").fitted_on == ("train", "valid")
    assert recall in run_cli("evaluate", run)[1]
    assert run_cli("report", run)[0] == 0


def test_auto_trains_default_members_and_skips_those_over_memory_limit(
    data, tmp_path, monkeypatch, caplog
):
    plan_trained_models = plan.trained_models
    monkeypatch.setattr(
        plan,
        "trained_models",
        lambda *arguments: [
            replace(m, flags=m.flags | {"epochs": 10}) for m in plan_trained_models(*arguments)
        ],
    )
    monkeypatch.setattr(EASE, "estimate_memory", classmethod(lambda cls, graph: 10**12))
    with caplog.at_level(logging.WARNING, "arborec"):
        metrics = arborec.auto(data, out=tmp_path).metrics
    assert "Skipped ease: estimated peak memory (1,000" in caplog.text
    assert list(metrics["skipped"]) == ["ease"]
    members = metrics["parts"]
    assert sum(member["weight"] for member in members.values()) == pytest.approx(1)
    trained = [member["valid"] for member in members.values() if "epochs" in member]
    assert len(trained) > 1 and min(trained) > 1.5 * members["popularity"]["valid"]


def test_auto_falls_back_to_popularity_on_timeout(data, tmp_path):
    run = arborec.auto(data, out=tmp_path, minutes=0.001, refit=True, final=True)
    assert list(run.metrics["parts"]) == ["popularity"]
    assert "no time" in run.metrics["skipped"]["chebycf"]
    assert len(run.recommender.recommend("0", 3)) == 3


def test_time_budget_scheduler_stops_and_decays_within_budget(monkeypatch):
    group, module = {"lr": 1.0}, torch.nn.Linear(1, 1)
    trainer = SimpleNamespace(global_step=0, num_training_batches=10, should_stop=False)
    trainer.optimizers = [SimpleNamespace(param_groups=[group])]
    monkeypatch.setattr(training, "monotonic", lambda: trainer.global_step)  # 1 s per step.
    scheduler, learning_rates = (
        training.Pace("part", Clock(1, 0), epochs=1000, seconds=40, decay=0.5),
        [],
    )
    scheduler.on_train_start(trainer, module)
    while not trainer.should_stop:
        scheduler.on_train_batch_start(trainer)
        learning_rates.append(group["lr"])
        trainer.global_step += 1
        scheduler.on_train_batch_end(trainer, module)
    assert 38 <= len(learning_rates) <= 40
    assert (
        learning_rates[:20] == [1] * 20
        and learning_rates == sorted(learning_rates, reverse=True)
        and learning_rates[-1] < 0.15
    )


def test_warm_start_copies_embedding_of_each_known_node():
    table = np.arange(100 + 80, dtype=np.float32)[:, None].repeat(64, axis=1)
    model = RunConfig.parse({"backbone": "lightgcn"}).build_model(Graph(generate_planted_graph()))
    (name,) = dict(model.named_parameters())
    training.continue_from(Part("part", {}, None, {name: table}, users=100), model)
    first_column = model.backbone.table[:, 0].tolist()
    assert first_column[:100] == list(range(100)) and first_column[120:200] == list(range(100, 180))
    assert max(map(abs, first_column[100:120] + first_column[200:])) < 1


def select_weights(*noises, user_count=400, item_count=150):
    """Select weights for members whose scores are one-hot targets plus independent noise."""
    generator = np.random.default_rng(0)
    targets = np.eye(item_count, dtype=np.float32)[generator.integers(item_count, size=user_count)]
    empty_matrix = csr_array((user_count, item_count), dtype=np.float32)
    validator = Validator(HeldOut(csr_array(targets), empty_matrix, empty_matrix), "ndcg@10")
    members = []
    for index, noise in enumerate(noises):
        scores = targets + noise * generator.standard_normal(targets.shape, np.float32)
        scorer = Embeddings("dot", scores, np.eye(item_count, dtype=np.float32))
        by_user = validator.valid.evaluate_numpy_ranking(
            scorer.build_score_function(empty_matrix), [10]
        ).user_scores["ndcg@10"]
        members.append(Part(str(index), {}, scorer, valid=by_user.mean(), valid_by_user=by_user))
    return blending.choose_weights(members, validator)


def test_ensemble_weights_members_with_independent_errors():
    weights = select_weights(100, 0.6, 0.6)
    assert min(weights["1"], weights["2"]) > 0.3 and weights.get("0", 0) < 0.15


def test_ensemble_falls_back_to_best_member_without_gain():
    assert select_weights(100, 0.6, 100, 100, 100, 100) == {"1": 1.0}


def test_popularity_is_selected_unless_difference_is_significant():
    scores = np.random.default_rng(0).random((2, 50))

    def select_member(advantage):
        by_user = scores[0], scores[1] - scores[1].mean() + scores[0].mean() + advantage
        members = [
            Part(name, {}, None, valid=user_scores.mean(), valid_by_user=user_scores)
            for name, user_scores in zip(("popularity", "other"), by_user, strict=True)
        ]
        return blending.best_part(members).name

    assert (select_member(0.1), select_member(0.2)) == ("popularity", "other")


def test_auto_plan_omits_ease_for_large_sparse_catalogue():
    graph = Graph(identity(30_000, dtype=np.float32, format="csr"))
    forms = plan.closed_forms(graph, Speeds(1e-11, 1e-10, 1e-9))
    assert [form.name for form in forms] == ["popularity", "itemknn", "chebycf"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 0], "--minutes 0: must be greater than 0"),
        (["--devices", 2], "--devices 2: auto runs on one device"),
        (["--trainer.accelerator", "abacus"], "Lightning refuses"),
        (["--backbone", "mf", "--ssl", "simgcl"], "has none"),
        (["--baseline", "ease"], "auto has no option --baseline"),
        (["--backbone.size", 2], "unknown option --backbone.size"),
        (["--monitor", "luck"], "--monitor luck"),
    ],
)
def test_auto_rejects_invalid_options_before_writing(run_cli, tmp_path, flags, message):
    status, _, error = run_cli("auto", *flags)
    assert status == 2 and message in error and not list(tmp_path.iterdir())


def test_auto_passes_trainer_flags_to_fits(data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        plan, "closed_forms", lambda *args, forms=plan.closed_forms: forms(*args)[:1]
    )
    monkeypatch.setattr(stages, "choose_weights", lambda *_: {"lightgcn": 1.0})
    trainer = {"accelerator": "cpu", "precision": "64-true"}
    arborec.auto(data, out=tmp_path, devices=1, trainer=trainer, **SMALL_MODEL_OPTIONS)
    member = Store(tmp_path / "checkpoints").read("train", "lightgcn")
    assert {weight.dtype for weight in member.parameters.values()} == {np.dtype("float64")}


def test_auto_raises_error_if_requested_model_is_not_trained(data, tmp_path):
    with pytest.raises(ArborecError, match=r"lightgcn.*not trained.*--minutes"):
        arborec.auto(data, out=tmp_path, minutes=0.001, **SMALL_MODEL_OPTIONS)


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"parts": {}}'])
def test_auto_resume_rejects_damaged_selection_of_tested_run(reference_run, tmp_path, text):
    directory = shutil.copytree(reference_run.folder, tmp_path / "run")
    (directory / "checkpoints/chosen.json").write_text(text)
    with pytest.raises(ArborecError, match=r"chosen\.json is missing or damaged"):
        arborec.auto(resume=directory)


def test_auto_rejects_used_directory_changed_seed_and_second_writer(reference_run, data):
    with pytest.raises(ArborecError, match="already exists"):
        arborec.auto(data, out=reference_run.folder)
    with pytest.raises(ArborecError, match="--seed cannot change"):
        arborec.auto(resume=reference_run.folder, seed=1)
    with (
        lock_directory(reference_run.folder),
        pytest.raises(ArborecError, match="is being written"),
    ):
        arborec.auto(resume=reference_run.folder)
