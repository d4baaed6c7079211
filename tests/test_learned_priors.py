"""Learned densities and scores as priors, against posteriors that are known.

Most networks here are given the true score of two clusters, so that what is measured is the sampler's error alone.
"""

from contextlib import contextmanager

import numpy as np
import pytest
from helpers import assert_close, assert_mean, assert_moments, draws, numpy
from scipy import special, stats

from sm_ppl import ScoreMatchingError, ScoreMatchingWarning

SHARES = np.array([0.7, 0.3])
BLUR = 0.02  # In standard deviations: what the noise level that a network is used at may add.

# R-hat is near its threshold by chance where a test draws little. The comparisons with the truth judge the draws.
pytestmark = pytest.mark.filterwarnings(r"ignore:The chains may not have converged. (R-hat is 1\.0[1-3]|the bulk)")


def centres(gap):
    """Each cluster's mean in both coordinates. They have unit variance, and are `gap` apart."""
    return np.array([1, -1]) * gap / 8**0.5


def clusters(rng, gap, count):
    first = np.arange(count) < SHARES[0] * count
    return rng.permutation(rng.normal(np.where(first, *centres(gap))[:, None], 1, (count, 2)))


def true_network(lib, gap, kind="noise-conditional", loc=0.0, scale=1.0):
    """As if training were perfect, except that an energy has the modes' weights the wrong way round."""
    xp, centre, x = lib.xp, centres(gap)[0], loc + scale * clusters(np.random.default_rng(1), gap, 20_000)

    def score(_, z, sigma=None):
        variance = 1 if sigma is None else 1 + sigma[:, None] ** 2
        return (centre * xp.tanh(centre * z.sum(-1)[:, None] / variance + np.log(7 / 3) / 2) - z) / variance

    def energy(_, z):
        return (z * z).sum(-1) / 2 - xp.logaddexp(centre * z.sum(-1), 1 - centre * z.sum(-1))

    adapter, architecture = (
        (lib.sm.from_energy, lib.sm.EnergyMLP) if kind == "energy" else (lib.sm.from_score, lib.sm.ScoreMLP)
    )
    conditional = kind == "noise-conditional"
    network = adapter(architecture(hidden=1), example=x[0]).changed(
        shift=np.full(2, loc),
        scale=np.full(2, scale),
        sigmas=lib.sm.choose_sigmas(x) if conditional else np.zeros(0),
        noise_conditional=conditional,
        data=x,
        trained=True,
    )
    network.module = network.module._replace(apply=energy if kind == "energy" else score)
    return network


def read_once(lib, prior, noise=1.0):
    """One noisy reading of the first coordinate."""
    return lambda y: lib.sample("y", lib.dist.Normal(lib.sample("z", prior)[..., 0], noise), obs=y)


def truth(gap, y, noise):
    """The mean and standard deviation of both coordinates, given a reading `y` of the first."""
    centre, y = centres(gap), np.asarray(y, float)[..., None]
    weights = special.softmax(np.log(SHARES) + stats.norm.logpdf(y, centre, np.hypot(1, noise)), -1)[..., None]
    means = np.stack(np.broadcast_arrays((centre * noise**2 + y) / (1 + noise**2), centre), -1)
    mean = (weights * means).sum(-2)
    return mean, np.sqrt(np.r_[noise**2 / (1 + noise**2), 1] + (weights * means**2).sum(-2) - mean**2)


def posterior(idata, name="z"):
    return np.asarray(idata["posterior"][name])


def method(idata):
    return idata["posterior"].attrs["method"]


@contextmanager
def float64(lib):
    if lib.is_pyro:
        lib.xp.set_default_dtype(lib.xp.float64)
        try:
            yield
        finally:
            lib.xp.set_default_dtype(lib.xp.float32)
    else:
        with pytest.importorskip("jax").enable_x64():
            yield


@pytest.mark.parametrize(
    ("kind", "gap", "y", "noise", "loc", "scale", "expected"),
    [
        ("noise-conditional", 4, -0.5, 1, 0, 1, "annealed"),
        ("noise-conditional", 10, -0.3, 3, 0, 1, "annealed"),
        ("noise-conditional", 10, -0.1, 0.01, 1000, 50, "annealed"),
        ("score", 10, -0.1, 0.01, 1000, 50, "langevin"),
        ("energy", 10, -0.3, 3, 1000, 50, "tempered"),
    ],
)
def test_modes_keep_their_weights(one, kind, gap, y, noise, loc, scale, expected):
    prior = true_network(one, gap, kind, float(loc), float(scale)).distribution()
    idata = one.sm.sample_posterior(read_once(one, prior, float(noise * scale)), one.array(loc + scale * y), seed=0)
    assert method(idata) == expected and "sequential Monte Carlo" in idata["posterior"].attrs["plan"]
    assert_moments((posterior(idata) - loc) / scale, *truth(gap, y, noise), BLUR)


