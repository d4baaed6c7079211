"""Langevin chains for a density of which one factor is known only by its score."""

from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.adaptation import multiply
from sm_ppl.samplers.chains import Chains
from sm_ppl.samplers.kernels import Info, Kernel, MalaNoise, Tuning, acceptance_rate
from sm_ppl.samplers.space import Target

TRAPEZOID_ACCEPTANCE = 0.85  # Shorter steps than MALA's best, since the rule's error grows as their cube.


class ScoredState(NamedTuple):
    """`log_density` is that of the known factor, `learned` the score of the other, and `score` that of both."""

    free: Array
    discrete: Array
    log_density: Array
    score: Array
    learned: Array


def evaluate(target: Target, free: Array, discrete: Array) -> ScoredState:
    log_density, known = target.evaluate(free, discrete)
    learned = target.score(free, discrete, target.context)
    return ScoredState(free, discrete, log_density, known + learned, learned)


def trapezoid_mala(target: Target, state: Any, noise: MalaNoise, tuning: Tuning) -> tuple[Any, Info]:
    """MALA, with the change in the unknown log density taken as the trapezoid rule on its score along the step.

    It is exact where that factor is Gaussian. Unlike unadjusted steps it refuses one that is too long, so it can adapt.
    """
    xp, step_size = target.space.backend.xp, tuning.step_size * noise.jitter
    size = step_size[..., None]
    momentum = noise.normal + size / 2 * multiply(xp, tuning.root, state.score, transpose=True)
    step = size * multiply(xp, tuning.root, momentum)
    proposal = evaluate(target, state.free + step, state.discrete)
    momentum = momentum + size / 2 * multiply(xp, tuning.root, proposal.score, transpose=True)
    kinetic, final_kinetic = (xp.sum(each * each, axis=-1) / 2 for each in (noise.normal, momentum))
    rise = proposal.log_density - state.log_density + xp.sum(step * (state.learned + proposal.learned), axis=-1) / 2
    rate = acceptance_rate(xp, rise + kinetic - final_kinetic)
    accepted = noise.acceptance < rate
    new = proposal._replace(
        free=xp.where(accepted[..., None], proposal.free, state.free),
        log_density=xp.where(accepted, proposal.log_density, state.log_density),
        score=xp.where(accepted[..., None], proposal.score, state.score),
        learned=xp.where(accepted[..., None], proposal.learned, state.learned),
    )
    return new, Info(rate, accepted, xp.zeros_like(accepted), step_size, kinetic - new.log_density)


class ScoredChains(Chains):
    """Chains on a target that has both a log density and the score of a further factor. Precondition them first."""

    state: Any

    def __init__(self, target: Target, rng: np.random.Generator, block: int) -> None:
        super().__init__(target, rng, block)
        self.kernels, self.target_accept = (Kernel(MalaNoise.draw, trapezoid_mala),), TRAPEZOID_ACCEPTANCE
        self._evaluate = self.backend.compile(
            lambda context, *parts: evaluate(target._replace(context=context), *parts)
        )

    def place(self, position: np.ndarray, context: Any = ()) -> None:
        self.context, self.state = context, self._evaluate(context, *map(self.array, self.space.split(position)))
        self.moved, self.spacing = np.zeros(position.shape[:2], bool), np.zeros((position.shape[1], 0))
        if not all(np.isfinite(self.backend.numpy(part)).all() for part in self.state):
            raise ScoreMatchingError(
                "The learned prior or its score is not finite where the likelihood leads. Check that the data is in "
                "the units that the prior was fitted in."
            )
