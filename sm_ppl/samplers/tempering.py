"""Finding out whether a density has separated modes, and giving them their own weights if it has."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.samplers.adaptation import identity, inverse
from sm_ppl.samplers.chains import FAST_GAIN, Advance, Chains, Record, concatenate
from sm_ppl.samplers.kernels import JUMP
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.space import Space, Target
from sm_ppl.tracing.conditional import Conditional

_BURN_IN = 3
PILOT_CHAINS, PILOT_CHAINS_BY_ROW = 64, 8  # For one density, and for each of a batch.
PILOT_BETAS = np.geomspace(1e-4, 1, 12)  # The inverse temperatures through which the pilot looks for modes.
APART = 0.7  # Chains keep apart if the variance between them is above this multiple of that within them.
BARRIER = 3  # The dip in log density that tells two modes from one slow chain.
MIN_RELATIVE_ESS = 0.7  # What the weights of a stage keep, for nine rows in ten.
STALLED = 1.12  # Particles have mixed once a block of sweeps takes them less than this much farther.
MAX_LOG_Z_SPREAD = 1  # Independent runs whose log Z has a larger standard deviation have missed modes.
MAX_STAGES = 1000
_BLOCK = 5


class Particles(NamedTuple):
    """Positions of shape (groups, particles, rows, width), and each independent group's log Z for each row."""

    positions: np.ndarray
    log_normalizers: np.ndarray
    stages: int


