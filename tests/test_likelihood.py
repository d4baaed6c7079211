"""Tempering, normalizers and refinement, against closed forms, quadrature and enumeration."""

import itertools

import arviz as az
import numpy as np
import pytest
from helpers import assert_close, assert_moments, draws, grid_draws, numpy
from scipy import optimize, special, stats

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


def two_modes(lib, z, log_odds):
    return lib.xp.logaddexp(log_odds - ((z - 8) ** 2).sum(-1) / 2, -((z + 8) ** 2).sum(-1) / 2)


def log_sphere_area(kappa, size):
    return (
        size / 2 * np.log(2 * np.pi) + np.log(special.ive(size / 2 - 1, kappa)) + kappa - (size / 2 - 1) * np.log(kappa)
    )


def test_the_default_sampler_finds_and_weighs_a_mode_that_the_example_is_not_in(lib):
    idata = lib.sm.sample(lib.potential(lambda z: -two_modes(lib, z, np.log(4)), [-8, -8, -8]), seed=0)
    x = draws(idata, "x")
    assert idata["posterior"].attrs["method"] == "tempered"
    assert np.mean(x[:, 0] > 0) == pytest.approx(0.8, abs=0.05)
    assert_close(x[x[:, 0] > 0].std(0), 1, 0.1)


@pytest.mark.numpyro
def test_a_magnet_is_drawn_in_both_of_its_states(one):
    magnet = one.potential(
        lambda z: -0.25 * (z.sum() - 8) ** 2 - 0.08 * z.sum(), np.zeros(16), support=one.constraints.boolean
    )
    k = np.arange(17)
    p = special.comb(16, k) * np.exp(0.25 * (k - 8) ** 2 + 0.08 * k)
    assert np.mean(draws(one.sm.sample(magnet, seed=0), "x").sum(1) > 8) == pytest.approx(
        p[9:].sum() / p.sum(), abs=0.05
    )


def test_predictive_draws_have_each_posterior_draws_mode_weights(one, rng):
    def model(x):
        t = one.normal("t", 10)
        one.observe(one.sm.Unnormalized(lambda y: two_modes(one, y, t), event_shape=1), x)

    x = rng.normal(np.repeat([8, -8], 100))[:, None]
    idata = one.sm.sample_posterior(model, x, method="mala", num_samples=10, num_chains=2, seed=0)
    idata["posterior"]["t"][:] = np.array([[-1.5], [1.5]])
    predicted = one.sm.sample_predictive(model, idata, x, seed=0)["posterior_predictive"]["x"]
    assert_close((predicted > 0).mean(("draw", "rows")).to_numpy().ravel(), special.expit([-1.5, 1.5]), atol=0.05)


def normalizers(lib):
    xp, c = lib.xp, lib.constraints
    ring = np.linalg.eigvalsh([[1, 1], [1, np.e]])
    return {
        "cauchy": (lambda z: xp.log(1 + (z - 30) ** 2).sum(), [0], None, np.log(np.pi), "grid"),
        "sphere": (lambda z: -300 * z[0], [1, 0, 0], c.sphere, log_sphere_area(300, 3), "grid"),
        "hypersphere": (lambda z: -9 * z[0], np.eye(6)[1], c.sphere, log_sphere_area(9, 6), "importance"),
        "torus": (
            lambda z: -2 * xp.cos(z).sum(),
            np.zeros(4),
            lib.sm.circular,
            4 * np.log(2 * np.pi * special.i0(2)),
            None,
        ),
        "simplex": (
            lambda z: -xp.log(z).sum(),
            np.full(5, 0.2),
            c.simplex,
            -special.gammaln(10),
            "importance",
        ),
        "ball": (
            lambda z: 0 * z.sum(),
            np.zeros(3),
            lib.sm.region(lambda y: 1 - (y * y).sum(-1)),
            np.log(4 * np.pi / 3),
            None,
        ),
        "modes": (
            lambda z: -two_modes(lib, z, 1.0),
            np.full(4, -8),
            None,
            np.log(1 + np.e) + 2 * np.log(2 * np.pi),
            None,
        ),
        "ring": (lambda z: -z @ xp.roll(z, 1), np.zeros(20), c.boolean, np.log(np.sum(ring**20)), "tempered"),
        "mixed": (
            lambda z: (lib.lgamma(z[:2] + 1) - z[:2]).sum() + z[2:].sum(),
            np.ones(4),
            [c.nonnegative_integer] * 2 + [c.positive] * 2,
            2 * np.e,
            "tempered",
        ),
    }


