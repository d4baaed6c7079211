"""The likelihood of an exponential family that all rows share, from stored statistics."""

from functools import cached_property
from math import prod

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Function, Values
from sm_ppl.backends.linalg import padded
from sm_ppl.densities.base import Context
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.reading import Reader
from sm_ppl.estimation.reduction import MAX_TABLE
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.normalizers.components import Components
from sm_ppl.normalizers.rules import HUGE, Rule, Sum
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.surrogates.cumulants import Cumulants
from sm_ppl.surrogates.normalized import Normalized, Partial
from sm_ppl.tracing.conditional import Conditional, in_chunks
from sm_ppl.tracing.densities import Natural, Shared
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.program import Run

_TABLE_ERROR = 1e-4
"""How far a table may put a row's log likelihood from the model's own. Huge counts lose that much to rounding."""

_NO_MASS = 1e-13


class Statistics:
    """The sufficient statistics of an exponential family that all rows share.

    They are the log density's derivatives at `origin`. A linear score leaves the log density free to hold any function
    of the parameters alone, which is the same at every point, and so cancels.
    """

    def __init__(self, term: LinearTerm, family: Natural, reader: Reader, index: int, values: Values) -> None:
        backend, self.family, self.term = term.backend, family, term
        origin = backend.numpy(family.natural(term.program.run(values)))

        def both(x: Array) -> Array:
            copies = 0 * x[:, :1] + backend.array(origin)
            value, slopes = backend.value_and_grad(lambda natural: family.log_density(natural, x, Context()))(copies)
            return backend.xp.concat([slopes, value[:, None]], axis=1)

        def sums(batch: tuple[Sample, ...], _: int) -> tuple[np.ndarray, float]:
            count = backend.numpy(batch[index].count)
            return count @ self.of_rows(batch[index]), count.sum()

        self.origin, self._both = origin, backend.on_numpy(backend.compile(both))
        self.natural = backend.on_numpy(backend.compile(lambda point: family.natural(term.program.at(point))))
        total, self.rows = reader.fold(sums)
        self.mean = total / self.rows

    @classmethod
    def find(cls, density: Conditional, term: ModelTerm, reader: Reader, index: int, at: Values) -> "Statistics | None":
        if not isinstance(term, LinearTerm) or density.batch_shape:
            return None
        if not term.family.standalone and prod(term.block.row_shape(density.run)) > 1:
            return None
        found = cls(term, term.family if term.family.standalone else Shared(density.run, term.block), reader, index, at)
        return found if np.isfinite(found.mean).all() else None

    def of(self, x: np.ndarray) -> np.ndarray:
        """A row for each point, with its log density at `origin` in the last column."""
        return in_chunks(self.term.backend, self._both, x, self.family.size)

    def of_rows(self, sample: Sample) -> np.ndarray:
        return self.of(self.term.block.support.project(np, self.term.backend.numpy(sample.x)))


