"""Each way in which score matching fails quietly ends in the right answer or a refusal."""

import numpy as np
import pytest
from helpers import Library, assert_close, assert_recovers, draws, numpy
from scipy import stats

from sm_ppl import ScoreMatchingError, ScoreMatchingWarning


def with_density(lib, log_density, support=None, **starts):
    def model(x):
        values = {name: lib.param(name, start) for name, start in starts.items()}
        density = lib.sm.Unnormalized(lambda y: log_density(y, **values), support=support, event_shape=x.shape[1:])
        lib.observe(density, x)

    return model


KINKS = {
    "one term": lambda xp, y, a, b: -a * y * y - 0.02 * abs(y - 100.5),
    "clamp": lambda xp, y, a, b: -a * (y - 100) ** 2 + b * y.clip(min=101),
    "a jump": lambda xp, y, a, b: -a * (y - b) ** 2 + xp.where(y > 100, 1.0, 0.0),
    "nearly sharp": lambda xp, y, a, b: -a * xp.sqrt((y - 100) ** 2 + 1e-8),
    "at the estimate": lambda xp, y, a, b: -((y - b) ** 2) - a * abs(y - b),
    "left behind": lambda xp, y, a, b: -a * (y - 100) ** 2 - abs(y - b),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_is_refused(one, rng, name):
    model = with_density(one, lambda y, a, b: KINKS[name](one.xp, y, a, b), a=1, b=1)
    with pytest.raises(ScoreMatchingError, match=r"'x'.*kink.*Denoising"):
        one.sm.fit(model, rng.normal(100, 1, 300), refine=False)


def test_a_kink_is_refused_by_svi_and_fitted_by_denoising(lib, rng):
    model, x = lib.linear(lambda y: [-abs(y)], [0.5]), rng.laplace(size=5000)
    with pytest.raises(ScoreMatchingError, match="kink"):
        lib.first_loss(model, lib.sm.ScoreMatchingLoss(), lib.array(x))
    assert_close(lib.sm.fit(model, x, objective=lib.sm.Denoising(0.1)).params["t"], [1], atol=0.2)


@pytest.mark.numpyro
def test_what_only_looks_like_a_kink_is_fitted(one, rng):
    def huber(y, t):
        return -t * one.xp.where(abs(y) < 1, y * y / 2, abs(y) - 0.5) + 0 * y.clip(max=50)

    x = rng.normal(size=500)
    exact = (np.abs(x) < 1).mean() / np.minimum(x * x, 1).mean()
    assert_close(one.sm.fit(with_density(one, huber, t=1), x, refine=False).params["t"], exact)


def test_a_chord_through_the_centre_of_a_sphere_is_no_kink(one, rng):
    x = stats.vonmises_fisher([0, 0, 1], 4).rvs(40, random_state=rng)
    model = one.linear(lambda y: [y[..., 2] ** 2], [1], one.constraints.sphere)
    assert_close(one.sm.fit(model, np.concatenate([x, -x])).params["t"], one.sm.fit(model, x).params["t"])


@pytest.mark.parametrize("at_first", [True, False])
def test_a_site_that_comes_and_goes_is_refused(rng, at_first):
    pytest.importorskip("pyro")
    lib = Library("pyro")

    def model(x):
        loc = lib.param("loc", 0)
        lib.observe(lib.gaussian(loc, lib.param("scale", 1, "positive") if (loc < 1) == at_first else 1.0), x)

    with pytest.raises(ScoreMatchingError, match="'scale' on one run"):
        lib.sm.fit(model, rng.normal(3, 2, 200))


def test_impossible_data_beside_the_scored_site_is_refused(lib, rng):
    def model(x, waits, keep):
        lib.with_params(x)
        with lib.plate("waiting", 3), lib.handlers.mask(mask=keep):
            lib.sample("wait", lib.dist.Exponential(lib.param("rate", 1, "positive")), obs=waits)

    x, waits = rng.normal(size=100), np.array([1.0, -1.0, 3.0])
    with pytest.raises(ScoreMatchingError, match=r"'wait'.*outside its support.*row 1"):
        lib.sm.fit(model, x, waits, np.ones(3, bool))
    assert_close(lib.sm.fit(model, x, waits, waits > 0).params["rate"], 0.5)


def test_wrong_derivatives_are_refused(lib, rng):
    frozen = (lambda y: y.detach()) if lib.is_pyro else pytest.importorskip("jax").lax.stop_gradient
    x, in_rows, in_params = rng.normal(size=100), lambda y, t: -t * y * frozen(y), lambda y, t: -frozen(t) * t * y * y
    for log_density, refine in ((in_rows, False), (in_params, False), (in_params, "auto")):
        with pytest.raises(ScoreMatchingError, match="finite differences"):
            lib.sm.fit(with_density(lib, log_density, t=1), x, refine=refine)
    assert_close(lib.sm.fit(with_density(lib, in_rows, t=1), x).params["t"], 50 / (x @ x))


def test_torchs_faulty_operations(rng):
    torch = pytest.importorskip("torch")
    lib, x = Library("pyro"), rng.normal(size=(200, 3))

    def fit(normalize):
        def log_density(y, t):
            return -(y * y).sum(-1) / 2 + normalize(torch.stack([t * y[:, 0], y[:, 1] + 4, y[:, 2] - 4], -1))[:, 0]

        return lib.sm.fit(with_density(lib, log_density, t=1), x, refine=False)

    ours = fit(lambda z: (z - z.mean(-1, keepdim=True)) / (z.var(-1, keepdim=True, correction=0) + 1e-5).sqrt())
    theirs = fit(torch.nn.LayerNorm(3))
    assert_close([theirs.params["t"], theirs.stderr["t"]], [ours.params["t"], ours.stderr["t"]])
    with pytest.raises(ScoreMatchingError, match="finite differences"):
        lib.sm.fit(with_density(lib, lambda y, t: t * torch.special.bessel_j0(y) - y * y, t=1), x[:, 0], refine=False)


def test_an_undeclared_edge_and_an_angle_without_a_period(one, rng):
    with pytest.raises(ScoreMatchingError, match="support="):
        one.sm.fit(one.linear(lambda y: [one.xp.log(y), -y], [1, 1]), rng.gamma(1.5, size=500))
    with pytest.raises(ScoreMatchingError, match="2 pi"):
        one.sm.fit(one.linear(lambda y: [-y * y], [1], one.sm.circular), rng.vonmises(0, 1, 500))


@pytest.mark.parametrize("gap", [4.5, 8, 50])
def test_the_weight_of_separated_modes(one, rng, gap):
    def mixture(y, t, loc):
        return one.xp.logaddexp(t - (y - loc) ** 2 / 2, -((y + gap) ** 2) / 2)

    x = rng.normal(np.where(rng.random(400) < 0.8, gap, -gap))
    with pytest.raises(ScoreMatchingError, match=r"identify 't',.*separated modes"):
        one.sm.fit(with_density(one, mixture, t=0, loc=gap), x, refine=False)


@pytest.mark.numpyro
def test_the_posterior_of_that_weight_comes_from_the_likelihood(one, rng):
    def model(x):
        t = one.normal("t", 10)
        one.observe(one.sm.Unnormalized(lambda y: one.xp.logaddexp(t - (y - 8) ** 2 / 2, -((y + 8) ** 2) / 2)), x)

    fit = one.sm.fit(model, rng.normal(np.repeat([8, -8], [320, 80])))
    assert fit.calibration == "likelihood"
    assert_close([fit.params["t"], fit.stderr["t"]], [np.log(4), 1 / 8], 1e-3)


def test_weights_that_discard_most_rows(one, rng):
    model = one.linear(lambda y: [-y], [1], one.constraints.nonnegative)
    x = rng.exponential(size=500)
    with pytest.raises(ScoreMatchingError, match=r"\d+% of its rows on the edge"):
        one.sm.fit(model, x * (rng.random(500) < 0.3))
    with pytest.warns(ScoreMatchingWarning, match="weight zero"):
        assert_recovers(one.sm.fit(model, x, objective=one.sm.Exact(lambda y: (y - 1).clip(min=0) ** 2)), 1, 0.3)


@pytest.mark.numpyro
def test_a_loss_that_is_unbounded_below(one, rng):
    x = rng.normal(size=200)
    model = one.linear(lambda y: [-(y[..., 0] ** 2), -(y[..., 1] ** 2), y[..., 0] * y[..., 1]], [1, 1, 0])
    with pytest.raises(ScoreMatchingError, match="unbounded below"):
        one.sm.fit(model, np.c_[x, 2 * x])


def test_a_fit_that_cannot_be_normalized_says_so(one, rng):
    model, x = one.linear(lambda y: [-y * y, y**3], [1, 0]), rng.normal(size=500)
    with pytest.raises(ScoreMatchingError, match="cannot be normalized"):
        one.sm.fit(model, x)
    with pytest.warns(ScoreMatchingWarning, match="cannot be normalized"):
        fit = one.sm.fit(model, x, refine=False)
    assert "cannot be normalized" in str(fit)
    with pytest.raises(ScoreMatchingError, match="cannot be normalized"):
        one.sm.sample(fit.score_model)


def tails(lib):
    xp, c = lib.xp, lib.constraints
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(8, 8)))[0]
    saddle = lib.array(turn * [-0.01, 1, 2, 3, 10, 30, 100, 1000] @ turn.T)
    return {
        "flat axis": (lambda z: z[0] ** 2 + 0 * z[1], 2, None, False),
        "ridge": (lambda z: (z[0] - 2 * z[1]) ** 2, 2, None, False),
        "narrow saddle": (lambda z: z @ saddle @ z, 8, None, False),
        "slow tail": (lambda z: 0.5 * xp.log(1 + z[0] ** 2), 1, None, False),
        "slow in the plane": (lambda z: 0.9 * xp.log(1 + z @ z), 2, None, False),
        "not copositive": (lambda z: z @ z - 0.26 * z.sum() ** 2 + z.sum(), 4, c.positive, False),
        "pole": (lambda z: 1.1 * xp.log(z[0]) + z[0], 1, c.positive, False),
        "pole on the simplex": (lambda z: xp.log(z[2]), 3, c.simplex, False),
        "counts": (lambda z: -0.1 * z[0], 1, c.nonnegative_integer, False),
        "copositive": (lambda z: z @ z + 6 * z[0] * z[1], 2, c.positive, True),
        "cauchy": (lambda z: xp.log(1 + z * z).sum(), 3, None, True),
        "wide and far": (lambda z: (((z - 1e12) / 1e10) ** 2).sum(), 2, None, True),
        "funnel": (lambda z: z[0] ** 2 / 18 + z[0] + (z[1:] ** 2).sum() * xp.exp(-z[0]) / 2, 3, None, True),
        "banana": (lambda z: z[0] ** 2 + (z[1] - z[0] ** 2) ** 2, 2, None, True),
        "weak pole": (lambda z: 0.95 * xp.log(z[0]) + z[0], 1, c.positive, True),
        "tiny": (lambda z: 1e13 * z[0], 1, c.positive, True),
    }


