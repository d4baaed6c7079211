"""The likelihood of fields and single observations: its peak, its posterior, and a surrogate for the hosts."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from sm_ppl.backends import Unsupported
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError, Unreachable, listed
from sm_ppl.estimation.newton import Tick
from sm_ppl.normalizers.fields.emulator import Emulator, Guide
from sm_ppl.normalizers.fields.gaussian import GaussianMass
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.planning.fields.ascent import FieldAscent, Peak
from sm_ppl.planning.fields.emulation import Emulated, emulate
from sm_ppl.planning.fields.starts import find_starts
from sm_ppl.planning.maximum import degenerate, on_the_edge
from sm_ppl.planning.planner import MAX_PARAMETERS, Planner, require_estimable
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling
from sm_ppl.shortcuts import Shortcut
from sm_ppl.surrogates.base import Given, Surrogate
from sm_ppl.surrogates.posterior import OVERDISPERSION, Laplace, Posterior
from sm_ppl.surrogates.stand_ins import Enveloped, Flat, StandIn, gaussian_draws, may_be_gaussian
from sm_ppl.tracing.draws import notable
from sm_ppl.tracing.fields import Nodes

MAX_VALUES = 300_000
"""The most values, in all fields together, whose likelihood is the default."""

MAX_TOUCHED = 100
"""The most parameters of a density whose likelihood comes from draws."""

_CAREFUL, _MOST_CAREFUL = 0.95, 0.99
"""NUTS's acceptance rate where the posterior has a sharp bend, and once it has diverged. Its steps are cheap here."""

PILOT = Sampling("nuts", 300, 200, 2, False)
"""A run that only has to show where the posterior lies."""


