"""Chains for a density of which one factor is known only by its score.

Metropolis' rule needs only that factor's change along a step, which Simpson's rule gives from the score.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.chains import Chains
from sm_ppl.samplers.kernels import Info, Kernel, MalaNoise, Tuning, acceptance_rate, leapfrog
from sm_ppl.samplers.space import Space, Target

SCORED_ACCEPTANCE = 0.7  # Above MALA's best, since the short steps count too.
MAX_BEND = 1.0  # In log density, between Simpson's rule and the trapezoid rule. Past it neither is to be trusted.
SHORT_STEPS, SHORTEST = 0.2, 0.03  # This share of steps is cut, to as little as this, for chains in a narrower mode.
STRETCH_ACCEPTANCE = 0.4  # Near the best of a random walk on a line (Gelman, Roberts and Gilks, 1996).


class ScoredState(NamedTuple):
    """`log_density` is that of the known factor, `learned` the score of the other, and `score` that of both."""

    free: Array
    discrete: Array
    log_density: Array
    score: Array
    learned: Array


class ScoredChains(Chains):
    """Chains on a target that has both a log density and the score of a further factor. Precondition them first."""

    state: Any

    def __init__(self, target: Target, rng: np.random.Generator, block: int) -> None:
        super().__init__(target, rng, block)
        self.kernels, self.target_accept = (Kernel(_draw_noise, _mala),), SCORED_ACCEPTANCE
        self._evaluate = self.backend.compile(lambda context, *parts: _state(target._replace(context=context), *parts))
        self._try = self.backend.compile(lambda context, *parts: _try(target._replace(context=context), *parts))
        self._stretches: dict[int, np.ndarray] = {}

    def place(self, position: np.ndarray, context: Any = ()) -> None:
        self.context, self.state = context, self._evaluate(context, *map(self.array, self.space.split(position)))
        self.moved, self.spacing = np.zeros(position.shape[:2], bool), np.zeros((position.shape[1], 0))
        if not all(np.isfinite(self.backend.numpy(part)).all() for part in self.state):
            raise ScoreMatchingError(
                "The learned prior or its score is not finite where the likelihood leads. Check that the data is in "
                "the units that the prior was fitted in."
            )

    def stretch(self, column: int) -> None:
        """Shift one coordinate, such as a log scale, and widen the others with it: a step along a funnel.

        It is a non-centred step (Yu and Meng, 2011) whose form is read from the chains, of which there must be many.
        A squared score estimates a curvature, so its regression on the coordinate gives the rate of widening.
        """
        x, score = self.position, self.backend.numpy(self.state.score)
        level = x[..., column, None] - x[..., column, None].mean(0)
        rate = -(level * np.log(np.abs(score) + 1e-300)).sum(0) / (np.square(level).sum(0) + 1e-300)
        rate[:, column] = 0
        precision = np.exp(np.clip(-2 * rate * level, -50, 50))
        axis = (precision * x).sum(0) / precision.sum(0)
        size = self._stretches.setdefault(column, np.ones(x.shape[1]))
        shift = size * level[..., 0].std(0) * self.rng.standard_normal(x.shape[:2])
        step = (x - axis) * np.expm1(rate * shift[..., None])
        step[..., column] = shift
        parts = step, shift * rate.sum(-1), self.rng.random(shift.shape)
        self.state, accepted = self._try(self.context, self.state, *map(self.array, parts))
        size *= np.exp(self.backend.numpy(accepted).mean(0) - STRETCH_ACCEPTANCE)


def _state(target: Target, free: Array, discrete: Array) -> ScoredState:
    log_density, known = target.evaluate(free, discrete)
    learned = target.score(free, discrete, target.context)
    return ScoredState(free, discrete, log_density, known + learned, learned)


def _draw_noise(rng: np.random.Generator, space: Space, steps: np.ndarray, shape: tuple[int, ...]) -> MalaNoise:
    noise = MalaNoise.draw(rng, space, steps, shape)
    cut = (rng.random(noise.jitter.shape) / SHORT_STEPS).clip(max=1)
    return noise._replace(jitter=noise.jitter * SHORTEST ** (1 - cut))


def _mala(target: Target, state: Any, noise: MalaNoise, tuning: Tuning) -> tuple[Any, Info]:
    propose = partial(_state, target, discrete=state.discrete)
    return leapfrog(target.space.backend.xp, state, noise, tuning, propose, partial(_metropolis, target))


def _try(target: Target, state: ScoredState, step: Array, log_jacobian: Array, uniform: Array) -> tuple[Any, Array]:
    proposal = _state(target, state.free + step, state.discrete)
    state, _, accepted = _metropolis(target, state, proposal, log_jacobian, uniform)
    return state, accepted


def _metropolis(
    target: Target, state: ScoredState, proposal: ScoredState, hastings: Array, uniform: Array
) -> tuple[ScoredState, Array, Array]:
    """Exact where the unknown log density is a quartic. A step that is too long is refused, as its reverse would be."""
    xp, step = target.space.backend.xp, proposal.free - state.free
    ends = (state.learned + proposal.learned) / 2
    middle = target.score(state.free + step / 2, state.discrete, target.context)
    trapezoid, bend = xp.sum(step * ends, axis=-1), 2 / 3 * xp.sum(step * (middle - ends), axis=-1)
    log_ratio = proposal.log_density - state.log_density + trapezoid + bend + hastings
    # A gradient that is not finite would leave a chain stuck there.
    usable = (xp.abs(bend) < MAX_BEND) & xp.isfinite(xp.sum(proposal.score, axis=-1))
    rate = xp.where(usable, acceptance_rate(xp, log_ratio), 0.0)
    accepted = uniform < rate
    new = proposal._replace(
        free=xp.where(accepted[..., None], proposal.free, state.free),
        log_density=xp.where(accepted, proposal.log_density, state.log_density),
        score=xp.where(accepted[..., None], proposal.score, state.score),
        learned=xp.where(accepted[..., None], proposal.learned, state.learned),
    )
    return new, rate, accepted
