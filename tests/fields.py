"""Fields whose normalizers are known exactly."""

import itertools

import numpy as np
from scipy import optimize, special


def lattice(rows, columns):
    """The edges of a grid whose nodes are numbered row by row."""
    index = np.arange(rows * columns).reshape(rows, columns)
    across, down = np.stack([index[:, :-1], index[:, 1:]], -1), np.stack([index[:-1], index[1:]], -1)
    return np.concatenate([across.reshape(-1, 2), down.reshape(-1, 2)])


def laplacian(edges, size):
    matrix = np.zeros((size, size))
    matrix[tuple(edges.T)] = matrix[tuple(edges.T[::-1])] = -1
    return matrix - np.diag(matrix.sum(1))


class Strip:
    """A narrow lattice of few states, solved by its transfer matrix.

    Its methods take `node`, a table of nodes and states that may hold minus infinity, and `edge`, one of two states.
    """

    def __init__(self, rows, columns, states=2):
        self.rows, self.columns, self.size, self.edges = rows, columns, rows * columns, lattice(rows, columns)
        self.lines = np.array(list(itertools.product(range(states), repeat=columns)))

    def _forward(self, node, edge):
        lines, node = self.lines, np.broadcast_to(node, (self.size, len(edge))).reshape(self.rows, self.columns, -1)
        own = node[:, np.arange(self.columns), lines].sum(-1) + edge[lines[:, :-1], lines[:, 1:]].sum(1)
        link = edge[lines[:, None], lines].sum(-1)
        messages, weights = [own[0]], np.exp(link)
        for row in own[1:]:
            top = messages[-1].max()
            messages.append(row + top + np.log(np.exp(messages[-1] - top) @ weights))
        return messages, link

    def log_normalizer(self, node, edge):
        return special.logsumexp(self._forward(node, edge)[0][-1])

    def log_likelihood(self, x, node, edge):
        """`x` may have NaN."""
        allowed = (x[:, None] == np.arange(len(edge))) | np.isnan(x)[:, None]
        return self.log_normalizer(np.where(allowed, node, -np.inf), edge) - self.log_normalizer(node, edge)

    def draw(self, node, edge, rng):
        (messages, link), drawn = self._forward(node, edge), []
        for message in messages[::-1]:
            drawn.append(rng.choice(len(link), p=special.softmax(message + (link[:, drawn[-1]] if drawn else 0))))
        return self.lines[drawn[::-1]].ravel().astype(float)


def spins(t):
    """The tables of an Ising model with a field and a coupling."""
    return t[0] * np.array([-1.0, 1]), t[1] * np.array([[1.0, -1], [-1, 1]])


def peak(log_likelihood, start):
    """The maximum, and standard errors from the curvature there."""
    with np.errstate(all="ignore"):
        t = optimize.minimize(lambda t: -np.nan_to_num(log_likelihood(t), nan=-1e100), start, jac="3-point").x
    steps, corners = 1e-4 * np.eye(len(t)), [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    curvature = [[sum(i * j * log_likelihood(t + i * a + j * b) for i, j in corners) for a in steps] for b in steps]
    return t, np.sqrt(np.diag(np.linalg.inv(-np.array(curvature) / 4e-8)))
