"""A posterior: its modes, its curvature and its draws."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Spectrum, hessian, over_points
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.newton import Minimum, Tick, minimize
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling, run_chains
from sm_ppl.supports import Real
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_arguments

OVERDISPERSION = 1.5
"""How much wider than the Laplace approximation the chains start, so that R-hat means something."""

_AVERAGING_STEPS = 30
_REMEMBERED = 32

ROUNDING = 1e-11
"""For each row, the most that is left of a derivative which cancels."""


class Laplace(NamedTuple):
    """A centre and a root of the covariance around it. `gaussian` says whether they describe the posterior well."""

    centre: np.ndarray
    root: np.ndarray
    gaussian: bool


class Posterior:
    """Priors and ordinary likelihoods, times the surrogate.

    Parameters
    ----------
    jacobian : bool
        Whether the density is that of the unconstrained coordinates, as samplers need.
    """

    def __init__(self, structure: Structure, surrogate: Surrogate, *, jacobian: bool) -> None:
        self.structure, self.surrogate, self.jacobian = structure, surrogate, jacobian
        self.program, backend = surrogate.program, surrogate.program.backend
        self.cost = surrogate.cost + len(self.program.start)
        self._both = backend.on_numpy(backend.compile(backend.value_and_grad(self.potential)))
        # A point's value is often asked for again, or its gradient next.
        self._remembered = lru_cache(_REMEMBERED)(lambda key: self._both(np.frombuffer(key).copy()))
        expanded = hessian(backend, self.potential, surrogate.expanded_cost + len(self.program.start))
        self._hessian, self._last = lambda point: expanded(point, surrogate.expansion(point)), (b"", np.zeros(0))
        self._rounding = ROUNDING * surrogate.faint * (sum(surrogate.function.rows) if surrogate.faint.any() else 0)

    def potential(self, point: Array, expansion: tuple[Any, ...] | None = None) -> Array:
        """With an `expansion`, it is right only in its derivatives at that one's point."""
        run = self.program.at(point)
        energy = self.surrogate.energy(run) if expansion is None else self.surrogate.expanded(run, expansion)
        energy = energy - self.structure.log_rest(run)
        return energy - (run.log_jacobian if self.jacobian else run.log_gauge)

    def both(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The potential and its gradient."""
        value, gradient = self._remembered(np.asarray(point, float).tobytes())
        return value, np.where(np.abs(gradient) < self._rounding, 0, gradient)

    def hessian(self, point: np.ndarray) -> np.ndarray:
        if self._last[0] != point.tobytes():
            matrix = self._hessian(point)
            kept = ~(np.abs(np.diag(matrix)) < self._rounding)
            self._last = point.tobytes(), np.where(np.outer(kept, kept), matrix, 0)
        return self._last[1]

    def value(self, point: np.ndarray) -> float:
        """The potential, or infinity where it or its gradient is not finite."""
        value, gradient = self.both(point)
        return float(value) if np.isfinite(value) and np.isfinite(gradient).all() else np.inf

    @cached_property
    def values(self) -> Function:
        """The potential of each row of a matrix."""
        return over_points(self.program.backend, self.potential, self.cost, self.surrogate.least_batch)

    def finite(self, starts: list[np.ndarray]) -> list[np.ndarray]:
        """Those of `starts`, and else of the model's own, that an optimizer can use."""
        for each in (starts, [self.program.start, self.program.near(self.program.start, 0)]):
            if usable := [start for start in each if self.value(start) < np.inf]:
                return usable
        require_finite_arguments(self.program, "The posterior is not finite")
        raise ScoreMatchingError(
            "The priors or the ordinary likelihoods are not finite at the start. Check that their data lies "
            "in their supports, or start elsewhere with init=."
        )

    def descend(
        self, start: np.ndarray, tick: Tick, tolerance: float, iterations: int, size: float = 1, free: Any = True
    ) -> Minimum:
        """`tolerance` is for Newton's decrement over `size`. Only the coordinates that are flagged `free` move."""

        def both(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = self.both(point)
            return value, gradient * free

        def curvature(point: np.ndarray, _: bool) -> tuple[np.ndarray, float]:
            return self.hessian(point) * np.outer(free, free), size

        return minimize(both, curvature, start, self.program.flags("constrained"), tick, tolerance, iterations)

    def mode(self, tick: Tick, tolerance: float, iterations: int) -> Minimum:
        # The loss may have left a parameter at an edge, where a prior's density is zero.
        return self.descend(self.finite([self.surrogate.start])[0], tick, tolerance, iterations)

    def laplace(self, rng: np.random.Generator) -> Laplace:
        """At the mode that the surrogate's start leads to."""
        mode = self.mode(lambda _: None, 1e-3, 60)
        # A centred hierarchy has its mode in the neck of a funnel, where the curvature is no guide.
        centre = mode.point if mode.converged else self.surrogate.start
        return self.typical(self.around(centre, mode.converged, rng), rng)

    def around(self, centre: np.ndarray, is_mode: bool, rng: np.random.Generator) -> Laplace:
        """From the curvature there."""
        root = self._root(np.nan_to_num(self.hessian(centre)), is_mode)
        z = rng.standard_normal((9, len(centre)))
        pairs = [[self.both(centre + sign * step) for sign in (1, -1)] for step in z @ root.T]
        values, gradients = (np.array([[each[part] for each in pair] for pair in pairs]) for part in (0, 1))
        # Of each opposite pair the lower counts, since one may lie where the density cannot be normalized.
        excess = np.nan_to_num(values, nan=np.inf).min(1) - self.value(centre) - np.square(z).sum(1) / 2
        inside = (values < self._limit(centre)).all(1)
        shift = root @ root.T @ gradients[inside].sum((0, 1)) / max(2 * inside.sum(), 1) / np.linalg.norm(root, axis=1)
        close = np.quantile(excess, 0.75, method="nearest") < 1 + len(centre) / 10 and np.abs(shift).max() < 1
        return Laplace(centre, root, bool(is_mode and close))

    def typical(self, laplace: Laplace, rng: np.random.Generator) -> Laplace:
        """For starting and preconditioning chains.

        Far from a Gaussian, as in a hierarchy, a mode is no guide to either. There the gradient and the Hessian are
        averaged over draws, in steps towards the best variational Gaussian.
        """
        for step in range(0 if laplace.gaussian else _AVERAGING_STEPS):
            centre, root, _ = laplace
            drawn = self.spread(laplace, 4, 1, rng)
            points = [point for point in (*drawn, *(2 * centre - drawn)) if self.value(point) < self._limit(centre)]
            values, vectors = np.linalg.eigh(np.nan_to_num(root.T @ self.hessian(points[0]) @ root))
            gain = 0.3 if 2 * step < _AVERAGING_STEPS else 0.12
            root = root @ (vectors / np.sqrt(1 - gain + gain * np.clip(values, 0, 20))) @ vectors.T
            slope = np.mean([self.both(point)[1] for point in points], 0) @ root
            moved = centre - root @ np.clip(2 * gain * slope, -1, 1)
            laplace = Laplace(moved if self.value(moved) < self._limit(centre) else centre, self._capped(root), False)
        return laplace

    def at_peak(self, centre: np.ndarray) -> Laplace:
        """In the directions that have any curvature."""
        return Laplace(centre, Spectrum.of(np.nan_to_num(self.hessian(centre))).inverse_root, True)

    def spread(self, laplace: Laplace, count: int, width: float, rng: np.random.Generator) -> np.ndarray:
        """Draws from the approximation, `width` times as wide. Each is pulled in until it no longer leaves the bulk."""
        centre, found = laplace.centre, []
        if not count:
            return np.zeros((0, len(centre)))
        limit = self._limit(centre)
        for offset in width * rng.standard_normal((count, len(centre))) @ laplace.root.T:
            offsets = (offset * 0.5**halving for halving in range(60))
            found.append(centre + next((each for each in offsets if self.value(centre + each) < limit), 0))
        return np.reshape(found, (count, len(centre)))

    def sample(self, start: np.ndarray, root: np.ndarray | None, settings: Sampling, rng: np.random.Generator) -> Draws:
        return sample_potential(self, self.potential, start, root, settings, rng)

    def _root(self, curvature: np.ndarray, is_mode: bool) -> np.ndarray:
        """A root of the inverse that is symmetric once scaled."""
        spectrum = Spectrum.of(curvature)
        values = np.maximum(np.abs(spectrum.values), 1e-12 if is_mode else 1e-3)
        root = (spectrum.vectors / np.sqrt(values)) @ (spectrum.vectors.T * spectrum.scale)
        return self._capped(root)

    def _limit(self, centre: np.ndarray) -> float:
        """The potential past which a point has left the bulk."""
        return self.value(centre) + 10 + 2 * len(centre)

    def _capped(self, root: np.ndarray) -> np.ndarray:
        """So that no constrained coordinate moves far."""
        reach = np.where(self.program.flags("constrained"), np.linalg.norm(root, axis=1) / 2, 1)
        return root / np.maximum(reach, 1)[:, None]


def sample_potential(
    posterior: Posterior,
    potential: Function,
    start: np.ndarray,
    root: np.ndarray | None,
    settings: Sampling,
    rng: np.random.Generator,
) -> Draws:
    """A chain from each row of `start`."""
    backend = posterior.program.backend

    def log_density(points: Array) -> Array:
        if len(points) == 1:
            return -backend.xp.reshape(potential(points[0, 0]), (1, 1))
        return -backend.vmap(potential)(points[:, 0])[:, None]

    roots = None if root is None else root[None]
    return run_chains(posterior.program.host, Real(), log_density, start[:, None], settings, rng, roots)
