import sys
from collections import OrderedDict

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from arborec import kernels
from arborec.kernels import compiled, dense, memory, products, random, transfers

NGCF_INPUT_SHAPES = (20_011, 64), (20_011, 64), (128, 64), (64,)


@pytest.fixture(params=[False, True], ids=["avx2", "avx512"])
def avx512(request, monkeypatch):
    """With AVX-512, large float32 products run as convolutions on padded rows."""
    monkeypatch.setattr(dense, "_HAS_AVX512", request.param)


def assert_matches_reference(kernel, reference, *shapes, scale=1.0):
    """Compare the kernel in float32 with the reference in float64, in value and gradient."""
    inputs = [(scale * torch.randn(shape)).requires_grad_() for shape in shapes]
    float64_inputs = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = kernel(*inputs), reference(*float64_inputs)
    weights = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, inputs, weights)
    expected_gradients = torch.autograd.grad(expected, float64_inputs, weights.double())
    for a, b in zip([actual, *actual_gradients], [expected, *expected_gradients], strict=True):
        assert_close(a.double(), b, rtol=1e-4, atol=1e-4 * float(b.detach().abs().max()))


def test_matmul_transposed_matches_float64_with_and_without_avx512(avx512):
    a, b = torch.randn(5000, 130, generator=torch.Generator().manual_seed(0)).split([60, 70], 1)
    expected = (a.double().T @ b.double()).float()
    torch.testing.assert_close(dense.matmul_transposed(a, b), expected, atol=1e-3, rtol=1e-4)


def test_linear_matches_reference_above_convolution_threshold(avx512):
    assert_matches_reference(kernels.linear, F.linear, (5000, 70), (60, 70), (60,))
    assert_matches_reference(
        lambda x, w: kernels.linear(x, w).mul_(2), lambda x, w: 2 * x @ w.T, (5000, 70), (60, 70)
    )


@pytest.mark.parametrize(
    "width, dtype", [(64, torch.float32), (25, torch.float32), (3, float), (257, torch.float32)]
)
def test_streamed_product_matches_scipy_for_any_thread_count(width, dtype):
    rng, thread_count = np.random.default_rng(width), torch.get_num_threads()
    for row_count, density in [(1, 1.0), (127, 0.0), (128, 0.002), (1001, 0.05)]:
        matrix = scipy.sparse.random_array((row_count, 300), density=density, format="csr", rng=rng)
        x = torch.from_numpy(rng.normal(size=(width, 300))).to(dtype).T
        multiply = products.build_streamed_product(matrix, x)
        torch.set_num_threads(3)
        actual = multiply(x)
        torch.set_num_threads(thread_count)
        assert torch.equal(actual, multiply(x))
        assert_close(actual, torch.from_numpy(matrix @ x.numpy()).to(dtype))
    with pytest.raises(IndexError):
        multiply(x[:-1])


def test_deterministic_spmm_matches_dense_product(portable_kernels, monkeypatch):
    matrix = scipy.sparse.random_array((40, 30), density=0.2, format="csr", rng=0)
    operator, dense_matrix = kernels.SparseOperator(matrix), torch.from_numpy(matrix.toarray())
    operator.multiply_dense(torch.ones(30, 5))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.Tensor, "__matmul__", None)
    assert_matches_reference(lambda x: kernels.spmm(operator, x)[0], dense_matrix.mm, (30, 5))


def test_device_index_is_cached_until_array_changes(monkeypatch):
    monkeypatch.setattr(transfers, "_recent", OrderedDict())
    device, rows = torch.empty(0, device="meta"), np.arange(1000)
    uploaded = kernels.to_device_index(rows, device)
    for other_index in range(2 * transfers._REMEMBERED):
        kernels.to_device_index(np.array([other_index]), device)
        assert kernels.to_device_index(rows.copy(), device) is uploaded
    assert len(transfers._recent) == transfers._REMEMBERED
    rows[1] = 7  # The cache key does not include this entry.
    assert kernels.to_device_index(rows, device) is not uploaded


def test_streamed_spmm_on_selected_rows_matches_dense_product():
    matrix = scipy.sparse.random_array((900, 900), density=0.6, format="csr", rng=0)
    rows, dense_matrix = np.arange(0, 900, 2)[:-9], torch.from_numpy(matrix.toarray())
    operator = kernels.SparseOperator(matrix).select_rows(rows)
    assert operator.matrix.nnz > products._COMPILE_THRESHOLD
    assert_matches_reference(
        lambda x: kernels.spmm(operator, x)[0], lambda x: dense_matrix[rows] @ x, (900, 64)
    )


def apply_reference_ngcf_layer(a, b, weight, bias, dropout):
    return random.apply_activation((a + b) @ weight[:64] + (a * b) @ weight[64:] + bias, dropout)