class Exponential(Normalized):
    """A sum over nodes whose statistics give its derivatives. They are too many to store, and so are made in chunks."""

    rule: Sum

    def __init__(self, term: ModelTerm, place: int, rule: Sum, statistics: Statistics) -> None:
        super().__init__(term, place, rule, Components())
        self.statistics, self.expanded_cost = statistics, statistics.family.size

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        """The natural parameters, and the mean and the covariance of all the rows' statistics."""
        statistics, nodes = self.statistics, self.rule.grid.points[:, 0]
        shares = self.rule.shares([self.term.program.at(self.backend.array(point)).values])[:, 0]
        nodes, shares = nodes[shares > _NO_MASS], shares[shares > _NO_MASS]
        mean, second = self._moments_about(
            statistics.mean[:-1], lambda some: statistics.of(nodes[some])[:, :-1], shares
        )
        moments = self.copies[0] * mean, self.copies[0] * (second - np.outer(mean, mean))
        return tuple(map(self.backend.feed, (statistics.natural(point), *moments)))

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        natural, mean, covariance = expansion
        change = self.statistics.family.natural(run) - natural
        return change @ (mean + covariance @ change / 2)

    def verify(self, values: Values) -> None:
        """A jump can hide a dependence from the score, which the proof of linearity rests on."""
        natural = self.backend.numpy(self.statistics.family.natural(self.term.program.run(values)))
        if not np.abs(self._errors(values, natural - self.statistics.origin)).max() < _TABLE_ERROR:
            raise Failed(Shortcut.REDUCTION, "it differed from the plain model at the answer")

    def _errors(self, values: Values, change: np.ndarray) -> np.ndarray:
        """In the log densities of the nodes that hold mass, relative to one of them."""
        offsets = self._offsets(values, change, self.rule.grid.points[self.rule.shares([values])[:, 0] > _NO_MASS, 0])
        return offsets - offsets[0]

    def _offsets(self, values: Values, change: np.ndarray, x: np.ndarray) -> np.ndarray:
        """How far the statistics put each point's log density from the model's."""
        statistics, slopes = self.statistics, np.r_[change, 1]
        own = in_chunks(self.backend, lambda some: (statistics.of(some) - statistics.mean) @ slopes, x, len(change))
        return own - self.rule.density.tabulate(values, x[:, None])[:, 0]

    def _moments_about(self, centre: np.ndarray, of_nodes: Function, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The first two, of the statistics that `of_nodes` gives for each slice of the nodes."""
        first, second, size = 0 * centre, np.zeros(2 * centre.shape), 1 + self.backend.chunk // len(centre)
        for start in range(0, len(weights), size):
            roots = np.sqrt(weights[start : start + size])
            scaled = (of_nodes(slice(start, start + size)) - centre) * roots[:, None]
            first, second = first + roots @ scaled, second + scaled.T @ scaled
        return first, second


class Tabulated(Exponential):
    """A sum over nodes whose statistics are computed once, relative to those of the rows that it is for.

    Attributes
    ----------
    slopes, base : ndarray
        Each node's log term is ``slopes @ (natural - origin) + base``. The densities are on the first axis.
    """

    absorbed = True

    def __init__(self, term: ModelTerm, place: int, rule: Sum, statistics: Statistics) -> None:
        super().__init__(term, place, rule, statistics)
        table = self._table(statistics)
        usable = np.fmax(table.max(-1), -table.min(-1)) < HUGE
        self.base = np.where(usable, table[..., -1] + rule.grid.log_weights.T, -np.inf)
        self.slopes = np.ascontiguousarray(table[..., :-1])
        self.slopes[~usable] = 0
        # Only a small table takes less time than its program does to compile.
        small = rule.rows == 1 and self.slopes.size < self.backend.chunk
        arrays = (padded(self.slopes, 0, 1), padded(self.base, -np.inf, 1)) if small else (self.slopes, self.base)
        self._arrays = list(map(self.backend.array, (*arrays, statistics.origin, self.copies)))
        # A product with a stored matrix is far cheaper than the same numbers from the model.
        self.cost = rule.size * (1 + statistics.family.size // 8)

    @cached_property
    def copies(self) -> np.ndarray:
        return np.array([self.statistics.rows])

    def total(self, run: Run, sample: Sample) -> Array:
        return self._arrays[3] @ self.backend.logsumexp(self.log_terms(run))

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        natural = self.statistics.natural(point)
        shares, means = self._moments(natural)
        centre, copies = self.copies @ means / self.copies.sum(), np.abs(self.copies)[:, None]
        slopes, between = self.slopes.reshape(-1, len(natural)), (means - centre) * np.sqrt(copies)
        covariance = self._moments_about(centre, lambda some: slopes[some], (copies * shares).ravel())[1]
        covariance = np.sign(self.copies.sum()) * (covariance - between.T @ between)
        return tuple(map(self.backend.feed, (natural, self.copies @ means, covariance)))

    def log_terms(self, run: Run) -> Array:
        slopes, base, origin, _ = self._arrays
        return (slopes.reshape(-1, len(origin)) @ (self.statistics.family.natural(run) - origin)).reshape(
            base.shape
        ) + base

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        jacobian, natural = self.statistics.term.natural_jacobian(point)
        return self._by_row(self._moments(natural)[1], sample) @ jacobian.T

    def _moments(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes' shares of each density's mass, and its mean statistics."""
        shares = softmax(self.slopes @ (natural - self.statistics.origin) + self.base, 1)
        return shares, (shares[:, None] @ self.slopes)[:, 0]

    def _table(self, statistics: Statistics) -> np.ndarray:
        table = statistics.of(self.rule.grid.points[:, 0])
        table -= statistics.mean
        return table[None]

    def _by_row(self, means: np.ndarray, sample: Sample) -> np.ndarray:
        return means - (self.statistics.of_rows(sample) - self.statistics.mean)[:, :-1]

    def _errors(self, values: Values, change: np.ndarray) -> np.ndarray:
        """In each row's log likelihood."""
        rows = self.block.support.project(np, self.backend.numpy(self.term.sample.x))
        return self._offsets(values, change, rows) - self._error_in_mass(values, change)

    def _error_in_mass(self, values: Values, change: np.ndarray) -> np.ndarray:
        return logsumexp(self.slopes @ change + self.base, 1) - self.rule.over([values])[0]


class TabulatedPartial(Tabulated):
    """The same for incomplete rows, each of which has its own nodes."""

    @cached_property
    def copies(self) -> np.ndarray:
        return -np.bincount(self._density.slots, self.backend.numpy(self.term.sample.count))[: self.rule.rows]

    def losses(self, run: Run, sample: Sample) -> Array:
        return -self.backend.xp.concat([self.backend.logsumexp(self.log_terms(run)), self.backend.array([0.0])])[
            self._density.slots
        ]

    @property
    def _density(self) -> Incomplete:
        return self.rule.density  # type: ignore[return-value]

    def _table(self, statistics: Statistics) -> np.ndarray:
        nodes, density = self.rule.grid.points, self._density
        nodes = np.broadcast_to(nodes, (len(nodes), self.rule.rows, nodes.shape[2]))
        rows, extra = self.backend.on_numpy(self.backend.compile(density.completed))(nodes.copy())
        table = statistics.of(rows.swapaxes(0, 1).reshape(-1, self.block.width)).reshape(self.rule.rows, len(nodes), -1)
        table -= statistics.of(density.own)[:, None]
        table[..., -1] += extra.T
        return table

    def _by_row(self, means: np.ndarray, sample: Sample) -> np.ndarray:
        return -np.r_[means, 0 * means[:1]][self._density.slots]

    def _errors(self, values: Values, change: np.ndarray) -> np.ndarray:
        return self._error_in_mass(values, change)


def normalized(
    term: ModelTerm, place: int, rule: Rule, whole: Rule, statistics: Statistics | None, components: Components
) -> Normalized:
    """`whole` is the rule of the term's own density, and `rule` is that one or one for some incomplete rows."""
    if statistics and isinstance(rule, Sum) and rule.size * statistics.family.size <= MAX_TABLE:
        return (Tabulated if rule is whole else TabulatedPartial)(term, place, rule, statistics)
    if rule is not whole:
        return Partial(term, place, rule, components, whole)
    if statistics and isinstance(rule, Sum) and statistics.rows == term.rows:
        return Exponential(term, place, rule, statistics)
    return (Cumulants if Cumulants.applies(rule) else Normalized)(term, place, rule, components)
