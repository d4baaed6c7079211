"""The unit sphere."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, roots_legendre

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports.base import ROUNDING, Continuous, Scales
from sm_ppl.supports.grids import Grid, circle, tensor

_HOLLOW = 8
"""The power of the radius that keeps chains from the origin, where a direction changes fastest."""


@dataclass(frozen=True)
class Sphere(Continuous):
    """Vectors of length one. Samplers move in the space around them, with a radius of known law."""

    methods = ("mala", "nuts", "langevin")
    jumps = True

    def __str__(self) -> str:
        return "the unit sphere"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return np.abs(np.linalg.norm(x, axis=-1) - 1) < ROUNDING

    def limits(self, width: int) -> np.ndarray:
        return np.outer([-1.0, 1.0], np.ones(width))

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, local: bool) -> Grid | None:
        if x.shape[1] > 3:
            return None
        heights, weights = roots_legendre(12 * 2**halvings) if x.shape[1] == 3 else (np.zeros(1), np.ones(1))
        grid = tensor([circle(halvings), Grid(heights[:, None, None], np.log(weights)[:, None])])
        if grid is None:
            return None
        angle, height = np.moveaxis(grid.points, -1, 0)
        radius = np.sqrt(1 - height**2)
        points = np.stack([radius * np.cos(angle), radius * np.sin(angle), height], -1)
        # The nodes are densest at the poles, so those go on the data's main axis.
        return grid._replace(points=points[..., : x.shape[1]] @ np.linalg.eigh(x.T @ x)[1].T)

    def scales(self, backend: Backend, x: np.ndarray, robust: bool, average: Function) -> Scales:
        # One spread for all columns, so that a rotation changes nothing.
        mean = average(lambda y: y)
        spread = np.full(x.shape[1], np.sqrt(average(lambda y: (y - mean) ** 2).mean()))
        return Scales(mean, spread, spread)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return backend.xp.zeros_like(x)

    def chart(self, backend: Backend, x: Array, u: Array) -> Array:
        return _direction(backend, _direction(backend, x) + u)

    def drift(self, backend: Backend, x: Array) -> Array:
        # It cancels from the loss unless a row's coordinates have different weights.
        return (2 - x.shape[-1]) * _direction(backend, x)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        return _direction(backend, z), radial_log_density(backend, backend.xp.sum(z * z, axis=-1), z.shape[-1])

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * centre, np.full(scale.shape, scale.shape[-1] ** -0.5)

    def jump(self, backend: Backend, z: Array, chosen: Array, uniform: Array) -> Array:
        # Axial data, such as a Bingham density's, has its modes in opposite pairs.
        return backend.xp.where(uniform[..., None] < 0.5, -z, z)


def _direction(backend: Backend, x: Array) -> Array:
    return x * backend.xp.sum(x * x, axis=-1, keepdims=True) ** -0.5


def radial_log_density(backend: Backend, square: Array, width: int) -> Array:
    """A density of the squared radius's root that peaks near one and integrates to one along each ray."""
    half = (width + _HOLLOW) / 2
    return _HOLLOW / 2 * backend.xp.log(square) - half * square + float(np.log(2) + half * np.log(half) - gammaln(half))
