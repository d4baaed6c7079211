"""The same support for each node of a field."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import Continuous, Support


@dataclass(frozen=True)
class Tiled(Continuous):
    """Points of `node`, each of `width` columns, side by side. A `Product` would take a step for each."""

    node: Support
    width: int

    def __str__(self) -> str:
        return f"{self.node} at each node"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.node.contains(backend, x.reshape(*x.shape[:-1], -1, self.width)).all(-1))

    def discrete(self, width: int) -> np.ndarray:
        return np.tile(self.node.discrete(self.width), width // self.width)

    def limits(self, width: int) -> np.ndarray:
        return np.tile(self.node.limits(self.width), width // self.width)

    def typical(self, backend: Backend, width: int) -> np.ndarray:
        return np.tile(self.node.typical(backend, self.width), width // self.width)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        return self.node.to_free(x.reshape(-1, self.width)).reshape(*x.shape[:-1], -1)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        free = self.node.to_free(np.full((1, self.width), 0.5)).shape[1]
        x, extra = self.node.from_free(backend, z.reshape((*z.shape[:-1], -1, free)))
        return x.reshape((*z.shape[:-1], -1)), backend.xp.sum(extra + 0 * x[..., 0], axis=-1)
