"""The likelihood of an exponential family that all rows share, from stored statistics."""

from functools import cached_property
from math import prod

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Values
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


class Tabulated(Normalized):
    """A sum over nodes whose statistics are computed once, relative to those of the rows that it is for.

    Attributes
    ----------
    slopes, base : ndarray
        Each node's log term is ``slopes @ (natural - origin) + base``. The densities are on the first axis.
    """

    absorbed = True
    rule: Sum

    def __init__(self, term: ModelTerm, place: int, rule: Sum, statistics: Statistics) -> None:
        super().__init__(term, place, rule, Components())
        self.statistics, table = statistics, self._table(statistics)
        usable = np.fmax(table.max(-1), -table.min(-1)) < HUGE
        self.base = np.where(usable, table[..., -1] + rule.grid.log_weights.T, -np.inf)
        self.slopes = np.ascontiguousarray(table[..., :-1])
        self.slopes[~usable] = 0
        # Only a small table takes less time than its program does to compile.
        small = rule.rows == 1 and self.slopes.size < self.backend.chunk
        arrays = (padded(self.slopes, 0, 1), padded(self.base, -np.inf, 1)) if small else (self.slopes, self.base)
        self._arrays = list(map(self.backend.array, (*arrays, statistics.origin, self.copies)))
        # A product with a stored matrix is far cheaper than the same numbers from the model.
        self.cost, self.expanded_cost = rule.size * (1 + statistics.family.size // 8), statistics.family.size

    @cached_property
    def copies(self) -> np.ndarray:
        return np.array([self.statistics.rows])

    def total(self, run: Run, sample: Sample) -> Array:
        return self._arrays[3] @ self.backend.logsumexp(self.log_terms(run))

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        """The natural parameters, and the mean and the covariance of all the rows' statistics."""
        natural = self.statistics.natural(point)
        shares, means = self._moments(natural)
        centre, size = self.copies @ means / self.copies.sum(), 1 + self.backend.chunk // len(natural)
        slopes, roots = (
            self.slopes.reshape(-1, len(natural)),
            np.sqrt(np.abs(self.copies)[:, None] * shares).reshape(-1, 1),
        )
        between = (means - centre) * np.sqrt(np.abs(self.copies))[:, None]
        covariance = -between.T @ between
        for first in range(0, len(slopes), size):
            scaled = (slopes[first : first + size] - centre) * roots[first : first + size]
            covariance = covariance + scaled.T @ scaled
        return tuple(map(self.backend.feed, (natural, self.copies @ means, np.sign(self.copies.sum()) * covariance)))

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        natural, mean, covariance = expansion
        change = self.statistics.family.natural(run) - natural
        return change @ (mean + covariance @ change / 2)

    def log_terms(self, run: Run) -> Array:
        slopes, base, origin, _ = self._arrays
        return (slopes.reshape(-1, len(origin)) @ (self.statistics.family.natural(run) - origin)).reshape(
            base.shape
        ) + base

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        jacobian, natural = self.statistics.term.natural_jacobian(point)
        return self._by_row(self._moments(natural)[1], sample) @ jacobian.T

    def verify(self, values: Values) -> None:
        """A jump can hide a dependence from the score, which the proof of linearity rests on."""
        change = (
            self.backend.numpy(self.statistics.family.natural(self.term.program.run(values))) - self.statistics.origin
        )
        gaps = (
            self._offsets(values, change) - logsumexp(self.slopes @ change + self.base, 1) + self.rule.over([values])[0]
        )
        if not np.abs(gaps).max() < _TABLE_ERROR:
            raise Failed(Shortcut.REDUCTION, "it differed from the plain model at the answer")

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

    def _offsets(self, values: Values, change: np.ndarray) -> np.ndarray:
        """How far the table puts each row's log density from the model's."""
        statistics, sample = self.statistics, self.term.sample
        plain = self.rule.density.tabulate(
            values, self.block.support.project(np, self.backend.numpy(sample.x))[:, None]
        )
        return (statistics.of_rows(sample) - statistics.mean) @ np.r_[change, 1] - plain[:, 0]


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

    def _offsets(self, values: Values, change: np.ndarray) -> np.ndarray:
        return np.zeros(1)


def normalized(
    term: ModelTerm, place: int, rule: Rule, whole: Rule, statistics: Statistics | None, components: Components
) -> Normalized:
    """`whole` is the rule of the term's own density, and `rule` is that one or one for some incomplete rows."""
    if statistics and isinstance(rule, Sum) and rule.size * statistics.family.size <= MAX_TABLE:
        return (Tabulated if rule is whole else TabulatedPartial)(term, place, rule, statistics)
    if rule is not whole:
        return Partial(term, place, rule, components, whole)
    return (Cumulants if Cumulants.applies(rule) else Normalized)(term, place, rule, components)
