"""A set that the user describes by a function."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.base import Continuous, Scales, taper


@dataclass(frozen=True)
class Region(Continuous):
    """The support ``inside(x) > 0``.

    Parameters
    ----------
    inside : callable
        Maps a batch of rows to one value for each: positive inside, zero on the edge and negative outside.
        It must be continuous, such as a distance, and not a boolean test. It may close over covariates, to give
        each row a region of its own.
    """

    inside: Function
    event_shape: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()  # Their shape, if each has its own region.
    methods = ("mala", "nuts")
    has_edge = True

    def __str__(self) -> str:
        return "region"

    def shaped(self, event_shape: tuple[int, ...]) -> "Region":
        return replace(self, event_shape=event_shape)

    def evaluate(self, backend: Backend, rows: Array) -> Array:
        return backend.evaluate(self.inside, rows)

    def depth(self, backend: Backend, x: Array) -> Array:
        if self.rows:
            return self._depth_by_row(backend, x)
        depth = self.evaluate(backend, x.reshape((-1, *self.event_shape)))
        if tuple(depth.shape) != (np.prod(x.shape[:-1]),) or not backend.xp.isdtype(depth.dtype, "real floating"):
            raise ScoreMatchingError(
                "region(inside) must give one real number for each row: zero on the edge, not a boolean."
            )
        return depth.reshape(x.shape[:-1])

    def _depth_by_row(self, backend: Backend, x: Array) -> Array:
        """`x` holds whole data sets, or else points that every row is asked about, and the least depth counts."""
        xp, shape = backend.xp, (*self.rows, *self.event_shape)
        each = backend.vmap(lambda rows: self.evaluate(backend, xp.broadcast_to(rows, shape)))
        if prod(x.shape) % prod(shape) or x.shape[-2] == 1:
            return xp.min(each(x.reshape((-1, *self.event_shape))).reshape((*x.shape[:-1], -1)), axis=-1)
        return each(x.reshape((-1, *shape))).reshape(x.shape[:-1])

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return backend.numpy(self.depth(backend, backend.array(x))) >= 0

    def outline(self, backend: Backend, x: np.ndarray) -> object:
        return backend.numpy(self.depth(backend, backend.array(x))).tobytes()

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> None:
        return None

    def scales(self, backend: Backend, x: np.ndarray, robust: bool, average: Function) -> Scales:
        def depth(rows: np.ndarray) -> np.ndarray:
            return backend.numpy(self.depth(backend, backend.array(rows)))[:, None]

        spread = super().scales(backend, depth(x), robust, lambda f: average(lambda y: f(depth(y)))).spread
        if not spread > 0:
            raise ScoreMatchingError("region(inside) is the same for every row. It must fall to zero at the edge.")
        return super().scales(backend, x, robust, average)._replace(depth=np.full(x.shape[1], spread[0]))

    def weight(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return scales.spread**2 * taper(self.depth(backend, x)[..., None], scales.depth)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return scales.spread**2 * backend.grad(lambda y: taper(self.depth(backend, y), scales.depth[0]))(x)

    def remoteness(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return ((x - scales.centre) / scales.spread) ** 2

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Any wider, and hardly a draw would fall inside.
        return centre, scale / 10

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        return z, backend.xp.where(self.depth(backend, backend.stop_gradient(z)) > 0, 0.0, -np.inf)
