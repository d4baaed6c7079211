"""Damped Newton steps that do not depend on the parameters' units.

SciPy's trust regions are spheres, and fail where scales differ by many orders and change on the way.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Function
from sm_ppl.backends.linalg import Spectrum

MAX_ITERATIONS = 200

_CLOSE = 1e-9
"""The Newton decrement, relative to the function's size, below which changes in value are lost in rounding."""

_ARMIJO = 0.1
"""The share of the gain that the gradient promises which a step must deliver."""

_EDGE = 0.3
"""On a log scale that runs to its edge the gradient stays equal to the curvature. This share of it counts."""

_MAX_FLATTENING = 1e-3
"""The share of its curvature that some coordinate must keep over a step."""

_NEAR = 1e-4
"""The relative decrement below which Newton's steps should converge quadratically."""

_NARROW = 1e-4
"""An eigenvalue of the scaled curvature below which straight steps would only crawl along a curved valley."""

_CORRECTIONS = 8

Tick = Callable[[np.ndarray], Any]
"""Is told each point that an optimizer moves to."""


class Minimum(NamedTuple):
    """`edge` flags coordinates that ran to the edge of their constraint, `loose` those that fall for ever."""

    point: np.ndarray
    value: float
    converged: bool
    iterations: int
    edge: np.ndarray
    loose: np.ndarray


@np.errstate(all="ignore")
def minimize(
    value_and_grad: Function,
    curvature: Callable[[np.ndarray, bool], tuple[np.ndarray, float]],
    start: np.ndarray,
    constrained: np.ndarray,
    tick: Tick,
    tolerance: float = 1e-20,
    iterations: int = MAX_ITERATIONS,
) -> Minimum:
    """Find a local minimum. On a quadratic this is one linear solve.

    Parameters
    ----------
    curvature : callable
        Gives a matrix and the natural size of the function. Its second argument asks for the full Hessian,
        once a cheaper matrix has proved slow.
    constrained : ndarray
        Flags coordinates on a log or logit scale. Adding the size of their gradient to their curvature keeps
        their steps near one, and vanishes at a minimum.
    """
    point, nowhere = start, np.zeros(len(start), bool)
    value, gradient = value_and_grad(point)
    slow, previous = False, np.inf
    matrix, size = curvature(point, slow)
    for iteration in range(1, iterations + 1):
        if not all(np.isfinite(part).all() for part in (value, gradient, matrix)):
            break
        spectrum = Spectrum.of(matrix + np.diag(constrained * np.abs(gradient)))
        root = spectrum.inverse_root
        decrement = np.square(gradient @ root).sum() / size
        null = spectrum.vectors[:, ~spectrum.nonzero]
        loose = np.square((null @ (gradient @ null)) * spectrum.scale) > 1e-18 * size
        edge = constrained & (np.abs(gradient) > _EDGE * np.abs(np.diag(matrix))) & (np.abs(gradient) > 1e-14 * size)
        close = decrement < _CLOSE
        if decrement < tolerance or (close and (edge.any() or decrement > previous / 2)):
            return Minimum(point, float(value), not loose.any(), iteration, edge, loose)
        slow, previous = slow or previous / 4 < decrement < _NEAR, decrement
        for step in _steps(spectrum, gradient):
            promised = gradient @ step
            step, new_value, new_gradient = _into_valley(value_and_grad, spectrum, point, step)
            left = np.square(new_gradient @ root).sum() / size
            # Near the minimum the change in value is lost in rounding, but the gradient still shrinks.
            better = new_value < value + _ARMIJO * promised or (close and left < decrement)
            if not (better and np.isfinite(new_value + left)):
                continue
            new_matrix, new_size = curvature(point + step, slow)
            # A leap to a density so flat that nothing matters any more would be a dead end.
            curved = np.abs(np.diag(new_matrix)) > _MAX_FLATTENING * np.abs(np.diag(matrix))
            if np.isfinite(new_matrix).all() and curved.any():
                point, value, gradient = point + step, new_value, new_gradient
                matrix, size = new_matrix, new_size
                break
        else:
            return Minimum(point, float(value), close and not loose.any(), iteration, edge & close, loose)
        tick(point)
    return Minimum(point, float(value), False, iteration, nowhere, nowhere)


def _into_valley(
    value_and_grad: Function, spectrum: Spectrum, point: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """The step, and the value and gradient after it. One that leaves a narrow, curved valley is brought back."""
    value, gradient = value_and_grad(point + step)
    steep = np.abs(spectrum.values) > _NARROW**0.5
    if not (np.abs(spectrum.values[spectrum.nonzero]) < _NARROW).any():
        return step, value, gradient
    across = spectrum.vectors[:, steep] / np.sqrt(np.abs(spectrum.values[steep]))
    for _ in range(_CORRECTIONS):
        corrected = step - across @ (gradient @ across)
        new_value, new_gradient = value_and_grad(point + corrected)
        if not np.linalg.norm(new_gradient @ across) < np.linalg.norm(gradient @ across) / 2:
            break
        step, value, gradient = corrected, new_value, new_gradient
    return step, value, gradient


def _steps(spectrum: Spectrum, gradient: np.ndarray) -> Iterator[np.ndarray]:
    """Newton's step, shorter ones, then Levenberg and Marquardt's with ever more damping."""
    vectors, values = spectrum.vectors[:, spectrum.nonzero], np.abs(spectrum.values[spectrum.nonzero])
    along = gradient @ vectors
    for length in (1, 0.3, 0.1):
        yield -length * vectors @ (along / values)
    for damping in [*np.geomspace(1e-8, 1e-2, 4), *np.geomspace(0.1, 1e20, 22)]:
        if damping > values.min(initial=1):
            yield -vectors @ (along / (values + damping))
