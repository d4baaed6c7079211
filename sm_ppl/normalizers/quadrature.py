"""Normalizing constants from grids, which a finer and wider grid confirms."""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers.groups import Grouped, find_groups
from sm_ppl.normalizers.interpolation import Interpolated
from sm_ppl.normalizers.rules import Rule, Sum, finite_nodes
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.conditional import Conditional

MAX_TERMS = 4_000_000
"""The most nodes times distinct densities that one evaluation may sum over."""

_CONFIRMING = 4
"""How many times more terms a grid may have if it only confirms another, and needs no derivatives."""

_MAX_HALVINGS = 7
_TOLERANCE = 0.02
"""The error allowed in a whole data set's log likelihood."""

_SHALLOW = 8
"""The terms for each row that cost about as much as an interpolation."""

_CHEAP = 2000
"""The terms below which a sum costs about as much as the rest of a sampler's step."""


class GridRule(Sum):
    """A grid around the rows, whose first spacing was halved `halvings` times. `finer` has confirmed it.

    `change` is the most that it moved any log Z.
    """

    finer: "GridRule"
    change = 0.0

    def __init__(self, density: Conditional, grid: Grid, halvings: int) -> None:
        super().__init__(density, grid)
        self.halvings, self.can_compact = halvings, self.size > _CHEAP
        self.source = f"from {len(grid.points):,} nodes of a grid" + " for each row" * (
            self.rows > 1 and density.centred
        )

    def suited(self, values: Sequence[Values], count: float) -> "GridRule | None":
        rule, known = self, self.over(values)
        while rule.halvings < _MAX_HALVINGS and rule.size <= MAX_TERMS:
            finer = grid_rule(self.density, rule.halvings + 1, values[0], _CONFIRMING * MAX_TERMS)
            if finer is None:
                break
            found = finer.over(values)
            if _agree(known, found, count):
                rule.finer, rule.change = finer, np.abs(found - known).max()
                return rule
            rule, known = finer, found
        return None

    @property
    def sharpest(self) -> "GridRule":
        return self.finer if self.change > 1e-10 and self.finer.size <= MAX_TERMS else self

    def compact(self, values: Sequence[Values], count: float) -> Rule:
        """Sum once for each group of like rows, interpolate log Z, or else only keep the nodes that hold mass."""
        known, shares = self.finer.over(values), self.shares(values)
        best = self._smallest(values, shares, known, count)
        cheap: list[Iterable[Sum | Grouped | Interpolated]] = [[best] * (best.size < self.size / 1.5)]
        if self.rows > 1:
            grouped = Grouped(best, find_groups(best, values[:3]))
            tables = Interpolated.candidates(self, values, shares) if self.grid.points.shape[1] == 1 else ()
            fewer = [grouped] * (grouped.size < best.size)
            cheap[:0] = [fewer, tables] if grouped.depth <= _SHALLOW else [tables, fewer]
        confirmed = (rule for rule in chain(*cheap) if _agree(rule.over(values), known, 2 * count))
        if (rule := next(confirmed, None)) is None:
            return self
        return Pruned(rule, self, values) if isinstance(rule, Sum) else Compact(rule, self, values)

    def _smallest(self, values: Sequence[Values], shares: np.ndarray, known: np.ndarray, count: float) -> Sum:
        """The nodes that hold mass, of this grid or of one that is placed on each row's density."""
        best = _pruned(self, shares, count)
        for halvings in range(self.halvings + 3 if self.grid.points.shape[1] > 1 else 0):
            placed = self._placed(shares, halvings, values[0])
            placed = placed and _pruned(placed, placed.shares(values), count)
            if placed is None or placed.size >= best.size:
                break
            if _agree(placed.over(values), known, 2 * count):
                return placed
        return best

    def _placed(self, shares: np.ndarray, halvings: int, values: Values) -> Sum | None:
        """Around each density's median, on the scale of its median distance from there."""
        support, points = self.density.block.support, self.grid.points
        centres = np.take_along_axis(points, _median(points[..., 0], shares)[..., None], 0)
        distances = np.linalg.norm(support.to_free(points) - support.to_free(centres), axis=-1)
        inner = 1.5 * np.take_along_axis(distances, _median(distances, shares), 0)[0]
        grid = support.grid(self.backend, centres[0], halvings, inner)
        return grid and Sum(self.density, finite_nodes(self.density, grid, values))


