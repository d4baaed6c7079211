"""The mass of a density whose logarithm is proved to be a quadratic, on a real space or a half-line."""

from collections.abc import Sequence
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend, Values
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.normalizers.rules import Rule
from sm_ppl.supports import Box, Real
from sm_ppl.supports.box import SINGLE_PRECISION
from sm_ppl.tracing.conditional import Conditional

_SINGULAR = 1e-11
"""The share of the largest eigenvalue that rounding may leave of a zero one."""

_GAP = 1e-3
"""How far below the rest an eigenvalue lies if it is a zero that rounding has moved."""

_STRAIGHT = 1e-12
"""The precision, over the squared slope, that is added on a half-line. An exponential is then a Gaussian's far tail."""

_FAR = 20.0
"""The standard deviations past which erfc nears underflow, and its asymptotic series takes over."""


class Gaussian(Rule):
    """From the score's change along each axis, which for a quadratic is its precision.

    Parameters
    ----------
    intrinsic : bool
        Whether it may be flat in some directions, as a random walk is. Its mass is then that across them.
    """

    source = "in closed form, as a Gaussian's"

    def __init__(self, density: Conditional, values: Values, intrinsic: bool = False) -> None:
        super().__init__(density)
        x, width = density.points, density.block.width
        self.scale = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1.0) ** (not intrinsic)
        centre = x if density.centred else np.broadcast_to(x.mean(0), (self.rows, width))
        self.nodes = self.backend.array(centre + np.r_[np.zeros((1, width)), np.diag(self.scale)][:, None])
        self.size, self._edge = self.rows * (width + 1), self.backend.array(-centre[:, 0] / self.scale[0])
        self._numbers = self.backend.compile(lambda values: self._expansion(density.at(values)))
        if intrinsic:
            self._require_clear_rank(values)
        self.flat = self._flat_directions(values) if intrinsic else np.zeros((1, width, width))

    @staticmethod
    def applies(density: Conditional) -> bool:
        backend, rows = density.backend, prod(density.batch_shape)
        x = backend.array(np.resize(density.points, (1, rows, density.block.width)))
        support = density.block.support
        return (support == Real() or (support == Box(0.0) and density.block.width == 1)) and backend.has_degree(
            density.log_density, x, 2
        )

    def log_normalizer(self, density: Conditional) -> Array:
        backend, xp, (value, slope, precision) = self.backend, self.backend.xp, self._expansion(density)
        width, rank = len(self.scale), len(self.scale) - np.trace(self.flat, axis1=1, axis2=2)
        constant = backend.array(np.log(self.scale).sum() + rank / 2 * np.log(2 * np.pi))
        if density.block.support != Real():
            return value + constant + _half_line(backend, slope[:, 0], precision[:, 0, 0], self._edge)
        if width == 1:
            return value + constant + (slope[:, 0] ** 2 / precision[:, 0, 0] - xp.log(precision[:, 0, 0])) / 2
        factor, whitened = backend.whiten(precision + backend.array(self.flat), slope)
        diagonal = xp.sum(factor * backend.array(np.eye(width)), axis=-1)
        return value + constant + xp.sum(whitened * whitened / 2 - xp.log(diagonal), axis=-1)

    def suited(self, values: Sequence[Values], count: float) -> "Gaussian | None":
        same = not self.flat.any() or all(
            np.allclose(self._flat_directions(each), self.flat, 0, 1e-4) for each in values
        )
        return self if same else None

    def is_finite(self, values: Values) -> bool:
        _, slope, precision = map(self.backend.numpy, self._numbers(dict(values)))
        if not np.isfinite(precision).all():
            return False
        # Rounding leaves a linear function some curvature.
        curved = np.linalg.eigvalsh(precision + self.flat)[:, 0] > _SINGULAR * np.abs(slope).max(1)
        if self.density.block.support != Real():
            return bool((curved | ((slope[:, 0] < 0) & (precision[:, 0, 0] > -_STRAIGHT * slope[:, 0] ** 2))).all())
        return bool(curved.all() and np.abs(self.flat @ slope[..., None]).max() <= 1e-8 * np.abs(precision).max())

    def _expansion(self, density: Conditional) -> tuple[Array, Array, Array]:
        """The log density at the centre, and its first two derivatives in units of `scale`."""
        xp, (value, score) = self.backend.xp, self.backend.value_and_grad(density.log_density)(self.nodes)
        score = score * self.backend.array(self.scale)
        precision = xp.permute_dims(score[:1] - score[1:], (1, 0, 2))
        return value[0], score[0], (precision + precision.mT) / 2

    def _require_clear_rank(self, values: Values) -> None:
        """An eigenvalue that is all but zero, and moves with the hyperparameters, may be rounding or may be meant."""
        others = self.density.whole.program.probe(1).values
        ours, theirs = (np.linalg.eigvalsh(self._precision(each)) for each in (values, others))
        sizes = np.abs(ours) / np.abs(ours).max(1, keepdims=True)
        faint = (sizes > _SINGULAR) & (sizes < SINGLE_PRECISION)
        apart = np.where(faint, sizes, 0).max(1) < _GAP * np.where(sizes >= SINGLE_PRECISION, sizes, 1).min(1)
        if (faint & apart[:, None] & ((ours < 0) | ~np.isclose(ours, theirs, 1e-3, 0))).any():
            raise ScoreMatchingError(
                f"{self.density.block.label} is a Gaussian whose precision is singular only up to rounding, so its "
                "rank is not known. For an intrinsic prior, build its matrix in float64 or write it with differences. "
                "For a proper one, add at least 1e-5 of the diagonal to it."
            )

    def _precision(self, values: Values) -> np.ndarray:
        return np.nan_to_num(self.backend.numpy(self._numbers(dict(values))[2]))

    def _flat_directions(self, values: Values) -> np.ndarray:
        """The projection on to them, for each density."""
        eigenvalues, vectors = np.linalg.eigh(self._precision(values))
        flat = np.abs(eigenvalues) < _SINGULAR * np.abs(eigenvalues).max(1, keepdims=True)
        return vectors * flat[:, None] @ vectors.mT


def _half_line(backend: Backend, slope: Array, precision: Array, edge: Array) -> Array:
    """The log of the integral of ``exp(slope t - precision t^2 / 2) / sqrt(2 pi)`` from `edge` upwards."""
    xp = backend.xp
    root = xp.sqrt(precision + _STRAIGHT * slope * slope)
    z = slope / root - root * edge
    is_far = z < -_FAR
    near, far = xp.where(is_far, 0.0, z), xp.where(is_far, z, -_FAR)
    inside = xp.where(is_far, 0.0, slope / root) ** 2 / 2 + xp.log(backend.erfc(-near / 2**0.5) / 2)
    at_edge = slope * edge - precision * edge * edge / 2
    tail = at_edge - xp.log(-far * (2 * np.pi) ** 0.5) + xp.log1p(3 / far**4 - 1 / far**2 - 15 / far**6)
    return xp.where(is_far, tail, inside) - xp.log(root)
