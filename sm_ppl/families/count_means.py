"""The log rate that gives a Conway-Maxwell-Poisson a certain mean.

Solving for it in each row at each step would cost more than the normalizer. So a first guess is corrected by a cubic
spline, which is fitted once.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import spline_filter
from scipy.special import gammaln, softmax

from sm_ppl.backends import Array, Backend

MAX_DISPERSION = 20
"""Past this, a count with a smaller mean has all its mass on one or two values, and the log rate nearly jumps."""

_NODES, _STEPS = 48, 16
_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
"""From the powers of an offset to the weights of four knots."""


class _Axis(NamedTuple):
    """Knots on a log scale, closest at `centre`. The correction is level beyond the `first` and the `last`."""

    centre: float
    spacing: float
    first: int
    last: int

    @property
    def knots(self) -> np.ndarray:
        return self.centre * np.exp(np.sinh(self.spacing * np.arange(self.first, self.last + 1)))

    def locate(self, backend: Backend, value: Array) -> tuple[Array, Array]:
        """The first of four knots, and their weights."""
        xp, (low, high) = backend.xp, self.knots[[2, -3]].tolist()
        inside = xp.where(value > low, xp.where(value < high, value, high), low)
        place = xp.asinh(xp.log(inside / self.centre)) / self.spacing - self.first
        whole = xp.floor(backend.stop_gradient(place))
        offset = (place - whole)[..., None]
        cubic, square, linear, constant = (backend.array(row, value) for row in _BASIS[::-1])
        return xp.astype(whole, xp.int32) - 1, ((cubic * offset + square) * offset + linear) * offset + constant


_MEANS, _DISPERSIONS = _Axis(2.0, 0.025, -140, 145), _Axis(MAX_DISPERSION, 0.06, -66, 20)


def log_rate(backend: Backend, mean: Array, dispersion: Array) -> Array:
    """NaN where the dispersion is past both `MAX_DISPERSION` and the mean."""
    xp, table = backend.xp, _corrections()
    (row, across), (column, along) = _MEANS.locate(backend, mean), _DISPERSIONS.locate(backend, dispersion)
    offsets = backend.array(np.arange(4)[:, None] * table.shape[1] + np.arange(4))
    patches = backend.array(table.ravel(), mean)[(row * table.shape[1] + column)[..., None, None] + offsets]
    correction = xp.sum(xp.sum(patches * along[..., None, :], axis=-1) * across, axis=-1)
    found = _guess(xp, mean, dispersion) + correction / _spread(xp, mean, dispersion)
    return xp.where((dispersion <= MAX_DISPERSION) | (dispersion <= mean), found, np.nan)


def _guess(xp: Any, mean: Array, dispersion: Array) -> Array:
    """Exact for a geometric distribution and for a Poisson."""
    return dispersion * xp.log1p(mean) - xp.log1p(1 / mean)


def _spread(xp: Any, mean: Array, dispersion: Array) -> Array:
    """About the variance over the mean."""
    return (1 + mean) / (1 + xp.abs(dispersion) * mean)


@cache
def _corrections() -> np.ndarray:
    """The spline's coefficients, by mean and dispersion."""
    mean, dispersion, index = _MEANS.knots[:, None, None], _DISPERSIONS.knots[:, None], np.arange(_NODES)
    spread = _spread(np, mean, dispersion)
    # The counts of each sum start one apart, and spread out smoothly where they have to.
    reach = 8 * np.sqrt(mean * spread) + 4
    first = np.floor(np.maximum(mean - reach, 0))
    stretch = np.maximum(mean + reach + 25 * spread - first - _NODES, 0) / _NODES**5
    counts = first + index + stretch * index**5
    logs = _guess(np, mean, dispersion) * counts - dispersion * gammaln(counts + 1) + np.log1p(5 * stretch * index**4)
    found, slopes = 0 * spread, (counts - mean) / spread
    for limit in 8 * 0.6 ** np.arange(_STEPS):  # Newton's steps, within limits that close in as a bisection does.
        shares = softmax(logs + found * slopes, -1)
        gap = np.vecdot(shares, slopes)[..., None]
        found -= np.clip(gap / (np.vecdot(shares, (slopes - gap) ** 2)[..., None] + 1e-300), -limit, limit)
    return spline_filter(found[..., 0])
