import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, assert_moments, draws
from scipy import special, stats

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


@pytest.mark.parametrize("method", ["nuts", "mala", "langevin"])
def test_a_badly_scaled_and_correlated_target_needs_no_tuning(lib, method):
    mean, sd = np.array([3, -1, 100]), np.array([0.001, 5, 1])
    correlation = np.array([[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]])
    centre, root = lib.array(mean), lib.array(np.linalg.inv(np.linalg.cholesky(correlation)) / sd)
    model = lib.potential(lambda z: ((root @ (z - centre)) ** 2).sum() / 2, np.zeros(3))
    idata = lib.sm.sample(model, method, num_samples=500, seed=0)
    z = (idata["posterior"]["x"].to_numpy() - mean) / sd
    assert_moments(z, 0, 1)
    assert_mean((z[..., 0] - z[..., 1]) ** 2, 0.02)
    assert idata["posterior"].attrs["min_ess"] > 400


@pytest.mark.parametrize("method, slack", [("mala", 0), ("langevin", 0.02)])
def test_a_skewed_target(one, method, slack):
    model = one.potential(lambda z: one.xp.exp(z) - 2 * z, 0.0)
    x = one.sm.sample(model, method, num_chains=20, seed=0)["posterior"]["x"]
    assert_moments(x, special.digamma(2), np.sqrt(special.polygamma(1, 2)), slack)


def regression(lib):
    def model(dose, y=None):
        slope = lib.normal("slope", 10)
        with lib.plate("rows", len(dose)):
            y = lib.sample("y", lib.sm.Unnormalized(lambda v: -(((v - slope * dose) / dose) ** 4)), obs=y)
            lib.host.deterministic("mean", slope * dose)

    return model


@pytest.mark.numpyro
def test_a_batch_of_densities(one):
    dose = np.array([0.01, 1.0, 100.0])
    model = one.sm.from_model(regression(one), dose, params={"slope": 2.0})
    posterior = one.sm.sample(model, seed=0)["posterior"]
    y = posterior["y"]
    assert "no barrier" in posterior.attrs["plan"]
    assert y.dims == ("chain", "draw", "rows")
    assert_moments(y, 2 * dose, dose * stats.gennorm(4).std())


def test_predictive_draws_follow_each_posterior_draw_at_new_covariates(lib, rng):
    dose = rng.uniform(1, 2, 50)
    y = dose * (2 + stats.gennorm(4).rvs(50, random_state=rng))
    idata = lib.sm.sample_posterior(regression(lib), dose, y, method="mala", num_samples=250, seed=0)
    new = pd.Series([0.1, 5.0, 30.0])
    result = lib.sm.sample_predictive(regression(lib), idata, new, seed=0)
    residual = draws(result, "y", "posterior_predictive") / new.to_numpy() - draws(idata, "slope")[:, None]
    assert stats.kstest(residual.ravel(), stats.gennorm(4).cdf).pvalue > 1e-4
    assert "posterior_predictive" not in idata and "plan" in result["posterior_predictive"].attrs


def test_predictive_draws_forget_data_that_the_model_does_not_fit(lib, rng):
    def model(x, y):
        density = lib.gaussian(lib.normal("loc", 0.001), 1.0)
        with lib.plate("rows", len(x)):
            lib.sample("y", lib.dist.Normal(lib.sample("x", density, obs=x), 0.1), obs=y)

    x = rng.exponential(5, 40)
    idata = lib.sm.sample_posterior(model, x, x, method="mala", num_samples=50, seed=0)
    result = lib.sm.sample_predictive(model, idata, x, x, seed=0)
    x, y = (draws(result, name, "posterior_predictive").ravel() for name in "xy")
    assert stats.kstest(x, "norm").pvalue > 1e-4
    assert stats.kstest((y - x) / 0.1, "norm").pvalue > 1e-4


def test_seeds_repeat_and_the_plan_is_recorded(lib):
    model = lib.potential(lambda z: z * z, 0.0)
    a, b, c = (lib.sm.sample(model, "mala", 10, 10, seed=seed)["posterior"] for seed in (1, 1, 2))
    assert a["x"].equals(b["x"]) and not a["x"].equals(c["x"])
    assert isinstance(a.attrs["plan"], str)


def test_draws_that_blow_up_are_an_error(one):
    with pytest.raises(ScoreMatchingError, match="normaliz"):
        one.sm.sample(one.potential(lambda z: -(z**4), 1.0), "langevin", seed=0)


def test_oversized_output_is_refused_at_once(one):
    with pytest.raises(ScoreMatchingError, match="limit"):
        one.sm.sample(one.potential(lambda z: z @ z, np.zeros(100)), num_samples=10**6)
