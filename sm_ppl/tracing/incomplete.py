"""Rows that stand for a set: all completions of their missing cells, or a tail beyond a censoring bound."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.densities.base import Layout
from sm_ppl.supports import Box, Circular, Integers, Product, Real, Support
from sm_ppl.supports.frames import WALL
from sm_ppl.supports.product import pieces_of
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.views import Titled, View

MAX_SUMMED = 1_000_000
"""The most completions that one tier of rows is summed over."""

MAX_STATES, _BESIDE_DRAWS = 2**16, 256
"""The most for a single row, and the same where other rows have to be drawn anyway."""

_LINE_NODES = 128
"""About the nodes that one continuous cell, or one count without a bound, takes."""

_PADDING = 2000, 20_000
"""The terms that padding may always add to a tier, and the most that it may while it no more than triples them."""


class Incomplete(View):
    """The density on each row's set, relative to that at the row's own filled or recorded value.

    Its log mass is thus what the row adds to the log likelihood that it would have had if it were complete.

    Attributes
    ----------
    index : ndarray
        For each density a row of the block. Equal rows of a shared density have one between them.
    slots : ndarray
        For each row of the block its density's number, or one past the last if it is not among these.
    """

    def __init__(self, inner: Conditional, members: np.ndarray, marks: np.ndarray, merge: bool) -> None:
        """`marks` tells apart rows that have the same values."""
        self.inner, self.index, which = inner, members, np.arange(len(members))
        if merge and not inner.batch_shape:
            keys = np.c_[inner.points[members], marks[members]]
            _, first, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
            self.index = members[first]
        self.slots = np.full(len(inner.points), len(self.index))
        self.slots[members] = which.ravel()
        self.own = inner.points[self.index]

    def _declare(self, layout: Layout, points: np.ndarray) -> None:
        super().__init__(self.inner, layout, points, len(self.index))

    @abstractmethod
    def completed(self, y: Array) -> tuple[Array, Array]:
        """From points of shape (points, densities, width), whole rows and what to add to their log densities."""

    def at(self, values: Mapping[str, Array]) -> "Incomplete":
        moved = copy(self)
        moved.inner = self.inner.at(values)
        vars(moved).pop("_compiled", None)
        return moved

    def is_right_at(self, values: Sequence[Values]) -> bool:  # type: ignore[override]
        return self.inner.is_right_at(values)

    def log_density(self, x: Array) -> Array:
        backend, xp, inner = self.backend, self.backend.xp, self.inner
        rows, extra = self.completed(x.reshape((-1, len(self.index), x.shape[-1])))
        rows = xp.concat([backend.array(self.own[None]), rows])
        if inner.batch_shape:  # The model runs on whole data sets, in which the other rows stay as they are.
            ours = np.isin(np.arange(len(inner.points)), self.index)[:, None]
            rows = xp.where(backend.array(ours), rows[:, self.slots % len(self.index)], backend.array(inner.points))
            found = inner.log_density(rows)[:, self.index]
        else:
            found = inner.log_density(rows)
        return (found[1:] - found[:1] + extra).reshape(x.shape[:-1])


class Gaps(Incomplete):
    """The missing cells of some rows. Rows that lack fewer than others are padded with variables of a known law.

    Attributes
    ----------
    summable : bool
        Whether their completions are few enough for a grid.
    """

    def __init__(
        self, inner: Conditional, members: np.ndarray, gaps: np.ndarray, summable: bool = False, merge: bool = True
    ) -> None:
        super().__init__(inner, members, gaps, merge)
        self.all_gaps, self.gaps, self.summable, self.centred = gaps, gaps[self.index], summable, True
        self.pieces: list[tuple[Support, slice]] = []
        places, width = np.zeros(self.gaps.shape, int), 0
        for support, columns in pieces_of(inner.block.support, inner.block.width):
            own = self.gaps[:, columns]
            if size := int(own.sum(1).max()):
                places[:, columns] = width + np.maximum(own.cumsum(1) - 1, 0)
                self.pieces.append((support, slice(width, width + size)))
                width += size
        supports, widths = [s for s, _ in self.pieces], [place.stop - place.start for _, place in self.pieces]
        support = Product.of(supports, widths)
        self.places = places + width * np.arange(len(places))[:, None]
        points = np.tile(support.typical(inner.backend, width), len(places))
        points[self.places[self.gaps]] = self.own[self.gaps]
        self.used = np.isin(np.arange(len(points)), self.places[self.gaps]).reshape(-1, width)
        title = f"The missing cells of {inner.block.label.lower()}, up to {width} in each of {len(members):,} rows"
        self._declare(Titled.of(title, support, width), points.reshape(-1, width))

    def some(self, count: int, rng: np.random.Generator) -> "Gaps":
        """A sample of the rows, with the one that lacks most."""
        chosen = np.union1d(rng.permutation(self.index)[:count], self.index[self.gaps.sum(1).argmax()])
        return Gaps(self.inner, chosen, self.all_gaps)

    def completed(self, y: Array) -> tuple[Array, Array]:
        backend, xp, extra = self.backend, self.backend.xp, 0 * y[..., 0]
        for support, place in self.pieces:
            if not self.used[:, place].all():
                padding = _padding(support, y[..., place])
                extra = extra + xp.sum(xp.where(backend.array(self.used[:, place]), 0.0, padding), axis=-1)
        cells = y.reshape(len(y), -1)[:, self.places.ravel()].reshape((len(y), *self.own.shape))
        return xp.where(backend.array(self.gaps), cells, backend.array(self.own)), extra

    def to_data(self, z: Array) -> Array:
        """Whole rows, in the block's coordinates."""
        return self.completed(z[None])[0][0]


