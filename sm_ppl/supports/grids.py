"""Quadrature rules, for the sets that are small enough to sum over."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_NODES = 300_000


class Grid(NamedTuple):
    """Points of shape (nodes, rows, width) and their log weights. One row serves for all."""

    points: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def even(cls, values: np.ndarray, weight: float) -> "Grid":
        return cls(values[:, None, None], np.full((len(values), 1), np.log(weight)))


def line(z: np.ndarray, halvings: int, local: bool) -> Grid:
    """The trapezoid rule after a sinh map, whose spacing grows in proportion to the distance from its centre.

    With `local` each row is its own centre, which resolves any density under which that row is plausible.
    """
    spread = z.std() or 1.0
    centre, inner, step = (z, 1e-4 * spread, 0.35) if local else (np.median(z)[None], spread, 0.25)
    step /= 2**halvings
    last = np.ceil(np.arcsinh(spread / inner * 10.0 ** min(2 + 2 * halvings, 10)) / step)
    u = step * np.arange(-last, last + 1)[:, None]
    return Grid((centre + inner * np.sinh(u))[..., None], np.log(inner * step * np.cosh(u)) + 0 * centre)


def circle(halvings: int) -> Grid:
    count = 24 * 2**halvings
    return Grid.even(np.linspace(-np.pi, np.pi, count, endpoint=False), 2 * np.pi / count)


def tensor(grids: Iterable[Grid | None]) -> Grid | None:
    """All combinations of the nodes, or None if there are too many."""
    points, log_weights = np.zeros((1, 1, 0)), np.zeros((1, 1))
    for grid in grids:
        if grid is None or len(points) * len(grid.points) > MAX_NODES:
            return None
        old, new = np.divmod(np.arange(len(points) * len(grid.points)), len(grid.points))
        log_weights = log_weights[old] + grid.log_weights[new]
        parts = (points[old], grid.points[new])
        points = np.concatenate([np.broadcast_to(p, (*log_weights.shape, p.shape[-1])) for p in parts], -1)
    return Grid(points, log_weights)
