"""The gradient of the log density in the parameters, at draws. Its mean is the gradient of log Z."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sm_ppl.backends import Array, Function, Values
from sm_ppl.backends.linalg import Spectrum, hessian
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.fields.chains import WINDOW, FieldChains, GiveUp
from sm_ppl.samplers.fields.target import POINT, FieldTarget
from sm_ppl.tracing.densities import flattened, unflattened
from sm_ppl.tracing.program import Program

_ROUNDING = 1e-11
"""The share of a score that is left of a difference which cancels."""

_RUNAWAY = 12
"""In standard deviations of the data. An explosive series goes past it, and one with a unit root hardly does."""

_BEND_VALUES = 20_000
"""The values for each chain over which second derivatives are averaged."""

_MAX_SCORES = 30_000_000

_LEAST_SEEN = 0.02
"""The least share of the complete data's information that the seen values are taken to hold in any direction."""


class Scores(NamedTuple):
    """Of shape (records, chains, parameters), and less the score of the data as it is filled in.

    Attributes
    ----------
    free, seen : ndarray
        At draws of the whole value, and of only its gaps. The means differ by the gradient of the log likelihood.
    """

    free: np.ndarray
    seen: np.ndarray

    def joined(self, other: "Scores") -> "Scores":
        return Scores(*map(np.concatenate, zip(self, other, strict=True)))

    @property
    def by_chain(self) -> np.ndarray:
        """Each chain's estimate of the gradient of the negative log likelihood."""
        return (self.free - self.seen).mean(0)

    @property
    def draws(self) -> int:
        return self.free[..., 0].size

    @property
    def seen_share(self) -> float:
        """The least share of the complete data's information that the seen values hold in any direction."""
        free, seen = (np.atleast_2d(np.cov(each.reshape(self.draws, -1).T)) for each in self)
        root = Spectrum.of(free).inverse_root
        return max(1 - float(np.linalg.eigvalsh(root.T @ seen @ root).max(initial=0)), _LEAST_SEEN)

    def moments(self, step: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """That gradient and the information, a `step` away from where all chains are (Geyer and Thompson, 1992).

        The last value is the share of the draws that still count there.
        """
        means, covariances, shares = [], [], []
        for each in (table.reshape(-1, len(step)) for table in self):
            weights = softmax(each @ step)
            means.append(weights @ each)
            centred = (each - means[-1]) * (np.ptp(each, axis=0) > 0)
            covariances.append(centred.T * weights @ centred)
            shares.append(1 / (len(each) * weights @ weights))
        information = covariances[0]
        if covariances[1].any():  # Louis (1982), kept positive against the noise in a difference.
            root = Spectrum.of(information).inverse_root
            lost, vectors = np.linalg.eigh(root.T @ covariances[1] @ root)
            factor = information @ root @ vectors
            information = factor * np.maximum(1 - lost, _LEAST_SEEN) @ factor.T
        return means[0] - means[1], information, float(min(shares))


class SiteScores:
    """The chains of one site: `free` ones and, if it has gaps, ones that are `clamped` to what was seen."""

    def __init__(self, program: Program, name: str, rng: np.random.Generator) -> None:
        self.target = target = FieldTarget.of_points(program, name)
        self.free = FieldChains(target, rng)
        self.clamped = FieldChains(target, rng, clamped=True) if target.gaps.any() else None
        self.chains = [self.free, *filter(None, [self.clamped])]
        self.is_prior, backend = target.run.sites[name].kind == "latent", target.backend

        def observe(context: Values, x: Array) -> Array:
            value, score = backend.value_and_grad(lambda at: target.log_density(program.at(at), x))(context[POINT])
            return backend.xp.concat([score, value[None]])

        self.observe = target.mapped(observe)

    def at(self, points: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The score of each state at its point, either of which may be one for all."""
        count = max(len(points), len(states))
        points, states = (np.broadcast_to(each, (count, *each.shape[1:])) for each in (points, states))
        return self.observe({POINT: points}, states)[:, :-1]

    @property
    def runs_away(self) -> bool:
        """Whether the draws lie so far beyond the data that their information says nothing of the likelihood."""
        target = self.target
        distances = np.abs(self.free.states - target.data.mean(0)).mean(1) / target.spread
        return bool(np.median(distances, axis=0).max() > _RUNAWAY and np.ptp(target.data) > 0 and not target.periodic)

    def bend(self, point: np.ndarray) -> np.ndarray:
        """What the observed information exceeds the covariance of the scores by. It is zero if the model is linear."""
        if self._hessian is None:
            return np.zeros((len(point),) * 2)
        target, records = self.target, int(np.clip(_BEND_VALUES // self.target.size, 1, WINDOW))

        def mean(states: np.ndarray) -> np.ndarray:
            chunks = np.resize(states, (-(-len(states) // target.chunk), target.chunk, *states.shape[1:]))
            return np.mean([self._hessian(point, chunk) for chunk in chunks], axis=0)  # type: ignore[misc]

        free, *seen = (each.record(lambda _, states: mean(states), records).mean(0) for each in self.chains)
        return free - (seen[0] if seen else mean(target.data[None]))

    @cached_property
    def _hessian(self) -> Function | None:
        """Of the mean log density of a chunk of states."""
        target, program, backend = self.target, self.target.run.program, self.target.backend
        values, data = target.run.values, backend.array(target.data)

        def of_values(flat: Array) -> Array:
            return target.log_density(program.run(unflattened(flat, values)), data)

        def mean(point: Array, states: Array) -> Array:
            return backend.xp.mean(backend.vmap(partial(target.log_density, program.at(point)))(states))

        linear = backend.has_degree(of_values, flattened(backend, values), 1)
        return None if linear else hessian(backend, mean, 2 * target.chunk * target.size)

    def scores(self, records: Sequence[np.ndarray]) -> Scores:
        """From what `observe` gave in each of `chains`."""
        own = 0.0 if self.is_prior else self.at(self.free.context[POINT], self.target.data[None])
        free, *seen = (_less(each[..., :-1], own) for each in records)
        return Scores(free, seen[0] if seen else np.zeros_like(free))


def _less(scores: np.ndarray, own: np.ndarray | float) -> np.ndarray:
    return np.where(np.abs(scores - own) > _ROUNDING * np.abs(own), scores - own, 0.0)


class Simulation:
    """Chains for several sites, whose scores add up."""

    def __init__(self, program: Program, names: Sequence[str], rng: np.random.Generator) -> None:
        self.program, self.rng, self.sites = program, rng, [SiteScores(program, name, rng) for name in names]
        self.chains = [chains for site in self.sites for chains in site.chains]
        self.label, self.count = ", ".join(s.target.label for s in self.sites), max(c.count for c in self.chains)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self.chains)))

    def affordable(self, nanoseconds: float, least: int, most: int) -> int:
        """About the records that take so long, within bounds."""
        most = min(most, _MAX_SCORES // (self.chains[0].count * len(self.program.start)))
        return int(max(min(nanoseconds / sum(each.cost * each.count for each in self.chains), most), least))

    def settle(self, point: np.ndarray, scatter: bool = False, give_up: GiveUp | None = None) -> Scores:
        """As `FieldChains.equilibrate`."""
        for chains in self.chains:
            chains.count = self.count
            chains.place_all({POINT: point})
        return self._total([[c.equilibrate(s.observe, scatter, give_up) for c in s.chains] for s in self.sites])

    def saved(self) -> list[tuple[np.ndarray, int]]:
        return [(chains.positions, chains.thinning) for chains in self.chains]

    def restore(self, saved: list[tuple[np.ndarray, int]]) -> None:
        for chains, (positions, thinning) in zip(self.chains, saved, strict=True):
            chains.positions, chains.thinning = positions, thinning

    def spread(self, points: np.ndarray) -> Scores:
        """Give each of the points a pair of chains, which start apart and have to agree."""
        for chains in self.chains:
            chains.place({POINT: np.repeat(points, 2, 0)})
        return self._total([[c.equilibrate(s.observe, True, copies=2) for c in s.chains] for s in self.sites])

    def draw(self, records: int) -> Scores:
        return self._total([[chains.record(site.observe, records) for chains in site.chains] for site in self.sites])

    def improper(self, points: np.ndarray) -> np.ndarray:
        return np.any([site.free.improper({POINT: points}) for site in self.sites], axis=0)

    def touched(self) -> np.ndarray:
        """Flags the coordinates that the densities depend on."""
        return np.asarray(self.generic(self.program.near(self.program.start, 0)).any(0))

    def require_gradients(self, touched: np.ndarray, points: np.ndarray) -> None:
        """Refuse a dependence on coordinates that are not `touched`, which shows between the first point and others."""
        moved = {POINT: np.where(touched, points[0], points)}
        for target in [] if touched.all() else [site.target for site in self.sites]:
            states = target.data, target.support.near(target.backend, target.data, self.rng)
            own, other = (target.log_densities(moved, np.broadcast_to(x, (len(points), *x.shape))) for x in states)
            if np.nanmax(np.abs((other - own) - (other - own)[0]), initial=0) > 1e-6 + _ROUNDING * np.abs(own).max():
                raise ScoreMatchingError(
                    f"{target.label} depends on {self.program.names(~touched)} in a way that its gradient does not "
                    "show at the start, as through a threshold. Make that smooth, as with a sigmoid, or start with "
                    "init= where it matters."
                )

    def generic(self, point: np.ndarray) -> np.ndarray:
        """Scores of states near the data, less its own: they vary in each direction that the density does."""
        total, count = 0.0, min(2 * len(point) + 8, 256)
        for site in self.sites:
            target, found = site.target, []
            for _ in range(-(-count // target.chunk)):
                states = target.support.near(target.backend, np.repeat(target.data[None], target.chunk, 0), self.rng)
                found.append(site.at(point[None], states))
            own = 0.0 if site.is_prior else site.at(point[None], target.data[None])
            total = total + np.nan_to_num(_less(np.concatenate(found)[:count], own), posinf=0, neginf=0)
        return np.asarray(total)

    def _total(self, records: list[list[np.ndarray]]) -> Scores:
        each = [site.scores(own) for site, own in zip(self.sites, records, strict=True)]
        return Scores(*(np.sum(parts, axis=0) for parts in zip(*each, strict=True)))
