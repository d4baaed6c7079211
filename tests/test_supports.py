"""On each support: fit data of known law, then draw from the fit and compare with that law."""

import itertools
from functools import cache

import numpy as np
import pytest
from helpers import Library, assert_close, assert_mean, assert_recovers, draws, grid_draws, numpy
from scipy import special, stats

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")

N = 3000


def cases(lib, rng):
    """Each is statistics, their true coefficients, the support, and a function that draws data."""
    xp, c = lib.xp, lib.constraints

    def disc(n):
        x = rng.normal([0.5, 0], 0.7, (4 * n, 2))
        return x[(x * x).sum(1) < 1][:n]

    def count_and_angle(n):
        grid = np.stack(np.meshgrid(np.arange(30.0), np.linspace(-np.pi, np.pi, 4000)), -1).reshape(-1, 2)
        k, angle = grid.T
        return grid_draws(rng, grid, 0.5 * k + 0.6 * k * np.cos(angle) - special.gammaln(k + 1), n)

    return {
        "gamma": (lambda y: [xp.log(y), -y], [-0.4, 2], c.positive, lambda n: rng.gamma(0.6, 0.5, n)),
        "below": (lambda y: [y], [3], c.less_than(2.0), lambda n: 2 - rng.exponential(1 / 3, n)),
        "beta": (
            lambda y: [xp.log(y), xp.log(1 - y)],
            [-0.3, 1],
            c.unit_interval,
            lambda n: rng.beta(0.7, 2, n),
        ),
        "disc": (
            lambda y: [y[..., 0], -(y * y).sum(-1) / 2],
            [0.5 / 0.49, 1 / 0.49],
            lib.sm.region(lambda y: 1 - (y * y).sum(-1)),
            disc,
        ),
        "simplex": (
            lambda y: [xp.log(y[..., j]) for j in range(3)],
            [-0.5, 1, 3],
            c.simplex,
            lambda n: rng.dirichlet([0.5, 2, 4], n),
        ),
        "sphere": (
            lambda y: [y[..., j] for j in range(4)],
            [3, 0, 0, 4],
            c.sphere,
            lambda n: stats.vonmises_fisher([0.6, 0, 0, 0.8], 5).rvs(n, random_state=rng),
        ),
        "circle": (
            lambda y: [xp.cos(y), xp.sin(y)],
            [-2, 0],
            lib.sm.circular,
            lambda n: rng.vonmises(np.pi, 2, n),
        ),
        "counts": (
            lambda y: [y, -lib.lgamma(y + 1)],
            [np.log(300), 1],
            c.nonnegative_integer,
            lambda n: rng.poisson(300, n),
        ),
        "levels": (
            lambda y: [y, -y * y],
            [0, 0],
            c.integer_interval(-2, 3),
            lambda n: rng.integers(-2, 4, n),
        ),
        "mixed": (
            lambda y: [y[..., 0], y[..., 0] * xp.cos(y[..., 1]), -lib.lgamma(y[..., 0] + 1)],
            [0.5, 0.6, 1],
            [c.nonnegative_integer, lib.sm.circular],
            count_and_angle,
        ),
    }


NAMES = ["gamma", "below", "beta", "disc", "simplex", "sphere", "circle", "counts", "levels", "mixed"]


@cache
def fitted(host, name):
    """A case's data and its default fit, for the tests that only read them."""
    lib = Library(host)
    statistics, truth, support, draw = cases(lib, np.random.default_rng(1))[name]
    x = draw(N)
    return x, lib.sm.fit(lib.linear(statistics, np.ones(len(truth)), support), x)


def assert_same_law(values, reference):
    """Compare the mass below each quartile of each column with that in a much larger exact sample."""
    cuts = np.quantile(reference, [0.25, 0.5, 0.75], axis=0)
    assert_mean(values[:, :, None] <= cuts, (reference[:, None] <= cuts).mean(0), slack=0.005)


@pytest.mark.parametrize("name", NAMES)
def test_fit_and_sample(one, rng, name):
    statistics, truth, support, draw = cases(one, rng)[name]
    x, fit = fitted(one.name, name)
    assert_recovers(fit, truth, 0.2)
    model = one.linear(statistics, truth, support)
    values = one.sm.sample(one.sm.from_model(model, x, params={"t": truth}), num_samples=500, seed=0)["posterior"]["x"]
    assert_same_law(values.to_numpy(), draw(200_000))


