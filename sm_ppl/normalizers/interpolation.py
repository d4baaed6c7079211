"""log Z from a table, where the rows' densities differ through a few natural parameters.

In an exponential family with k of them, the log density at every node is an affine function of its values at k + 1
nodes. Those values serve as the natural parameters, so the model need not declare any.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from scipy.linalg import qr
from scipy.special import logsumexp

from sm_ppl.backends import Array, Values
from sm_ppl.backends.linalg import BUDGET
from sm_ppl.normalizers.rules import Rule, Sum
from sm_ppl.tracing.conditional import Conditional

_KNOTS: dict[int, list[tuple[int, ...]]] = {
    1: [(256,), (4096,)],
    2: [(96, 48), (384, 192)],
    3: [(48, 24, 16), (96, 48, 24)],
}
"""For each number of natural parameters, the shapes of the tables to try. The widest direction is first."""

_MAX_WORK = 50_000_000
"""The most knots times nodes."""

_MARGIN = 1.5
"""How much wider the table is than the natural parameters that it was made for."""

_RIM = 0.95
"""The share of the table's half-width that a sampler may use. Nearer its end, mass beyond it may have been missed."""

_ROWS = 1000
"""How many densities the natural parameters are read from."""

_LAGRANGE = np.linalg.inv(np.vander(np.arange(-1.0, 3), increasing=True))
"""From the powers of a position between two knots to the weights of the four knots around it."""


class Interpolated(Rule):
    """Cubic interpolation of log Z over a box of natural parameters.

    Parameters
    ----------
    pivots : ndarray
        The nodes that give the natural parameters, as their log densities less that of the first.
    centre, axes : ndarray
        ``(natural - centre) @ axes`` lies between -1 and 1 in the box.
    table : ndarray
        log Z less the first pivot's log density, on equally spaced knots.
    """

    def __init__(
        self, density: Conditional, pivots: np.ndarray, centre: np.ndarray, axes: np.ndarray, table: np.ndarray
    ) -> None:
        super().__init__(density)
        self.shape, self.size = np.array(table.shape), self.rows * len(pivots)
        self.source = f"interpolated over {table.ndim} natural parameter{'s' * (table.ndim > 1)}"
        # Outside the box the steepest slope bounds log Z from above, and so turns a sampler back.
        slopes = [np.abs(np.diff(table, axis=axis)).max() for axis in range(table.ndim)]
        self.strides = np.array(table.strides) // table.itemsize
        self.corners = np.array(list(product(range(-1, 3), repeat=table.ndim))) @ self.strides
        self.pivots, self.centre, self.axes, self.table, self.slopes = map(
            self.backend.array, (pivots, centre, axes, table.ravel(), 2 * np.array(slopes))
        )
        self._both = self.backend.compile(lambda values: self._evaluate(self.density.at(values)))

    @classmethod
    def candidates(cls, rule: Sum, values: Sequence[Values], shares: np.ndarray) -> Iterator["Interpolated"]:
        """Ever finer tables of a rule whose rows share their nodes, if its densities at `values` allow for any."""
        mass, log_weights = shares.max(1), rule.grid.log_weights
        if log_weights.shape[1] > 1:
            return
        used = np.flatnonzero(np.isfinite(log_weights[:, 0]))
        points, first = rule.grid.points[used], mass[used].argmax()
        step = -(-len(values) * rule.rows // _ROWS)
        logs = np.concatenate(
            [rule.density.tabulate(each, points).T[i % step :: step] for i, each in enumerate(values)]
        )
        logs -= logs[:, [first]]
        base = logs.mean(0)
        if not np.isfinite(base).all():
            return
        triangle, order = qr((logs - base) * (mass[used] > 1e-3), mode="r", pivoting=True)
        sizes = np.abs(np.diag(triangle))
        chosen = order[: (sizes > 1e-8 * sizes[0]).sum()]
        if len(chosen) not in _KNOTS:
            return
        statistics, pivots = (
            np.linalg.lstsq(logs[:, chosen] - base[chosen], logs - base)[0],
            points[np.r_[first, chosen]],
        )
        at_pivots = np.concatenate([rule.density.tabulate(each, pivots).T for each in values])
        natural = at_pivots[:, 1:] - at_pivots[:, :1]
        axes = np.linalg.svd(natural - natural.mean(0), full_matrices=False)[2]
        low, high = (natural @ axes.T).min(0), (natural @ axes.T).max(0)
        centre, axes = (low + high) / 2 @ axes, axes * (_MARGIN * (high - low) / 2)[:, None]
        offsets = base + log_weights[used, 0] + (centre - base[chosen]) @ statistics
        for shape in _KNOTS[len(chosen)]:
            if np.prod(shape) * len(points) <= _MAX_WORK:
                # One knot lies beyond each end of the box.
                lines = [(np.arange(size) - 1) * 2 / (size - 3) - 1 for size in shape]
                knots = np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, len(shape))
                parts = np.array_split(knots, 1 + len(knots) * len(points) // BUDGET)
                table = np.concatenate([logsumexp(part @ axes @ statistics + offsets, 1) for part in parts])
                yield cls(rule.density, pivots, centre, np.linalg.inv(axes), table.reshape(shape))

    def log_normalizer(self, density: Conditional) -> Array:
        return self._evaluate(density)[0]

    def over(self, values: Sequence[Values]) -> np.ndarray:
        """As `Sum.over`, with NaN for a density on the rim of the box or beyond it."""
        found = [list(map(self.backend.numpy, self._both(dict(each)))) for each in values]
        return np.stack([np.where(np.abs(place).max(1) < _RIM, value, np.nan) for value, place in found])

    def _evaluate(self, density: Conditional) -> tuple[Array, Array]:
        """log Z, and where in the box each density lies."""
        backend, xp = self.backend, self.backend.xp
        logs = density.at_nodes(self.pivots).T
        place = (logs[:, 1:] - logs[:, :1] - self.centre) @ self.axes
        inside = xp.where(xp.abs(place) < 1 - 1e-9, place, xp.where(place > 0, 1 - 1e-9, 1e-9 - 1))
        per_unit = backend.array((self.shape - 3) / 2)
        position = 1 + (inside + 1) * per_unit
        knot = xp.floor(backend.stop_gradient(position))
        t = position - knot
        weights = xp.stack([xp.ones_like(t), t, t * t, t * t * t], axis=-1) @ backend.array(_LAGRANGE)
        index = xp.astype(knot @ backend.array(1.0 * self.strides), xp.int64)[:, None] + backend.array(self.corners)
        value = self.table[index]
        for axis in range(len(self.shape)):
            value = xp.sum(value.reshape(self.rows, 4, -1) * weights[:, axis, :, None], axis=1)
        return logs[:, 0] + value[:, 0] + xp.abs(place - inside) @ (self.slopes * per_unit), place
