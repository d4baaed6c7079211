"""Finding out whether a density has separated modes, and giving them their own weights if it has."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.samplers.adaptation import identity
from sm_ppl.samplers.chains import Chains, Record, concatenate
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.space import Space
from sm_ppl.tracing.conditional import Conditional

_BLOCK = 5
_SURVIVAL = 0.7
_MAX_TEMPERATURES = 1000


class Population(NamedTuple):
    """Positions of shape (groups, particles, rows, width), and each independent group's log Z for each row."""

    positions: np.ndarray
    log_normalizers: np.ndarray
    temperatures: int


class Explorer:
    """Chains on the path from a wide reference, at power 0, to a density, at power 1.

    Attributes
    ----------
    separated : bool
        Whether pilot chains that were cooled from the reference ended in modes that they do not pass between.
    pilot : Record
        Those chains' last steps.
    """

    def __init__(self, density: Conditional, backend: Backend, rng: np.random.Generator) -> None:
        self.density, self.backend, self.rng, self.rows = density, backend, rng, prod(density.batch_shape)
        self.space = space = Space(backend, density.block.support, density.block.width)
        target = space.lift(lambda x, _: density.log_density(x))

        def both(free: Array, levels: Array, reference: Reference) -> tuple[Array, Array]:
            return target(free, levels, ()), reference.log_density(space, free, levels)

        def bridge(free: Array, levels: Array, context: Any) -> Array:
            (ours, theirs), power = both(free, levels, context[1]), context[0]
            return power * ours + (1 - power) * theirs

        self._both, self.chains = backend.compile(both), Chains(space, bridge, rng, _BLOCK)
        count, points = 64 if self.rows == 1 else 8, space.position(density.points)
        start = np.tile(points, (count, 1, 1)) if self.rows > 1 else points[rng.integers(len(points), size=(count, 1))]
        self.reference = Reference.covering(space, np.stack([start, start + 1e-3]))
        self._place(start, 1.0)
        self.reference = Reference.covering(space, self.chains.warm_up(150, lambda _: None)["position"])
        settled, wide = self.chains.position, self.reference.draw(space, count, rng)
        # Half of the chains keep the modes that the data shows, and half look for others.
        self._place(np.where((self.gaps(wide) > -1e12)[..., None], wide, settled), 1e-4)
        for power in np.geomspace(1e-4, 1, 12):
            self._place(self.chains.position, power)
            self.chains.adapt(self._steps(2.0))
            self._steps(2.0)
        self._place(np.concatenate([settled[: count // 2], self.chains.position[count // 2 :]]), 1.0)
        self.chains.warm_up(100, lambda _: None)
        self.pilot, self._root = concatenate([self._steps(0.1) for _ in range(20)]), self.chains.root
        self.separated = self._disagree(self.pilot["position"])

    @property
    def route(self) -> str:
        return self.chains.route

    def levels(self, positions: np.ndarray, reference: Reference | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The log densities of the target and of the reference."""
        free, levels = np.split(positions, [self.space.free], -1)
        inside = self.space.clip(levels)
        arrays = Reference(*map(self.backend.array, reference or self.reference))
        ours, theirs = map(self.backend.numpy, self._both(*map(self.backend.array, (free, inside)), arrays))
        return np.where((inside == levels).all(-1) & (ours < np.inf), ours, -np.inf), theirs

    def gaps(self, positions: np.ndarray, reference: Reference | None = None) -> np.ndarray:
        return np.subtract(*self.levels(positions, reference))

    def temper(self, groups: int, size: int, tick: Callable[[], Any] = lambda: None) -> Population:
        """Sequential Monte Carlo, raising the power as far at each stage as leaves most particles alive."""
        space, chains, shape = self.space, self.chains, (groups, size, self.rows)
        require_room(4 * _BLOCK * prod(shape) * self.density.block.width, "Ask for fewer draws, or pass fewer rows.")
        positions = self.reference.draw(space, groups * size, self.rng)
        root = identity(self.rows, space.free)
        chains.precondition(root * (self.reference.root[..., None] if root.ndim == 3 else self.reference.root))
        power, log_normalizers = 0.0, np.zeros((groups, self.rows))
        for stage in range(1, _MAX_TEMPERATURES):
            gaps = self.gaps(positions).reshape(shape)
            if not np.isfinite(gaps).any(1).all():
                break
            step = _longest_step(gaps.reshape(-1, self.rows), 1 - power)
            power, log_normalizers = power + step, log_normalizers + logsumexp(step * gaps, 1) - np.log(size)
            index = resample(softmax(step * gaps, 1), size, self.rng)
            positions = np.take_along_axis(positions.reshape(*shape, -1), index[..., None], 1)
            self._place(positions.reshape(groups * size, self.rows, -1), power)
            positions = self._move(4 if power > 1 - 1e-12 else 1)
            tick()
            if power > 1 - 1e-12:
                if groups > 1 and log_normalizers.std(0, ddof=1).mean() > 1:
                    break
                return Population(positions.reshape(*shape, -1), log_normalizers, stage)
        raise ScoreMatchingError(
            f"{self.density.block.label}: independent tempered runs did not agree, so the weights of its modes are "
            "unknown. Ask for more draws, or give an example or data from each mode."
        )

    def draw(self, groups: int, size: int) -> np.ndarray:
        """Positions as in `Population`, by the cheapest way that is right."""
        if self.separated:
            return self.temper(groups, size).positions
        settled = self.pilot["position"][-1]
        found = self.follow(settled[np.arange(groups * 64) % len(settled)], -(-size // 64))
        return found.swapaxes(0, 1).reshape(groups, -1, *settled.shape[1:])[:, :size]

    def follow(self, start: np.ndarray, draws: int) -> np.ndarray:
        """Nearly independent draws from each of many chains, of shape (draws, chains, rows, width)."""
        self._place(start, 1.0)
        self.chains.precondition(self._root)
        window = concatenate([self._steps(1 / (1 + block)) for block in range(10)])
        thinning, found = self.chains.choose_thinning(window), []
        self.chains.draw(draws + 3, thinning, lambda record: found.append(record["position"]))
        return np.concatenate(found)[3:]

    def _place(self, positions: np.ndarray, power: float) -> None:
        array = self.backend.array
        self.chains.place(positions, (array([power]), Reference(*map(array, self.reference))))

    def _steps(self, rate: float) -> Record:
        """A block of steps for each sweep of the levels, of which one block's worth is kept."""
        sweep = self.chains.sweep
        record = concatenate([self.chains.advance(rate) for _ in range(sweep)])
        return {name: values[sweep - 1 :: sweep] for name, values in record.items()}

    def _move(self, least: int) -> np.ndarray:
        """Step until the particles get no farther from where they were."""
        start, record = self.chains.position, self._steps(1.0)
        self.chains.adapt(
            {name: values[:, :: 1 + len(start) // 500] for name, values in record.items()}, keep_step=True
        )
        distances = [np.abs(self.chains.position - start).mean(0)]
        for block in range(1, 20):
            self._steps(1.0 / block)
            distances.append(np.abs(self.chains.position - start).mean(0))
            if block >= least and np.quantile(distances[-1] / (distances[-2] + 1e-300), 0.9) < 1.12:
                break
        return self.chains.position

    def _disagree(self, window: np.ndarray) -> bool:
        """Whether chains keep apart with a dip in the density between them, which slow ones lack."""
        means = window.mean(0)
        apart = means.var(0) > 0.7 * window.var(0).mean(0)
        if not apart.any() or self.space.levels:
            return bool(apart.any())
        with np.errstate(invalid="ignore"):
            for others in (means[::-1], np.roll(means, 1, 0)):
                path = np.stack([self.levels(means + t * (others - means))[0] for t in np.linspace(0, 1, 9)])
                if ((np.minimum(path[0], path[-1]) - path.min(0) > 3) & apart.any(-1)).any():
                    return True
        return False


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling along the middle axis of (groups, particles, rows), in random order."""
    groups, size, rows = weights.shape
    offsets = np.arange(groups * rows)[:, None]
    cumulative = weights.swapaxes(1, 2).reshape(-1, size).cumsum(1)
    marks = (
        rng.permuted(np.tile(np.arange(count), (groups * rows, 1)), axis=1) + rng.random((groups * rows, 1))
    ) / count
    index = np.searchsorted((cumulative / cumulative[:, -1:] + offsets).ravel(), marks + offsets) - size * offsets
    return index.clip(0, size - 1).reshape(groups, rows, count).swapaxes(1, 2)


def _longest_step(gaps: np.ndarray, most: float) -> float:
    alive = np.isfinite(gaps).sum(0)

    def passes(step: float) -> bool:
        return bool(np.quantile(1 / np.square(softmax(step * gaps, 0)).sum(0) / alive, 0.1) >= _SURVIVAL)

    low, high = np.log(1e-100), np.log(most)
    if passes(most):
        return most
    while high - low > 0.02:
        low, high = (middle, high) if passes(np.exp(middle := (low + high) / 2)) else (low, middle)
    return float(np.exp(low))
