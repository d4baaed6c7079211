"""Moves that follow the gradient of the whole log density, and so need no graph."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.samplers.fields.moves import Move
from sm_ppl.samplers.fields.target import FieldTarget

_STEPS = 16
"""Of either kind, in one sweep."""

_HMC_ACCEPTANCE, _FLIP_ACCEPTANCE = 0.75, 0.5
_MAX_RATE = 0.9

_MAX_SLOPE = 12.0
"""The largest log odds that a proposal takes from a gradient, which is only a guide to a finite step."""


def _tuned(log_size: np.ndarray, acceptance: np.ndarray, aim: float) -> np.ndarray:
    """Chains with like parameters learn faster together."""
    return log_size + 1.5 * (0.7 * acceptance.mean() + 0.3 * acceptance - aim)


class Hamiltonian(Move):
    """Hamiltonian Monte Carlo (Duane and others, 1987) in the free coordinates, scaled by their scores' sizes."""

    name, cost = "Hamiltonian steps", 30 * _STEPS

    def __init__(self, target: FieldTarget, frozen: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(target, frozen, rng)
        backend, self.moving = target.backend, ~self.space.split(frozen)[0]
        self.log_size = np.log(np.full(1, max(self.moving.sum(), 1) ** -0.25))
        self.scale: np.ndarray | None = None

        def both(context: Values, free: Array, discrete: Array) -> tuple[Array, Array]:
            return backend.value_and_grad(lambda z: target.of_position(context, z, discrete))(free)

        def leapfrog(state: Any, _: Any, fixed: Any) -> Any:
            (free, momentum), (context, discrete, size) = state, fixed
            free = free + size / 2 * momentum
            momentum = momentum + size * backend.vmap(both)(context, free, discrete)[1]
            return (free + size / 2 * momentum, momentum), momentum[0, 0, 0]

        loop, steps = backend.scan(leapfrog), (backend.array(np.zeros(_STEPS)),)
        self._both = target.mapped(both)
        self._trajectory = target.chunked(
            lambda context, free, momentum, discrete, size: loop((free, momentum), steps, (context, discrete, size))[0]
        )

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        (free, discrete), rng = self.space.split(positions), self.rng
        log_density, score = self._both(self.context, free, discrete)
        if len(self.log_size) != len(free):
            self.log_size, self.scale = np.full(len(free), self.log_size.mean()), None
        for _ in range(sweeps * (1 + adapt)):
            self.scale = self._scales(score) if adapt or self.scale is None else self.scale
            size = self.scale * (np.exp(self.log_size) * rng.uniform(0.5, 1.2, len(free)))[:, None, None]
            momentum = rng.standard_normal(free.shape)
            moved, final = self._trajectory(self.context, free, momentum, discrete, size)
            after, new_score = self._both(self.context, moved, discrete)
            gain = after - log_density + (momentum**2 - final**2).sum((1, 2)) / 2
            rate = np.exp(np.minimum(np.nan_to_num(gain, nan=-np.inf), 0))
            taken = rng.random(len(free)) < rate
            log_density = np.where(taken, after, log_density)
            free, score = (np.where(taken[:, None, None], *pair) for pair in ((moved, free), (new_score, score)))
            self.log_size = _tuned(self.log_size, rate, _HMC_ACCEPTANCE) if adapt else self.log_size
        return np.concatenate([free, discrete], -1)

    def _scales(self, score: np.ndarray) -> np.ndarray:
        """A coordinate's squared score has the mean precision given the rest. It is split by chain and coordinate."""
        squares, count = np.nan_to_num(score, posinf=0, neginf=0) ** 2 * self.moving + 1e-300, max(self.moving.sum(), 1)
        by_chain = (squares.sum((1, 2), keepdims=True) / count) ** (count / (count + 20))
        by_coordinate = (squares / by_chain).mean(0)
        floor = 0.05 * np.median(by_coordinate[self.moving]) if self.moving.any() else 1.0
        precision = by_chain * (by_coordinate + floor)
        return self.moving / np.sqrt(np.where(precision > 1e-200, precision, 1.0))


class Flips(Move):
    """Many discrete coordinates step up or down at once, by Barker's odds from the gradient (Zhang and others, 2022).

    Metropolis' rule corrects each proposal, so a gradient that says nothing of whole steps only slows it down.
    """

    name, cost = "steps of many coordinates, guided by the gradient", 8 * _STEPS

    def __init__(self, target: FieldTarget, frozen: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(target, frozen, rng)
        backend, xp, moving = target.backend, target.backend.xp, ~self.space.split(frozen)[1]
        self.log_rate = np.log(np.full(1, min(10 / max(moving.sum(), 1), _MAX_RATE)))
        lower, upper, moves = map(backend.array, (self.space.lower, self.space.upper, 1.0 * moving))

        def evaluate(context: Values, x: Array, free: Array, rate: Array) -> tuple[Array, ...]:
            """The state, its log density, and each coordinate's chances of a step up and of one down."""
            value, slope = backend.value_and_grad(lambda y: target.of_position(context, free, y))(x)
            rising = (1 + xp.tanh(_MAX_SLOPE / 2 * xp.tanh(xp.where(slope == slope, slope, 0.0) / _MAX_SLOPE))) / 2
            return x, value, rate * moves * rising * (x < upper), rate * moves * (1 - rising) * (x > lower)

        def step(context: Values, free: Array, rate: Array, state: Any, uniform: Array, threshold: Array) -> Any:
            x, value, up, down = state
            rises, falls = uniform < up, uniform > 1 - down
            new = evaluate(context, xp.where(rises, x + 1, xp.where(falls, x - 1, x)), free, rate)
            there = xp.where(rises, up, xp.where(falls, down, 1 - up - down))
            back = xp.where(rises, new[3], xp.where(falls, new[2], 1 - new[2] - new[3]))
            taken = new[1] - value + xp.sum(xp.log(back / there)) > threshold
            return tuple(xp.where(taken, *pair) for pair in zip(new, state, strict=True)), backend.floating(taken)

        loop = backend.scan(lambda state, noise, fixed: backend.vmap(step)(*fixed, state, *noise))
        begin = backend.compile(backend.vmap(evaluate))

        def run(context: Values, x: Array, free: Array, rate: Array) -> tuple[Array, Array]:
            noise = rng.random((_STEPS, *x.shape)), np.log(rng.random((_STEPS, len(x))))
            state, taken = loop(begin(context, x, free, rate), tuple(map(backend.feed, noise)), (context, free, rate))
            return state[0], backend.numpy(taken).mean(0)

        self._run = target.chunked(run)

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        free, x = self.space.split(positions)
        if len(self.log_rate) != len(x):
            self.log_rate = np.full(len(x), self.log_rate.mean())
        for _ in range(sweeps):
            x, acceptance = self._run(self.context, x, free, np.exp(self.log_rate))
            if adapt:
                self.log_rate = np.minimum(_tuned(self.log_rate, acceptance, _FLIP_ACCEPTANCE), np.log(_MAX_RATE))
        return np.concatenate([free, x], -1)
