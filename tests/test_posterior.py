import pickle
import warnings

import numpy as np
import pytest
from helpers import Library, assert_close, assert_moments, draws, numpy

from sm_ppl import ScoreMatchingError, ScoreMatchingWarning

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


@pytest.mark.parametrize("method, unit, refine", [("nuts", 0.01, False), ("mala", 100, "auto")])
def test_the_posterior_is_that_of_exact_bayes(lib, rng, method, unit, refine):
    def model(x):
        scale = lib.sample("scale", lib.dist.LogNormal(0.0, 5.0))
        lib.host.deterministic("variance", scale**2)
        lib.observe(lib.gaussian(lib.normal("loc", 1000), scale), x)

    x = rng.normal(unit, unit, 2000)
    idata = lib.sm.sample_posterior(model, x, method=method, num_samples=400, num_warmup=200, refine=refine, seed=0)
    assert_moments(idata["posterior"]["loc"], x.mean(), x.std() / np.sqrt(2000), slack=0.06)
    assert_moments(idata["posterior"]["scale"], x.std(), x.std() / np.sqrt(4000), slack=0.06)
    assert_close(draws(idata, "variance"), draws(idata, "scale") ** 2)
    assert idata["posterior"].attrs["calibration"] == ("likelihood" if refine else "sandwich")
    assert idata["posterior"].attrs["engine"] == ("jax" if lib.is_pyro else "jit")


def test_a_family_is_gaussian_in_its_natural_parameters_and_reduced_once(lib, rng):
    calls = []

    def statistics(y):
        calls.append(1)
        return [y, -y * y / 2]

    x, counts = rng.normal(1, 2, 500), []
    fit = lib.sm.fit(lib.linear(statistics, [0, 1]), x, refine=False)
    for size in (20, 500):
        calls.clear()
        model = lib.linear(statistics, [0, 1], prior=100, declared=True)
        engine = "eager" if lib.is_pyro and size == 20 else "auto"
        idata = lib.sm.sample_posterior(
            model, x, num_samples=size, num_warmup=size // 5, seed=0, engine=engine, refine=False
        )
        counts.append(len(calls))
    assert max(counts) < 100  # A run on the rows at each step would make thousands.
    assert_moments(idata["posterior"]["t"], numpy(fit.params["t"]), numpy(fit.stderr["t"]))


@pytest.mark.numpyro
def test_a_number_multiplies_the_loss(one, rng):
    x, model = rng.normal(size=100), one.linear(lambda y: [y, -y * y / 2], [0, 1], prior=100)
    idata = one.sm.sample_posterior(model, x, calibration=0.25, objective=one.sm.Exact(None), method="mala", seed=0)
    curvature = 0.25 * np.array([[100, -x.sum()], [-x.sum(), x @ x]])
    assert_moments(idata["posterior"]["t"], np.array([x.mean(), 1]) / x.var(), np.diag(np.linalg.inv(curvature)) ** 0.5)


@pytest.mark.numpyro
def test_a_vague_prior_does_not_leak_to_flat_densities(one, rng):
    def model(x):
        one.observe(one.gaussian(one.normal("loc", 1e4), one.sample("scale", one.dist.HalfCauchy(100.0))), x)

    x = rng.normal(size=20)
    idata, alone = (one.sm.sample_posterior(model, x, refine=refine, seed=0) for refine in ("auto", False))
    assert np.quantile(draws(alone, "scale"), 0.99) < 3 * x.std()
    assert np.quantile(draws(idata, "scale"), 0.99) < 2 * x.std()
    assert draws(idata, "loc").std() == pytest.approx(x.std() / np.sqrt(16), rel=0.3)


def test_param_sites_must_be_given_values(one, rng):
    def model(x):
        one.observe(one.gaussian(one.normal("loc", 10), one.param("scale", 1, "positive")), x)

    x = rng.normal(0, 3, 300)
    with pytest.raises(ScoreMatchingError, match=r"'scale'.*params="):
        one.sm.sample_posterior(model, x)
    idata = one.sm.sample_posterior(model, x, params={"scale": 3.0}, method="mala", num_samples=50, seed=0)
    assert draws(one.sm.sample_predictive(model, idata, x, seed=0), "x", "posterior_predictive").std() == pytest.approx(
        3, 0.02
    )


def test_score_matched_under_the_hosts_nuts(lib, rng):
    x = lib.array(rng.normal(0.1, 0.1, 500))
    matched = lib.sm.score_matched(lib.with_priors, x)
    assert_moments(lib.nuts(matched, x, draws=400)["loc"][None], float(x.mean()), float(x.std()) / np.sqrt(500), 0.03)
    with pytest.raises(ScoreMatchingError, match="score_matched again"):
        lib.nuts(matched, x + 1)
    with pytest.raises(ValueError, match="score_matched"):
        lib.nuts(lib.with_priors, x)


