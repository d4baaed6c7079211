"""A kernel Stein test, with random Fourier features in place of the kernel.

The derivative of a row's loss when a test function is added to the log density has mean zero under the model.
That is Stein's identity, in the form that suits the row's support.
"""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.estimation.terms import Term
from sm_ppl.estimation.total import Loss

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


def stein_test(loss: Loss, point: np.ndarray, rng: np.random.Generator) -> SteinTest:
    root = Spectrum.of(loss.hessian(point)).inverse_root
    moves, columns = loss.unit_gradients(point, np.zeros(len(point))) @ root @ root.T, []
    for index, term in enumerate(loss.terms):
        features, slopes = _features(term, point, rng)
        # Take away what fitting the parameters explains, which holds at any consistent estimate.
        columns.append(loss.by_unit({index: features}) - moves @ slopes)
    table = np.concatenate(columns, 1)
    variances = np.maximum(np.linalg.eigvalsh(table.T @ table), 0)
    if not variances.sum() > 1e-16 * np.square(features).sum():
        return SteinTest(0.0, 1.0)  # The model is saturated.
    statistic = np.square(table.sum(0)).sum() / variances.sum()
    null = rng.chisquare(1, (_SIMULATIONS, len(variances))) @ variances / variances.sum()
    return SteinTest(float(statistic), float((1 + np.sum(null >= statistic)) / (1 + _SIMULATIONS)))


def _features(term: Term, point: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row's Stein features, and the derivatives of their sums in the parameters."""
    backend, xp, width = term.backend, term.backend.xp, term.block.width
    angular = backend.array(term.block.support.period(width) > 0)
    spread = backend.array(np.where(term.scales.spread > 0, term.scales.spread, 1.0))
    centre, phases = backend.array(term.scales.centre), backend.array(rng.uniform(0, 2 * np.pi, _FEATURES))
    pitch = np.resize([0.5, 1.0, 2.0], _FEATURES)
    frequencies = backend.array(rng.standard_normal((2 * width, _FEATURES)) * pitch / np.sqrt(width))
    sizes = backend.array(1 / (pitch + pitch**2))

    def test_functions(x: Array) -> Array:
        gap = x - centre
        parts = [xp.where(angular, xp.sin(gap), gap), xp.where(angular, xp.cos(gap), 0.0)]
        return sizes * xp.cos(xp.concat([part / spread for part in parts], axis=-1) @ frequencies + phases)

    def losses(amounts: Array, point: Array) -> Array:
        log_density = term.block.log_density(term.program.at(point))

        def perturbed(x: Array) -> Array:
            added = test_functions(x) @ amounts
            return log_density(x) + (xp.sum(added) if term.block.summed else added)

        return term.objective.loss(term.density(perturbed), term.x, term.noise)

    def linearized(amounts: Array, point: Array) -> tuple[Function, Array]:
        def both(a: Array) -> Array:
            values, pull = backend.vjp(lambda p: losses(a, p), point)
            return xp.concat([values, pull(term.count)])

        return backend.linearize(both, amounts)[::-1]

    found = Columns(backend, linearized, len(term.x) * width * _FEATURES)(np.zeros(_FEATURES), point)[0].T
    return found[: len(term.x)], found[len(term.x) :]
