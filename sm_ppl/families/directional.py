"""Families on spheres and tori."""

from typing import Any

import numpy as np
from scipy.special import gammaln, roots_legendre

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.families.base import Family, quadratic_form, side, upper
from sm_ppl.supports import Circular, Sphere


def traceless_form(backend: Backend, x: Array) -> Array:
    """The statistics of x' A x, where A's last diagonal entry is minus the sum of the others."""
    rows, columns = upper(x.shape[-1], True)
    return (quadratic_form(backend, x) - x[..., -1:] ** 2 * backend.array(1.0 * (rows == columns), x))[..., :-1]


def circle_statistics(xp: Any, x: Array) -> list[Array]:
    return [xp.cos(x), xp.sin(x)]


def torus_statistics(xp: Any, x: Array) -> list[Array]:
    """For each angle its cosine and sine, and for each pair those of their difference and their sum."""
    a, b = (x[..., index] for index in upper(x.shape[-1], False))
    pairs = [*circle_statistics(xp, a - b), *circle_statistics(xp, a + b)]
    return [xp.stack(circle_statistics(xp, x), axis=-1), xp.stack(pairs, axis=-1)]


class VonMisesFisher(Family):
    """``exp(natural . x)`` on the unit sphere.

    Parameters
    ----------
    natural : array, shape (..., d)
        The concentration times the mean direction.
    """

    def __init__(self, natural: Array) -> None:
        size = self._size(natural)
        self._declare(lambda x: [x], Sphere(), size, natural=(natural, (size,)))

    def log_normalizer(self) -> Array:
        """The log of the density's integral over the sphere, with the batch shape of `natural`."""
        # Bessel's function as an integral over the angle from the mean, since neither framework has it at any order.
        backend, xp, size = self.backend, self.backend.xp, self.natural.shape[-1]
        roots, weights = roots_legendre(32 + 6 * int(size**0.5))
        kappa = xp.sqrt(xp.sum(self.natural**2, axis=-1, keepdims=True) + 1e-12)
        reach = (size**0.5 + 9) / xp.sqrt(backend.stop_gradient(kappa))
        reach = xp.where(reach < np.pi, reach, np.pi)
        angles = reach * backend.array((roots + 1) / 2)
        terms = -2 * kappa * xp.sin(angles / 2) ** 2 + (size - 2) * xp.log(xp.sin(angles))
        equator = float(np.log(2) + (size - 1) / 2 * np.log(np.pi) - gammaln((size - 1) / 2))
        return kappa[..., 0] + backend.logsumexp(terms + xp.log(reach * backend.array(weights / 2))) + equator


class Traceless(Family):
    """Adding a multiple of the identity to A changes nothing on a sphere, so A is taken to have trace zero."""

    @classmethod
    def pack(cls, matrix: Any) -> Array:
        """Remove a symmetric matrix's trace, and list its upper triangle without the last entry."""
        packed, size = super().pack(matrix), np.shape(matrix)[-1]
        identity = cls.backend.array(np.eye(size)[upper(size, True)], packed)
        return (packed - (packed @ identity)[..., None] * identity / size)[..., :-1]

    @classmethod
    def unpack(cls, packed: Any) -> Array:
        """Undo `pack`, giving a matrix of trace zero."""
        packed = cls._array(packed)
        size = side(packed.shape[-1] + 1, True)
        trace = packed @ cls.backend.array(np.eye(size)[upper(size, True)][:-1], packed)
        return super().unpack(cls.backend.xp.concat([packed, -trace[..., None]], axis=-1))


