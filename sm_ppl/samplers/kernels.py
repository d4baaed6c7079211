"""Markov kernels, as pure functions of their noise. Positions have shape (chains, rows, width)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from sm_ppl.backends import Array, Function
from sm_ppl.samplers.adaptation import multiply
from sm_ppl.samplers.space import Space, Target

STEP_JITTER = 0.5  # Steps vary by this share, which frees a chain that is stuck where the tuned one is too long.
DIVERGENCE = 1000  # The fall in log density at which a step has diverged, as in Stan.
GIBBS_WINDOW = 8  # The states that are tried of a count. Each costs an evaluation of the density.


class State(NamedTuple):
    free: Array
    discrete: Array
    log_density: Array
    score: Array
    previous_normal: Array


class Tuning(NamedTuple):
    """Each row's step size, root of its preconditioner, and widest spacing of each count's Gibbs window."""

    step_size: Array
    root: Array
    spacing: Array


class Info(NamedTuple):
    acceptance_rate: Array
    accepted: Array
    diverging: Array
    step_size: Array
    energy: Array


class Kernel(NamedTuple):
    """``noise(rng, space, steps, shape)`` draws a named tuple of arrays, with the numbered steps on the first axis
    and `shape` as (steps, chains, rows). `step` takes one step's share, and gives an `Info` if it has a step size.
    """

    noise: Callable[[Generator, Space, np.ndarray, tuple[int, ...]], Any]
    step: Callable[[Target, State, Any, Tuning], tuple[State, Info | None]]


class MalaNoise(NamedTuple):
    normal: Array
    acceptance: Array
    jitter: Array

    @classmethod
    def draw(cls, rng: Generator, space: Space, steps: np.ndarray, shape: tuple[int, ...]) -> "MalaNoise":
        jitter = rng.uniform(1 - STEP_JITTER, 1 + STEP_JITTER, (*shape[:2], 1))
        return cls(rng.standard_normal((*shape, space.free)), rng.random(shape), jitter)


def mala(target: Target, state: State, noise: MalaNoise, tuning: Tuning) -> tuple[State, Info]:
    """A Metropolis-adjusted Langevin step (Roberts and Tweedie, 1996)."""
    xp = target.space.backend.xp

    def propose(free: Array) -> State:
        return State(free, state.discrete, *target.evaluate(free, state.discrete), noise.normal)

    return leapfrog(xp, state, noise, tuning, propose, partial(_metropolis, xp))


def leapfrog(
    xp: Any, state: Any, noise: MalaNoise, tuning: Tuning, propose: Function, accept: Function
) -> tuple[Any, Info]:
    """MALA as one leapfrog step. `propose` gives the state at a position, and `accept` is as `_metropolis`."""
    step_size = tuning.step_size * noise.jitter
    size = step_size[..., None]
    momentum = noise.normal + size / 2 * multiply(xp, tuning.root, state.score, transpose=True)
    proposal = propose(state.free + size * multiply(xp, tuning.root, momentum))
    momentum = momentum + size / 2 * multiply(xp, tuning.root, proposal.score, transpose=True)
    kinetic, final_kinetic = (xp.sum(each * each, axis=-1) / 2 for each in (noise.normal, momentum))
    state, rate, accepted = accept(state, proposal, kinetic - final_kinetic, noise.acceptance)
    return state, Info(rate, accepted, xp.zeros_like(accepted), step_size, kinetic - state.log_density)


class LangevinNoise(NamedTuple):
    normal: Array

    @classmethod
    def draw(cls, rng: Generator, space: Space, steps: np.ndarray, shape: tuple[int, ...]) -> "LangevinNoise":
        return cls(rng.standard_normal((*shape, space.free), dtype=np.float32))


def unadjusted(target: Target, state: State, noise: LangevinNoise, tuning: Tuning) -> tuple[State, Info]:
    """One step of the scheme of Leimkuhler and Matthews (2013), which averages successive noises.

    It costs the same as an Euler step, has a bias of second order, and none on a Gaussian.
    """
    xp, size = target.space.backend.xp, tuning.step_size[..., None]
    drift = size * multiply(xp, tuning.root, state.score, transpose=True)
    free = state.free + size / 2 * multiply(xp, tuning.root, noise.normal + state.previous_normal + drift)
    log_density, score = target.evaluate(free, state.discrete)
    diverging, ones = ~(log_density > state.log_density - DIVERGENCE), xp.ones_like(log_density)
    energy = xp.sum(noise.normal * noise.normal, axis=-1) / 2 - log_density
    info = Info(ones, xp.isfinite(log_density), diverging, tuning.step_size * ones, energy)
    return State(free, state.discrete, log_density, score, noise.normal), info


class JumpNoise(NamedTuple):
    coordinate: Array
    proposal: Array
    acceptance: Array

    @classmethod
    def draw(cls, rng: Generator, space: Space, steps: np.ndarray, shape: tuple[int, ...]) -> "JumpNoise":
        return cls(_one_hot(rng.integers(space.free, size=len(steps)), space.free), *rng.random((2, *shape)))


def jump(target: Target, state: State, noise: JumpNoise, tuning: Tuning) -> tuple[State, None]:
    """A Metropolis step to the support's symmetric proposal of a distant point, such as the opposite pole."""
    backend = target.space.backend
    free = target.space.smooth.jump(backend, state.free, noise.coordinate, noise.proposal)
    proposal = State(free, state.discrete, *target.evaluate(free, state.discrete), state.previous_normal)
    return _metropolis(backend.xp, state, proposal, 0.0, noise.acceptance)[0], None


