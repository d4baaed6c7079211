"""The truncated Gaussian path beside scikit-learn's graphical lasso: time, memory and edge recovery."""

import resource
import time
import warnings
from unittest.mock import patch

import numpy as np
from scipy import special
from sklearn.covariance import graphical_lasso
from sklearn.metrics import roc_auc_score

import sm_ppl.numpyro as sm
from sm_ppl.estimation.graphs.lasso import Solution
from sm_ppl.estimation.graphs.selection import Refit

warnings.simplefilter("ignore")


def truncated(rows, size, seed):
    """Gibbs draws on the positive orthant, for a precision with random blocks of ten nodes."""
    rng, k = np.random.default_rng(seed), np.zeros((size, size))
    for first in range(0, size, 10):
        block = np.triu(
            rng.uniform(0.5, 1, (10, 10)) * rng.choice([-1, 1], (10, 10)) * (rng.random((10, 10)) < 0.25), 1
        )
        block += block.T
        k[first : first + 10, first : first + 10] = block + (0.1 - np.linalg.eigvalsh(block)[0]) * np.eye(10)
    x = rng.random((rows, size))
    for j in np.tile(np.arange(size), 60):
        near, sd = np.flatnonzero(k[j]), k[j, j] ** -0.5
        mean = x[:, j] - x[:, near] @ k[j, near] / k[j, j]
        x[:, j] = mean - sd * special.ndtri(rng.random(rows) * special.ndtr(mean / sd))
    return x, k


def sklearn_path(x, ratio):
    correlation = np.corrcoef(x.T)
    largest = np.abs(correlation - np.eye(len(correlation))).max()
    return np.array([graphical_lasso(correlation, alpha)[1] for alpha in largest * np.geomspace(1, ratio, 50)])


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def area(path, k):
    """Each pair is scored by the number of penalties at which it is an edge."""
    pairs = np.triu_indices(len(k), 1)
    return roc_auc_score(k[pairs] != 0, (path != 0).sum(0)[pairs])


def path_alone(x):
    with patch("sm_ppl.api.graphs.refits", lambda lasso, *_: [Refit(Solution(lasso.loss.centre, lasso.loss), 0.0)]):
        return sm.fit_graph(x, family="truncated_gaussian", progress=False)


path_alone(truncated(1000, 100, 9)[0])
results = []
for seed in range(3):
    x, k = truncated(1000, 100, seed)
    alone = timed(lambda x=x: path_alone(x))[1]
    graph, whole = timed(lambda x=x: sm.fit_graph(x, family="truncated_gaussian", progress=False))
    theirs, peer = timed(lambda x=x, graph=graph: sklearn_path(x, graph.penalties[-1] / graph.penalties[0]))
    results.append([peer, alone, whole, area(graph.interactions, k), area(theirs, k)])
peer, alone, whole, ours, theirs = np.mean(results, 0)
print(f"d = 100: graphical lasso {peer:.2f} s; our path {alone:.2f} s ({alone / peer:.2f}x)")
print(f"with selection {whole:.2f} s ({whole / peer:.2f}x)")
print(f"area under the ROC curve: ours {ours:.3f}, graphical lasso {theirs:.3f}")
x, k = truncated(1000, 500, 0)
graph, seconds = timed(lambda: sm.fit_graph(x, family="truncated_gaussian", progress=False))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"d = 500: {seconds:.0f} s, peak memory {peak:.2f} GB, area {area(graph.interactions, k):.3f}")