def run_ngcf_layer(layer, inputs, output_gradient, dropout):
    """Return the output of `layer`, then the gradient of each input."""
    torch.manual_seed(1)
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = layer(*inputs, dropout)
    return out.detach(), *torch.autograd.grad(out, inputs, output_gradient.to(out))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fused_ngcf_layer_matches_reference_across_blocks(dropout, kernel_backend, avx512):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in NGCF_INPUT_SHAPES]
    arguments = inputs, torch.randn_like(inputs[0]), dropout
    actual = run_ngcf_layer(kernels.mix_and_activate, *arguments)
    assert_close(actual, run_ngcf_layer(apply_reference_ngcf_layer, *arguments))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fused_ngcf_layer_in_float32_matches_float64_reference(dropout, avx512):
    # Multiples of 1/4 give exact pre-activations, so no rounding flips LeakyReLU's slope.
    inputs = [(4 * torch.randn(shape)).round() / 4 for shape in NGCF_INPUT_SHAPES]
    inputs[-1] += 1 / 128  # No pre-activation is 0.
    arguments = torch.randn_like(inputs[0]), dropout
    actual = run_ngcf_layer(kernels.mix_and_activate, inputs, *arguments)
    expected = run_ngcf_layer(apply_reference_ngcf_layer, [x.double() for x in inputs], *arguments)
    for a, b in zip(actual, expected, strict=True):
        assert_close(a.double(), b, rtol=1e-4, atol=1e-4 * float(b.abs().max()))


@pytest.mark.parametrize("store_scores", [False, True])
@pytest.mark.parametrize("scale", [0.3, 2.0], ids=["bounded", "overflowing"])
def test_logsumexp_matches_reference_across_blocks(
    scale, store_scores, kernel_backend, avx512, monkeypatch
):
    if not store_scores:
        # `kernels.logsumexp` is the function, which shadows its module.
        monkeypatch.setattr(sys.modules["arborec.kernels.logsumexp"], "_MAX_STORED_SCORES", 0)
    shapes, weights = ((701, 48), (3001, 48)), torch.rand(701)
    assert_matches_reference(
        kernels.logsumexp, lambda q, k: (q @ k.T).logsumexp(1), *shapes, scale=scale
    )
    assert_matches_reference(
        lambda q, k: kernels.sum_logsumexp(q, k, weights),
        lambda q, k: (q @ k.T).logsumexp(1) @ weights.double(),
        *shapes,
        scale=scale,
    )


def test_pair_dots_handles_duplicates_and_rejects_out_of_range_index(kernel_backend):
    a, b = np.random.default_rng(0).integers(9, size=(2, 300))
    assert_matches_reference(
        lambda x, y: kernels.compute_pair_dots(x, y, a, b),
        lambda x, y: (x @ y.T)[a, b],
        (9, 5),
        (11, 5),
    )
    with pytest.raises(IndexError):
        kernels.compute_pair_dots(torch.ones(3, 2), torch.ones(11, 2), a, b)


def sample_compiled_uniform(like):
    """Return the uniform samples that the next compiled kernel would generate."""
    key = random._key(like.shape[1])
    with np.errstate(over="ignore"):
        return (
            torch.from_numpy(random._draw.py_func(key, np.arange(like.numel())))
            .view_as(like)
            .to(like)
        )


@pytest.mark.parametrize("fused", [random.add_signed_noise, random.apply_activation])
def test_fused_random_kernel_matches_portable_path_on_same_samples(fused, monkeypatch):
    x = torch.randn(50, 7, dtype=torch.float64)
    x[3] = 0
    x, weights = x.requires_grad_(), torch.randn_like(x)
    weights[3] = 0  # unit() is not differentiable at the origin.

    def run_forward_and_backward():
        torch.manual_seed(1)
        out = fused(x, 0.4)
        return out, torch.autograd.grad(out, x, weights)

    actual = run_forward_and_backward()
    monkeypatch.setattr(compiled, "is_available", lambda like: False)
    monkeypatch.setattr(random, "sample_uniform", sample_compiled_uniform)
    assert_close(actual, run_forward_and_backward())


def test_compiled_samples_are_uniform_and_uncorrelated():
    first, second = (sample_compiled_uniform(torch.empty(2000, 64)).numpy() for _ in range(2))
    assert scipy.stats.kstest(first.ravel(), "uniform").pvalue > 0.001
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_compiled_dropout_is_independent_of_thread_count():
    x, original_count, outputs = torch.randn(999, 16), torch.get_num_threads(), []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        torch.manual_seed(0)
        outputs.append(random.apply_activation(x, 0.5))
        assert torch.get_num_threads() == thread_count
    torch.set_num_threads(original_count)
    assert torch.equal(*outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("row_count", [None, 0, 9001])
def test_allocate_table_aligns_to_cache_line(dtype, row_count):
    table = memory.allocate_table(torch.zeros(9000, 31, dtype=dtype), row_count)
    assert (table.shape, table.dtype) == ((9000 if row_count is None else row_count, 31), dtype)
    assert table.is_contiguous()
    assert table.data_ptr() % 64 == 0
