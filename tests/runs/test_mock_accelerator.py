"""End-to-end runs through Lightning on the mock device, under NCCL's rules, against CPU runs."""

import json

import pytest

import arborec
from arborec.testing import generate_planted_graph
from tests.run_helpers import read_epoch_rows, start_python, wait_for_exit

FIT_OPTIONS = {"epochs": 2, "batch_size": 600, "validate_every": 1}
FIT_OPTIONS |= {"trainer": {"precision": "64-true", "gradient_clip_val": 1.0}}
TRAINED_CASES = {
    "ntcf-simgcl": {"backbone": "ntcf", "backbone.layers": 2, "ssl": "simgcl", **FIT_OPTIONS},
    "hrcf-recdcl": {"backbone": "hrcf", "backbone.layers": 2, "ssl": "recdcl", **FIT_OPTIONS},
    "lightgcn-ncl": {"backbone": "lightgcn", "ssl": "ncl", "final": True, **FIT_OPTIONS},
    "ultragcn": {"baseline": "ultragcn", **FIT_OPTIONS},  # replicated, under DDP
}
CLOSED_FORM_CASES = {
    "popularity": {"baseline": "popularity"},
    "itemknn": {"baseline": "itemknn"},
    "ease": {"baseline": "ease", "baseline.user_power": 0.5, "refit": True},
    "chebycf": {"baseline": "chebycf", "baseline.rank": 8, "baseline.beta": 0.2},
    "wrmf": {"baseline": "wrmf", "baseline.sweeps": 1, "baseline.l2": 8},
}
FREE_BYTES = 4_000_000


def train_case(directory, options, device_count=1):
    run = arborec.train(generate_planted_graph(), out=directory, devices=device_count, **options)
    losses = [row["loss"] for row in read_epoch_rows(directory)] if run.metrics["epochs"] else []
    return {"losses": losses, "test": run.metrics["test"], "chosen": run.metrics.get("chosen")}


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mock_accelerator")
    wait_for_exit(start_python("-m", "tests.runs.on_mock_accelerator", directory))
    return directory


@pytest.fixture(scope="module")
def rank_results(results_directory):
    files = (results_directory / f"distributed/rank{rank}.json" for rank in (0, 1))
    return [json.loads(file.read_text()) for file in files]


@pytest.fixture(scope="module")
def single_device_results(results_directory):
    return json.loads((results_directory / "single/rank0.json").read_text())


@pytest.mark.parametrize("case", TRAINED_CASES)
def test_fit_on_two_devices_matches_cpu(rank_results, case, tmp_path, portable_kernels):
    expected = train_case(tmp_path, TRAINED_CASES[case])
    assert rank_results[0][case] == rank_results[1][case]
    assert rank_results[0][case]["losses"] == pytest.approx(expected["losses"], rel=1e-6)
    assert rank_results[0][case]["test"] == pytest.approx(expected["test"])


@pytest.mark.parametrize("case", CLOSED_FORM_CASES)
def test_closed_form_on_two_devices_matches_cpu(rank_results, case, tmp_path, portable_kernels):
    expected = train_case(tmp_path, CLOSED_FORM_CASES[case])
    assert rank_results[0][case] == rank_results[1][case]
    # The CPU and the device break ties between ItemKNN's neighbours differently.
    tolerance = 0.02 if case == "itemknn" else 1e-3
    assert rank_results[0][case]["test"] == pytest.approx(expected["test"], abs=tolerance)


def test_signal_to_one_rank_stops_both_and_run_resumes(rank_results):
    for results in rank_results:
        assert results["resumed"] == results["hrcf-recdcl"]["test"]


def test_search_result_of_rank_zero_is_used_on_every_rank(rank_results, tmp_path):
    expected = train_case(tmp_path, {"baseline": "itemknn", "baseline.neighbours": 1})
    for results in rank_results:
        assert results["disagreement"]["chosen"] == {"baseline.neighbours": 1}
        assert results["disagreement"]["test"] == pytest.approx(expected["test"], abs=0.02)


def test_ranks_issue_matching_collectives_in_the_same_order(rank_results):
    def select_calls(rank, names):
        return [call[1:] for call in rank_results[rank]["calls"] if call[0] in names]

    collectives = [
        [call for call in results["calls"] if call[0] not in ("send", "recv_")]
        for results in rank_results
    ]
    assert collectives[0] == collectives[1] != []
    # NCCL has no tags: it pairs each send with the peer's next receive.
    for rank in (0, 1):
        assert select_calls(rank, ["send"]) == select_calls(1 - rank, ["recv_"]) != []


def test_no_operation_mixes_host_and_device_tensors(rank_results, single_device_results):
    for results in (*rank_results, single_device_results):
        assert results["counts"].keys() == {"uploads", "downloads", "waits"}


def test_mock_collectives_reject_what_nccl_rejects(rank_results):
    expected_causes = ["CPU tensor", "non-contiguous", "int16", "outside batch_isend_irecv"]
    for cause, message in zip(expected_causes, rank_results[0]["invalid_tensors"], strict=True):
        assert cause in message


def test_auto_fits_every_member_on_the_device(single_device_results):
    metrics = single_device_results["auto"]
    assert list(metrics["parts"]) == ["popularity", "itemknn", "chebycf", "ease", "lightgcn"]
    assert metrics["test"]["recall@20"] > 0.9


def test_chebycf_block_size_follows_free_device_memory(single_device_results):
    # In one block, the (users, users) product would have 9 MB.
    assert single_device_results["max_tensor_bytes"] <= FREE_BYTES / 4


def test_closed_form_that_exceeds_device_memory_is_rejected(single_device_results):
    message = single_device_results["memory_error"]
    assert "EASE needs about" in message and "--trainer.accelerator cpu" in message


def test_closed_forms_disable_tf32(single_device_results):
    assert single_device_results["products"].keys() == {"ieee"}
