"""Looking for other minima, from starts that are spread over the prior and suggested by the data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.signal import find_peaks

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import over_points
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.newton import Minimum
from sm_ppl.tracing.program import Program

_WORK = 200_000_000
"""The numbers that each stage of a search may evaluate, where that is more than its least effort."""

_SCAN, _FINE_SCAN = 48, (1024, 16_384)
"""The points on a line, and the least and the most on a line that has many dips."""

_RUGGED = 3
_LINES_PER_SITE = 12
_ROUNDS = 4
_CANDIDATES = 64
_DESCENT_STEPS = 40
"""About the Hessians' worth of work in one descent."""

_LADDER = np.sinh(np.linspace(-18, 18, 181)) / 200
"""Offsets at which a coordinate's prior is read, from 0.001 to 160,000."""


@dataclass
class Search:
    """Scans along each coordinate from the best minimum, and descents from their dips and from scattered starts.

    Parameters
    ----------
    values : callable
        The function at each row of a matrix.
    descend : callable
        Gives the minimum that a start leads to, or None if it is no answer.
    cost : int
        About how many numbers one value takes.
    unit : float
        The change in value that is worth about one in log likelihood.
    scatter : bool
        Whether to descend from scattered starts too.
    """

    function: EstimatingFunction
    values: Function
    descend: Callable[[np.ndarray], Minimum | None]
    cost: int
    unit: float
    rng: np.random.Generator
    scatter: bool = True
    found: list[Minimum] = field(default_factory=list)
    descents: int = 0

    def __post_init__(self) -> None:
        self.program: Program = self.function.program
        backend = self.program.backend
        self._priors = over_points(backend, self._log_prior, 100 * len(self.program.start))
        self._rows = [backend.numpy(term.sample.x) for term in self.function.terms]
        self._affordable = _WORK // (_DESCENT_STEPS * self.cost * len(self.program.start))

    @property
    def best(self) -> Minimum:
        return min(self.found, key=lambda each: each.value)

    def run(self, found: Sequence[Minimum], start: np.ndarray) -> list[Minimum]:
        """Add to the minima that were `found`. Where there are none, look around `start`."""
        for minimum in found:
            self._add(minimum)
        for _ in range(_ROUNDS):
            point, level = (self.best.point, self.best.value) if self.found else (start, np.inf)
            quantiles = self._quantiles(point)
            self._follow(self._dips(point, quantiles, level), 3, max(self._affordable, 6))
            self._follow(self._scattered(point, quantiles), 4, min(self._affordable, 32) * self.scatter)
            if not self.found or self.best.value > level - self.unit:
                break
        return self.found

    def _log_prior(self, point: Array) -> Array:
        run, backend = self.program.at(point), self.program.backend
        return run.log_jacobian + sum(backend.xp.sum(site.log_prob(backend)) for site in run.of_kind("latent"))

    def _follow(self, starts: Iterable[np.ndarray], patience: int, most: int) -> None:
        """Descend until so many starts in a row bring nothing. That takes more once there are known to be many."""
        idle = 0
        for _, start in zip(range(most), starts, strict=False):
            minimum, self.descents = self.descend(start), self.descents + 1
            new = minimum is not None and self._add(minimum) and minimum.value < self.best.value + 10 * self.unit
            idle = 0 if new else idle + 1
            if idle >= patience * min(max(len(self.found), 1), 3):
                break

    def _add(self, minimum: Minimum) -> bool:
        new = not any(self._same(minimum, each) for each in self.found)
        self.found += [minimum] * new
        return new

    def _same(self, a: Minimum, b: Minimum) -> bool:
        """Whether no hill lies between them."""
        if abs(a.value - b.value) > self.unit:
            return False
        line = a.point + np.array([[0.13], [0.38], [0.5], [0.71]]) * (b.point - a.point)
        return bool(self.values(line).max() < max(a.value, b.value) + 0.1 * self.unit)

    def _quantiles(self, point: np.ndarray) -> list[Function]:
        """For each coordinate, the quantile function of its prior given the others, or of a wide stand-in for one."""
        program, found = self.program, list[Function]()
        for index, (latent, constrained) in enumerate(zip(*map(program.flags, ("latent", "constrained")), strict=True)):
            centre, reach = program.start[index], 1.5 if constrained else 3 * max(abs(point[index]), 1)

            def wide(u: np.ndarray, centre: float = centre, reach: float = reach) -> np.ndarray:
                return centre + reach * np.tan(0.95 * np.pi * (u - 0.5))

            def prior(u: np.ndarray, index: int = index, wide: Function = wide) -> np.ndarray:
                edges = np.sort(np.r_[program.start[index] + _LADDER, point[index] + _LADDER])
                logs = np.nan_to_num(self._priors(_moved(point, index, (edges[1:] + edges[:-1]) / 2)), nan=-np.inf)
                masses = np.r_[0, np.cumsum(np.exp(logs - logs.max()) * np.diff(edges))]
                return np.interp(u, masses / masses[-1], edges) if masses[-1] > 0 else wide(u)

            found.append(prior if latent else wide)
        return found

    def _dips(self, point: np.ndarray, quantiles: list[Function], level: float) -> list[np.ndarray]:
        """The lowest points, first, that a hill parts from `point` along one coordinate."""
        lines = [index for p in self.program.parameters for index in self._some(np.r_[p.place], _LINES_PER_SITE)]
        constrained, dips, highest = self.program.flags("constrained"), [], level + 3 * self.unit * self._count
        for index in self._some(np.array(lines), max(8, _WORK // (_SCAN * self.cost))):
            for size in (_SCAN, int(np.clip(_WORK // self.cost, *_FINE_SCAN))):
                places = [quantiles[index]((np.arange(size) + self.rng.random()) / size), [point[index]]]
                if not constrained[index]:
                    places += [[-point[index]], *(self.rng.choice(x.ravel(), _SCAN // 4) for x in self._rows)]
                line = _moved(point, index, np.unique(np.concatenate(places)))
                values = np.nan_to_num(self.values(line), nan=1e300, posinf=1e300, neginf=1e300)
                low = find_peaks(-values, prominence=self.unit / 2)[0]
                low = low[(values[low] < highest) & ((line[low, index] != point[index]) | (level == np.inf))]
                if len(low) < _RUGGED:
                    break
            dips += list(zip(values[low], line[low], strict=True))
        return [start for _, start in sorted(dips, key=lambda each: each[0])]

    def _scattered(self, point: np.ndarray, quantiles: list[Function]) -> Iterable[np.ndarray]:
        """Starts in which each site is kept, drawn, negated or placed on rows. The lower ones come first."""
        drawn = np.array([each(self.rng.random(_CANDIDATES)) for each in quantiles]).T
        starts = np.tile(point, (_CANDIDATES, 1))
        for parameter in self.program.parameters:
            own, shape = point[parameter.place], parameter.free_shape or (1,)
            choices = [
                own,
                self.program.start[parameter.place],
                drawn[:, parameter.place],
                (own + drawn[:, parameter.place]) / 2,
            ]
            choices += [] if parameter.constrained else [-own]
            for x in [] if parameter.constrained else self._rows:
                if x.shape[1] in (1, shape[-1]):
                    rows = self.rng.choice(x, (_CANDIDATES, len(own) // x.shape[1]))
                    choices += 2 * [rows.reshape(_CANDIDATES, -1)]
            table = np.stack(np.broadcast_arrays(*choices))
            starts[:, parameter.place] = table[self.rng.integers(len(table), size=_CANDIDATES), range(_CANDIDATES)]
        starts = np.unique(starts[(starts != point).any(1)], axis=0)
        values = self.values(starts)
        yield from starts[np.argsort(values)[: np.isfinite(values).sum()]]

    @property
    def _count(self) -> float:
        return sum(self.function.rows) + 10

    def _some(self, items: np.ndarray, most: int) -> np.ndarray:
        return self.rng.permutation(items)[:most]


def _moved(point: np.ndarray, index: int, places: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(point)) == index, places[:, None], point)
