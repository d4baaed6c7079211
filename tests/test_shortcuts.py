"""A shortcut is proved or verified, and never changes the answer."""

from contextlib import suppress

import numpy as np
import pytest
from helpers import assert_close, assert_recovers, numpy
from scipy import optimize, special

from sm_ppl import ScoreMatchingError
from sm_ppl.backends import Unsupported
from sm_ppl.shortcuts import Failed, Plan, Shortcut


def test_a_plan_redoes_the_work_without_a_shortcut_that_fails():
    plan = Plan()

    def work():
        if plan.allows(Shortcut.REDUCTION):
            plan.verify(Shortcut.REDUCTION, np.array([1.0, 2.0]), np.array([1.0, 2.001]))
            return "fast"
        return "plain"

    assert plan.run(work) == "plain" and "dropped, because it differed" in str(plan)
    with pytest.raises(Failed):
        plan.run(lambda: plan.verify(Shortcut.REDUCTION, np.ones(1), np.zeros(1)))


def test_the_degree_of_a_program(lib, rng):
    xp, backend = lib.xp, lib.sm.Unnormalized.backend
    matrix, index = lib.array(rng.normal(size=(3, 3))), np.array([2, 0, 0])
    linear = [
        lambda t: matrix @ t / xp.exp(matrix[0]) - 1,
        lambda t: xp.where(matrix > 0, t[index], -t.sum()).T.reshape(-1)[2:],
        lambda t: xp.stack([t[0], 2 * t[1]]).cumsum(0) + xp.roll(t, 1).mean(),
        lambda t: backend.grad(lambda y: -((y - t) ** 2))(matrix[0]),
        lambda t: backend.evaluate(xp.linalg.solve, matrix, t),
        lambda t: xp.fft.irfft(xp.fft.rfft(t)),
    ]
    others = [
        *(xp.floor, xp.sign, abs, xp.tanh, xp.exp, lambda t: t * t, lambda t: t @ t, lambda t: 1 / t),
        lambda t: t.clip(max=1e9),
        lambda t: t.max(),
        lambda t: backend.evaluate(xp.linalg.solve, matrix + t, matrix[0]),
        lambda t: xp.where(t > 1e9, 0, t),
        lambda t: 1.0 * (t > 0),
        lambda t: t // 2,
        lambda t: matrix[t.argmax()],
        lambda t: 1.0 * backend.xp.astype(t, backend.xp.int32),
    ]
    point = lib.array([0.1, 0.2, 0.3])
    assert backend.degree(lambda t: matrix + xp.zeros_like(t), point) == 0
    assert [backend.degree(each, point) for each in linear] == [1] * len(linear)
    for each in others:
        with suppress(Unsupported):
            assert backend.degree(each, point) > 1


def test_a_changepoint_that_is_flat_near_its_start(lib, rng):
    def step(xp, year, t):
        return t[0] + t[1] * (1 + xp.tanh((year - t[2]) / 6)) / 2

    def model(year, x):
        lib.observe(lib.gaussian(step(lib.xp, year, lib.param("t", [0, 1, 1985])), 1.0), x)

    year = np.linspace(1950, 2020, 400)
    x = rng.normal(step(np, year, [1, 3, 1995]))
    fit = lib.sm.fit(model, year, x)
    assert_close(fit.params["t"], optimize.least_squares(lambda t: step(np, year, t) - x, [1, 3, 1995]).x, 1e-4)
    assert "proved to be" not in fit.plan


@pytest.mark.parametrize("objective", ["Exact", "Denoising", "PseudoLikelihood"])
def test_a_reduced_family_equals_the_model_row_by_row(one, rng, monkeypatch, objective):
    def statistics(y):
        return [y[..., 0], y[..., 1] ** 2, y[..., 0] ** 2, y[..., 0] * y[..., 1]]

    discrete = objective == "PseudoLikelihood"
    x = rng.integers(3, size=(60, 2)) if discrete else rng.normal(size=(60, 2))
    support = one.constraints.integer_interval(0, 2) if discrete else None
    objective = getattr(one.sm, objective)(*[0.3][: objective == "Denoising"])

    def fit(declared):
        return one.sm.fit(one.linear(statistics, [0] * 4, support, declared=declared), x, objective=objective)

    reduced = [fit(True), fit(False)]
    monkeypatch.setattr(Plan, "allows", lambda _, shortcut: shortcut is not Shortcut.REDUCTION)
    plain = fit(False)
    assert Shortcut.REDUCTION not in plain.plan
    for each in reduced:
        assert Shortcut.REDUCTION in each.plan
        assert_close(each.summary(), plain.summary(), atol=1e-7)


def test_statistics_that_read_a_parameter_only_far_from_its_start(one, rng):
    def model(x):
        t = one.param("t", 0)
        loc = t.clip(min=2)
        natural = one.xp.stack([t, 1 + 0 * t])
        one.observe(one.sm.ExponentialFamily(lambda y: one.xp.stack([y, loc * y - y * y / 2], -1), natural), x)

    x = rng.normal(8, 1, 200)
    assert_close(one.sm.fit(model, x).params["t"], x.mean() / 2)


