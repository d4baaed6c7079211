"""Running and tuning many chains at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.adaptation import adapt_root, identity
from sm_ppl.samplers.gibbs import gibbs
from sm_ppl.samplers.langevin import Noise, State, Tuning, mala, metropolis, unadjusted
from sm_ppl.samplers.space import Space

Record = dict[str, np.ndarray]

_WINDOW_ENDS = (0.1, 0.15, 0.2, 0.3, 0.45, 0.7)
_MAX_RECORD = 10_000_000
_MAX_THINNING = 50
_LONG_BLOCK = 500


class Carry(NamedTuple):
    state: State
    levels: Array
    log_step: Array


class Chains:
    """Chains over positions of shape (chains, rows, width). Each row has its own target and tuning.

    A step is a Langevin move of the free coordinates, the support's jump if it has one, and a Gibbs update
    of one discrete coordinate.

    Parameters
    ----------
    log_density : callable
        ``log_density(free, levels, context)``, of shape (chains, rows).
    block : int
        Steps for each compiled call.
    """

    def __init__(self, space: Space, log_density: Function, rng: np.random.Generator, block: int = 25) -> None:
        self.space, self.backend, self.log_density, self.rng, self.block = (
            space,
            space.backend,
            log_density,
            rng,
            block,
        )
        self.sweep, self.kernel, self.acceptance = max(space.levels, 1), mala, 0.6
        self._first = self.backend.compile(self._evaluate)
        self._loops = {kernel: self.backend.scan(self._step(kernel)) for kernel in (mala, unadjusted)}
        self._steps = 0
        self._tuned = False

    @property
    def route(self) -> str:
        return self.backend.route_of(self._loops[self.kernel])

    @property
    def position(self) -> np.ndarray:
        return np.concatenate([self.backend.numpy(part) for part in (self.state.position, self.levels)], -1)

    def place(self, position: np.ndarray, context: Any = ()) -> None:
        """Put the chains at `position`, keeping any tuning."""
        backend, self.context = self.backend, context
        free, self.levels = map(backend.array, np.split(position, [self.space.free], -1))
        log_density, score = self._first(free, self.levels, context)
        self.state = State(free, log_density, score, backend.array(np.zeros(free.shape)))
        if not all(np.isfinite(backend.numpy(part)).all() for part in self.state):
            raise ScoreMatchingError(
                "The log density or its gradient is not finite where the chains start. Pass an example or "
                "data from where the density is positive and smooth."
            )
        if not self._tuned:
            self.precondition(identity(position.shape[1], self.space.free))
            self.reach = np.full((position.shape[1], self.space.levels), 4.0)

    def precondition(self, root: np.ndarray) -> None:
        self.root, self._tuned = root, True
        self.log_step = self.backend.array(np.full(len(root), -np.log(max(root.shape[-1], 1)) / 6))

    def adapt(self, record: Record, keep_step: bool = False) -> None:
        """Tune to a window of steps. With `keep_step` the step size stays as it has been adapted."""
        free, levels = np.split(record["position"], [self.space.free], -1)
        self.reach = 1 + 2 * levels.std(0).mean(0)
        if self.space.free:
            log_step = self.log_step
            self.precondition(adapt_root(self.root, free, record["score"]))
            self.log_step = log_step if keep_step else self.log_step

    def advance(self, rate: float = 0.0, block: int | None = None) -> Record:
        """Take one block of steps, adapting the step sizes at `rate`."""
        backend, space, rng, block = self.backend, self.space, self.rng, block or self.block
        shape, steps = (block, *self.state.log_density.shape), self._steps + np.arange(block)
        items = (
            rng.standard_normal((*shape, space.free)),
            rng.random((*shape, bool(space.free) + 2 * space.jumps + 3 * bool(space.levels))),
            # Varied step sizes free a chain that is stuck where the tuned one is too long.
            rng.uniform(0.5, 1.5, shape[:2]) if self.kernel is mala else np.ones(shape[:2]),
            np.full(block, rate),
            (rng.integers(max(space.free, 1), size=(block, 1)) == np.arange(space.free)).astype(float),
            (steps[:, None] % self.sweep == np.arange(space.levels)).astype(float),
        )
        self._steps += block
        fixed = backend.feed(self.root), backend.feed(self.reach), self.context
        carry = Carry(self.state, self.levels, self.log_step)
        carry, record = self._loops[self.kernel](carry, tuple(map(backend.feed, items)), fixed)
        self.state, self.levels, self.log_step = carry
        return {name: backend.numpy(values) for name, values in record.items()}

    def warm_up(self, sweeps: int, tick: Callable[[int], Any]) -> Record:
        """Tune, and return the steps taken since the last change of preconditioner."""
        blocks = -(-sweeps * self.sweep // self.block)
        ends = {round(blocks * end) for end in _WINDOW_ENDS} if blocks > 3 else set()
        window: list[Record] = []
        for done in range(1, blocks + 1):
            window.append(
                self.advance(2.0 if done <= 0.2 * blocks else 0.5 / (1 + len(window) ** 2 * (done > 0.7 * blocks)))
            )
            window = window[-max(1, _MAX_RECORD // window[0]["position"].size) :]
            if done in ends:
                self.adapt(concatenate(window))
                window = []
            tick(sweeps * done // blocks - sweeps * (done - 1) // blocks)
        return concatenate(window or [self.advance()])

    def draw(self, count: int, thinning: int, tick: Callable[[Record], Any]) -> None:
        """Hand `tick` every `thinning`-th step, until it has had `count`."""
        # Longer blocks need their own compilation, which only a long run repays.
        long = count * thinning >= 8 * _LONG_BLOCK and _LONG_BLOCK * self.position.size <= 100_000
        block = _LONG_BLOCK if long else self.block
        for step in range(0, count * thinning, block):
            chosen = slice((-step - 1) % thinning, count * thinning - step, thinning)
            record = self.advance(block=block)
            tick({name: values[chosen].copy() for name, values in record.items() if name != "score"})

    def choose_thinning(self, record: Record) -> int:
        """The number of steps that makes successive draws about as independent as those of NUTS."""
        values = np.concatenate([record["position"], record["lp"][..., None]], -1)[len(record["lp"]) // 4 :]
        with np.errstate(all="ignore"):
            steps = 2 * values.var(0).mean(0) / np.square(np.diff(values, axis=0)).mean((0, 1))
        steps = np.nan_to_num(steps, nan=1, posinf=1).max()
        return int(np.clip(np.ceil(steps), self.sweep, _MAX_THINNING + 4 * self.sweep))

    def _evaluate(self, free: Array, levels: Array, context: Any) -> tuple[Array, Array]:
        if not self.space.free:
            return self.log_density(free, levels, context), free
        return self.backend.value_and_grad(self.log_density)(free, levels, context)

    def _step(self, kernel: Function) -> Function:
        backend, xp, space = self.backend, self.backend.xp, self.space

        def step(carry: Carry, item: tuple[Array, ...], fixed: Any) -> Any:
            (state, levels, log_step), (root, reach, context) = carry, fixed
            normal, uniform, jitter, rate, chosen_free, chosen_level = item
            record = {}

            def evaluate(free: Array) -> tuple[Array, Array]:
                return self._evaluate(free, levels, context)

            if space.free:
                tuning = Tuning(xp.exp(log_step) * jitter[:, None], root)
                state, info = kernel(xp, evaluate, state, Noise(normal, uniform[..., 0]), tuning)
                log_step = log_step + rate * (xp.mean(info.acceptance_rate, axis=0) - self.acceptance)
                energy = xp.sum(normal * normal, axis=-1) / 2 - state.log_density
                record = {**info._asdict(), "step_size": tuning.step_size, "energy": energy}
            if space.jumps:
                position = space.smooth.jump(backend, state.position, chosen_free, uniform[..., 1])
                proposal = State(position, *evaluate(position), state.memory)
                state = metropolis(xp, state, proposal, 0.0, uniform[..., 2])[0]
            if space.levels:
                levels, log_density = gibbs(
                    backend,
                    lambda new: self.log_density(state.position, new, context),
                    levels,
                    space.bounds,
                    chosen_level,
                    uniform[..., -3:],
                    reach,
                )
                score = evaluate(state.position)[1] if space.free else state.score
                state = state._replace(log_density=log_density, score=score)
            position = xp.concat([state.position, levels], axis=-1) if space.levels else state.position
            return Carry(state, levels, log_step), {
                **record,
                "position": position,
                "score": state.score,
                "lp": state.log_density,
            }

        return step


def concatenate(records: list[Record]) -> Record:
    return {name: np.concatenate([record[name] for record in records]) for name in records[0]}
