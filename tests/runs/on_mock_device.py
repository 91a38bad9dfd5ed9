"""Train and rank with every method on the mock device, and print the event counts as JSON."""

import copy
import json

import numpy as np
import torch

from arborec.config.registry import BUILT_IN_CLASSES
from arborec.evaluation import protocol
from arborec.kernels import compiled, transfers
from arborec.model import Trainable
from tests.graphs import PAIRS, build_small_model, make_random_batch, make_random_graph
from tests.runs.mock_device import DEVICE, record_device_events

GRAPH = make_random_graph(0, users=150)  # Ranking takes three blocks.
HELD_OUT = protocol.HeldOut(make_random_graph(1, users=150).interactions, *[GRAPH.interactions] * 2)
BATCHES = [make_random_batch(GRAPH, size, seed) for seed, size in enumerate([9, 400, 16])]
EXTRA_CASES = {
    "impgcn+simgcl": ("impgcn", "simgcl"),
    "fkan+lightgcl": ("fkan", "lightgcl", {"ssl.keys": 5}),
    "ntcf-mean+simgcl": ("ntcf", "simgcl", {"backbone.pooling": "mean"}),
    "lightgcn+softmax": ("lightgcn", "none", {"loss": "softmax"}),
    "hrcf+softmax": ("hrcf", "none", {"loss": "softmax"}),
}
INJECTED_BUGS = {
    "mix": lambda x: x * torch.ones(len(x)),
    "mix in backward": lambda x: x.register_hook(lambda grad: grad * torch.ones(len(x))),
    "item": lambda x: x.sum().item(),
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[np.arange(3)],
    "assignment": lambda x: x.detach().clone().__setitem__(0, 1),
    "blocking copy": lambda x: torch.tensor([1.0], device=x.device),
}


def run_step(model, optimizer, batches, step_index):
    torch.manual_seed(step_index)
    loss = sum(model(batches[step_index]).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train_and_rank(model):
    transfers._recent.clear()  # The previous model has cached these batches on the device.
    with record_device_events():
        optimizer = model.to(DEVICE).optimizer(0.01, max_move=1.0)
        batches = BATCHES
        if not model.reads_batch_on_host:  # The sampler creates its batches on the device.
            batches = [batch.move_to(model.backbone.table) for batch in BATCHES]
        run_step(model, optimizer, batches, 0)  # Uploads the graph and the constants.
    with record_device_events() as large_batch_events:
        run_step(model, optimizer, batches, 1)
    with record_device_events() as small_batch_events:
        loss = run_step(model, optimizer, batches, 2)
    with record_device_events() as ranking_events:
        scores = HELD_OUT.evaluate_ranking(
            model.eval().build_score_function(), [5], device=DEVICE
        ).scores
    device_values = [float(loss), *scores.values()]
    return {
        "large": large_batch_events,
        "small": small_batch_events,
        "ranking": ranking_events,
        "on_device": device_values,
    }


def run_on_device_and_host(model):
    host_model = copy.deepcopy(model)
    optimizer = host_model.optimizer(0.01, max_move=1.0)
    loss = [run_step(host_model, optimizer, BATCHES, step_index) for step_index in range(3)][-1]
    scores = HELD_OUT.evaluate_ranking(host_model.eval().build_score_function(), [5]).scores
    return train_and_rank(model) | {"on_host": [float(loss), *scores.values()]}


def run_with_injected_bug(inject_bug):
    model = build_small_model(GRAPH, "lightgcn")
    of_gap = model.loss.of_gap
    model.loss.of_gap = lambda gap: (inject_bug(gap), of_gap(gap))[1]
    return train_and_rank(model)


if __name__ == "__main__":
    compiled.is_available = lambda like: False  # The host must sample the same noise.
    protocol._GPU_BLOCK_SCORES = 0
    cases = {"+".join(pair): pair for pair in PAIRS} | EXTRA_CASES
    models = {name: build_small_model(GRAPH, *arguments) for name, arguments in cases.items()}
    for name, baseline_class in BUILT_IN_CLASSES["baseline"].items():
        if issubclass(baseline_class, Trainable):
            models[name] = baseline_class(GRAPH, dim=6).double()
    methods = {name: run_on_device_and_host(model) for name, model in models.items()}
    injected_bugs = {
        name: run_with_injected_bug(inject_bug) for name, inject_bug in INJECTED_BUGS.items()
    }
    print(json.dumps({"methods": methods, "injected_bugs": injected_bugs}))
