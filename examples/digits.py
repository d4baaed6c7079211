"""Handwritten digits from a noise-conditional score, beside a Gaussian with the same mean and covariance.

Data: Alpaydin and Kaynak (1998), as `load_digits` in scikit-learn.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from figures import save
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

import sm_ppl.pyro as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, help="in place of early stopping")
train, test = train_test_split(load_digits().images, test_size=400, random_state=0)

model = sm.from_score(sm.ScoreMLP(hidden=256), example=train[0])
fit = sm.fit(model, train, num_steps=parser.parse_args().steps)
print(fit)

flat = train.reshape(-1, 64)
drawn = {
    "held-out digits": test,
    "annealed Langevin": sm.sample(fit.score_model, num_samples=100, seed=0)["posterior"]["x"].to_numpy(),
    "Gaussian": np.random.default_rng(0).multivariate_normal(flat.mean(0), np.cov(flat.T), 400),
}
_, axes = plt.subplots(1, 3, figsize=(11, 4.6))
for ax, (name, images) in zip(axes, drawn.items(), strict=True):
    images = images.reshape(400, 64).round().clip(0, 16)
    if name != "held-out digits":
        both, labels = np.r_[images, test.reshape(400, 64)], np.repeat([0, 1], 400)
        name += f"\nan SVM tells them from real ones {cross_val_score(SVC(C=10), both, labels).mean():.0%} of the time"
        print(name.replace("\n", ": "))
    grid = np.pad(images[:64].reshape(8, 8, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    ax.imshow(grid.swapaxes(1, 2).reshape(80, 80), cmap="gray_r")
    ax.set(xticks=[], yticks=[])
    ax.set_title(name, fontsize=10)
save("digits")