@pytest.mark.numpyro
@pytest.mark.parametrize(
    "name", ["cauchy", "sphere", "hypersphere", "torus", "simplex", "ball", "modes", "ring", "mixed"]
)
def test_log_normalizer(one, name):
    potential, example, support, truth, method = normalizers(one)[name]
    found = one.sm.log_normalizer(one.potential(potential, example, support=support), seed=0)
    assert abs(found.value - truth) < 4.5 * found.stderr + 1e-7
    assert found.stderr < 0.05 and found.method == (method or found.method)


def test_log_normalizers_of_a_long_regression_are_summed(one, rng):
    def model(log_rate, y):
        one.observe(one.sm.ConwayMaxwellPoisson(log_rate, 1.0), y)

    rate = rng.uniform(1, 9, 45_000)
    found = one.sm.log_normalizer(one.sm.from_model(model, one.array(np.log(rate)), one.array(rng.poisson(rate))))
    assert found.method == "grid"
    assert_close(found.value, rate)


@pytest.mark.parametrize("route", ["importance sampling", "closed form"])
def test_wide_rows_reach_exact_bayes_and_its_log_likelihood(one, rng, route):
    def model(x):
        t = one.normal("t", 100, 5)
        plain = one.sm.Unnormalized(lambda y: y @ t, support=one.constraints.sphere, event_shape=5)
        one.observe(one.sm.VonMisesFisher(t) if route == "closed form" else plain, x)

    def log_likelihood(t):
        return t @ x.T - log_sphere_area(np.linalg.norm(t, axis=-1, keepdims=True), 5)

    x = stats.vonmises_fisher(np.eye(5)[0], 6).rvs(150, random_state=rng)
    idata = one.sm.sample_posterior(model, x, num_samples=300, seed=0)
    assert route in idata["posterior"].attrs["plan"]
    proposal = stats.multivariate_normal(draws(idata, "t").mean(0), 2 * np.cov(draws(idata, "t").T))
    t = proposal.rvs(40_000, random_state=rng)
    weights = special.softmax(log_likelihood(t).sum(1) - proposal.logpdf(t))
    assert_moments(idata["posterior"]["t"], weights @ t, np.sqrt(weights @ (t - weights @ t) ** 2), 0.2)
    found = one.sm.add_log_likelihood(model, idata, x, seed=0)["log_likelihood"]
    error = (draws({"": found}, "x", "") - log_likelihood(draws(idata, "t"))).sum(1)
    assert np.abs(error).mean() < 4 * found.attrs["total_stderr"] + 1e-8 < 4


def test_a_refined_count_regression_is_the_maximum_likelihood_fit(lib, rng):
    def model(dose, x):
        t = lib.param("t", [0, 0, 1])
        lib.observe(lib.sm.ConwayMaxwellPoisson(t[0] + t[1] * dose, t[2]), x)

    def energy(t):
        logits = np.outer(t[0] + t[1] * dose, np.arange(80)) - t[2] * special.gammaln(np.arange(80) + 1)
        return np.sum(special.logsumexp(logits, 1) - logits[np.arange(300), x])

    dose = rng.normal(size=300)
    x = rng.poisson(np.exp(1 + 0.4 * dose))
    best = optimize.minimize(energy, [1, 0.4, 1]).x
    assert_close(lib.sm.fit(model, dose, x, refine=True).params["t"], best, atol=1e-4)


