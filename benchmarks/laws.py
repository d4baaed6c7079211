"""Exponential families with known truth, on every kind of support, for the statistical studies."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyro
import torch
from pyro.distributions import constraints
from scipy import special, stats

import sm_ppl.pyro as sm

FINE = 400_000


@dataclass
class Law:
    """The density exp(statistics(x) . truth), with a function that draws from it exactly."""

    statistics: Callable
    truth: list
    support: object
    draw: Callable
    points: np.ndarray | None = None

    def table(self, x):
        return torch.stack(self.statistics(torch.as_tensor(x, dtype=torch.float64)), -1).numpy()

    def model(self, x, prior=None):
        if prior is None:
            t = pyro.param("t", torch.zeros(len(self.truth)))
        else:
            t = pyro.sample("t", pyro.distributions.Normal(0.0, prior).expand([len(self.truth)]).to_event(1))
        options = {"support": self.support, "event_shape": x.shape[1:]}
        with pyro.plate("rows", len(x)):
            density = sm.ExponentialFamily(lambda y: torch.stack(self.statistics(y), -1), t, **options)
            pyro.sample("x", density, obs=x)

    @cached_property
    def moments(self):
        if self.points is not None:
            table = self.table(self.points)
            weights = special.softmax(table @ self.truth)
            return weights @ table, np.cov(table.T, aweights=weights, ddof=0)
        table = self.table(self.draw(np.random.default_rng(0), 10 * FINE))
        return table.mean(0), np.cov(table.T)

    def efficient_error(self, x):
        """The error of an ideal estimator on these rows. Its variance is the Cramer-Rao bound."""
        mean, information = self.moments
        return np.linalg.solve(information, self.table(x).mean(0) - mean)


def on_points(statistics, truth, support, points):
    """A law whose draws come from reweighting points that are uniform over the support."""
    law = Law(statistics, truth, support, None, points)
    cumulative = np.cumsum(special.softmax(law.table(points) @ truth))
    law.draw = lambda rng, n: points[np.searchsorted(cumulative, rng.random(n) * cumulative[-1])]
    return law


def gamma(shape):
    return Law(lambda y: [y.log(), -y], [shape - 1, 1], constraints.positive, lambda rng, n: rng.gamma(shape, size=n))


def ising(nodes):
    pairs, rng = list(itertools.combinations(range(nodes), 2)), np.random.default_rng(1)
    coupling = np.zeros((nodes, nodes))
    coupling[np.triu_indices(nodes, 1)] = rng.normal(0, 1.2 / nodes**0.5, len(pairs))
    return on_points(
        lambda y: [y[..., j] for j in range(nodes)] + [y[..., i] * y[..., j] for i, j in pairs],
        [*(-(coupling + coupling.T).sum(0) / 2), *coupling[np.triu_indices(nodes, 1)]],
        constraints.boolean,
        np.array(list(itertools.product([0.0, 1.0], repeat=nodes))),
    )


def _laws():
    rng, scales = np.random.default_rng(1), np.array([0.1, 1, 10])
    pairs = list(itertools.combinations_with_replacement(range(3), 2))
    precision = np.array([[1, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 1]]) / scales / scales[:, None]
    square = rng.uniform(-1, 1, (FINE, 2))

    def bingham(y):
        a, b, c = y.unbind(-1)
        return [a * a - c * c, b * b - c * c, 2 * a * b, 2 * a * c, 2 * b * c]

    def sine(y):
        a, b = y.unbind(-1)
        return [a.cos(), a.sin(), b.cos(), b.sin(), a.sin() * b.sin()]

    return {
        "Gaussian, scales 0.1 to 10": Law(
            lambda y: [*y.unbind(-1)] + [-y[..., i] * y[..., j] / (1 + (i == j)) for i, j in pairs],
            [0, 0, 0] + [precision[pair] for pair in pairs],
            None,
            lambda rng, n: rng.multivariate_normal(np.zeros(3), np.linalg.inv(precision), n),
        ),
        "double well": on_points(lambda y: [y, y * y, -(y**4)], [0.3, 4, 1], None, np.linspace(-4, 4, FINE)),
        "truncated normal": Law(
            lambda y: [y, -y * y / 2],
            [1, 1],
            constraints.positive,
            lambda rng, n: stats.truncnorm.rvs(-1, np.inf, 1, size=n, random_state=rng),
        ),
        **{f"gamma, shape {shape}": gamma(shape) for shape in (0.5, 1, 3)},
        "beta": Law(
            lambda y: [y.log(), (1 - y).log()],
            [-0.3, 1],
            constraints.unit_interval,
            lambda rng, n: rng.beta(0.7, 2, n),
        ),
        "Gaussian in a disc": on_points(
            lambda y: [*y.unbind(-1), -(y * y).sum(-1) / 2],
            [1, 0, 2],
            sm.region(lambda y: 1 - (y * y).sum(-1)),
            square[(square**2).sum(1) < 1],
        ),
        "Dirichlet": Law(
            lambda y: [*y.log().unbind(-1)],
            [-0.2, 1, 3],
            constraints.simplex,
            lambda rng, n: rng.dirichlet([0.8, 2, 4], n),
        ),
        "von Mises-Fisher": Law(
            lambda y: [*y.unbind(-1)],
            [3, 0, 4],
            constraints.sphere,
            lambda rng, n: stats.vonmises_fisher([0.6, 0, 0.8], 5).rvs(n, random_state=rng),
        ),
        "Bingham": on_points(
            bingham,
            [3, -1, 0, 0, 0],
            constraints.sphere,
            stats.uniform_direction(3).rvs(FINE, random_state=rng),
        ),
        "sine model": on_points(sine, [2, 0, 1, 0, 1], sm.circular, np.pi * square),
        "Conway-Maxwell-Poisson": on_points(
            lambda y: [y, -torch.lgamma(y + 1)], [1, 0.7], constraints.nonnegative_integer, np.arange(100.0)
        ),
        "Ising, 6 nodes": ising(6),
        "a count and an angle": on_points(
            lambda y: [y[..., 0], y[..., 0] * y[..., 1].cos(), -torch.lgamma(y[..., 0] + 1)],
            [0.5, 0.6, 1],
            [constraints.nonnegative_integer, sm.circular],
            np.stack(np.meshgrid(np.arange(30.0), np.linspace(-np.pi, np.pi, 8000)), -1).reshape(-1, 2),
        ),
    }


LAWS = _laws()
