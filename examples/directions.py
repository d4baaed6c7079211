"""Positions of the south magnetic pole under a Fisher-Bingham density."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
from figures import save
from poles import unit_vectors

import sm_ppl.numpyro as sm

x = unit_vectors()


def model(x):
    linear, quadratic = numpyro.param("linear", np.zeros(3)), numpyro.param("quadratic", np.zeros(5))
    with numpyro.plate("specimens", len(x)):
        numpyro.sample("pole", sm.FisherBingham(linear, quadratic), obs=x)


def project(x):
    """Lambert's equal-area projection around the south pole."""
    return (x[:, :2] * np.sqrt(2 / (1 - x[:, 2:]))).T


# The score says little about the empty northern half, which the likelihood clears.
_, axes = plt.subplots(1, 2, figsize=(9, 5))
for ax, refine in zip(axes, (False, "auto"), strict=True):
    fit = sm.fit(model, x, refine=refine)
    print(fit)
    drawn = sm.sample(fit.score_model, seed=0)["posterior"]["pole"].to_numpy().reshape(-1, 3)
    ax.scatter(*project(drawn), s=3, alpha=0.25, label="drawn from the fit")
    ax.scatter(*project(x), s=18, color="black", label="observed")
    ax.add_patch(plt.Circle((0, 0), 2**0.5, fill=False, color="0.5", label="equator"))
    ax.set(aspect=1, xlim=(-2.1, 2.1), ylim=(-2.5, 2.1), xticks=[], yticks=[])
    ax.set_title("the default" if refine else "score matching alone")
    ax.legend(frameon=False, loc="lower center", ncols=3, fontsize=9, columnspacing=0.6, handletextpad=0.2)
save("directions")
