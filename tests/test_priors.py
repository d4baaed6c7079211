"""Unnormalized distributions at latent sites, against quadrature and closed forms."""

import numpy as np
import pytest
from helpers import assert_close, assert_mean, assert_moments, draws, grid_moments, numpy
from scipy import special, stats

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


def walk(lib, size):
    def model(x):
        tau = lib.sample("tau", lib.dist.Gamma(2.0, 0.2))
        prior = lib.sm.Unnormalized(lambda v: -tau * ((v[..., 1:] - v[..., :-1]) ** 2).sum(-1) / 2, event_shape=size)
        lib.observe(lib.dist.Normal(lib.sample("u", prior), 0.1), x)

    return model


def walk_moments(x):
    """Of log tau. The level is flat, so only the differences of the data count."""
    steps = np.diff(np.eye(len(x)), axis=0)

    def log_posterior(log_tau):
        law = stats.multivariate_normal(cov=np.eye(len(steps)) / np.exp(log_tau) + 0.01 * steps @ steps.T)
        return law.logpdf(steps @ x) + 2 * log_tau - 0.2 * np.exp(log_tau)

    return grid_moments(log_posterior, np.linspace(-2, 5, 200))


def test_an_intrinsic_random_walk_has_the_normalizer_of_its_rank(lib, rng):
    x = 50 + rng.normal(0, 0.4, 15).cumsum()
    idata = lib.sm.sample_posterior(walk(lib, 15), x, seed=0)
    assert_moments(np.log(idata["posterior"]["tau"]), *walk_moments(x))
    assert "Gaussian" in idata["posterior"].attrs["plan"]


def test_the_hosts_own_inference_takes_the_normalizer_too(lib, rng):
    x, model = lib.array(rng.normal(0, 0.5, 8).cumsum()), walk(lib, 8)
    mean, sd = walk_moments(numpy(x))
    guide = lib.guides.AutoNormal(model)
    params = lib.svi(model, guide, lib.sm.ScoreMatchingLoss(), x, steps=500, rate=0.1)
    log_tau = np.log(draws(lib.sm.sample_guide(model, guide, x, params=params, seed=0), "tau"))
    assert_close((log_tau.mean() - mean) / sd, 0, atol=0.4)
    assert lib.nuts(lib.sm.score_matched(model, x), x, draws=5)["u"].shape == (5, 8)


def test_a_mixture_prior_keeps_its_shares(lib):
    def model(x):
        centres = lib.array([-1, 1])
        parts = lib.sm.Unnormalized(lambda y: -(((y - centres) / lib.array([0.7, 1.5])) ** 2) / 2, batch_shape=2)
        u = lib.sample("u", lib.dist.MixtureSameFamily(lib.dist.Categorical(lib.array([0.8, 0.2])), parts))
        lib.sample("x", lib.dist.Normal(u, 3.0), obs=x)

    def log_posterior(u):
        return np.log(stats.norm.pdf(u, [-1, 1], [0.7, 1.5]) @ [0.8, 0.2]) - u**2 / 18

    x = lib.array(0)
    mean, _ = grid_moments(log_posterior, np.linspace(-8, 8, 400))
    if lib.is_pyro:  # Its own inference takes no mixture at a latent site.
        assert_mean(lib.sm.sample_posterior(model, x, seed=0)["posterior"]["u"], mean)
    else:
        assert_mean(lib.nuts(lib.sm.score_matched(model, x), x, draws=400)["u"], mean)


@pytest.mark.parametrize("positive", [False, True])
def test_group_effects_with_a_prior_of_unknown_scale(one, rng, positive):
    def model(x):
        scale = one.sample("scale", one.dist.LogNormal(3.0, 1.0))
        support = one.constraints.positive if positive else None
        with one.plate("groups", len(x)):
            effect = one.sample(
                "effect", one.sm.Unnormalized(lambda v: -one.xp.sqrt(1 + (v / scale) ** 2), support=support)
            )
            one.sample("x", one.dist.Normal(effect, 5.0), obs=x)

    def log_posterior(log_scale):
        prior = special.softmax(-np.sqrt(1 + (line / np.exp(log_scale)) ** 2))
        return np.log(noise @ prior).sum() - (log_scale - 3) ** 2 / 2

    x, line = np.abs(rng.normal(0, 60, 12)) + 10, np.arange(0.25 if positive else -3000, 3000, 0.5)
    noise = stats.norm.pdf(x[:, None], line, 5)
    idata = one.sm.sample_posterior(model, x, seed=0)
    assert_moments(np.log(idata["posterior"]["scale"]), *grid_moments(log_posterior, np.linspace(1, 5.5, 150)))
    new = one.sm.sample_predictive(model, idata, x[:2], resample=["effect"], seed=0)["posterior_predictive"]["effect"]
    assert_mean(
        (np.asarray(new) / np.asarray(idata["posterior"]["scale"])[..., None]) ** 2, special.kv(2, 1) / special.k1(1)
    )


