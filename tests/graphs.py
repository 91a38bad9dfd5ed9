"""Small seeded graphs, and models on them."""

import numpy as np
import torch

from arborec.config.run import RunConfig
from arborec.graph import Batch, Graph

GRAPH_BACKBONES = ["lightgcn", "lightgcnpp", "ngcf", "ntcf", "hgcf", "hrcf"]
OBJECTIVES = ["simgcl", "xsimgcl", "lightgcl", "recdcl", "nlgcl", "sgl", "ncl", "directau"]
PAIRS = [(b, s) for b in GRAPH_BACKBONES for s in ["none", *OBJECTIVES]]
PAIRS += [("mf", "none"), ("mf", "recdcl"), ("mf", "directau")]


def make_random_graph(seed, users=23, items=31):
    """Return a graph with skewed degrees, an isolated user and an isolated item."""
    rng = np.random.default_rng(seed)
    edge_probability = np.outer(rng.uniform(0.2, 1, users), rng.uniform(0.3, 1, items) ** 3)
    dense = rng.random((users, items)) < edge_probability
    dense[rng.integers(users)] = dense[:, rng.integers(items)] = False
    return Graph(dense)


def make_random_batch(graph, triple_count, seed=0):
    rng = np.random.default_rng(seed)
    users, items = (side.astype(np.int64) for side in graph.interactions.nonzero())
    edges = rng.integers(len(users), size=triple_count)
    negatives = rng.integers(graph.items, size=triple_count)
    return Batch(users[edges], graph.users + items[edges], graph.users + negatives)


def fill_default_flags(flags):
    """Return `flags` with the default value of each missing flag."""
    return RunConfig.parse(flags).to_flags()


def build_small_model(graph, backbone, ssl="none", options=None):
    """Return a small float64 model, perturbed so that no bias is 0 and no scale is 1."""
    config = {"backbone": backbone, "ssl": ssl, "backbone.dim": 6} | (options or {})
    config |= {"ssl.warmup": 0, "ssl.clusters": 4, "ssl.iterations": 2} if ssl == "ncl" else {}
    model = RunConfig.parse(config).build_model(graph).double()
    torch.manual_seed(1)  # Equal arguments give equal weights.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
        if backbone == "impgcn":  # Large grouping biases would put all users in one group.
            for bias in model.backbone.grouping[1::2]:
                bias.mul_(0.05)
    model.start_epoch(0)
    return model


def compute_gradients(loss, model):
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, gradients, strict=True))
