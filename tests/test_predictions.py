"""Predictions for new groups, from point fits, and where modes move between draws."""

import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, assert_moments, draws
from scipy import special, stats

from sm_ppl import ScoreMatchingError


def posterior_of(**values):
    variables = {name: (("chain", "draw", f"{name}_dim")[: v.ndim + 1], v[None]) for name, v in values.items()}
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset(variables, {"chain": [0], "draw": range(len(next(iter(values.values()))))})}
    )


def test_new_groups_get_new_effects(lib, rng):
    def model(group, x=None):
        spread = lib.sample("spread", lib.dist.HalfNormal(1.0))
        with lib.plate("groups", int(group.max()) + 1):
            z = lib.normal("z", 1)
        with lib.plate("rows", len(group)):
            lib.sample("x", lib.sm.ConwayMaxwellPoisson(2 + spread * z[group], 1.0), obs=x)

    group, spread = np.array([0, 0, 1]), np.full(2000, 0.8)
    known = posterior_of(spread=spread, z=rng.normal(size=(2000, 7)))
    for idata, resample in ((known, ["z"]), (posterior_of(spread=spread), ())):
        new = lib.sm.sample_predictive(model, idata, group, resample=resample, seed=0)["posterior_predictive"]
        rate = np.exp(2 + 0.8 * np.asarray(new["z"])[..., group])
        assert_moments(new["z"], 0, 1)
        assert_moments(new["x"], rate, np.sqrt(rate))
    with pytest.raises(ScoreMatchingError, match="name it in resample="):
        lib.sm.sample_predictive(model, known, group)
    with pytest.raises(ScoreMatchingError, match="resample= names 'zz'"):
        lib.sm.sample_predictive(model, posterior_of(spread=spread), group, resample="zz")


@pytest.mark.parametrize("width", [1, 3])
def test_modes_that_move_between_draws_keep_their_weights(one, rng, width):
    def model(x=None):
        place, odds = one.normal("place", 10), one.normal("odds", 1)

        def log_density(y):
            return one.xp.logaddexp(odds - 8 * ((y - place) ** 2).sum(-1), -8 * ((y + place) ** 2).sum(-1))

        with one.plate("rows", 20):
            one.sample("x", one.sm.Unnormalized(log_density, event_shape=width), obs=x)

    place, odds = rng.uniform(1.5, 4, 200), rng.normal(size=200)
    drawn = draws(
        one.sm.sample_predictive(model, posterior_of(place=place, odds=odds), seed=0), "x", "posterior_predictive"
    )
    share = special.expit(odds)
    assert_moments((drawn[None, ..., 0] > 0).mean(-1), share, np.sqrt(share * (1 - share) / 20), 0.15)
    assert_moments(np.abs(drawn[None]), place[:, None, None], 0.25)


def test_a_fit_predicts_at_its_estimates_with_its_own_options(one, rng):
    def model(x, scale):
        one.observe(one.dist.Normal(one.param("loc", 0), scale), x)

    x = np.abs(rng.normal(0.5, 2, 200))
    fit = one.sm.fit(model, x, support=one.constraints.positive, model_kwargs={"scale": 2.0})
    found = one.sm.sample_predictive(model, fit, x, num_samples=80, seed=0)
    loc = float(fit.params["loc"])
    assert_mean(np.asarray(found["posterior_predictive"]["x"]).mean(-1), stats.truncnorm.mean(-loc / 2, np.inf, loc, 2))
    assert np.array_equal(found["observed_data"]["x"], x)


@pytest.mark.parametrize("width", [1, 3])
def test_heavy_tails_keep_their_mass(one, width):
    def model(x=None):
        loc = one.normal("loc", 1)
        student = one.sm.Unnormalized(
            lambda y: -(2 + width) / 2 * one.xp.log1p(((y - loc) ** 2).sum(-1) / 2), event_shape=width
        )
        with one.plate("rows", 300):
            one.sample("x", student, obs=x)

    drawn = one.sm.sample_predictive(model, posterior_of(loc=np.zeros(200)), seed=0)["posterior_predictive"]["x"]
    for far in (5, 30):
        # Each row's chains start from one pilot, so it is the rows that are independent.
        assert_mean((np.abs(drawn.to_numpy()[..., :280, 0]) > far).mean(1), 2 * stats.t.sf(far, 2))


def test_every_latent_site_may_be_resampled(one, rng):
    def model(x=None):
        one.sample("x", one.dist.Normal(one.sample("z", one.gaussian(3.0, 2.0)), 1.0), obs=x)

    known = posterior_of(z=np.zeros(1000))
    known["observed_data"] = xr.Dataset({"x": 0.0})
    assert_moments(one.sm.sample_predictive(model, known, resample="z", seed=0)["posterior_predictive"]["x"], 3, 5**0.5)
