"""The mass of missing cells that are too many to sum over, from draws of them (Gelfand and Carlin, 1993)."""

from collections.abc import Sequence

import numpy as np

from sm_ppl.backends import Values
from sm_ppl.normalizers.rules import GROUPS, Random
from sm_ppl.samplers.chains import Chains
from sm_ppl.samplers.space import Space, Target
from sm_ppl.samplers.tempering import TemperedChains
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.incomplete import Gaps

_PILOT_ROWS = 24
"""The rows among whose missing cells separated modes are looked for."""

_WARM_UP, _RESTART = 80, 20
"""The sweeps before the first draws, and before those at new parameters."""

_PARTICLES = 128
_BLOCK = 5


class Completions(Random):
    """Each row's mass relative to its value where the draws were made, with a chain for each group.

    One row's cells change little across a posterior, so a few dozen draws for each keep nearly equal weights.
    """

    relative = True
    density: Gaps
    separated: bool

    def __init__(
        self, density: Gaps, values: Values, count: int, rng: np.random.Generator, last: "Completions | None" = None
    ) -> None:
        backend, count = density.backend, GROUPS * -(-count // GROUPS)
        space = Space(backend, density.block.support, density.block.width)
        self.separated = (
            last.separated
            if last
            else TemperedChains(density.some(_PILOT_ROWS, rng).at(values), backend, rng).separated
        )
        if self.separated:
            count = max(count, _PARTICLES)
            positions = TemperedChains(density.at(values), backend, rng).smc(1, count).positions[0]
        else:
            target = Target(space, space.lift(lambda x, values: density.at(values).log_density(x)))
            self.chains: Chains = last.chains if last else Chains(target, rng, _BLOCK)
            self.chains.place(
                self.chains.position if last else np.tile(space.position(density.points), (GROUPS, 1, 1)), dict(values)
            )
            self.chains.warm_up(_RESTART if last else _WARM_UP)
            thinning = 2 * space.discrete + (space.free and _BLOCK)
            positions = np.concatenate(self.chains.run(count // GROUPS, thinning)["position"].swapaxes(0, 1))
        points = space.rows(positions)
        super().__init__(density, Grid(points, -density.tabulate(values, points) - np.log(count)), count, rng)
        self.source = f"from {count:,} draws for each row"

    def redrawn(self, values: Sequence[Values], count: int) -> "Completions":
        return Completions(self.density, values[0], count, self.rng, self)
