"""Angles."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports.base import Continuous, Scales
from sm_ppl.supports.grids import Grid, circle, tensor
from sm_ppl.supports.sphere import radial_log_density


@dataclass(frozen=True)
class Circular(Continuous):
    """The support of angles in radians, up to any multiple of 2 pi. Draws lie between -pi and pi."""

    methods = ("mala", "nuts", "langevin")
    coordinatewise = jumps = takes_noise = True

    def __str__(self) -> str:
        return "circular"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x).all(-1)

    def limits(self, width: int) -> np.ndarray:
        return np.outer([-np.pi, np.pi], np.ones(width))

    def period(self, width: int) -> np.ndarray:
        return np.full(width, 2 * np.pi)

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        return tensor(circle(angles, halvings, inner) for angles in x.T)

    def scales(self, backend: Backend, x: np.ndarray, robust: bool, average: Function) -> Scales:
        mean = average(lambda y: np.exp(1j * y))
        spread = np.sqrt(np.maximum(1 - np.abs(mean) ** 2, 0))
        return Scales(np.angle(mean), spread, spread)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return backend.xp.zeros_like(x)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        # Each angle is the direction of a point in the plane, which has no seam.
        return np.concatenate([np.cos(x), np.sin(x)], -1)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        a, b = z[..., : z.shape[-1] // 2], z[..., z.shape[-1] // 2 :]
        return backend.xp.atan2(b, a), backend.xp.sum(radial_log_density(backend, a * a + b * b, 2), axis=-1)

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * centre, np.full(scale.shape, 0.7)

    def jump(self, backend: Backend, z: Array, chosen: Array, uniform: Array) -> Array:
        """Turn one angle, or all of them together, by a uniform amount."""
        xp, half = backend.xp, z.shape[-1] // 2
        which = xp.where(uniform[..., None] < 0.5, chosen[:half] + chosen[half:], 1.0)
        turn, a, b = 4 * np.pi * uniform[..., None] * which, z[..., :half], z[..., half:]
        return xp.concat([a * xp.cos(turn) - b * xp.sin(turn), a * xp.sin(turn) + b * xp.cos(turn)], axis=-1)