def test_which_densities_can_be_normalized(one):
    from sm_ppl.tracing.tails import find_impropriety

    wrong = {}
    for name, (potential, size, support, proper) in tails(one).items():
        model = one.potential(potential, np.full(size, 1 / size), support=support)
        with model.host.isolated():
            reason = find_impropriety(model.conditional)
        if (reason is None) != proper:
            wrong[name] = reason
    assert not wrong


@pytest.mark.numpyro
def test_predictive_draws_of_an_improper_density_are_refused(one, rng):
    model, x = one.linear(lambda y: [-y * y, -(y**4)], [1, 0], prior=1), rng.normal(size=100)
    idata = one.sm.sample_posterior(model, x, method="mala", refine=False, seed=0)
    assert draws(idata, "t")[:, 1].min() < 0
    with pytest.raises(ScoreMatchingError, match="cannot be normalized"):
        one.sm.sample_predictive(model, idata, x)


ORDINARY = {
    "Cauchy": ([3, 2], lambda rng, n: 3 + 2 * rng.standard_cauchy(n)),
    "Gumbel": ([3, 2], lambda rng, n: rng.gumbel(3, 2, n)),
    "Logistic": ([3, 2], lambda rng, n: rng.logistic(3, 2, n)),
    "StudentT": ([4, 3, 2], lambda rng, n: 3 + 2 * rng.standard_t(4, n)),
    "LogNormal": ([1, 2], lambda rng, n: rng.lognormal(1, 2, n)),
    "Gamma": ([0.2, 2], lambda rng, n: rng.gamma(0.2, 0.5, n)),
    "InverseGamma": ([3, 2], lambda rng, n: 2 / rng.gamma(3, size=n)),
    "Weibull": ([2, 1.5], lambda rng, n: 2 * rng.weibull(1.5, n)),
    "HalfCauchy": ([2], lambda rng, n: np.abs(2 * rng.standard_cauchy(n))),
    "Beta": ([0.5, 3], lambda rng, n: rng.beta(0.5, 3, n)),
    "Kumaraswamy": ([2, 3], lambda rng, n: rng.beta(1, 3, n) ** 0.5),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_the_hosts_distributions_are_not_refused(lib, rng, name):
    def model(x):
        lib.observe(getattr(lib.dist, name)(*lib.param("t", np.ones(len(truth)), "positive")), x)

    truth, draw = ORDINARY[name]
    assert_recovers(lib.sm.fit(model, draw(rng, 2000)), truth, 1.0)


@pytest.mark.parametrize("name", ["gaussian", "gamma"])
@pytest.mark.parametrize("distance", [10, 1000])
def test_the_robust_weight_withstands_gross_outliers(one, name, distance):
    statistics, truth, support, draw = {
        "gaussian": (lambda y: [y, -y * y / 2], [1, 1], None, lambda rng: rng.normal(1, 1, 500)),
        "gamma": (
            lambda y: [one.xp.log(y), -y],
            [2, 2],
            one.constraints.positive,
            lambda rng: rng.gamma(3, 0.5, 500),
        ),
    }[name]
    model, x = one.linear(statistics, truth, support), draw(np.random.default_rng(distance))
    clean = one.sm.fit(model, x)
    x[:25] += distance
    error = numpy(one.sm.fit(model, x, objective=one.sm.Exact("robust")).params["t"]) - truth
    assert np.all(np.abs(error) < 3 * numpy(clean.stderr["t"]))


def test_a_missing_covariate_in_a_masked_row_is_named(lib, rng):
    def model(u, y):
        lib.observe(lib.gaussian(lib.param("t", 0) * u, 1.0).mask(u == u), y)

    with pytest.raises(ScoreMatchingError, match=r"'u'.*row 0.*fill the covariate"):
        lib.sm.fit(model, np.r_[np.nan, rng.normal(size=49)], rng.normal(size=50))
