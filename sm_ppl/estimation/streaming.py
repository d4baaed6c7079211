"""The minimum and its sandwich over all the rows of a stream, from a pilot's answer on a sample of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import BUDGET, CHUNK, Columns, symmetric
from sm_ppl.data.streams import Stream
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.reduction import QuadraticTerm
from sm_ppl.estimation.terms import Term
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.validation import require_valid_rows

_ALIGNMENT = 48
"""Chunks are a multiple of this, so that they divide among devices."""


class Passes:
    """Sums over a stream's rows, for a program that is bound to a sample of them.

    Parameters
    ----------
    names : list of str
        The arguments that the stream's columns fill.
    """

    def __init__(self, program: Program, stream: Stream, names: list[str]) -> None:
        self.program, self.stream, self.names, self.backend = program, stream, names, program.backend
        self.terms: list[Term] = []
        self._checked: set[str] = set()

    def average(self, block: Block) -> Function:
        """As `Support.scales` takes it."""

        def average(function: Function) -> np.ndarray:
            def sums(x: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, Any]:
                return function(x[count > 0]).sum(0), np.count_nonzero(count)

            total, rows = self._over_rows(block, sums, 48_000)
            return total / rows

        return average

    def value_and_grad(self, point: np.ndarray) -> tuple[Any, np.ndarray]:
        if self._reduced:
            return self._reduced[0](point)
        value, gradient = self._over_arguments(self._compiled[0], point)
        return value, gradient

    def hessian(self, point: np.ndarray) -> np.ndarray:
        if self._reduced:
            return symmetric(self._reduced[1](point)[0])
        return symmetric(self._over_arguments(lambda *args: self._compiled[1](*args)[:1], point)[0])

    def meat(self, point: np.ndarray) -> np.ndarray:
        """The sum of the outer products of the rows' gradients."""
        if not self._reduced:
            return self._over_arguments(self._compiled[2], point)[0]
        term = self._reduced[2]
        jacobian, natural = term.natural_jacobian(point)

        def squares(x: np.ndarray, count: np.ndarray) -> tuple[np.ndarray]:
            gradients = term.derivatives(natural, *self._spread(x, x[:, :0], count))[1]
            return (gradients.T * count @ gradients,)

        return jacobian @ self._over_rows(term.block, squares, self._size(term.cost))[0] @ jacobian.T

    @cached_property
    def _reduced(self) -> tuple[Function, Function, QuadraticTerm] | None:
        """For an exponential family one pass gives the whole loss, as a quadratic in its natural parameters."""
        term, backend = self.terms[0], self.backend
        if len(self.terms) > 1 or not isinstance(term, QuadraticTerm) or not term.view.portable:
            return None
        sums = self._over_rows(
            term.block, lambda x, n: term.moments(*self._spread(x, x[:, :0], n)), self._size(term.cost)
        )
        whole = term.with_moments(*sums)

        def total(point: Array) -> Array:
            return whole.total(self.program.at(point))

        curvature = Columns(backend, lambda point: backend.vjp(backend.grad(total), point)[::-1], term.cost)
        return backend.on_numpy(backend.compile(backend.value_and_grad(total))), curvature, term

    @cached_property
    def _compiled(self) -> tuple[Function, Function, Function]:
        backend, xp = self.backend, self.backend.xp

        def parts(point: Array, columns: tuple[Array, ...]) -> Iterator[tuple[Array, Array]]:
            run = self._run(point, columns)
            for term in self.terms:
                chunk = Term(run, term.block, term.objective, term.scales, None)
                yield chunk.count, chunk.losses(run)

        def total(point: Array, counts: Array, *columns: Array) -> Array:
            return sum(xp.sum(counts * count * losses) for count, losses in parts(point, columns))

        def row(point: Array, *columns: Array) -> Array:
            return sum(
                xp.sum(xp.sqrt(count) * losses) for count, losses in parts(point, tuple(a[None] for a in columns))
            )

        def meat(point: Array, counts: Array, *columns: Array) -> tuple[Array]:
            gradients = backend.vmap(lambda *values: backend.grad(row)(point, *values))(*columns)
            return (gradients.T * counts @ gradients,)

        def linearized(point: Array, *rest: Array) -> tuple[Function, Array]:
            return backend.vjp(lambda p: backend.grad(total)(p, *rest), point)[::-1]

        both, squares = (backend.on_numpy(backend.compile(each)) for each in (backend.value_and_grad(total), meat))
        return both, Columns(backend, linearized, BUDGET // 4), squares

    def _size(self, cost: int) -> int:
        width = max(term.block.width for term in self.terms)
        return _ALIGNMENT * max(1, min(CHUNK // (width * max(cost, width)), 48_000) // _ALIGNMENT)

    def _run(self, point: Array, columns: Any) -> Run:
        return self.program.with_arrays(dict(zip(self.names, columns, strict=True))).at(point)

    def _spread(self, *arrays: np.ndarray) -> list[Array]:
        return [self.backend.spread(array, self.stream.like) for array in arrays]

    def _over_arguments(self, function: Function, point: np.ndarray) -> list[np.ndarray]:
        def chunk(columns: list[np.ndarray], counts: np.ndarray, first: int) -> Any:
            return function(point, *self._spread(counts, *map(_widened, columns)))

        return self.stream.total(chunk, self._size(len(point)))

    def _over_rows(self, block: Block, function: Function, size: int) -> list[np.ndarray]:
        """Sum ``function(x, count)``. The first pass over a block also checks its rows."""
        backend, start = self.backend, self.backend.array(self.program.start)
        read = backend.on_numpy(backend.compile(lambda *columns: tuple(block.rows(self._run(start, columns)))))
        checked, self._checked = block.label in self._checked, self._checked | {block.label}

        def chunk(columns: list[np.ndarray], counts: np.ndarray, first: int) -> Any:
            columns = list(map(_widened, columns))
            x, count = read(*columns)
            if not checked and not (np.isfinite(x).all() and block.support.contains(backend, x)[count > 0].all()):
                try:
                    require_valid_rows(self._run(start, columns), block)
                except ScoreMatchingError as error:
                    raise ScoreMatchingError(f"Counting from row {first}: {error}") from None
            return function(x, count * counts)

        return self.stream.total(chunk, size)


def _widened(column: np.ndarray) -> np.ndarray:
    return column.astype({"f": float, "O": float, "b": bool}.get(column.dtype.kind, np.int64), copy=False)
