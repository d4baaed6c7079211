"""Markov fields: time and memory by size, ESS per second beside the exchange algorithm, and coverage."""

import argparse
import resource
import subprocess
import sys
import time
import warnings
from functools import partial
from importlib import import_module

import arviz as az
import numpy as np
import xarray as xr
from scipy import sparse, special, stats
from sklearn.linear_model import LogisticRegression

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("study", choices=["size", "exchange", "coverage", "transition"])
parser.add_argument("--host", default="numpyro")
parser.add_argument("--side", type=int, help="one size, in this process")
parser.add_argument("--repeats", type=int, default=300)
parser.add_argument("--only", default="", help="a part of the models' names")
options = parser.parse_args()
sm, host = import_module(f"sm_ppl.{options.host}"), import_module(options.host)
dist, xp = (
    import_module(f"{options.host}.distributions"),
    import_module("torch" if options.host == "pyro" else "jax.numpy"),
)
warnings.simplefilter("ignore", sm.ScoreMatchingWarning)


def lattice(side):
    index = np.arange(side * side).reshape(side, side)
    across, down = np.stack([index[:, :-1], index[:, 1:]], -1), np.stack([index[:-1], index[1:]], -1)
    return np.concatenate([across.reshape(-1, 2), down.reshape(-1, 2)])


def around(x):
    """The sum over each node's neighbours, on the last two axes."""
    total = np.zeros_like(x)
    total[..., 1:, :] += x[..., :-1, :]
    total[..., :-1, :] += x[..., 1:, :]
    total[..., 1:] += x[..., :-1]
    total[..., :-1] += x[..., 1:]
    return total


def gibbs(s, t, sweeps, rng):
    """Checkerboard sweeps of spins of shape (chains, side, side), with a row of `t` for each chain."""
    black = np.add.outer(*[np.arange(s.shape[-1])] * 2) % 2 == 0
    field, coupling = (np.float32(-2 * each)[:, None, None] for each in t.T)
    for _ in range(sweeps):
        uniform = rng.random(s.shape, np.float32)
        for colour in (black, ~black):
            up = uniform * (1 + np.exp(field + coupling * around(s))) < 1
            s = s + colour * (2 * up.view(np.int8) - 1 - s)
    return s


def statistics(s):
    return np.stack([s.sum((-2, -1)), (s * around(s)).sum((-2, -1)) / 2], -1)


def draw_ising(truth, side, count, rng, sweeps=3000):
    return gibbs(rng.choice(np.int8([-1, 1]), (count, side, side)), np.array([truth]), sweeps, rng)


def model_of(field, edges, prior):
    def model(x):
        t = host.sample("t", dist.Normal(xp.zeros(2), 2.0).to_event(1)) if prior else host.param("t", xp.zeros(2))
        host.sample("x", field(edges, t), obs=x)

    return model


def ising(edges, t):
    node, edge = lambda y: t[0] * (2 * y - 1), lambda a, b: t[1] * (2 * a - 1) * (2 * b - 1)
    return sm.MarkovField(edges, node=node, edge=edge, support=dist.constraints.boolean)


def gaussian(edges, t):
    return sm.MarkovField(
        edges, node=lambda y: -xp.exp(t[0]) * y * y / 2, edge=lambda a, b: -xp.exp(t[1]) * (a - b) ** 2 / 2
    )


def angles(edges, t):
    return sm.MarkovField(
        edges, node=lambda y: t[0] * xp.cos(y), edge=lambda a, b: t[1] * xp.cos(a - b), support=sm.circular
    )


def seconds(function, *args, **keywords):
    began = time.perf_counter()
    result = function(*args, **keywords)
    return time.perf_counter() - began, result