def test_a_valley_that_nuts_seldom_crosses(one):
    """The pilot chains cross it. Which route then runs may vary, but each must be right, and without a warning."""
    centre = centres(6)[0]
    prior = one.potential(
        lambda z: (z * z).sum() / 2 - one.xp.logaddexp(centre * z.sum() + np.log(7 / 3), -centre * z.sum()), [1, 1]
    )
    idata = one.sm.sample_posterior(read_once(one, prior.distribution(), 3.0), one.array(-0.3), seed=0)
    assert idata["posterior"].attrs["min_ess"] > 400
    assert_moments(posterior(idata), *truth(6, -0.3, 3), slack=0.05)


def test_a_trained_score_is_used_at_the_level_where_it_is_best(one, rng):
    """At its least sigma its score is mostly error. The slack is for training, on 3000 rows."""
    x = clusters(rng, 10, 3000)
    fit = one.sm.fit(one.sm.from_score(one.sm.ScoreMLP(hidden=32), example=x[0]), x, num_steps=1000)
    idata = one.sm.sample_posterior(read_once(one, fit.score_model.distribution(), 3.0), one.array(-0.3), seed=0)
    assert_moments(posterior(idata), *truth(10, -0.3, 3), slack=0.1)
    assert_close(draws(idata, "z")[draws(idata, "z").sum(1) > 0, 1].std(), 1, atol=0.15)
    assert f"to {fit.score_model.sigmas[-1]:.3g}," not in idata["posterior"].attrs["plan"]


@pytest.mark.numpyro
def test_rows_of_a_plate_are_weighted_one_by_one(one):
    prior, y = true_network(one, 10).distribution(), np.linspace(-2, 1, 8)

    def model(y):
        with one.plate("rows", 8):
            z = one.sample("z", prior)
            one.host.deterministic("total", z.sum(-1))
            one.sample("y", one.dist.Normal(z[..., 0], 2.0), obs=y)

    idata = one.sm.sample_posterior(model, one.array(y), num_samples=500, seed=0)
    assert "one by one: verified" in idata["posterior"].attrs["plan"] and "rows" in idata["posterior"]["z"].dims
    assert_moments(posterior(idata), *truth(10, y, 2), BLUR)
    assert_close(posterior(idata, "total"), posterior(idata).sum(-1), atol=1e-9)
    again = draws(one.sm.sample_predictive(model, idata, None, seed=0), "y", "posterior_predictive")
    assert_moments((again - draws(idata, "z")[..., 0]).ravel(), 0, 2)


def test_rows_that_a_reading_ties_together_are_weighted_together(one):
    prior = true_network(one, 0).distribution()

    def model(y):
        with one.plate("rows", 2):
            z = one.sample("z", prior)[..., 0]
            one.sample("y", one.dist.Normal(z + z.sum(), 1.0), obs=y)

    idata, design = one.sm.sample_posterior(model, one.array([2, -1]), seed=0), np.eye(2) + 1
    covariance = np.linalg.inv(np.eye(2) + design @ design)
    assert "one by one: dropped" in idata["posterior"].attrs["plan"]
    assert_moments(posterior(idata)[..., 0], covariance @ design @ [2, -1], np.sqrt(np.diag(covariance)), BLUR)


@pytest.mark.parametrize(("rows", "readings", "noise"), [(12, 1, 0.5), (6, 4, 4.0)], ids=["funnel", "both modes"])
def test_an_unknown_noise_level_that_rows_share(one, rng, rows, readings, noise):
    prior, y = true_network(one, 10).distribution(), rng.normal(clusters(rng, 10, rows)[:, :1], noise, (rows, readings))

    def model(y):
        sd = one.sample("sd", one.dist.LogNormal(-1.0, 1.0))
        with one.plate("rows", rows):
            z = one.sample("z", prior)
            one.sample("y", one.dist.Normal(z[..., :1], sd).expand(y.shape).to_event(1), obs=y)

    idata, grid = one.sm.sample_posterior(model, one.array(y), num_samples=500, seed=0), np.linspace(-6, 3, 500)
    spread = np.sqrt(1 + np.exp(2 * grid) / readings)[:, None, None]
    each = np.log(SHARES) + stats.norm.logpdf(y.mean(1)[:, None], centres(10), spread)
    within = -rows * (readings - 1) * grid - y.var(1).sum() * readings / 2 / np.exp(2 * grid)
    weights = special.softmax(stats.norm.logpdf(grid, -1) + special.logsumexp(each, -1).sum(1) + within)
    mean = weights @ grid
    assert_moments(np.log(posterior(idata, "sd")), mean, np.sqrt(weights @ grid**2 - mean**2), BLUR)
    assert_mean(posterior(idata)[..., 1] > 0, weights @ special.softmax(each, -1)[..., 0], slack=0.02)


