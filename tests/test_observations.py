"""One observation of a density without a graph, against enumeration and closed forms."""

import itertools

import networkx as nx
import numpy as np
import pytest
from fields import peak
from helpers import assert_moments, assert_peak, grid_moments
from scipy import special

from sm_ppl import ScoreMatchingError


def triangles(nodes):
    """For each triple of nodes, the places of its three pairs among all pairs."""
    place = {pair: index for index, pair in enumerate(itertools.combinations(range(nodes), 2))}
    return np.array([[place[a, b], place[a, c], place[b, c]] for a, b, c in itertools.combinations(range(nodes), 3)]).T


def network(lib, nodes, prior=None):
    a, b, c = triangles(nodes)

    def model(x):
        t = lib.param("t", [0, 0]) if prior is None else lib.normal("t", prior, 2)
        density = lib.sm.Unnormalized(
            lambda y: t[0] * y.sum(-1) + t[1] * (y[..., a] * y[..., b] * y[..., c]).sum(-1),
            support=lib.constraints.boolean,
            event_shape=x.shape[-1],
        )
        lib.sample("x", density, obs=x)

    return model


def ties(graph):
    return nx.to_numpy_array(graph, weight=None)[np.triu_indices(len(graph), 1)]


@pytest.mark.numpyro
@pytest.mark.filterwarnings("ignore:The chains may not have converged")
def test_a_small_network_agrees_with_enumeration(one):
    x = ties(nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (4, 5)]))
    states = np.r_[[x], list(itertools.product([0, 1], repeat=15))]
    table = np.c_[states.sum(1), states[:, triangles(6)].prod(1).sum(1)]
    statistics, counts = np.unique(table[1:] - table[0], axis=0, return_counts=True)

    def log_likelihood(t):
        return -special.logsumexp(statistics @ t, b=counts)

    assert_peak(one.sm.fit(network(one, 6), x), peak(log_likelihood, [0, 0]), 0.25, 0.13)
    axis = np.linspace(-5, 5, 61)
    moments = grid_moments(lambda *t: log_likelihood(t) - np.dot(t, t) / 2, axis, axis)
    idata = one.sm.sample_posterior(network(one, 6, 1), x, num_chains=2, seed=0)
    assert_moments(idata["posterior"]["t"], *moments, 0.1)
    with pytest.raises(ScoreMatchingError, match="without a graph"):
        one.sm.fit(network(one, 6), x, refine=False)


@pytest.mark.numpyro
def test_a_degenerate_model_is_refused_by_name(one):
    """Cliques have far more triangles than any sparse graph that this model draws."""
    with pytest.raises(ScoreMatchingError, match="degenerate"):
        one.sm.fit(network(one, 16), ties(nx.caveman_graph(4, 4)))


def test_one_vector_of_correlated_values_in_a_plate_of_one(one, rng):
    x = 50 + 10 * rng.normal(size=(1, 60))

    def log_density(y, t, xp):
        return -xp.exp(t[1]) * (((y - t[0]) ** 2).sum(-1) - 0.9 * (y - t[0]).sum(-1) ** 2 / 60) / 2

    def model(x):
        t = one.param("t", [0, 0])
        one.observe(one.sm.Unnormalized(lambda y: log_density(y, t, one.xp), event_shape=60), x)

    assert_peak(one.sm.fit(model, x), peak(lambda t: 30 * t[1] + log_density(x[0], t, np), [50, -4]), 0.25, 0.13)
