"""Each way of writing a Gaussian must give its closed form: the sample's mean and variance."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, numpy

from sm_ppl import ScoreMatchingError


def loc_scale(lib):
    return lib.param("loc", 0), lib.param("scale", 1, "positive")


def assert_gaussian(fit, x):
    assert_close(fit.params["loc"], x.mean())
    assert_close(fit.params["scale"], x.std())
    assert_close(fit.stderr["loc"], x.std() / np.sqrt(x.size), rtol=max(0.03, 10 / x.size))


def ordinary(lib, x):
    lib.observe(lib.dist.Normal(*loc_scale(lib)), x)


def no_plate(lib, x):
    lib.sample("x", lib.gaussian(*loc_scale(lib)), obs=x)


def family(lib, x):
    loc, scale = loc_scale(lib)
    natural = lib.xp.stack([loc, lib.xp.ones_like(loc)]) / scale**2
    lib.observe(lib.sm.ExponentialFamily(lambda y: lib.xp.stack([y, -y * y / 2], -1), natural), x)


def family_with_latent_statistics(lib, x):
    loc, scale = loc_scale(lib)
    lib.observe(lib.sm.ExponentialFamily(lambda y: -((y - loc)[..., None] ** 2) / 2, scale[None] ** -2), x)


def improper(lib, x, returned=True):
    loc, scale = loc_scale(lib)
    with lib.plate("rows", len(x)):
        y = lib.sample("x", lib.dist.ImproperUniform(lib.constraints.real, (), ()), obs=x)
        lib.factor("energy", -0.5 * (((y if returned else x) - loc) / scale) ** 2)
        lib.factor("normalizer", -lib.xp.log(scale) * lib.xp.ones(len(x)))


def improper_with_argument(lib, x):
    improper(lib, x, returned=False)


def subsampled(lib, x):
    density = lib.gaussian(*loc_scale(lib))
    with lib.plate("rows", len(x), subsample_size=10) as index:
        lib.sample("x", density, obs=x[index])


def nested(lib, x):
    density = lib.gaussian(*loc_scale(lib))
    with lib.plate("groups", 4, dim=-2), lib.plate("rows", len(x) // 4, dim=-1):
        lib.sample("x", density, obs=x.reshape(4, -1))


def conditioned(lib, x):
    def model():
        density = lib.gaussian(*loc_scale(lib))
        with lib.plate("rows", len(x)):
            lib.sample("x", density)

    lib.handlers.condition(model, data={"x": x})()


@pytest.mark.parametrize(
    "model",
    [
        *(ordinary, no_plate, family, family_with_latent_statistics, improper, improper_with_argument),
        *(subsampled, nested, conditioned),
    ],
)
def test_each_form_of_model(lib, rng, model):
    x = rng.normal(3, 2, 400)
    fit = lib.sm.fit(lambda x: model(lib, x), x)
    assert_gaussian(fit, x)
    assert_close(fit.score_model.score(np.array([0.0, 1.0, 7.0])), (x.mean() - [0, 1, 7]) / x.var())


@pytest.mark.parametrize("summed", [False, True])
def test_a_factor_of_an_argument(lib, rng, summed):
    def model(unused, x):
        loc, scale = loc_scale(lib)
        energy = -0.5 * ((x - loc) / scale) ** 2
        lib.factor("energy", energy.sum() if summed else energy)

    x = rng.integers(-20, 30, 300)
    fit = lib.sm.fit(model, None, x, data="x")
    assert_gaussian(fit, x)
    assert_close(fit.score_model.log_density([1, 2]), -0.5 * (np.array([1, 2]) - x.mean()) ** 2 / x.var())


@pytest.mark.parametrize("kind", ["handler", "distribution", "obs_mask", "factor"])
def test_masked_rows_may_hold_anything(lib, rng, kind):
    def model(x, keep):
        loc, scale = loc_scale(lib)
        with lib.plate("rows", len(x)):
            if kind == "distribution":
                lib.sample("x", lib.gaussian(loc, scale).mask(keep), obs=x)
            elif kind == "obs_mask":
                lib.sample("x", lib.gaussian(loc, scale), obs=x, obs_mask=keep)
            else:
                with lib.handlers.mask(mask=keep):
                    if kind == "handler":
                        lib.sample("x", lib.gaussian(loc, scale), obs=x)
                    else:
                        lib.factor("energy", -0.5 * ((x - loc) / scale) ** 2)

    x, keep = rng.normal(3, 2, 400), rng.random(400) < 0.7
    fit = lib.sm.fit(model, np.where(keep, x, np.nan), keep, data="x" if kind == "factor" else None)
    assert_close(fit.params["loc"], x[keep].mean())
    assert_close(fit.params["scale"], x[keep].std())
    assert_close(fit.stderr["loc"], lib.sm.fit(lib.with_params, x[keep]).stderr["loc"], rtol=1e-3)


def test_a_scale_counts_rows(lib, rng):
    def model(x, count):
        with lib.handlers.scale(scale=count):
            lib.observe(lib.gaussian(*loc_scale(lib)), x)

    x, count = rng.normal(size=300), rng.integers(1, 4, 300)
    assert_gaussian(lib.sm.fit(model, x, count.astype(float)), np.repeat(x, count))


def test_covariates_give_least_squares(lib, rng):
    def model(design, y):
        lib.observe(lib.gaussian(design @ lib.param("beta", [0, 0]), lib.param("scale", 1, "positive")), y)

    design = pd.DataFrame({"one": 1, "age": rng.integers(20, 80, 500)})
    y = design @ [1.0, 0.1] + rng.normal(size=500) * design["age"] / 50
    fit, matrix = lib.sm.fit(model, design, y), design.to_numpy(float)
    beta, inverse = np.linalg.lstsq(matrix, y)[0], np.linalg.pinv(matrix)
    residual = y.to_numpy() - matrix @ beta
    assert_close(fit.params["beta"], beta)
    assert_close(fit.stderr["beta"], np.sqrt(inverse**2 @ residual**2), rtol=0.03)
    assert list(fit.summary().index) == ["beta[one]", "beta[age]", "scale"]
    assert_close(fit.score_model.score(y), -residual / residual.var())
    with pytest.raises(ScoreMatchingError, match="covariates"):
        fit.score_model.score(np.zeros(3))


def test_several_sites_are_each_scored_given_the_others(lib, rng):
    def model(x, y):
        slope, noise = lib.param("slope", 0), lib.param("noise", 1, "positive")
        density = lib.gaussian(*loc_scale(lib))
        with lib.plate("rows", len(x)):
            x = lib.sample("x", density, obs=x)
            lib.sample("y", lib.sm.Unnormalized(lambda v: (v * slope * x - v * v / 2) / noise**2), obs=y)

    x = rng.normal(1, 2, 400)
    y = 0.5 * x + rng.normal(size=400)
    fit = lib.sm.fit(model, x, y)
    assert_gaussian(fit, x)
    assert_close(fit.params["slope"], x @ y / (x @ x))
    with pytest.raises(ScoreMatchingError, match="site="):
        lib.sm.from_model(model, x, y, params=fit.params)
    assert_close(lib.sm.from_model(model, x, y, params=fit.params, site="x").score(0.0), x.mean() / x.var())


def test_an_ordinary_likelihood_weighs_as_it_should(lib, rng):
    def model(x, y):
        loc = lib.param("loc", 0)
        lib.observe(lib.gaussian(loc, 0.1), x)
        with lib.plate("others", len(y)):
            lib.sample("y", lib.dist.Normal(loc, 0.1), obs=y)

    x, y = rng.normal(0, 0.1, 500), rng.normal(0.01, 0.1, 500)
    fit = lib.sm.fit(model, (x - x.mean()) / x.std() * 0.1, y)
    assert_close(fit.params["loc"], y.mean() / 2, rtol=0.01)
    assert_close(fit.stderr["loc"], 0.1 / np.sqrt(1000), rtol=0.01)


def test_a_positive_definite_param(lib, rng):
    def model(x):
        precision, loc = lib.param("precision", np.eye(3), "positive_definite"), lib.param("loc", np.zeros(3))
        lib.observe(lib.dist.MultivariateNormal(loc, precision_matrix=precision), x)

    def cholesky_model(x):
        root, loc = lib.param("root", np.eye(3), "lower_cholesky"), lib.param("loc", np.zeros(3))
        lib.observe(lib.dist.MultivariateNormal(loc, scale_tril=root), x)

    x = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 3)) + 2
    assert_close(lib.sm.fit(model, x).params["precision"], np.linalg.inv(np.cov(x.T, ddof=0)), rtol=1e-5)
    assert_close(lib.sm.fit(cholesky_model, x).params["root"], np.linalg.cholesky(np.cov(x.T, ddof=0)), 1e-5, 1e-9)


def test_a_potential_of_a_dict(lib, rng):
    def potential(z, params):
        return ((z["b"] - params["slope"] * z["a"]) ** 2).sum() / 2 + params["precision"] * z["a"] ** 2 / 2

    a = rng.normal(0, 2, 500)
    data = {"b": a[:, None] * [1, -1] + rng.normal(size=(500, 2)), "a": a}
    start = {"slope": [0, 0], "precision": (1.0, lib.constraints.positive)}
    model = lib.sm.from_potential(potential, example={"b": np.zeros(2), "a": 0.0}, params=start)
    assert_close(model.score({"a": [2.0], "b": [[1.0, 3.0]]})["b"], [[-1, -3]])
    fit = lib.sm.fit(model, data)
    assert np.all(np.abs(numpy(fit.params["slope"]) - [1, -1]) < 4 * numpy(fit.stderr["slope"]))
    assert abs(fit.params["precision"] - 0.25) < 4 * fit.stderr["precision"] < 0.15


@pytest.mark.numpyro
def test_a_potential_with_a_prior_has_no_score_until_fitted(one, rng):
    model = one.potential(lambda z, p: (z - p["loc"]) ** 2 / 2, 0, params={"loc": one.dist.Normal(0.0, 100.0)})
    with pytest.raises(ScoreMatchingError, match=r"loc.*prior"):
        model.score(np.zeros(2))
    x = rng.normal(2, 1, 200)
    assert_close(one.sm.fit(model, x).score_model.score(np.zeros(1)), [x.mean()], rtol=1e-4)


def test_the_potential_of_initialize_model(lib):
    def model():
        lib.sample("rate", lib.dist.Gamma(3.0, 2.0))

    if lib.is_pyro:
        start, potential = lib.infer.mcmc.util.initialize_model(model)[:2]
    else:
        (start, *_), potential = lib.infer.util.initialize_model(lib.key(), model)[:2]
    u = np.array([-1.0, 0.0, 2.0])
    assert_close(lib.sm.from_potential(potential, example=start).score({"rate": u})["rate"], 3 - 2 * np.exp(u))


def test_data_as_users_hold_it(lib, rng):
    x = rng.integers(9990, 10010, 200)
    forms = [
        x,
        x.tolist(),
        pd.Series(x, dtype="Int64"),
        x.astype(np.float32),
        lib.array(x),
        lib.xp.asarray(x),
        x[::-1],
    ]
    model = lib.linear(lambda y: [y, -y * y / 2], [0, 1], declared=True)
    for form in forms:
        assert_close(lib.sm.fit(model, form).params["t"], np.array([x.mean(), 1]) / x.var(), rtol=1e-6)


def test_single_precision_constants_in_the_model(lib, rng):
    rotation = lib.array([[0, 1], [1, 0]])

    def model(x):
        loc = lib.param("loc", [0, 0])
        lib.observe(lib.sm.Unnormalized(lambda y: -((y @ rotation - loc) ** 2).sum(-1) / 2, event_shape=2), x)

    x = rng.normal([1, 5], 1, (100, 2))
    assert_close(lib.sm.fit(model, x).params["loc"], x.mean(0)[::-1], rtol=1e-9)


def test_a_model_that_picks_columns_by_name(lib, rng):
    table = pd.DataFrame({"y": rng.normal(size=100), "name": "a", "z": 1.0})

    def model(table):
        lib.observe(lib.gaussian(*loc_scale(lib)), lib.array(table["y"]))

    assert_gaussian(lib.sm.fit(model, table), table["y"].to_numpy())
    assert_gaussian(lib.sm.fit(model, table[["y", "z"]]), table["y"].to_numpy())
