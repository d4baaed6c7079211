"""The contract of a rule, which gives log Z as a function of the parameters, and the kinds that others build on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Values
from sm_ppl.backends.linalg import padded
from sm_ppl.samplers.tempering import effective_size, resample
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.program import Run

GROUPS = 16
"""The independent groups of a random rule's draws, whose spread gives its error."""

MAX_DRAWN = 20_000_000
"""The most numbers in one rule's draws."""

LEAST_EFFECTIVE_SHARE = 0.05
"""The share of its draws that a rule must keep at each point where it is used."""

ANCHOR = 1e-3
"""The weight of a row among a rule's draws, beside a draw's: enough to bound the objective, too little to bias it."""

MAX_PARETO_K = 0.7
"""Past this tail shape an importance estimate is unreliable, by the rule that ArviZ applies too."""

HUGE, _FARTHEST, _NEAREST = 1e100, 1e60, 1e-100
"""The largest log density or statistic at a node, and the farthest and nearest node. Derivatives overflow beyond."""

_MAX_RENEWALS = 20

_PLATEAU, _LEVEL, _MEASURABLE = 4, 1.5, 100
"""So many effective shares in turn, within this factor and each worth so many draws, are a proposal's best."""

_FAR = 10
"""In ranges of the rows, how far beyond them no fitted density keeps most of its mass."""

_BARRIER = 15
"""How far a confined sum forces the log density down, for each range of the rows that it reaches beyond them."""


class Rule(ABC):
    """log Z of each distinct density of a block.

    Attributes
    ----------
    source : str
        Where Z comes from, as a plan says it.
    size : int
        The terms that one evaluation sums.
    relative : bool
        Whether it gives Z only near the point where it was made, and up to a factor.
    can_compact : bool
        Whether `compact` is worth calling.
    """

    source = "in closed form"
    size = 0
    relative = can_compact = False

    def __init__(self, density: Conditional) -> None:
        self.density, self.backend, self.rows = density, density.backend, prod(density.batch_shape)

    @abstractmethod
    def log_normalizer(self, density: Conditional) -> Array:
        """For this rule's density at some values of the parameters."""

    def suited(self, values: Sequence[Values], count: float) -> "Rule | None":
        """This rule if it is accurate at `values` for a likelihood of `count` rows, or else a better one if any."""
        return self

    def is_spike(self, values: Values) -> bool:
        """Whether a density has shrunk on to one value of the data, where its true likelihood is infinite."""
        return False

    @property
    def sharpest(self) -> "Rule":
        """The most accurate rule that is at hand, for one last step."""
        return self

    def compact(self, values: Sequence[Values], count: float) -> "Rule":
        """A rule that is as accurate around `values`, and cheaper if it can be."""
        return self

    def losses(self, run: Run, x: Array) -> Array:
        """Each row's negative log likelihood, for a rule of a block's own density."""
        block, xp, density = self.density.block, self.backend.xp, self.density.at(run.values)
        x, log_normalizer = (
            block.rows(run).x if block.moves else block.support.project(xp, x),
            self.log_normalizer(density),
        )
        # Where log densities are so large that their differences round to zero, a search must not find a peak.
        rounding = 1e-15 * xp.abs(self.backend.stop_gradient(log_normalizer))
        return log_normalizer - density.log_density(x) + rounding + block.log_jacobian(run, x)


class ClosedForm(Rule):
    """For a family that knows its normalizer, or a distribution of the host, which is normalized already."""

    def log_normalizer(self, density: Conditional) -> Array:
        return self.density.log_mass(density.run)

    def losses(self, run: Run, x: Array) -> Array:
        block = self.density.block
        x = block.rows(run).x if block.moves else block.support.project(self.backend.xp, x)
        return self.density.log_mass(run) - block.log_density(run)(x) + block.log_jacobian(run, x)


