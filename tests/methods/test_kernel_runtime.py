"""Numba's kernels in worker processes and across upgrades, and the precision of products."""

import multiprocessing
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from arborec import kernels
from arborec.kernels import compiled


def double_values(values):
    return 2 * values


@pytest.fixture
def count_cache_hits(tmp_path, monkeypatch):
    """Return a function that compiles `double_values` again, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compile_and_count_hits():
        kernel = compiled.compile_serial(double_values)
        assert kernel(3) == 6
        return kernel.stats.cache_hits.total()

    return compile_and_count_hits


def test_cache_misses_after_any_kernel_source_changes(count_cache_hits, monkeypatch):
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    monkeypatch.setattr(compiled, "_hash_kernel_sources", lambda: "after an upgrade")
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


@pytest.mark.parametrize("content", [b"", b"not a pickle"])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_damaged_cache_is_rebuilt(count_cache_hits, tmp_path, suffix, content):
    count_cache_hits()
    (path,) = Path(tmp_path).rglob(f"*.{suffix}")
    path.write_bytes(content)
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def send_row_dots(connection, table):
    connection.send((compiled.is_available(table), kernels.compute_row_dots(table, table).numpy()))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_runs_compiled_kernels():
    table = torch.randn(50, 4)
    expected = kernels.compute_row_dots(table, table)  # starts Numba's threads
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    process = context.Process(target=send_row_dots, args=(sender, table))
    process.start()
    process.join(60)
    assert process.exitcode == 0
    is_available, actual = receiver.recv()
    assert is_available
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_full_precision_overrides_and_restores_global_setting():
    backends = {"cpu": torch.backends.mkldnn.matmul, "meta": torch.backends.cuda.matmul}
    torch.set_float32_matmul_precision("high")
    try:
        for device, backend in backends.items():
            with kernels.full_precision(torch.empty(0, device=device)):
                assert backend.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
