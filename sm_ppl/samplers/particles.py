"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006) from learned priors to a posterior.

Particles follow ``p_sigma(z) * tilt(z) ** beta``, where `p_sigma` is the prior with noise added. They start as draws
from it, so its modes have their weights, and only importance weights change those. A stage lowers sigma along the
probability flow (Song and others, 2021), which keeps the prior's marginals, raises beta, and takes Langevin steps.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.samplers.adaptation import identity
from sm_ppl.samplers.annealed import CURVATURE_QUANTILE
from sm_ppl.samplers.chains import FAST_GAIN, Advance
from sm_ppl.samplers.joint import Joint
from sm_ppl.samplers.scored import ScoredChains
from sm_ppl.samplers.space import Space, Target
from sm_ppl.samplers.tempering import STALLED, effective_size, next_rise, resample
from sm_ppl.supports import Real

STAGE_ESS = 0.9  # What the weights of one stage keep. Short stages cost less than the error that long ones leave.
RESAMPLING_ESS = 0.7  # Resampling adds noise of its own, so it waits until the weights have fallen to this.
MAX_FALL = 1.2  # Of sigma in one stage, so that one step of Heun's rule follows the flow closely.
MAX_MEMORY = 0.7  # The correlation of an ordinary coordinate with its value a stage ago, at which the next may start.
MAX_DRIFT = 4.0  # In standard errors, of an ordinary coordinate's mean over the last steps.
MAX_BLOCKS = 10  # Of Langevin steps in one stage.
MAX_STAGES = 2000
_BLOCK, _STRETCHES = 4, 2
_TUNING_PARTICLES = 500


class Population(NamedTuple):
    """Equally weighted particles of shape (groups, particles, coordinates), and how they came about.

    Attributes
    ----------
    log_evidence : ndarray
        Each group's estimate, up to a constant, for each set of rows that was weighted on its own.
    settled : bool
        Whether the ordinary coordinates had stopped drifting.
    """

    positions: np.ndarray
    log_evidence: np.ndarray
    stages: int
    steps: int
    settled: bool