def test_refining_identifies_the_weight_of_separated_modes(one, rng):
    def model(x):
        t = one.param("t", 0)
        one.observe(one.sm.Unnormalized(lambda y: two_modes(one, y, t), event_shape=3), x)

    fit = one.sm.fit(model, rng.normal(np.repeat([8, -8], [80, 20])[:, None], 1, (100, 3)), refine=True)
    assert_close(fit.params["t"], np.log(4), atol=0.6 * 0.25)
    assert_close(fit.stderr["t"], 0.25, 0.1)


@pytest.mark.numpyro
def test_loo_needs_the_likelihoods_posterior_and_then_counts_its_parameters(one, rng):
    def statistics(y):
        return [y[..., 0], y[..., 1], y[..., 0] * y[..., 1]]

    states = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
    model, x = (
        one.linear(statistics, [0] * 3, one.constraints.boolean, prior=10),
        states[rng.integers(4, size=300)],
    )
    with pytest.raises(ScoreMatchingError, match="refine=True"):
        one.sm.add_log_likelihood(
            model, one.sm.sample_posterior(model, x, method="mala", num_samples=10, refine=False), x
        )
    idata = one.sm.add_log_likelihood(model, one.sm.sample_posterior(model, x, seed=0), x)
    t = draws(idata, "t")
    truth = t @ np.stack(statistics(x)) - special.logsumexp(t @ np.stack(statistics(states)), 1, keepdims=True)
    assert_close(draws(idata, "x", "log_likelihood"), truth)
    loo = az.loo(idata)
    assert (loo.p_loo if hasattr(loo, "p_loo") else loo.p) == pytest.approx(3, abs=0.5)


def test_compare_gives_the_held_out_loss_and_its_error(one, rng):
    x, new = rng.normal(1, 1, (2, 200))
    centred, free = one.linear(lambda y: [-y * y / 2], [1]), one.linear(lambda y: [y, -y * y / 2], [0, 1])
    fits = {"centred": one.sm.fit(centred, x), "free": one.sm.fit(free, x)}
    plain = one.sm.Exact(None)
    losses = [(new - m) ** 2 / (2 * v * v) - 1 / v for m, v in [(x.mean(), x.var()), (0, np.mean(x * x))]]
    table = one.sm.compare(fits, new, objective=plain)
    assert list(table.index) == ["free", "centred"]
    assert_close(table["loss"], np.mean(losses, 1))
    assert_close(table["difference_stderr"], [0, stats.sem(losses[0] - losses[1])])
    crossed = one.sm.compare(fits, objective=plain)
    assert -0.5 / x.var() < crossed["loss"]["free"] < -0.45 / x.var()
    with pytest.raises(ScoreMatchingError, match="same rows"):
        one.sm.compare({**fits, "other": one.sm.fit(free, new)})


@pytest.mark.filterwarnings("ignore:.*cannot be normalized")
@pytest.mark.parametrize("name", ["real", "counts", "circle"])
def test_goodness_of_fit(one, rng, name):
    xp, angles = one.xp, np.linspace(-np.pi, np.pi, 5000)
    statistics, support, right, wrong = {
        "real": (lambda y: [y, -y * y], None, rng.normal(5, 3, 500), rng.gamma(4, size=500)),
        "counts": (
            lambda y: [y, -one.lgamma(y + 1)],
            one.constraints.nonnegative_integer,
            rng.poisson(4, 500),
            rng.poisson(4, 500) * (rng.random(500) < 0.85),
        ),
        "circle": (
            lambda y: [xp.cos(y), xp.sin(y)],
            one.sm.circular,
            rng.vonmises(3, 1, 500),
            grid_draws(rng, angles, np.cos(angles) + 0.7 * np.cos(2 * angles), 500),
        ),
    }[name]
    model = one.linear(statistics, [0, 1], support)
    good, bad = (one.sm.goodness_of_fit(one.sm.fit(model, x)) for x in (right, wrong))
    assert bad.pvalue < 0.001 < good.pvalue and numpy(bad.statistic) > 3
