"""The HRCF paper's baselines against their equations, written out pair by pair."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from torch.autograd.functional import jacobian
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from arborec.baselines import CML, HAE, HVAE, LRML, SML, VAECF, WRMF, TransCF
from arborec.config.run import RunConfig
from arborec.graph import Batch, Graph
from arborec.serving.fold_in import LeastSquaresFoldIn
from tests.graphs import compute_gradients, make_random_batch, make_random_graph

# Some interactions count twice.
GRAPH = Graph(make_random_graph(0).interactions.toarray() * np.resize([1, 1, 2], (23, 31)))
R = torch.from_numpy(GRAPH.interactions.toarray()).double()
BATCH = make_random_batch(GRAPH, 60)
U, I, J = BATCH.users, BATCH.positives - GRAPH.users, BATCH.negatives - GRAPH.users  # noqa: E741
HISTORY_USERS = U[: int(np.ceil(60 * GRAPH.users / float(R.sum())))]
TRAINABLE_BASELINES = [CML, TransCF, LRML, SML, VAECF, HAE, HVAE]


def build_perturbed_model(model_class, **options):
    model = model_class(GRAPH, dim=4, **options).double()
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def assert_matches_reference(model, scores, terms):
    """Compare scores, loss terms and gradients. The reference must sample inside `fork_rng`."""
    assert_close(model.build_score_function()(np.arange(GRAPH.users)), scores)
    actual = model(BATCH)
    assert_close(actual, terms)
    assert_close(
        *(compute_gradients(sum(loss_terms.values()), model) for loss_terms in (actual, terms))
    )


def get_broadcast_embeddings(model):
    """Return the embeddings, with shapes (users, 1, dim) and (1, items, dim)."""
    return model.table[: GRAPH.users, None], model.table[None, GRAPH.users :]


def compute_squared_norm(x):
    return x.square().sum(dim=-1)


def test_cml_matches_reference(kernel_backend):
    model = build_perturbed_model(CML, margin=0.3, negatives=5)
    users, user_index = np.unique(U, return_inverse=True)
    with torch.random.fork_rng():
        negatives = model.sample_negatives(users)[user_index] - GRAPH.users
    assert not R[U[:, None], negatives].any()
    d = compute_squared_norm(torch.sub(*get_broadcast_embeddings(model)))
    hinges = 0.3 + d[U, I][:, None] - d[U[:, None], negatives]
    rank = (hinges > 0).double().mean(dim=1) * GRAPH.items
    assert_matches_reference(
        model, -d, {"hinge": (hinges.amax(dim=1).relu() * (1 + rank).log()).mean()}
    )


def test_sml_matches_reference():
    model = build_perturbed_model(SML, item_weight=0.3, margin_weight=0.7)
    u, i = get_broadcast_embeddings(model)
    d, item_distances = compute_squared_norm(u - i), compute_squared_norm(i[0, I] - i[0, J])
    user_margins, item_margins = model.margins[U], model.margins[BATCH.positives]
    terms = {
        "hinge": (d[U, I] - d[U, J] + user_margins).relu().mean(),
        "item_hinge": 0.3 * (d[U, I] - item_distances + item_margins).relu().mean(),
        "margins": -0.7 * (user_margins.mean() + item_margins.mean()),
    }
    assert_matches_reference(model, -d, terms)


def test_transcf_matches_reference():
    model = build_perturbed_model(TransCF, margin=0.5, distance_reg=0.2, neighbour_reg=0.3)
    u, i = get_broadcast_embeddings(model)
    u_mean = R @ i[0] / R.sum(dim=1).clamp_min(1)[:, None]
    i_mean = R.T @ u[:, 0] / R.sum(dim=0).clamp_min(1)[:, None]
    d = compute_squared_norm(u + u_mean[:, None] * i_mean - i)
    terms = {
        "hinge": (0.5 + d[U, I] - d[U, J]).relu().mean(),
        "distance": 0.2 * d[U, I].mean(),
        "neighbours": 0.3
        * (
            compute_squared_norm(u[:, 0] - u_mean)[U] + compute_squared_norm(i[0] - i_mean)[I]
        ).mean(),
    }
    assert_matches_reference(model, -d, terms)


def test_lrml_matches_reference(monkeypatch):
    monkeypatch.setattr("arborec.baselines.lrml._CPU_BLOCK_SCORES", 1000)  # several blocks
    model = build_perturbed_model(LRML, margin=0.5, slots=3)
    u, i = get_broadcast_embeddings(model)
    translated = u + (u * i @ model.keys.T).softmax(dim=2) @ model.memory
    d = compute_squared_norm(translated - i)
    assert_matches_reference(
        model,
        -d,
        {"hinge": (0.5 + d[U, I] - compute_squared_norm(translated[U, I] - i[0, J])).relu().mean()},
    )


def test_sml_step_projects_into_unit_ball_and_clamps_margins():
    model = build_perturbed_model(SML)
    model.table.data[::2] *= 9
    interior_points = model.table.data[1::2].div_(9).clone()
    model.margins.data *= torch.randn(GRAPH.nodes)
    model.optimizer(lr=1.0).step()  # Without gradients, only the projection applies.
    assert_close(compute_squared_norm(model.table[::2]), torch.ones(27).double())
    assert_close(model.table[1::2], interior_points)
    assert (model.margins.min(), model.margins.max()) == (0, 1)


def decode_latent(model, latent):
    return latent @ model.decoder[:, :-1].T + model.decoder[:, -1]


def encode_histories(model, histories):
    """Return the posterior's mean and standard deviation, each of shape (users, dim)."""
    mean, log_variance = (histories @ model.encoder + model.bias).chunk(2, dim=1)
    return mean, (log_variance / 2).exp()


