"""The exact posterior from a log likelihood that is written by hand, and how other draws compare with it."""

import time

import arviz as az
import jax
import numpy as np
import numpyro
import xarray as xr
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS, init_to_value

numpyro.enable_x64()


def by_hand(log_likelihood, loc, scale, start):
    """NumPyro's NUTS at its best: with a dense mass matrix, and started inside the posterior."""

    def model():
        numpyro.factor("rows", log_likelihood(numpyro.sample("t", Normal(loc, scale).to_event(1))))

    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_value(values={"t": start}))
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, num_chains=4, chain_method="sequential", progress_bar=False)
    mcmc.run(jax.random.key(0))
    return np.asarray(mcmc.get_samples(group_by_chain=True)["t"])


def timed(function, *args):
    """The draws, and their smallest bulk ESS for each second."""
    began = time.perf_counter()
    t = function(*args)
    seconds = time.perf_counter() - began
    return t, seconds, float(az.ess(xr.Dataset({"t": (("chain", "draw", "entry"), t)}))["t"].min()) / seconds


def errors(t, exact):
    mean, sd = exact.mean((0, 1)), exact.std((0, 1))
    return f"{(np.abs(t.mean((0, 1)) - mean) / sd).max():.2f} | {np.abs(t.std((0, 1)) / sd - 1).max():.0%}"
