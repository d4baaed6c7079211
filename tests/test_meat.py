"""The meat and the optimizer, on arrays."""

import numpy as np
import pytest
from helpers import assert_close
from scipy import optimize

from sm_ppl.estimation.meat import find_meat
from sm_ppl.estimation.newton import minimize


def meat(gradients, leverages, method="auto", copies=None, batches=1, clustered=False):
    copies = np.ones(len(gradients)) if copies is None else copies

    def fold(function):
        parts = [
            function(copies[i], gradients[i], lambda i=i: leverages[i])
            for i in np.array_split(np.arange(len(copies)), batches)
        ]
        return [sum(each[1:], each[0]) for each in zip(*parts, strict=True)]

    return find_meat(fold, method, clustered)


def regression(rng, rows, columns):
    """The gradients and hat values of least squares, in coordinates where X'X is the identity."""
    basis = np.linalg.qr(rng.normal(size=(rows, columns)))[0]
    noise = rng.uniform(-1, 1, rows)
    return basis * (noise - basis @ basis.T @ noise)[:, None], np.square(basis).sum(1)


def test_plenty_of_rows_give_hc1_and_few_give_hc2(rng):
    gradients, leverages = regression(rng, 500, 3)
    assert_close(meat(gradients, leverages).matrix, gradients.T @ gradients * 500 / 497)
    gradients, leverages = regression(rng, 30, 3)
    assert_close(meat(gradients, leverages, "sandwich").matrix, gradients.T / (1 - leverages) @ gradients)


@pytest.mark.parametrize("rows", [6, 20, 400])
def test_batches_and_counts_change_nothing(rng, rows):
    (gradients, leverages), copies = regression(rng, rows, 3), rng.integers(1, 3, rows)
    expected = meat(np.repeat(gradients, copies, 0), np.repeat(leverages / copies, copies))
    found = meat(gradients, leverages / copies, copies=1.0 * copies, batches=3)
    assert_close(found.matrix, expected.matrix, atol=1e-12)
    assert found.method == expected.method


def test_the_shrunk_meat_of_a_mean_has_the_variance_of_students_t(rng):
    x = rng.normal(size=8)
    found = meat((x - x.mean())[:, None], np.full(8, 1 / 8), clustered=True)
    assert_close(found.matrix, [[8 * x.var(ddof=1) * 7 / 5]], 0.04)


def test_too_few_units_have_no_meat(rng):
    assert meat(*regression(rng, 4, 3)) is None
    assert meat(*regression(rng, 2, 1)) is None


def newton(value_and_grad, hessian, start, constrained=False):
    flags = np.full(len(start), constrained)
    return minimize(value_and_grad, lambda x, _: (hessian(x), 1.0), np.array(start, float), flags, lambda _: None)


@pytest.mark.parametrize("units", [[1, 1], [1e-6, 1e5]])
def test_newton_solves_rosenbrock_in_any_units(units):
    found = newton(
        lambda x: (optimize.rosen(x / units), optimize.rosen_der(x / units) / units),
        lambda x: optimize.rosen_hess(x / units) / np.outer(units, units),
        np.array([-1.2, 1]) * units,
    )
    assert found.converged
    assert_close(found.point, units)


def test_newton_rejects_steps_that_are_not_finite():
    found = newton(lambda x: (x[0] - np.log(x[0]), 1 - 1 / x), lambda x: np.diag(x**-2), [30])
    assert found.converged
    assert_close(found.point, [1])


def test_newton_flags_an_edge_and_a_direction_that_falls_for_ever():
    assert newton(lambda x: (np.exp(x[0]), np.exp(x)), lambda x: np.diag(np.exp(x)), [0], True).edge.all()
    found = newton(lambda x: (x[0] ** 2 + x[1], np.array([2 * x[0], 1])), lambda _: np.diag([2.0, 0]), [1, 1])
    assert not found.converged and found.loose.tolist() == [False, True]
