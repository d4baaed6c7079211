"""Quadrature rules, for the sets that are small enough to sum over.

Each takes the rows `x` that a density must suit, how many times to halve its spacing, and `inner`. That is None for
one rule around all the rows. Otherwise each row is the centre of its own rule, and `inner` has the scale to resolve
there, or zero where that is not known.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import roots_legendre

MAX_NODES = 300_000

_FINEST = 1e-4
"""The narrowest density that a row's own rule resolves, as a share of the spread of all the rows."""

_PANEL = 6
"""The nodes that stand for a run of integers."""


class Grid(NamedTuple):
    """Points of shape (nodes, rows, width) and their log weights. One row serves for all."""

    points: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, log_weights: np.ndarray | float) -> "Grid":
        """One rule on one coordinate."""
        return cls(values[:, None, None], (log_weights + 0 * values)[:, None])

    def take(self, index: np.ndarray) -> "Grid":
        """The nodes that `index`, of shape (nodes, rows), names for each row."""
        return Grid(
            np.take_along_axis(self.points, index[..., None], 0), np.take_along_axis(self.log_weights, index, 0)
        )


def line(z: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid:
    """The trapezoid rule after a sinh map, whose spacing grows in proportion to the distance from its centre.

    So a rule that is centred on a row resolves any density under which that row is plausible.
    """
    if inner is None:
        spread, centre, step = z.std() or 1.0, np.median(z)[None], 0.25
        # Under heavy tails the standard deviation is far wider than the bulk.
        scale = np.array([min(3 * np.median(np.abs(z - centre)) or spread, spread)])
    else:
        spread, centre, step = max(z.std(), inner.max()) or 1.0, z, 0.35
        scale = np.maximum(inner, _FINEST * spread)
    step /= 2**halvings
    last = np.ceil(np.arcsinh(spread / scale.min() * 10.0 ** min(2 + 2 * halvings, 10)) / step)
    u = step * np.arange(-last, last + 1)[:, None]
    return Grid((centre + scale * np.sinh(u))[..., None], np.log(scale * step * np.cosh(u)))


def arc(low: float, high: float, scale: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss and Legendre's nodes and log weights after a sinh map that is finest at zero, for each `scale`."""
    roots, weights = (each[:, None] for each in roots_legendre(count))
    first, last = np.arcsinh(low / scale), np.arcsinh(high / scale)
    u = first + (last - first) * (roots + 1) / 2
    return scale * np.sinh(u), np.log(weights * (last - first) / 2 * scale * np.cosh(u))


def circle(angles: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid:
    mean = np.exp(1j * angles).mean()
    spread, count = np.sqrt(max(1 - abs(mean) ** 2, 0)) or 1.0, 24 * 2**halvings
    if inner is None and spread > 0.5:  # On a whole period, equal steps are the best rule.
        return Grid.of(np.linspace(-np.pi, np.pi, count, endpoint=False), np.log(2 * np.pi / count))
    if inner is None:
        centre, scale = np.angle(mean), np.array([spread])
    else:
        centre, scale = angles, np.where(inner > 0, 2 * inner, spread / 30)
    offsets, log_weights = arc(-np.pi, np.pi, scale, count)
    return Grid((centre + offsets)[..., None], log_weights)


def runs(edges: np.ndarray) -> Grid:
    """A few integers for each run between `edges`, of shape (edges, rows), with weights that sum polynomials exactly.

    A run includes its lower edge. A short one is summed in full, and its spare nodes have no weight.
    """
    lengths, which = np.unique(np.diff(edges, axis=0), return_inverse=True)
    which, lengths = which.reshape(len(edges) - 1, -1), lengths[:, None]
    long = np.maximum(lengths, _PANEL + 1)
    offsets = np.round(long * (roots_legendre(_PANEL)[0] + 1) / 2 - 0.5)
    # Euler and Maclaurin's formula gives the mean of each Legendre polynomial over a run's midpoints.
    means = np.zeros((len(long), _PANEL))
    means[:, :1], means[:, 2:3], means[:, 4:5] = 1, -1 / (2 * long**2), 49 / (24 * long**4) - 5 / (3 * long**2)
    weights = np.linalg.solve(legvander((2 * offsets + 1) / long - 1, _PANEL - 1).mT, (long * means)[..., None])[..., 0]
    kept = np.arange(_PANEL) < lengths
    offsets = np.where(lengths > _PANEL, offsets, np.arange(_PANEL) * kept)
    log_weights = np.where(lengths > _PANEL, np.log(weights), np.where(kept, 0, -np.inf))
    points = np.minimum(edges[:-1, :, None] + offsets[which], edges[-1:, :, None] - 1)
    points, log_weights = (each.swapaxes(1, 2).reshape(-1, edges.shape[1]) for each in (points, log_weights[which]))
    used = np.isfinite(log_weights).any(1)
    return Grid(points[used, :, None], log_weights[used])


def tensor(grids: Iterable[Grid | None]) -> Grid | None:
    """All combinations of the nodes, or None if there are too many."""
    points, log_weights = np.zeros((1, 1, 0)), np.zeros((1, 1))
    factors: list[Grid] = []
    for grid in grids:
        if grid is None or prod(len(each.points) for each in (*factors, grid)) > MAX_NODES:
            return None
        factors.append(grid)
    for grid in factors:
        old, new = np.divmod(np.arange(len(points) * len(grid.points)), len(grid.points))
        log_weights = log_weights[old] + grid.log_weights[new]
        parts = (points[old], grid.points[new])
        rows = max(part.shape[1] for part in parts)
        points = np.concatenate([np.broadcast_to(p, (len(old), rows, p.shape[-1])) for p in parts], -1)
    return Grid(points, np.broadcast_to(log_weights, points.shape[:2]))
