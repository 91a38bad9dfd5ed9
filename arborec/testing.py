"""Contract tests for backbones, objectives and losses, as pytest classes to subclass.

class TestMine(BackboneContract):
    backbone = "my_module.MyBackbone"
"""

import copy
from typing import Any

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

from arborec.config.flags import flatten_options
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.config.run import RunConfig
from arborec.datamodules.batches import TripleLoader
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.errors import ArborecError
from arborec.graph import Batch, Graph, NodeSubset
from arborec.model import Model
from arborec.settings import Config

GRAPH_BACKBONES = [name for name in BUILT_IN_CLASSES["backbone"] if name != "mf"]
OBJECTIVES = list(BUILT_IN_CLASSES["ssl"])
_BATCH_SIZE = 256
# Small enough that a step computes only a node subset, as it does on real data.
_SMALL_BATCH_SIZE = 12
_STEP_FAILED_MESSAGE = (
    "the step fails unless it computes every node, so a component of {components} reads nodes "
    "outside the batch; set `all_rows = True` on its class"
)
_TERM_CHANGED_MESSAGE = (
    "the term {name!r} changes when the step computes every node, so it reads nodes outside the "
    "batch, perhaps through `.values`; set `all_rows = True` on the class that computes it"
)


def generate_planted_graph(
    user_count: int = 120, item_count: int = 90, group_count: int = 6, seed: int = 0
) -> sp.csr_array:
    """Return (users, items) interactions with planted groups, which popularity cannot predict."""
    is_same_group = (
        np.arange(user_count)[:, None] % group_count == np.arange(item_count) % group_count
    )
    probabilities = np.where(is_same_group, 0.6, 0.02)
    interactions = np.random.default_rng(seed).random((user_count, item_count)) < probabilities
    return sp.csr_array(interactions, dtype=np.float32)


def _sample_batch(model: Model, batch_size: int) -> Batch:
    return next(iter(TripleLoader(model.backbone.graph.interactions, batch_size, seed=0))).batch


@torch.no_grad()
def _compute_seeded_terms(model: Model, batch: Batch) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return model(batch)


class PairContract:
    """Tests for any combination of components. A subclass's `pair` fixture returns their flags."""

    options: frozendict[str, Any] = frozendict()
    """Additional flags, such as `{"backbone.dim": 16}`."""
    epochs = 15

    @pytest.fixture
    def data(self) -> InteractionDataModule:
        return InteractionDataModule(generate_planted_graph())

    def build_config(self, pair: Config, graph: Graph) -> RunConfig:
        flags = flatten_options(pair | self.options | {"batch_size": _BATCH_SIZE})
        return RunConfig.parse(flags).apply_recipe(graph)

    def build_model(self, pair: Config, graph: Graph, seed: int = 0) -> Model:
        return self.build_config(pair | {"seed": seed}, graph).build_model(graph)

    def train_model(self, model: Model, config: RunConfig) -> None:
        optimizer = model.optimizer(**config.training.optimizer_options)
        loader = TripleLoader(model.backbone.graph.interactions, _BATCH_SIZE, seed=0)
        for epoch in range(self.epochs):
            model.start_epoch(epoch)
            for step in loader:
                optimizer.zero_grad()
                torch.stack(list(model(step.batch).values())).sum().backward()
                optimizer.step()

    def test_step_has_finite_terms_and_nonzero_gradients(self, pair: Config, data: Any) -> None:
        with_isolated_nodes = sp.block_diag([data.graph.interactions, sp.csr_array((1, 1))])
        model = self.build_model(pair, Graph(with_isolated_nodes))
        model.start_epoch(0)
        terms = model(_sample_batch(model, _BATCH_SIZE))
        assert all(term.ndim == 0 and term.isfinite() for term in terms.values()), (
            f"every loss term must be a finite scalar, got {terms}"
        )
        torch.stack(list(terms.values())).sum().backward()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                assert weight.grad is not None, (
                    f"parameter {name} has no gradient, which DDP rejects; "
                    "use it in a loss term, or set requires_grad=False"
                )
                assert weight.grad.isfinite().all() and weight.grad.any(), (
                    f"the gradient of parameter {name} is all zero or not finite; "
                    "check the loss terms that use it"
                )

    def test_terms_match_with_and_without_all_rows(self, pair: Config, data: Any) -> None:
        # Disable dropout and noise, whose samples depend on which rows are computed.
        model = self.build_model(pair, data.graph).double().eval()
        model.objective.noise = lambda: None  # type: ignore[method-assign]
        model.start_epoch(0)
        reference_model, batch = copy.deepcopy(model), _sample_batch(model, _SMALL_BATCH_SIZE)
        reference_model.objective.all_rows = reference_model.loss.all_rows = True
        expected = _compute_seeded_terms(reference_model, batch)
        try:
            actual = _compute_seeded_terms(model, batch)
        except (ArborecError, IndexError, RuntimeError) as error:
            raise AssertionError(_STEP_FAILED_MESSAGE.format(components=pair)) from error
        for name, term in expected.items():
            message = _TERM_CHANGED_MESSAGE.format(name=name)
            assert torch.allclose(actual[name], term, atol=1e-12), message

    def test_trained_model_beats_popularity_and_reloads_exactly(
        self, pair: Config, data: Any
    ) -> None:
        model, reloaded = (self.build_model(pair, data.graph, seed) for seed in (0, 1))
        self.train_model(model, self.build_config(pair, data.graph))
        reloaded.load_state_dict(model.state_dict())
        assert_close(model.compute_embeddings(), model.compute_embeddings(), rtol=0, atol=0)
        assert_close(model.compute_embeddings(), reloaded.compute_embeddings(), rtol=0, atol=0)
        popularity = RunConfig.parse({"baseline": "popularity"}).build_model(data.graph)
        model_recall, popularity_recall = (
            data.build_held_out("valid")
            .evaluate_ranking(method.build_score_function(), [10])
            .scores["recall@10"]
            for method in (model, popularity)
        )
        assert model_recall > 2 * popularity_recall, (
            f"recall@10 is {model_recall:.3f}, and must exceed twice popularity's "
            f"{popularity_recall:.3f}; check the loss terms, or raise `epochs` from {self.epochs}"
        )


