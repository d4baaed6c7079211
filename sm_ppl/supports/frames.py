"""Bounds that differ by row or move with the parameters, and the fixed support that rows are mapped to."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.base import Support
from sm_ppl.supports.box import SINGLE_PRECISION
from sm_ppl.supports.kinds import elementary
from sm_ppl.supports.parse import between, is_interval
from sm_ppl.supports.product import Product, pieces_of

WALL = 1000.0
"""The fall in log density past a count's own bound. It is finite for the objectives' sake, and its exp is zero."""

_EDGE = 1e-12
"""How far inside its bounds a value on one is put, on a log scale or where the bound moves."""


class Ends(NamedTuple):
    """Lower and upper bounds, which are infinite where there is none. They serve as a host's constraint would."""

    lower_bound: Array
    upper_bound: Array
    is_discrete: bool = False
    event_dim: int = 0

    @classmethod
    def of(cls, backend: Backend, constraint: Any) -> "Ends":
        """Those of one constraint or support, in the shape that they were given."""
        own = elementary(constraint)
        own = own if is_interval(own) else None
        lower = getattr(own, "lower_bound", getattr(own, "lower", -np.inf))
        upper = getattr(own, "upper_bound", getattr(own, "upper", np.inf))
        discrete = own.discrete(1).all() if isinstance(own, Support) else getattr(own, "is_discrete", False)
        return cls(backend.floating(backend.array(lower)), backend.floating(backend.array(upper)), bool(discrete))

    @classmethod
    def listed(cls, backend: Backend, constraint: Any) -> list[Array]:
        """The lower and the upper bound of one constraint, or of each in a list."""
        each = constraint if type(constraint) in (list, tuple) else [constraint]
        return [end for own in each for end in cls.of(backend, own)[:2]]

    @classmethod
    def by_row(cls, backend: Backend, constraint: Any, rows: tuple[int, ...], event: tuple[int, ...]) -> "Ends":
        """As matrices of rows and columns, for one constraint or a list with one for each column."""
        if type(constraint) in (list, tuple):
            return cls.joined(backend, [cls.by_row(backend, each, rows, ()) for each in constraint])
        ends, shape = cls.of(backend, constraint)[:2], (*rows, *event)
        for end in ends:
            if end.ndim > len(shape) or any(
                a not in (1, b) for a, b in zip(end.shape[::-1], shape[::-1], strict=False)
            ):
                raise ScoreMatchingError(
                    f"the support has bounds of shape {tuple(end.shape)}, which do not broadcast to the values' shape "
                    f"{shape}. Give the bounds of each row an axis for its columns, as in low[:, None]."
                )
        return cls(*(backend.xp.broadcast_to(end, shape).reshape(prod(rows), prod(event)) for end in ends))

    @classmethod
    def joined(cls, backend: Backend, each: Sequence["Ends"]) -> "Ends":
        return cls(*(backend.xp.concat([ends[side] for ends in each], axis=-1) for side in (0, 1)))

    def finite(self, xp: Any) -> tuple[Array, Array]:
        """Where there is a lower bound, and where an upper."""
        return xp.abs(self.lower_bound) < np.inf, xp.abs(self.upper_bound) < np.inf

    def span(self, xp: Any, below: Array, above: Array) -> tuple[Array, Array]:
        """The origin and the unit that map the flagged bounds to zero and one, or a lone one to zero."""
        lower, upper = xp.where(below, self.lower_bound, 0.0), xp.where(above, self.upper_bound, 0.0)
        return xp.where(below, lower, upper), xp.where(below & above, upper - lower, 1.0)

    def interior(self, xp: Any) -> Array:
        """A value between them."""
        below, above = self.finite(xp)
        origin, unit = self.span(xp, below, above)
        return origin if self.is_discrete else origin + xp.where(below, unit, -unit) / 2


