"""The unit sphere."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports.base import ROUNDING, Continuous, Scales
from sm_ppl.supports.grids import Grid, arc, circle, tensor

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

    def dimension(self, width: int) -> int:
        return width - 1

    def project(self, xp: Any, x: Array) -> Array:
        return x / (x * x).sum(-1)[..., None] ** 0.5

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        if x.shape[1] > 3:
            return None
        if x.shape[1] == 2:
            grid = circle(np.arctan2(x[:, 1], x[:, 0]), halvings, inner)
            return grid._replace(points=np.concatenate([np.cos(grid.points), np.sin(grid.points)], -1))
        # The nodes crowd where the rows do: around a great circle, or else at both ends of their main axis.
        moments, axes = np.linalg.eigh(x.T @ x / len(x))
        least, middle, most = np.maximum(moments, 1e-12) if len(x) > 3 else np.ones(3)
        if middle / least > most / middle:
            latitude, log_weights = arc(-np.pi / 2, np.pi / 2, 2 * np.sqrt([least]), 24 * 2**halvings)
            axes = axes[:, ::-1]
        else:
            polar, log_weights = arc(0, np.pi / 2, 2 * np.sqrt([middle]), 12 * 2**halvings)
            latitude, log_weights = np.r_[np.pi / 2 - polar, polar - np.pi / 2], np.r_[log_weights, log_weights]
        longitudes = circle(np.array([0, np.pi]), halvings, None)
        both = tensor([longitudes, Grid(latitude[..., None], log_weights + np.log(np.cos(latitude)))])
        if both is None:
            return None
        angle, latitude = np.moveaxis(both.points, -1, 0)
        points = np.stack([np.cos(latitude) * np.cos(angle), np.cos(latitude) * np.sin(angle), np.sin(latitude)], -1)
        return both._replace(points=points @ axes.T)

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


def draw_radii(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    """Radii with the law that `radial_log_density` gives them."""
    half = (width + _HOLLOW) / 2
    return np.sqrt(rng.gamma(half, 1 / half, count))
