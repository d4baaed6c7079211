"""The likelihood of a regression around a point, from the cumulants of each row's statistics.

Those are the derivatives of a row's log Z in its natural parameters, so the model's own derivatives need no nodes.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy.linalg import lu
from scipy.special import softmax

from sm_ppl.backends import Array, Function, Unsupported, Values
from sm_ppl.backends.linalg import Columns, Spectrum, padded
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.normalizers.components import Components
from sm_ppl.normalizers.quadrature import Compact
from sm_ppl.normalizers.rules import Rule, Sum
from sm_ppl.shortcuts import Shortcut
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.normalized import Normalized
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.regression import Regression

FEW_CUMULANTS = 10_000
"""Below so many, an expansion of each row is about as fast as a Gaussian, and much more likely to hold."""

_ROWS_PER_PIVOT = 100
"""With fewer rows for each parameter, the skew of the likelihood is unlikely to be negligible."""

_MAX_CUBED = 4
"""The most statistics whose third cumulants are kept."""


class Cumulants(Normalized):
    """An expansion has the natural parameters, the means less the rows' own statistics, and the higher cumulants.

    Rows are on the last axis of each.
    """

    def __init__(self, term: ModelTerm, place: int, rule: Rule, components: Components) -> None:
        super().__init__(term, place, rule, components)
        self.density: Regression = rule.density  # type: ignore[assignment]
        self.nodes: Sum = rule if isinstance(rule, Sum) else rule.full  # type: ignore[attr-defined]
        self.expanded_cost = rule.rows * self.density.size**2

    @staticmethod
    def applies(rule: Rule) -> bool:
        return isinstance(rule.density, Regression) and isinstance(rule, Sum | Compact)

    def expansion(self, point: np.ndarray, cubed: bool = False) -> tuple[Array, ...]:
        values, density = self._values(point), self.density
        shares, (table, centre) = softmax(self.nodes.weights(values), 0), self._table
        mean, second = _moments(shares, table, 1), _moments(shares, table, 2)
        covariance = second - mean[:, :, None] * mean[:, None]
        found = [mean + centre - density.observed[:, :-1], covariance]
        if cubed and density.size <= _MAX_CUBED:
            crossed = second[..., None] * mean[:, None, None]
            crossed = crossed + crossed.swapaxes(1, 3) + crossed.swapaxes(2, 3)
            cubes = (second - covariance)[..., None] * mean[:, None, None]
            found.append(_moments(shares, table, 3) - crossed + 2 * cubes)
        weighted = [self.copies * np.moveaxis(each, 0, -1) for each in found]
        return tuple(
            self.backend.feed(np.ascontiguousarray(each)) for each in (density.natural_at(values).T, *weighted)
        )

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        return self.series(self.density.of_run(run).natural, expansion)

    def series(self, natural: Array, expansion: tuple[Array, ...]) -> Array:
        """An expansion's value at other natural parameters."""
        xp, (origin, mean, covariance, *skew) = self.backend.xp, expansion
        change = natural.T - origin

        def contracted(cumulant: Array) -> Array:
            # Term by term, since XLA makes one pass over the rows of that, and not of a sum over a short axis.
            while cumulant.ndim > 1:
                cumulant = sum(cumulant[index] * change[index] for index in range(len(change)))
            return xp.sum(cumulant)

        quadratic, cubic = contracted(covariance) / 2, contracted(skew[0]) / 6 if skew else 0.0
        # Far out the cubic is held to half the quadratic, which keeps the posterior proper.
        return contracted(mean) + quadratic + cubic / xp.sqrt(1 + (2 * cubic / (1 + quadratic)) ** 2)

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        slopes = self.backend.numpy(self.expansion(point)[1]).T / np.maximum(self.copies, 1e-300)[:, None]
        return self._by_row(point, slopes)[0].T

    def verify(self, values: Values) -> None:
        rows = self.block.support.project(np, self.density.points)[None]
        fast, plain = (each.tabulate(values, rows)[0, self.copies > 0] for each in (self.density, self.density.plain))
        self.backend.plan.verify(Shortcut.REDUCTION, fast, plain)

    @cached_property
    def _by_row(self) -> Function:
        backend = self.backend

        def linearized(point: Array, slopes: Array) -> tuple[Function, Array]:
            def products(point: Array) -> Array:
                return backend.xp.sum(self.density.of_run(self.term.program.at(point)).natural * slopes, axis=1)

            return backend.linearize(products, point)[::-1]

        return Columns(backend, linearized, self.expanded_cost)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes' statistics around a centre near the rows', which keeps the moments' digits."""
        table, own = self.density.statistics(self.nodes.grid.points)[..., :-1], self.density.observed[:, :-1]
        centre = own if table.shape[1] > 1 else np.median(own, axis=0)
        return table - centre, centre

    def _values(self, point: np.ndarray) -> Values:
        return self.term.program.at(self.backend.array(point)).values