class Sum(Rule):
    """A weighted sum of the unnormalized density over fixed nodes."""

    def __init__(self, density: Conditional, grid: Grid) -> None:
        super().__init__(density)
        self.grid, self.size = grid, len(grid.points) * self.rows
        # Nodes that no covariate is tied to can be padded, so that other data finds its programs compiled.
        nodes = grid if density.centred else (padded(grid.points), padded(grid.log_weights, -np.inf))
        self.points, self.log_weights = map(self.backend.array, nodes)

    def log_terms(self, density: Conditional) -> Array:
        """Of shape (densities, nodes)."""
        return (density.at_nodes(self.points) + self.log_weights).T

    def log_normalizer(self, density: Conditional) -> Array:
        return self.backend.logsumexp(self.log_terms(density))

    def weights(self, values: Values) -> np.ndarray:
        """`log_terms` in NumPy, of shape (nodes, densities)."""
        return self.density.tabulate(values, self.grid.points) + self.grid.log_weights

    def over(self, values: Sequence[Values]) -> np.ndarray:
        """`log_normalizer` at each of several values."""
        return np.stack([logsumexp(self.weights(each), 0) for each in values])

    def shares(self, values: Sequence[Values]) -> np.ndarray:
        """Each node's share of the mass, on average over `values`."""
        return sum(np.nan_to_num(softmax(self.weights(each), 0)) for each in values) / len(values)  # type: ignore[return-value]

    def escapes(self, values: Values) -> bool:
        """Whether most of the mass lies far beyond the rows, as it does where it is infinite."""
        weights = self.weights(values)
        far = np.nan_to_num(softmax(weights, 0)) * (self._beyond() > _FAR)
        return not (np.isfinite(logsumexp(weights, 0)).all() and far.sum(0).max() < 0.5)

    def confined(self, reach: float) -> "Sum":
        """Without the nodes past `reach` times the rows' range, and with a barrier that rises towards them.

        Its likelihood is finite for any parameters, and peaks at a density that falls away beyond the rows.
        """
        beyond = self._beyond() / reach
        log_weights = np.where(beyond > 1, -np.inf, self.grid.log_weights + _BARRIER * reach * beyond**2)
        near = np.where(
            beyond[..., None] > 1, np.resize(self.density.points, self.grid.points.shape[1:]), self.grid.points
        )
        return Sum(self.density, Grid(near, log_weights)) if beyond.any() else self

    def _beyond(self) -> np.ndarray:
        """How far each node lies outside the rows, in an unbounded column, as a multiple of their range."""
        x, block = self.density.points, self.density.block
        unbounded = np.isinf(block.support.limits(block.width)).any(0)
        gaps = np.maximum(self.grid.points - x.max(0), x.min(0) - self.grid.points)
        return np.maximum(gaps * unbounded / np.maximum(np.ptp(x, axis=0), block.support.discrete(block.width)), 0).max(
            -1
        )

    def thinned(self, values: Sequence[Values], nodes: int, rng: np.random.Generator) -> "Sum":
        """A rough copy of so many nodes. Those of much mass around `values` stay, and a sample stands for the rest.

        This is the resampling of Fearnhead and Clifford (2003), which takes no node twice.
        """
        shares = self.shares(values) + 1e-200
        heavy = np.sort(shares, 0)[::-1]
        least = (heavy[::-1].cumsum(0)[::-1][:nodes] / np.arange(nodes, 0, -1)[:, None]).min(0)
        chances = np.minimum(shares / least, 1)
        index = resample(chances[None], nodes, rng)[0]
        points, log_weights = self.grid.take(index)
        return Sum(self.density, Grid(points, log_weights - np.log(np.take_along_axis(chances, index, 0))))


