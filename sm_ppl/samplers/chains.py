"""Running and tuning many Langevin chains at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.adaptation import adapt_root, identity
from sm_ppl.samplers.langevin import Noise, State, Tuning, mala, unadjusted

Record = dict[str, np.ndarray]

_WINDOW_ENDS = (0.1, 0.15, 0.2, 0.3, 0.45, 0.7)
_MAX_RECORD = 10_000_000
_MAX_THINNING = 50


class Chains:
    """Chains over positions of shape (chains, rows, width). Each row has its own target and tuning.

    Parameters
    ----------
    log_density : callable
        ``log_density(position, context)``, of shape (chains, rows).
    block : int
        Steps for each compiled call.
    """

    def __init__(
        self, backend: Backend, log_density: Function, rng: np.random.Generator, block: int = 25
    ) -> None:
        self.backend, self.rng, self.block = backend, rng, block
        self._evaluate = backend.value_and_grad(log_density)
        self._first = backend.compile(self._evaluate)
        self._loops = {kernel: backend.scan(self._step(kernel)) for kernel in (mala, unadjusted)}
        self.kernel, self.acceptance = mala, 0.6
        self.root: np.ndarray = np.zeros(0)

    @property
    def route(self) -> str:
        return self.backend.route_of(self._loops[self.kernel])

    def place(self, position: np.ndarray, context: Any = ()) -> None:
        """Put the chains at `position`, keeping any tuning."""
        start, self.context = self.backend.array(position), context
        self.state = State(start, *self._first(start, context), self.backend.array(np.zeros(position.shape)))
        if not all(np.isfinite(self.backend.numpy(part)).all() for part in self.state):
            raise ScoreMatchingError(
                "The log density or its gradient is not finite where the chains start. Pass an example or "
                "data from where the density is positive and smooth."
            )
        if not self.root.size:
            self.precondition(identity(*position.shape[1:]))

    def precondition(self, root: np.ndarray) -> None:
        self.root = root
        self.log_step = self.backend.array(np.full(len(root), -np.log(root.shape[-1]) / 6))

    def advance(self, rate: float = 0.0, keep: int = 1) -> Record:
        """Take one block of steps, adapting step sizes at `rate`, and record every `keep`-th step."""
        backend, shape = self.backend, (self.block, *self.state.position.shape)
        # Varied step sizes free a chain that is stuck where the tuned one is too long.
        jitter = self.rng.uniform(0.5, 1.5, shape[:2]) if self.kernel is mala else np.ones(shape[:2])
        noise = self.rng.standard_normal(shape), self.rng.standard_exponential(shape[:-1])
        items = tuple(map(backend.array, (*noise, jitter, np.full(self.block, rate))))
        fixed = backend.array(self.root), self.context
        (self.state, self.log_step), record = self._loops[self.kernel](
            (self.state, self.log_step), items, fixed
        )
        return {name: backend.numpy(values)[keep - 1 :: keep] for name, values in record.items()}

    def warm_up(self, steps: int, tick: Callable[[int], Any]) -> Record:
        """Tune by MALA, and return the steps taken since the last change of preconditioner."""
        blocks = -(-steps // self.block)
        ends = {round(blocks * end) for end in _WINDOW_ENDS} if blocks > 3 else set()
        window: list[Record] = []
        for done in range(1, blocks + 1):
            rate = 2.0 if done <= 0.2 * blocks else 0.5 / (1 + len(window) ** 2 * (done > 0.7 * blocks))
            window.append(self.advance(rate))
            window = window[-max(1, _MAX_RECORD // window[0]["position"].size) :]
            if done in ends:
                record = concatenate(window)
                self.precondition(adapt_root(self.root, record["position"], record["score"]))
                window = []
            tick(min(self.block, steps - (done - 1) * self.block))
        return concatenate(window or [self.advance()])

    def draw(self, count: int, thinning: int, tick: Callable[[Record], Any]) -> None:
        """Hand `tick` every `thinning`-th step, until it has had `count`."""
        step = 0
        while step < count * thinning:
            steps = step + np.arange(1, self.block + 1)
            chosen = (steps % thinning == 0) & (steps <= count * thinning)
            record = self.advance()
            tick({name: values[chosen] for name, values in record.items() if name != "score"})
            step += self.block

    def _step(self, kernel: Function) -> Function:
        xp = self.backend.xp

        def step(carry: tuple[State, Array], item: tuple[Array, ...], fixed: Any) -> Any:
            (state, log_step), (normal, exponential, jitter, rate), (root, context) = carry, item, fixed
            tuning = Tuning(xp.exp(log_step) * jitter[:, None], root)
            state, info = kernel(
                xp, lambda x: self._evaluate(x, context), state, Noise(normal, exponential), tuning
            )
            log_step = log_step + rate * (xp.mean(info.acceptance_rate, axis=0) - self.acceptance)
            record = {"position": state.position, "score": state.score, "lp": state.log_density}
            energy = xp.sum(normal**2, axis=-1) / 2 - state.log_density
            return (state, log_step), {
                **record,
                **info._asdict(),
                "step_size": tuning.step_size,
                "energy": energy,
            }

        return step


def concatenate(records: list[Record]) -> Record:
    return {name: np.concatenate([record[name] for record in records]) for name in records[0]}


def choose_thinning(record: Record) -> int:
    """The number of steps that makes successive draws about as independent as those of NUTS."""
    values = np.concatenate([record["position"], record["lp"][..., None]], -1)[len(record["lp"]) // 4 :]
    with np.errstate(all="ignore"):
        steps = 2 * values.var(0).mean(0) / np.square(np.diff(values, axis=0)).mean((0, 1))
    return int(np.clip(np.ceil(np.nan_to_num(steps, nan=1, posinf=1).max()), 1, _MAX_THINNING))
