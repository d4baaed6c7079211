"""The families that `fit_graph` takes, from the statistics of the ready-made ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.densities.base import Layout, Part
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.losses import Binary, Design, GraphLoss, Smooth
from sm_ppl.families.directional import circle_statistics
from sm_ppl.families.pairwise import power_statistics
from sm_ppl.objectives import Exact, Frozen, PseudoLikelihood, choose_objective
from sm_ppl.objectives.weights import require_enough_weight
from sm_ppl.supports import Box, Circular, Integers, Real, Support


@dataclass(frozen=True)
class GraphFamily:
    """`powers` are a `PairwisePower`'s a and b."""

    support: Support
    powers: tuple[float, float] | None = None

    def block(self, width: int) -> Layout:
        return Layout((Part("x", (width,), support=self.support),), self.support)

    def statistics(self, xp: Any, x: Array) -> tuple[list[Array], list[Array]]:
        """Of each column: those that interact, scaled so that a block's norm is its penalty, and its own."""
        if self.powers is None:
            return [2**0.25 * each for each in circle_statistics(xp, x)], circle_statistics(xp, x)
        single, paired = power_statistics(xp, x, *self.powers)
        return [2**0.5 * paired], [single, paired * paired]

    def loss(self, backend: Backend, x: np.ndarray, objective: Any) -> GraphLoss:
        block = self.block(x.shape[1])
        objective = choose_objective(objective, block)
        if isinstance(objective, PseudoLikelihood):
            return Binary(x)
        if not isinstance(objective, Exact):
            raise ScoreMatchingError(f"fit_graph takes Exact, or PseudoLikelihood for 'ising', but not {objective}.")
        scales = self.support.scales(backend, x, objective.robust, lambda function: function(x).mean(0))
        density = Frozen(backend, block, self.support, lambda y: y, scales.map(backend.array))

        def design(y: Array) -> tuple[Array, ...]:
            xp, h, slope = backend.xp, objective.weights(density, y), objective.slope(density, y)

            def apply(statistic: Function) -> tuple[Array, Array]:
                first, pull = backend.vjp(backend.grad(statistic), y)
                found = xp.sqrt(h) * first, h * pull(xp.ones_like(y)) + slope * first
                return xp.where(h > 0, found[0], 0.0), xp.where(h > 0, found[1], 0.0)

            parts = [xp.stack(self.statistics(xp, y)[0], axis=-1)]
            for kind, statistics in enumerate(self.statistics(xp, y)):
                each = [
                    apply(lambda z, i=i, kind=kind: self.statistics(xp, z)[kind][i]) for i in range(len(statistics))
                ]
                parts += [xp.stack(half, axis=-1) for half in zip(*each, strict=True)]
            return h, *parts

        h, *parts = backend.on_numpy(backend.compile(design))(x)
        require_enough_weight(block.label, h, objective)
        if not all(np.isfinite(part).all() for part in parts):
            raise ScoreMatchingError(
                f"{block.label} has a loss that is not finite. Use a weight that is zero on the edge."
            )
        return Smooth(Design(*parts))


FAMILIES = {
    "gaussian": GraphFamily(Real(), (1, 1)),
    "truncated_gaussian": GraphFamily(Box(0.0), (1, 1)),
    "square_root": GraphFamily(Box(0.0), (0.5, 0.5)),
    "gamma": GraphFamily(Box(0.0), (0.5, 0)),
    "torus": GraphFamily(Circular()),
    "ising": GraphFamily(Integers(0, 1)),
}
