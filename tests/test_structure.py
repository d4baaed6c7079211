"""The routes that a family's structure opens, against the same density written as a plain function or by hand."""

from itertools import product

import numpy as np
import pytest
import xarray as xr
from helpers import assert_close, assert_mean, assert_moments, assert_peak, draws, grid_moments, maximum
from scipy.special import gammaln, logsumexp, softmax

from sm_ppl.results.arviz import to_arviz

FAMILIES = {
    "Ising": (10, lambda sm, t: sm.Ising(t[:4], t[4:]), lambda rng: rng.integers(2, size=(150, 4))),
    "Potts": (9, lambda sm, t: sm.Potts(t[:6].reshape(3, 2), t[6:]), lambda rng: rng.integers(3, size=(40, 3))),
    "gamma": (9, lambda sm, t: sm.PairwisePower(t[:3], t[3:], 0.5, 0), lambda rng: rng.gamma(4, size=(150, 3))),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pairwise_fit_is_that_of_its_plain_statistics(one, rng, name):
    """So few rows bring in their leverages, and those of the Ising model are merged."""
    size, family, draw = FAMILIES[name]
    x, fits = draw(rng), []
    for plain in (False, True):

        def model(x, plain=plain):
            own = family(one.sm, one.param("t", np.full(size, 0.3)))
            options = {"support": own.declared_support, "event_shape": own.event_shape}
            one.observe(one.sm.Unnormalized(lambda y: own.statistics(y) @ own.natural, **options) if plain else own, x)

        fits.append(one.sm.fit(model, x, refine=False).summary()[["estimate", "stderr"]])
    assert_close(fits[0], fits[1], 1e-6, 1e-8)


def potts_states(field, coupling):
    states = np.array(list(product(range(3), repeat=len(field))))
    i, j = np.triu_indices(len(field), 1)
    own = np.c_[np.zeros(len(field)), field][np.arange(len(field)), states].sum(1)
    return states, softmax(own + (states[:, i] == states[:, j]) @ coupling)


@pytest.mark.parametrize(("strength", "swept"), [(0.2, True), (2.0, False)])
def test_gibbs_sweeps_give_the_enumerated_law_or_give_way_to_separated_modes(one, rng, strength, swept):
    field, coupling = rng.normal(0, 0.3, (8, 2)), strength * rng.uniform(0.5, 1.5, 28)
    states, chances = potts_states(field, coupling)

    def model(x):
        shift = one.normal("shift", 1e-6)
        one.observe(one.sm.Potts(one.array(field) + shift, one.array(coupling)), x)

    x = np.zeros((8, 8))
    x[::2, 0] = 1
    idata = to_arviz({"posterior": xr.Dataset({"shift": (("chain", "draw"), np.zeros((1, 800)))})})
    found = one.sm.sample_predictive(model, idata, x, seed=0)
    assert ("Gibbs sweeps" in found["posterior_predictive"].attrs["plan"]) == swept
    rows = draws(found, "x", "posterior_predictive")[None]
    assert_mean((rows == 0).mean(2), chances @ (states == 0), 0.01)
    assert_mean((rows[..., 0] == rows[..., 1]).mean(2), chances @ (states[:, 0] == states[:, 1]), 0.002)


def count_logs(log_rate, dispersion):
    logs = np.multiply.outer(log_rate, np.arange(50)) - dispersion * gammaln(np.arange(50) + 1)
    return logs - logsumexp(logs, -1, keepdims=True)


def test_a_count_regression_through_the_verbs(one, rng):
    """Its covariate has four levels, so that the exact posterior is a sum over few cells."""
    levels = np.array([-1.0, -0.3, 0.4, 1.0])
    level = rng.integers(4, size=300)
    y = rng.poisson(np.exp(0.5 * levels[level]))
    cells = np.histogram2d(level, y, [np.arange(5), np.arange(51)])[0]

    def model(z, y, prior=True):
        t = one.normal("t", 1, 2) if prior else one.param("t", [0, 0])
        one.observe(one.sm.ConwayMaxwellPoisson(t[0] * z, one.xp.exp(t[1])), y)

    def logs(t):
        return count_logs(t[0] * levels, np.exp(t[1]))

    fit = one.sm.fit(model, levels[level], y, model_kwargs={"prior": False})
    assert_peak(fit, maximum(lambda t: logs(t)[level, y], [0, 0]))
    idata = one.sm.sample_posterior(model, levels[level], y, seed=0)
    assert "expansion in each row" in idata["posterior"].attrs["plan"]
    axis = np.linspace(-1, 1.2, 70)
    assert_moments(
        idata["posterior"]["t"], *grid_moments(lambda *t: (cells * logs(t)).sum() - np.dot(t, t) / 2, axis, axis)
    )
    found = one.sm.sample_predictive(model, fit, levels, np.zeros(4), num_samples=4000, seed=0)["posterior_predictive"]
    assert "states' probabilities" in found.attrs["plan"]
    assert_mean(np.asarray(found["x"])[..., None] == np.arange(3), np.exp(logs(np.asarray(fit.params["t"])))[:, :3])
    found = np.asarray(one.sm.sample(fit.score_model, seed=0)["posterior"]["x"])[..., :5]
    assert_mean(found == 1, np.exp(logs(np.asarray(fit.params["t"])))[level[:5], 1])


@pytest.mark.filterwarnings("ignore:The chains may not")  # The scale mixes slowly, and the effects well.
def test_a_hierarchy_on_many_rows_is_sampled_through_a_few(one, rng):
    group = rng.integers(2, size=3000)
    y = rng.poisson(np.array([2.0, 3.0])[group])
    cells = np.histogram2d(group, y, [np.arange(3), np.arange(51)])[0]

    def model(group, y):
        effects = one.normal("unit", 1, 2) * one.sample("scale", one.dist.LogNormal(0.0, 0.3))
        one.observe(one.sm.ConwayMaxwellPoisson(effects[group], 1.0), y)

    posterior = one.sm.sample_posterior(model, group, y, num_samples=500, target_accept=0.9, seed=0)["posterior"]
    assert "natural parameters of 2 rows" in posterior.attrs["plan"]
    effects = np.asarray(posterior["unit"]) * np.asarray(posterior["scale"])[..., None]
    axes = [np.log(rate) + np.linspace(-0.12, 0.12, 50) for rate in (2, 3)]
    # The prior moves the effects by about a fiftieth of their standard deviation.
    assert_moments(effects, *grid_moments(lambda *t: (cells * count_logs(np.array(t), 1)).sum(), *axes), 0.05)


def test_a_subclass_with_another_base_measure_loses_the_structure(one):
    class Tilted(one.sm.Ising):
        def __init__(self, field, coupling):
            super().__init__(field, coupling)
            self.log_base = lambda x: 3 * x[..., 0]

    x = one.array([[1, 1], [1, 0]])
    assert_close(Tilted(one.array([1, 2]), one.array([4])).log_density(x), [10, 4])


@pytest.mark.parametrize("groups", [1, 40])
def test_predictive_counts_follow_draws_of_any_size(one, rng, groups):
    """The most extreme draws leave states out between them and, among many groups, beyond them."""

    def model(group, y):
        one.observe(one.sm.ConwayMaxwellPoisson(one.normal("u", 1, groups)[group], 1.0), y)

    group = np.arange(10 * groups) % groups
    u = rng.normal(2, 1, (1, 150, groups)) if groups > 1 else rng.uniform(0, 6, (1, 150, 1))
    idata = to_arviz({"posterior": xr.Dataset({"u": (("chain", "draw", "group"), u)})})
    found = one.sm.sample_predictive(model, idata, group, 0 * group + 5, seed=0)["posterior_predictive"]["x"]
    totals = np.asarray(found).reshape(150, 10, groups).sum(1)
    assert np.abs(2 * np.sqrt(totals + 3 / 8) - 2 * np.sqrt(10 * np.exp(u[0]))).max() < 5.5
