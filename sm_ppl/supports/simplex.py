"""Compositions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import ROUNDING, Continuous, Scales


@dataclass(frozen=True)
class Simplex(Continuous):
    """Non-negative parts that sum to one. Derivatives are taken in log-ratios, so they stay finite at zeros."""

    has_edge = True

    def __str__(self) -> str:
        return "the simplex"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return (x >= 0).all(-1) & (np.abs(x.sum(-1) - 1) < ROUNDING)

    def limits(self, width: int) -> np.ndarray:
        return np.outer([0.0, 1.0], np.ones(width))

    def dimension(self, width: int) -> int:
        return width - 1

    def project(self, xp: Any, x: Array) -> Array:
        return x / x.sum(-1)[..., None]

    def approach(self, x: np.ndarray, side: np.ndarray, share: float) -> np.ndarray:
        parts = np.maximum(x, 1e-3) * np.where(side < 0, share, 1.0)
        return parts / parts.sum(-1, keepdims=True)

    def weight(self, backend: Backend, x: Array, scales: Scales) -> Array:
        # The taper of a half-line, in the coordinate that moves a part at the speed x (1 - x).
        return (scales.spread / (x * (1 - x) + scales.spread)) ** 2

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return x * (1 - x) * super().weight_slope(backend, x, scales)

    def chart(self, backend: Backend, x: Array, u: Array) -> Array:
        xp = backend.xp
        # An exact zero takes the limit from inside.
        parts = (x + float(xp.finfo(x.dtype).tiny) ** 0.25) * xp.exp(u)
        return parts / xp.sum(parts, axis=-1, keepdims=True)

    def drift(self, backend: Backend, x: Array) -> Array:
        return 1 - x.shape[-1] * x

    def to_free(self, x: np.ndarray) -> np.ndarray:
        logs = np.log(np.where(x > 0, x, 1e-3 * x[x > 0].min()))
        return logs[..., :-1] - logs[..., -1:]

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return centre, np.minimum(scale, 4.0)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        xp = backend.xp
        logs = xp.concat([z, xp.zeros_like(z[..., :1])], axis=-1)
        logs = logs - backend.logsumexp(logs)[..., None]
        return xp.exp(logs), xp.sum(logs, axis=-1)