def picklable(x):
    import pyro

    import sm_ppl.pyro as sm

    loc = pyro.sample("loc", pyro.distributions.Normal(0.0, 1.0))
    pyro.sample("x", sm.ExponentialFamily(lambda y: y[..., None], loc[None], log_base=lambda y: -y * y / 2), obs=x)


def test_score_matched_pickles_for_pyros_parallel_chains(rng):
    pyro, sm = pytest.importorskip("pyro"), pytest.importorskip("sm_ppl.pyro")
    x = pyro.ops.tensor_utils.torch.tensor(rng.normal(size=50))
    matched = sm.score_matched(picklable, x)

    def log_joint(model):
        return pyro.poutine.trace(pyro.condition(model, {"loc": x[0]})).get_trace(x).log_prob_sum()

    assert log_joint(matched) == log_joint(pickle.loads(pickle.dumps(matched)))


def test_a_model_that_does_not_trace_runs_eagerly(rng):
    pytest.importorskip("pyro")
    from helpers import Library

    lib, x = Library("pyro"), rng.normal(size=100)

    def model(x):
        loc = lib.normal("loc", 10)
        lib.observe(lib.gaussian(loc if loc < 100 else -loc, 1.0), x)

    idata = lib.sm.sample_posterior(model, x, num_samples=80, num_warmup=40, num_chains=2, seed=0)
    assert idata["posterior"].attrs["engine"] == "eager"
    assert_moments(idata["posterior"]["loc"], x.mean(), x.std() / 10)


@pytest.mark.filterwarnings("error::sm_ppl.ScoreMatchingWarning")
def test_short_chains_are_reported_and_seeds_repeat(lib, rng):
    x = rng.normal(size=50)
    with pytest.warns(ScoreMatchingWarning, match="ESS"):
        a, b, c = (
            draws(
                lib.sm.sample_posterior(lib.with_priors, x, num_samples=10, num_warmup=10, num_chains=1, seed=s),
                "loc",
            )
            for s in (1, 1, 2)
        )
    assert np.array_equal(a, b) and not np.array_equal(a, c)


def test_score_matched_keeps_float64_through_jaxs_transformations(rng):
    jax, lib = pytest.importorskip("jax"), Library("numpyro")
    x = rng.normal(3, 2, 500)
    matched = lib.sm.score_matched(lib.with_priors, x, calibration=1.0, objective=lib.sm.Exact(weight=None))

    # As vectorized chains do, these transform code that has been traced already.
    @jax.jit
    def factor(loc):
        model = lib.handlers.substitute(matched, {"loc": loc, "scale": 2.0})
        return lib.handlers.trace(model).get_trace(x)["score_matching"]["fn"].log_factor

    locs = np.array([1.0, 3.0])
    with warnings.catch_warnings(action="error"):
        assert_close(jax.vmap(jax.jit(jax.grad(factor)))(locs), (x.sum() - 500 * locs) / 16, 1e-5)
        assert_close(jax.hessian(factor)(1.0), -500 / 16, 1e-5)


def test_a_preconditioner_that_gives_long_trajectories_is_retuned(one, rng):
    pytest.importorskip("numpyro")
    from sm_ppl.planning.planner import for_one_call
    from sm_ppl.samplers.run import Sampling, run_chains
    from sm_ppl.supports import Real

    host, root = for_one_call(one.sm.ScoreMatchingLoss.host), np.array([[1, 0], [1, 0.003]])
    with host.isolated():
        whiten, start = host.backend.array(np.linalg.inv(root)), rng.normal(size=(4, 1, 2)) @ root.T
        found = run_chains(
            host,
            Real(),
            lambda x: -((x @ whiten.T) ** 2).sum(-1) / 2,
            start,
            Sampling("nuts", 500, 500, 4, False),
            rng,
            np.eye(2)[None],
        )
    assert found.stats["n_steps"].mean() < 8
    assert_moments(found.positions[:, :, 0] @ np.linalg.inv(root).T, 0, 1)


def test_a_wide_preconditioner_with_the_wrong_correlations_keeps_only_its_scales(one, rng):
    pytest.importorskip("numpyro")
    from sm_ppl.planning.planner import for_one_call
    from sm_ppl.samplers.run import Sampling, run_chains
    from sm_ppl.supports import Real

    host, root = for_one_call(one.sm.ScoreMatchingLoss.host), 1e-4 * np.eye(90) + 1 / 90**0.5
    with host.isolated():
        settings, start = Sampling("nuts", 400, 250, 1, False), rng.normal(size=(1, 1, 90))
        found = run_chains(host, Real(), lambda x: -(x**2).sum(-1) / 2, start, settings, rng, root[None])
    assert found.stats["n_steps"].mean() < 20
    assert_moments(found.positions[:, :, 0, :3], 0, 1)
