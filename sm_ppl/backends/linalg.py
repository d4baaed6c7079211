"""Matrices of derivatives, and factorizations that do not depend on units."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend, Function

BUDGET = 4_000_000
"""How many numbers one batch of derivatives should hold in each intermediate array."""

RANK_TOLERANCE = 1e-13


class Columns:
    """The derivatives along every coordinate, a batch of them at a time.

    Parameters
    ----------
    linearized : callable
        ``linearized(point, *rest)`` gives a linear function of a direction, and any extra value.
    cost : int
        How many numbers one direction needs.
    """

    def __init__(self, backend: Backend, linearized: Function, cost: int) -> None:
        def batch(directions: Array, *args: Array) -> tuple[Array, Array]:
            push, extra = linearized(*args)
            return backend.vmap(push)(directions), extra

        self._batch, self._most = backend.on_numpy(backend.compile(batch)), max(1, BUDGET // cost)

    def __call__(self, point: np.ndarray, *rest: Any) -> tuple[np.ndarray, Any]:
        """One row for each coordinate of `point`, and the extra value."""
        results = list(self.batches(point, *rest))
        return np.concatenate([rows for _, rows, _ in results]), results[0][2]

    def batches(self, point: np.ndarray, *rest: Any) -> Iterator[tuple[slice, np.ndarray, Any]]:
        """The same piece by piece, each after the coordinates that it is for."""
        count = len(point)
        size = -(-count // -(-count // self._most))
        for first in range(0, count, size):
            rows, extra = self._batch(np.eye(size, count, first), point, *rest)
            yield slice(first, first + size), rows[: count - first], extra


def gram_columns(backend: Backend, features: Function, cost: int) -> Columns:
    """F' F, where F is the Jacobian of ``features(point, *rest)``, and the features' squared norm."""

    def linearized(point: Array, *rest: Array) -> tuple[Function, Array]:
        values, pull = backend.vjp(lambda p: features(p, *rest), point)
        push = backend.vjp(pull, values)[1]
        return lambda direction: pull(push(direction)), values @ values

    return Columns(backend, linearized, cost)


def hessian(backend: Backend, function: Function, cost: int) -> Function:
    """The Hessian of a scalar ``function(point, *rest)``, as a function of NumPy points."""

    def linearized(point: Array, *rest: Array) -> tuple[Function, Array]:
        return backend.vjp(lambda p: backend.grad(function)(p, *rest), point)[::-1]

    columns = Columns(backend, linearized, cost)
    return lambda *args: symmetric(columns(*args)[0])


def over_points(backend: Backend, function: Function, cost: int, least: int = 1) -> Function:
    """Map a function over the rows of a NumPy matrix, in batches of one size, where a row needs `cost` numbers."""
    mapped, size = (
        backend.on_numpy(backend.compile(backend.vmap(function))),
        min(max(least, backend.chunk // bucket(cost)), 64),
    )

    def call(points: np.ndarray) -> np.ndarray:
        batches = (points[np.arange(first, first + size) % len(points)] for first in range(0, len(points), size))
        return np.concatenate(list(map(mapped, batches)))[: len(points)]

    return call


def bucket(size: int) -> int:
    """The next of a few sizes in each octave, so that data of about one size shares its compiled programs."""
    step = 2 ** max(size.bit_length() - 3, 2)
    return step * -(-size // step)


def padded(array: np.ndarray, fill: float | None = None, axis: int = 0) -> np.ndarray:
    """With an axis lengthened to a `bucket`, by `fill` or else by repeating its entries."""
    size = array.shape[axis]
    found = array.take(np.arange(bucket(size)), axis, mode="wrap")
    if fill is not None:
        np.moveaxis(found, axis, 0)[size:] = fill
    return found


def symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


class Spectrum(NamedTuple):
    """The eigenvalues of a matrix scaled to a unit diagonal, with its eigenvectors scaled back."""

    values: np.ndarray
    vectors: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Spectrum":
        scale = np.sqrt(np.abs(np.diag(matrix)))
        scale = np.where(scale > 1e-150, scale, 1.0)
        values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
        return cls(values, vectors / scale[:, None], scale)

    @property
    def nonzero(self) -> np.ndarray:
        return np.abs(self.values) > RANK_TOLERANCE * max(1.0, np.abs(self.values).max(initial=0))

    @property
    def is_positive(self) -> bool:
        """Whether no eigenvalue is below zero by more than the error of an optimum."""
        return bool((self.values > -1e-7).all())

    @property
    def inverse_root(self) -> np.ndarray:
        """R such that R' |matrix| R is the identity, with a column for each nonzero eigenvalue."""
        return self.vectors[:, self.nonzero] / np.sqrt(np.abs(self.values[self.nonzero]))

    def unseen(self, gradients: np.ndarray) -> np.ndarray:
        """For each row of `gradients`, whether that function changes along the null space."""
        along = np.square(gradients @ self.vectors)
        return along[:, ~self.nonzero].sum(1) > 1e-10 * along.sum(1)


def square_root(matrix: np.ndarray) -> np.ndarray:
    """B such that B' B is a positive semidefinite `matrix`."""
    spectrum = Spectrum.of(matrix)
    root = np.sqrt(np.maximum(spectrum.values, 0))[:, None] * (spectrum.vectors.T * spectrum.scale**2)
    return root * (np.diag(matrix) > 0)
