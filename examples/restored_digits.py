"""Restoring the hidden half of handwritten digits under a learned score prior, beside a Gaussian prior.

Both priors are fitted to the training images, and the digits that they restore are held out. A network that is trained
for only a thousand steps restores them worse than the Gaussian does.
Data: Alpaydin and Kaynak (1998), as `load_digits` in scikit-learn.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from figures import save
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sm_ppl.pyro as sm

NOISE = 1.0  # Of a pixel that is seen. Pixels run from 0 to 16.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, help="in place of early stopping")
parser.add_argument("--images", type=int, default=20, help="how many to restore")
options, rng = parser.parse_args(), np.random.default_rng(0)
train, test = train_test_split(load_digits().images, test_size=400, random_state=0)
truth = test[: options.images]
seen = rng.normal(truth[:, :4], NOISE)

fit = sm.fit(sm.from_score(sm.ScoreMLP(hidden=256), example=train[0]), train, num_steps=options.steps)
prior = fit.score_model.distribution()


def model(seen):
    with pyro.plate("images", len(seen)):
        image = pyro.sample("image", prior)
        pyro.sample("seen", dist.Normal(image[..., :4, :], NOISE).to_event(2), obs=seen)


# Few draws, to be quick: enough for a mean, though it will warn that they are too few for the tails.
idata = sm.sample_posterior(model, torch.tensor(seen), num_samples=250, num_warmup=30, num_chains=2, seed=0)
print(idata["posterior"].attrs["plan"])

# Under a Gaussian prior the posterior has a closed form: correct each draw of the prior by its miss.
mean, covariance = train.reshape(-1, 64).mean(0), np.cov(train.reshape(-1, 64).T)
gain = np.linalg.solve(covariance[:32, :32] + NOISE**2 * np.eye(32), covariance[:32])
gaussian = rng.multivariate_normal(mean, covariance, (500, len(truth)))
gaussian += (seen.reshape(-1, 32) - rng.normal(gaussian[..., :32], NOISE)) @ gain

panels, errors = {"truth": truth, "seen": np.concatenate([seen, np.full_like(seen, np.nan)], 1)}, []
for name, draws in {"learned prior": idata["posterior"]["image"].to_numpy(), "Gaussian prior": gaussian}.items():
    draws = draws.reshape(-1, *truth.shape).clip(0, 16)
    lower, upper = np.quantile(draws.round(), [0.05, 0.95], axis=0)
    errors.append(np.sqrt(np.square(draws.mean(0) - truth)[:, 4:].mean((1, 2))))
    covered = ((lower <= truth) & (truth <= upper))[:, 4:].mean()
    print(f"{name}: RMS error {errors[-1].mean():.2f} in the hidden half; 90% intervals hold {covered:.0%} of it")
    panels |= {f"{name}\nmean": draws.mean(0), f"{name}\none draw": draws[0]}
gap = errors[1] - errors[0]
print(f"The Gaussian's error less the learned prior's: {gap.mean():.2f} +- {gap.std(ddof=1) / len(gap) ** 0.5:.2f}")

_, axes = plt.subplots(len(panels), figsize=(11, 4.6))
shades = plt.get_cmap("gray_r").with_extremes(bad="lightsteelblue")
for ax, (name, images) in zip(axes, panels.items(), strict=True):
    ax.imshow(np.hstack(np.pad(images[:16], [(0, 0), (1, 1), (1, 1)])), cmap=shades, vmin=0, vmax=16)
    ax.set(xticks=[], yticks=[])
    ax.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=10)
save("restored_digits")
