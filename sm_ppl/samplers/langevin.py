"""Langevin kernels. Positions have shape (chains, rows, width), with a target for each row."""

from typing import Any, NamedTuple

from sm_ppl.backends import Array, Function


class State(NamedTuple):
    """`memory` is the previous step's noise, which the unadjusted kernel reuses."""

    position: Array
    log_density: Array
    score: Array
    memory: Array


class Noise(NamedTuple):
    normal: Array
    uniform: Array


class Tuning(NamedTuple):
    """`root` is a square root of each row's preconditioner: a matrix, or a vector if it is diagonal."""

    step_size: Array
    root: Array


class Info(NamedTuple):
    acceptance_rate: Array
    accepted: Array
    diverging: Array


def multiply(xp: Any, root: Array, vector: Array, transpose: bool = False) -> Array:
    if root.ndim == 2:
        return root * vector
    if root.shape[0] == 1:
        return vector @ (root[0] if transpose else root[0].T)
    return xp.einsum("rji,crj->cri" if transpose else "rij,crj->cri", root, vector)


def mala(xp: Any, evaluate: Function, state: State, noise: Noise, tuning: Tuning) -> tuple[State, Info]:
    """One Metropolis-adjusted step. `evaluate` gives the log density and the score."""
    size = tuning.step_size[..., None]
    momentum = noise.normal + size / 2 * multiply(xp, tuning.root, state.score, True)
    position = state.position + size * multiply(xp, tuning.root, momentum)
    log_density, score = evaluate(position)
    momentum = momentum + size / 2 * multiply(xp, tuning.root, score, True)
    correction = xp.sum(noise.normal * noise.normal - momentum * momentum, axis=-1) / 2
    return metropolis(xp, state, State(position, log_density, score, noise.normal), correction, noise.uniform)


def metropolis(xp: Any, state: State, proposal: State, correction: Array, uniform: Array) -> tuple[State, Info]:
    """Accept or reject a proposal. `correction` is the log ratio of the proposal's densities, back over forth."""
    log_ratio = proposal.log_density - state.log_density + correction
    rate = xp.where(xp.isfinite(log_ratio), xp.exp(xp.where(log_ratio < 0, log_ratio, 0.0)), 0.0)
    accepted = uniform < rate
    new = State(
        xp.where(accepted[..., None], proposal.position, state.position),
        xp.where(accepted, proposal.log_density, state.log_density),
        xp.where(accepted[..., None], proposal.score, state.score),
        proposal.memory,
    )
    return new, Info(rate, accepted, xp.zeros_like(accepted))


def unadjusted(xp: Any, evaluate: Function, state: State, noise: Noise, tuning: Tuning) -> tuple[State, Info]:
    """One step of Leimkuhler and Matthews' scheme, which averages successive noises.

    It costs the same as an Euler step, has a bias of second order, and none on a Gaussian.
    """
    size = tuning.step_size[..., None]
    move = (noise.normal + state.memory + size * multiply(xp, tuning.root, state.score, True)) / 2
    position = state.position + size * multiply(xp, tuning.root, move)
    log_density, score = evaluate(position)
    finite = xp.isfinite(log_density)
    info = Info(xp.ones_like(log_density), finite, ~(log_density > state.log_density - 1000))
    return State(position, log_density, score, noise.normal), info