def _moments(shares: np.ndarray, table: np.ndarray, order: int) -> np.ndarray:
    """Each density's, from shares of shape (nodes, densities) and statistics of shape (nodes, densities or 1, size)."""
    axes = "abc"[:order]
    if table.shape[1] > 1:
        return np.einsum(f"nr,{','.join(f'nr{axis}' for axis in axes)}->r{axes}", shares, *[table] * order)
    powers = np.einsum(f"{','.join(f'n{axis}' for axis in axes)}->n{axes}", *[table[:, 0]] * order)
    return np.tensordot(shares, powers, (0, 0))


class Expanded(Surrogate):
    """A likelihood of regressions, to the third order in each row's natural parameters."""

    method, name = "likelihood", "an expansion in each row's natural parameters"

    def __init__(self, parts: Sequence[Cumulants], program: Program, centre: np.ndarray) -> None:
        self.program, self.start, self.cost = program, centre, sum(part.expanded_cost for part in parts)
        self._parts = []
        for part in parts:
            # Padded rows let data of about one size share the sampler's program.
            density = part.density.of_rows(padded(np.arange(part.rule.rows))) or part.density
            origin, *cumulants = map(program.backend.numpy, part.expansion(centre, True))
            if density is not part.density:
                origin, cumulants = padded(origin, axis=-1), [padded(each, 0, -1) for each in cumulants]
            self._parts.append((part, density, tuple(map(program.backend.array, (origin, *cumulants)))))

    def energy(self, run: Run) -> Array:
        return sum(part.series(density.at(run.values).natural, expansion) for part, density, expansion in self._parts)


class Pivoted(Surrogate):
    """One regression to the second order, in the natural parameters of a few rows.

    All the rows' natural parameters move in a space of no more dimensions than the model has parameters, and linearly
    so even in a hierarchy. So that many of them give the rest, and the model need run on their rows alone.
    """

    method = "likelihood"

    @classmethod
    def find(cls, parts: Sequence[Normalized], centre: np.ndarray) -> "Pivoted | None":
        """For a likelihood of these parts alone, if its rows are many enough."""
        if len(parts) == 1 and isinstance(part := parts[0], Cumulants):
            with suppress(Unsupported):
                many = part.expanded_cost >= FEW_CUMULANTS and part.rule.rows > _ROWS_PER_PIVOT * len(centre)
                return cls(part, centre) if many else None
        return None

    def __init__(self, part: Cumulants, centre: np.ndarray) -> None:
        """Raises `Unsupported` unless the model can take some of its rows."""
        backend, density, self.start = part.backend, part.density, centre
        self.program = program = part.term.program

        def natural(point: Array) -> Array:
            return density.of_run(program.at(point)).natural.T

        slopes = Columns(backend, lambda point: backend.linearize(natural, point)[::-1], part.expanded_cost)(centre)[0]
        flat, (origin, mean, covariance, *skew) = (
            slopes.reshape(len(centre), -1),
            map(backend.numpy, part.expansion(centre, True)),
        )
        basis = Spectrum.of(flat @ flat.T).inverse_root.T @ flat
        pivots = np.argsort(lu(basis.T, p_indices=True)[0])[: len(basis)]
        self._entries, rows = np.divmod(pivots, part.rule.rows)
        if (few := density.of_rows(rows)) is None:
            raise Unsupported("the model cannot take some of its rows")
        self._density = few
        basis = np.linalg.solve(basis[:, pivots], basis).reshape(-1, *origin.shape)
        flat = basis.reshape(len(basis), -1)
        hessian = flat @ np.einsum("abr,pbr->par", covariance, basis).reshape(flat.shape).T
        if skew:  # The third order's mean gradient over the posterior, which is most of what it does.
            spread = np.tensordot(Spectrum.of(hessian).inverse_root.T, basis, 1)
            mean = mean + np.einsum("abcr,bcr->ar", skew[0], np.einsum("pbr,pcr->bcr", spread, spread)) / 2
        self._arrays = list(map(backend.array, (origin.ravel()[pivots], flat @ mean.ravel(), hessian)))
        self.cost, self.name = len(basis) ** 2, f"a Gaussian in the natural parameters of {len(set(rows)):,} rows"

    def energy(self, run: Run) -> Array:
        (origin, gradient, hessian), index = self._arrays, np.arange(len(self._entries))
        change = self._density.at(run.values).natural[index, self._entries] - origin
        return change @ (gradient + hessian @ change / 2)
