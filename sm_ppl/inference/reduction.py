"""Reducing the data of an exponential family once, so that later steps do not depend on its rows."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.inference.linalg import BUDGET, Columns, gram_columns, square_root
from sm_ppl.inference.terms import Term
from sm_ppl.models.linear import Declared, InValues, Linear
from sm_ppl.models.program import Run


def reduce_term(term: Term, run: Run, features: Function) -> Term:
    """The fastest equivalent of `term`. ``features(values, x)`` gives its raw features."""
    view = Declared.find(run, term.block) or _find_linear(term, run, features)
    if view is None:
        return term
    if not term.objective.quadratic:
        return LinearTerm(term, view)
    reduced = QuadraticTerm(term, view)
    return reduced if reduced.finite else term


@np.errstate(all="ignore")
def _find_linear(term: Term, run: Run, features: Function) -> InValues | None:
    """Test linearity on values of both signs and of very different sizes."""
    view, x = InValues(run, term.block), term.backend.numpy(term.x)
    a, b = np.random.default_rng(0).normal(size=(2, view.size))
    with suppress(ScoreMatchingError), run.program.explaining("Values outside the constraints"):
        zero, first, second, mixed = (features(values, x) for values in (0 * a, a, b, 0.01 * b - 1000 * a))
        expected = zero + 0.01 * (second - zero) - 1000 * (first - zero)
        size = np.abs(expected).mean(0) + 1000 * np.abs(zero)
        if (
            np.isfinite(expected).all()
            and (np.abs(mixed - expected) <= 1e-10 * (size + np.abs(expected))).all()
        ):
            return view
    return None


class LinearTerm(Term):
    """A term that is linear in natural parameters. Once anchored, its features are as few as they are."""

    def __init__(self, term: Term, view: Linear) -> None:
        vars(self).update(vars(term))
        self.view = view

    def anchored(self, point: np.ndarray) -> Function:
        natural = self.backend.numpy(self.view.natural(self.program.at(self.backend.array(point))))
        root = self.backend.array(square_root(self.gram(natural)[:-1, :-1]))
        return lambda run: root @ self.view.natural(run)

    def gram(self, natural: np.ndarray) -> np.ndarray:
        """The Gram matrix of the features' Jacobian, with the features themselves as a last column."""
        backend, total = self.backend, 0.0

        def features(extended: Array, x: Array, noise: Array, count: Array) -> Array:
            density = self.density(self.view.log_density(extended[:-1]))
            raw = self.objective.features(density, x, noise)
            at = backend.stop_gradient(raw)
            return backend.xp.sqrt(count)[:, None] * self.objective.whiten(
                density, x, raw + extended[-1] * at, at
            )

        columns = gram_columns(backend, features, self.chunk_size * self.row_cost, keep=False)
        for chunk in self.chunks():
            total = total + columns(np.append(natural, 0.0), *chunk)[0]
        return total  # type: ignore[return-value]

    @property
    def row_cost(self) -> int:
        return max(self.view.size, self.block.width) * (1 if self.objective.quadratic else self.block.width)

    @property
    def chunk_size(self) -> int:
        if not isinstance(self.view, Declared):
            return len(self.x)
        return -(-len(self.x) // -(-len(self.x) * self.row_cost * self.block.width // BUDGET))

    def chunks(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Chunks of one size, so that they share a compilation. The rows that fill the last count zero."""
        x, noise, count = map(self.backend.numpy, (self.x, self.noise, self.count))
        for first in range(0, len(x), self.chunk_size):
            index = np.arange(first, first + self.chunk_size)
            yield x[index % len(x)], noise[index % len(x)], count[index % len(x)] * (index < len(x))


class QuadraticTerm(LinearTerm):
    """With e = (natural, 1), the total is ``|root e|^2 / 2 + linear . e``."""

    def __init__(self, term: Term, view: Linear) -> None:
        super().__init__(term, view)
        origin, linear = np.zeros(view.size), np.zeros(view.size + 1)
        gram = self.gram(origin)
        for x, noise, count in self.chunks():
            losses, gradients = self._derivatives(origin, x, noise, count)
            linear += np.append(count @ gradients if gradients.ndim > 1 else gradients, count @ losses)
        linear -= np.append(gram[-1, :-1], gram[-1, -1] / 2)
        self.finite = bool(np.isfinite(gram).all() and np.isfinite(linear).all())
        self.root, self.linear = (
            self.backend.array(square_root(np.nan_to_num(gram))),
            self.backend.array(linear),
        )
        self.cost = view.size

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
        if not isinstance(self.view, Declared):
            return super().row_gradients(point, step)

        def linearized(point: Array) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self.view.natural(self.program.at(p)), point)[::-1]

        jacobian, natural = Columns(self.backend, linearized, self.cost)(point)
        found = [
            self._derivatives(natural + step @ jacobian, *chunk)[1] @ jacobian.T for chunk in self.chunks()
        ]
        return np.concatenate(found)[: len(self.x)]

    @cached_property
    def _derivatives(self) -> Function:
        """The rows' losses, and their gradients: each row's for a declared family, and otherwise the total's."""
        backend, by_row = self.backend, isinstance(self.view, Declared)

        def both(natural: Array, x: Array, noise: Array, count: Array) -> tuple[Array, Array]:
            # With a copy of the parameters for each row, one backward pass gives all the rows' gradients.
            copies = backend.xp.broadcast_to(natural, (len(x), len(natural))) if by_row else natural
            losses, pull = backend.vjp(
                lambda e: self.objective.loss(self.density(self.view.log_density(e)), x, noise), copies
            )
            return losses, pull(backend.xp.ones_like(count) if by_row else count)

        return backend.on_numpy(backend.compile(both))
