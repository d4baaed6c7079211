import numpy as np
import pandas as pd
import pytest

from sm_ppl import ScoreMatchingError

X = np.random.default_rng(0).normal(size=60)


def spoiled(value):
    return [*X[:37], value, *X[38:]]


@pytest.mark.parametrize(
    "data, cause",
    [
        (spoiled(np.nan), "'x'.*row 37"),
        (spoiled(-np.inf), "'x'.*row 37"),
        (spoiled(None), "'x'.*row 37"),
        (pd.Series(spoiled(pd.NA), dtype="Float64"), "'x'.*row 37"),
        (np.ma.masked_where(np.arange(60) == 37, X), "'x'.*row 37"),
        (spoiled("seven"), "'x'.*not numeric"),
        (np.zeros(0), "'x'.*no rows"),
        (X[:1], "'x'.*too few rows"),
        (np.ones(60), "'x'.*constant"),
        (X[:, None], "'x'.*shape"),
        (X.reshape(20, 3), "'x'.*shape"),
        (X + 1j, "'x'.*complex"),
    ],
)
def test_bad_data(lib, data, cause):
    with pytest.raises(ScoreMatchingError, match=cause):
        lib.sm.fit(lib.with_params, data)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"sites": ["y"]}, "'y'.*'x'"),
        ({"data": "y"}, "'y'.*'x'"),
        ({"init": {"lco": 1}}, "'lco'.*'loc'"),
        ({"init": {"scale": -1}}, "'scale'"),
        ({"params": {"lco": 1}}, "'lco'"),
        ({"params": {"loc": [1, 2]}}, "'loc'.*shape"),
        ({"params": {"loc": 0, "scale": 1}}, "nothing to estimate"),
        ({"calibration": -1}, "calibration"),
        ({"engine": "fast"}, "engine"),
        ({"objective": "exact"}, "objective"),
        ({"clusters": [1, 2]}, "clusters"),
    ],
)
def test_bad_options(one, options, cause):
    with pytest.raises(ScoreMatchingError, match=cause):
        one.sm.fit(one.with_params, X, **options)


def summed_density(lib, x, t):
    lib.observe(lib.sm.Unnormalized(lambda y: -t * (y * y).sum()), x)


def broadcast_factor(lib, x, t):
    with lib.plate("rows", len(x)):
        lib.factor("f", -t * (x * x)[:, None])


def coupled_rows(lib, x, t):
    lib.observe(lib.sm.Unnormalized(lambda y: -t * (y - lib.xp.roll(y, 1) / 2) ** 2), x)


def no_data(lib, x, t):
    lib.handlers.condition(lambda: lib.sample("x", lib.gaussian(0, t)), data={"y": x})()


def factor_of_another_form(lib, x, t):
    with lib.plate("rows", len(x)):
        lib.sample("x", lib.gaussian(0, t), obs=2 * x)
        lib.factor("f", -t * x**4)


def hidden_latent(lib, x, t):
    with lib.handlers.block(hide=["loc"]):
        loc = lib.normal("loc", 1)
    lib.observe(lib.gaussian(loc, t), x)


def missing_covariate(lib, x, t):
    lib.observe(lib.gaussian(lib.array(spoiled(np.nan)), t), x)


@pytest.mark.parametrize(
    "model, cause",
    [
        (summed_density, "'x'.*one value for each row"),
        (broadcast_factor, "'f'.*plate"),
        (coupled_rows, "'x'.*not independent"),
        (no_data, "'x'.*no data"),
        (factor_of_another_form, "'f'.*value that sample returns"),
        (hidden_latent, "'x'.*random"),
        (missing_covariate, "'x'.*row 37"),
    ],
)
def test_bad_models(lib, model, cause):
    with pytest.raises(ScoreMatchingError, match=cause):
        data = "x" if model is broadcast_factor else None
        lib.sm.fit(lambda x: model(lib, x, lib.param("t", 1, "positive")), X, data=data)
