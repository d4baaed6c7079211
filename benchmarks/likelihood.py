"""Default posteriors against exact Bayes and the exchange algorithm."""

import time
import warnings
from functools import partial

import arviz as az
import numpy as np
import xarray as xr
from laws import LAWS, ising
from scipy import optimize, special, stats

import sm_ppl.pyro as sm

ROWS, PRIOR = 500, 10.0
warnings.simplefilter("ignore")


def exact_normalizer(name, law):
    if name == "von Mises-Fisher":
        return lambda t: (k := np.linalg.norm(t, axis=-1)) + np.log1p(-np.exp(-2 * k)) - np.log(k)
    table = law.table(law.points[:: 1 + len(law.points) // 5000])
    return lambda t: special.logsumexp(t @ table.T, -1)


def exact_posterior(log_normalizer, total, start, rng):
    """Its mean and covariance, by importance sampling from a Student's t that is refitted once."""

    def log_density(t):
        return t @ total - ROWS * log_normalizer(t) - np.square(t).sum(-1) / (2 * PRIOR**2)

    mean, steps = optimize.minimize(lambda t: -log_density(t), start).x, 1e-3 * np.eye(len(start))
    corners = [a * b * log_density(mean + a * step + b * steps) for step in steps for a in (1, -1) for b in (1, -1)]
    covariance = np.linalg.inv(-np.reshape(corners, (len(mean), 4, -1)).sum(1) / 4e-6)
    proposal = stats.multivariate_t(mean, (covariance + covariance.T) / 2, 50)
    t = proposal.rvs(30_000, random_state=rng)
    weights = special.softmax(np.concatenate([*map(log_density, np.split(t, 30))]) - proposal.logpdf(t))
    return weights @ t, np.cov(t.T, aweights=weights)


def exchange(law, total, mean, covariance, rng, seconds=10):
    """Murray, Ghahramani and MacKay's algorithm at its best: exact auxiliary draws, and an ideal random walk."""
    table = None if law.points is None else law.table(law.points[:: 1 + len(law.points) // 5000])

    def draw(t):
        if table is None:
            return stats.vonmises_fisher(t / (k := np.linalg.norm(t)), k).rvs(ROWS, random_state=rng).sum(0)
        return rng.multinomial(ROWS, special.softmax(table @ t)) @ table

    root, chain, end = (
        np.linalg.cholesky(covariance) * 1.7 / len(mean) ** 0.5,
        [mean],
        time.perf_counter() + seconds,
    )
    while time.perf_counter() < end:
        old = chain[-1]
        new = old + root @ rng.standard_normal(len(old))
        ratio = (new - old) @ (total - draw(new)) + (old @ old - new @ new) / (2 * PRIOR**2)
        chain.append(new if np.log(rng.random()) < ratio else old)
    return ess(np.array(chain)[None]) / seconds


def ess(t):
    return float(az.ess(xr.Dataset({"t": (("chain", "draw", "entry"), t)}))["t"].min())


laws = {name: LAWS[name] for name in ("von Mises-Fisher", "Conway-Maxwell-Poisson", "double well")} | {
    "Ising, 12 nodes": ising(12)
}
print("| model | mean's error, in sds | worst sd | ESS/s | exchange |\n|---|---|---|---|---|")
for name, law in laws.items():
    rng = np.random.default_rng(0)
    x = law.draw(rng, ROWS)
    total = law.table(x).sum(0)
    mean, covariance = exact_posterior(exact_normalizer(name, law), total, np.array(law.truth, float), rng)
    sd, peer = np.sqrt(np.diag(covariance)), exchange(law, total, mean, covariance, rng)
    began = time.perf_counter()
    t = sm.sample_posterior(partial(law.model, prior=PRIOR), x, seed=0, progress=False)["posterior"]["t"].to_numpy()
    seconds = time.perf_counter() - began
    error, ratio = np.abs(t.mean((0, 1)) - mean) / sd, np.abs(t.std((0, 1)) / sd - 1).max()
    print(f"| {name} | {error.mean():.2f} | {ratio:.0%} off | {ess(t) / seconds:.0f} | {peer:.0f} |", flush=True)
