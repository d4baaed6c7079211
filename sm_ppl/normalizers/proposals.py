"""Mixtures of Student's t to propose from, fitted to points or to each row's own density."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.cluster.vq import kmeans2
from scipy.special import gammaln, logsumexp, ndtr, ndtri, softmax

MAX_POINTS = 4000
"""The most points that a mixture is fitted to."""

_SIZES = 1, 2, 4
_EM_STEPS = 20
_NEWTON_STEPS = 15
_SCORES = np.linspace(-6.5, 6.5, 400)
"""Normal scores at which a radius's quantiles are tabulated, since computing each one would be most of the cost."""


class Component(NamedTuple):
    """Student's t for each row, or one for all: `mean` has shape (rows, d) and the scale's `root` (rows, d, d)."""

    weight: float
    mean: np.ndarray
    root: np.ndarray
    freedom: float

    def standardize(self, z: np.ndarray) -> np.ndarray:
        """Of points of shape (points, rows, d)."""
        return ((z - self.mean).swapaxes(0, 1) @ np.linalg.inv(self.root).mT).swapaxes(0, 1)

    def place(self, standard: np.ndarray) -> np.ndarray:
        """Undo `standardize`."""
        return self.mean + (standard.swapaxes(0, 1) @ self.root.mT).swapaxes(0, 1)

    def log_density(self, z: np.ndarray) -> np.ndarray:
        half, power = self.freedom / 2, (self.freedom + z.shape[-1]) / 2
        constant = gammaln(power) - gammaln(half) - z.shape[-1] / 2 * np.log(self.freedom * np.pi)
        squares = np.square(self.standardize(z)).sum(-1)
        return (
            np.log(self.weight) + constant - np.linalg.slogdet(self.root)[1] - power * np.log1p(squares / self.freedom)
        )

    def around(self, frame: "Component") -> "Component":
        """This component, taken to be one of points that `frame` has standardized."""
        return self._replace(mean=frame.place(self.mean[None] + 0 * frame.mean)[0], root=frame.root @ self.root)


Mixture = list[Component]


def blend(*parts: tuple[float, Mixture]) -> Mixture:
    return [each._replace(weight=share * each.weight) for share, mixture in parts for each in mixture]


def log_density(mixture: Mixture, z: np.ndarray) -> np.ndarray:
    return logsumexp([each.log_density(z) for each in mixture], 0)


def draw(mixture: Mixture, shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    """Sobol' points for `shape` (groups, a power of two, rows), which are independent between groups and rows."""
    (groups, size, rows), width, bits = shape, mixture[0].mean.shape[-1], 30
    digits = (stats.qmc.Sobol(width + 2, bits=bits, seed=rng).random(size) * 2**bits).astype(int)
    shifted = digits[:, None] ^ rng.integers(2**bits, size=(groups, 1, rows, width + 2))
    uniform = (shifted.reshape(-1, rows, width + 2) + 0.5) / 2**bits
    chosen = np.searchsorted(np.cumsum([each.weight for each in mixture])[:-1], uniform[..., 0])
    normal = ndtri(uniform[..., 1:])
    z = np.zeros((groups * size, rows, width))
    for number, each in enumerate(mixture):
        own, some = chosen == number, (chosen == number).any(1)
        log_radii = np.log(each.freedom / stats.chi2.ppf(ndtr(_SCORES), each.freedom)) / 2
        radius = np.exp(np.interp(normal[some, :, -1:], _SCORES, log_radii))
        z[own] = each.place(radius * normal[some, :, :-1])[own[some]]
    return z


def fit_mixture(z: np.ndarray, effective: float, rng: np.random.Generator) -> Mixture:
    """By EM, with as many components as BIC prefers for points of shape (points, d) that are worth `effective` ones."""
    z = z[rng.permutation(len(z))[:MAX_POINTS]]
    width, effective = z.shape[1], min(effective, len(z))
    whole, best = single(z), (-np.inf, list[Component]())
    for size in _SIZES:
        if size > 1 and effective < size * (2 * width + 2):
            break
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of an empty cluster, which is dropped.
            labels = kmeans2(z / z.std(0), size, minit="++", seed=rng)[1]
        shares = 1.0 * (labels == np.arange(size)[:, None])
        for _ in range(_EM_STEPS if size > 1 else 1):
            mixture = [_weighted(z, share, whole) for share in shares if share.sum() > 1]
            logs = np.array([each.log_density(z[:, None])[:, 0] for each in mixture])
            shares = softmax(logs, 0)
        criterion = effective * logsumexp(logs, 0).mean() - size * (width + 1) * (width + 2) / 4 * np.log(effective)
        best = max(best, (criterion, mixture), key=lambda each: each[0])
    return blend((1 / sum(each.weight for each in best[1]), best[1]))


def single(z: np.ndarray) -> Component:
    """With the points' own mean and covariance, which is shrunk towards its diagonal, more so from few points."""
    count, width = z.shape
    covariance = np.atleast_2d(np.cov(z.T)) * (1 + np.eye(width) * (width / count) ** 2)
    # The tails are heavier than a Gaussian's, but not so much that wide rows' draws would be wasted.
    return Component(1.0, z.mean(0)[None], np.linalg.cholesky(covariance)[None], 8.0 + 2 * width)


def _weighted(z: np.ndarray, shares: np.ndarray, whole: Component) -> Component:
    """One point with the covariance of the whole keeps a component from collapsing."""
    mean = shares @ z / shares.sum()
    scatter = (z - mean).T * shares @ (z - mean) + whole.root[0] @ whole.root[0].T
    return Component(shares.mean(), mean[None], np.linalg.cholesky(scatter / (shares.sum() + 1))[None], whole.freedom)


def fit_rows(score: Callable[[np.ndarray], np.ndarray], whole: Component, rows: int) -> Component:
    """The centre and scale of each row's density, by Newton's steps from `whole`.

    The curvature is the change in the score over a standard deviation, so that a kink counts too.
    """
    mean, root = np.repeat(whole.mean, rows, 0), np.repeat(whole.root, rows, 0)
    width = mean.shape[1]
    for _ in range(_NEWTON_STEPS):
        steps = np.moveaxis(root, -1, 0)
        slopes = score(np.concatenate([mean + steps, mean - steps])).swapaxes(0, 1) @ root
        usable = np.isfinite(slopes).all((1, 2))
        slopes[~usable] = 0
        change = slopes[:, width:] - slopes[:, :width]
        values, vectors = np.linalg.eigh((change + change.mT) / 4)
        values = np.where(usable[:, None], np.clip(values, 0.25, 1e6), 1)
        step = vectors @ np.clip((slopes.mean(1, keepdims=True) @ vectors).mT / values[..., None], -3, 3)
        mean = mean + (root @ step)[..., 0]
        root = root @ (vectors * values[:, None] ** -0.4) @ vectors.mT
    return whole._replace(mean=mean, root=root)