class TemperedChains:
    """Chains on the geometric path from a wide reference, at inverse temperature 0, to a density, at 1.

    Attributes
    ----------
    separated : bool
        Whether pilot chains that were cooled from the reference ended in modes that they do not pass between.
    settled, root : ndarray
        Those chains' last positions, and the root of their preconditioner.
    """

    def __init__(
        self, density: Conditional, backend: Backend, rng: np.random.Generator, reference: Reference | None = None
    ) -> None:
        """With a `reference` there is no pilot, and only `smc` can be used."""
        self.density, self.backend, self.rng, self.rows = density, backend, rng, prod(density.batch_shape)
        self.space = space = Space(backend, density.block.support, density.block.width)
        lifted = space.lift(lambda x, _: density.log_density(x))

        def ends(free: Array, discrete: Array, reference: Reference) -> tuple[Array, Array]:
            return lifted(free, discrete, ()), reference.log_density(space, free, discrete)

        def tempered(free: Array, discrete: Array, context: Any) -> Array:
            beta, reference = context
            log_target, log_reference = ends(free, discrete, reference)
            return beta * log_target + (1 - beta) * log_reference

        self._ends, self.chains = backend.compile(ends), Chains(Target(space, tempered), rng, _BLOCK)
        if reference:
            self.reference = reference
            self._place(space.position(np.resize(density.points, (1, self.rows, density.block.width))), 0.0)
            return
        window = self._pilot()
        self.settled, self.root, self.separated = window[-1], self.chains.root, self._are_separated(window)

    def needs_jumps(self) -> bool:
        """Whether it has modes that the pilot passed between only by its support's jumps, which NUTS does not take."""
        if not self.space.smooth.jumps:
            return False
        kernels = self.chains.kernels
        self._place(self.settled, 1.0)
        self.chains.kernels = tuple(kernel for kernel in kernels if kernel is not JUMP)
        window = np.concatenate([self._sweeps(0.1)["position"] for _ in range(20)])
        self.chains.kernels = kernels
        return self._are_separated(window)

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        return self._log_densities(positions, self.reference)[0]

    def log_weights(self, positions: np.ndarray, reference: Reference) -> np.ndarray:
        """The log importance weights of draws from `reference`."""
        return np.subtract(*self._log_densities(positions, reference))

    def smc(self, groups: int, size: int, tick: Advance = lambda _: None) -> Particles:
        """Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), in independent groups of particles."""
        shape = groups, size, self.rows
        require_room(4 * _BLOCK * prod(shape) * self.density.block.width, "Ask for fewer draws, or pass fewer rows.")
        positions = self.reference.draw(self.space, groups * size, self.rng)
        root, scale = identity(self.rows, self.space.free), inverse(self.reference.whitening)
        self.chains.precondition(root * (scale[..., None] if root.ndim == 3 else scale))
        beta, log_normalizers = 0.0, np.zeros((groups, self.rows))
        for stage in range(1, MAX_STAGES):
            log_weights = self.log_weights(positions, self.reference).reshape(shape)
            if not np.isfinite(log_weights).any(1).all():
                break
            rise = next_rise(log_weights.reshape(-1, self.rows), 1 - beta)
            beta, last = beta + rise, rise == 1 - beta
            log_normalizers += logsumexp(rise * log_weights, 1) - np.log(size)
            index = resample(softmax(rise * log_weights, 1), size, self.rng)
            positions = np.take_along_axis(positions.reshape(*shape, -1), index[..., None], 1)
            self._place(positions.reshape(groups * size, self.rows, -1), beta)
            positions = self._rejuvenate(min_blocks=4 if last else 1)
            tick(1)
            if last:
                if groups > 1 and log_normalizers.std(0, ddof=1).mean() > MAX_LOG_Z_SPREAD:
                    break
                return Particles(positions.reshape(*shape, -1), log_normalizers, stage)
        raise ScoreMatchingError(
            f"{self.density.block.label}: independent tempered runs did not agree, so the weights of its modes are "
            "unknown. Ask for more draws, or give an example or data from each mode."
        )

    def draw(self, groups: int, size: int) -> np.ndarray:
        """Positions as in `Particles`, by the cheapest way that is right."""
        if self.separated:
            return self.smc(groups, size).positions
        found = self.mcmc(self.settled[np.arange(groups * PILOT_CHAINS) % len(self.settled)], -(-size // PILOT_CHAINS))
        return found.swapaxes(0, 1).reshape(groups, -1, *found.shape[2:])[:, :size]

    def mcmc(self, start: np.ndarray, count: int) -> np.ndarray:
        """Nearly independent draws from each of many chains, of shape (count, chains, rows, width)."""
        self._place(start, 1.0)
        self.chains.precondition(self.root)
        window = concatenate([self._sweeps(1 / block) for block in range(1, 11)])
        thinning = self.chains.choose_thinning(window, self.chains.sweep)
        return self.chains.run(_BURN_IN + count, thinning)["position"][_BURN_IN:]

    def _pilot(self) -> np.ndarray:
        """Set the reference, and return the last steps of chains from the data and of chains cooled from it."""
        space, chains, points = self.space, self.chains, self.space.position(self.density.points)
        count = PILOT_CHAINS if self.rows == 1 else PILOT_CHAINS_BY_ROW
        start = np.tile(points, (count, 1, 1)) if self.density.centred else self.rng.choice(points, (count, self.rows))
        self.reference = Reference.covering(space, np.stack([start, start + 1e-3]))
        self._place(start, 1.0)
        self.reference = Reference.covering(space, chains.warm_up(150)["position"])
        from_data, wide, half = chains.position, self.reference.draw(space, len(start), self.rng), len(start) // 2
        positions = np.where(self.log_weights(wide, self.reference)[..., None] > -1e12, wide, from_data)
        for beta in PILOT_BETAS:
            self._place(positions, beta)
            chains.adapt(self._sweeps(FAST_GAIN))
            chains.precondition(chains.root)
            positions = self._sweeps(FAST_GAIN)["position"][-1]
        # Half of the chains keep the modes that the data shows, and half bring any others.
        self._place(np.concatenate([from_data[:half], positions[half:]]), 1.0)
        chains.warm_up(100)
        return np.concatenate([self._sweeps(0.1)["position"] for _ in range(20)])

    def _are_separated(self, window: np.ndarray) -> bool:
        means = window.mean(0)
        apart = means.var(0) > APART * window.var(0).mean(0)
        if not apart.any() or self.space.discrete:
            return bool(apart.any())
        for others in (means[::-1], np.roll(means, 1, 0)):
            path = np.stack([self.log_density(means + t * (others - means)) for t in np.linspace(0, 1, 9)])
            if ((path.min(0) < np.minimum(path[0], path[-1]) - BARRIER) & apart.any(-1)).any():
                return True
        return False

    def _rejuvenate(self, min_blocks: int) -> np.ndarray:
        """Retune on some of the particles, and move all until they get no farther from where they were."""
        start, window = self.chains.position, self._sweeps(1.0)
        self.chains.adapt({name: values[:, :: 1 + len(start) // 500] for name, values in window.items()})
        distance = np.abs(self.chains.position - start).mean(0)
        for block in range(1, 20):
            before, distance = distance, np.abs(self._sweeps(1 / block)["position"][-1] - start).mean(0)
            if block >= min_blocks and np.quantile(distance / (before + 1e-300), 0.9) < STALLED:
                break
        return self.chains.position

    def _log_densities(self, positions: np.ndarray, reference: Reference) -> tuple[np.ndarray, np.ndarray]:
        (free, discrete), array = self.space.split(positions), self.backend.array
        inside = discrete.clip(self.space.lower, self.space.upper)
        ends = self._ends(array(free), array(inside), Reference(*map(array, reference)))
        target, base = map(self.backend.numpy, ends)
        return np.where((inside == discrete).all(-1) & (target < np.inf), target, -np.inf), base

    def _place(self, positions: np.ndarray, beta: float) -> None:
        self.chains.place(positions, (self.backend.array([beta]), Reference(*map(self.backend.array, self.reference))))

    def _sweeps(self, gain: float) -> Record:
        return self.chains.run(_BLOCK, self.chains.sweep, gain)


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling (Kitagawa, 1996) along the middle axis of (groups, particles, rows), in random order."""
    groups, size, rows = weights.shape
    # Shifting each set of weights by its number lets one search serve them all.
    shifts, cumulative = np.arange(groups * rows)[:, None], weights.swapaxes(1, 2).reshape(-1, size).cumsum(1)
    strata = rng.permuted(np.tile(np.arange(count), shifts.shape), axis=1)
    marks = (strata + rng.random(shifts.shape)) / count
    index = np.searchsorted((cumulative / cumulative[:, -1:] + shifts).ravel(), marks + shifts) - size * shifts
    return index.clip(0, size - 1).reshape(groups, rows, count).swapaxes(1, 2)


def effective_size(log_weights: np.ndarray, axis: int = 0) -> np.ndarray:
    """Kish's effective sample size of importance weights."""
    return 1 / np.square(softmax(log_weights, axis)).sum(axis)


def next_rise(log_weights: np.ndarray, most: float, kept: float = MIN_RELATIVE_ESS) -> float:
    """The largest rise in inverse temperature with a relative ESS of `kept`, by bisection (Jasra and others, 2011)."""
    possible = np.isfinite(log_weights).sum(0)

    def passes(rise: float) -> bool:
        return bool(np.quantile(effective_size(rise * log_weights) / possible, 0.1) >= kept)

    low, high = most if passes(most) else 1e-100, most
    while high > 1.02 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
