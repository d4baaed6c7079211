"""The plots of both geyser examples."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
from figures import save


def save_plots(idata, predicted, name):
    az.plot_trace(idata)
    save(f"{name}_trace")

    edges, observed = np.arange(1.0, 5.9, 0.2) + 1e-4, idata["observed_data"]["duration"]
    centres = edges[:-1] + 0.1
    _, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True)
    for axes, (title, each) in zip(panels, predicted.items(), strict=True):
        draws = each["posterior_predictive"]["duration"].stack(sample=("chain", "draw")).T
        low, middle, high = np.quantile([np.histogram(draw, edges)[0] for draw in draws], [0.05, 0.5, 0.95], axis=0)
        axes.hist(observed, edges, color="0.8", label=f"observed: {float((observed < 3).mean()):.0%} are short")
        axes.fill_between(centres, low, high, alpha=0.3, label="90% predictive band")
        axes.plot(centres, middle, label=f"predicted: {float((draws < 3).mean()):.0%} are short")
        axes.set(xlabel="minutes of eruption", title=title)
        axes.legend(frameon=False)
        print(f"Eruptions under 3 minutes, by {title}: {float((draws < 3).mean()):.2f}")
    panels[0].set_ylabel("eruptions")
    save(f"{name}_predictive")
