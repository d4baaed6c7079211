"""The one driver of Markov chains: it draws the noise, steps, adapts, thins and records."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, recovering
from sm_ppl.samplers.adaptation import adapt_root, identity
from sm_ppl.samplers.kernels import State, Tuning, kernels_for
from sm_ppl.samplers.noise import noise_source
from sm_ppl.samplers.space import Target

Record = dict[str, np.ndarray]
Advance = Callable[[int], Any]
"""Moves a progress bar on."""

MALA_ACCEPTANCE = 0.6  # Near the optimum of 0.574 (Roberts and Rosenthal, 1998).
FAST_GAIN = 2.0  # Of the step size's adaptation, while it finds its order of magnitude.
SLOW_GAIN = 0.5  # Afterwards, so that it settles.
PILOT_SWEEPS = 300  # A warm-up that only has to find the scales.
WINDOW_ENDS = (0.1, 0.15, 0.2, 0.3, 0.45, 0.7)  # The shares of warm-up at which the preconditioner changes.
MAX_THINNING = 50  # Bounds the time that a slow chain takes. Its ESS then shows that it is slow.
FIRST_SPACING = 4.0  # Of a count's Gibbs window, until its spread is known.
_MAX_WINDOW = 10_000_000
_LONG_BLOCK = 500
_OVER_ROWS: dict[str, Function] = {"lp": np.sum, "energy": np.sum, "diverging": np.any}
_OVER_ROWS |= {"step_size": np.mean, "acceptance_rate": np.mean}


class Draws(NamedTuple):
    """Rows of data of shape (chains, draws, rows, width), and ArviZ's statistics of shape (chains, draws)."""

    positions: np.ndarray
    stats: Record
    route: str

    @classmethod
    def of(cls, positions: np.ndarray, steps: int, route: str, **stats: np.ndarray) -> "Draws":
        shape = positions.shape[:2]
        return cls(positions, {"diverging": np.zeros(shape, bool), **stats, "n_steps": np.full(shape, steps)}, route)


