"""The mass of a density whose logarithm is proved to be a quadratic, on a real space or a half-line."""

from collections.abc import Sequence
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers.rules import Rule
from sm_ppl.supports import Box, Real
from sm_ppl.tracing.conditional import Conditional

_SINGULAR = 1e-11
"""The share of the largest eigenvalue that rounding may leave of a zero one."""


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
        self.size = self.rows * (width + 1)
        self._numbers = self.backend.compile(lambda values: self._expansion(density.at(values)))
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
        if width == 1:
            slope, root = slope[:, 0], xp.sqrt(precision[:, 0, 0])
            total = value + constant + (slope / root) ** 2 / 2 - xp.log(root)
            if density.block.support == Real():
                return total
            return total + backend.log_ndtr(self.nodes[0, :, 0] / float(self.scale[0]) * root + slope / root)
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
        tilt = np.abs(self.flat @ slope[..., None]).max()
        return bool((np.linalg.eigvalsh(precision + self.flat) > 0).all() and tilt <= 1e-8 * np.abs(precision).max())

    def _expansion(self, density: Conditional) -> tuple[Array, Array, Array]:
        """The log density at the centre, and its first two derivatives in units of `scale`."""
        xp, (value, score) = self.backend.xp, self.backend.value_and_grad(density.log_density)(self.nodes)
        score = score * self.backend.array(self.scale)
        precision = xp.permute_dims(score[:1] - score[1:], (1, 0, 2))
        return value[0], score[0], (precision + precision.mT) / 2

    def _flat_directions(self, values: Values) -> np.ndarray:
        """The projection on to them, for each density."""
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(self.backend.numpy(self._numbers(dict(values))[2])))
        flat = np.abs(eigenvalues) < _SINGULAR * np.abs(eigenvalues).max(1, keepdims=True)
        return vectors * flat[:, None] @ vectors.mT
