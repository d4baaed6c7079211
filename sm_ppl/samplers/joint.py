"""A model with learned priors, on the coordinates that particles move in."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.samplers.priors import Prior
from sm_ppl.tracing.program import Program, Run

_PRIOR_DRAWS = 200
MAX_LOG_SCALE = 3.0  # Of a constrained coordinate's start, which then spans some ten orders of magnitude.


class Joint:
    """The latent sites side by side: first those of each of `rows` rows, row by row, and then those that all share.

    The posterior is split into a start, which can be drawn from, and a tilt, which tempering brings in. The start is
    the learned priors, and for each other coordinate a logistic density about as wide as its prior. So those priors
    may be improper, or depend on the learned sites.

    Attributes
    ----------
    width, shared : int
        The coordinates of one row, and those that no row owns.
    ordinary, constrained : ndarray
        Flag the coordinates that have no learned prior, and those of them whose site has a constraint.
    """

    def __init__(self, program: Program, priors: Mapping[str, Prior], rows: int) -> None:
        self.program, self.priors, self.rows, self.backend = program, priors, rows, program.backend
        self.sites = program.probe(0).sites
        self.others = [parameter for parameter in program.parameters if parameter.name not in priors]
        self.batches = {name: _batch_shape(self.sites[name]) for name in priors}
        sizes = {name: prod(self.batches[name]) * prior.space.free for name, prior in priors.items()}
        sizes |= {parameter.name: prod(parameter.free_shape) for parameter in self.others}
        by_row = [
            name for name in sizes if name in priors or self._is_by_row(self.sites[name].distribution.batch_shape)
        ]
        self.by_row = _places({name: sizes[name] // rows for name in by_row})
        self.common = _places({name: size for name, size in sizes.items() if name not in by_row})
        self.width, self.size = sum(sizes[name] for name in by_row) // rows, sum(sizes.values())
        self.shared = self.size - rows * self.width
        self.ordinary = self.fill({parameter.name: 1.0 for parameter in self.others}) > 0
        self.constrained = self.fill({parameter.name: parameter.constrained for parameter in self.others}) > 0
        places = _places({parameter.name: sizes[parameter.name] for parameter in self.others})
        self._parameters = tuple(parameter._replace(place=places[parameter.name]) for parameter in self.others)

    def part(self, flat: Array, name: str) -> Array:
        """A site's coordinates, from vectors with any batch shape."""
        if name in self.common:
            return flat[..., self.rows * self.width :][..., self.common[name]]
        batch = flat.shape[:-1]
        own = flat[..., : self.rows * self.width].reshape((*batch, self.rows, self.width))
        return own[..., self.by_row[name]].reshape((*batch, -1))

    def fill(self, values: Mapping[str, Any], batch: tuple[int, ...] = ()) -> np.ndarray:
        """Undo `part`. Sites that are left out get zeros."""
        flat = np.zeros((*batch, self.size))
        for name, value in values.items():
            flat[..., self.part(np.arange(self.size), name)] = value
        return flat

    def run(self, flat: Array) -> Run:
        xp, learned = self.backend.xp, {}
        for name, prior in self.priors.items():
            free = xp.reshape(self.part(flat, name), (-1, prior.space.free))
            learned[name] = xp.reshape(prior.space.smooth.from_free(self.backend, free)[0], self.sites[name].shape)
        program = replace(self.program, held={**self.program.held, **learned}, parameters=self._parameters)
        run = program.at(xp.concat([flat[:0], *(self.part(flat, parameter.name) for parameter in self.others)]))
        values = {**run.values, **learned}
        return run._replace(values={parameter.name: values[parameter.name] for parameter in self.program.parameters})

    def terms(self, flat: Array) -> Array:
        """The log joint density without the learned priors: each row's share, and last what belongs to none."""
        xp, run = self.backend.xp, self.run(flat)
        sites = [site for site in run.of_kind("latent", "observed", "factor") if site.name not in self.priors]
        found = [site.scale * site.log_prob(self.backend) for site in sites]
        for parameter in self.others:
            if parameter.constrained:
                site, free = run.sites[parameter.name], self.part(flat, parameter.name).reshape(parameter.free_shape)
                found.append(self.program.host.transform(site).log_abs_det_jacobian(free, site.value))
        # Zeros with a gradient, for a model that observes nothing.
        own, common = 0 * flat[: self.rows], 0 * flat[:1]
        for term in found:
            if self._is_by_row(term.shape):
                own = own + xp.sum(xp.reshape(term, (self.rows, -1)), axis=-1)
            else:
                common = common + xp.sum(term)
        return xp.concat([own, common])

    def learned_log_density(self, flat: Array) -> Array:
        """For a matrix of particles, each row's log density under the learned priors that have one."""
        xp, total = self.backend.xp, 0.0
        for name, prior in self.priors.items():
            if not prior.by_score:
                free = xp.reshape(self.part(flat, name), (len(flat), self.rows, -1, prior.space.free))
                x, log_jacobian = prior.space.smooth.from_free(self.backend, free)
                total = total + xp.sum(prior.density.log_density(x) + log_jacobian, axis=-1)
        return total

    def learned_score(self, flat: Array, sigmas: Array) -> Array:
        """For a matrix of particles, the score of the other learned priors, at a noise level for each prior."""
        xp, columns = self.backend.xp, []
        for name in self.by_row:
            x, prior = self.part(flat, name), self.priors.get(name)
            if prior and prior.by_score:
                number = list(self.priors).index(name)
                score = prior.score(xp.reshape(x, (-1, prior.space.free)), sigmas[number : number + 1])
            else:
                score = xp.zeros_like(x)
            columns.append(xp.reshape(score, (len(flat), self.rows, -1)))
        own = xp.reshape(xp.concat(columns, axis=-1), (len(flat), -1))
        return xp.concat([own, xp.zeros_like(flat[:, self.rows * self.width :])], axis=-1)

    def logistic(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The centre and scale of each ordinary coordinate's start, from the quartiles of draws from its prior."""
        centre = self.fill({parameter.name: self.program.start[parameter.place] for parameter in self.others})
        if not self.others:
            return centre, np.ones(self.size)
        host, start = self.program.host, self.program.at(self.backend.array(self.program.start)).values
        fixed = {name: value for name, value in start.items() if name in self.priors or self.sites[name].flat}

        def draw(seed: Any) -> dict[str, Array]:
            sites = self.program.run(fixed, seed=seed).sites
            return {p.name: host.transform(sites[p.name]).inv(sites[p.name].value).reshape(-1) for p in self.others}

        draws = host.map_random(draw, _PRIOR_DRAWS, int(rng.integers(2**31)))
        draws = self.fill({name: self.backend.numpy(each) for name, each in draws.items()}, (_PRIOR_DRAWS,))
        lower, middle, upper = np.quantile(draws, [0.25, 0.5, 0.75], axis=0)
        scale = (upper - lower) / (2 * np.log(3))
        # A vague gamma's draws underflow, and those of a wide log-normal would overflow.
        constrained = self.constrained
        usable = np.isfinite(scale) & (scale > 0) & ~(constrained & ((scale > MAX_LOG_SCALE) | (abs(middle) > 30)))
        return np.where(usable, middle, centre), np.where(usable, scale, np.where(constrained, MAX_LOG_SCALE, 1.0))

    def rows_are_independent(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether, given the shared coordinates, each row's term follows that row alone, between two sets of particles.

        For each binary digit of the rows' numbers, those with a 0 and then those with a 1 are replaced. So of any two
        rows, each is at some time kept while the other changes.
        """
        terms = self.backend.on_numpy(self.backend.compile(self.backend.vmap(self.terms)))
        digits = np.arange(self.rows) >> np.arange((self.rows - 1).bit_length())[:, None] & 1
        before = terms(a)
        for changed in [*(digits == 0), *(digits == 1)]:
            mixed = np.where(np.r_[np.repeat(changed, self.width), np.zeros(self.shared, bool)], b, a)
            kept = np.r_[~changed, True]
            if not np.allclose(terms(mixed)[:, kept], before[:, kept], rtol=1e-12, atol=1e-12, equal_nan=True):
                return False
        return True

    def _is_by_row(self, shape: tuple[int, ...]) -> bool:
        return self.rows == 1 or tuple(shape[:1]) == (self.rows,)


def count_rows(run: Run, names: list[str]) -> int:
    """The length of the first batch axis that these sites have in common, or else one."""
    lengths = {(*_batch_shape(run.sites[name]), 1)[0] for name in names}
    return lengths.pop() if len(lengths) == 1 else 1


def _batch_shape(site: Any) -> tuple[int, ...]:
    return tuple(site.shape[: len(site.shape) - len(site.base.event_shape)])


def _places(sizes: Mapping[str, int]) -> dict[str, slice]:
    return {name: slice(end - sizes[name], end) for name, end in zip(sizes, accumulate(sizes.values()), strict=True)}
