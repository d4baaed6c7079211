"""What the families share: packed matrices, and joining parameters into one natural vector."""

from typing import Any, ClassVar

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.densities.unnormalized import ExponentialFamilyBase
from sm_ppl.errors import ScoreMatchingError


def upper(size: int, diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of an upper triangle, row by row."""
    rows, columns = np.triu_indices(size, int(not diagonal))
    return rows, columns


def products(x: Array, diagonal: bool) -> Array:
    rows, columns = upper(x.shape[-1], diagonal)
    return x[..., rows] * x[..., columns]


def quadratic_form(backend: Backend, x: Array) -> Array:
    """The statistics whose product with a packed matrix A is x' A x."""
    rows, columns = upper(x.shape[-1], True)
    return products(x, True) * backend.array(2.0 - (rows == columns), x)


def side(length: int, diagonal: bool) -> int:
    """The size of the matrix that has `length` packed entries."""
    return round((np.sqrt(8 * length + 1) - 1) / 2) + (not diagonal)


class Family(ExponentialFamilyBase):
    """A ready-made family.

    Attributes
    ----------
    diagonal : bool
        Whether its packed matrices include their diagonal.
    """

    diagonal: ClassVar[bool] = True

    @classmethod
    def pack(cls, matrix: Any) -> Array:
        """Turn a symmetric matrix into the vector that the family takes: its upper triangle, row by row."""
        matrix = cls._array(matrix)
        return matrix[(..., *upper(matrix.shape[-1], cls.diagonal))]

    @classmethod
    def unpack(cls, packed: Any) -> Array:
        """Undo `pack`."""
        packed, xp = cls._array(packed), cls.backend.xp
        size = side(packed.shape[-1], cls.diagonal)
        index = np.zeros((size, size), int)
        index[upper(size, cls.diagonal)] = 1 + np.arange(packed.shape[-1])
        return xp.concat([0 * packed[..., :1], packed], axis=-1)[..., np.maximum(index, index.T)]

    @classmethod
    def _array(cls, value: Any) -> Array:
        return cls.backend.floating(cls.backend.array(value))

    def _declare(self, statistics: Function, support: Any, size: int | None, **parameters: Any) -> None:
        """Each parameter is a value and the shape that its last axes must have."""
        flat = []
        for name, (given, shape) in parameters.items():
            value = self._array(given)
            batch = value.shape[: max(value.ndim - len(shape), 0)]
            if tuple(value.shape[len(batch) :]) != shape:
                raise ScoreMatchingError(
                    f"{type(self).__name__} needs {name} to end in shape {shape}, but it has shape "
                    f"{tuple(value.shape)}. A symmetric matrix is passed as {type(self).__name__}.pack(matrix)."
                )
            flat.append(value.reshape((*batch, int(np.prod(shape)))))
        xp, batch = self.backend.xp, np.broadcast_shapes(*(value.shape[:-1] for value in flat))
        natural = xp.concat([xp.broadcast_to(value, (*batch, value.shape[-1])) for value in flat], axis=-1)
        super().__init__(
            lambda x: xp.concat(statistics(x), axis=-1),
            natural,
            support=support,
            event_shape=() if size is None else size,
        )

    @classmethod
    def _size(cls, value: Any, axis: int = -1) -> int:
        shape = cls._array(value).shape
        if len(shape) < -axis:
            raise ScoreMatchingError(
                f"{cls.__name__} needs a first parameter with {-axis} axes, not shape {tuple(shape)}."
            )
        return int(shape[axis])