def size(side):
    edges, x = lattice(side), 1.0 * (draw_ising([0.02, 0.3], side, 1, np.random.default_rng(0), 100) > 0).ravel()

    def regression():
        """With the design built from the edges, as the fit has to."""
        adjacency = sparse.coo_array((np.ones(len(edges)), edges.T), (len(x),) * 2)
        s = 2 * x - 1
        return LogisticRegression(C=np.inf).fit(2 * (adjacency @ s + s @ adjacency)[:, None], x).coef_[0, 0]

    fit = partial(sm.fit, model_of(ising, edges, False), x, progress=False)
    (first, _), (again, found) = (seconds(fit, refine=False) for _ in range(2))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    peer, coupling = min(seconds(regression) for _ in range(3))
    assert abs(float(found.params["t"][1]) - coupling) < 0.3 * float(found.stderr["t"][1])
    default, found = seconds(fit)
    estimator = "likelihood" if found.calibration == "likelihood" else "pseudo-likelihood, checked"
    print(f"| {len(x):,} | {first:.1f} | {again:.2f} | {peer:.3f} | {memory:.2f} | {default:.1f}, {estimator} |")


def exchange(s, mean, covariance, sweeps, steps, rng, chains=8):
    """Murray, Ghahramani and MacKay (2006), at its best: with the posterior's covariance, and started inside it."""

    root, own, found = np.linalg.cholesky(covariance), statistics(s), []
    t = mean + rng.standard_normal((chains, 2)) @ root.T
    for _ in range(steps):
        new = t + 1.2 * rng.standard_normal(t.shape) @ root.T
        other = statistics(gibbs(np.repeat(s[None], chains, 0), new, sweeps, rng))
        gain = ((new - t) * (own - other) + (t * t - new * new) / 8).sum(1)
        found.append(t := np.where(np.log(rng.random((chains, 1))) < gain[:, None], new, t))
    return np.swapaxes(found, 0, 1)


def ess(t):
    return float(az.ess(xr.Dataset({"t": (("chain", "draw", "entry"), t)}))["t"].min())


