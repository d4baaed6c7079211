"""Columns with different supports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports.base import Continuous, Scales, Support
from sm_ppl.supports.grids import Grid, tensor

Piece = tuple[Any, tuple[int, ...]]


@dataclass(frozen=True)
class Product(Continuous):
    """Each piece is a support and the columns that it governs."""

    pieces: tuple[Piece, ...]

    @staticmethod
    def of(supports: Sequence[Support], widths: Sequence[int]) -> Support:
        """Supports side by side. Equal ones that apply to each coordinate separately share a piece."""
        pieces: list[Piece] = []
        for support, end, width in zip(supports, np.cumsum(widths).tolist(), widths, strict=True):
            for inner, columns in pieces_of(support, width):
                shifted = tuple(end - width + column for column in columns)
                twin = next((i for i, piece in enumerate(pieces) if piece[0] == inner and inner.coordinatewise), None)
                if twin is None:
                    pieces.append((inner, shifted))
                else:
                    pieces[twin] = (inner, pieces[twin][1] + shifted)
        return pieces[0][0] if len(pieces) == 1 else Product(tuple(pieces))

    def __str__(self) -> str:
        return " and ".join(f"{support} in columns {list(columns)}" for support, columns in self.pieces)

    @property
    def methods(self) -> tuple[str, ...]:  # type: ignore[override]
        each = [support.methods for support, _ in self.pieces]
        order = (
            ("nuts", "mala", "langevin")
            if all(methods[0] == "nuts" for methods in each)
            else ("mala", "nuts", "langevin")
        )
        return tuple(method for method in order if all(method in methods for methods in each)) or ("gibbs",)

    @property
    def jumps(self) -> bool:  # type: ignore[override]
        return any(support.jumps for support, _ in self.pieces)

    @property
    def unbounded(self) -> bool:  # type: ignore[override]
        return all(support.unbounded for support, _ in self.pieces)

    @property
    def has_edge(self) -> bool:  # type: ignore[override]
        return any(getattr(support, "has_edge", False) for support, _ in self.pieces)

    @property
    def takes_noise(self) -> bool:  # type: ignore[override]
        return all(getattr(support, "takes_noise", False) for support, _ in self.pieces)

    def select(self, chosen: np.ndarray) -> Support:
        position = np.cumsum(chosen) - 1
        pieces = [(s, tuple(position[list(columns)].tolist())) for s, columns in self.pieces if chosen[columns[0]]]
        return pieces[0][0] if len(pieces) == 1 else Product(tuple(pieces))

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return np.all([support.contains(backend, x[..., columns]) for support, columns in self._each()], axis=0)

    def outline(self, backend: Backend, x: np.ndarray) -> object:
        return [(support.outline(backend, x[..., columns]), tuple(columns)) for support, columns in self._each()]

    def discrete(self, width: int) -> np.ndarray:
        return self._merge(np, [support.discrete(len(columns)) for support, columns in self._each()])

    def limits(self, width: int) -> np.ndarray:
        return self._merge(np, [support.limits(len(columns)) for support, columns in self._each()])

    def steps(self, width: int) -> np.ndarray:
        return self._merge(np, [support.steps(len(columns)) for support, columns in self._each()])

    def period(self, width: int) -> np.ndarray:
        return self._merge(np, [support.period(len(columns)) for support, columns in self._each()])

    def approach(self, x: np.ndarray, side: np.ndarray, share: float) -> np.ndarray:
        return self._merge(np, [s.approach(x[..., c], side[..., c], share) for s, c in self._each()])

    def dimension(self, width: int) -> int:
        return sum(support.dimension(len(columns)) for support, columns in self._each())

    def project(self, xp: Any, x: Array) -> Array:
        return self._merge(xp, [support.project(xp, x[..., columns]) for support, columns in self._each()])

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        grid = tensor(support.grid(backend, x[:, columns], halvings, inner) for support, columns in self._each())
        return grid and grid._replace(points=self._merge(np, [grid.points]))

    def scales(self, backend: Backend, x: np.ndarray, robust: bool, average: Function) -> Scales:
        each = [
            support.scales(backend, x[:, c], robust, lambda f, c=c: average(lambda y: f(y[:, c])))
            for support, c in self._each()
        ]
        return Scales(*(self._merge(np, field) for field in zip(*each, strict=True)))

    def typical(self, backend: Backend, width: int) -> np.ndarray:
        return self._merge(np, [support.typical(backend, len(columns)) for support, columns in self._each()])

    def near(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._merge(np, [support.near(backend, x[..., columns], rng) for support, columns in self._each()])

    def weight(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return self._gather("weight", backend, x, scales)

    def weight_slope(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return self._gather("weight_slope", backend, x, scales)

    def remoteness(self, backend: Backend, x: Array, scales: Scales) -> Array:
        return self._gather("remoteness", backend, x, scales)

    def chart(self, backend: Backend, x: Array, u: Array) -> Array:
        return self._merge(backend.xp, [s.chart(backend, x[..., c], u[..., c]) for s, c in self._each()])

    def drift(self, backend: Backend, x: Array) -> Array:
        return self._merge(backend.xp, [s.drift(backend, x[..., c]) + 0 * x[..., c] for s, c in self._each()])

    def to_free(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([support.to_free(x[..., columns]) for support, columns in self._each()], -1)

    def from_free(self, backend: Backend, z: Array) -> tuple[Array, Array]:
        points, extras = zip(*(s.from_free(backend, z[..., place]) for s, place in self.free_pieces), strict=True)
        return self._merge(backend.xp, points), sum(extras)

    def cover(self, centre: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        each = [support.cover(centre[..., place], scale[..., place]) for support, place in self.free_pieces]
        centre, scale = (np.concatenate(parts, -1) for parts in zip(*each, strict=True))
        return centre, scale

    def jump(self, backend: Backend, z: Array, chosen: Array, uniform: Array) -> Array:
        """The jump of the piece that holds the chosen coordinate."""
        xp, moved = backend.xp, []
        for support, place in self.free_pieces:
            new = support.jump(backend, z[..., place], chosen[place], uniform)
            moved.append(xp.where(xp.sum(chosen[place]) > 0, new, z[..., place]))
        return xp.concat(moved, axis=-1)

    @cached_property
    def free_pieces(self) -> list[tuple[Any, slice]]:
        """Each support with its place among the free coordinates."""
        widths = [support.to_free(np.full((1, len(columns)), 0.5)).shape[1] for support, columns in self.pieces]
        ends = np.cumsum(widths).tolist()
        return [(piece[0], slice(end - w, end)) for piece, end, w in zip(self.pieces, ends, widths, strict=True)]

    def _each(self) -> Iterator[tuple[Any, np.ndarray]]:
        return ((support, np.array(columns)) for support, columns in self.pieces)

    def _gather(self, method: str, backend: Backend, x: Array, scales: Scales) -> Array:
        each = [getattr(s, method)(backend, x[..., c], scales.map(lambda v, c=c: v[c])) for s, c in self._each()]
        return self._merge(backend.xp, each)

    def _merge(self, xp: Any, values: Sequence[Array]) -> Array:
        order = np.argsort(np.concatenate([columns for _, columns in self.pieces]))
        return xp.concat(list(values), axis=-1)[..., order]


def pieces_of(support: Support, width: int) -> tuple[Piece, ...]:
    return support.pieces if isinstance(support, Product) else ((support, tuple(range(width))),)
