"""Normalizing constants as weighted sums of the unnormalized density over fixed nodes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional

MAX_TERMS = 4_000_000
"""The most nodes times distinct densities that one evaluation may sum over."""

_MAX_HALVINGS = 7
_TOLERANCE = 0.02
"""The error allowed in a whole data set's log likelihood."""


class Rule:
    """Z as a function of the parameters' values.

    Attributes
    ----------
    halvings : int or None
        How many times a grid's first spacing was halved, or None for nodes that were drawn at random.
    """

    def __init__(self, density: Conditional, grid: Grid, halvings: int | None = None) -> None:
        self.density, self.halvings, self.backend = density, halvings, density.backend
        self.rows = prod(density.batch_shape)
        self.points, self.log_weights = map(self.backend.array, grid)
        self.size, self._log_terms = len(grid.points) * self.rows, self.backend.compile(self.log_terms)

    @property
    def source(self) -> str:
        """Where Z comes from, as a plan says it."""
        if not self.size:
            return "in closed form"
        return f"from {len(self.points):,} " + ("draws" if self.halvings is None else "nodes of a grid")

    def log_terms(self, values: Values) -> Array:
        """Of shape (densities, nodes)."""
        points = self.backend.xp.broadcast_to(self.points, (len(self.points), self.rows, self.points.shape[2]))
        return (self.density.at(values).log_density(points) + self.log_weights).T

    def log_normalizer(self, values: Values) -> Array:
        return self.backend.logsumexp(self.log_terms(values))

    def weights(self, values: Values) -> np.ndarray:
        """`log_terms` of one shared density."""
        return self.backend.numpy(self._log_terms(dict(values)))[0]

    def over(self, values: Sequence[Values]) -> np.ndarray:
        """`log_normalizer` at each of several values."""
        function = self.backend.compile(self.log_normalizer)
        return np.stack([self.backend.numpy(function(dict(each))) for each in values])


class Known(Rule):
    """For a density that is already normalized."""

    def __init__(self, density: Conditional) -> None:
        self.density, self.halvings, self.size = density, 0, 0

    def log_normalizer(self, values: Values) -> Array:
        return 0.0


def grid_rule(density: Conditional, halvings: int, values: Values) -> Rule | None:
    """A grid, without those far nodes where the density overflows at `values`."""
    backend, rows = density.backend, prod(density.batch_shape)
    grid = density.block.support.grid(backend, density.points, halvings, rows > 1 and density.block.width == 1)
    if grid is None or len(grid.points) * rows > MAX_TERMS:
        return None
    terms = backend.numpy(backend.compile(Rule(density, grid).log_terms)(dict(values))).T
    usable = np.abs(terms) < 1e100
    kept = usable.any(1)
    if rows == 1:
        return Rule(density, Grid(grid.points[kept], grid.log_weights[kept]), halvings)
    points = np.where(usable[..., None], grid.points, density.points)
    return Rule(density, Grid(points[kept], np.where(usable, grid.log_weights, -np.inf)[kept]), halvings)


def find_rule(density: Conditional, values: Sequence[Values], count: float, halvings: int = 0) -> Rule | None:
    """The coarsest grid that the next one confirms at all of `values`, for a likelihood of `count` rows."""
    rule = grid_rule(density, halvings, values[0])
    known = rule and rule.over(values)
    while rule is not None and halvings < _MAX_HALVINGS:
        halvings += 1
        finer = grid_rule(density, halvings, values[0])
        if finer is None:
            return None
        found = finer.over(values)
        with np.errstate(invalid="ignore"):
            if count * np.abs(found - known).mean(1).max() < _TOLERANCE:
                return rule
        rule, known = finer, found
    return None


def pointwise(rule: Rule, x: Array, values: Values) -> Array:
    """The normalized log density of each row."""
    density: Conditional = rule.density.at(values)
    return density.log_density(x) - rule.log_normalizer(values)


def exact_rule(density: Conditional | None, values: Sequence[Values], rows: float, halvings: int = 0) -> Rule | None:
    """A rule that needs no draws, if there is one."""
    if density is None:
        return None
    return Known(density) if density.normalized else find_rule(density, values, rows, halvings)


def require_shared(density: Conditional | None, block: Block) -> Conditional:
    if density is None or density.batch_shape:
        raise ScoreMatchingError(
            f"{block.label} has a density for each row, from covariates or masks, whose normalizers are too large to "
            "sum or integrate, or do not exist. That takes rows of one or two continuous values, or few discrete "
            "states. Use the calibrated answer without refine=True, and sm.compare."
        )
    return density
