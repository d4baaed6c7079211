"""How often nominal 90% intervals hold the truth, by default or under three calibrations of score matching."""

import argparse
import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from laws import LAWS
from scipy import stats

import sm_ppl.pyro as sm

GROUPS = 10


def regression(design, y):
    t = pyro.param("t", torch.tensor([0.0, 0, 0, 0, 0]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.StudentT(5.0, design @ t[:4], t[4].exp()), obs=y)


def draw_regression(rng, rows):
    design, truth = (
        np.c_[np.ones(rows), rng.normal(size=(rows, 3)) * [1, 10, 0.1]],
        np.array([1, 2, 0.1, -5, 0]),
    )
    return (design, design @ truth[:4] + rng.standard_t(5, rows)), truth


def hierarchy(group, x):
    mean, spread = (
        pyro.sample("mean", dist.Normal(0.0, 0.5)),
        pyro.sample("spread", dist.LogNormal(-1.0, 0.3)),
    )
    with pyro.plate("groups", GROUPS):
        t = pyro.deterministic("t", mean + spread * pyro.sample("z", dist.Normal(0.0, 1.0)))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", sm.Unnormalized(lambda y: 3 * torch.cos(y - t[group]), support=sm.circular), obs=x)


def draw_hierarchy(rng, rows):
    group, truth = np.arange(rows) % GROUPS, rng.normal(rng.normal(0, 0.5), rng.lognormal(-1, 0.3), GROUPS)
    return (group, rng.vonmises(truth[group], 3)), truth


def mixture(x):
    t = pyro.param("t", torch.tensor([0.0, 1, 0, -1, 0]))
    parts = sm.Unnormalized(lambda y: t[1::2] * y.cos() + t[2::2] * y.sin(), support=sm.circular, batch_shape=2)
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(logits=t[0] * torch.tensor([1, 0])), parts), obs=x)


def draw_mixture(rng, rows):
    x = np.where(rng.random(rows) < 0.65, rng.vonmises(0, 5, rows), rng.vonmises(np.pi, 3, rows))
    return (x,), np.array([np.log(0.65 / 0.35), 5, 0, -3, 0])


def draw_with_gaps(law, rng, rows):
    """Cells are missing at random: two in five where the first column is high, and otherwise one in ten."""
    x = law.draw(rng, rows)
    gaps = rng.random(x.shape) < np.where(x[:, :1] > x[:, 0].mean(), 0.4, 0.1) * (np.arange(x.shape[1]) > 0)
    return (np.where(gaps, np.nan, x),), np.array(law.truth)


def censored(u, x):
    t = pyro.param("t", torch.zeros(3))
    density = sm.Unnormalized(lambda y: -torch.sqrt(1 + ((y - t[0] - t[1] * u) / t[2].exp()) ** 2))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", sm.Censored(density, low=0.0), obs=x)


def draw_censored(rng, rows):
    u, noise = rng.normal(size=rows), stats.genhyperbolic.rvs(1, 1, 0, size=rows, random_state=rng)
    return (u, np.maximum(0.5 + u + noise, 0)), np.array([0.5, 1, 0])


def by_marginal_fit(model, args, keywords, seed):
    return by_fit(model, args, {**keywords, "missing": "marginalize"}, seed)


def by_fit(model, args, keywords, seed):
    fit = sm.fit(model, *args, progress=False, **keywords)
    return fit.params["t"].numpy() + np.outer(stats.norm.ppf([0.05, 0.95]), fit.stderr["t"].numpy())


def by_nuts(model, args, keywords, seed):
    short = {"num_chains": 1, "num_warmup": 200, "num_samples": 500, "progress": False}
    idata = sm.sample_posterior(model, *args, seed=seed, **short, **keywords)
    return np.quantile(idata["posterior"]["t"][0], [0.05, 0.95], axis=0)


def study(model, draw, interval, rows, repeats):
    """Refusals are counted apart. Any other calibrations get the first quarter of the data sets."""
    settings = [{"refine": False}, {"calibration": 1.0}, {"calibration": "temperature"}] if options.alone else [{}]
    rng, hits, refused = np.random.default_rng(rows), [[] for _ in settings], 0
    for repeat in range(repeats):
        args, truth = draw(rng, rows)
        try:
            for keywords, found in zip(settings[: 3 if repeat < repeats / 4 else 1], hits, strict=False):
                low, high = interval(model, args, keywords, repeat)
                found.append((low <= truth) & (truth <= high))
        except sm.ScoreMatchingError:
            refused += 1
    first, *others = (np.mean(each, 0) for each in hits)
    others = "".join(f"{each.mean():.2f} ({each.min():.2f} to {each.max():.2f}) | " for each in others)
    return f"{first.mean():.3f} | {first.min():.2f} | {others}{refused} of {repeats}"


def draw_law(law, rng, rows):
    return (law.draw(rng, rows),), np.array(law.truth)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repeats", type=int, default=200)
parser.add_argument("--nuts-repeats", type=int, default=40)
parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000])
parser.add_argument("--only", default="", help="a part of the models' names")
parser.add_argument("--alone", action="store_true", help="score matching, in place of the default")
options = parser.parse_args()
warnings.simplefilter("ignore", sm.ScoreMatchingWarning)

cases = {
    name: (law.model, partial(draw_law, law), by_fit)
    for name, law in LAWS.items()
    if name not in ("gamma, shape 1", "gamma, shape 3", "beta")
}
cases["Student-t regression"] = regression, draw_regression, by_fit
cases["von Mises hierarchy"] = hierarchy, draw_hierarchy, by_nuts
if not options.alone:  # Score matching does not apply to these.
    ising = LAWS["Ising, 6 nodes"]
    cases["mixture of two von Mises"] = mixture, draw_mixture, by_fit
    cases["Ising, 6 nodes, missing cells"] = ising.model, partial(draw_with_gaps, ising), by_marginal_fit
    cases["hyperbolic regression, censored"] = censored, draw_censored, by_fit
columns = [
    "model",
    "rows",
    "coverage",
    "worst parameter",
    *["uncalibrated", "one temperature"] * options.alone,
    "refused",
]
print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
for name, case in cases.items():
    for rows in options.rows if options.only in name else ():
        repeats = options.nuts_repeats if case[2] is by_nuts else options.repeats
        print(f"| {name} | {rows} | {study(*case, rows, repeats)} |", flush=True)