class BackboneContract(PairContract):
    backbone: Any
    """A class or its import path."""

    @pytest.fixture(params=OBJECTIVES)
    def pair(self, request: Any) -> Config:
        return {"backbone": self.backbone, "ssl": request.param}

    def test_subset_propagation_matches_full_propagation(self, data: Any) -> None:
        backbone = self.build_model({"backbone": self.backbone}, data.graph).backbone.eval()
        nodes, all_nodes = np.arange(0, data.graph.nodes, 7), NodeSubset(data.graph)
        subset = NodeSubset(data.graph, nodes)
        full_layers = backbone.propagate_all(backbone.initial(), backbone.operators.full).layers
        subset_layers = backbone.propagate_subset(subset).layers
        assert len(full_layers) == backbone.num_layers + 1
        message = "`layer` and `message` must compute each row independently"
        assert_close(subset_layers, [layer[nodes] for layer in full_layers], msg=message)
        if not backbone.all_rows:
            message = "`pool` mixes rows, so the class must set `all_rows = True`"
            assert_close(
                backbone.pool(subset_layers, subset),
                backbone.pool(full_layers, all_nodes)[nodes],
                msg=message,
            )

    def test_layers_match_declared_attributes(self, data: Any) -> None:
        backbone = self.build_model({"backbone": self.backbone}, data.graph).backbone.eval()
        layers = backbone.propagate_subset(NodeSubset(data.graph)).layers
        for layer_index, layer in enumerate(layers[1:], 1):
            is_within_depth = torch.from_numpy(backbone.depth >= layer_index)
            assert_close(layer[~is_within_depth], layers[0][~is_within_depth])
            if backbone.unit_layers:
                assert_close(
                    layer[is_within_depth].norm(dim=1), torch.ones(int(is_within_depth.sum()))
                )
            if backbone.linear:
                a, b = torch.randn(2, 2, 5, backbone.dim)
                for function, argument_count in ((backbone.layer, 2), (backbone.message, 1)):
                    f_a, f_b, f_sum = (
                        function(layer_index, *x[:argument_count]) for x in (a, b, a + b)
                    )
                    message = f"`{function.__name__}` is not linear; set `linear = False`"
                    assert_close(f_sum, f_a + f_b, msg=message)
        layer_weights = [weight for weight in backbone.parameters() if weight is not backbone.table]
        assert not (backbone.linear and layer_weights), (
            f"{type(backbone).__name__} has parameters besides `table`; set `linear = False`"
        )


class ObjectiveContract(PairContract):
    objective: Any
    """A class or its import path."""

    @pytest.fixture(params=GRAPH_BACKBONES)
    def pair(self, request: Any) -> Config:
        return {"backbone": request.param, "ssl": self.objective}


class LossContract(PairContract):
    loss: Any
    """A class or its import path."""

    @pytest.fixture(params=["ntcf", "hrcf"])  # One backbone per geometry.
    def pair(self, request: Any) -> Config:
        return {"backbone": request.param, "loss": self.loss}
