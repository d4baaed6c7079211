import numpy as np
import pytest
from helpers import assert_close, assert_recovers


def quartic(lib):
    """log q = -t0 a^4 / 4 - t1 b^2 / 2 + t2 a b."""
    return lib.linear(lambda y: [-(y[..., 0] ** 4) / 4, -(y[..., 1] ** 2) / 2, y[..., 0] * y[..., 1]], [1, 2, 0.5])


def by_hand(x):
    a, b = x.T
    return np.stack([-(a**3) + b / 2, -2 * b + a / 2], -1), np.stack([-3 * a**2, np.full_like(b, -2)], -1)


def test_exact_and_explicit_values(lib, rng):
    x = rng.normal(size=(50, 2))
    score, slope = by_hand(x)
    h, dh = 1 + x**2, 2 * x
    expected = {
        lib.sm.Exact(None): slope + score**2 / 2,
        lib.sm.Exact(lambda y: 1 + y * y): h * (slope + score**2 / 2) + dh * score,
        lib.sm.Exact(lambda y: 1 + y[..., 0] ** 2): h[:, :1] * (slope + score**2 / 2) + dh * [1, 0] * score,
        lib.sm.Explicit(lambda y: -y): (score + x) ** 2 / 2,
    }
    for objective, terms in expected.items():
        assert_close(lib.first_loss(quartic(lib), lib.sm.ScoreMatchingLoss(objective), lib.array(x)), terms.sum(), 1e-4)


@pytest.mark.parametrize("noise", ["rademacher", "gaussian"])
def test_sliced_is_unbiased(lib, rng, noise):
    x = rng.normal(size=(20, 2))
    score, slope = by_hand(x)
    loss = lib.sm.ScoreMatchingLoss(lib.sm.Sliced(4000, weight=None, noise=noise))
    error = np.sqrt((2 * (slope**2).sum() * (noise == "gaussian") + 20) / 4000)
    assert_close(lib.first_loss(quartic(lib), loss, lib.array(x)), (slope + score**2 / 2).sum(), atol=4.5 * error)


@pytest.mark.parametrize("sigma", [1e-4, 1.0])
def test_denoising_fits_the_smoothed_density_at_any_sigma(one, rng, sigma):
    fit = one.sm.fit(one.with_params, rng.normal(1, 2, 5000), objective=one.sm.Denoising(sigma))
    assert_recovers(fit, np.sqrt(4 + sigma**2), 0.04, "scale")


@pytest.mark.numpyro
def test_a_sliced_fit_does_not_depend_on_units(one, rng):
    model = one.linear(lambda y: [-(y[..., 0] ** 2) / 2, -(y[..., 1] ** 2) / 2, -y[..., 0] * y[..., 1]], [1, 1, 0])
    x = rng.multivariate_normal([0, 0], np.linalg.inv([[2, 1], [1, 2]]), 4000)
    plain, scaled = (one.sm.fit(model, x * unit, objective=one.sm.Sliced()) for unit in ([1, 1], [1e-3, 1e4]))
    assert_recovers(plain, [2, 2, 1], 0.1)
    assert_close(np.asarray(scaled.params["t"]) * [1e-6, 1e8, 10], plain.params["t"])