def test_two_learned_priors_beside_a_latent_that_depends_on_one(one):
    """In double precision. Each reading adds up a score's, a density's and the ordinary latent's own noise."""
    with float64(one):
        score = true_network(one, 0, "score").distribution()
        density = one.potential(lambda x: x**2 / 2, 0.0).distribution()

        def model(y):
            w = one.sample("w", one.dist.Normal(one.sample("z", score)[0], 1.0))
            one.sample("y", one.dist.Normal(w + one.sample("u", density), 1.0), obs=y)

        idata = one.sm.sample_posterior(model, one.array(3.0), seed=0)
    found = np.stack([posterior(idata)[..., 0], posterior(idata, "u"), posterior(idata, "w")], -1)
    assert_moments(found, [0.75, 0.75, 1.5], np.sqrt([0.75, 0.75, 1]), BLUR)


def test_a_likelihood_that_noise_would_break_is_not_annealed(one):
    prior = true_network(one, 0, loc=6.0).distribution()

    def model(count):
        one.sample("count", one.dist.Poisson(one.sample("z", prior)[0]), obs=count)

    idata, grid = one.sm.sample_posterior(model, one.array(15), seed=0), np.linspace(0.1, 14, 500)
    weights = special.softmax(stats.norm.logpdf(grid, 6) + stats.poisson.logpmf(15, grid))
    assert method(idata) == "langevin" and "Annealing: not taken" in idata["posterior"].attrs["plan"]
    assert_moments(posterior(idata)[..., 0], weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2), BLUR)


def test_separated_modes_of_a_potential_on_a_circle(one):
    def potential(angle):
        return -20 * one.xp.cos(2 * angle) - np.log(7 / 3) / 2 * one.xp.cos(angle)

    prior = one.potential(potential, 0.1, support=one.sm.circular).distribution()

    def model(y):
        with one.plate("rows", 3):
            one.sample("y", one.dist.Normal(one.xp.cos(one.sample("z", prior)), 1.0), obs=y)

    y, grid = np.array([-1, 0, 0.5]), np.linspace(-np.pi, np.pi, 1000, endpoint=False)
    idata = one.sm.sample_posterior(model, one.array(y), seed=0)
    weights = special.softmax(stats.norm.logpdf(y[:, None], np.cos(grid)) - numpy(potential(one.array(grid))), -1)
    assert method(idata) == "tempered"
    assert_mean(np.cos(posterior(idata)), weights @ np.cos(grid), slack=0.04)


def fitted_gamma(lib, rng):
    """A fitted model on the half-line, and its posterior's mean and standard deviation after a count of 7."""
    model = lib.linear(lambda y: [lib.xp.log(y), -y], [1, 1], lib.constraints.positive)
    fit = lib.sm.fit(model, lib.array(rng.gamma(3, 1, 500)))
    shape, rate = numpy(fit.params["t"]) + np.array([8, 1])
    prior = fit.score_model.distribution()
    return lambda k: lib.sample("k", lib.dist.Poisson(lib.sample("z", prior)), obs=k), shape / rate, shape**0.5 / rate


def test_a_fitted_model_is_a_prior_under_nuts(lib, rng):
    model, mean, sd = fitted_gamma(lib, rng)
    idata = lib.sm.sample_posterior(model, lib.array(7), num_samples=400, num_warmup=200, num_chains=2, seed=0)
    assert method(idata) == "nuts"
    assert_moments(posterior(idata), mean, sd)
    assert_moments(lib.nuts(model, lib.array(7), draws=200)["z"], mean, sd)


