"""The objective for a support."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.base import Layout
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.objectives.base import Frozen, Objective
from sm_ppl.objectives.exact import Exact
from sm_ppl.objectives.pseudo_likelihood import PseudoLikelihood
from sm_ppl.supports import Scales


def choose_objective(objective: Objective | None, block: Layout) -> Objective:
    """The default, or the user's if it is valid. On mixed data the user's takes the columns of its kind."""
    if not isinstance(objective, Objective | None):
        raise ScoreMatchingError(f"objective={objective!r} is not valid: pass an instance, such as sm.Exact().")
    support: Any = block.support
    discrete, choice = support.discrete(block.width), {False: Exact(), True: PseudoLikelihood()}
    mixed = discrete.any() and not discrete.all()
    if discrete.any() and block.summed:
        raise ScoreMatchingError(
            f"{block.label} is discrete, so its factor must give one value for each row, not a sum."
        )
    if objective is not None:
        if objective.discrete not in discrete:
            reason: str | None = f"use {choice[not objective.discrete]}"
        else:
            reason = objective.objection(support.select(discrete == objective.discrete) if mixed else support)
        if reason:
            raise ScoreMatchingError(
                f"{block.label} has the support {support}, where {objective} is not valid: {reason}."
            )
        choice[objective.discrete] = objective
    return Mixed(choice[False], choice[True], discrete) if mixed else choice[bool(discrete.all())]


class Mixed(Objective):
    """One objective for the continuous columns and one for the discrete, each given the other's."""

    quadratic = False

    def __init__(self, smooth: Objective, stepped: Objective, discrete: np.ndarray) -> None:
        self.smooth, self.stepped, self.columns = smooth, stepped, discrete
        self.uses_scales, self.robust = smooth.uses_scales, smooth.robust
        self.second_order, self.convex = smooth.second_order, stepped.convex

    def __repr__(self) -> str:
        return f"{self.smooth} + {self.stepped}"

    def suited(self, scales: Scales) -> "Mixed":
        return Mixed(self.smooth, self.stepped.suited(scales.map(lambda each: each[self.columns])), self.columns)

    def weights(self, density: Frozen, x: Array) -> Array:
        return self.smooth.weights(*density.restrict(x, ~self.columns))

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return self.smooth.noise_shape(rows, int((~self.columns).sum()))

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        return sum(objective.loss(*view, noise) for objective, view, _ in self._halves(density, x))

    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        found = [objective.features(*view, noise) for objective, view, _ in self._halves(density, x)]
        return density.backend.xp.concat(found, axis=-1)

    def outer(self, density: Frozen, x: Array, features: Array) -> Array:
        return sum(objective.outer(*view, features[:, place]) for objective, view, place in self._halves(density, x))

    def whiten(self, density: Frozen, x: Array, features: Array, at: Array) -> Array:
        found = [each.whiten(*view, features[:, place], at[:, place]) for each, view, place in self._halves(density, x)]
        return density.backend.xp.concat(found, axis=-1)

    def _halves(self, density: Frozen, x: Array) -> Iterator[tuple[Objective, tuple[Frozen, Array], slice]]:
        size = self.smooth.features_per_column * int((~self.columns).sum())
        yield self.smooth, density.restrict(x, ~self.columns), slice(size)
        yield self.stepped, density.restrict(x, self.columns), slice(size, None)
