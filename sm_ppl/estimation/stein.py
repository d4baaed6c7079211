"""A kernel Stein test (Liu, Lee and Jordan, 2016), with random Fourier features in place of the kernel.

The derivative of a row's loss when a test function is added to the log density has mean zero under the model.
That is Stein's identity, in the form that suits the row's support.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum, over_points
from sm_ppl.estimation.dependence import Units
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.terms import ModelTerm

_FEATURES = 96
_SIMULATIONS = 20_000


class SteinTest(NamedTuple):
    """The result of `goodness_of_fit`.

    Attributes
    ----------
    statistic : float
        The squared discrepancy, scaled so that its mean is one if the model is right.
    pvalue : float
    """

    statistic: float
    pvalue: float


def stein_test(
    function: EstimatingFunction, point: np.ndarray, covariance: np.ndarray | None, rng: np.random.Generator
) -> SteinTest:
    """Test a single batch of rows. `covariance` is that of `point`, if it was estimated from other rows."""
    features, slopes = zip(*(_features(term, point, rng) for term in function.terms), strict=True)
    tables = [np.kron(np.eye(len(features))[index], each) for index, each in enumerate(features)]
    slope = np.concatenate(slopes, 1)

    def moments(units: Units) -> tuple[np.ndarray, np.ndarray]:
        table = units.total(lambda *_: tables, 0.5)
        if covariance is None:
            # Take away what fitting the parameters explains, which holds at any consistent estimate.
            root = Spectrum.of(function.hessian(point)).inverse_root
            table = table - function.gradients(units, point) @ root @ root.T @ slope
        return units.copies @ table, table.T * units.copies @ table

    total, spread = function.dependence.fold(moments)
    spread = spread if covariance is None else spread + slope.T @ covariance @ slope
    variances = np.maximum(np.linalg.eigvalsh(spread), 0)
    if not variances.sum() > 1e-16 * sum(np.square(each).sum() for each in features):
        return SteinTest(0.0, 1.0)  # The model is saturated.
    statistic = total @ total / variances.sum()
    null = rng.chisquare(1, (_SIMULATIONS, len(variances))) @ variances / variances.sum()
    return SteinTest(float(statistic), float((1 + np.sum(null >= statistic)) / (1 + _SIMULATIONS)))


def covariance_at_size(function: EstimatingFunction, point: np.ndarray, rows: int) -> np.ndarray:
    """The sandwich of an estimate from so many `rows` like these."""

    def moments(units: Units) -> tuple[float, np.ndarray, np.ndarray]:
        gradients = function.gradients(units, point)
        return units.copies.sum(), units.copies @ gradients, gradients.T * units.copies @ gradients

    count, total, squares = function.dependence.fold(moments)
    root = Spectrum.of(function.hessian(point)).inverse_root
    return root @ root.T @ (squares - np.outer(total, total) / count) @ root @ root.T * count / rows


def _features(term: ModelTerm, point: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row's Stein features, and the derivatives of their sums in the parameters."""
    backend, xp, width = term.backend, term.backend.xp, term.block.width
    x, count, noise, _ = term.sample
    angular = backend.array(term.block.support.period(width) > 0)
    spread = backend.array(np.where(term.scales.spread > 0, term.scales.spread, 1.0))
    centre, phases = backend.array(term.scales.centre), rng.uniform(0, 2 * np.pi, _FEATURES)
    pitch = np.resize([0.5, 1.0, 2.0], _FEATURES)
    frequencies = rng.standard_normal((2 * width, _FEATURES)) * pitch / np.sqrt(width)

    def of_wave(wave: Array) -> Array:
        """From a test function's frequencies, phase and size."""

        def test_function(x: Array) -> Array:
            gap = x - centre
            parts = [xp.where(angular, xp.sin(gap), gap), xp.where(angular, xp.cos(gap), 0.0)]
            return wave[-1] * xp.cos(xp.concat([part / spread for part in parts], axis=-1) @ wave[:-2] + wave[-2])

        def losses(amount: Array, point: Array) -> Array:
            log_density = term.block.log_density(term.program.at(point))

            def perturbed(x: Array) -> Array:
                added = amount * test_function(x)
                return log_density(x) + (xp.sum(added) if term.block.summed else added)

            return term.objective.loss(replace(term.frozen(None, term.sample), log_density=perturbed), x, noise)

        def both(amount: Array) -> Array:
            values, pull = backend.vjp(partial(losses, amount), backend.array(point))
            return xp.concat([values, pull(count)])

        return backend.linearize(both, 0 * wave[-1])[1](xp.ones_like(wave[-1]))

    found = over_points(backend, of_wave, len(x) * width**2, 4)(np.c_[frequencies.T, phases, 1 / (pitch + pitch**2)]).T
    return found[: len(x)], found[len(x) :]