def against_exchange():
    rng, model = np.random.default_rng(0), model_of(ising, lattice(100), True)
    print("| coupling | method | seconds | ESS/s | mean | sd |\n|---|---|---|---|---|---|")
    for truth, sweeps in (([0.02, 0.3], (10, 30, 100)), ([0.0, 0.42], (30, 100, 300))):
        s = draw_ising(truth, 100, 1, rng)[0]
        for call in ("first", "second"):
            spent, idata = seconds(sm.sample_posterior, model, 1.0 * (s > 0).ravel(), seed=0, progress=False)
            t = idata["posterior"]["t"].to_numpy()
            print(f"| {truth[1]} | `sample_posterior`, {call} call | {spent:.1f} | {ess(t) / spent:.0f} | | |")
        mean, covariance = t.mean((0, 1)), np.cov(t.reshape(-1, 2).T)
        for count in sweeps:
            spent, theirs = seconds(exchange, s, mean, covariance, count, min(20_000 // count, 600) + 200, rng)
            shift, ratio = (theirs.mean((0, 1)) - mean) / t.std((0, 1)), theirs.std((0, 1)) / t.std((0, 1))
            errors = f"{np.abs(shift).max():.2f} | {np.abs(ratio - 1).max():.0%}"
            print(
                f"| {truth[1]} | exchange, {count} sweeps | {spent:.0f} | {ess(theirs) / spent:.1f} | {errors} |",
                flush=True,
            )


def draw_gaussian(truth, side, count, rng):
    adjacency = around(np.eye(side * side).reshape(-1, side, side)).reshape(side * side, -1)
    precision = np.exp(truth[0]) * np.eye(side * side) + np.exp(truth[1]) * (np.diag(adjacency.sum(1)) - adjacency)
    return np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal((side * side, count))).T


def draw_angles(truth, side, count, rng):
    x, black = rng.uniform(-np.pi, np.pi, (count, side, side)), np.add.outer(*[np.arange(side)] * 2) % 2 == 0
    for colour in [black, ~black] * 150:
        pull = truth[0] + truth[1] * around(np.exp(1j * x))
        x = np.where(colour, rng.vonmises(np.angle(pull), np.abs(pull)), x)
    return x


def coverage():
    def spins(*args):
        return 1.0 * (draw_ising(*args) > 0)

    cases = {
        "Ising, coupling 0.2": (ising, spins, [0.05, 0.2], 32),
        "Ising, coupling 0.42": (ising, spins, [0.0, 0.42], 32),
        "Gaussian": (gaussian, draw_gaussian, [0.0, 0.0], 24),
        "angles": (angles, draw_angles, [0.3, 0.6], 20),
    }

    def by_fit(field, edges, x, seed, **keywords):
        fit = sm.fit(model_of(field, edges, False), x, seed=seed, progress=False, **keywords)
        return np.asarray(fit.params["t"]) + np.outer(stats.norm.ppf([0.05, 0.95]), np.asarray(fit.stderr["t"]))

    def by_posterior(field, edges, x, seed):
        short = {"num_chains": 1, "num_warmup": 200, "seed": seed, "progress": False}
        return np.quantile(
            sm.sample_posterior(model_of(field, edges, True), x, **short)["posterior"]["t"][0], [0.05, 0.95], 0
        )

    print("| model | side | `sample_posterior` | `fit` | `fit(refine=False)` |\n|---|---|---|---|---|")
    for name, (field, draw, truth, side) in cases.items():
        if options.only not in name:
            continue
        fields, cells = draw(truth, side, options.repeats, np.random.default_rng(0)), []
        for interval in (by_posterior, by_fit, partial(by_fit, refine=False)):
            hits = []
            for seed, x in enumerate(fields):
                try:
                    low, high = interval(field, lattice(side), x.ravel(), seed)
                    hits.append((low <= truth) & (truth <= high))
                except sm.ScoreMatchingError as error:
                    print(name, seed, error, file=sys.stderr, flush=True)
            refused = f"; {len(fields) - len(hits)} refused" * (len(hits) < len(fields))
            cells.append(", ".join(f"{each:.3f}" for each in np.mean(hits, 0)) + refused)
            print(name, cells[-1], file=sys.stderr, flush=True)
        print(f"| {name} | {side} | {' | '.join(cells)} |", flush=True)


def at_the_transition(truth=(0.0, 0.42)):
    """The coverage of exact Bayes on the same fields, with Z from plain Gibbs draws on a grid of parameters."""
    rng, grid = (
        np.random.default_rng(1),
        np.array([(h, j) for j in np.arange(0.37, 0.465, 0.01) for h in (0, 0.01, 0.03, 0.08)]),
    )
    drawn = np.concatenate([statistics(gibbs(np.ones((300, 32, 32), np.int8), t[None], 1500, rng)) for t in grid])
    # Without a field the two phases are mirror images, and so are the draws at opposite fields.
    drawn, grid = np.r_[drawn, drawn * [-1, 1]], np.r_[grid, grid * [-1, 1]]
    table, log_z = drawn @ grid.T, np.zeros(len(grid))
    for _ in range(600):
        weights = -special.logsumexp(table - log_z, 1)
        log_z = special.logsumexp(table + weights[:, None], 0)
    axes = np.linspace(-0.1, 0.1, 400), np.linspace(0.35, 0.48, 66)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    log_z = np.array([special.logsumexp(drawn @ row.T + weights[:, None], 0) for row in points])
    hits = []
    for own in statistics(draw_ising(truth, 32, options.repeats, np.random.default_rng(0))):
        posterior = special.softmax(points @ own - log_z)
        below = [np.interp(truth[k], axes[k], (m := posterior.sum(1 - k)).cumsum() - m / 2) for k in (0, 1)]
        hits.append(np.abs(np.array(below) - 0.5) < 0.45)
    print(np.mean(hits, 0))


if options.side:
    size(options.side)
elif options.study == "size":
    print(f"| nodes | first call, s | second | logistic regression | GB | default |\n{'|---' * 6}|", flush=True)
    for side in (100, 316, 1000):
        subprocess.run([sys.executable, __file__, "size", "--host", options.host, "--side", str(side)], check=True)
else:
    {"exchange": against_exchange, "coverage": coverage, "transition": at_the_transition}[options.study]()