def compute_negative_log_likelihood(model, latent):
    return -(R[HISTORY_USERS] * decode_latent(model, latent).log_softmax(dim=1)).sum(dim=1).mean()


def get_normalized_histories(model):
    """Return the model's L2-normalized inputs, which have float32 rounding."""
    inputs = torch.from_numpy(model.inputs.matrix.toarray()).double()
    assert_close(inputs, R / R.norm(dim=1, keepdim=True).clamp_min(1), atol=1e-6, rtol=0)
    return inputs


def test_vaecf_matches_reference():
    model = build_perturbed_model(VAECF, dropout=0.5, beta=0.6, warmup=4)
    model.start_epoch(1)
    inputs = get_normalized_histories(model)
    seen = inputs[HISTORY_USERS]
    with torch.random.fork_rng():
        seen[seen > 0] *= 2 * (torch.rand(int(seen.count_nonzero())) >= 0.5)
        mean, std = encode_histories(model, seen)
        latent = mean + std * torch.randn_like(mean)
    kl = kl_divergence(Normal(mean, std), Normal(0, 1)).sum(dim=1).mean()
    terms = {"likelihood": compute_negative_log_likelihood(model, latent), "kl": 0.3 * kl}
    assert_matches_reference(model, decode_latent(model, encode_histories(model, inputs)[0]), terms)


def exp_map_origin(v, c):
    scaled_norm = c**0.5 * v.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return scaled_norm.tanh() * v / scaled_norm


def log_map_origin(x, c):
    scaled_norm = c**0.5 * x.norm(dim=-1, keepdim=True)
    return scaled_norm.atanh() * x / scaled_norm


def mobius_add(x, y, c):
    xx, xy, yy = ((a * b).sum(dim=-1, keepdim=True) for a, b in ((x, x), (x, y), (y, y)))
    return ((1 + 2 * c * xy + c * yy) * x + (1 - c * xx) * y) / (1 + 2 * c * xy + c**2 * xx * yy)


def test_hae_matches_reference():
    model, c = build_perturbed_model(HAE, curvature=0.02), 0.02
    hidden = mobius_add(exp_map_origin(R @ model.encoder, c), exp_map_origin(model.bias, c), c)
    weight, bias = model.decoder[:, :-1], model.decoder[:, -1]
    scores = mobius_add(
        exp_map_origin(log_map_origin(hidden, c) @ weight.T, c), exp_map_origin(bias, c), c
    )
    assert_matches_reference(
        model, scores, {"squared_error": compute_squared_norm(scores - R)[HISTORY_USERS].mean()}
    )


