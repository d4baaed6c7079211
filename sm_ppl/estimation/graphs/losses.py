"""The mean loss as a function of a symmetric matrix of interactions, with no Hessian over all edges.

A column has m statistics, so the matrix has an m by m block for each pair. Each node's share of the loss depends
only on the node's own columns of the matrix.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

_MAX_GRAMS = 60_000_000


class Design(NamedTuple):
    """Each has shape (rows, d, k). With h the weight, Stein's operator takes f to h f'' + h' f'.

    Attributes
    ----------
    values, slopes, stein : ndarray
        The statistics that interact, root h times their derivatives, and the operator on them.
    own_slopes, own_stein : ndarray
        The same for the statistics of one column alone, whose coefficients are free.
    """

    values: np.ndarray
    slopes: np.ndarray
    stein: np.ndarray
    own_slopes: np.ndarray
    own_stein: np.ndarray


class GraphLoss(ABC):
    """The loss of some rows.

    Attributes
    ----------
    curvature : ndarray
        About the second derivative of each node's loss in each entry of its columns.
    start : ndarray
        The best matrix with no edges.
    free : ndarray
        Flags the entries that are fitted but belong to no edge.
    """

    rows: int
    nodes: int
    block: int
    curvature: np.ndarray
    start: np.ndarray
    free: np.ndarray

    @abstractmethod
    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each node's loss up to a constant, and its gradient in the node's columns."""

    @abstractmethod
    def subset(self, index: np.ndarray) -> "GraphLoss":
        """The loss of some of the rows."""

    @abstractmethod
    def held_out(self, matrix: np.ndarray, other: "GraphLoss") -> float:
        """The loss of other rows, with the nodes' own coefficients from these."""

    @abstractmethod
    def diagonal(self, matrix: np.ndarray) -> np.ndarray:
        """Each node's last own coefficient."""

    @cached_property
    def base_temperatures(self) -> np.ndarray:
        return self.temperatures(self.start)

    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        """What makes each node's loss vary like its conditional log likelihood."""
        return np.ones(self.nodes)


class Smooth(GraphLoss):
    """Score matching, with each node's own coefficients at their best."""

    def __init__(self, design: Design) -> None:
        self.design, (self.rows, self.nodes, self.block) = design, design.values.shape
        self.values, size = design.values.reshape(self.rows, -1), self.nodes * self.block
        basis, triangle = np.linalg.qr(design.own_slopes.swapaxes(0, 1) / np.sqrt(self.rows))
        self.basis, self.solve = np.ascontiguousarray(basis.transpose(2, 1, 0)), np.linalg.pinv(triangle)
        self.offset = np.einsum("jq,jqp->pj", design.own_stein.mean(0), self.solve) * np.sqrt(self.rows)
        self.start, self.free = np.zeros((size, size)), np.zeros((size, size), bool)
        slopes = design.slopes.reshape(self.rows, -1)
        along = [self.values.T @ (slopes * np.repeat(each, self.block, 1)) for each in self.basis]
        whole = np.square(self.values).T @ np.square(slopes)
        self.curvature = np.maximum(whole - np.square(along).sum(0), 1e-12 * whole + 1e-300) / self.rows
        self.origin = self._gradient(self.start)
        # With many rows, a Gram matrix for each node is cheaper than a pass over them.
        worthwhile = size * self.block < self.rows and size**2 * self.nodes * self.block**2 <= _MAX_GRAMS
        self.grams = np.stack(list(map(self._gram, range(self.nodes)))) if worthwhile else None

    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.grams is None:
            gradient = self._gradient(matrix)
        else:
            gradient = self.origin + (self.grams @ matrix.reshape(self.nodes, -1, 1)).reshape(matrix.shape).T
        return ((matrix * (gradient + self.origin)).sum(0) / 2).reshape(self.nodes, -1).sum(1), gradient

    def subset(self, index: np.ndarray) -> "Smooth":
        return Smooth(Design(*(part[index] for part in self.design)))

    def held_out(self, matrix: np.ndarray, other: "Smooth") -> float:  # type: ignore[override]
        design, own, fields = other.design, self._own(matrix), other._fields(matrix)
        scores = (design.slopes * fields).sum(-1) + (design.own_slopes * own).sum(-1)
        return (
            np.square(scores).sum() / 2 + (design.stein * fields).sum() + (design.own_stein * own).sum()
        ) / other.rows

    def diagonal(self, matrix: np.ndarray) -> np.ndarray:
        return self._own(matrix)[:, -1]

    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        return np.square(self.design.slopes).sum((0, 2)) / np.square(self._residuals(matrix)).sum((0, 2))

    def _fields(self, matrix: np.ndarray) -> np.ndarray:
        return (self.values @ matrix).reshape(self.design.values.shape)

    def _scores(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted scores without the nodes' own terms, and those terms in the orthonormal basis."""
        scores = np.einsum("njc,njc->nj", self.design.slopes, self._fields(matrix))
        return scores, -np.einsum("qnj,nj->qj", self.basis, scores) - self.offset

    def _own(self, matrix: np.ndarray) -> np.ndarray:
        return np.einsum("jpq,qj->jp", self.solve, self._scores(matrix)[1]) / np.sqrt(self.rows)

    def _residuals(self, matrix: np.ndarray) -> np.ndarray:
        scores, own = self._scores(matrix)
        return self.design.slopes * (scores + np.einsum("qnj,qj->nj", self.basis, own))[..., None] + self.design.stein

    def _gradient(self, matrix: np.ndarray) -> np.ndarray:
        return self.values.T @ self._residuals(matrix).reshape(self.rows, -1) / self.rows

    def _gram(self, node: int) -> np.ndarray:
        columns = (self.design.slopes[:, node, :, None] * self.values[:, None]).reshape(self.rows, -1)
        along = self.basis[:, :, node] @ columns
        return (columns.T @ columns - along.T @ along) / self.rows


class Binary(GraphLoss):
    """The pseudo-likelihood of zeros and ones. The diagonal holds each node's field, for centred neighbours."""

    block = 1

    def __init__(self, x: np.ndarray) -> None:
        self.x, self.mean, (self.rows, self.nodes) = x, (x.sum(0) + 1e-9) / (len(x) + 2e-9), x.shape
        self.centred, variance = x - self.mean, self.mean * (1 - self.mean)
        self.start, self.free = np.diag(logit(self.mean)), np.eye(self.nodes, dtype=bool)
        self.curvature = np.where(self.free, 1.0, variance[:, None]) * variance

    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = self.centred @ (matrix * ~self.free) + np.diag(matrix)
        residuals = expit(logits) - self.x
        gradient = np.where(self.free, residuals.sum(0), self.centred.T @ residuals) / self.rows
        return np.logaddexp(0, logits * (1 - 2 * self.x)).mean(0), gradient

    def subset(self, index: np.ndarray) -> "Binary":
        return Binary(self.x[index])

    def held_out(self, matrix: np.ndarray, other: "Binary") -> float:  # type: ignore[override]
        logits = other.x @ (matrix * ~self.free) + self.diagonal(matrix)
        return np.logaddexp(0, logits * (1 - 2 * other.x)).mean(0).sum()

    def diagonal(self, matrix: np.ndarray) -> np.ndarray:
        return np.diag(matrix) - self.mean @ (matrix * ~self.free)