class Random(Sum):
    """A sum whose first `count` nodes are draws, in independent groups of one size.

    Attributes
    ----------
    provisional : bool
        Whether it is good enough only to find where the next draws should be made.
    regrouping : ndarray or float
        The log factor that each draw's weight would gain, had its group been drawn alone.
    """

    provisional = False
    regrouping: np.ndarray | float = 0.0
    _earlier: tuple[float, ...] = ()
    """The effective share of each rule that it was renewed from."""

    def __init__(self, density: Conditional, grid: Grid, count: int, rng: np.random.Generator) -> None:
        super().__init__(density, grid)
        self.count, self.rng = count, rng

    @abstractmethod
    def redrawn(self, values: Sequence[Values], count: int) -> "Random":
        """A rule of about `count` new draws that suit `values`, the most central first."""

    def renewed(self, values: Sequence[Values], growth: float = 1) -> "Random | None":
        """`redrawn`, unless that has been tried too often, has stopped helping, or would be too large."""
        if (
            len(self._earlier) >= _MAX_RENEWALS
            or growth * self.count * self.rows * self.density.block.width > MAX_DRAWN
        ):
            return None
        shares = (*self._earlier, self.effective_share(values[0]))
        if not self.relative and has_stalled(shares, self.count):
            return None
        new = self.redrawn(values, int(growth * self.count))
        new._earlier = shares
        return new

    def suited(self, values: Sequence[Values], count: float) -> "Random | None":
        return self if not self.provisional and all(map(self.is_tame, values)) else self.renewed(values)

    def effective_share(self, values: Values) -> float:
        return effective_share(self.weights(values)[: self.count])

    def is_tame(self, values: Values) -> bool:
        if self.rows > 1:  # Each has too few draws to show its tail.
            return self.effective_share(values) >= LEAST_EFFECTIVE_SHARE
        return is_tame(self.weights(values)[: self.count, 0], LEAST_EFFECTIVE_SHARE)

    def group_errors(self, log_terms: Array, weights: Array) -> Array:
        """How far the groups that `weights` picks would put each log Z from what all the nodes give."""
        alone = log_terms[:, : self.count] + self.backend.array(self.regrouping + np.log(GROUPS))
        groups = self.backend.logsumexp(alone.reshape(self.rows, GROUPS, -1))
        return (groups - self.backend.logsumexp(log_terms)[:, None]) @ weights


def monte_carlo_error(by_group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard error, and the jackknife's estimate of the bias, from each group's error on the first axis."""
    return by_group.std(0, ddof=1) / np.sqrt(GROUPS), by_group.mean(0) / (GROUPS - 1)


def finite_nodes(density: Conditional, grid: Grid, values: Values) -> Grid:
    """Give no weight to the nodes where the density is zero or overflows, and move them, for its gradient's sake."""
    sizes = np.abs(grid.points)
    inside = ((sizes < _FARTHEST) & ((sizes > _NEAREST) | (sizes == 0))).all(-1)
    inside &= density.block.support.contains(density.backend, grid.points)
    points = np.where(inside[..., None], grid.points, density.points[0])
    usable = (np.abs(density.tabulate(values, points)) < HUGE) & inside & (grid.log_weights < np.inf)
    if points.shape[1] == 1 and (usable == usable[:, :1]).all():
        usable = usable[:, :1]
    points = np.broadcast_to(points, (*np.broadcast_shapes(usable.shape, points.shape[:2]), points.shape[2]))
    some = np.take_along_axis(points, usable.argmax(0)[None, :, None], 0)
    return Grid(np.where(usable[..., None], points, some), np.where(usable, grid.log_weights, -np.inf))


def effective_share(log_weights: np.ndarray) -> float:
    """Kish's effective sample size as a share of the draws on the first axis, or its harmonic mean over columns."""
    return float(np.nan_to_num(1 / np.mean(len(log_weights) / effective_size(log_weights))))


def has_stalled(shares: Sequence[float], count: int) -> bool:
    """Whether the effective shares of successive rules of `count` draws have levelled off, far too low."""
    low, high = min(shares[-_PLATEAU:]), max(shares[-_PLATEAU:])
    return len(shares) >= _PLATEAU and low * count > _MEASURABLE and high < min(_LEVEL * low, LEAST_EFFECTIVE_SHARE / 2)


def is_tame(log_weights: np.ndarray, least: float) -> bool:
    """Whether importance weights keep a share `least` of the draws, and have a Pareto k that is low enough."""
    if not effective_share(log_weights) >= least:
        return False
    tail = np.sort(softmax(log_weights))[-int(3 * len(log_weights) ** 0.5) :] * len(log_weights)
    # A tail that holds almost nothing is harmless whatever its shape, and ties have none.
    if tail[-1] < 0.002 * len(log_weights) or len(np.unique(tail)) < 10:
        return True
    return bool(stats.genpareto.fit(tail[tail > tail[0]] - tail[0], floc=0)[0] < MAX_PARETO_K)