@pytest.mark.numpyro
@pytest.mark.parametrize("name", ["gamma", "disc", "simplex", "sphere", "circle", "mixed"])
def test_sliced_and_a_weight_of_ones_own(one, rng, name):
    statistics, truth, support, draw = cases(one, rng)[name]
    model, x = one.linear(statistics, np.ones(len(truth)), support), draw(N)
    assert_recovers(one.sm.fit(model, x, objective=one.sm.Sliced(2)), truth, 0.25)
    if name != "disc":
        assert_recovers(one.sm.fit(model, x, objective=one.sm.Exact(lambda y: one.xp.sin(y) ** 2)), truth, 0.4)


@pytest.mark.parametrize("name", ["beta", "sphere", "simplex", "mixed", "levels"])
def test_posterior_and_predictive(one, rng, name):
    statistics, truth, support, draw = cases(one, rng)[name]
    x, fit = fitted(one.name, name)
    model = one.linear(statistics, truth, support, prior=100)
    idata = one.sm.sample_posterior(model, x, method="mala", num_samples=250, seed=0)
    z = (idata["posterior"]["t"].to_numpy() - numpy(fit.params["t"])) / numpy(fit.stderr["t"])
    assert_mean(z, 0, slack=0.05)
    assert_mean(z * z, 1, slack=0.05)
    idata["posterior"]["t"][:] = truth
    predicted = draws(one.sm.sample_predictive(model, idata, x[:8], seed=0), "x", "posterior_predictive")
    assert_same_law(predicted, draw(200_000))


@pytest.mark.parametrize("name", ["beta", "sphere", "mixed"])
def test_svi(lib, rng, name):
    statistics, truth, support, draw = cases(lib, rng)[name]
    model, x = lib.linear(statistics, np.array(truth) + 0.5, support), lib.array(draw(300))
    params = lib.svi(model, lambda x: None, lib.sm.ScoreMatchingLoss(), x, steps=300, rate=0.1)
    assert_close(params["t"], lib.sm.fit(model, x, refine=False).params["t"], atol=0.02)


@pytest.mark.parametrize("name, method", [("sphere", "nuts"), ("circle", "langevin"), ("beta", "mala")])
def test_other_samplers(one, rng, name, method):
    statistics, truth, support, draw = cases(one, rng)[name]
    model = one.sm.from_model(one.linear(statistics, truth, support), draw(10), params={"t": truth})
    assert_same_law(one.sm.sample(model, method, num_samples=500, seed=0)["posterior"]["x"].to_numpy(), draw(200_000))


def test_the_discrete_objectives_by_enumeration(lib, rng):
    def statistics(y):
        return [y[..., 0], y[..., 1], y[..., 0] * y[..., 1]]

    t, x = np.array([0.5, -1.0, 0.8]), rng.integers(0, 2, (30, 2)).astype(float)
    flipped = [np.where(np.arange(2) == j, 1 - x, x) for j in range(2)]
    ratio = np.exp(np.stack([(np.stack(statistics(y), -1) - np.stack(statistics(x), -1)) @ t for y in flipped]))
    expected = {
        lib.sm.PseudoLikelihood(): np.log1p(ratio),
        lib.sm.RatioMatching(): (1 + 1 / ratio) ** -2,
        lib.sm.DiscreteFisher(): ratio**2 - 2 / ratio,
    }
    for objective, terms in expected.items():
        model = lib.linear(statistics, t, lib.constraints.boolean)
        assert_close(lib.first_loss(model, lib.sm.ScoreMatchingLoss(objective), lib.array(x)), terms.sum(), 1e-5)


@pytest.mark.parametrize("objective", ["RatioMatching", "DiscreteFisher"])
def test_the_other_discrete_objectives_fit_counts(one, rng, objective):
    model = one.linear(lambda y: [y, -one.lgamma(y + 1)], [0, 0.5], one.constraints.nonnegative_integer)
    assert_recovers(one.sm.fit(model, rng.poisson(2, N), objective=getattr(one.sm, objective)()), [np.log(2), 1], 0.1)


