"""Posteriors on real data, by default and by score matching alone, beside NumPyro's NUTS with Z written by hand."""

import argparse
import warnings
from importlib import import_module

import jax
import numpy as np
import torch
from by_hand import by_hand, errors, timed
from real_cases import CASES

PRIOR = 10.0
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", default="", help="a part of the cases' names")
parser.add_argument("--host", default="numpyro", choices=["numpyro", "pyro"])
parser.add_argument("--plans", action="store_true", help="print the routes that were taken")
options = parser.parse_args()
host, dist, sm = (import_module(each.format(options.host)) for each in ("{}", "{}.distributions", "sm_ppl.{}"))
xp = torch if options.host == "pyro" else jax.numpy


def ours(case, size, **keywords):
    def model(x):
        natural = case.natural(xp, host.sample("t", dist.Normal(0.0, PRIOR).expand([size]).to_event(1)))
        density = sm.Unnormalized(
            lambda y: (xp.stack(case.statistics(xp, y), -1) * natural).sum(-1) + case.base(xp, y),
            support=case.support(sm, dist.constraints),
            event_shape=x.shape[1],
        )
        with host.plate("rows", len(x)):
            host.sample("x", density, obs=x)

    posterior = sm.sample_posterior(model, case.x, seed=0, progress=False, **keywords)["posterior"]
    if options.plans:
        print(posterior.attrs["plan"])
    return posterior["t"].to_numpy()


print(
    "| data and model | rows | columns | mean | sd | score matching: mean | sd | seconds | by hand | ESS/s over that |"
)
print("|---|---|---|---|---|---|---|---|---|---|")
for name, make in CASES.items():
    if options.only in name:
        case = make()
        size = case.table(case.x).shape[1] + (0 if case.design is None else case.design.shape[1] - 1)
        t, seconds, rate = timed(ours, case, size)
        exact, their_seconds, their_rate = timed(by_hand, case.log_likelihood(), np.zeros(size), PRIOR, t[0, 0])
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                alone = errors(ours(case, size, refine=False), exact)
            except ValueError:
                alone = "refused | "
        flag = ", flagged" * any("away from the rows" in str(each.message) for each in caught)
        print(
            f"| {name} | {len(case.x)} | {case.x.shape[1]} | {errors(t, exact)} | {alone.replace(' |', flag + ' |')} | "
            f"{seconds:.1f} | {their_seconds:.1f} | {rate / their_rate:.1f}x |",
            flush=True,
        )
