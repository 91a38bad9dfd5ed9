"""Compare a sharded model with an unsharded one on each rank. `torchrun` starts this script.

Neither the 7 columns nor the 55 nodes are divisible by 3. It writes each case's error, or "".
"""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import arborec
from arborec import distributed
from arborec.backbones import Backbone
from arborec.distributed.collectives import TrafficCounter
from arborec.kernels import compiled
from arborec.sharding import ModelShards
from arborec.testing import generate_planted_graph
from tests.graphs import (
    GRAPH_BACKBONES,
    OBJECTIVES,
    build_small_model,
    make_random_batch,
    make_random_graph,
)


class GatedBackbone(Backbone):
    """A custom backbone that overrides only `layer`, with parameters and `F.dropout`."""

    def __init__(self, graph, *, dim=64):
        super().__init__(graph, dim, 2, reg=0.1)
        self.gate = nn.Linear(2 * dim, dim)

    def layer(self, number, own, neighbours):
        gate = self.gate(torch.cat([own, neighbours], dim=1)).sigmoid()
        return F.dropout(gate * neighbours, 0.3, self.training) + 0.01 * torch.randn_like(own)


class FallbackPoolingBackbone(Backbone):
    """Its `pool` uses operations without a sharding rule, including an in-place one."""

    linear = True

    def __init__(self, graph, *, dim=64):
        super().__init__(graph, dim, 2)

    def pool(self, layers, rows):
        output = layers[0] + layers[1]
        output[:, 0] = 1
        return output + torch.stack(layers).amax(dim=0).flip(1) + layers[2].norm(dim=1)[:, None]


CUSTOM_BACKBONES = [
    f"tests.runs.on_three_processes.{name}" for name in ("GatedBackbone", "FallbackPoolingBackbone")
]
CUSTOM_BACKBONES += ["examples.own_parts.Residual", "fkan"]
# One backbone per family runs with every objective, and the others with one.
REPRESENTATIVE_BACKBONES = ["lightgcn", "ntcf", "hrcf"]
CASES = [(b, ssl, {}) for b in REPRESENTATIVE_BACKBONES for ssl in ("none", *OBJECTIVES)]
CASES += [(b, "simgcl", {}) for b in GRAPH_BACKBONES if b not in REPRESENTATIVE_BACKBONES]
CASES += [("lightgcnpp", "lightgcl", {})]
CASES += [(b, ssl, {}) for b in CUSTOM_BACKBONES for ssl in ("simgcl", "lightgcl")]
CASES += [
    (b, "none", {"loss": x}) for b in REPRESENTATIVE_BACKBONES for x in ("bpr", "margin", "softmax")
]
CASES += [("ntcf", "simgcl", {"backbone.layer": "light", "backbone.pooling": "mean"})]
CASES += [("mf", "recdcl", {})]
FIT_BACKBONES = ["ntcf", "hrcf"]


def run_steps(model, graph, shards=None):
    """Return the terms and gradients of a small and a large batch, and the final embeddings."""
    step_results = []
    optimizer = model.optimizer(0.01, 0.01, max_move=0.05)
    world_size = 3 if shards else 1
    for triple_count in (2, 100):
        torch.manual_seed(triple_count)
        optimizer.zero_grad()
        with distributed.distribute_rows(dist.get_rank() if shards else 0, world_size):
            terms = torch.stack(list(model(make_random_batch(graph, triple_count)).values()))
        (terms.sum() / world_size).backward()
        grads = {name: w.grad for name, w in model.named_parameters()}
        if shards:
            shards.sum_gradients()
            grads["objective.backbone.table"] = shards.gather_full(shards.embedding_table.grad)
            dist.all_reduce(terms := terms.detach() / world_size)
        step_results += [terms, copy.deepcopy(grads)]
        optimizer.step()
    return step_results, model.compute_embeddings()


def check_steps(backbone, ssl, options, mesh):
    graph = make_random_graph(0, users=24)
    torch.manual_seed(0)
    unsharded = build_small_model(
        graph, backbone, ssl, options | {"backbone.dim": 7 + backbone.endswith("cf")}
    )
    sharded = copy.deepcopy(unsharded)
    shards = ModelShards(sharded, mesh)
    assert shards.embedding_table.shape[1] <= 3
    (actual, embeddings) = run_steps(sharded, graph, shards)
    (expected, expected_embeddings) = run_steps(unsharded, graph)
    assert_close(actual[:2], expected[:2], rtol=1e-7, atol=1e-9)
    # Adam divides by the gradient's magnitude, which amplifies rounding errors near 0.
    assert_close((actual, embeddings), (expected, expected_embeddings), rtol=1e-5, atol=1e-6)


def check_traffic(mesh):
    """Assert that LightGCN's step communicates only row sums, never embedding rows."""
    graph = make_random_graph(0)
    model = build_small_model(graph, "lightgcn", "none", {"backbone.dim": 300})
    TrafficCounter.sent_bytes = 0
    ModelShards(model, mesh)
    with distributed.distribute_rows(dist.get_rank(), 3):
        sum(model(make_random_batch(graph, 100)).values()).backward()
    assert 0 < TrafficCounter.sent_bytes <= 4 * 8 * (2 * 100 + graph.nodes)


def fit_and_test(backbone, directory, devices, checkpoint_path=None):
    """Fit and test with a custom Trainer that clips and accumulates gradients."""
    flags = {"backbone": {"name": backbone, "dim": 8}, "ssl": "simgcl", "batch_size": 300}
    module, data = arborec.build(generate_planted_graph(), **flags)
    trainer = Trainer(
        max_epochs=2,
        accelerator="cpu",
        devices=devices,
        strategy=arborec.ShardedStrategy() if devices > 1 else "auto",
        precision="64-true",
        gradient_clip_val=0.01,
        accumulate_grad_batches=2,
        callbacks=[ModelCheckpoint(directory, f"{backbone}-{devices}-{{epoch}}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint_path)
    scores = trainer.test(module, datamodule=data, verbose=False)[0]
    return {"weights": module.state_dict(), "scores": scores}


def get_assertion_error(check, *arguments):
    try:
        check(*arguments)
    except AssertionError as error:
        return repr(error)
    return ""


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    fit_results = {name: fit_and_test(name, directory, 3) for name in FIT_BACKBONES}
    for name in FIT_BACKBONES:
        fit_results[f"{name} resumed"] = fit_and_test(
            name, directory / "resumed", 3, directory / f"{name}-1-epoch=0.ckpt"
        )
    mesh = init_device_mesh("cpu", (3,))
    errors = {str(case): get_assertion_error(check_steps, *case, mesh) for case in CASES}
    errors["traffic"] = get_assertion_error(check_traffic, mesh)
    compiled.is_available = lambda like: False
    errors["portable kernels"] = get_assertion_error(check_steps, "ntcf", "simgcl", {}, mesh)
    (directory / f"errors{dist.get_rank()}.json").write_text(json.dumps(errors))
    torch.save(fit_results, directory / f"fits{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
