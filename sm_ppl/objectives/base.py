"""The contract of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.models.blocks import Block


@dataclass(frozen=True)
class Density:
    """What an objective sees of a model.

    Attributes
    ----------
    log_density : callable
        Maps a matrix of rows to their unnormalized log densities.
    scale : array
        A scale for each column.
    """

    backend: Backend
    block: Block
    log_density: Function
    scale: Array

    def score(self, x: Array) -> Array:
        return self.backend.grad(self.log_density)(x)

    def call(self, function: Function, x: Array, name: str) -> Array:
        """Apply a user's function of the data. It may give a value for each coordinate or for each row."""
        xp, values = self.backend.xp, self.block.split(x, (len(x),))
        result = self.backend.evaluate(function, values if len(values) > 1 else next(iter(values.values())))
        result = self.block.join(xp, result) if isinstance(result, dict) else self.backend.array(result)
        if result.ndim and (
            len(result) != len(x) or result.reshape(len(x), -1).shape[1] not in (1, x.shape[1])
        ):
            raise ScoreMatchingError(
                f"{name} gave shape {tuple(result.shape)}. Return an array shaped like the data."
            )
        return xp.broadcast_to(
            self.backend.floating(result.reshape(len(x) if result.ndim else 1, -1)), x.shape
        )


class Objective(ABC):
    """A loss for each row, as a pure function of a density, the data and standard normal noise."""

    @property
    def uses_scale(self) -> bool:
        """Whether the loss depends on the columns' scales."""
        return False

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        """The shape of the noise, with rows on the first axis."""
        return (rows, 0)

    @abstractmethod
    def loss(self, density: Density, x: Array, noise: Array) -> Array:
        """One value for each row."""

    @abstractmethod
    def features(self, density: Density, x: Array, noise: Array) -> Array:
        """For each row a vector f, linear in the log density, such that the loss is |f|^2 / 2 + linear terms."""
