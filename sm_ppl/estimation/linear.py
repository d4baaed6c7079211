"""Terms that are linear in natural parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum, bucket, gram_columns, square_root
from sm_ppl.estimation.pairwise import ByColumn
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.tracing.densities import Natural
from sm_ppl.tracing.program import Run


class LinearTerm(ModelTerm):
    """A term that is linear in natural parameters. Once anchored, its features are as few as they are."""

    def __init__(self, term: ModelTerm, family: Natural) -> None:
        super().__init__(term.run, term.block, term.objective, term.scales, term.sample)
        self.family = family

    @cached_property
    def width(self) -> int:
        """The number of a row's features."""
        if self.objective.quadratic:
            return self.block.width * self.objective.features_per_column
        any_density = replace(self.frozen(None, self.sample), log_density=lambda x: x[:, 0])
        x, noise = self.sample.x, self.sample.noise
        return self.backend.compile(lambda: self.objective.features(any_density, x[:2], noise[:2]))().shape[1]

    def natural_at(self, point: Array) -> Array:
        return self.family.natural(self.program.at(point))

    @cached_property
    def natural_jacobian(self) -> Columns:
        backend = self.backend
        return Columns(backend, lambda point: backend.linearize(self.natural_at, point)[::-1], self.family.size)

    def anchored(self, point: np.ndarray) -> Function:
        natural = self.backend.numpy(self.natural_at(self.backend.array(point)))
        root = self.backend.array(square_root(self.natural_gram(natural, np.zeros(()), self.sample)[0]))
        return lambda run: root @ self.family.natural(run)

    def raw(self, natural: Array, sample: Sample) -> Array:
        """`raw_features` at the natural parameters."""
        return self.objective.features(self.frozen(natural, sample, self.family), sample.x, sample.noise)

    def natural_gram(self, natural: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        """`gram`, in the natural parameters."""
        return self._natural_gram(natural, flat, sample)

    def moments(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """For a quadratic loss: its Gram matrix in (natural, 1), and its gradient and its value at zero."""
        origin = np.zeros(self.family.size)
        value, gradient = self._total(origin, sample)
        return self._extended_gram(np.append(origin, 0.0), sample), np.append(gradient, value)

    def chunks(self, sample: Sample) -> Iterator[Sample]:
        """Pieces of one size, if the family can take them. Padding counts zero."""
        yield sample

    def table(self, sample: Sample) -> Array:
        """A standalone family's Jacobian of `raw`, with its value at zero last: shape (rows, width, size + 1)."""
        backend, xp = self.backend, self.backend.xp
        # With a copy of the parameters for each row, one backward pass serves all rows.
        copies = 0 * sample.x[:, :1] + backend.array(np.zeros(self.family.size))
        raw, pull = backend.vjp(lambda natural: self.raw(natural, sample), copies)
        slopes = backend.vmap(lambda unit: pull(xp.broadcast_to(unit, raw.shape)))(backend.array(np.eye(self.width)))
        return xp.concat([xp.permute_dims(slopes, (1, 0, 2)), raw[..., None]], axis=-1)

    def _natural_losses(self, natural: Array, sample: Sample) -> Array:
        return self.objective.loss(self.frozen(natural, sample, self.family), sample.x, sample.noise)

    @cached_property
    def _total(self) -> Function:
        both = self.backend.value_and_grad(lambda natural, sample: sample.count @ self._natural_losses(natural, sample))
        return self.backend.on_numpy(self.backend.compile(both))

    @cached_property
    def _natural_gram(self) -> Function:
        def features(natural: Array, flat: Array, sample: Sample) -> Array:
            raw = self.raw(natural, sample)
            return self.weighted(self.whitened(raw, sample, (1 - flat) * raw), sample)

        return gram_columns(self.backend, features, self.cost * self.block.width)

    @cached_property
    def _extended_gram(self) -> Function:
        def features(extended: Array, sample: Sample) -> Array:
            raw = self.raw(extended[:-1], sample)
            return self.weighted(raw + extended[-1] * self.backend.stop_gradient(raw), sample)

        columns = gram_columns(self.backend, features, len(self.sample.x) * max(self.family.size, self.width))
        return lambda *args: columns(*args)[0]


class StandaloneTerm(LinearTerm):
    """One whose family takes any rows, each with its own parameters, so that all rows' gradients take one pass.

    Attributes
    ----------
    by_column : ByColumn or None
        The cheaper moments of a pairwise family.
    """

    def __init__(self, term: ModelTerm, family: Natural) -> None:
        super().__init__(term, family)
        structure = family.pairwise if self.objective.by_column else None
        self.by_column = structure and ByColumn(self, family, structure)
        self.cost = len(self.sample.x) * self.width if structure else self.cost

    def raw_features(self, run: Run, sample: Sample) -> Array:
        return self.raw(self.family.natural(run), sample)

    def losses(self, params: Run, sample: Sample) -> Array:
        return self._natural_losses(self.family.natural(params), sample)

    def gram(self, point: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        if not self.by_column:
            return super().gram(point, flat, sample)
        jacobian, natural = self.natural_jacobian(point)
        matrix, squares = self.natural_gram(natural, flat, sample)
        return jacobian @ matrix @ jacobian.T, squares

    def natural_gram(self, natural: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        if not self.by_column:
            return super().natural_gram(natural, flat, sample)
        matrices, squares = zip(
            *(self.by_column.gram(natural, flat, each) for each in self.chunks(sample)), strict=True
        )
        return np.sum(matrices, 0), sum(squares)

    def moments(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        gram, linear = zip(*map(super().moments, self.chunks(sample)), strict=True)
        return np.sum(gram, 0), np.sum(linear, 0)

    def chunks(self, sample: Sample) -> Iterator[Sample]:
        """Their size suits the cache, and is a `bucket`."""
        backend, rows, columns = self.backend, len(sample.x), self.block.width
        cost = self.width * (columns if self.by_column else max(self.family.size, columns))
        size = bucket(-(-rows // -(-rows * cost // backend.chunk)))
        arrays = list(map(backend.numpy, sample[:3]))
        for first in range(0, rows, size):
            index = np.arange(first, first + size)
            x, count, noise = (
                each[first : first + size] if index[-1] < rows else each[index % rows] for each in arrays
            )
            yield Sample(backend.feed(x), backend.feed(count * (index < rows)), backend.feed(noise), {})

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        jacobian, natural = self.natural_jacobian(point)
        found = [self._gradients(natural + step @ jacobian, chunk) for chunk in self.chunks(sample)]
        gradients = np.concatenate(found)[: len(sample.x)]
        return gradients if np.array_equal(jacobian, np.eye(len(natural))) else gradients @ jacobian.T

    def row_curvatures(self, point: np.ndarray, directions: np.ndarray, sample: Sample) -> np.ndarray:
        jacobian, natural = self.natural_jacobian(point)
        moves, found = directions @ jacobian, []
        for number, chunk in enumerate(self.chunks(sample)):
            index = (number * len(chunk.x) + np.arange(len(chunk.x))) % len(moves)
            found.append(self._curvatures(natural, moves[index], chunk))
        return np.concatenate(found)[: len(sample.x)]

    @cached_property
    def _curvatures(self) -> Function:
        def curvatures(natural: Array, moves: Array, sample: Sample) -> Array:
            change = self.raw(moves, sample) - self.raw(0 * natural, sample)
            return self.backend.xp.sum(self.whitened(change, sample, self.raw(natural, sample)) ** 2, axis=1)

        return self.backend.on_numpy(self.backend.compile(curvatures))

    @cached_property
    def _gradients(self) -> Function:
        backend = self.backend

        def by_copies(natural: Array, sample: Sample) -> Array:
            copies = backend.xp.broadcast_to(natural, (len(sample.x), len(natural)))
            return backend.grad(self._natural_losses)(copies, sample)

        return backend.on_numpy(backend.compile(self.by_column.gradients if self.by_column else by_copies))

    @cached_property
    def _extended_gram(self) -> Function:
        def by_rows(_: Array, sample: Sample) -> Array:
            table = self.backend.xp.sqrt(sample.count)[:, None, None] * self.table(sample)
            table = table.reshape(-1, self.family.size + 1)
            return table.T @ table

        if by_column := self.by_column:  # Such a family has no base measure.
            return lambda extended, sample: np.pad(by_column.gram(extended[:-1], np.zeros(()), sample)[0], (0, 1))
        return self.backend.on_numpy(self.backend.compile(by_rows))


class QuadraticTerm(LinearTerm):
    """`plain`, with its rows absorbed. With e = (natural, 1), its total is ``|root e|^2 / 2 + linear . e``."""

    def __init__(self, plain: LinearTerm) -> None:
        super().__init__(plain, plain.family)
        self.plain, self.cost = plain, plain.family.size
        self.absorb(*plain.moments(self.sample))

    def absorb(self, gram: np.ndarray, linear: np.ndarray) -> "QuadraticTerm":
        """Stand for the rows that have these `moments`."""
        self.finite = bool(np.isfinite(gram).all() and np.isfinite(linear).all())
        self._root = square_root(gram if self.finite else np.eye(len(gram)))
        self.root = self.backend.array(self._root)
        self.linear = self.backend.array(linear - np.append(gram[-1, :-1], gram[-1, -1] / 2))
        return self

    def features(self, run: Run, sample: Sample, flat: Array = 0.0) -> Array:
        return self.root[:, :-1] @ self.family.natural(run) + self.root[:, -1]

    def gram(self, point: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        jacobian, natural = self.plain.natural_jacobian(point)
        slopes, features = jacobian @ self._root[:, :-1].T, self._root @ np.append(natural, 1)
        return slopes @ slopes.T, features @ features

    def anchored(self, point: np.ndarray) -> Function:
        return lambda run: self.features(run, self.sample)

    def gaussian_features(self) -> Array:
        return None

    def total(self, params: Run, sample: Sample) -> Array:
        features = self.features(params, sample)
        return features @ features / 2 + self.linear[:-1] @ self.family.natural(params) + self.linear[-1]

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        return self.plain.row_gradients(point, step, sample)

    def row_curvatures(self, point: np.ndarray, directions: np.ndarray, sample: Sample) -> np.ndarray:
        return self.plain.row_curvatures(point, directions, sample)


def has_free_naturals(terms: Sequence[LinearTerm], point: np.ndarray) -> bool:
    """Whether the parameters can move the natural ones in any direction from there."""
    jacobian = np.concatenate([term.natural_jacobian(point)[0] for term in terms], axis=1)
    return bool(Spectrum.of(jacobian.T @ jacobian).nonzero.all())