@pytest.mark.numpyro
def test_unseen_states_with_a_finite_estimate_and_without(one, rng):
    states = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
    x = states[rng.integers(3, size=200)]

    def statistics(y):
        return [y[..., 0], y[..., 1], y[..., 0] * y[..., 1]]

    independent = one.sm.fit(one.linear(lambda y: statistics(y)[:2], [0, 0], one.constraints.boolean), x)
    assert_close(independent.params["t"], special.logit(x.mean(0)))
    for objective in (None, one.sm.DiscreteFisher()):
        with pytest.raises(ScoreMatchingError, match=r"infinite|unbounded"):
            one.sm.fit(one.linear(statistics, [0, 0, 0], one.constraints.boolean), x, objective=objective)
    t = draws(
        one.sm.sample_posterior(one.linear(statistics, [0] * 3, one.constraints.boolean, prior=3), x, seed=0),
        "t",
    )
    prior = rng.normal(0, [0.3, 0.3, 3], (400_000, 3))
    table, total = np.stack(statistics(states)), np.stack(statistics(x)).sum(1)
    weights = special.softmax(prior @ total - 200 * special.logsumexp(prior @ table, 1))
    mean = weights @ prior[:, 2]
    assert t[:, 2].mean() == pytest.approx(mean, abs=0.7)
    assert t[:, 2].std() == pytest.approx(np.sqrt(weights @ (prior[:, 2] - mean) ** 2), rel=0.25)


def test_exact_zeros(lib, rng):
    statistics, truth, support, _ = cases(lib, rng)["simplex"]
    x = rng.dirichlet([0.1, 2, 4], N)
    x = np.where(x < 1e-6, 0, x)
    assert (x == 0).mean() > 0.05
    assert_recovers(lib.sm.fit(lib.linear(statistics, truth, support), x), [-0.9, 1, 3], 0.2)
    statistics, truth, support, draw = cases(lib, rng)["gamma"]
    model, x, objective = lib.linear(statistics, truth, support), draw(100), lib.sm.Exact(lambda y: y * y)
    with_zeros, without = (lib.sm.fit(model, each, objective=objective) for each in (np.append(x, [0, 0]), x))
    assert_close(with_zeros.params["t"], without.params["t"])


def test_the_hosts_misreported_supports(lib, rng):
    def shifted(x):
        shift = lib.dist.transforms.AffineTransform(3.0, -2.0)
        lib.observe(lib.dist.TransformedDistribution(lib.dist.Exponential(lib.param("t", 1, "positive")), [shift]), x)

    def von_mises(x):
        lib.observe(lib.dist.VonMises(lib.param("loc", 2), lib.param("t", 1, "positive")), x)

    assert_recovers(lib.sm.fit(shifted, 3 - 2 * rng.exponential(0.5, N)), 2, 0.1)
    fit = lib.sm.fit(von_mises, rng.vonmises(3, 0.5, N) % (2 * np.pi))
    assert_recovers(fit, 0.5, 0.05)
    assert np.abs(draws(lib.sm.sample(fit.score_model, num_samples=50, seed=0), "x")).max() <= np.pi


@pytest.mark.parametrize(
    "name, objective, remedy",
    [
        ("gamma", ("Denoising", 0.1), "Exact"),
        ("sphere", ("Denoising", 0.1), "Exact"),
        ("beta", ("Exact", None), "weight='auto'"),
        ("counts", ("Sliced",), "PseudoLikelihood"),
        ("circle", ("RatioMatching",), "Exact"),
    ],
)
def test_an_invalid_objective_is_refused_with_the_one_to_use(one, rng, name, objective, remedy):
    statistics, truth, support, draw = cases(one, rng)[name]
    with pytest.raises(ScoreMatchingError, match=f"'x'.*not valid.*{remedy}"):
        one.sm.fit(
            one.linear(statistics, truth, support),
            draw(50),
            objective=getattr(one.sm, objective[0])(*objective[1:]),
        )


@pytest.mark.parametrize("name", [name for name in NAMES if name != "circle"])
def test_data_outside_the_support_is_refused_with_its_row(one, rng, name):
    statistics, truth, support, draw = cases(one, rng)[name]
    x = draw(50).astype(float)
    x[17] = 2.5 if name == "below" else -2.5
    with pytest.raises(ScoreMatchingError, match=r"'x'.*support.*row 17"):
        one.sm.fit(one.linear(statistics, truth, support), x)