class Compact(Rule):
    """A cheap rule for a sampler's loop, which a grid confirms wherever it is used."""

    def __init__(self, cheap: Sum | Grouped | Interpolated, grid: GridRule, values: Sequence[Values]) -> None:
        Rule.__init__(self, grid.density)
        self.cheap, self.full, self.values, self.size = cheap, grid, values, cheap.size
        self.source = f"{grid.source}, {cheap.source}"

    def log_normalizer(self, density: Conditional) -> Array:
        return self.cheap.log_normalizer(density)

    def suited(self, values: Sequence[Values], count: float) -> Rule | None:
        grid = self.full.suited(values, count)
        if grid is None:
            return None
        # Twice the tolerance, lest draws a little beyond those that it was made for have the sampler run again.
        if _agree(self.cheap.over(values), grid.finer.over(values), count / 2):
            return self
        return grid.compact([*values, *self.values], count)


class Pruned(Compact, Sum):
    """One that is a sum itself, and so can be tabulated and thinned."""

    def __init__(self, cheap: Sum, grid: GridRule, values: Sequence[Values]) -> None:
        Compact.__init__(self, cheap, grid, values)
        self.grid, self.points, self.log_weights = cheap.grid, cheap.points, cheap.log_weights


def grid_rule(density: Conditional, halvings: int, values: Values, most: int = MAX_TERMS) -> GridRule | None:
    grid = nodes_of(density, halvings)
    if grid is None or len(grid.points) * prod(density.batch_shape) > most:
        return None
    points, log_weights = finite_nodes(density, grid, values)
    used = (log_weights > -np.inf).any(1)
    return GridRule(
        density, Grid(points[used], log_weights[used]) if used.any() else Grid(points, log_weights), halvings
    )


def nodes_of(density: Conditional, halvings: int) -> Grid | None:
    """Where each row is one value with a density of its own, it is the centre of its own grid."""
    rows, block = prod(density.batch_shape), density.block
    inner = np.zeros(rows) if density.centred and block.width == 1 else None
    return block.support.grid(density.backend, density.points, halvings, inner)


def find_rule(density: Conditional, values: Sequence[Values], count: float) -> GridRule | None:
    """The coarsest grid that the next one confirms at all of `values`, for a likelihood of `count` rows."""
    rule = grid_rule(density, 0, values[0])
    return rule and rule.suited(values, count)


def _agree(known: np.ndarray, found: np.ndarray, count: float) -> bool:
    """Of log Z at several values, on the first axis."""
    # With many rows the posterior is so narrow that most of an error is the same throughout it.
    count = min(count, 100 * count**0.5)
    with np.errstate(invalid="ignore"):
        errors = found - known
        # Errors of either sign, as around a kink, mostly cancel over rows.
        total = np.abs(errors.mean(1)) + np.linalg.norm(errors, axis=1) / errors.shape[1] * (errors.shape[1] > 1)
        return bool(count * total.max() < _TOLERANCE)


def _pruned(rule: Sum, shares: np.ndarray, count: float) -> Sum:
    """The nodes that hold all but a negligible mass, and a few far ones, which rule out improper densities."""
    order = np.argsort(-shares, 0, stable=True)
    tails = np.take_along_axis(shares, order, 0)[::-1].cumsum(0).mean(1)
    kept = int((tails > 1e-3 * _TOLERANCE / count).sum())
    far = np.linspace(kept, len(order) - 1, min(len(order) - kept, 2 + kept // 16)).astype(int)
    pruned = Sum(rule.density, rule.grid.take(order[np.r_[:kept, far]]))
    pruned.source = f"cut to {len(pruned.points):,} where the density lies"
    return pruned


def _median(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The node of each column's weighted median, with shape (1, columns)."""
    order = np.argsort(values, 0)
    middle = (np.take_along_axis(shares, order, 0).cumsum(0) < shares.sum(0) / 2).sum(0, keepdims=True)
    return np.take_along_axis(order, middle, 0)