class Tail(Incomplete):
    """The values at or beyond some rows' own: above them if `side` is 1, and below if it is -1."""

    centred = False

    def __init__(self, inner: Conditional, members: np.ndarray, side: int) -> None:
        super().__init__(inner, members, np.zeros(len(inner.points)), True)
        x, support = inner.points[:, 0], inner.block.support
        self.side, self.end = side, float(support.limits(1)[int(side > 0), 0])
        self.discrete, distances = support.discrete(1).all(), np.abs(x - np.random.default_rng(0).permutation(x))
        if self.discrete:
            own: Support = Integers(0, max(np.abs(self.end - self.own).max(), 1))
            points = np.minimum(np.r_[0, distances], own.limits(1)[1, 0])
        elif np.isinf(self.end):
            own, points = Box(0.0), np.r_[distances[distances > 0], x.std() or 1.0]
        else:
            own, points = Box(0.0, 1.0), np.linspace(0.02, 0.98, 25)
        title = f"The {'upper' if side > 0 else 'lower'} tails of {len(members):,} rows of {inner.block.label.lower()}"
        self._declare(Titled.of(title, own, 1), points[:, None])

    def completed(self, y: Array) -> tuple[Array, Array]:
        xp, own = self.backend.xp, self.backend.array(self.own)
        if np.isinf(self.end):
            return own + self.side * y, 0 * y[..., 0]
        if not self.discrete:  # From the support's end, where a density may be infinite and digits matter.
            return self.end + (own - self.end) * y, xp.log(xp.abs(own - self.end))[:, 0] + 0 * y[..., 0]
        past = y > xp.abs(self.end - own)
        return xp.where(past, self.end, own + self.side * y), xp.where(past, -WALL, 0 * y)[..., 0]


def find_incomplete(density: Conditional, counted: np.ndarray, gaussian: bool) -> list[Incomplete]:
    """For the `counted` rows of a block's density. Gaps in a `gaussian` need no sum."""
    run, block = density.whole, density.block
    if block.sides is not None:
        sides = block.sides * counted
        return [Tail(density, np.flatnonzero(sides == side), side) for side in (-1, 1) if (sides == side).any()]
    if not block.marginal:
        return []
    gaps = block.gaps(run) & counted[:, None]
    found = tiers(density, gaps, 0 if gaussian else MAX_STATES)
    if not gaussian and not all(summable for _, summable in found):
        found = tiers(density, gaps, min(MAX_STATES, _BESIDE_DRAWS))
    return [Gaps(density, rows, gaps, summable) for rows, summable in found]


def tiers(density: Conditional, gaps: np.ndarray, most: int) -> list[tuple[np.ndarray, bool]]:
    """Rows to take together, and whether they can be summed, as those with at `most` so many nodes are."""
    pieces = pieces_of(density.block.support, density.block.width)
    patterns, which = np.unique(np.stack([gaps[:, c].sum(1) for _, c in pieces], 1), axis=0, return_inverse=True)
    continuous = np.array([not isinstance(support, Integers) for support, _ in pieces])
    states = np.array([getattr(support, "states", np.inf) for support, _ in pieces], float)
    states, whole = np.minimum(states, _LINE_NODES), np.array([not support.coordinatewise for support, _ in pieces])

    def nodes(pattern: np.ndarray) -> float:
        return float(np.prod(states**pattern)) if pattern[continuous].sum() < 2 else np.inf

    def terms(rows: np.ndarray, pattern: np.ndarray) -> float:
        return nodes(pattern) * (prod(density.batch_shape) if density.batch_shape else _distinct(density, gaps, rows))

    summed: list[tuple[np.ndarray, np.ndarray]] = []
    rest: dict[bytes, np.ndarray] = {}
    needed = 0.0  # The terms of the last tier's rows, without padding.
    for number in sorted(np.flatnonzero(patterns.any(1)), key=lambda each: nodes(patterns[each])):
        rows, pattern = np.flatnonzero(which.ravel() == number), patterns[number]
        if nodes(pattern) > most or terms(rows, pattern) > MAX_SUMMED:
            key = pattern[whole].tobytes()  # A direction or a composition has no padding.
            rest[key] = np.union1d(rest.get(key, rows), rows)
            continue
        if summed:
            joined, needed = (
                (np.union1d(summed[-1][0], rows), np.maximum(summed[-1][1], pattern)),
                needed + terms(rows, pattern),
            )
            if terms(*joined) <= min(needed + np.clip(2 * needed, *_PADDING), MAX_SUMMED):
                summed[-1] = joined
                continue
        summed.append((rows, pattern))
        needed = terms(rows, pattern)
    return [(rows, True) for rows, _ in summed] + [(rows, False) for rows in rest.values()]


def _distinct(density: Conditional, gaps: np.ndarray, rows: np.ndarray) -> int:
    return len(np.unique(np.where(gaps[rows], np.inf, density.points[rows]), axis=0))


def _padding(support: Support, y: Array) -> Array:
    """A normalized log density on each coordinate."""
    if isinstance(support, Real):
        return -y * y / 2 - float(np.log(2 * np.pi)) / 2
    if isinstance(support, Circular):
        return 0 * y - float(np.log(2 * np.pi))
    (lower,), (upper,) = support.limits(1).tolist()
    if isinstance(support, Integers):  # All at one value, so that a sample of the nodes need hold no others.
        return -WALL * abs(y - float(np.clip(1, lower, upper)))
    if np.isfinite(upper - lower):
        return 0 * y - float(np.log(upper - lower))
    return -abs(y - (lower if np.isfinite(lower) else upper))
