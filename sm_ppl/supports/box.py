"""Half-lines and intervals."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import Continuous, Scales, taper

SINGLE_PRECISION = 2e-7
"""How far a bound and the data on it may have been rounded apart, relative to their size."""


@dataclass(frozen=True)
class Box(Continuous):
    """Every coordinate between the same two bounds, one of which may be infinite."""

    lower: float
    upper: float = np.inf
    coordinatewise = has_edge = True

    def __str__(self) -> str:
        return f"[{self.lower:g}, {self.upper:g}]"

    @property
    def unbounded(self) -> bool:  # type: ignore[override]
        return bool(np.isinf(self.upper - self.lower))

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        lower, upper = self.lower - SINGLE_PRECISION * abs(self.lower), self.upper + SINGLE_PRECISION * abs(self.upper)
        return np.asarray(((x >= lower) & (x <= upper)).all(-1))

    def limits(self, width: int) -> np.ndarray:
        return np.outer([self.lower, self.upper], np.ones(width))

    def approach(self, x: np.ndarray, side: np.ndarray, share: float) -> np.ndarray:
        edge = np.where(side < 0, self.lower, self.upper)
        edge = np.where(np.isfinite(edge) & (side != 0), edge, x)
        return edge + share * (x - edge)

    def weight(self, backend: Backend, x: Array, scales: Scales) -> Array:
        weight = scales.spread**2
        for bound, distance in ((self.lower, x - self.lower), (self.upper, self.upper - x)):
            if np.isfinite(bound):
                weight = weight * taper(backend.xp.where(distance > 0, distance, 0.0), scales.spread)
        return weight

    def remoteness(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return ((x - scales.centre) / scales.spread) ** 2

    def to_free(self, x: np.ndarray) -> np.ndarray:
        gaps = [x - self.lower, self.upper - x]
        least = 1e-9 * min(np.abs(gap).max() or 1.0 for gap in gaps)
        below, above = (np.where(np.isinf(gap), 1.0, np.where(gap > 0, gap, least)) for gap in gaps)
        return np.log(below / above)

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return centre, np.minimum(scale, 4.0)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        xp = backend.xp
        if np.isinf(self.upper):
            return self.lower + xp.exp(z), xp.sum(z, axis=-1)
        if np.isinf(self.lower):
            return self.upper - xp.exp(-z), -xp.sum(z, axis=-1)
        log_share, width = -xp.logaddexp(xp.zeros_like(z), -z), self.upper - self.lower
        return self.lower + width * xp.exp(log_share), xp.sum(2 * log_share - z + np.log(width), axis=-1)
