"""Gibbs sweeps of a pairwise family of few states, where a column's update costs what its edges cost."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.predictive import MAX_CORRELATION, MAX_DRIFT
from sm_ppl.supports import Integers
from sm_ppl.supports.integers import MAX_CATEGORIES
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import map_draws

_CHAINS = 16_000
"""About how many run at once, which stay in the cache and are enough to show a correlation."""

_BLOCK, _MAX_SWEEPS = 5, 200
_LEAST_SCOUTS = 4
_COOLING = np.geomspace(0.05, 1, 10)
"""The inverse temperatures through which scouts come from uniform states."""


class Sweeps:
    """A chain for each draw of the parameters and each row. It runs in NumPy, which can update a column in place."""

    def __init__(self, density: Conditional, draws: Arrays, rng: np.random.Generator) -> None:
        backend, name, self.rng = density.backend, density.block.parts[0].name, rng
        structure = density.run.sites[name].base.pairwise
        low, high = density.block.support.limits(1)[:, 0]
        self.states, singles = np.arange(low, high + 1, density.block.support.steps(1)[0]), structure.singles
        self.data = np.searchsorted(self.states, density.points).clip(0, len(self.states) - 1)

        def natural(values: Any) -> dict[str, Array]:
            return {name: backend.array(density.at(values).run.sites[name].base.natural).reshape(-1)}

        local = np.pad(map_draws(backend, natural, draws, structure.places.size)[name], [(0, 0), (0, 1)])
        basis = backend.numpy(backend.once(lambda: backend.xp.stack(structure.basis(backend.array(self.states)))))
        # Of shapes (draws, columns, states), (draws, columns, columns) and (statistics, states).
        self.fields = local[:, structure.places[:singles].T] @ basis[:singles]
        self.couplings, self.paired = structure.weight * local[:, structure.places[singles:]], basis[singles:]

    @staticmethod
    def applies(density: Conditional) -> bool:
        block = density.block
        if type(density) is not Conditional or density.batch_shape or block.factors or block.frame:
            return False
        few = isinstance(block.support, Integers) and block.support.states <= MAX_CATEGORIES
        structure = getattr(density.run.sites[block.parts[0].name].base, "pairwise", None)
        return bool(few and structure and structure.places.shape[1] == block.width and density.backend.on_cpu)

    def forgetting(self, rows: int, progress: Any) -> np.ndarray | None:
        """As `RowChains.forgetting`. Chains start from the data, and scouts look for modes that it does not show."""
        count, found = len(self.fields), []
        # Few rows are padded, so that there are always enough chains to judge.
        own = max(rows, -(-_CHAINS // count))
        chains = own + max(own // 4, _LEAST_SCOUTS)
        with progress_bar(progress, "predictive", count) as bar:
            for index in np.array_split(np.arange(count), min(count, max(count * chains // _CHAINS, 1))):
                codes = np.ascontiguousarray(self.rng.choice(self.data, (len(index), chains)).mT)
                codes[..., own:] = self.rng.integers(len(self.states), size=codes[..., own:].shape)
                if not self._mix(index, codes, np.arange(chains) >= own):
                    return None
                found.append(self.states[codes[..., :rows].mT])
                bar.update(len(index))
        return np.concatenate(found)

    def _mix(self, index: np.ndarray, codes: np.ndarray, scouts: np.ndarray) -> bool:
        """Sweep `codes` in place until the chains have forgotten their starts and are steady, then as long again."""
        fields, couplings, paired = self.fields[index], self.couplings[index], self.paired.take(codes, 1)

        def log_density() -> np.ndarray:
            return (np.take_along_axis(fields, codes, 2) + (paired * (couplings @ paired)).sum(0) / 2).sum(1)

        def sweep(count: int, beta: Any = 1.0) -> None:
            for column in np.tile(np.arange(codes.shape[1]), count):
                codes[:, column] = self._draw(fields[:, column], (couplings[:, [column]] @ paired)[:, :, 0], beta)
                paired[:, :, column] = self.paired.take(codes[:, column], 1)

        for beta in _COOLING:
            sweep(1, np.where(scouts, beta, 1.0))
        start, level, error = paired.copy(), log_density(), 3 / np.sqrt(codes[:, 0].size)
        for done in range(_BLOCK, _MAX_SWEEPS + 1, _BLOCK):
            sweep(_BLOCK)
            before, level = level, log_density()
            drift = abs(np.mean(np.sign(level - before) * (np.abs(level - before) > 1e-9)))
            if drift < MAX_DRIFT + error and _correlation(start, paired) < MAX_CORRELATION + error:
                sweep(done)
                return True
        return False

    def _draw(self, fields: np.ndarray, pull: np.ndarray, beta: Any) -> np.ndarray:
        """One column's states, from its fields and the pull of the other columns on each paired statistic."""
        slopes, fields = self.paired[:, 1:] - self.paired[:, :1], fields[:, 1:] - fields[:, :1]
        # The odds of each state against the first.
        odds = np.exp(np.minimum(beta * (np.einsum("es,edr->sdr", slopes, pull) + fields.T[..., None]), 600))
        for state in range(1, len(odds)):
            odds[state] += odds[state - 1]
        mark = self.rng.random(odds.shape[1:]) * (1 + odds[-1]) - 1
        return (mark >= 0) + (mark >= odds[:-1]).sum(0)


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The largest of any statistic of any column, with both of shape (statistics, draws, columns, chains)."""
    a, b = (each - each.mean(-1, keepdims=True) for each in (a, b))
    products = [np.vecdot(one, other).sum(1) for one, other in ((a, b), (a, a), (b, b))]
    return float((products[0] / np.maximum(np.sqrt(products[1] * products[2]), 1)).max())