def test_hvae_matches_reference():
    """The reference densities use Jacobians, which tests the closed-form volume element."""
    model, c = build_perturbed_model(HVAE, curvature=0.3, dropout=0, beta=0.5), 0.3
    mean, std = encode_histories(model, get_normalized_histories(model))
    centres, std = exp_map_origin(mean / 2, c), std[HISTORY_USERS]
    with torch.random.fork_rng():
        tangents = std * torch.randn_like(std)
    latents = mobius_add(centres[HISTORY_USERS], exp_map_origin(tangents / 2, c), c)

    def compute_log_density(centre, scale, tangent):
        jacobian_matrix = jacobian(
            lambda v: mobius_add(centre, exp_map_origin(v / 2, c), c), tangent, create_graph=True
        )
        return Normal(0, scale).log_prob(tangent).sum() - jacobian_matrix.logdet()

    origin = torch.zeros(4).double()
    kl = sum(
        compute_log_density(centre, scale, tangent)
        - compute_log_density(origin, origin + 1, 2 * log_map_origin(latent, c))
        for centre, scale, tangent, latent in zip(
            centres[HISTORY_USERS], std, tangents, latents, strict=True
        )
    )
    terms = {
        "likelihood": compute_negative_log_likelihood(model, latents),
        "kl": 0.5 * kl / len(latents),
    }
    assert_matches_reference(model, decode_latent(model, centres), terms)


@pytest.mark.parametrize("model_class", [HAE, HVAE])
def test_poincare_gradients_are_finite_at_origin_and_boundary(model_class):
    model = model_class(GRAPH, dim=4, curvature=1.0)
    for scale in (30, 0):
        model.encoder.data *= scale
        actual = compute_gradients(sum(model(BATCH).values()), model)
        assert all(gradient.isfinite().all() for gradient in actual.values())


@pytest.mark.parametrize("model_class", TRAINABLE_BASELINES)
def test_baseline_has_valid_recipe_and_space_and_accepts_single_triple(model_class):
    config = RunConfig.parse({"baseline": model_class.__name__}).apply_recipe(GRAPH)
    flags = {key.removeprefix("baseline."): value for key, value in config.to_flags().items()}
    assert (
        model_class.recipe(GRAPH).items() <= flags.items()
        and model_class.space.keys() <= flags.keys()
    )
    terms = config.build_model(GRAPH)(Batch(*(side[:1] for side in BATCH.sides)))
    assert sum(terms.values()).isfinite()


def test_wrmf_converges_and_fold_in_reproduces_user_embeddings(kernel_backend):
    scorer = WRMF(GRAPH, dim=3, alpha=2, l2=1.5, sweeps=60).fit()
    x, y = (torch.tensor(t, requires_grad=True) for t in (scorer.users, scorer.items))
    loss = ((1 + 2 * R) * (R.sign() - x @ y.T) ** 2).sum() + 1.5 * compute_squared_norm(
        torch.cat([x, y])
    ).sum()
    assert loss < 0.5 * ((1 + 2 * R) * R.sign()).sum()  # 0 is stationary too
    assert torch.cat(torch.autograd.grad(loss, (x, y))).abs().max() < 0.05
    folded_in = scorer.build_fold_in(GRAPH.interactions).embed_histories(GRAPH.interactions)
    assert folded_in == pytest.approx(scorer.users, abs=1e-3)


def test_wrmf_contributions_sum_to_scores():
    items, history = torch.randn(9, 3).numpy(), csr_array([[0, 2, 0, 1, 0, 0, 1, 0, 0.0]])
    fold_in = LeastSquaresFoldIn(items, alpha=3, l2=0.5)
    contributions = fold_in.compute_contributions(history.indices, history.data, np.arange(9))
    assert contributions.sum(axis=0) == pytest.approx(items @ fold_in.embed_histories(history)[0])
