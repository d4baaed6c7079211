"""Reducing the data of an exponential family once, so that later steps do not run the model on its rows."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import BUDGET, CHUNK, Columns, gram_columns, square_root
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.terms import Term
from sm_ppl.tracing.linear import Declared, InValues, Linear, Shared
from sm_ppl.tracing.program import Run

MAX_TABLE = 60_000_000


def reduce_term(term: Term, run: Run, features: Function) -> Term:
    """The fastest equivalent of `term`. ``features(values, x)`` gives its raw features."""
    view = Declared.find(run, term.block) or _find_linear(term, run, features)
    if view is None:
        return term
    if term.objective.quadratic:
        reduced = QuadraticTerm(term, view)
        return reduced if reduced.finite else term
    linear = LinearTerm(term, view)
    if term.objective.discrete and view.portable and len(term.x) * linear.width * view.size <= MAX_TABLE:
        return TabulatedTerm(term, view)
    return linear


@np.errstate(all="ignore")
def _find_linear(term: Term, run: Run, features: Function) -> InValues | None:
    """Test linearity on values of both signs and of very different sizes."""
    view, x = InValues(run, term.block), term.backend.numpy(term.x)
    a, b = np.random.default_rng(0).normal(size=(2, view.size))
    with suppress(ScoreMatchingError), run.program.explaining("Values outside the constraints"):
        zero, first, second, mixed = (features(values, x) for values in (0 * a, a, b, 0.01 * b - 1000 * a))
        expected = zero + 0.01 * (second - zero) - 1000 * (first - zero)
        size = np.abs(expected).mean(0) + 1000 * np.abs(zero)
        if np.isfinite(expected).all() and (np.abs(mixed - expected) <= 1e-10 * (size + np.abs(expected))).all():
            # Passes over parameters cost less than setting up passes over rows, until both are many.
            return (term.cost * view.size > BUDGET / 4 and Shared.find(run, term.block)) or view
    return None


class LinearTerm(Term):
    """A term that is linear in natural parameters. Once anchored, its features are as few as they are."""

    def __init__(self, term: Term, view: Linear) -> None:
        vars(self).update(vars(term))
        self.view = view

    @cached_property
    def width(self) -> int:
        """The number of a row's features."""
        if self.objective.quadratic:
            return self.block.width * self.objective.features_per_column
        return self.objective.features(self.density(lambda x: x[:, 0]), self.x[:2], self.noise[:2]).shape[1]

    def anchored(self, point: np.ndarray) -> Function:
        natural = self.backend.numpy(self.view.natural(self.program.at(self.backend.array(point))))
        root = self.backend.array(square_root(self._gram(natural)))
        return lambda run: root @ self.view.natural(run)

    def natural_jacobian(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row for each coordinate of `point`, and the natural parameters there."""

        def linearized(point: Array) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self.view.natural(self.program.at(p)), point)[::-1]

        return Columns(self.backend, linearized, self.view.size)(point)

    def chunks(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Chunks of one size, so that they share a compilation. The rows that fill the last count zero."""
        x, noise, count = map(self.backend.numpy, (self.x, self.noise, self.count))
        pieces = -(-len(x) * self.width * max(self.view.size, self.block.width) // CHUNK) if self.view.portable else 1
        size = -(-len(x) // min(pieces, len(x)))
        for first in range(0, len(x), size):
            index = np.arange(first, first + size)
            yield x[index % len(x)], noise[index % len(x)], count[index % len(x)] * (index < len(x))

    def _raw(self, natural: Array, x: Array, noise: Array) -> Array:
        return self.objective.features(self.density(self.view.log_density(natural)), x, noise)

    def _gram(self, natural: np.ndarray) -> np.ndarray:
        def features(natural: Array) -> Array:
            raw = self._raw(natural, self.x, self.noise)
            return self.weigh(self.whiten(raw, self.backend.stop_gradient(raw)))

        return gram_columns(self.backend, features, self.cost * self.block.width, keep=False)(natural)[0]

    def _table(self, x: Array, noise: Array) -> Array:
        """The features' Jacobian, with their value at zero as a last column: shape (rows, width, size + 1)."""
        backend, xp = self.backend, self.backend.xp
        # With a copy of the parameters for each row, one backward pass serves all rows.
        raw, pull = backend.vjp(
            lambda e: self._raw(e, x, noise), 0 * x[:, :1] + backend.array(np.zeros(self.view.size))
        )
        slopes = backend.vmap(lambda unit: pull(xp.broadcast_to(unit, raw.shape)))(backend.array(np.eye(self.width)))
        return xp.concat([xp.permute_dims(slopes, (1, 0, 2)), raw[..., None]], axis=-1)


class TabulatedTerm(LinearTerm):
    """Discrete data, whose log-ratios are a stored matrix times the natural parameters."""

    def __init__(self, term: Term, view: Linear) -> None:
        super().__init__(term, view)
        tabulate = self.backend.on_numpy(self.backend.compile(self._table))
        tables = [tabulate(x, noise) for x, noise, _ in self.chunks()]
        table = np.concatenate(tables)[: len(self.x)].reshape(-1, view.size + 1)
        self.slopes, self.base = (
            self.backend.array(np.ascontiguousarray(each)) for each in (table[:, :-1], table[:, -1])
        )
        self.cost = len(table)

    def raw_features(self, run: Run) -> Array:
        return self._raw(self.view.natural(run), self.x, self.noise)

    def losses(self, run: Run) -> Array:
        return self.objective.outer(self.density(lambda x: x), self.x, self.raw_features(run))

    def _raw(self, natural: Array, x: Array, noise: Array) -> Array:
        if x is not self.x:
            return super()._raw(natural, x, noise)
        return (self.slopes @ natural + self.base).reshape(len(x), -1)


class QuadraticTerm(LinearTerm):
    """With e = (natural, 1), the total is ``|root e|^2 / 2 + linear . e``."""

    def __init__(self, term: Term, view: Linear) -> None:
        super().__init__(term, view)
        gram, linear = np.zeros((2, 1))
        for chunk in self.chunks():
            gram, linear = map(np.add, (gram, linear), self.moments(*chunk))
        self.finite, self.cost = bool(np.isfinite(gram).all() and np.isfinite(linear).all()), view.size
        self._set(np.nan_to_num(gram), linear)

    def moments(self, x: Array, noise: Array, count: Array) -> tuple[np.ndarray, np.ndarray]:
        """A chunk's Gram matrix in e, and the gradient and the value of its loss at zero."""
        origin, weights = np.zeros(self.view.size), self.backend.numpy(count)
        losses, gradients = self.derivatives(origin, x, noise, count)
        linear = np.append(weights @ gradients if self.view.portable else gradients, weights @ losses)
        return self._squares(np.append(origin, 0.0), x, noise, count), linear

    def with_moments(self, gram: np.ndarray, linear: np.ndarray) -> "QuadraticTerm":
        """A term whose `total` is that of other rows."""
        new = copy(self)
        new._set(gram, linear)
        return new

    def features(self, run: Run, heed: Array = 1.0) -> Array:
        return self.root[:, :-1] @ self.view.natural(run) + self.root[:, -1]

    def anchored(self, point: np.ndarray) -> Function:
        return self.features

    def gaussian_features(self) -> Array:
        return None

    def total(self, run: Run) -> Array:
        features = self.features(run)
        return features @ features / 2 + self.linear[:-1] @ self.view.natural(run) + self.linear[-1]

    def row_gradients(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        if not self.view.portable:
            return super().row_gradients(point, step)
        jacobian, natural = self.natural_jacobian(point)
        found = [self.derivatives(natural + step @ jacobian, *chunk)[1] @ jacobian.T for chunk in self.chunks()]
        return np.concatenate(found)[: len(self.x)]

    def responses(self, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        if not self.view.portable:
            return super().responses(point, directions)
        moves, found = directions @ self.natural_jacobian(point)[0], list[np.ndarray]()
        change = self.backend.on_numpy(
            self.backend.compile(lambda e, *rest: self._raw(e, *rest) - self._raw(0 * e, *rest))
        )
        for x, noise, count in self.chunks():
            index = (len(found) * len(x) + np.arange(len(x))) % len(moves)
            found.append(count * np.square(change(moves[index], x, noise)).sum(1))
        return np.concatenate(found)[: len(self.x)]

    @cached_property
    def derivatives(self) -> Function:
        """The rows' losses, and their gradients: each row's for a portable view, and otherwise the total's."""
        backend, by_row = self.backend, self.view.portable

        def both(natural: Array, x: Array, noise: Array, count: Array) -> tuple[Array, Array]:
            copies = backend.xp.broadcast_to(natural, (len(x), len(natural))) if by_row else natural
            losses, pull = backend.vjp(
                lambda e: self.objective.loss(self.density(self.view.log_density(e)), x, noise), copies
            )
            return losses, pull(backend.xp.ones_like(count) if by_row else count)

        return backend.on_numpy(backend.compile(both))

    @cached_property
    def _squares(self) -> Function:
        backend, xp = self.backend, self.backend.xp

        def by_rows(_: Array, x: Array, noise: Array, count: Array) -> Array:
            table = (xp.sqrt(count)[:, None, None] * self._table(x, noise)).reshape(-1, self.view.size + 1)
            return table.T @ table

        def features(extended: Array, x: Array, noise: Array, count: Array) -> Array:
            raw = self._raw(extended[:-1], x, noise)
            return xp.sqrt(count)[:, None] * (raw + extended[-1] * backend.stop_gradient(raw))

        if self.view.portable:
            return backend.on_numpy(backend.compile(by_rows))
        columns = gram_columns(backend, features, len(self.x) * max(self.view.size, self.width), keep=False)
        return lambda *args: columns(*args)[0]

    def _set(self, gram: np.ndarray, linear: np.ndarray) -> None:
        linear = linear - np.append(gram[-1, :-1], gram[-1, -1] / 2)
        self.root, self.linear = self.backend.array(square_root(gram)), self.backend.array(linear)
