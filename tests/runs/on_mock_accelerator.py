"""Run commands on the mock accelerator, with one and two ranks, and save JSON results."""

import json
import multiprocessing
import os
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the first dispatch mode would import it in each forked process
import torch.distributed as dist
from pytorch_lightning import Callback
from scipy.sparse import random_array
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arborec import auto, train
from arborec.baselines import EASE, WRMF, ChebyCF, ItemKNN
from arborec.baselines.device import evaluate_scorer
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.errors import ArborecError, Interrupted
from arborec.evaluation.protocol import HeldOut
from arborec.graph import Graph
from arborec.kernels import compiled
from arborec.testing import generate_planted_graph
from tests.runs.mock_accelerator import device_state, use_mock_accelerator
from tests.runs.mock_device import DEVICE, MockDeviceTensor
from tests.runs.test_mock_accelerator import (
    CLOSED_FORM_CASES,
    FREE_BYTES,
    TRAINED_CASES,
    train_case,
)

DENSE_PRODUCTS = {"mm", "addmm", "bmm", "linalg_cholesky_ex", "cholesky_inverse"}


class SignalOnRankOne(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)


class RankDependentItemKNN(ItemKNN):
    """An ItemKNN whose search result differs between ranks."""

    def search_options(self, validator):
        return ItemKNN(self.graph, neighbours=1 + 50 * dist.get_rank()).search_options(validator)


class Tf32Tracker(TorchDispatchMode):
    """Counts the device's dense products by whether TF32 is enabled."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in DENSE_PRODUCTS and isinstance(
            args[0], MockDeviceTensor
        ):
            self.counts[torch.backends.cuda.matmul.fp32_precision] += 1
        return operation(*args, **kwargs or {})


class TensorSizeTracker(TorchDispatchMode):
    max_bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, MockDeviceTensor):
                self.max_bytes = max(self.max_bytes, tensor.nbytes)
        return result


def stop_and_resume(directory):
    options = TRAINED_CASES["hrcf-recdcl"] | {"callbacks": [SignalOnRankOne()]}
    try:
        train(generate_planted_graph(), out=directory, devices=2, **options)
    except Interrupted:
        return train(generate_planted_graph(), resume=directory).metrics["test"]


def get_error_message(function):
    try:
        function()
    except (RuntimeError, ArborecError) as error:
        return str(error)


def send_invalid_tensors():
    tensor = torch.zeros(2, 3, device=DEVICE)
    invalid_tensors = [tensor.cpu(), tensor.T, tensor.short()]
    messages = [get_error_message(lambda x=x: dist.all_reduce(x)) for x in invalid_tensors]
    return [*messages, get_error_message(lambda: dist.isend(tensor, 1 - dist.get_rank()))]


def run_distributed(directory, rank):
    os.environ["LOCAL_RANK"] = str(rank)
    cases = TRAINED_CASES | CLOSED_FORM_CASES | {"disagreement": {"baseline": RankDependentItemKNN}}
    results = {name: train_case(directory / name, options, 2) for name, options in cases.items()}
    results["resumed"] = stop_and_resume(directory / "resumed")
    return results | {"invalid_tensors": send_invalid_tensors()}


def measure_max_tensor_bytes(method, options):
    """Fit and evaluate with many users, few items and little free memory."""
    rng = np.random.default_rng(0)
    fitted, targets = (random_array((1500, 12), density=0.3, rng=rng) > 0 for _ in range(2))
    graph = Graph(fitted)
    held_out = HeldOut(targets.tocsr(), graph.interactions, graph.interactions)
    with TensorSizeTracker() as tracker:
        evaluate_scorer(method(graph, **options).fit(DEVICE), held_out, [2], device=DEVICE)
    return tracker.max_bytes


def count_products_by_precision():
    data = InteractionDataModule(generate_planted_graph())
    methods = [
        EASE(data.graph, l2=10),
        ChebyCF(data.graph, beta=0.3, rank=4, alpha=0.3, square=0),
        WRMF(data.graph, alpha=8, l2=8, sweeps=1),
    ]
    with Tf32Tracker() as tracker:
        for method in methods:
            method.search_hyperparameters(data.build_held_out("valid"), device=DEVICE)
            evaluate_scorer(method.fit(DEVICE), data.build_held_out("test"), [2], device=DEVICE)
    return tracker.counts


def run_single_device(directory, rank):
    results = {
        "auto": auto(generate_planted_graph(), out=directory / "auto", epochs=2, final=True).metrics
    }
    results["products"] = count_products_by_precision()
    device_state.free_bytes = FREE_BYTES
    results["max_tensor_bytes"] = measure_max_tensor_bytes(ChebyCF, {"rank": 4, "square": 1.0})
    device_state.free_bytes = 100_000
    options = {"baseline": "ease", "out": directory / "refused"}
    return results | {
        "memory_error": get_error_message(lambda: train(generate_planted_graph(), **options))
    }


def save_results(function, directory, rank):
    with use_mock_accelerator() as record:
        results = function(directory, rank)
    results |= {"calls": record.calls, "counts": record.counts}
    (directory / f"rank{rank}.json").write_text(json.dumps(results))


def run_ranks(function, directory, rank_count):
    """Fork, so that the ranks share one import of PyTorch."""
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=save_results, args=(function, directory, rank))
        for rank in range(rank_count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)


if __name__ == "__main__":
    compiled.is_available = lambda like: False  # as in the CPU reference
    torch.set_float32_matmul_precision("high")  # TF32, as Lightning advises
    with socket.create_server(("127.0.0.1", 0)) as server:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.getsockname()[1]))
    run_ranks(run_distributed, Path(sys.argv[1], "distributed"), 2)
    run_ranks(run_single_device, Path(sys.argv[1], "single"), 1)