class Bingham(Traceless):
    """``exp(x' A x)`` on the unit sphere, for axes.

    Parameters
    ----------
    quadratic : array, shape (..., d (d + 1) / 2 - 1)
        ``Bingham.pack(A)``.
    """

    def __init__(self, quadratic: Array) -> None:
        size = side(self._size(quadratic) + 1, True)
        shape = (size * (size + 1) // 2 - 1,)
        self._declare(lambda x: [traceless_form(self.backend, x)], Sphere(), size, quadratic=(quadratic, shape))


class FisherBingham(Traceless):
    """``exp(linear . x + x' A x)`` on the unit sphere.

    Parameters
    ----------
    linear : array, shape (..., d)
    quadratic : array, shape (..., d (d + 1) / 2 - 1)
        ``FisherBingham.pack(A)``.
    """

    def __init__(self, linear: Array, quadratic: Array) -> None:
        size = self._size(linear)
        parameters = {"linear": (linear, (size,)), "quadratic": (quadratic, (size * (size + 1) // 2 - 1,))}
        self._declare(lambda x: [x, traceless_form(self.backend, x)], Sphere(), size, **parameters)


class Kent(FisherBingham):
    """``exp(concentration mean . x + ovalness ((major . x)^2 - (minor . x)^2))`` on the sphere, after Kent (1982).

    The major and minor axes are at right angles to the mean. The density has one mode if twice the ovalness is under
    the concentration.

    Parameters
    ----------
    concentration, ovalness : array
    mean : array, shape (..., 3)
        The mean direction. Its length does not matter.
    angle : array
        In radians, from due south towards the east, to the major axis: its compass bearing is minus this. Half a turn
        gives the same density. At a pole the meridian is that of the first coordinate.
    """

    def __init__(self, concentration: Array, ovalness: Array, mean: Array, angle: Array) -> None:
        axes = self.axes(mean, angle)
        major, minor = (axes[..., :, None, i] * axes[..., None, :, i] for i in (1, 2))
        quadratic = self._array(ovalness)[..., None] * self.pack(major - minor)
        super().__init__(self._array(concentration)[..., None] * axes[..., 0], quadratic)

    @classmethod
    def axes(cls, mean: Array, angle: Array) -> Array:
        """Make the rotation whose columns are the mean direction, the major axis and the minor axis."""
        xp, mean, angle = cls.backend.xp, cls._array(mean), cls._array(angle)[..., None]
        if cls._size(mean) != 3:
            raise ScoreMatchingError(f"Kent needs a mean with 3 coordinates, not shape {tuple(mean.shape)}.")
        mean = mean / xp.sqrt(xp.sum(mean * mean, axis=-1, keepdims=True))
        x, y, z = (mean[..., i] for i in range(3))
        x = xp.where((x == 0) & (y == 0), 1e-8, x)
        radius = xp.sqrt(x * x + y * y)
        south = xp.stack([z * x / radius, z * y / radius, -radius], axis=-1)
        east = xp.stack([-y / radius, x / radius, 0 * z], axis=-1)
        major, minor = xp.cos(angle) * south + xp.sin(angle) * east, xp.cos(angle) * east - xp.sin(angle) * south
        return xp.stack([mean + 0 * major, major, minor], axis=-1)


class TorusGraph(Family):
    """The pairwise family of angles of Klein, Orellana, Brincat, Miller and Kass (2020).

    Parameters
    ----------
    marginal : array, shape (..., d, 2)
        The coefficients of the cosine and the sine of each angle.
    coupling : array, shape (..., d (d - 1) / 2, 4)
        For each pair i < j, row by row, those of cos(x_i - x_j), sin(x_i - x_j), cos(x_i + x_j) and
        sin(x_i + x_j).
    """

    diagonal = False

    def __init__(self, marginal: Array, coupling: Array) -> None:
        size = self._size(marginal, -2)

        def statistics(x: Array) -> list[Array]:
            found = torus_statistics(self.backend.xp, x)
            return [each.reshape((*x.shape[:-1], each.shape[-2] * each.shape[-1])) for each in found]

        parameters = {"marginal": (marginal, (size, 2)), "coupling": (coupling, (size * (size - 1) // 2, 4))}
        self._declare(statistics, Circular(), size, **parameters)

    @classmethod
    def sine(cls, marginal: Array, coupling: Array) -> "TorusGraph":
        """The sine model, whose pairs add ``coupling * sin(x_i - m_i) * sin(x_j - m_j)``.

        Parameters
        ----------
        marginal : array, shape (..., d, 2)
            Each angle's concentration times the cosine and the sine of its mean m. It must not be zero.
        coupling : array, shape (..., d (d - 1) / 2)
        """
        xp, marginal = cls.backend.xp, cls._array(marginal)
        # The origin, where a prior's mean lies, has no direction.
        mean = xp.atan2(marginal[..., 1], xp.where(xp.all(marginal == 0, axis=-1), 1.0, marginal[..., 0]))
        signs = cls.backend.array(np.array([0.5, 0.5, -0.5, -0.5]), marginal)
        return cls(marginal, cls._array(coupling)[..., None] * signs * torus_statistics(xp, mean)[1])