def test_covariates_that_matter_only_at_the_answer_get_their_own_normalizers(one, rng):
    def slope(xp, t):
        return xp.where(t > 0.5, t - 0.5, 0 * t)

    def model(u, x):
        t = one.param("t", 0)
        one.observe(one.sm.Unnormalized(lambda y: y * (t + slope(one.xp, t) * u), support=one.constraints.boolean), x)

    def energy(t):
        logits = t + slope(np, t) * u
        return np.sum(np.logaddexp(0, logits) - x * logits)

    u = rng.normal(size=400)
    x = rng.random(400) < special.expit(1.5 + u)
    assert_close(one.sm.fit(model, u, x, refine=True).params["t"], optimize.minimize_scalar(energy, (1, 2)).x, 1e-5)


def test_what_the_start_hides_is_refused_at_the_answer(one, rng):
    def lagged(x):
        t = one.param("t", 0)
        one.observe(one.sm.Unnormalized(lambda y: -((y - t - (t - 2).clip(min=0) * one.xp.roll(y, 1) / 9) ** 2)), x)

    def late_factor(x):
        t = one.param("t", 0)
        with one.plate("rows", len(x)):
            one.sample("x", one.gaussian(t, 1.0), obs=x)
        one.factor("late", -(t - 2).clip(min=0) * x**2 / 1000)

    def residuals(x):
        one.observe(one.gaussian(0.0, one.param("scale", 1, "positive")), x - one.param("t", 0))

    for model, cause in [
        (lagged, "not independent"),
        (late_factor, "'late'.*at the answer"),
        (residuals, "depends on the parameters"),
    ]:
        with pytest.raises(ScoreMatchingError, match=cause):
            one.sm.fit(model, rng.normal(5, 1, 100))


def test_a_normalizer_beside_a_factor_is_not_taken_for_a_prior(one, rng):
    def model(x, rows):
        t = one.param("t", 1, "positive")
        one.factor("energy", -t * x)
        one.factor("second", rows(x) * one.xp.log(t))

    x, options = rng.exponential(0.5, 1000), {"data": "x", "support": one.constraints.positive}
    with pytest.raises(ScoreMatchingError, match=r"'second'.*normalizer"):
        one.sm.fit(model, x, len, **options)
    assert_recovers(one.sm.fit(model, x, lambda _: 1, **options), 2, 0.15)


def test_masked_entries_are_never_read(lib, rng):
    def independent(x, seen):
        density = lib.dist.Normal(lib.param("t", 0), 1.0).expand(x.shape).mask(seen).to_event(1)
        lib.observe(density, x)

    def coupled(x, seen):
        flat = lib.dist.ImproperUniform(lib.constraints.real, (), ())
        with lib.plate("rows", len(x)):
            a, b = lib.sample("a", flat, obs=x[:, 0]), lib.sample("b", flat.mask(seen[:, 1]), obs=x[:, 1])
            lib.factor("energy", lib.param("t", 0.1) * a * b - a * a / 2 - b * b / 2)

    x, seen, order = rng.normal(1, [1, 3], (200, 2)), rng.random((200, 2)) < [1, 0.6], rng.permutation(200)
    x[~seen] = np.nan
    assert_close(lib.sm.fit(independent, x, seen).summary(), lib.sm.fit(independent, x[order], seen[order]).summary())
    with pytest.raises(ScoreMatchingError, match="Mask the whole row"):
        lib.sm.fit(coupled, x, seen)


@pytest.mark.parametrize("discrete", [True, False])
def test_a_table_of_counts_is_its_rows(one, discrete):
    support = one.constraints.integer_interval(0, 3) if discrete else one.constraints.positive
    rows = one.linear(lambda y: [y, -y * y], [0, 1], support)

    def table(x, count):
        with one.handlers.scale(scale=count):
            rows(x)

    x, count = np.array([1.0, 2, 3]), np.array([120, 40, 3])
    expected = one.sm.fit(rows, np.repeat(x, count))
    assert_close(one.sm.fit(table, x, 1.0 * count).summary(), expected.summary())
    assert np.isfinite(numpy(expected.stderr["t"])).all()


def test_a_table_of_counts_is_compared_as_its_rows(one):
    def table(statistics, start):
        def model(x, count):
            with one.handlers.scale(scale=count):
                one.linear(statistics, start, one.constraints.integer_interval(0, 4))(x)

        return model

    x, count = np.arange(5.0), np.array([60.0, 200, 320, 150, 30])
    models = {"flat": table(lambda y: [y], [0]), "peaked": table(lambda y: [y, -y * y], [0, 0])}
    fits = {name: one.sm.fit(model, x, count) for name, model in models.items()}
    expanded = one.sm.compare(fits, np.repeat(x, count.astype(int)), np.ones(760))
    assert_close(one.sm.compare(fits, x[::-1], count[::-1]), expanded)
    # Cross-validation adds only the optimism of a few parameters.
    assert_close(one.sm.compare(fits, folds=3), expanded, 0.03, 4 / 760)
