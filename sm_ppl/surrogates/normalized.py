"""One block's negative log likelihood, given a rule for its normalizer."""

from functools import cached_property
from math import prod

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Function, Values
from sm_ppl.backends.linalg import CHUNK, Columns
from sm_ppl.densities.base import Context
from sm_ppl.estimation.reading import Reader
from sm_ppl.estimation.reduction import MAX_TABLE, LinearTerm
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.normalizers.rules import HUGE, ClosedForm, Rule, Sum
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.conditional import Conditional, in_chunks
from sm_ppl.tracing.densities import Natural, Shared
from sm_ppl.tracing.program import Run

_TABLE_ERROR = 1e-4
"""How far a table may put a row's log likelihood from the model's own. Huge counts lose that much to rounding."""


class Normalized:
    """A term's rows under the likelihood.

    Attributes
    ----------
    cost : int
        About how many numbers one evaluation holds.
    expanded_cost : int
        The same for `expanded`.
    absorbed : bool
        Whether `total` stands for all the rows, whichever batch it is given.
    """

    absorbed = False

    def __init__(self, term: ModelTerm, rule: Rule) -> None:
        self.term, self.rule, self.backend, self.block = term, rule, term.backend, term.block
        self.cost = self.expanded_cost = (rule.size + len(term.sample.x)) * term.block.width

    def losses(self, run: Run, sample: Sample) -> Array:
        """Each row's negative log likelihood."""
        x = self.block.support.project(self.backend.xp, sample.x)
        if isinstance(self.rule, ClosedForm):
            return self.rule.of(run) - self.block.log_density(run)(x)
        density = self.rule.density.at(run.values)
        log_normalizer = self.rule.log_normalizer(density)
        # Where log densities are so large that their differences round to zero, a search must not find a peak.
        rounding = 1e-15 * self.backend.xp.abs(self.backend.stop_gradient(log_normalizer))
        return log_normalizer - density.log_density(x) + rounding

    def total(self, run: Run, sample: Sample) -> Array:
        return self.backend.xp.sum(sample.count * self.losses(run, sample))

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        """What `expanded` needs of a point."""
        return ()

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        """`total` of the held rows, or anything cheaper with the same two derivatives at the point."""
        return self.total(run, self.term.sample)

    def log_terms(self, run: Run) -> Array:
        """As `Sum.log_terms`, up to a constant for each density."""
        assert isinstance(self.rule, Sum)
        return self.rule.log_terms(self.rule.density.at(run.values))

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        return self._jacobian(point, sample)[0].T

    def verify(self, values: Values) -> None:
        """Confirm any shortcut of its own."""

    @cached_property
    def row_losses(self) -> Function:
        return self.backend.on_numpy(self.backend.compile(self._losses_at))

    @cached_property
    def _jacobian(self) -> Columns:
        def linearized(point: Array, sample: Sample) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self._losses_at(p, sample), point)[::-1]

        return Columns(self.backend, linearized, self.cost)

    def _losses_at(self, point: Array, sample: Sample) -> Array:
        return self.losses(self.term.at(point, sample), sample)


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
        return in_chunks(self._both, x, self.family.size)

    def of_rows(self, sample: Sample) -> np.ndarray:
        return self.of(self.term.block.support.project(np, self.term.backend.numpy(sample.x)))


class Tabulated(Normalized):
    """A sum over nodes whose statistics are computed once."""

    absorbed = True
    rule: Sum

    def __init__(self, term: ModelTerm, rule: Sum, statistics: Statistics) -> None:
        super().__init__(term, rule)
        self.statistics, table = statistics, statistics.of(rule.grid.points[:, 0]) - statistics.mean
        usable = (np.abs(table) < HUGE).all(1)
        self.slopes = np.where(usable[:, None], table[:, :-1], 0)
        self.base = np.where(usable, table[:, -1] + rule.grid.log_weights[:, 0], -np.inf)
        self._arrays = list(map(self.backend.array, (self.slopes, self.base, statistics.origin, [statistics.rows])))
        # A product with a stored matrix is far cheaper than the same numbers from the model.
        self.cost, self.expanded_cost = rule.size * (1 + statistics.family.size // 8), statistics.family.size

    def total(self, run: Run, sample: Sample) -> Array:
        return self._arrays[3][0] * self.backend.logsumexp(self.log_terms(run))[0]

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        """The natural parameters, and the mean and the covariance of all the rows' statistics."""
        natural = self.statistics.natural(point)
        shares = softmax(self.slopes @ (natural - self.statistics.origin) + self.base)
        mean, covariance, size = shares @ self.slopes, 0.0, 1 + CHUNK // len(natural)
        for first in range(0, len(shares), size):
            scaled = (self.slopes[first : first + size] - mean) * np.sqrt(shares[first : first + size, None])
            covariance = covariance + scaled.T @ scaled
        return tuple(map(self.backend.feed, (natural, self.statistics.rows * mean, self.statistics.rows * covariance)))

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        natural, mean, covariance = expansion
        change = self.statistics.family.natural(run) - natural
        return change @ (mean + covariance @ change / 2)

    def log_terms(self, run: Run) -> Array:
        slopes, base, origin, _ = self._arrays
        return (slopes @ (self.statistics.family.natural(run) - origin) + base)[None]

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        jacobian, natural = self.statistics.term.natural_jacobian(point)
        expected = softmax(self.slopes @ (natural - self.statistics.origin) + self.base) @ self.slopes
        return (expected - (self.statistics.of_rows(sample) - self.statistics.mean)[:, :-1]) @ jacobian.T

    def verify(self, values: Values) -> None:
        """A jump can hide a dependence from the score, which the proof of linearity rests on."""
        statistics, density, sample = self.statistics, self.rule.density, self.term.sample
        change = self.backend.numpy(statistics.family.natural(self.term.program.run(values))) - statistics.origin
        fast = (statistics.of_rows(sample) - statistics.mean) @ np.r_[change, 1]
        plain = density.tabulate(values, self.block.support.project(np, self.backend.numpy(sample.x))[:, None])[:, 0]
        gaps = fast - logsumexp(self.slopes @ change + self.base) - plain + self.rule.over([values])[0]
        if not np.abs(gaps).max() < _TABLE_ERROR:
            raise Failed(Shortcut.REDUCTION, "it differed from the plain model at the answer")


def normalized(term: ModelTerm, rule: Rule, statistics: Statistics | None) -> Normalized:
    if statistics and isinstance(rule, Sum) and rule.size * statistics.family.size <= MAX_TABLE:
        return Tabulated(term, rule, statistics)
    return Normalized(term, rule)
