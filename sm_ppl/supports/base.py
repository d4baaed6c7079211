"""The contract of a support. Methods take rows flat, with the coordinates on the last axis."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports.grids import Grid, line, tensor

ROUNDING = 5e-3
"""How far a norm or a sum may be from one, so that data printed to three decimals is accepted."""

_TIGHT_CORRELATION = 0.9
"""Past this a grid on two columns follows their principal axes."""


class Scales(NamedTuple):
    """For each column: its centre, its spread, and a typical distance from the edge of a region."""

    centre: Array
    spread: Array
    depth: Array

    def map(self, function: Function) -> "Scales":
        return Scales(*map(function, self))


class Support(ABC):
    """A set of rows.

    Attributes
    ----------
    methods : tuple of str
        The samplers that suit it, the default first.
    unbounded : bool
        Whether a flat density on it would be improper.
    coordinatewise : bool
        Whether it constrains each coordinate separately, so that any number of columns can share it.
    jumps : bool
        Whether it has a `jump`.
    """

    methods: tuple[str, ...] = ("nuts", "mala", "langevin")
    unbounded = False
    coordinatewise = False
    jumps = False

    @abstractmethod
    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        """For each row, whether it lies in the set or on its edge."""

    def shaped(self, event_shape: tuple[int, ...]) -> "Support":
        """This support, for rows of the given shape."""
        return self

    def outline(self, backend: Backend, x: np.ndarray) -> object:
        """Something that is equal for two supports that agree around the rows `x`."""
        return self

    def select(self, chosen: np.ndarray) -> "Support":
        """The support of the flagged columns."""
        return self

    def discrete(self, width: int) -> np.ndarray:
        """Which columns are discrete."""
        return np.zeros(width, bool)

    def limits(self, width: int) -> np.ndarray:
        """Each column's lower and upper bound, of shape (2, width), infinite where it may run off."""
        return np.outer([-np.inf, np.inf], np.ones(width))

    def period(self, width: int) -> np.ndarray:
        """What can be added to each column without changing the point."""
        return np.zeros(width)

    def approach(self, x: np.ndarray, side: np.ndarray, share: float) -> np.ndarray:
        """Move the entries where `side` is -1 or 1 to `share` of their distance from that edge."""
        return x

    def dimension(self, width: int) -> int:
        """How many continuous values a row is free to take."""
        return int((~self.discrete(width)).sum())

    def project(self, xp: Any, x: Array) -> Array:
        """Put rows that rounding has moved off a curved set back on it."""
        return x

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        """A quadrature rule, as the module `grids` describes them, or None if it would be too large."""
        z = self.to_free(x)
        axes = np.eye(z.shape[1])
        if z.shape[1] == 2 and len(z) > 2 and abs(np.corrcoef(z.T)[0, 1]) > _TIGHT_CORRELATION:
            axes = np.array([[1, 1], [1, -1]]) * z.std(0)
        grid = tensor(line(column, halvings, inner) for column in (z @ np.linalg.inv(axes)).T)
        if grid is None:
            return None
        points, extra = map(backend.numpy, self.from_free(backend, backend.array(grid.points @ axes)))
        return Grid(points, grid.log_weights + extra + np.linalg.slogdet(axes)[1])

    def scales(self, backend: Backend, x: np.ndarray, robust: bool, average: Function) -> Scales:
        """Each spread is in units that give a Gaussian its standard deviation.

        `x` may be a sample of the rows, and ``average(f)`` is the mean of ``f(rows)`` over all of them.
        """
        centre, mean = np.median(x, axis=0), average(lambda y: y)
        spread = np.sqrt(np.pi / 2) * average(lambda y: np.abs(y - mean))
        if robust:
            median = np.median(np.abs(x - centre), axis=0)
            spread = np.where(median > 0, 1.4826 * median, spread)
        return Scales(centre, spread, spread)

    def typical(self, backend: Backend, width: int) -> np.ndarray:
        """One point of the set."""
        free = np.full(self.to_free(np.full((1, width), 0.5)).shape, 0.5)
        return backend.numpy(self.from_free(backend, backend.array(free))[0])[0]

    def near(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Other points of the set."""
        free = self.to_free(x)
        moved = free + rng.uniform(0.05, 0.1, free.shape) * (1 + np.abs(free))
        moved = backend.numpy(self.from_free(backend, backend.array(moved))[0])
        return np.where(self.contains(backend, moved)[..., None], moved, x)

    def steps(self, width: int) -> np.ndarray:
        """The gap between the states of each discrete column."""
        return np.full(width, getattr(self, "step", 1))

    def counts(self, width: int) -> np.ndarray:
        """How many states each column has, which is infinite unless it is discrete and bounded."""
        return np.where(self.discrete(width), np.diff(self.limits(width), axis=0)[0] / self.steps(width) + 1, np.inf)

    def other(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`near`, where no discrete entry is left as it was by chance."""
        moved, upper, step = self.near(backend, x, rng), self.limits(x.shape[-1])[1], self.steps(x.shape[-1])
        stepped = np.where((moved == x) & self.discrete(x.shape[-1]), x + np.where(x < upper, step, -step), moved)
        return np.where(self.contains(backend, stepped)[..., None], stepped, moved)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        """The coordinates that samplers move in. There may be more or fewer of them than columns."""
        return x

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        """The point, and what to add to its log density to get that of `z`."""
        return z, 0.0

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Adjust the free coordinates' centre and scale over which tempering looks for modes."""
        return centre, scale

    def jump(self, backend: Backend, z: Array, chosen: Array, uniform: Array) -> Array:
        """A symmetric proposal of a distant point.

        `chosen` is one at a random coordinate and zero elsewhere, and `uniform` has a value for each row.
        """
        return z


class Continuous(Support):
    """A set on which densities have a score. The defaults are those of a flat space.

    Attributes
    ----------
    has_edge : bool
        Whether the objective needs a weight that vanishes on an edge.
    takes_noise : bool
        Whether data stays in the set when Gaussian noise is added.
    """

    has_edge = False
    takes_noise = False

    def weight(self, backend: Backend, x: Array, scales: Scales) -> Array:
        """The default weight h of each coordinate."""
        return backend.xp.broadcast_to(scales.spread**2, x.shape)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        """``d_j h_j``. This default holds where each h_j depends on its own coordinate alone."""
        return backend.grad(lambda y: self.weight(backend, y, scales))(x)

    def chart(self, backend: Backend, x: Array, u: Array) -> Array:
        """The point at local coordinates `u` around `x`. Derivatives are taken in `u`, at zero."""
        return x + u

    def drift(self, backend: Backend, x: Array) -> Array:
        """What the chart's volume adds to the slope of a weight, as a multiple of the weight."""
        return 0.0

    def remoteness(self, backend: Backend, x: Array, scales: Scales) -> Array:
        """The squared distance of each coordinate from the data's centre, by which outliers are told."""
        return ((x - scales.centre) / scales.spread) ** 2 * self.unbounded


def taper(distance: Array, scale: Array) -> Array:
    """Zero to second order on an edge, and one far from it. First order fails where the density is infinite."""
    return (distance / (distance + scale)) ** 2
