"""Prints WarpRec's median training step in seconds. Runs in WarpRec's own environment.

python warprec_step.py TRAIN.npz MODEL

Only the step is timed: sampling, the data loader and the Trainer are excluded.
"""

import importlib
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np
import scipy.sparse
import torch

BATCH_SIZE, WARMUP_STEPS, TIMED_STEPS = 4096, 2, 10
COMMON_OPTIONS = {
    "embedding_size": 64,
    "batch_size": BATCH_SIZE,
    "epochs": 1,
    "learning_rate": 1e-3,
}
LIGHTGCN_OPTIONS = {"n_layers": 3, "reg_weight": 1e-4}
OPTIONS = {
    "LightGCN": LIGHTGCN_OPTIONS,
    "LightGCNpp": LIGHTGCN_OPTIONS | {"alpha": 0.6, "beta": -0.1, "gamma": 0.2},
    "NGCF": {
        "weight_size": [64] * 3,
        "node_dropout": 0.0,
        "message_dropout": 0.1,
        "reg_weight": 1e-5,
    },
    "SimGCL": LIGHTGCN_OPTIONS | {"lambda_": 0.5, "eps": 0.1, "temperature": 0.2},
    "XSimGCL": LIGHTGCN_OPTIONS | {"lambda_": 0.2, "eps": 0.2, "temperature": 0.15, "layer_cl": 1},
    "RecDCL": {"n_layers": 3, "gamma": 0.01, "alpha": 0.2, "beta": 10.0, "tau_momentum": 0.3}
    | {"poly_a": 1.0, "poly_c": 1e-7, "poly_e": 4},
}


def main(path: str, name: str) -> None:
    train = scipy.sparse.csr_matrix(scipy.sparse.load_npz(path))
    package = "warprec.recommenders.collaborative_filtering_recommender.graph_based"
    model = getattr(importlib.import_module(f"{package}.{name.lower()}"), name)(
        COMMON_OPTIONS | OPTIONS[name],
        dict(zip(("n_users", "n_items"), train.shape, strict=True)),
        interactions=SimpleNamespace(get_sparse=lambda: train),
    )
    model.log = lambda *_, **__: None
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    random, (users, items), seconds = np.random.default_rng(0), train.nonzero(), []
    for step in range(WARMUP_STEPS + TIMED_STEPS):
        edges = random.integers(train.nnz, size=BATCH_SIZE)
        triples = users[edges], items[edges], random.integers(train.shape[1], size=BATCH_SIZE)
        batch = [torch.tensor(side).long() for side in triples[: 2 if name == "RecDCL" else 3]]
        start = time.perf_counter()
        optimizer.zero_grad()
        model.training_step(batch, step).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[WARMUP_STEPS:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
