"""The real line."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import Continuous, Scales


@dataclass(frozen=True)
class Real(Continuous):
    """Any finite value in every coordinate."""

    unbounded = True
    coordinatewise = takes_noise = True

    def __str__(self) -> str:
        return "real"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x).all(-1)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return backend.xp.zeros_like(x)
