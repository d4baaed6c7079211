"""A chain for each draw of the parameters and each row."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays, Function
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import PILOT_SWEEPS, Chains
from sm_ppl.samplers.space import Space, Target
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import count_of

PILOT_DRAWS = 16  # The posterior draws on which the chains are tuned.
MIN_MOVED, MAX_DRIFT, MAX_CORRELATION = 0.998, 0.01, 0.03  # Of mixed chains, beyond three Monte Carlo errors.
MAX_STEPS = 3000
_SHARED_ROWS = 256
_BLOCK, _PILOT_BLOCKS, _STRETCHES = 10, 20, 3


class RowChains:
    """A pilot on a few draws tunes the chains and gives them starts.

    The density has a batch entry for each row, or else one for all. Then a long data set is made of several short
    ones, which spares tuning each of its rows.

    Parameters
    ----------
    draws : dict
        The parameters, with their draws on the first axis.
    """

    def __init__(self, density: Conditional, draws: Arrays, start: np.ndarray, rng: np.random.Generator) -> None:
        backend, self.draws, self.rng = density.backend, draws, rng
        self.count, self.all_rows = count_of(draws), len(start)
        self.copies = 1 if density.batch_shape else -(-len(start) // _SHARED_ROWS)
        self.rows = -(-len(start) // self.copies)

        def log_density(x: Array, values: Mapping[str, Array]) -> Array:
            return backend.vmap(lambda rows, one: density.at(one).log_density(rows))(x, values)

        self.space = Space(backend, density.block.support, density.block.width)
        self.chains, data = (
            Chains(Target(self.space, self.space.lift(log_density)), rng, _BLOCK),
            self.space.position(start[: self.rows]),
        )
        pieces = -(-self.count * self.copies * data.size // (backend.chunk // 3))
        self.size = max(-(-self.count // pieces), -(-4 // self.copies))
        pilot = rng.integers(self.count, size=min(PILOT_DRAWS, self.size * self.copies))
        self._place(pilot, np.broadcast_to(data, (len(pilot), *data.shape)))
        # Columns of few states have nothing to tune.
        if self.space.free or not self.space.enumerable.all():
            self.chains.warm_up(PILOT_SWEEPS)

    def forgetting(self, progress: Any) -> np.ndarray | None:
        """Rows of shape (draws, rows, width) from chains that have forgotten their starts, or None if they do not."""
        found, centre = [], np.median(self.chains.position, axis=0)
        pilot = [self._step(centre)[0] for _ in range(2 * _PILOT_BLOCKS)]
        settled = np.concatenate(pilot[_PILOT_BLOCKS:])
        for index in self._chunks(progress):
            chosen = self.rng.integers(len(settled), size=(len(index), self.rows, 1))
            self._place(index, np.take_along_axis(settled, chosen, 0))
            if not self._run_until_mixed(centre):
                return None
            found.append(self.chains.position)
        return self._data_sets(found)

    def from_starts(self, starts: Function, progress: Any) -> np.ndarray:
        """The same, where ``starts(index)`` has the right law for those draws. Steps only tell its copies apart."""
        found = []
        for index in self._chunks(progress):
            start = self.space.position(starts(index[:: self.copies]))[
                :, np.arange(self.copies * self.rows) % self.all_rows
            ]
            self._place(index, start.reshape(len(index), self.rows, -1))
            self.chains.run(1, 3 * _BLOCK * self.chains.sweep)
            found.append(self.chains.position)
        return self._data_sets(found)

    def _data_sets(self, found: list[np.ndarray]) -> np.ndarray:
        positions = np.concatenate(found).reshape(-1, self.copies * self.rows, found[0].shape[-1])
        return self.space.rows(positions[: self.count, : self.all_rows])

    def _chunks(self, progress: Any) -> Iterator[np.ndarray]:
        with progress_bar(progress, "predictive", self.count) as bar:
            for first in range(0, self.count, self.size):
                yield np.repeat(np.arange(first, first + self.size) % self.count, self.copies)
                bar.update(min(self.size, self.count - first))

    def _place(self, index: np.ndarray, start: np.ndarray) -> None:
        self.chains.place(start, {name: self.space.backend.array(values[index]) for name, values in self.draws.items()})

    def _step(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A block of steps, and the positions and log densities after it."""
        for _ in range(_STRETCHES * bool(self.space.free)):
            self.chains.stretch_from(centre[..., : self.space.free])
        record = self.chains.run(1, _BLOCK * -(-self.chains.sweep // 3))
        return record["position"][0], record["lp"][0]

    def _run_until_mixed(self, centre: np.ndarray) -> bool:
        """Step until the chains have moved, have forgotten their starts, and have stopped drifting."""
        chains = self.chains
        start, lp = chains.position, chains.backend.numpy(chains.state.log_density)
        error = 3 / np.sqrt(lp.size)
        for _ in range(MAX_STEPS // _BLOCK):
            before, lp = lp, self._step(centre)[1]
            drift = abs(np.mean(np.sign(lp - before) * (np.abs(lp - before) > 1e-9)))
            steady = chains.moved.mean() > MIN_MOVED and drift < MAX_DRIFT + error
            if steady and _correlation(start, chains.position) < MAX_CORRELATION + error:
                return True
        return False


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The largest correlation of any coordinate between two sets of chains, by which side of its row's centre."""
    centre = np.median(a, axis=0) if len(a) > 100 else a.mean(0)
    a, b = (np.sign(x - centre) for x in (a, b))
    a, b = a - a.mean(0), b - b.mean(0)
    return float(((a * b).sum((0, 1)) / np.maximum(np.sqrt((a * a).sum((0, 1)) * (b * b).sum((0, 1))), 1)).max())
