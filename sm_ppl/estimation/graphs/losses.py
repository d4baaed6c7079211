"""The mean loss as a function of a symmetric matrix of interactions, with no Hessian over all edges.

A node has one or more statistics that interact, so the matrix has a block for each pair. Each node's share of the loss
depends only on the node's own columns of the matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np

MAX_GRAMS = 60_000_000
"""The most numbers in the Gram matrices of some nodes."""


class Blocks:
    """How many rows and columns of the matrix each node has."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes, self.starts, self.owners = sizes, sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self.apart, self._scalar = ~np.eye(len(sizes), dtype=bool), bool((sizes == 1).all())

    def columns(self, nodes: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.owners, nodes))

    def sums(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self._scalar else np.add.reduceat(np.add.reduceat(matrix, self.starts, 0), self.starts, 1)

    def norms(self, matrix: np.ndarray) -> np.ndarray:
        """Of each pair's block, with a zero diagonal."""
        return (np.abs(matrix) if self._scalar else np.sqrt(self.sums(matrix * matrix))) * self.apart

    def expand(self, table: np.ndarray) -> np.ndarray:
        """From an entry for each pair to a block."""
        return table if self._scalar else table[self.owners][:, self.owners]


class NodeLoss(ABC):
    """The loss of some like nodes, as a quadratic in their columns of the matrix, with their own coefficients at best.

    Attributes
    ----------
    curvature : ndarray
        About the second derivative of each node's loss in each entry of its columns.
    decrement : float
        Newton's, for the own coefficients where the quadratic was expanded.
    """

    curvature: np.ndarray
    decrement = 0.0
    is_exact = True

    @abstractmethod
    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each node's loss up to a constant, and its gradient."""

    @abstractmethod
    def own(self, matrix: np.ndarray) -> np.ndarray:
        """For each node, the coefficients of the statistics that belong to no edge."""

    @abstractmethod
    def held_out(self, matrix: np.ndarray, other: Any) -> float:
        """The loss of another's rows, with the own coefficients from these."""

    @abstractmethod
    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        """What makes each node's loss vary like its conditional log likelihood."""

    def moved(self, matrix: np.ndarray, share: float, fresh: bool) -> Self:
        """Expanded at `matrix`, after a `share` of Newton's step. Unless `fresh`, it keeps its curvature."""
        return self

    def level(self, centre: np.ndarray) -> np.ndarray:
        """Each node's true loss where it was expanded."""
        return self.evaluate(centre)[0]


class GraphLoss:
    """The `NodeLoss` of all the nodes, on some rows.

    Parameters
    ----------
    nodes : sequence of ndarray
        Those of each part.
    centre : ndarray
        Where the parts were expanded.
    """

    def __init__(
        self, parts: Sequence[NodeLoss], nodes: Sequence[np.ndarray], blocks: Blocks, rows: int, centre: np.ndarray
    ) -> None:
        self.parts, self.blocks, self.rows, self.centre, self.nodes = parts, blocks, rows, centre, len(blocks.sizes)
        self.columns: list[Any] = list(map(blocks.columns, nodes)) if len(parts) > 1 else [slice(None)]
        self._orders = np.argsort(np.concatenate(nodes)), np.argsort(np.concatenate(list(map(blocks.columns, nodes))))
        self.curvature, self.is_exact = self._by_column([p.curvature for p in parts]), all(p.is_exact for p in parts)
        self.base_temperatures = self.temperatures(0 * centre)

    @property
    def decrement(self) -> float:
        return max(part.decrement for part in self.parts)

    @property
    def level(self) -> np.ndarray:
        return self._by_node([part.level(own) for part, own in self.split(self.centre)])

    def split(self, matrix: np.ndarray) -> list[tuple[NodeLoss, np.ndarray]]:
        """Each part, with its columns."""
        return [(part, matrix[:, columns]) for part, columns in zip(self.parts, self.columns, strict=True)]

    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = zip(*(part.evaluate(own) for part, own in self.split(matrix)), strict=True)
        return self._by_node(values), self._by_column(gradients)

    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        return self._by_node([part.temperatures(own) for part, own in self.split(matrix)])

    def held_out(self, matrix: np.ndarray, other: "GraphLoss") -> float:
        return sum(part.held_out(own, its) for (part, own), its in zip(self.split(matrix), other.parts, strict=True))

    def moved(self, matrix: np.ndarray, share: float = 1.0, fresh: bool = True) -> "GraphLoss":
        other = copy(self)
        other.centre, other.parts = matrix, [part.moved(own, share, fresh) for part, own in self.split(matrix)]
        return other

    def _by_node(self, found: Sequence[np.ndarray]) -> np.ndarray:
        return found[0] if len(found) == 1 else np.concatenate(found)[self._orders[0]]

    def _by_column(self, found: Sequence[np.ndarray]) -> np.ndarray:
        return found[0] if len(found) == 1 else np.concatenate(found, 1)[:, self._orders[1]]
