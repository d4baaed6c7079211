"""Looking for a direction in which a density has infinite mass."""

from math import prod

import numpy as np

from sm_ppl.backends import Function
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional, density_of
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.structure import Structure

_MAX_AXES = 100
_CLIMBS = 20


def require_normalizable(density: Conditional) -> None:
    if reason := find_impropriety(density):
        raise ScoreMatchingError(
            f"{density.block.label} has a density that cannot be normalized: {reason}. Constrain the parameters "
            "that govern it, add a term that confines it, or declare a bounded support."
        )


def find_flaw(run: Run, structure: Structure) -> str | None:
    """A sentence on the first block whose density cannot be normalized, if any."""
    for block in () if structure.dependent else structure.blocks:
        # A mixture's components were normalized to fit it.
        density = (
            None if _is_compact(block) or any(run.sites[name].mixes for name in block.terms) else density_of(run, block)
        )
        if density and not density.normalized and (reason := find_impropriety(density)):
            return f"{block.label} has a fitted density that cannot be normalized: {reason}."
    return None


def _is_compact(block: Block) -> bool:
    bounded = np.isfinite(block.support.limits(block.width)).all()
    return bool(bounded) and not getattr(block.support, "has_edge", False)


@np.errstate(all="ignore")
def find_impropriety(density: Conditional) -> str | None:
    """Why the density cannot be normalized, if a search along rays finds that it cannot."""
    if _is_compact(density.block):
        return None
    rays = _Rays(density)
    return rays.to_infinity(*density.block.support.limits(density.block.width)) or rays.to_edges()


class _Rays:
    """A fixed number of rays, shared out among the rows where each has its own density."""

    def __init__(self, density: Conditional) -> None:
        backend, x, self.support = density.backend, density.points, density.block.support
        self.backend, self.discrete = backend, self.support.discrete(x.shape[1])
        self.spread = np.where(x.std(0) > 0, x.std(0), 1.0)
        self.rng, rows = np.random.default_rng(0), prod(density.batch_shape)
        copies = 2 * -(-(2 * min(x.shape[1], _MAX_AXES) + 8) // rows)
        central = x[[np.argmin(np.square((x - np.median(x, 0)) / self.spread).sum(1))]]
        self.base, self.shared = np.tile(x if density.centred else np.repeat(central, rows, 0), (copies, 1)), rows == 1
        function: Function = backend.value_and_grad(density.log_density)
        if self.discrete.all():
            function = lambda y: (density.log_density(y), 0 * y)  # noqa: E731
        self._both = backend.on_numpy(backend.compile(function))

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.where(self.discrete, np.round(x), x)
        value, gradient = self._both(x)
        inside = self.support.contains(self.backend, x)
        return np.where(inside, value, -np.inf), np.nan_to_num(gradient * self.spread) * ~self.discrete

    def to_infinity(self, lower: np.ndarray, upper: np.ndarray) -> str | None:
        least, most = np.where(np.isinf(lower), -np.inf, 0), np.where(np.isinf(upper), np.inf, 0)
        free = np.flatnonzero(least < most)
        if not len(free):
            return None

        def allowed(u: np.ndarray) -> np.ndarray:
            return _unit(np.clip(u, least, most))

        def height(u: np.ndarray, radius: float) -> np.ndarray:
            return self.evaluate(self.base + radius * u * self.spread)[0]

        (count, width), (near, slope) = self.base.shape, self.evaluate(self.base)
        half, axes = self.rng.normal(size=(count // 2, width)), np.eye(width)[free[:_MAX_AXES]]
        half[: len(axes)] = axes
        if self.shared and 1 < len(free) <= _MAX_AXES:
            # For a Gaussian tail, the Hessian's eigenvectors are the only candidates.
            steps = np.resize(axes * np.where(most > 0, 1, -1), self.base.shape)
            change = (self.evaluate(self.base + steps * self.spread)[1] - slope) * steps.sum(1)[:, None]
            spectrum = Spectrum.of(change[: len(free), free])
            half[len(axes) : 2 * len(axes)] = spectrum.vectors.T @ axes
        u = allowed(np.concatenate([half, -half]))
        # A ridge that is exactly flat is too narrow to follow any farther.
        flat = (np.abs(height(u, 1e6) - height(u, 1e3)) < 1e-3) & (np.count_nonzero(u, axis=1) > 1)
        if (found := flat & (height(u, 1e3) > near - 15) & (np.abs(height(u, 1e9) - near) < 1e4)).any():
            return _along(u[found][0])
        climbed = self._climb(u, allowed) if len(free) > 1 and not self.discrete.all() else None
        for each in [u] if climbed is None else [u, climbed]:
            close, far, farther, farthest = (height(each, radius) for radius in (1e3, 1e9, 1e12, 1e30))
            # The power of the radius at which the density falls, which must exceed the number of dimensions.
            power = (far - farther) / np.log(1e3)
            oblique = np.count_nonzero(u, axis=1) > 1
            everywhere = each is u and (power[oblique] < len(free)).all()
            slow = (power < (len(free) if everywhere else 1) + 0.005) & (close > near - 17 * len(free) ** 0.5)
            lasting = ~(farthest < farther - (len(free) + 0.1) * np.log(1e18))
            if (found := (slow | ((power < -0.1) & np.isfinite(far)) | (far == np.inf)) & lasting & each.any(1)).any():
                return _along(each[found][0])
        return None

    def _climb(self, u: np.ndarray, allowed: Function) -> np.ndarray:
        """Turn each ray towards a higher density far away."""
        (value, slope), step = self.evaluate(self.base + 1e9 * u * self.spread), np.full((len(u), 1), 0.5)
        for _ in range(_CLIMBS):
            slope = _unit(slope)
            new = allowed(u + step * _unit(slope - u * (slope * u).sum(1, keepdims=True)))
            new_value, new_slope = self.evaluate(self.base + 1e9 * new * self.spread)
            better = ((new_value > value) & new.any(1))[:, None]
            u, slope = np.where(better, new, u), np.where(better, new_slope, slope)
            value, step = np.where(better[:, 0], new_value, value), step * np.where(better, 1.2, 0.4)
        return u

    def to_edges(self) -> str | None:
        """Near an edge the density must grow more slowly than one over the distance."""
        count, width = self.base.shape
        column, above = np.divmod(np.arange(count) % (2 * width), 2)
        chosen = np.where(column[:, None] == np.arange(width), 2 * above[:, None] - 1, 0)
        points = [self.support.approach(self.base, chosen, share) for share in (1e-5, 1e-7, 1e-9)]
        a, b, c = (self.evaluate(x)[0] for x in points)
        found = (c - b > 0.999 * np.log(100)) & (c - b > 0.99 * (b - a)) & np.isfinite(a + b + c)
        return f"it has infinite mass at the edge of column {column[found][0]}" if found.any() else None


def _unit(u: np.ndarray) -> np.ndarray:
    u = u / np.maximum(np.abs(u).max(1, keepdims=True), 1e-300)
    return u / np.maximum(np.linalg.norm(u, axis=1, keepdims=True), 1)


def _along(direction: np.ndarray) -> str:
    return f"it does not fall away fast enough in the direction {(np.round(direction, 2) + 0)[:12].tolist()}"