class Particles:
    """Independent groups of particles, as arrays of shape (groups * size, sets, coordinates).

    Rows that share no coordinate are each a set with its own weights. Otherwise there is one set.

    Parameters
    ----------
    annealed : list of bool
        For each prior, whether it starts from its largest noise level.
    """

    def __init__(self, joint: Joint, annealed: list[bool], groups: int, size: int, rng: np.random.Generator) -> None:
        require_room(4 * _BLOCK * groups * size * joint.size, "Ask for fewer draws or chains, or pass fewer rows.")
        self.joint, self.backend, self.rng, self.groups, self.size = joint, joint.backend, rng, groups, size
        self.sets, self.steps = 1 if joint.shared else joint.rows, 0
        priors = list(joint.priors.values())
        self.least = np.array([prior.sigma for prior in priors])
        largest = [
            prior.network.sigmas[0] if prior.network and flag else 0
            for prior, flag in zip(priors, annealed, strict=True)
        ]
        self.most = np.maximum(largest, self.least)
        self.centre, self.scale = joint.logistic(rng)
        self._tilt = self.backend.on_numpy(self.backend.compile(self._terms_and_slope))
        self._score = self.backend.on_numpy(self.backend.compile(self._learned_score))
        # Constrained coordinates are the ones that may be scales. One that all rows share widens the most.
        shared = joint.constrained & (np.arange(joint.size) >= joint.size - joint.shared)
        self._scales = np.flatnonzero(self._by_set(shared if shared.any() else joint.constrained)[0])
        # Replaying a torch graph in JAX saves the cost of each call, which is nothing beside so many particles.
        traced = self.backend.engine == "auto" and "trace" in self.backend.routes
        space = Space(
            replace(self.backend, engine="trace") if traced else self.backend, Real(), joint.size // self.sets
        )
        target = Target(space, self._log_density, lambda x, _, context: self._learned_score(x, context[1]))
        self.chains = ScoredChains(target, rng, _BLOCK)

    def start(self) -> np.ndarray:
        joint, count = self.joint, self.groups * self.size
        draws = {}
        for (name, prior), sigma in zip(joint.priors.items(), self.most, strict=True):
            shape = self.groups, self.size, int(np.prod(joint.batches[name]))
            draws[name] = prior.draw(shape, sigma, self.rng).reshape(count, -1)
        ordinary = self.rng.logistic(self.centre, self.scale, (count, joint.size))
        return np.where(joint.ordinary, ordinary, joint.fill(draws, (count,))).reshape(count, self.sets, -1)

    def is_finite(self, x: np.ndarray) -> bool:
        """Whether the tilt is, at these values of the learned sites."""
        central = np.where(self._by_set(self.joint.ordinary), self._by_set(self.centre), x)
        return bool(np.isfinite(self._evaluate(central)[0]).all())

    def run(self, x: np.ndarray, final_steps: int, tick: Advance) -> Population:
        """From `start`. The time runs from 0 to 1, as each sigma falls geometrically."""
        falls = np.log(self.most[self.most > 0] / self.least[self.most > 0])
        longest = np.log(MAX_FALL) / falls.max() if falls.any() else np.inf
        time, beta = 0.0 if falls.any() else 1.0, np.zeros(self.sets)
        possible = np.where(np.isfinite(self._evaluate(x)[0]), 0.0, -np.inf)
        x, log_weights, log_evidence = self._resample(x, self._require_possible(possible), False)
        self._tune(x, time)
        for stage in range(1, MAX_STAGES):
            x, time, beta, gain = self._advance(x, time, min(time + longest, 1.0), beta)
            last = time == 1 and (beta == 1).all()
            x, log_weights, mean = self._resample(x, log_weights + gain, last or self._crosses_over)
            log_evidence += mean
            self._place(self._cross_over(x, beta), time, beta)
            tick(1)
            if last:
                settled = self._settle(final_steps)
                positions = self.chains.position.reshape(self.groups, self.size, -1)
                return Population(positions, log_evidence, stage, self.steps, settled)
            x = self._move()
        raise ScoreMatchingError(
            f"Site {self.joint.program.names()}: the particles did not reach the posterior in {MAX_STAGES} stages. "
            "Check that the data is in the units that the prior was fitted in, or pass fewer rows."
        )

    def _advance(self, x: np.ndarray, time: float, end: float, beta: np.ndarray) -> tuple[Any, float, Any, Any]:
        """Go as far towards the time `end` as the weights allow. Returns x, time, beta and log weights."""
        tilt, slope = self._evaluate(x)
        score = self.backend.numpy(self.chains.state.learned)
        goal = np.maximum(beta, self._temperature(x, slope, end))
        flow = (self._variance(time) - self._variance(end)) / 2 * score
        first_order = (goal - beta) * tilt + beta * (slope * flow).sum(-1)
        share = next_rise(self._require_possible(np.where(np.isfinite(tilt), first_order, -np.inf)), 1.0, STAGE_ESS)
        later, goal = (end, goal) if share == 1 else (time + share * (end - time), beta + share * (goal - beta))
        moved = tilt
        if later > time:
            half = (self._variance(time) - self._variance(later)) / 2
            x = x + half * (score + self._score(x + half * score, self._sigmas(later))) / 2
            moved = self._evaluate(x)[0]
        gain = np.where(np.isfinite(tilt + moved), goal * moved - beta * tilt, -np.inf)
        return x, later, goal, self._require_possible(gain)

    def _temperature(self, x: np.ndarray, slope: np.ndarray, end: float) -> np.ndarray:
        """Each set's beta for the time `end`, which widens a Gaussian likelihood by the noise that is then left."""
        if end == 1:
            return np.ones(self.sets)
        noise, left = self.rng.standard_normal(x.shape), np.sqrt(self._variance(end) - self._variance(1.0))
        change = left * (self._evaluate(x + left * noise)[1] - slope)
        # The mean of the curvature's eigenvalues, weighted by themselves, in units of that noise.
        curvature = np.square(change).sum(-1) / (np.abs((noise * change).sum(-1)) + 1e-300)
        return 1 / (1 + np.quantile(np.nan_to_num(curvature, nan=1e300), CURVATURE_QUANTILE, axis=0))

    def _resample(self, x: np.ndarray, log_weights: np.ndarray, always: bool) -> tuple[Any, Any, Any]:
        """The particles, their log weights, and the log of the mean weight that was taken out of those."""
        grouped = log_weights.reshape(self.groups, self.size, self.sets)
        due = always | (effective_size(grouped, 1) < RESAMPLING_ESS * self.size) | np.isinf(grouped).any(1)
        # Relatives stay side by side, so that ArviZ sees their likeness as autocorrelation, and lowers the ESS.
        chosen = np.sort(resample(softmax(grouped, 1), self.size, self.rng), axis=1)
        index = np.where(due[:, None], chosen, np.arange(self.size)[:, None])
        x = np.take_along_axis(x.reshape(*grouped.shape, -1), index[..., None], 1).reshape(x.shape)
        mean = np.where(due, logsumexp(grouped, 1) - np.log(self.size), 0.0)
        return x, np.where(due[:, None], 0.0, grouped).reshape(log_weights.shape), mean

    @property
    def _crosses_over(self) -> bool:
        return self.joint.rows > self.sets

    def _cross_over(self, x: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Let pairs of particles swap rows by Metropolis' rule, in which the priors cancel.

        Rows that share a coordinate are resampled together. Without this, a few ancestors would set all their modes.
        """
        if not self._crosses_over:
            return x
        joint, within = self.joint, np.arange(self.size)
        pairs = self.rng.permutation(self.size)[: self.size // 2 * 2].reshape(2, -1)
        within[pairs] = pairs[::-1]
        partner = (self.size * np.arange(self.groups)[:, None] + within).ravel()
        own = np.arange(joint.size) < joint.size - joint.shared
        change = (self._tilt(np.where(own, x[partner], x))[0] - self._tilt(x)[0])[:, :-1]
        uniform = self.rng.random(change.shape)[np.minimum(partner, np.arange(len(x)))]
        swapped = np.log(uniform) < beta * (change + change[partner])
        chosen = np.c_[np.repeat(swapped, joint.width, 1), np.zeros((len(x), joint.shared), bool)]
        return np.where(chosen[:, None], x[partner], x)

    def _tune(self, x: np.ndarray, time: float) -> None:
        """Find the scales, and put the particles back: steps that are not yet tuned may jump between modes."""
        root, spread = identity(self.sets, x.shape[-1]), 0.1 * x.std(0) + 1e-100
        self.chains.precondition(root * (spread[..., None] if root.ndim == 3 else spread))
        self._place(x, time, np.zeros(self.sets))
        for gain in (FAST_GAIN, FAST_GAIN, FAST_GAIN, 1.0):
            self._sweep(gain)
        self._place(x, time, np.zeros(self.sets))

    def _move(self) -> np.ndarray:
        """The flow and the weights carry the learned sites along, but ordinary ones have to keep up by themselves."""
        ordinary = self._by_set(self.joint.ordinary)
        before = self.chains.position[:, ordinary]
        for _ in range(MAX_BLOCKS):
            x = self._sweep(1.0)
            if not ordinary.any() or np.quantile(_correlation(before, x[:, ordinary]), 0.9) < MAX_MEMORY:
                break
        return x

    def _settle(self, most: int) -> bool:
        """Double the steps until particles get no farther from where they were, and ordinary coordinates stay put."""
        ordinary, first = self._by_set(self.joint.ordinary), self.chains.position
        x, blocks, settled = self._sweep(1.0), 1, not ordinary.any()
        while blocks * _BLOCK < most:
            before = x
            for _ in range(blocks):
                x = self._sweep(1 / blocks)
            blocks *= 2
            growth = np.abs(x - first).mean(0) / (np.abs(before - first).mean(0) + 1e-300)
            drift = np.abs((x - before).mean(0)) / (x.std(0) * np.sqrt(2 / len(x)))
            settled = bool(((drift < MAX_DRIFT) & (growth < STALLED))[ordinary].all())
            if settled and np.quantile(growth, 0.9) < STALLED:
                break
        return settled

    def _sweep(self, gain: float) -> np.ndarray:
        window, every = self.chains.run(_BLOCK, gain=gain), 1 + self.groups * self.size // _TUNING_PARTICLES
        self.chains.adapt({name: window[name][:, ::every] for name in ("position", "score")})
        self.steps += _BLOCK
        for column in self.rng.permutation(self._scales)[:_STRETCHES]:
            self.chains.stretch(column)
        return self.chains.position

    def _place(self, x: np.ndarray, time: float, beta: np.ndarray) -> None:
        self.chains.place(x, (self.backend.array(beta), self.backend.array(self._sigmas(time))))

    def _sigmas(self, time: float) -> np.ndarray:
        return self.most ** (1 - time) * self.least**time

    def _variance(self, time: float) -> np.ndarray:
        """Of the noise in each coordinate."""
        return self._by_set(self.joint.fill(dict(zip(self.joint.priors, self._sigmas(time) ** 2, strict=True))))

    def _by_set(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(self.sets, -1)

    def _evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each set's log tilt, which is minus infinity where it or its gradient is not finite, and that gradient."""
        terms, slope = self._tilt(x)
        tilt = self._total(np, terms)
        return np.where(np.isfinite(tilt + slope.sum(-1)), tilt, -np.inf), slope

    def _require_possible(self, log_weights: np.ndarray) -> np.ndarray:
        if not np.isfinite(log_weights).reshape(self.groups, self.size, -1).any(1).all():
            raise ScoreMatchingError(
                f"Site {self.joint.program.names()}: the likelihood or its gradient is not finite at any draw from "
                "the priors. Check that the data lies in its support, and is in the units that the prior was fitted in."
            )
        return log_weights

    def _total(self, xp: Any, terms: Array) -> Array:
        return terms[:, :-1] if self.sets > 1 else xp.sum(terms, axis=-1, keepdims=True)

    def _start_terms(self, flat: Array) -> Array:
        """The logistic start's log density, laid out as `Joint.terms`."""
        xp, array, joint = self.backend.xp, self.backend.array, self.joint
        half = (flat - array(self.centre)) / array(2 * self.scale)
        each = -2 * (xp.abs(half) + xp.log1p(xp.exp(-2 * xp.abs(half)))) * array(1.0 * joint.ordinary)
        end = joint.size - joint.shared
        own = xp.sum(xp.reshape(each[:, :end], (len(flat), joint.rows, -1)), axis=-1)
        return xp.concat([own, xp.sum(each[:, end:], axis=-1, keepdims=True)], axis=-1)

    def _terms(self, x: Array) -> tuple[Array, Array]:
        """The terms of the log tilt, and those of the logistic start."""
        flat = self.backend.xp.reshape(x, (len(x), -1))
        terms = self.backend.vmap(self.joint.terms)(flat)
        start = self._start_terms(flat) if self.joint.others else self.backend.xp.zeros_like(terms)
        return terms - start, start

    def _terms_and_slope(self, x: Array) -> tuple[Array, Array]:
        return self.backend.value_and_grad(lambda y: self._terms(y)[0])(x)

    def _log_density(self, x: Array, _: Array, context: Any) -> Array:
        xp, (tilt, start) = self.backend.xp, self._terms(x)
        total = context[0] * self._total(xp, tilt) + self._total(xp, start)
        if all(prior.by_score for prior in self.joint.priors.values()):
            return total
        learned = self.joint.learned_log_density(xp.reshape(x, (len(x), -1)))
        return total + (learned if self.sets > 1 else xp.sum(learned, axis=-1, keepdims=True))

    def _learned_score(self, x: Array, sigmas: Array) -> Array:
        xp = self.backend.xp
        return xp.reshape(self.joint.learned_score(xp.reshape(x, (len(x), -1)), sigmas), x.shape)


def _correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ((a - a.mean(0)) * (b - b.mean(0))).mean(0) / (a.std(0) * b.std(0) + 1e-300)
