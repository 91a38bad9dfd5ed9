import re
import runpy
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import arborec.ssl
from arborec.backbones import LightGCN
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.errors import ArborecError
from arborec.losses import BPR
from arborec.testing import (
    GRAPH_BACKBONES,
    BackboneContract,
    LossContract,
    ObjectiveContract,
    PairContract,
    generate_planted_graph,
)
from examples.own_parts import Residual
from tests.graphs import build_small_model, make_random_batch, make_random_graph


class TestEveryGraphBackbone(BackboneContract):
    options: ClassVar = {"backbone.dim": 24}
    epochs = 8

    @pytest.fixture(autouse=True, params=GRAPH_BACKBONES)
    def _select_component(self, request):
        self.backbone = request.param


class TestMF(PairContract):
    @pytest.fixture(params=["none", "recdcl", "directau"])
    def pair(self, request):
        return {"backbone": "mf", "ssl": request.param}


class TestEveryLoss(LossContract):
    @pytest.fixture(autouse=True, params=[*BUILT_IN_CLASSES["loss"], "examples.own_loss.ScaledBPR"])
    def _select_component(self, request):
        self.loss = request.param


class TestExampleBackbone(BackboneContract):
    backbone = Residual


class TestExampleObjective(ObjectiveContract):
    objective = "examples.own_parts.Alignment"


def test_ncl_saves_cluster_assignments_in_checkpoint(train_small_model):
    run = train_small_model(backbone="lightgcn", ssl={"name": "ncl", "warmup": 0}, epochs=2)
    state = torch.load(run.folder / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    assert set(state["model.objective.cluster_of"].tolist()) == {0, 1}


def test_train_logs_custom_loss_and_updates_its_parameter(train_small_model):
    run = train_small_model(backbone="lightgcn", loss="examples.own_loss.ScaledBPR")
    assert "loss/scaledbpr" in (run.folder / "logs/metrics.csv").read_text("utf-8")
    state = torch.load(run.folder / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    assert state["model.loss.log_scale"] > 0


class AllUsersObjective(arborec.ssl.Objective):
    def terms(self, view, batch):
        return {"all": view.output[np.arange(self.backbone.graph.users)].square().mean()}


class AllValuesObjective(arborec.ssl.Objective):
    def terms(self, view, batch):
        return {"all": view.output.values.square().mean()}


class AllValuesPenaltyBackbone(LightGCN):
    def penalty(self, view, batch):
        return view.output.values.square().sum()


class AllValuesLoss(BPR):
    def per_triple(self, points, batch, part):
        return super().per_triple(points, batch, part) + points.values.mean()


@pytest.mark.parametrize(
    ("component_type", "component"),
    [
        ("ssl", AllUsersObjective),
        ("ssl", AllValuesObjective),
        ("backbone", AllValuesPenaltyBackbone),
        ("loss", AllValuesLoss),
    ],
)
def test_contract_fails_for_component_that_reads_undeclared_rows(
    component_type, component, monkeypatch
):
    run_contract_test = PairContract().test_terms_match_with_and_without_all_rows
    pair = {"backbone": "lightgcn", component_type: component}
    data = InteractionDataModule(generate_planted_graph())
    with pytest.raises(AssertionError, match="set `all_rows = True`"):
        run_contract_test(pair, data)
    monkeypatch.setattr(component, "all_rows", True)
    run_contract_test(pair, data)


def test_error_for_node_outside_batch_suggests_all_rows():
    graph = make_random_graph(0)
    model = build_small_model(graph, "lightgcn", f"{__name__}.AllUsersObjective")
    with pytest.raises(ArborecError, match="set `all_rows = True`"):
        model(make_random_batch(graph, 2))


def test_example_loop_reduces_loss():
    losses = runpy.run_module("examples.own_loop")["losses"]
    assert losses[-1] < 0.9 * losses[0]


def test_objectives_do_not_reference_backbone_classes():
    class_name_pattern = "|".join(
        backbone.__name__ for backbone in BUILT_IN_CLASSES["backbone"].values()
    )
    for file in Path(arborec.ssl.__file__).parent.glob("*.py"):
        code = re.sub(r"(?m)^ *>>> .*", "", file.read_text("utf-8"))  # Doctests need a backbone.
        assert not re.search(rf"\b({class_name_pattern})\b|isinstance", code), file