def test_the_hosts_own_svi_takes_an_energy(lib):
    """A mean-field guide is exact here. The tolerance is for the noise that is left in its steps."""
    model = read_once(lib, true_network(lib, 0, "energy").distribution())
    guide = lib.guides.AutoNormal(model)
    params = lib.svi(model, guide, lib.infer.Trace_ELBO(), lib.array(2.0), steps=300)
    assert_close((guide.median() if lib.is_pyro else guide.median(params))["z"], [1, 0], atol=0.3)


def test_draws_of_the_distribution_have_the_weights_of_the_rows(lib):
    prior = true_network(lib, 10, "energy").distribution()
    x = numpy(prior.sample((4000,)) if lib.is_pyro else prior.sample(lib.key(), (4000,)))
    assert_mean(x.sum(1) > 0, 0.7)


def test_new_rows_are_drawn_from_a_learned_prior(one):
    prior = true_network(one, 10, "score").distribution()

    def model(y):
        one.sample("y", one.dist.Normal(one.sample("z", prior)[0] + one.normal("offset", 0.1), 1.0), obs=y)

    idata = one.sm.sample_posterior(model, one.array(4.0), num_samples=500, seed=0)
    again = one.sm.sample_predictive(model, idata, None, resample=["z"], seed=0)
    assert_mean(draws(again, "y", "posterior_predictive") > 0, 0.7)


def test_a_mixture_refuses_the_unknown_constant(lib):
    prior, other = lib.potential(lambda x: x**2, 0.0).distribution(), lib.dist.Normal(0.0, 1.0)
    if lib.is_pyro:
        mixture = lib.dist.MaskedMixture(lib.xp.tensor(True), prior, other)
    else:
        mixture = lib.dist.MixtureGeneral(
            lib.dist.Categorical(lib.array([0.5, 0.5])), [prior, other], support=other.support
        )
    with pytest.raises(ScoreMatchingError, match="in a mixture"):
        mixture.log_prob(lib.array(1.0))
    assert_close(prior.expand([2]).to_event(1).log_prob(lib.array([1, 2])), -5)


def test_a_score_refuses_what_needs_a_density(lib):
    prior, y = true_network(lib, 4).distribution(), lib.array(0.0)
    model = read_once(lib, prior)
    for call in (
        lambda: prior.log_prob(lib.array([0, 0])),
        lambda: lib.sm.fit(model, y),
        lambda: lib.sm.score_matched(model, y),
        lambda: lib.sm.sample_posterior(model, y, method="nuts"),
        lambda: lib.sm.sample_posterior(model, y, method="mala"),
    ):
        with pytest.raises(ScoreMatchingError, match="from_energy"):
            call()


def test_what_particles_cannot_get_right_is_refused(one):
    network, y = true_network(one, 10, "score"), one.array([0.0, 1.0, 2.0])
    prior = network.distribution()

    def scaled(y):
        with one.handlers.scale(scale=2.0):
            read_once(one, prior)(y)

    shift = one.dist.transforms.AffineTransform(1.0, 2.0)
    cases = {
        "unnormalized or scored": lambda y: one.observe(one.gaussian(one.sample("z", prior)[0], 1.0), y),
        "masked or scaled": scaled,
        "Use it as it is": read_once(one, one.dist.TransformedDistribution(prior, [shift])),
        "training rows are not known": read_once(one, network.changed(data=None).distribution()),
    }
    for message, model in cases.items():
        with pytest.raises(ScoreMatchingError, match=message):
            one.sm.sample_posterior(model, y)
    with pytest.raises(ScoreMatchingError, match="choose from None, 'langevin'"):
        one.sm.sample_posterior(read_once(one, prior), y, method="annealed")


def test_nuts_on_an_energy_with_separated_modes_warns(one):
    model = read_once(one, true_network(one, 10, "energy").distribution())
    with pytest.warns(ScoreMatchingWarning) as caught:
        one.sm.sample_posterior(model, one.array(4.0), method="mala", num_samples=50, num_warmup=50, seed=0)
    assert any("arbitrary weights" in str(each.message) for each in caught)


def test_only_one_continuous_density_is_a_prior(one, rng):
    def regression(u, x):
        one.observe(one.gaussian(one.param("slope", 1) * u, 1.0), x)

    u, held = one.array(rng.normal(size=20)), {"slope": one.array(1)}
    with pytest.raises(ScoreMatchingError, match="a prior needs one"):
        one.sm.from_model(regression, u, u, params=held).distribution()
    with pytest.raises(ScoreMatchingError, match="is discrete"):
        one.potential(lambda x: x.sum(), [0, 1], support=one.constraints.boolean).distribution()
