"""What must not change a result."""

import numpy as np
import pytest
from helpers import assert_close, numpy
from scipy import stats


def answer(lib, model, x, refine="auto"):
    fit = lib.sm.fit(model, x, refine=refine)
    return np.stack([numpy(fit.params["t"]), numpy(fit.stderr["t"])])


@pytest.mark.parametrize("rows, refine", [(25, False), (400, False), (25, "auto"), (400, "auto")])
def test_row_order_units_and_a_constant(one, rng, rows, refine):
    def statistics(y):
        return [one.xp.log(y[..., 0]), -y[..., 0], -y[..., 0] * y[..., 1] ** 2]

    def shifted(x):
        t = one.param("t", [1, 1, 1])
        density = one.sm.Unnormalized(
            lambda y: one.xp.stack(statistics(y), -1) @ t + 1e3 * t[0] - 7, support=support, event_shape=2
        )
        one.observe(density, x)

    support, precision = [one.constraints.positive, one.constraints.real], rng.gamma(3, size=rows)
    model, x = (
        one.linear(statistics, [1, 1, 1], support),
        np.c_[precision, rng.normal(size=rows) / precision**0.5],
    )
    expected, (a, b), rtol = answer(one, model, x, refine), 10 ** rng.uniform(-4, 4, 2), 1e-4 if refine else 1e-6
    assert_close(answer(one, model, rng.permutation(x), refine), expected, rtol)
    assert_close(answer(one, model, x * [a, b], refine) * [1, a, a * b * b], expected, rtol)
    assert_close(answer(one, shifted, x, refine), expected, rtol)


@pytest.mark.parametrize("rows", [25, 400])
def test_a_rotation_of_the_sphere(one, rng, rows):
    def rotated(turn):
        def model(x):
            one.observe(one.sm.VonMisesFisher(one.array(turn) @ one.param("t", np.zeros(3))), x)

        return answer(one, model, x @ turn.T)

    x = stats.vonmises_fisher([0.6, 0.8, 0], 4).rvs(rows, random_state=rng)
    assert_close(rotated(stats.ortho_group.rvs(3, random_state=rng)), rotated(np.eye(3)))


@pytest.mark.numpyro
def test_whole_turns(one, rng):
    model = one.linear(lambda y: [one.xp.cos(y), one.xp.sin(y), one.xp.cos(2 * y)], [0, 0, 0], one.sm.circular)
    x = rng.vonmises(3, 1, 200)
    assert_close(answer(one, model, x + 2 * np.pi * rng.integers(-5, 6, 200)), answer(one, model, x))