class FieldLikelihood:
    """Exact for Gaussian fields of a few matrices, and otherwise by draws. It raises `Unreachable` where it is."""

    def __init__(self, planner: Planner, tick: Tick) -> None:
        self.planner, self.program, self.structure, self.tick = planner, planner.program, planner.structure, tick
        self.rng, self.plan, run = planner.rng, planner.plan, self.program.probe(0)
        names = [block.parts[0].name for block in self.structure.blocks]
        values = {name: int(np.prod(run.sites[name].value.shape)) for name in names}
        self.label = f"Site {listed(names)}"
        self.description = "; ".join(
            f"Likelihood on {size} dependent values of '{name}'" for name, size in values.items()
        )
        require_estimable(run)
        insist = planner.options.refine is True or self.structure.needs_likelihood
        if sum(values.values()) > MAX_VALUES and not insist:
            reason = f"it has {sum(values.values()):,} values, past the {MAX_VALUES:,} that are simulated by default"
            raise Unreachable(self.label, reason, "Pass refine=True to pay that cost.")
        if len(self.program.start) > MAX_PARAMETERS:
            raise Unreachable(self.label, f"the model has more than {MAX_PARAMETERS:,} parameters")
        with self.program.explaining(None):
            self.simulation = Simulation(self.program, names, self.rng)
            self.touched = self.simulation.touched()
        if not self.touched.any():
            raise ScoreMatchingError(
                f"{self.label}: nothing to estimate. Its density does not depend on {self.program.names()}."
            )
        if self.touched.sum() > MAX_TOUCHED:
            reason = (
                f"it depends on {self.touched.sum():,} parameters, past the {MAX_TOUCHED} that draws can give Z for"
            )
            raise Unreachable(self.label, reason, "Use fewer, or score matching with refine=False.")
        starts = find_starts(planner, self.simulation, tick)
        self.start, self._later_starts = next(starts), starts

    def peak(self) -> tuple[np.ndarray, Spectrum]:
        """The estimate, and the spectrum of the curvature there."""
        if self._exact:
            posterior = Posterior(self.structure, self._exact, jacobian=False)
            mode = posterior.mode(self.tick, 1e-12, 200)
            spectrum = Spectrum.of(np.nan_to_num(posterior.hessian(mode.point)))
            if mode.edge.any() and not self.planner.has_priors:
                raise on_the_edge(self.program, mode.edge)
            if mode.edge.any() or not (mode.converged and spectrum.is_positive):
                raise degenerate(self.program, mode.edge)
            self._conclude(mode.point[None])
            return mode.point, spectrum
        peak = self._ascend(False)
        others = [self.program.near(peak.point, seed, 1) for seed in range(4)]
        self.simulation.require_gradients(self.touched, np.array([peak.point, *others]))
        error = f"a Monte Carlo error of {peak.error:.2f} standard deviations"
        source = f"from {peak.draws:,} draws at the estimate, by {self.simulation}, and {error}"
        self._conclude(peak.point[None], source)
        return peak.point, Spectrum.of(peak.curvature)

    def sample(self, settings: Sampling) -> Draws:
        if not self._exact:
            return self._emulate(settings).draws
        exact, laplace = self._exact_posterior()
        start, stand_in = exact.spread(laplace, settings.num_chains, OVERDISPERSION, self.rng), None
        if laplace.gaussian and may_be_gaussian(exact, laplace, self.rng):
            stand_in = StandIn(exact, None, laplace, self.rng)
        if stand_in and stand_in.holds(gaussian_draws(laplace, self.rng), self.rng):
            cheap = Posterior(self.structure, stand_in.surrogate, jacobian=True)
            draws = cheap.sample(start, laplace.root, settings, self.rng)
            if stand_in.holds(points := draws.positions.reshape(-1, start.shape[1]), self.rng):
                self._conclude(points[notable({"": points})])
                self.plan.note("In the sampler's loop", stand_in.summary)
                return draws
        draws = exact.sample(start, laplace.root, settings, self.rng)
        points = draws.positions.reshape(-1, start.shape[1])
        self._conclude(points[notable({"": points})])
        return draws

    def surrogate(self) -> Surrogate:
        """What the host's own inference can use from any start."""
        if not self._exact:
            emulator, draws, _ = self._emulate(PILOT)
            return Given(self.program, emulator, draws.positions.mean((0, 1)).ravel())
        exact, laplace = self._exact_posterior()
        self._conclude(np.r_[[laplace.centre], exact.spread(laplace, 4, 1, self.rng)])
        return Enveloped(self._exact, laplace)

    @cached_property
    def _masses(self) -> list[GaussianMass]:
        """Of every site, or of none."""
        sites = self.simulation.sites
        if not (self.plan.allows(Shortcut.SPAN) and all(site.free.gaussian and not site.clamped for site in sites)):
            return []
        starts = chain([self.start], self._later_starts)
        self.start = next((start for start in starts if not self.simulation.improper(start[None])[0]), self.start)
        try:
            if self.simulation.improper(self.start[None])[0]:
                raise Unsupported("no start was found where it is proper")
            return [GaussianMass(site.free, self.start, self.rng) for site in sites]
        except Unsupported as reason:
            self.plan.note(Shortcut.SPAN, f"not taken, because {reason}")
            return []

    @cached_property
    def _exact(self) -> Surrogate | None:
        if not (masses := self._masses):
            return None
        cost = sum(mass.target.size * (len(mass.slopes) + 3) for mass in masses)
        return Given(self.program, lambda run: sum(mass(run)[0] for mass in masses), self.start, cost)

    def _exact_posterior(self) -> tuple[Posterior, Laplace]:
        assert self._exact is not None
        posterior = Posterior(self.structure, self._exact, jacobian=True)
        return posterior, posterior.laplace(self.rng)

    def _ascend(self, sampled: bool) -> Peak:
        rest = Posterior(self.structure, Flat(self.program), jacobian=sampled)
        starts = chain([self.start], self._later_starts, [self.program.start])
        return FieldAscent(self.simulation, rest, self.touched, self.tick).find(starts)

    def _emulate(self, settings: Sampling) -> Emulated:
        peak, rng = self._ascend(True), self.rng
        spectrum, constrained = Spectrum.of(peak.curvature), self.program.flags("constrained")
        root = np.c_[spectrum.inverse_root, spectrum.vectors[:, ~spectrum.nonzero] / 4]
        root = root / np.maximum(constrained * np.linalg.norm(root, axis=1), 1)[:, None]

        def sample(settings: Sampling, emulator: Emulator, last: np.ndarray | None) -> Draws:
            posterior = Posterior(self.structure, Given(self.program, emulator, peak.point), jacobian=True)
            settings = replace(settings, target_accept=max(settings.target_accept, _CAREFUL * emulator.is_bent))
            if last is not None and len(last) > 10 * len(peak.point):
                factor = np.linalg.cholesky(np.atleast_2d(np.cov(last.T)) + 1e-6 * root @ root.T)
                return posterior.sample(last[: settings.num_chains], factor, settings, rng)
            laplace = Laplace(peak.point, root, True) if spectrum.nonzero.all() else posterior.laplace(rng)
            start = posterior.spread(laplace, settings.num_chains, OVERDISPERSION, rng)
            return posterior.sample(start, laplace.root, settings, rng)

        # Too short a run could not show whether the emulator covers the posterior.
        enough = settings.num_chains * settings.num_samples >= PILOT.num_samples and settings.num_warmup >= 50
        first = partial(sample, settings if enough else PILOT)
        found = emulate(self.simulation, self.touched, peak.point, root, first, peak.phases, self._guide())
        points = rng.permutation(found.draws.positions.reshape(-1, len(peak.point)))
        self._conclude(points.mean(0, keepdims=True), found.text)
        if enough and found.draws.stats["diverging"].any() and settings.target_accept < _CAREFUL:
            settings, enough = replace(settings, target_accept=_MOST_CAREFUL), False
        return found if enough else found._replace(draws=sample(settings, found.emulator, points))

    def _guide(self) -> Guide | None:
        if not all(isinstance(b, Nodes) and b.support.discrete(b.width).all() for b in self.structure.blocks):
            return None
        planner = self.planner
        return Guide(
            lambda run: planner.reduced.total(run, planner.reduced.reader.held),
            lambda point: planner.reduced.value_and_grad(point)[1],
        )

    def _conclude(self, points: np.ndarray, source: str | None = None) -> None:
        """Confirm at the answer what was assumed, and say in the plan where Z came from: by default, a closed form."""
        self.structure.require_same(self.program.at(self.program.backend.array(points[0])))
        for checks in self.planner.checks:
            checks.require_local(points[0])
        for mass in self._masses:
            mass.verify(points)
        exact = f"in closed form, {' and '.join(mass.source for mass in self._masses)}, and no Monte Carlo error"
        self.plan.note(self.label, f"the likelihood, because {self.planner.reason}, with Z {source or exact}")
        if anchors := sum(len(site.free.anchors.nodes) for site in self.simulation.sites):
            self.plan.note(
                "Given", f"{anchors:,} of the nodes, since the density is flat in some direction without them"
            )
