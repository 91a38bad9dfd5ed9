import numpy as np
import pytest
import scipy.stats
import torch
from scipy.sparse import csr_array

from arborec.datamodules.batches import TripleLoader
from arborec.errors import ArborecError
from arborec.kernels import sampling
from arborec.kernels.device_sampling import DeviceInteractions, draw_integers
from tests.graphs import make_random_graph


def collect_epoch(loader):
    return np.concatenate([np.stack(step.batch.sides) for step in loader], axis=1)


@pytest.mark.parametrize("sampler", ["interactions", "users"])
@pytest.mark.parametrize("seed", range(5))
def test_loader_samples_seen_positives_and_unseen_negatives(sampler, seed, kernel_backend):
    graph = make_random_graph(seed)
    loader = TripleLoader(graph.interactions, 17, seed, sampler)
    dense = graph.interactions.toarray()
    users, positives, negatives = first = collect_epoch(loader)
    assert len(users) == graph.interactions.nnz
    assert dense[users, positives - graph.users].all()
    assert not dense[users, negatives - graph.users].any()
    assert not np.array_equal(first, collect_epoch(loader))
    if sampler == "interactions":
        assert len(set(zip(users, positives, strict=True))) == len(users)


def sample_reference_epoch(counts, seed, epoch_index, sampler, step_count):
    """Return the triples and per-step seeds that a resumed checkpoint depends on."""
    rng = np.random.default_rng([seed, epoch_index])
    seen, unseen = ([np.flatnonzero(row) for row in mask] for mask in (counts, counts == 0))
    pairs = [(u, i) for u, i in np.argwhere(counts) if len(unseen[u]) for _ in range(counts[u, i])]
    if sampler == "users":
        eligible_users = sorted({user for user, _ in pairs})
        users = np.sort(np.take(eligible_users, rng.integers(len(eligible_users), size=len(pairs))))
        pairs = [(user, seen[user][rng.integers(len(seen[user]))]) for user in users]
    triples = np.array([(u, i, unseen[u][rng.integers(len(unseen[u]))]) for u, i in pairs])
    triples[:, 1:] += len(counts)
    return triples[rng.permutation(len(triples))].T, rng.integers(1 << 62, size=step_count).tolist()


@pytest.mark.parametrize("sampler", ["interactions", "users"])
@pytest.mark.parametrize("seed", range(6))
def test_loader_matches_reference_sampler_with_small_chunks(sampler, seed, monkeypatch):
    monkeypatch.setattr("arborec.datamodules.batches._TRIPLE_CHUNK_SIZE", 37)
    monkeypatch.setattr(sampling, "_WORD_CHUNK_SIZE", 11)
    counts = make_random_graph(seed).interactions.toarray().astype(int)
    # A user with a single candidate consumes no random number.
    counts[1], counts[2] = np.arange(31) != 5, np.arange(31) == 5
    if seed % 2:
        counts[3], counts[4] = 1, 3 * counts[4]
    loader = TripleLoader(csr_array(counts), 17, seed, sampler)
    for epoch_index in range(2):
        steps = list(loader)
        triples, seeds = sample_reference_epoch(counts, seed, epoch_index, sampler, len(steps))
        assert np.array_equal(collect_epoch(steps), triples)
        assert [step.seed for step in steps] == seeds


@pytest.mark.parametrize("sampler", ["interactions", "users"])
def test_loader_resumes_mid_epoch(sampler, kernel_backend):
    train = make_random_graph(0).interactions
    uninterrupted = TripleLoader(train, 17, 5, sampler)
    expected = [collect_epoch(uninterrupted) for _ in range(3)]
    resumed = TripleLoader(train, 17, 0, sampler)
    resumed.load_state_dict({"epoch": 1, "position": 2, "seed": 5})
    assert np.array_equal(collect_epoch(resumed), expected[1][:, 34:])
    assert np.array_equal(collect_epoch(resumed), expected[2])


@pytest.mark.parametrize("seed", range(5))
def test_device_search_finds_every_unseen_item(seed):
    matrix = make_random_graph(seed).interactions
    users, expected = np.nonzero(matrix.toarray() == 0)
    unseen_indices = np.arange(len(users)) - np.searchsorted(users, users)
    on_device = DeviceInteractions(matrix, torch.device("cpu"))
    assert np.array_equal(
        on_device.find_unseen(*map(torch.tensor, (users, unseen_indices))), expected
    )


def test_device_draws_equal_splitmix64_reference_values():
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    actual = draw_integers(0, 4, torch.device("cpu"))[1:]
    assert actual.tolist() == [value % (1 << 63) for value in expected]


def test_epoch_visits_each_interaction_as_often_as_its_count(kernel_backend):
    counts = make_random_graph(0).interactions.toarray() * (np.arange(31) % 3 + 1)
    users, positives, _ = collect_epoch(TripleLoader(csr_array(counts), 17, 0))
    visits = csr_array((np.ones(len(users)), (users, positives - len(counts))), counts.shape)
    assert np.array_equal(visits.toarray(), counts)


def test_bounded_integers_match_numpy_values_and_generator_state():
    bounds = np.random.default_rng(0).choice([1, 2, 3 << 29, (1 << 31) - 1], size=500)
    actual_rng, reference_rng = np.random.default_rng(1), np.random.default_rng(1)
    assert np.array_equal(sampling.draw_below(bounds, actual_rng), reference_rng.integers(bounds))
    assert actual_rng.bit_generator.state == reference_rng.bit_generator.state


def test_loader_samples_negatives_and_users_uniformly(kernel_backend):
    train = csr_array(np.array([[1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1.0]]) * 3000)
    users, _, negatives = collect_epoch(TripleLoader(train, 500, 0, "users"))
    counts = np.bincount(negatives[users == 0] - 2)
    assert np.flatnonzero(counts).tolist() == [1, 4, 5]
    assert scipy.stats.chisquare(counts[[1, 4, 5]]).pvalue > 0.001
    assert scipy.stats.chisquare(np.bincount(users)).pvalue > 0.001


@pytest.mark.parametrize("sampler", ["interactions", "users"])
def test_loader_skips_and_reports_user_with_every_item(sampler, caplog, kernel_backend):
    users, _, _ = collect_epoch(TripleLoader(csr_array([[1.0, 1, 1], [1, 0, 1]]), 4, 0, sampler))
    assert users.tolist() == [1, 1]
    assert "1 user(s) who have every item" in caplog.text
    with pytest.raises(ArborecError, match="no negative"):
        TripleLoader(csr_array([[1.0, 1]]), 4, 0, sampler)
