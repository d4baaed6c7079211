"""The real line."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.supports.base import Support


@dataclass(frozen=True)
class Real(Support):
    """Any finite value in every coordinate."""

    def contains(self, x: np.ndarray) -> np.ndarray:
        return np.isfinite(x).all(-1)

    def weight(self, xp: Any, x: Array, scale: Array) -> Array:
        return xp.broadcast_to(scale * scale, x.shape)
