"""The peak of a likelihood that is known only through draws: Fisher scoring within a trust region."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.newton import Tick
from sm_ppl.normalizers.fields.phases import Degenerate, Phase, collapsed, distant_phases, has_phases
from sm_ppl.normalizers.fields.scores import Scores, Simulation
from sm_ppl.planning.maximum import degenerate, on_the_edge
from sm_ppl.planning.peaks import MAX_MONTE_CARLO_ERROR
from sm_ppl.samplers.fields.chains import FieldChains, Improper, Unmixed
from sm_ppl.surrogates.posterior import Posterior

_ROUNDS = 60
_MAX_FAILURES = 8
"""Steps to where the chains do not mix."""

_DRAWS_PER_PARAMETER = 12

_NEAR, _AT_PEAK = 2.0, 0.25
"""Newton's decrement, beyond its noise, at which the next round may be the last, and at which that one is."""

_FAR = 8.0
"""The length of a step, in standard deviations, after which the data is a better start than the last draws."""

_OVERSHOOT = 0.7
"""How far the slope along a step may turn against it, as a share of what it was."""

_LEAST_OBSERVED = 0.1
"""The share of the expected information below which draws cannot measure the observed."""

_FIRST_PATIENCE, _COLLAPSED_PATIENCE = 8, 4
"""The most sweeps between records at a start, where another can be tried, and once a chain has collapsed."""

_EDGE_ROUNDS = 6
_REWEIGHTED_STEPS, _TRUSTED_SHARE = 12, 0.3
"""Newton's steps on the last draws, while they keep this effective share."""

_COLLAPSE = 0.02
"""The share of its information that a direction keeps at a finite estimate, over those steps."""

_CHEAP, _DEAR = 1.5e9, 3e10
"""As for an emulator."""

_CHEAP_DRAWS, _MAX_RECORDS, _AIMED_ERROR = 3000, 600, 0.05


class Peak(NamedTuple):
    """`curvature` is that of the potential, and `error` the Monte Carlo error in standard deviations."""

    point: np.ndarray
    curvature: np.ndarray
    error: float
    draws: int
    phases: list[Phase]


class Round(NamedTuple):
    """Draws at one point, with the gradient and the curvature of the potential that they give.

    `bend` is the part of the curvature that Fisher scoring leaves out, or zero in a round that does so.
    """

    point: np.ndarray
    scores: Scores
    gradient: np.ndarray
    curvature: np.ndarray
    bend: np.ndarray

    def decrement(self, root: np.ndarray) -> float:
        """Beyond what noise explains."""
        return float(np.square(self.gradient @ root).sum() - 2 * self.noise(root).sum())

    def noise(self, root: np.ndarray) -> np.ndarray:
        """The variance of the gradient, along each column of `root`."""
        by_chain = self.scores.by_chain @ root
        return by_chain.var(0, ddof=1) / len(by_chain)


