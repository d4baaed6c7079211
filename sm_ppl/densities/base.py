"""The contract of a density, and the layout of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.pairwise import Pairwise
from sm_ppl.errors import listed
from sm_ppl.supports import Support
from sm_ppl.supports.frames import Frame


class Part(NamedTuple):
    """An observed site, an argument of the model, or one array that is both."""

    name: str
    event_shape: tuple[int, ...]
    is_site: bool = True
    argument: str | None = None
    support: Support | None = None


@dataclass(frozen=True)
class Layout:
    """One or more variables, flattened side by side into a matrix of rows and coordinates.

    Attributes
    ----------
    summed : bool
        Whether the log density is known only as a total over the rows.
    frame : Frame or None
        Where bounds vary, the map from `support` to each row's own. Rows and log densities are then on `support`.
    """

    parts: tuple[Part, ...]
    support: Support
    summed: bool = False
    frame: Frame | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return f"Site {listed([part.name for part in self.parts])}"

    @property
    def width(self) -> int:
        return sum(prod(part.event_shape) for part in self.parts)

    def join(self, xp: Any, values: Mapping[str, Array]) -> Array:
        """Put the parts side by side, each flattened, on the last axis."""
        flat = []
        for part in self.parts:
            value = values[part.name]
            batch = value.shape[: value.ndim - len(part.event_shape)]
            flat.append(xp.reshape(value, (*batch, prod(part.event_shape))))
        return xp.concat(flat, axis=-1) if len(flat) > 1 else flat[0]

    def split(self, x: Array, batch: tuple[int, ...]) -> dict[str, Array]:
        """Undo `join`, giving the leading axes the shape `batch`."""
        ends = np.cumsum([prod(part.event_shape) for part in self.parts]).tolist()
        pieces = [x[..., a:b] for a, b in zip([0, *ends], ends, strict=False)] if len(ends) > 1 else [x]
        return {p.name: v.reshape((*batch, *p.event_shape)) for p, v in zip(self.parts, pieces, strict=True)}

    def export(self, x: np.ndarray, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        """`split`, with the parts that are discrete as integers."""
        discrete = self.split(self.support.discrete(self.width), ())
        return {name: v.astype(int) if discrete[name].all() else v for name, v in self.split(x, batch).items()}


class Context(NamedTuple):
    """What a density is conditional on, beside its parameters.

    Attributes
    ----------
    covariates : dict
        The rows' arguments, by name. Empty where a model already holds them.
    sigma : array or None
        Each row's noise level, for a noise-conditional density.
    """

    covariates: Mapping[str, Array] = MappingProxyType({})
    sigma: Array = None


class Density(ABC):
    """A log density up to a constant, as a pure function of parameters, rows and context.

    Attributes
    ----------
    has_values : bool
        False where only the score is known.
    noise_conditional : bool
        Whether it reads the context's sigma.
    standalone : bool
        Whether it takes any number of rows, in any order, and so needs no covariates.
    pairwise : Pairwise or None
        Its structure, if it has one in which `params` are the natural parameters.
    """

    backend: Backend
    layout: Layout
    has_values = True
    noise_conditional = False
    standalone = False
    pairwise: Pairwise | None = None

    @abstractmethod
    def log_density(self, params: Any, x: Array, context: Context) -> Array:
        """One value for each row of the matrix `x`."""

    def score(self, params: Any, x: Array, context: Context) -> Array:
        return self.backend.grad(lambda y: self.log_density(params, y, context))(x)
