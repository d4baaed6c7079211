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


fit = sm.fit(model, x)
print(fit)
drawn = sm.sample(fit.score_model, seed=0)["posterior"]["pole"].to_numpy().reshape(-1, 3)


def project(x):
    """Lambert's equal-area projection around the south pole."""
    return (x[:, :2] * np.sqrt(2 / (1 - x[:, 2:]))).T


_, axes = plt.subplots(figsize=(5, 5))
axes.scatter(*project(drawn), s=3, alpha=0.25, label="drawn from the fit")
axes.scatter(*project(x), s=18, color="black", label="observed")
axes.add_patch(plt.Circle((0, 0), 2**0.5, fill=False, color="0.5", label="equator"))
axes.set(aspect=1, xticks=[], yticks=[], title="Magnetic poles, seen from the south")
axes.legend(frameon=False, loc="upper left")
save("directions")