class FieldAscent:
    """`rest` is the posterior without the simulated sites. If it has a Jacobian, the peak is needed only roughly.

    Attributes
    ----------
    touched : ndarray
        Flags the coordinates that the sites' densities depend on.
    moving : ndarray
        Flags those that the ascent moves. A hierarchy's scale would shrink for ever, so a rough one moves no others.
    """

    def __init__(self, simulation: Simulation, rest: Posterior, touched: np.ndarray, tick: Tick) -> None:
        self.simulation, self.rest, self.program = simulation, rest, rest.program
        self.touched, self.tick = touched, tick
        self.constrained, self.rough = self.program.flags("constrained"), rest.jacobian
        self.moving = touched | (not self.rough)
        self.size = sum(site.target.data.size for site in simulation.sites)
        self._has_collapsed, self._exhausted = False, 0

    def find(self, starts: Iterable[np.ndarray]) -> Peak:
        try:
            now = self._climb(self._first(starts))
        except (Unmixed, Improper):
            if self._has_collapsed:
                raise Degenerate(self.simulation.label) from None
            raise
        sites, rng = [site for site in self.simulation.sites if has_phases(site.target)], self.simulation.rng
        phases = [phase for site in sites for phase in distant_phases(site, now.point, rng)]
        point, curvature = (now.point, now.curvature) if self.rough else self._polished(now)
        root = Spectrum.of(curvature).inverse_root
        error = np.sqrt(now.noise(root @ root.T) / np.maximum(np.square(root).sum(1), 1e-300)).max()
        if not self.rough and (error > MAX_MONTE_CARLO_ERROR or now.scores.draws < _draws_for(now.scores) / 4):
            raise ScoreMatchingError(
                f"{self.simulation.label}: {now.scores.draws:,} draws do not give the estimate and its errors "
                "accurately, as when so many nodes are missing that the rest say little. Use sample_posterior."
            )
        return Peak(point, curvature, float(error), now.scores.draws, phases)

    def _first(self, starts: Iterable[np.ndarray]) -> Round:
        failures, before = [], self.simulation.saved()
        for start in starts:
            try:
                return self._round(start, False, _FIRST_PATIENCE)
            except (Unmixed, Improper) as failure:
                failures.append(failure)
                self.simulation.restore(before)
        raise failures[0]

    def _climb(self, now: Round) -> Round:
        """To a round near the peak or, unless that is enough, to one at it whose chains came from far apart."""
        radius, damping = max(3.0, self.size**0.5 / 4), np.zeros_like(now.curvature)
        final, failures, at_edge, failure = False, 0, 0, None
        for _ in range(_ROUNDS):
            # The data counts as one more draw, so that a statistic which no draw shows does not ask for a leap.
            metric = now.curvature + np.outer(now.gradient, now.gradient) / (self.size + now.scores.draws)
            left = now.decrement(Spectrum.of(metric).inverse_root)
            if (self.rough and left < _NEAR) or (final and left < _AT_PEAK):
                return now
            if left > _NEAR and any(chains.is_spent for chains in self.simulation.chains):
                break
            # As in `minimize`, steps on a log scale stay near one.
            metric = metric + np.diag(self.constrained * np.abs(now.gradient))
            stalled = now.decrement(Spectrum.of(metric).inverse_root) < _AT_PEAK < left
            if (at_edge := (at_edge + 1) * stalled) > _EDGE_ROUNDS and not self.rough:
                raise self._at_an_edge(now)
            root = Spectrum.of(metric + damping).inverse_root
            length = float(np.linalg.norm(now.gradient @ root))
            step, last = -root @ root.T @ now.gradient * min(1, radius / max(length, 1e-300)), left < _NEAR
            before = self.simulation.saved()
            if min(length, radius) > _FAR:
                for chains in self.simulation.chains:
                    chains.restart()
            try:
                new = self._round(now.point + step, last, 2**failures * max(4 * max(each for _, each in before), 16))
            except (Unmixed, Improper) as error:
                # As by Levenberg and Marquardt, the next step is shorter and turns towards the gradient.
                failures, failure, own = failures + isinstance(error, Unmixed), error, np.diag(np.abs(np.diag(metric)))
                damping = damping + 2 * own * (step @ (metric + damping) @ step) / (step @ own @ step)
                if failures >= _MAX_FAILURES or self._gave_out(error):
                    break
            else:
                slope, turn = -now.gradient @ step, new.gradient - now.gradient
                if new.gradient @ step <= _OVERSHOOT * slope + 3 * np.sqrt(now.noise(step[:, None])[0]):
                    radius *= 2 if length > radius and new.gradient @ step < 0 else 1
                    now, final, damping = new, last, damping / 2
                    self.tick(now.point)
                    continue
                # The next step goes a third as far in the direction that went wrong, and as far in the others.
                damping = damping + 2 * np.outer(turn, turn) / np.square(turn @ root).sum()
            self.simulation.restore(before)
            radius = min(radius, max(length, 1.0))
        raise failure or Unmixed(
            f"{self.simulation.label}: draws did not reach the likelihood's peak in the time allowed. It may lie at a "
            "sharp phase transition, or in the neck of a hierarchy. Start nearer with init=, use sample_posterior, or "
            "fit a MarkovField by its local terms alone with refine=False."
        )

    def _gave_out(self, failure: Exception) -> bool:
        """Whether chains have now failed twice in all the time that they may take."""
        self._exhausted += isinstance(failure, Unmixed) and any(each.is_exhausted for each in self.simulation.chains)
        return self._exhausted > 1

    def _round(self, point: np.ndarray, final: bool, patience: float) -> Round:
        """`patience` is the most sweeps between records."""
        simulation = self.simulation
        if self.rest.value(point) == np.inf:
            raise Improper("The priors or the ordinary likelihoods are not finite. Start elsewhere with init=.")

        def give_up(chains: FieldChains) -> bool:
            fallen = has_phases(chains.target) and collapsed(chains.target, chains.positions) > 0
            self._has_collapsed |= fallen
            return chains.thinning >= min(patience, _COLLAPSED_PATIENCE if fallen else np.inf)

        scores = simulation.settle(point, final, give_up)
        wanted = -(-_DRAWS_PER_PARAMETER * self.touched.sum() // simulation.count)
        if final:
            wanted = max(4 * wanted, simulation.affordable(_CHEAP, 24, -(-_CHEAP_DRAWS // simulation.count)))
        now = self._with_records(point, scores, wanted)
        root = Spectrum.of(now.curvature).inverse_root
        if now.decrement(root) < _NEAR and any(site.runs_away for site in simulation.sites):
            raise Improper(
                f"{simulation.label}: its draws run far beyond the data, as an explosive series does. Constrain its "
                "parameters, or start elsewhere with init=."
            )
        if not final:
            return now
        draws = max(now.scores.draws * now.noise(root).max(initial=0) / _AIMED_ERROR**2, _draws_for(now.scores))
        now = self._with_records(
            point, now.scores, min(int(draws / simulation.count), simulation.affordable(_DEAR, 0, _MAX_RECORDS))
        )
        root = Spectrum.of(now.curvature).inverse_root
        changes, vectors = np.linalg.eigh(root.T @ sum(site.bend(point) for site in simulation.sites) @ root)
        factor = now.curvature @ root @ vectors
        bend = factor * np.maximum(changes, _LEAST_OBSERVED - 1) @ factor.T
        return now._replace(curvature=now.curvature + bend, bend=bend)

    def _with_records(self, point: np.ndarray, scores: Scores, wanted: int) -> Round:
        if (more := wanted - len(scores.free)) > 0:
            scores = scores.joined(self.simulation.draw(more))
        gradient, curvature, _ = self._moments(point, scores, 0 * point)
        return Round(point, scores, gradient, curvature, 0 * curvature)

    def _moments(self, point: np.ndarray, scores: Scores, step: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        (gradient, information, share), moving = scores.moments(step), self.moving
        gradient, hessian = gradient + self.rest.both(point + step)[1], np.nan_to_num(self.rest.hessian(point + step))
        return gradient * moving, (information + hessian) * np.outer(moving, moving), share

    def _polished(self, now: Round) -> tuple[np.ndarray, np.ndarray]:
        """The peak of the likelihood that the last draws give, and the curvature there."""
        step, gradient, curvature = 0 * now.point, now.gradient, now.curvature - now.bend
        expected, observed = Spectrum.of(curvature), Spectrum.of(now.curvature)
        for _ in range(_REWEIGHTED_STEPS):
            root = Spectrum.of(curvature).inverse_root
            moved = step - root @ root.T @ gradient
            *found, share = self._moments(now.point, now.scores, moved)
            if share < _TRUSTED_SHARE:
                break
            step, (gradient, curvature) = moved, found
        self._require_finite(now.point, expected, curvature)
        if not expected.is_positive:
            raise degenerate(self.program, ~self.touched)
        if not now.bend.any():
            return now.point + step, curvature
        if (
            np.linalg.eigvalsh(expected.inverse_root.T @ now.curvature @ expected.inverse_root)[0]
            < 1.01 * _LEAST_OBSERVED
        ):
            raise ScoreMatchingError(
                f"{self.simulation.label}: the likelihood is much flatter at the estimate than draws from the model "
                "would make it, so they cannot give its standard errors. Use sample_posterior."
            )
        # Reweighting follows the tangent family, and so not how a curved model's information changes.
        return now.point - observed.inverse_root @ (now.gradient @ observed.inverse_root), now.curvature

    def _require_finite(self, point: np.ndarray, before: Spectrum, after: np.ndarray) -> None:
        """Refuse a direction that moves the density, but whose information is gone `after` the last steps."""
        generic = self.simulation.generic(point)
        reference = generic.T @ generic
        ratios, vectors = np.linalg.eigh(before.inverse_root.T @ after @ before.inverse_root)
        lost = np.c_[before.inverse_root @ vectors[:, ratios < _COLLAPSE], before.vectors[:, ~before.nonzero]]
        lost = lost[:, np.square(generic @ lost).sum(0) > 1e-9 * (np.diag(reference) @ lost**2)]
        if lost.size:
            shares = np.square(lost).sum(1) * np.diag(reference)
            raise ScoreMatchingError(
                f"{self.simulation.label}: the estimate of {self.program.names(shares > 0.01 * shares.max())} is "
                "infinite, because a statistic of the data is as extreme as it can be. Give it a prior, or hold it "
                "with params=."
            )

    def _at_an_edge(self, now: Round) -> ScoreMatchingError:
        edge = self.constrained & (np.abs(now.gradient) > np.diag(now.curvature))
        return (degenerate if self.program.flags("latent").any() else on_the_edge)(self.program, edge)


def _draws_for(scores: Scores) -> float:
    """With gaps the information is a difference of two covariances. So many draws give its root within about 6%."""
    return (16 / scores.seen_share) ** 2
