"""Two moons of unequal weight: three objectives for an energy, and plain against annealed Langevin."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from figures import save
from sklearn.datasets import make_moons

import sm_ppl.numpyro as sm

x, _ = make_moons((4000, 1000), noise=0.06, random_state=0)
_, axes = plt.subplots(2, 3, figsize=(12, 6.5))

for ax, objective in zip(axes[0], [sm.Exact(), sm.Sliced(), sm.Denoising(0.05)], strict=True):
    fit = sm.fit(sm.from_energy(sm.EnergyMLP(48), example=x[0]), x, objective=objective, num_steps=1500)
    sm.plot_score(fit.score_model, x, ax=ax).set_title(type(objective).__name__)

fit = sm.fit(sm.from_score(sm.ScoreMLP(64), example=x[0]), x, objective=sm.Denoising(sm.choose_sigmas(x)))
print(fit)
sm.plot_loss(fit, ax=axes[1, 0]).set_title("Noise-conditional score")

for ax, method in zip(axes[1, 1:], ["langevin", "annealed"], strict=True):
    # Plain chains stay in the moon where they start, and say so in a warning.
    with warnings.catch_warnings(action="ignore", category=sm.ScoreMatchingWarning):
        idata = sm.sample(fit.score_model, method, num_samples=500, seed=0)
    drawn = idata["posterior"]["x"].to_numpy().reshape(-1, 2)
    upper = np.mean((np.abs(np.hypot(*drawn.T) - 1) < 0.2) & (drawn[:, 1] > -0.15))
    title = f"{method}: {upper:.0%} in the upper moon, of 80%"
    sm.plot_samples(idata, x, ax=ax).set_title(title)
    print(title)
save("two_moons")
