import numpy as np
import pytest
from helpers import assert_close, assert_recovers, numpy

from sm_ppl import ScoreMatchingError, ScoreMatchingWarning


@pytest.mark.parametrize("loc, scale", [(1e4, 1), (0, 1e-6), (1, 1e-4), (-3e6, 1e6)])
def test_units_do_not_matter(one, rng, loc, scale):
    z = rng.normal(size=300)
    fit = one.sm.fit(one.with_params, loc + scale * z)
    assert_close((fit.params["loc"] - loc) / scale, z.mean(), atol=1e-6)
    assert_close(fit.params["scale"] / scale, z.std())
    assert_close(fit.stderr["scale"] / scale, ((z - z.mean()) ** 2).std() / 2 / z.std() / np.sqrt(300), rtol=0.04)


@pytest.mark.parametrize("loc, scale", [(0, 1), (0, 1000), (500, 2), (0.01, 0.001)])
def test_a_student_t_from_a_poor_start(one, rng, loc, scale):
    def model(x):
        centre, width = one.param("loc", 0), one.xp.exp(one.param("log_scale", 0))
        one.observe(one.sm.Unnormalized(lambda y: -2.5 * one.xp.log1p(((y - centre) / width) ** 2 / 4)), x)

    for refine in ("auto", False):
        fit = one.sm.fit(model, loc + scale * rng.standard_t(4, 1000), refine=refine)
        assert_recovers(fit, loc, 0.07 * scale, "loc")
        assert_recovers(fit, np.log(scale), 0.07, "log_scale")


def test_a_prior_gives_the_mode_in_constrained_coordinates(lib, rng):
    def model(x):
        precision = lib.sample("precision", lib.dist.Gamma(50.0, 25.0))
        lib.observe(lib.sm.Unnormalized(lambda y: -precision * y * y / 2), x)

    x = rng.normal(size=400)
    flat = lib.sm.fit(lib.linear(lambda y: [-y * y / 2], [1]), x, refine=False)
    centre, variance = float(flat.params["t"][0]), float(flat.stderr["t"][0]) ** 2
    mode = max(np.roots([1 / variance, 25 - centre / variance, -49]))
    assert_close(lib.sm.fit(model, x).params["precision"], (49 + 200) / (25 + x @ x / 2))
    fit = lib.sm.fit(model, x, refine=False)
    assert_close(fit.params["precision"], mode, 1e-3)
    assert_close(fit.stderr["precision"], (1 / variance + 49 / mode**2) ** -0.5, 0.01)


@pytest.mark.parametrize("refine", ["auto", False])
def test_a_degenerate_mode_is_refused(one, rng, refine):
    def model(x):
        loc = one.sample("spread", one.dist.HalfNormal(1.0))
        one.observe(one.gaussian(loc, 1.0), x)

    with pytest.raises(ScoreMatchingError, match=r"spread.*sample_posterior"):
        one.sm.fit(model, rng.normal(-1, 1, 100), refine=refine)


@pytest.mark.numpyro
@pytest.mark.parametrize("refine", ["auto", False])
def test_an_estimate_on_the_edge_is_refused(one, rng, refine):
    with pytest.raises(ScoreMatchingError, match=r"'loc' is on the edge"):
        one.sm.fit(
            lambda x: one.observe(one.gaussian(one.param("loc", 1, "positive"), 1.0), x),
            rng.normal(-1, 1, 99),
            refine=refine,
        )


@pytest.mark.parametrize("refine", ["auto", False])
def test_entries_that_the_data_cannot_tell_apart(one, rng, refine):
    def model(x):
        k = one.param("k", np.eye(2))
        one.observe(one.sm.Unnormalized(lambda y: -((y @ k) * y).sum(-1) / 2, event_shape=(2,)), x)

    x = rng.normal(size=(200, 2))
    with pytest.warns(ScoreMatchingWarning, match="'k'"):
        fit = one.sm.fit(model, x, refine=refine)
    np.testing.assert_array_equal(np.isinf(numpy(fit.stderr["k"])), [[False, True], [True, False]])
    assert_close(np.diag(numpy(fit.params["k"])), np.diag(np.linalg.inv(x.T @ x / 200)))


def test_held_params_and_the_summary(one, rng):
    x = rng.normal(1, 2, 200)
    fit = one.sm.fit(one.with_params, x, params={"loc": 0})
    assert_close(fit.params["scale"], np.sqrt(np.mean(x**2)))
    row = fit.summary(0.9).loc["scale"]
    assert_close(row["95%"] - row["estimate"], 1.6448536 * row["stderr"])
    assert fit.converged and "200 rows of 'x'" in repr(fit) and "loc" not in fit.params


@pytest.mark.numpyro
@pytest.mark.parametrize("refine", ["auto", False])
def test_clusters_widen_errors_for_repeated_rows(one, rng, refine):
    x = rng.normal(size=200)
    fit = one.sm.fit(
        one.with_params, np.repeat(x, 5), clusters=np.repeat([f"s{i}" for i in range(200)], 5), refine=refine
    )
    assert_close(fit.stderr["loc"], x.std() / np.sqrt(200), rtol=0.03)
