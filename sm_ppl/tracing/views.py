"""A model's density on a set whose mass is wanted. Rules and samplers take it as they take a block's."""

from copy import copy
from dataclasses import dataclass
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.densities.base import Layout, Part
from sm_ppl.supports import Support
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import count_of


@dataclass(frozen=True)
class Titled(Layout):
    title: str = ""

    @classmethod
    def of(cls, title: str, support: Support, width: int) -> "Titled":
        return cls((Part("", (width,)),), support, title=title)

    @property
    def label(self) -> str:
        return self.title


class View(Conditional):
    """One density, or a batch of them on a single axis."""

    normalized = has_closed_form = False

    def __init__(self, like: Conditional, layout: Layout, points: np.ndarray, densities: int) -> None:
        self.backend, self.whole, self.run = like.backend, like.whole, like.run
        self.block, self.points = layout, points  # type: ignore[assignment]
        self.batch_shape = (densities,) * (densities > 1)

    def is_right_at(self, values: object) -> bool:
        return True

    def to_data(self, z: Array) -> Array:
        return z


class Stacked(View):
    """A density at each of several draws of the parameters, as one batch."""

    def __init__(self, density: Conditional, draws: Values) -> None:
        self.density, self.draws = density, dict(draws)
        self.shape = count_of(draws), prod(density.batch_shape), density.block.width
        super().__init__(density, density.block, density.points, prod(self.shape[:2]))

    def log_density(self, x: Array) -> Array:
        xp, each = self.backend.xp, self.backend.vmap(lambda own, values: self.density.at(values).log_density(own))
        found = each(xp.permute_dims(x.reshape((-1, *self.shape)), (1, 0, 2, 3)), self.draws)
        return xp.permute_dims(found, (1, 0, 2)).reshape(x.shape[:-1])


def around(density: Conditional, points: np.ndarray) -> Conditional:
    """The same density, with other points to centre its grids and start its chains."""
    moved = copy(density)
    moved.points = points
    return moved