class Frame(NamedTuple):
    """A map from a fixed support to each row's own, so that all other code sees one support.

    A column is shifted to start at zero and, between two bounds, scaled to end at one. Each flag is for a column.

    Attributes
    ----------
    below, above : ndarray
        Whether that bound is mapped so.
    free : ndarray
        Whether only some rows have a bound. Then the fixed support is the real line, by a log or a logit.
    walled : ndarray
        Whether it is a count. It stays as it is, with no mass beyond its own row's bounds.
    by_row, moves : bool
        Whether any bound differs between rows, and whether any depends on the parameters.
    """

    below: np.ndarray
    above: np.ndarray
    free: np.ndarray
    walled: np.ndarray
    by_row: bool
    moves: bool

    @classmethod
    def find(cls, backend: Backend, ends: Ends, moving: np.ndarray, discrete: np.ndarray) -> "Frame | None":
        """None if the bounds are the same in every row, and none is flagged as `moving`."""
        both = np.stack(list(map(backend.numpy, ends[:2])))
        by_row, finite = (both != both[:, :1]).any((0, 1)), np.isfinite(both)
        if (moving & discrete).any():
            raise ScoreMatchingError(
                "the bounds of its counts depend on parameters, which no gradient can move. Fit each likely value of "
                "the bound, and compare the fits."
            )
        if not (varies := by_row | moving).any():
            return None
        free = varies & ~discrete & (finite != finite[:, :1]).any((0, 1))
        below, above = finite[:, 0] & varies & ~discrete & ~free
        return cls(below, above, free, varies & discrete, bool(by_row.any()), bool(moving.any()))

    @classmethod
    def on_the_line(cls, width: int) -> "Frame":
        """From the real line, to any bounds."""
        none = np.zeros(width, bool)
        return cls(none, none, ~none, none, True, False)

    def support(self, hull: Support, columns: slice = slice(None)) -> Support:
        """The fixed support of some columns, given one that holds every row's."""
        below, above, free = (flags[columns] for flags in self[:3])
        if not (below | above | free).any():
            return hull
        own = {column: piece for piece, places in pieces_of(hull, len(free)) for column in places}
        for column in np.flatnonzero(below | above | free).tolist():
            upper = float(below[column]) if above[column] else np.inf
            own[column] = between(0.0 if below[column] else -np.inf, upper)
        return Product.of([own[column] for column in range(len(free))], [1] * len(free))

    def to_data(self, backend: Backend, ends: Ends, z: Array) -> tuple[Array, Array]:
        """The values, and what to add to their log density, for each entry."""
        xp, (below, above, origin, unit) = backend.xp, self._span(backend, ends)
        extra = xp.log(unit) + 0 * z
        if self.free.any():
            bent = (below | above) & backend.array(self.free)
            t = xp.where(bent, z, 0.0)
            log_share = -xp.logaddexp(xp.zeros_like(t), -t)
            log_gap = xp.where(below & above, log_share, xp.where(below, t, -t))
            z = xp.where(bent, xp.where(below, xp.exp(log_gap), -xp.exp(log_gap)), z)
            extra = extra + xp.where(bent, xp.where(below & above, 2 * log_share - t, log_gap), 0.0)
        x = origin + unit * z
        if self.moves or self.free.any():  # A value that rounds on to a bound may have no density.
            for side, flagged, end in ((1, below, ends.lower_bound), (-1, above, ends.upper_bound)):
                end = xp.where(flagged, end, 0.0)
                nearest = end + side * _EDGE * xp.abs(end)
                x = xp.where(flagged & (side * (x - nearest) < 0), nearest, x)
        if self.walled.any():
            past = ~self.contains(backend, ends, x) & backend.array(self.walled)
            nearest = xp.where(x < ends.lower_bound, ends.lower_bound, ends.upper_bound)
            x, extra = xp.where(past, nearest, x), xp.where(past, -WALL, extra)
        return x, extra

    def from_data(self, backend: Backend, ends: Ends, x: Array) -> Array:
        """Undo `to_data`. A value past a bound is put just inside it, so ask `contains` as well."""
        xp, (below, above, origin, unit) = backend.xp, self._span(backend, ends)
        z, free = (x - origin) / unit, backend.array(self.free)
        least = backend.array(_EDGE * (self.free | self.moves))
        most = xp.where(below, 1 - least, -least)
        z = xp.where(below & (z < least), least, xp.where(above & (z > most), most, z))
        if not self.free.any():
            return z
        low, high = xp.where(free & below, z, 1.0), xp.where(free & above, xp.where(below, 1 - z, -z), 1.0)
        return xp.where(free & (below | above), xp.log(low / high), z)

    def contains(self, backend: Backend, ends: Ends, x: Array) -> Array:
        """For each entry."""
        xp, room = backend.xp, 0.0 if self.moves else SINGLE_PRECISION
        lower, upper = (xp.where(xp.abs(end) < np.inf, room * xp.abs(end), 0.0) for end in ends[:2])
        return (x >= ends.lower_bound - lower) & (x <= ends.upper_bound + upper)

    def _span(self, backend: Backend, ends: Ends) -> tuple[Array, Array, Array, Array]:
        xp, free = backend.xp, backend.array(self.free)
        (has_lower, has_upper), mapped = ends.finite(xp), backend.array(self.below | self.above | self.free)
        below, above = has_lower & mapped, has_upper & mapped
        origin, unit = ends.span(xp, below, above)
        # A later batch may lack a bound that the first rows had, and must not pass for one of them.
        same = free | ((below == backend.array(self.below)) & (above == backend.array(self.above)))
        return below, above, xp.where(same, origin, np.nan), unit