class Chains:
    """Chains over positions of shape (chains, rows, width), which take `block` steps in each compiled call.

    Attributes
    ----------
    kernels : tuple of Kernel
        A step applies each in turn.
    sweep : int
        The steps that it takes to update every coordinate.
    moved : ndarray
        Whether each chain of each row has accepted a step in its free coordinates, if any, since it was placed.
    """

    def __init__(self, target: Target, rng: np.random.Generator, block: int = 25) -> None:
        self.target, self.rng, self.block = target, rng, block
        self.space, self.backend = target.space, target.space.backend
        self.kernels, self.sweep = kernels_for(self.space), max(self.space.discrete, 1)
        self.target_accept, self._steps_taken = MALA_ACCEPTANCE, 0
        self.root = np.zeros(0)
        self._evaluate = self.backend.compile(lambda context, *parts: target._replace(context=context).evaluate(*parts))
        self._loops: dict[Any, Function] = {}

    @property
    def route(self) -> str:
        return self.backend.route_of(self._loops[self.kernels])

    @property
    def position(self) -> np.ndarray:
        return np.concatenate([self.backend.numpy(self.state.free), self.backend.numpy(self.state.discrete)], -1)

    def array(self, value: Any) -> Array:
        return self.backend.array(value, self.target.like)

    def place(self, position: np.ndarray, context: Any = ()) -> None:
        """Put the chains at `position` under a new context, keeping any tuning."""
        self.context, (free, discrete) = context, map(self.array, self.space.split(position))
        log_density, score = self._evaluate(context, free, discrete)
        self.state = State(free, discrete, log_density, score, self.array(np.zeros(free.shape)))
        self.moved = np.full(position.shape[:2], not self.space.free)
        if not all(np.isfinite(self.backend.numpy(part)).all() for part in self.state):
            raise ScoreMatchingError(
                "The log density or its gradient is not finite where the chains start. Pass an example or "
                "data from where the density is positive and smooth."
            )
        if not len(self.root):
            self.precondition(identity(position.shape[1], self.space.free))
            self.spacing = np.full((position.shape[1], self.space.discrete), FIRST_SPACING)

    def precondition(self, root: np.ndarray, step_size: float | None = None) -> None:
        """The default step is MALA's on a standard normal, which shrinks as the sixth root of the width."""
        self.root = root
        self.log_step = self.array(np.full(len(root), np.log(step_size or max(root.shape[-1], 1) ** (-1 / 6))))

    def adapt(self, window: Record) -> None:
        """Fit the preconditioner and the Gibbs windows to some steps that were taken with a gain."""
        free, discrete = self.space.split(window["position"])
        self.spacing = 1 + 2 * discrete.std(0).mean(0)
        self.root = adapt_root(self.root, free, window["score"]) if self.space.free else self.root

    def warm_up(self, sweeps: int, tick: Advance = lambda _: None) -> Record:
        """Tune in growing windows, as Stan does, and return the steps since the last change of preconditioner."""
        blocks = -(-sweeps * self.sweep // self.block)
        ends = {round(blocks * end) for end in WINDOW_ENDS} if blocks > 3 else set()
        window: list[Record] = []
        for done in range(1, blocks + 1):
            gain = FAST_GAIN if done <= WINDOW_ENDS[2] * blocks else SLOW_GAIN
            decay = 1 + len(window) ** 2 if done > WINDOW_ENDS[-1] * blocks else 1
            window.append(self.run(self.block, gain=gain / decay))
            window = window[-max(1, _MAX_WINDOW // window[0]["position"].size) :]
            if done in ends:
                self.adapt(concatenate(window))
                self.precondition(self.root)
                window = []
            tick(sweeps * done // blocks - sweeps * (done - 1) // blocks)
        return concatenate(window or [self.run(self.block)])

    def stretch_from(self, centre: np.ndarray) -> None:
        """A random-walk Metropolis step in the log distance from `centre`, which crosses heavy tails as MALA cannot."""
        free, before = map(self.backend.numpy, (self.state.free, self.state.log_density))
        shift = self.rng.standard_normal(before.shape) * np.exp(self.rng.uniform(-2, 1, before.shape))
        proposal = self.array(centre + (free - centre) * np.exp(shift)[..., None])
        log_density, score = self._evaluate(self.context, proposal, self.state.discrete)
        log_ratio = self.backend.numpy(log_density) - before + self.space.free * shift
        usable = np.isfinite(log_ratio) & np.isfinite(self.backend.numpy(score)).all(-1)
        accepted, where = (
            self.array(usable & (np.log(self.rng.random(before.shape)) < log_ratio)),
            self.backend.xp.where,
        )
        self.state = self.state._replace(
            free=where(accepted[..., None], proposal, self.state.free),
            log_density=where(accepted, log_density, self.state.log_density),
            score=where(accepted[..., None], score, self.state.score),
        )

    def choose_thinning(self, window: Record, spacing: int = 1) -> int:
        """The steps in which a random walk would cross the slowest coordinate's spread, much as NUTS does in one.

        The records of `window` are `spacing` steps apart.
        """
        values = np.concatenate([window["position"], window["lp"][..., None]], -1)[len(window["lp"]) // 4 :]
        with np.errstate(all="ignore"):
            steps = 2 * values.var(0).mean(0) / np.square(np.diff(values, axis=0)).mean((0, 1))
        steps = np.nan_to_num(steps, nan=1, posinf=1).max() * spacing
        return int(np.clip(np.ceil(steps), self.sweep, MAX_THINNING + 4 * self.sweep))

    def run(self, count: int, thinning: int = 1, gain: float = 0.0, tick: Advance = lambda _: None) -> Record:
        """Record `count` steps, `thinning` apart. A `gain` adapts the step size, by Robbins and Monro's rule."""
        return concatenate(list(self._blocks(count, thinning, gain, tick)))

    def sample(self, count: int, thinning: int, tick: Advance = lambda _: None) -> Draws:
        """As `run`, in the form that users get. Ctrl-C raises `Interrupted`, with the draws so far."""
        kept: list[Record] = []

        def so_far() -> Draws:
            record = {name: values.swapaxes(0, 1) for name, values in concatenate(kept).items()}
            with np.errstate(all="ignore"):  # Callers refuse chains that have blown up.
                stats = {name: total(record[name], -1) for name, total in _OVER_ROWS.items() if name in record}
            return Draws.of(self.space.rows(np.asarray(record["position"], float)), thinning, self.route, **stats)

        with recovering(lambda _: so_far() if kept else None):
            kept.extend(self._blocks(count, thinning, 0.0, tick))
        return so_far()

    def _blocks(self, count: int, thinning: int, gain: float, tick: Advance) -> Iterator[Record]:
        total = count * thinning
        # Longer blocks need their own compilation, which only a long run repays.
        long = total >= 8 * _LONG_BLOCK and _LONG_BLOCK * self.position.size <= 100_000
        block = _LONG_BLOCK if long else self.block
        for first in range(0, total, block):
            record, kept = self._advance(block, gain), slice((-first - 1) % thinning, total - first, thinning)
            if size := len(range(block)[kept]):
                names = [name for name in record if gain or name != "score"]
                yield {name: self.backend.numpy(record[name])[kept].copy() for name in names}
                tick(size)

    def _advance(self, block: int, gain: float) -> dict[str, Array]:
        steps, shape = self._steps_taken + np.arange(block), (block, *self.state.log_density.shape)
        noises = [
            kernel.noise(noise_source(self.backend, self.rng), self.space, steps, shape) for kernel in self.kernels
        ]
        if self.kernels not in self._loops:
            self._loops[self.kernels] = self._compile([type(noise) for noise in noises])
        feed = self.backend.feed if self.target.like is None else self.array
        fixed = feed(self.root), feed(self.spacing), feed(np.array([gain])), self.context
        carry, record = self._loops[self.kernels]((self.state, self.log_step), tuple(map(feed, chain(*noises))), fixed)
        self.state, self.log_step = carry
        self._steps_taken += block
        if "accepted" in record:
            self.moved |= self.backend.numpy(record.pop("accepted")).any(0)
        return record

    def _compile(self, noise_types: list[Any]) -> Function:
        xp, kernels = self.backend.xp, self.kernels

        def step(carry: tuple[State, Array], noise: tuple[Array, ...], fixed: Any) -> Any:
            (state, log_step), (root, spacing, gain, context) = carry, fixed
            target, tuning = self.target._replace(context=context), Tuning(xp.exp(log_step), root, spacing)
            arrays, record = iter(noise), {}
            for kernel, named in zip(kernels, noise_types, strict=True):
                state, info = kernel.step(target, state, named(*islice(arrays, len(named._fields))), tuning)
                if info and target.log_density:
                    log_step = log_step + gain * (xp.mean(info.acceptance_rate, axis=0) - self.target_accept)
                    record = info._asdict()
            if target.log_density:
                record |= {"lp": state.log_density, "score": state.score}
            position = xp.concat([state.free, state.discrete], axis=-1) if self.space.discrete else state.free
            return (state, log_step), {**record, "position": position}

        return self.backend.scan(step)


def concatenate(records: list[Record]) -> Record:
    return {name: np.concatenate([record[name] for record in records]) for name in records[0]}
