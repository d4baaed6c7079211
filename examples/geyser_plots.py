"""The plots of both geyser examples."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
from figures import save


def save_plots(idata, predicted, name):
    az.plot_trace(idata)
    save(f"{name}_trace")

    edges = np.arange(36.5, 105, 3)
    draws = predicted["posterior_predictive"]["waiting"].stack(sample=("chain", "draw")).T
    counts = np.array([np.histogram(draw, edges)[0] for draw in draws])
    low, middle, high = np.quantile(counts, [0.05, 0.5, 0.95], axis=0)
    centres = edges[:-1] + 1.5
    _, axes = plt.subplots(figsize=(6.5, 3.2))
    axes.hist(idata["observed_data"]["waiting"], edges, color="0.8", label="observed")
    axes.fill_between(centres, low, high, alpha=0.3, label="90% predictive band")
    axes.plot(centres, middle, label="predictive median")
    axes.set(xlabel="minutes between eruptions", ylabel="eruptions", title="Old Faithful under a quartic density")
    axes.set_ylim(top=1.25 * high.max())
    axes.legend(frameon=False, loc="upper center", ncols=3)
    save(f"{name}_predictive")
