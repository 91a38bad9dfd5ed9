import pytest
import torch
from torch.testing import assert_close

from arborec.geometry import Lorentz, lorentz
from arborec.optim import Optimizer, apply_riemannian_step
from tests import oracles
from tests.graphs import build_small_model, make_random_batch, make_random_graph


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lorentz.exp_map_origin, lambda v: oracles.exp_map_origin(v)[:, 1:]),
        (lorentz.log_map_origin, lambda x: oracles.log_map_origin(oracles.lift_to_hyperboloid(x))),
    ],
)
def test_exp_and_log_maps_match_oracle(function, reference, kernel_backend):
    x = (torch.randn(40, 5) * torch.logspace(-2, 1, 40)[:, None]).double().requires_grad_()
    actual, expected, weights = function(x), reference(x), torch.randn_like(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, x, weights) for y in (actual, expected)))


@pytest.mark.parametrize("radius", [0.0, 1e-20, 1.0, 14.0, 1e3])
def test_lorentz_scores_and_gradients_are_finite_at_extreme_radii(radius):
    v = (radius * torch.nn.functional.normalize(torch.randn(3, 4))).requires_grad_()
    points = Lorentz().points(lorentz.log_map_origin(lorentz.exp_map_origin(v)))
    pairs = torch.tensor([[0, 0, 1], [0, 1, 2]]).numpy()
    scores = Lorentz().score_pairs(points, *pairs)
    assert scores.isfinite().all()
    assert torch.autograd.grad(scores.sum(), v)[0].isfinite().all()


def test_riemannian_sgd_matches_oracle_after_many_steps(kernel_backend):
    x = torch.randn(9, 4, dtype=torch.float64)
    momentum = torch.zeros_like(x)
    point = oracles.lift_to_hyperboloid(x)
    full_momentum = x.new_zeros(9, 5)
    for _ in range(50):
        grad = torch.randn_like(x)
        point, full_momentum = oracles.apply_riemannian_sgd(point, grad, full_momentum, 2e-3, 5e-3)
        apply_riemannian_step(x, grad, momentum, 2e-3, 5e-3)
    assert_close(x, point[:, 1:])
    assert_close(momentum, full_momentum[:, 1:])


def test_hrcf_embeddings_stay_on_hyperboloid_after_many_steps():
    graph = make_random_graph(0)
    model = build_small_model(graph, "hrcf", options={"backbone.layers": 2}).float()
    optimizer = model.optimizer(lr=5e-3, weight_decay=5e-3)
    for step in range(1000):
        optimizer.zero_grad()
        sum(model(make_random_batch(graph, 64, step)).values()).backward()
        optimizer.step()
    points = torch.cat(
        [lorentz.compute_time_coordinate(model.backbone.table), model.backbone.table], 1
    ).detach()
    error = oracles.compute_minkowski_product(points.double(), points.double()) + 1
    assert (error.abs() < 1e-6 * points[:, 0] ** 2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_optimizer_matches_adam_on_euclidean_parameters_across_reloads(dtype):
    actual, expected = (torch.ones(5, dtype=dtype, requires_grad=True) for _ in range(2))
    optimizer = Optimizer([{"params": [actual]}], 0.1, 0.01)
    reference = torch.optim.Adam([expected], 0.1, weight_decay=0.01)
    for _ in range(6):
        actual.grad = expected.grad = torch.randn(5, dtype=dtype)
        optimizer.step(), reference.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(actual, expected)


def test_max_move_clips_only_updates_that_exceed_it():
    start = torch.randn(2, 4, dtype=torch.float64)
    grad = torch.tensor([[1e3], [0.1]]) * torch.randn_like(start)
    unclipped, clipped = start.clone(), start.clone()
    for x, max_move in ((unclipped, None), (clipped, 0.02)):
        apply_riemannian_step(x, grad, torch.zeros_like(x), 1e-2, 0.0, max_move)
    distances = oracles.compute_squared_distance(
        oracles.lift_to_hyperboloid(start), oracles.lift_to_hyperboloid(clipped)
    ).sqrt()
    assert distances[0] == pytest.approx(0.02)
    assert_close(clipped[1], unclipped[1])
