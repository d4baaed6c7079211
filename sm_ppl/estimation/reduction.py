"""Reducing the data of an exponential family once, so that later steps do not run the model on its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from sm_ppl.backends import Array, Function, Unsupported
from sm_ppl.backends.linalg import BUDGET, CHUNK, Columns, Spectrum, gram_columns, square_root
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.shortcuts import Shortcut
from sm_ppl.tracing.densities import Declared, InValues, Natural, Shared
from sm_ppl.tracing.fields import Nodes
from sm_ppl.tracing.program import Run

MAX_TABLE = 60_000_000
"""The most numbers in a stored table of statistics: 480 MB."""


def linear_terms(terms: Sequence[ModelTerm]) -> list[ModelTerm]:
    """Each term, as a `LinearTerm` if it is proved to be one."""
    return [LinearTerm(term, family) if (family := _exponential_family(term)) else term for term in terms]


def reduce_terms(terms: Sequence[ModelTerm], long: bool) -> list[ModelTerm]:
    """The fastest equivalent of each of `linear_terms`. On `long` data a term can absorb its rows only if all do."""
    absorb = not long or all(isinstance(term, LinearTerm) and term.objective.quadratic for term in terms)

    def reduced(term: LinearTerm) -> ModelTerm:
        family = term.family
        # Passes over parameters cost less than setting up passes over rows, until both are many.
        if not family.standalone and term.cost * family.size > BUDGET / 4:
            family = Shared.find(term.run, term.block) or family
        if term.objective.quadratic and absorb:
            quadratic = QuadraticTerm(term, family)
            return (
                quadratic
                if quadratic.finite
                else ModelTerm(term.run, term.block, term.objective, term.scales, term.sample)
            )
        small = term.objective.discrete and len(term.sample.x) * term.width * family.size <= MAX_TABLE
        if small and isinstance(term.block, Nodes):
            return MergedTerm(term, family)
        if term.objective.discrete and family.standalone and not long:
            return (TabulatedTerm if small else LinearTerm)(term, family)
        return LinearTerm(term, family)

    return [reduced(term) if isinstance(term, LinearTerm) else term for term in terms]


def _exponential_family(term: ModelTerm) -> Natural | None:
    """The term's density in parameters that its features are proved to be linear in, if there are any."""
    backend, run, sample = term.backend, term.run, term.sample
    if not backend.plan.allows(Shortcut.REDUCTION) or term.block.moves:
        return None
    family, subject = InValues(run, term.block), f"{Shortcut.REDUCTION}, for {term.block.label.lower()}"

    def log_density(values: Array) -> Array:
        return term.frozen(values, sample, family).log_density(sample.x)

    def features(values: Array) -> Array:
        return term.objective.features(term.frozen(values, sample, family), sample.x, sample.noise)

    try:
        if declared := Declared.find(run, term.block):
            backend.plan.note(subject, "its statistics are proved to read no parameter")
            return declared
        # The first proof is the cheaper. The second allows for a term in the parameters alone.
        natural = family.natural(run)
        if (
            not (term.density.has_values and backend.has_degree(log_density, natural, 1))
            and backend.degree(features, natural) > 1
        ):
            raise Unsupported("its operations do not show its score to be linear in the parameters")
    except Unsupported as reason:
        backend.plan.note(subject, f"not taken, because {reason}")
        return None
    backend.plan.note(subject, "its score is proved to be linear in the parameters")
    return family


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
        backend, sample = self.backend, self.sample

        def features(natural: Array) -> Array:
            raw = self._raw(natural, sample)
            return self.weighted(self.whitened(raw, sample, raw), sample)

        natural = backend.numpy(self.natural_at(backend.array(point)))
        root = backend.array(square_root(gram_columns(backend, features, self.cost * self.block.width)(natural)[0]))
        return lambda run: root @ self.family.natural(run)

    def chunks(self, sample: Sample) -> Iterator[Sample]:
        """Pieces of one size that stay in the cache, if the family can take them. Padding counts zero."""
        if not self.family.standalone:
            yield sample
            return
        x, count, noise = map(self.backend.numpy, sample[:3])
        pieces = -(-len(x) * self.width * max(self.family.size, self.block.width) // CHUNK)
        size = -(-len(x) // min(pieces, len(x)))
        for first in range(0, len(x), size):
            index = np.arange(first, first + size)
            rows, feed = index % len(x), self.backend.feed
            yield Sample(feed(x[rows]), feed(count[rows] * (index < len(x))), feed(noise[rows]), {})

    def _raw(self, natural: Array, sample: Sample) -> Array:
        return self.objective.features(self.frozen(natural, sample, self.family), sample.x, sample.noise)

    def _table(self, sample: Sample) -> Array:
        """The features' Jacobian, with their value at zero as a last column: shape (rows, width, size + 1)."""
        backend, xp = self.backend, self.backend.xp
        # With a copy of the parameters for each row, one backward pass serves all rows.
        copies = 0 * sample.x[:, :1] + backend.array(np.zeros(self.family.size))
        raw, pull = backend.vjp(lambda natural: self._raw(natural, sample), copies)
        slopes = backend.vmap(lambda unit: pull(xp.broadcast_to(unit, raw.shape)))(backend.array(np.eye(self.width)))
        return xp.concat([xp.permute_dims(slopes, (1, 0, 2)), raw[..., None]], axis=-1)


class TabulatedTerm(LinearTerm):
    """A single batch of discrete data, whose log-ratios are a stored matrix times the natural parameters."""

    def __init__(self, term: ModelTerm, family: Natural) -> None:
        super().__init__(term, family)
        table = self._tabulated(LinearTerm(term, family)).reshape(-1, family.size + 1)
        self.slopes = self.backend.array(np.ascontiguousarray(table[:, :-1]))
        self.base, self.cost = self.backend.array(table[:, -1].copy()), len(table)

    def raw_features(self, run: Run, sample: Sample) -> Array:
        return self._raw(self.family.natural(run), sample)

    def losses(self, params: Run, sample: Sample) -> Array:
        return self.objective.outer(self.frozen(None, sample), sample.x, self.raw_features(params, sample))

    def _raw(self, natural: Array, sample: Sample) -> Array:
        return (self.slopes @ natural + self.base).reshape(len(sample.x), -1)

    def _tabulated(self, plain: LinearTerm) -> np.ndarray:
        """As `_table`, for the rows of `sample`."""
        tabulate = self.backend.on_numpy(self.backend.compile(plain._table))
        return np.concatenate([tabulate(chunk) for chunk in self.chunks(self.sample)])[: len(self.sample.x)]


class MergedTerm(TabulatedTerm):
    """The nodes of a field, of which those with the same value and the same log-ratios are one row of `sample`."""

    def total(self, params: Run, sample: Sample) -> Array:
        return super().total(params, self.sample)

    def features(self, run: Run, sample: Sample, flat: Array = 0.0) -> Array:
        return super().features(run, self.sample, flat)

    def row_losses(self, run: Run) -> np.ndarray:
        return super().row_losses(run)[self._owners]

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        return super().row_gradients(point, step, self.sample).take(self._owners, 0)

    def _tabulated(self, plain: LinearTerm) -> np.ndarray:
        backend, size = self.backend, self.family.size
        raw, x = backend.on_numpy(backend.compile(plain._raw)), backend.numpy(self.sample.x)
        base = raw(np.zeros(size), self.sample)
        columns = [*(raw(unit, self.sample) - base for unit in np.eye(size)), base]
        hashes = pd.util.hash_pandas_object(pd.DataFrame(np.concatenate([*columns, x], 1), copy=False), index=False)
        self._owners, distinct = pd.factorize(hashes)
        examples = np.empty(len(distinct), int)
        examples[self._owners] = np.arange(len(x))
        count = np.bincount(self._owners, backend.numpy(self.sample.count))
        self.sample = Sample(backend.array(x[examples]), backend.array(count), self.sample.noise[: len(count)], {})
        return np.stack([each[examples] for each in columns], -1)


class QuadraticTerm(LinearTerm):
    """A term that has absorbed its rows. With e = (natural, 1), its total is ``|root e|^2 / 2 + linear . e``."""

    def __init__(self, term: ModelTerm, family: Natural) -> None:
        super().__init__(term, family)
        self.cost = family.size
        self.absorb(*self.moments(self.sample))

    def moments(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """A batch's Gram matrix in e, and the gradient and the value of its loss at zero."""
        origin, (gram, linear) = np.zeros(self.family.size), np.zeros((2, 1))
        for chunk in self.chunks(sample):
            count = self.backend.numpy(chunk.count)
            losses, gradients = self._derivatives(origin, chunk)
            linear = linear + np.append(count @ gradients if self.family.standalone else gradients, count @ losses)
            gram = gram + self._gram(np.append(origin, 0.0), chunk)
        return gram, linear

    def absorb(self, gram: np.ndarray, linear: np.ndarray) -> "QuadraticTerm":
        """Stand for the rows that have these `moments`."""
        self.finite = bool(np.isfinite(gram).all() and np.isfinite(linear).all())
        self.root = self.backend.array(square_root(gram if self.finite else np.eye(len(gram))))
        self.linear = self.backend.array(linear - np.append(gram[-1, :-1], gram[-1, -1] / 2))
        return self

    def features(self, run: Run, sample: Sample, flat: Array = 0.0) -> Array:
        return self.root[:, :-1] @ self.family.natural(run) + self.root[:, -1]

    def anchored(self, point: np.ndarray) -> Function:
        return lambda run: self.features(run, self.sample)

    def gaussian_features(self) -> Array:
        return None

    def total(self, params: Run, sample: Sample) -> Array:
        features = self.features(params, sample)
        return features @ features / 2 + self.linear[:-1] @ self.family.natural(params) + self.linear[-1]

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        if not self.family.standalone:
            return super().row_gradients(point, step, sample)
        jacobian, natural = self.natural_jacobian(point)
        found = [self._derivatives(natural + step @ jacobian, chunk)[1] @ jacobian.T for chunk in self.chunks(sample)]
        return np.concatenate(found)[: len(sample.x)]

    def row_curvatures(self, point: np.ndarray, directions: np.ndarray, sample: Sample) -> np.ndarray:
        if not self.family.standalone:
            return super().row_curvatures(point, directions, sample)
        moves, found = directions @ self.natural_jacobian(point)[0], []
        for number, chunk in enumerate(self.chunks(sample)):
            index = (number * len(chunk.x) + np.arange(len(chunk.x))) % len(moves)
            found.append(np.square(self._change(moves[index], chunk)).sum(1))
        return np.concatenate(found)[: len(sample.x)]

    @cached_property
    def _change(self) -> Function:
        return self.backend.on_numpy(
            self.backend.compile(lambda move, sample: self._raw(move, sample) - self._raw(0 * move, sample))
        )

    @cached_property
    def _derivatives(self) -> Function:
        """The rows' losses, and their gradients: each row's for a standalone family, and otherwise the total's."""
        backend, by_row = self.backend, self.family.standalone

        def both(natural: Array, sample: Sample) -> tuple[Array, Array]:
            copies = backend.xp.broadcast_to(natural, (len(sample.x), len(natural))) if by_row else natural
            losses, pull = backend.vjp(
                lambda each: self.objective.loss(self.frozen(each, sample, self.family), sample.x, sample.noise), copies
            )
            return losses, pull(backend.xp.ones_like(losses) if by_row else sample.count)

        return backend.on_numpy(backend.compile(both))

    @cached_property
    def _gram(self) -> Function:
        backend, xp = self.backend, self.backend.xp

        def by_rows(_: Array, sample: Sample) -> Array:
            table = (xp.sqrt(sample.count)[:, None, None] * self._table(sample)).reshape(-1, self.family.size + 1)
            return table.T @ table

        def features(extended: Array, sample: Sample) -> Array:
            raw = self._raw(extended[:-1], sample)
            return self.weighted(raw + extended[-1] * backend.stop_gradient(raw), sample)

        if self.family.standalone:
            return backend.on_numpy(backend.compile(by_rows))
        columns = gram_columns(backend, features, len(self.sample.x) * max(self.family.size, self.width))
        return lambda *args: columns(*args)[0]


def has_free_naturals(terms: Sequence[LinearTerm], point: np.ndarray) -> bool:
    """Whether the parameters can move the natural ones in any direction from there."""
    jacobian = np.concatenate([term.natural_jacobian(point)[0] for term in terms], axis=1)
    return bool(Spectrum.of(jacobian.T @ jacobian).nonzero.all())
