"""Posteriors of the models that Bayesian users write, against exact Bayes."""

import numpy as np
import pytest
from helpers import assert_close, assert_moments, draws, numpy
from scipy import special

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


def hierarchy(lib, group, centred):
    def model(x):
        mean, spread = lib.normal("mean", 2), lib.sample("spread", lib.dist.HalfNormal(2.0))
        with lib.plate("groups", int(group.max()) + 1):
            if centred:
                loc = lib.sample("loc", lib.dist.Normal(mean, spread))
            else:
                loc = lib.host.deterministic("loc", mean + spread * lib.normal("z", 1))
        lib.observe(lib.gaussian(loc[group], 0.5), x)

    return model


def exact_hierarchy(group, x):
    """The posterior means and sds of the groups' locations, summing over a grid of spreads."""
    sizes = np.bincount(group)
    averages, noise = np.bincount(group, x) / sizes, np.diag(0.25 / sizes)
    spreads = np.linspace(0.01, 6, 600)
    priors = 4 + spreads[:, None, None] ** 2 * np.eye(len(sizes))
    inverse = np.linalg.inv(priors + noise)
    weights = special.softmax(np.linalg.slogdet(inverse)[1] / 2 - averages @ inverse @ averages / 2 - spreads**2 / 8)
    means, variances = priors @ inverse @ averages, np.einsum("gii->gi", priors - priors @ inverse @ priors)
    mean = weights @ means
    return mean, np.sqrt(weights @ (variances + (means - mean) ** 2))


@pytest.mark.parametrize(
    "sizes, centred, objective, calibration, slack",
    [
        ([60] * 10, True, "Exact", "sandwich", 0.15),
        ([3] * 12, False, None, "likelihood", 0),
        ([1, 2, 3, 5] + [100] * 6, True, "Exact", "shrunk sandwich", 0.2),
    ],
)
def test_hierarchies(one, rng, sizes, centred, objective, calibration, slack):
    group = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(rng.normal(size=len(sizes))[group], 0.5)
    objective = objective and one.sm.Exact()
    idata = one.sm.sample_posterior(hierarchy(one, group, centred), x, objective=objective, num_samples=500, seed=0)
    assert idata["posterior"].attrs["calibration"].endswith(calibration)
    assert_moments(idata["posterior"]["loc"], *exact_hierarchy(group, x), slack)


@pytest.mark.numpyro
def test_more_parameters_than_rows(one, rng):
    def model(design, x):
        noise = one.sample("noise", one.dist.LogNormal(0.0, 0.5))
        one.observe(one.gaussian(design @ one.normal("beta", 0.2, 30), noise), x)

    design = rng.normal(size=(20, 30))
    x = rng.normal(design @ rng.normal(0, 0.2, 30))
    idata = one.sm.sample_posterior(model, design, x, num_samples=500, seed=0)
    logs = np.linspace(-3, 3, 600)
    inverse = np.linalg.inv(0.04 * design @ design.T + np.exp(2 * logs)[:, None, None] * np.eye(20))
    weights = special.softmax(np.linalg.slogdet(inverse)[1] / 2 - x @ inverse @ x / 2 - 2 * logs**2)
    mean = weights @ logs
    assert_moments(np.log(idata["posterior"]["noise"]), mean, np.sqrt(weights @ (logs - mean) ** 2))
    with pytest.raises(ScoreMatchingError, match="too few rows"):
        one.sm.sample_posterior(model, design, x, calibration="sandwich")


@pytest.mark.parametrize("refine", ["auto", False])
def test_an_estimate_past_the_edge_of_the_prior(one, rng, refine):
    def model(x):
        one.observe(one.gaussian(one.sample("loc", one.dist.Exponential(1.0)), 1), x)

    x, grid = rng.normal(-0.1, 1, 400), np.linspace(0, 1, 20_000)
    weights = special.softmax(-grid - 200 * (grid - x.mean()) ** 2 / (1 if refine else x.var()))
    mean = weights @ grid
    loc = one.sm.sample_posterior(model, x, target_accept=0.9, refine=refine, seed=0)["posterior"]["loc"]
    assert_moments(loc, mean, np.sqrt(weights @ (grid - mean) ** 2), 0.02)


@pytest.mark.numpyro
def test_few_clusters_give_the_width_of_students_t(one, rng):
    def model(x):
        one.observe(one.gaussian(one.param("loc", 0), 1), x)

    means = rng.normal(size=8)
    fit = one.sm.fit(model, np.repeat(means, 20), clusters=np.repeat(list("abcdefgh"), 20))
    assert_close(fit.stderr["loc"], means.std(ddof=1) / np.sqrt(8) * np.sqrt(7 / 5), 0.02)


def test_a_graph_with_more_parameters_than_rows(one, rng):
    def model(x):
        packed = one.normal("k", 100, 78)
        one.observe(one.sm.PairwisePower(one.array(np.zeros(12)), packed), x)

    fit = one.sm.fit(model, rng.normal(size=(70, 12)), refine=False)
    z = (numpy(fit.params["k"]) - np.eye(12)[np.triu_indices(12)]) / numpy(fit.stderr["k"])
    assert fit.calibration == "shrunk sandwich"
    assert 0.6 < np.sqrt(np.mean(z * z)) < 1.4


@pytest.mark.numpyro
def test_an_offset_keeps_its_prior(one, rng):
    def model(x):
        offset, t = one.normal("offset", 3), one.sample("t", one.dist.HalfNormal(5.0))
        one.observe(one.sm.Unnormalized(lambda y: offset - t * y * y), x)

    idata = one.sm.sample_posterior(model, rng.normal(size=300), method="mala", seed=0)
    assert_moments(idata["posterior"]["offset"], 0, 3)
    assert draws(idata, "t").std() < 0.1
