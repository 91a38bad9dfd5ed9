import csv
import logging

import hypothesis
import pytest
import torch

import arborec
from arborec.cli import main
from arborec.kernels import compiled
from arborec.testing import generate_planted_graph
from tests.run_helpers import SMALL_RUN_OPTIONS

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide the GPUs from all tests but test_cuda.py, and from their fixtures and child processes.

    CUDA reads `CUDA_VISIBLE_DEVICES` once, at collection, so this process also needs the patches.
    """
    with pytest.MonkeyPatch.context() as patch:
        if item.path.name != "test_cuda.py":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "is_initialized", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
        return (yield)


@pytest.fixture
def portable_kernels(monkeypatch):
    """Select the GPU's code path instead of the compiled CPU kernels."""
    monkeypatch.setattr(compiled, "is_available", lambda like: False)


@pytest.fixture(params=["compiled", "portable"])
def kernel_backend(request):
    if request.param == "portable":
        request.getfixturevalue("portable_kernels")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _isolate_wandb(tmp_path_factory):
    """Keep W&B offline and out of the user's home, in child processes too."""
    wandb_directory = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR"):
            patch.setenv(name, wandb_directory)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.delenv("WANDB_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def clicks_csv(tmp_path_factory):
    """The planted graph as a CSV file, with item names and with ids that are easy to misparse."""
    users, items = generate_planted_graph().nonzero()
    user_ids = ["007", "7", "NA", *(f"u{n}" for n in range(3, 120))]
    item_ids = ["=1+1", 'a,"b"', *(f"i{n}" for n in range(2, 90))]
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    with path.open("w", newline="") as file:
        rows = [(user_ids[u], item_ids[i], f"Item {i}") for u, i in zip(users, items, strict=True)]
        csv.writer(file).writerows([("user", "item", "title"), *rows])
    return path


@pytest.fixture
def train_small_model(clicks_csv, tmp_path, monkeypatch):
    """Return a function that trains for a few epochs on `clicks_csv`, in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    return lambda **flags: arborec.train(**{"data": clicks_csv} | SMALL_RUN_OPTIONS | flags)


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs the CLI in this process: (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        logging.getLogger("arborec").handlers = []
        return status, *capfd.readouterr()

    return run_main