def test_a_direction_with_a_prior_of_unknown_concentration(lib, rng):
    def model(x):
        kappa = lib.sample("kappa", lib.dist.LogNormal(1.0, 0.7))
        mean = lib.sample("mean", lib.sm.VonMisesFisher(kappa * lib.array([0, 0, 1])))
        lib.observe(lib.sm.VonMisesFisher(5 * mean), x)

    def log_z(kappa):
        return kappa + np.log(-np.expm1(-2 * kappa) / kappa)

    def log_posterior(log_kappa):
        natural = 5 * x.sum(0) + [0, 0, np.exp(log_kappa)]
        return log_z(np.linalg.norm(natural)) - log_z(np.exp(log_kappa)) - (log_kappa - 1) ** 2 / 0.98

    x = stats.vonmises_fisher([0.8, 0, 0.6], 5).rvs(10, random_state=rng)
    idata = lib.sm.sample_posterior(model, x, seed=0)
    assert_moments(np.log(idata["posterior"]["kappa"]), *grid_moments(log_posterior, np.linspace(-3, 5, 200)))
    assert_close(np.linalg.norm(draws(idata, "mean"), axis=1), 1)
    fit = lib.sm.fit(model, x)
    natural = 5 * x.sum(0) + [0, 0, float(fit.params["kappa"])]
    assert_close(fit.params["mean"], natural / np.linalg.norm(natural), atol=1e-4)


@pytest.mark.parametrize("support", ["simplex", "circular", "region"])
def test_a_fixed_prior_on_other_supports(one, support):
    def model(x):
        if support == "simplex":
            prior = one.sm.Unnormalized(lambda p: one.xp.log(p[..., 0]), support=one.constraints.simplex, event_shape=3)
            one.sample("x", one.dist.Bernoulli(one.sample("z", prior)[0]), obs=x)
        elif support == "circular":
            one.sample(
                "x",
                one.dist.VonMises(one.sample("z", one.sm.Unnormalized(one.xp.cos, support=one.sm.circular)), 1.0),
                obs=x - 1,
            )
        else:
            prior = one.sm.Unnormalized(
                lambda v: -((v - 7) ** 2).sum(-1) / 2, support=one.sm.region(lambda v: v[..., 0] - 4), event_shape=2
            )
            one.sample("x", one.dist.Normal(one.sample("z", prior)[1], 1.0), obs=x)

    with pytest.warns(match="diverge") if support == "region" else np.errstate():
        z = np.asarray(one.sm.sample_posterior(model, one.array(1.0), seed=0)["posterior"]["z"])
    if support == "circular":
        assert_mean(np.cos(z), special.i1(2) / special.i0(2))
    else:
        assert_mean(z, [3 / 5, 1 / 5, 1 / 5] if support == "simplex" else [stats.truncnorm.mean(-3, np.inf, 7), 4])


def test_a_wide_prior_that_is_no_gaussian_is_right_or_refused(one, rng):
    def model(x):
        scale = one.sample("scale", one.dist.LogNormal(0.0, 0.3))
        prior = one.sm.Unnormalized(lambda v: -one.xp.sqrt(1 + (v / scale) ** 2).sum(-1), event_shape=4)
        one.observe(one.dist.Normal(one.sample("u", prior), 0.5), x)

    def log_posterior(log_scale):
        return (
            np.log(noise @ special.softmax(-np.sqrt(1 + (line / np.exp(log_scale)) ** 2))).sum() - log_scale**2 / 0.18
        )

    x, line = rng.normal(0, 2, 4), np.linspace(-60, 60, 2000)
    noise = stats.norm.pdf(x[:, None], line, 0.5)
    idata = one.sm.sample_posterior(model, x, seed=0)
    assert_moments(np.log(idata["posterior"]["scale"]), *grid_moments(log_posterior, np.linspace(-2, 2, 100)), 0.15)


def test_a_hyperparameters_normalizer_is_never_dropped(one, rng):
    def model(x):
        tau = one.sample("tau", one.dist.Gamma(2.0, 1.0))
        one.observe(one.gaussian(one.sample("loc", one.gaussian(0.0, tau)), 1.0), x)

    with pytest.raises(ScoreMatchingError, match=r"prior of 'loc' has a normalizer.*Leave out refine=False"):
        one.sm.sample_posterior(model, rng.normal(size=50), refine=False)


def test_a_rank_that_rounding_hides_is_refused(one, rng):
    weights = np.triu(rng.random((6, 6)), 1).astype(np.float32)
    precision = np.diag((weights + weights.T).sum(1)) - weights - weights.T

    def model(x):
        tau = one.sample("tau", one.dist.Gamma(2.0, 1.0))
        prior = one.sm.Unnormalized(lambda v: -tau * ((v @ one.array(precision)) * v).sum(-1) / 2, event_shape=6)
        one.observe(one.dist.Normal(one.sample("u", prior), 1.0), x)

    with pytest.raises(ScoreMatchingError, match="singular only up to rounding"):
        one.sm.sample_posterior(model, rng.normal(size=6))
