"""Test the GPU code path on a mock device."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from arborec.callbacks.history import History
from arborec.evaluation import device_topk, topk
from tests.run_helpers import start_python, wait_for_exit

# The maximum number of uploads in a baseline's step: (large batch, small batch).
MAX_UPLOADS = {
    "neumf": (3, 3),
    "ultragcn": (6, 6),
    "cml": (5, 5),
    "sml": (6, 6),
    "transcf": (8, 8),
    "lrml": (7, 7),
    "hae": (12, 12),
    "vaecf": (13, 13),
    "hvae": (13, 13),
}


@pytest.fixture(scope="module")
def device_results():
    return json.loads(wait_for_exit(start_python("-m", "tests.runs.on_mock_device"))[0])


def test_model_step_has_no_transfer_and_no_synchronization(device_results):
    for name in device_results["methods"].keys() - MAX_UPLOADS.keys():
        assert (
            device_results["methods"][name]["large"]
            == device_results["methods"][name]["small"]
            == {}
        ), name


def test_baseline_step_only_uploads_indices(device_results):
    for name, bounds in MAX_UPLOADS.items():
        counts = device_results["methods"][name]
        for size, max_uploads in zip(("large", "small"), bounds, strict=True):
            assert counts[size].keys() == {"uploads"}, (name, counts[size])
            assert counts[size]["uploads"] <= max_uploads, (name, size)


def test_ranking_of_three_blocks_synchronizes_once(device_results):
    for name, counts in device_results["methods"].items():
        uploads = 9 if name in ("hae", "vaecf", "hvae") else 6  # They also upload histories.
        assert counts["ranking"] == {"uploads": uploads, "downloads": 1, "waits": 1}, name


def test_device_losses_and_scores_match_host(device_results):
    for name, counts in device_results["methods"].items():
        assert counts["on_device"] == pytest.approx(counts["on_host"], rel=1e-9), name


def test_mock_device_detects_injected_bugs(device_results):
    for name, counts in device_results["injected_bugs"].items():
        assert counts["small"]["mix in aten.mul" if "mix" in name else "waits"] == 1, name


@pytest.mark.parametrize("seed", range(30))
def test_device_top_k_matches_host_with_ties_and_masked_items(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    width, k = rng.integers(1, 700), rng.integers(1, rng.choice([6, 60]))
    scores = rng.integers(rng.choice([1, 5, 60, 10**6]), size=(7, width)).astype(np.float32)
    seen_mask = csr_array(rng.random((7, width + 3)) < rng.choice([0, 0.3, 0.99]))
    expected = topk.rank_top_k(scores.copy(), np.arange(7), seen_mask, k)
    assert np.array_equal(device_topk.rank_top_k(torch.tensor(scores), seen_mask, k), expected)
    monkeypatch.setattr(device_topk, "_USERS_PER_FETCH", 4)
    user_blocks = np.array_split(np.arange(7), 4)
    actual = list(
        device_topk.iter_top_items(lambda users: scores[users], user_blocks, seen_mask, k)
    )
    assert [items.tolist() for items in actual] == [
        expected.items[block].tolist() for block in user_blocks
    ]


def test_history_times_steps_with_cuda_events_and_synchronizes_after_epoch(monkeypatch):
    gpu = SimpleNamespace(milliseconds=0, waits=0)

    class MockEvent(SimpleNamespace):
        def record(self, stream):
            self.timestamp = gpu.milliseconds

        def synchronize(self):
            gpu.waits += 1

        def elapsed_time(self, end):
            return end.timestamp - self.timestamp

    monkeypatch.setattr(torch.cuda, "Event", MockEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    optimizers = [SimpleNamespace(param_groups=[{"lr": 1}])]
    trainer = SimpleNamespace(
        optimizers=optimizers, train_dataloader="abc", current_epoch=0, world_size=1
    )
    module = SimpleNamespace(device=torch.device("cuda"), epoch_losses={})
    module.log = module.log_epoch = lambda *_, **__: None
    history, step = History(), SimpleNamespace(batch="triples")
    history.on_train_epoch_start(trainer, module)
    for index, duration in enumerate([9000, 2000, 2000]):
        history.on_train_batch_start(trainer, module, step, index)
        gpu.milliseconds += duration
        history.on_train_batch_end(trainer, module, None, step, index)
    assert gpu.waits == 0
    history.on_train_epoch_end(trainer, module)
    assert history.step_seconds == 2
