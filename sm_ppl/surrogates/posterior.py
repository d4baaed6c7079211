"""The calibrated posterior: its mode, its curvature and its draws."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum, hessian
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.newton import Minimum, Tick, minimize
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling, run_chains
from sm_ppl.supports import Real
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_arguments

_OVERDISPERSION = 1.5
"""How much wider than the Laplace approximation the chains start, so that R-hat means something."""

Result = TypeVar("Result")


class Posterior:
    """Priors and ordinary likelihoods, times the surrogate.

    Parameters
    ----------
    jacobian : bool
        Whether the density is that of the unconstrained coordinates, as samplers need.
    """

    def __init__(self, structure: Structure, surrogate: Surrogate, *, jacobian: bool) -> None:
        self.structure, self.surrogate, self.jacobian = structure, surrogate, jacobian
        self.program, backend = surrogate.function.program, surrogate.function.backend
        self._both = backend.on_numpy(backend.compile(backend.value_and_grad(self.potential)))
        self.hessian = hessian(backend, self.potential, surrogate.function.cost + surrogate.cost)

    def potential(self, point: Array) -> Array:
        run = self.program.at(point)
        energy = self.surrogate.energy(run) - self.structure.log_rest(run)
        return energy - run.log_jacobian if self.jacobian else energy

    def mode(self, tick: Tick, tolerance: float, iterations: int) -> Minimum:
        # The loss may have left a parameter at an edge, where a prior's density is zero.
        starts = [self.surrogate.start, self.program.start, self.program.near(self.program.start, 0)]
        starts = [start for start in starts if all(np.isfinite(part).all() for part in self._both(start))]
        if not starts:
            require_finite_arguments(self.program, "The posterior is not finite")
            raise ScoreMatchingError(
                "The priors or the ordinary likelihoods are not finite at the start. Check that their data lies "
                "in their supports, or start elsewhere with init=."
            )
        constrained = self.program.flags("constrained")
        return minimize(
            self._both, lambda point, _: (self.hessian(point), 1.0), starts[0], constrained, tick, tolerance, iterations
        )

    def settle(self, infer: Callable[["Posterior"], tuple[Result, np.ndarray]]) -> tuple[Result, Surrogate]:
        """Repeat `infer` until the surrogate proves accurate at the points that it gives beside its result."""
        result, points = infer(self)
        finer = self.surrogate.verified(points)
        if finer is None:
            raise ScoreMatchingError(
                f"{self.surrogate.function.label} needs its likelihood, but the normalizer could not be summed "
                "accurately over the posterior. Use priors that keep the density normalizable and its scale away "
                "from zero."
            )
        if finer is self.surrogate:
            return result, finer
        return Posterior(self.structure, finer, jacobian=self.jacobian).settle(infer)

    def sample(self, settings: Sampling, rng: np.random.Generator) -> tuple[Draws, np.ndarray]:
        """The draws, and a few of them."""
        backend, xp = self.program.backend, self.program.backend.xp
        centre, root = self.laplace(rng)
        start = []
        for _ in range(settings.num_chains):
            offset = _OVERDISPERSION * root @ rng.standard_normal(len(centre))
            # The offset is halved until it no longer leaves a curved posterior.
            limit = self._both(centre)[0] + 10 + 2 * len(centre)
            offsets = (offset * 0.5**halving for halving in range(60))
            start.append(centre + next((each for each in offsets if self._both(centre + each)[0] < limit), 0))

        def log_density(points: Array) -> Array:
            if len(points) == 1:
                return -xp.reshape(self.potential(points[0, 0]), (1, 1))
            return -backend.vmap(self.potential)(points[:, 0])[:, None]

        draws = run_chains(self.program.host, Real(), log_density, np.array(start)[:, None], settings, rng, root[None])
        return draws, draws.positions[:, :: -(-settings.num_samples // 3), 0].reshape(-1, len(centre))

    def laplace(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A centre and a symmetric root of the covariance there, for starting and preconditioning chains."""
        mode = self.mode(lambda _: None, 1e-3, 60 if self.surrogate.informed else 5)
        constrained = self.program.flags("constrained")
        # A centred hierarchy has its mode in the neck of a funnel, where the curvature is no guide.
        centre = self.surrogate.start if self.surrogate.informed and not mode.converged else mode.point
        curvature = np.nan_to_num(self.hessian(centre))
        spectrum = Spectrum.of(curvature)
        values = np.maximum(np.abs(spectrum.values), 1e-12 if mode.converged else 1e-3)
        root = (spectrum.vectors / np.sqrt(values)) @ (spectrum.vectors.T * spectrum.scale)
        root /= np.where(constrained, np.maximum(np.linalg.norm(root, axis=1) / 2, 1), 1)[:, None]
        # Far from a Gaussian, as under a shrinkage prior, the correlations at one point mislead everywhere else.
        rises = [self._both(centre + root @ rng.standard_normal(len(centre)))[0] for _ in range(24)]
        if np.sort(rises)[-4] - self._both(centre)[0] < 5 + len(centre):
            return centre, root
        return centre, np.diag(1 / np.sqrt(np.maximum(np.abs(np.diag(curvature)), constrained + 1e-12)))