class GibbsNoise(NamedTuple):
    coordinate: Array
    choice: Array
    spacing: Array
    offset: Array

    @classmethod
    def draw(cls, rng: Generator, space: Space, steps: np.ndarray, shape: tuple[int, ...]) -> "GibbsNoise":
        return cls(_one_hot(steps % space.discrete, space.discrete), *rng.random((3, *shape)))


def gibbs(target: Target, state: State, noise: GibbsNoise, tuning: Tuning) -> tuple[State, None]:
    """Redraw one discrete coordinate given the rest, in a systematic scan (Geman and Geman, 1984).

    It is drawn from all of its states if they are few, and otherwise from an evenly spaced window that lies at
    random around its value. Each state of the window is as likely to have proposed it, so the step is exact.
    """
    space, backend, xp = target.space, target.space.backend, target.space.backend.xp

    def chosen(values: Array) -> Array:
        return xp.sum(backend.array(values) * noise.coordinate, axis=-1)

    def with_value(value: Array) -> Array:
        return xp.where(noise.coordinate > 0, value[..., None], state.discrete)

    size = int(np.where(space.enumerable, space.upper - space.lower + 1, GIBBS_WINDOW).max())
    index, current = backend.array(np.arange(float(size)))[:, None, None], chosen(state.discrete)
    lower, upper = chosen(space.lower), chosen(space.upper)
    candidates = lower + index + 0 * current
    if not space.enumerable.all():
        stride = xp.floor((1 + chosen(tuning.spacing)) ** noise.spacing)
        window = current + stride * (index - xp.floor(size * noise.offset))
        candidates = xp.where(chosen(1.0 * space.enumerable) > 0, candidates, window)
    valid = (candidates >= lower) & (candidates <= upper)
    candidates = xp.where(valid, candidates, current)
    logits = backend.vmap(lambda value: target.log_density(state.free, with_value(value), target.context))(candidates)
    logits = xp.where(valid & (logits > -np.inf), logits, -1e300)
    mass = xp.cumulative_sum(xp.exp(logits - xp.max(logits, axis=0)), axis=0)
    picked = index == xp.sum(backend.floating(mass < noise.choice * mass[-1]), axis=0)
    value, log_density = (xp.sum(xp.where(picked, values, 0.0), axis=0) for values in (candidates, logits))
    discrete = with_value(value)
    score = target.evaluate(state.free, discrete)[1] if space.free else state.score
    return state._replace(discrete=discrete, log_density=log_density, score=score), None


MALA = Kernel(MalaNoise.draw, mala)
UNADJUSTED = Kernel(LangevinNoise.draw, unadjusted)
JUMP = Kernel(JumpNoise.draw, jump)
GIBBS = Kernel(GibbsNoise.draw, gibbs)


def kernels_for(space: Space, langevin: Kernel = MALA) -> tuple[Kernel, ...]:
    """The kernels that, in turn, move every coordinate."""
    needed = {langevin: space.free, JUMP: space.smooth.jumps, GIBBS: space.discrete}
    return tuple(kernel for kernel in needed if needed[kernel])


def acceptance_rate(xp: Any, log_ratio: Array) -> Array:
    return xp.where(xp.isfinite(log_ratio), xp.exp(xp.where(log_ratio < 0, log_ratio, 0.0)), 0.0)


def _metropolis(xp: Any, state: State, proposal: State, hastings: Array, uniform: Array) -> tuple[State, Array, Array]:
    """The new state, the chance of accepting, and the outcome. `hastings` is the log ratio of proposal densities."""
    rate = acceptance_rate(xp, proposal.log_density - state.log_density + hastings)
    accepted = uniform < rate
    new = proposal._replace(
        free=xp.where(accepted[..., None], proposal.free, state.free),
        log_density=xp.where(accepted, proposal.log_density, state.log_density),
        score=xp.where(accepted[..., None], proposal.score, state.score),
    )
    return new, rate, accepted


def _one_hot(index: np.ndarray, size: int) -> np.ndarray:
    return (index[:, None] == np.arange(size)).astype(float)
