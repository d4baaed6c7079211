"""The contract of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.densities.base import Context, Density, Layout
from sm_ppl.densities.networks import NetworkDensity
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Scales, Support


@dataclass(frozen=True)
class Frozen:
    """What an objective sees of a density at fixed parameters and context: some columns, given the rest.

    Attributes
    ----------
    log_density : callable
        Maps a matrix of rows to their unnormalized log densities.
    embed : callable
        Maps such a matrix to one with all of the layout's columns, of which `columns` picks ours.
    own_score : callable or None
        The score, where a network on the real line gives it directly.
    at_noise : callable or None
        For a noise-conditional density, gives it at a sigma for each row.
    forward : bool
        Whether the back end's one-pass Laplacian is to be used on `log_density`.
    conditionals : callable or None
        From rows, a function of other values for them: the log density of each entry, given the rest of its row.
    """

    backend: Backend
    layout: Layout
    support: Any
    log_density: Function
    scales: Scales
    embed: Function = lambda x: x
    columns: Any = ...
    own_score: Function | None = None
    at_noise: Function | None = None
    forward: bool = False
    conditionals: Function | None = None

    @classmethod
    def of(cls, density: Density, params: Any, context: Context, scales: Scales) -> "Frozen":
        def at_noise(sigma: Array) -> Frozen:
            return cls.of(density, params, context._replace(sigma=sigma), scales)

        def conditionals(x: Array) -> Function:
            assert density.pairwise is not None
            return partial(density.pairwise.conditionals, density.pairwise.coefficients(density.backend.xp, params, x))

        return cls(
            density.backend,
            density.layout,
            density.layout.support,
            lambda x: density.log_density(params, x, context),
            scales,
            own_score=(lambda x: density.score(params, x, context)) if isinstance(density, NetworkDensity) else None,
            at_noise=at_noise if density.noise_conditional else None,
            conditionals=conditionals if density.pairwise else None,
        )

    def local_score(self, x: Array) -> Function:
        """The score as a function of the local coordinates around `x`."""
        if score := self.own_score:
            return lambda u: score(x + u)
        return self.backend.grad(lambda u: self.log_density(self.support.chart(self.backend, x, u)))

    def column_scores(self, x: Array) -> Function:
        """`local_score`, or something cheaper with the same value and the same diagonal of its Jacobian at zero."""
        if self.conditionals is None:
            return self.local_score(x)
        conditionals = self.conditionals(x)
        return self.backend.grad(lambda u: conditionals(self.support.chart(self.backend, x, u)))

    def score(self, x: Array) -> Array:
        return self.column_scores(x)(self.backend.xp.zeros_like(x))

    def restrict(self, x: Array, chosen: np.ndarray) -> tuple["Frozen", Array]:
        """The density of the flagged columns with the others held at `x`, and those columns of `x`."""
        ours, others = np.flatnonzero(chosen), np.flatnonzero(~chosen)

        def embed(y: Array) -> Array:
            return self.backend.xp.concat([y, x[:, others]], axis=-1)[:, np.argsort([*ours, *others])]

        restricted = Frozen(
            self.backend,
            self.layout,
            self.support.select(chosen),
            lambda y: self.log_density(embed(y)),
            self.scales.map(lambda values: values[ours]),
            embed,
            ours,
        )
        return restricted, x[:, ours]

    def call(self, function: Function, x: Array, name: str) -> Array:
        """Apply a user's function of the data. It may give a value for each coordinate or for each row."""
        xp, x = self.backend.xp, self.embed(x)
        values = self.layout.split(x, (len(x),))
        result = self.backend.evaluate(function, values if len(values) > 1 else next(iter(values.values())))
        result = self.layout.join(xp, result) if isinstance(result, dict) else self.backend.array(result, x)
        if result.ndim and (len(result) != len(x) or result.reshape(len(x), -1).shape[1] not in (1, x.shape[1])):
            raise ScoreMatchingError(f"{name} gave shape {tuple(result.shape)}. Return an array shaped like the data.")
        result = self.backend.floating(result.reshape(len(x) if result.ndim else 1, -1))
        return xp.broadcast_to(result, x.shape)[:, self.columns]


class Objective(ABC):
    """A loss for each row, as a pure function of a density, the data and standard normal noise.

    The loss is ``outer(features)`` plus terms that are linear in the log density.

    Attributes
    ----------
    quadratic : bool
        Whether `outer` is half the squared norm.
    convex : bool
        Whether `outer` is convex.
    discrete : bool
        Whether it is for discrete columns.
    second_order : bool
        Whether it takes second derivatives in the data, and so needs a density without kinks.
    by_column : bool
        Whether it is a sum over columns, of terms that read only each one's conditional.
    canonical : bool
        Whether the curvature of `outer` is the expected one at any data, so that Gauss-Newton's matrix is the Hessian.
    """

    quadratic = True
    convex = True
    discrete = False
    second_order = False
    by_column = False
    canonical = False
    uses_scales = False
    robust = False
    features_per_column = 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def calls_user(self) -> bool:
        """Whether it holds a function of the user's, such as a weight."""
        return any(callable(each) or getattr(each, "calls_user", False) for each in vars(self).values())

    def objection(self, support: Support) -> str | None:
        """Why this objective is not valid on a support of its kind, and which to use, if it is not."""
        return None

    def suited(self, scales: Scales) -> "Objective":
        """This objective, for columns with these NumPy scales."""
        return self

    def weights(self, density: Frozen, x: Array) -> Array:
        """The weight of each entry of the data."""
        return density.backend.xp.ones_like(x)

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        """The shape of the noise, with rows on the first axis."""
        return (rows, 0)

    @abstractmethod
    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        """One value for each row."""

    @abstractmethod
    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        """For each row a vector that is linear in the log density."""

    def outer(self, density: Frozen, x: Array, features: Array) -> Array:
        return density.backend.xp.sum(features * features, axis=-1) / 2

    def whiten(self, density: Frozen, x: Array, features: Array, at: Array) -> Array:
        """Multiply `features` by a root of the expected curvature of `outer` at the features `at`."""
        return features
